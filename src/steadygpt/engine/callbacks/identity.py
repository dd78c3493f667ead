"""Putting a probe into each checkpoint, and refusing a network that does not give its logits."""

import hashlib
import inspect
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from steadygpt.datamodule import text_of
from steadygpt.engine import distributed
from steadygpt.engine.callbacks import Order, overrides
from steadygpt.model.probe import Probe, another_model, forward_of, rounding_of
from steadygpt.model.protocol import is_stock
from steadygpt.runs.checkpoint import OUR_KEY
from steadygpt.support import display

_LIBRARIES = ("builtins", "typing", "abc", "torch", "torchmetrics", "lightning", "steadygpt")
_SWAPPED = "current_model_state"  # Lightning's WeightAveraging saves other weights than it trains


class Identity(Callback):
    order = Order.OPTIMIZER  # after yours, which may change what is saved

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._code = code_hash(pl_module, with_helpers=True)  # now, since a file may be edited
        self._expected: Probe | None = None

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint.setdefault(OUR_KEY, {})["code"] = self._code
        add_probe(pl_module, checkpoint)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        ours = checkpoint.get(OUR_KEY, {})
        # The user's code may depend on what a hook will set, like a temperature for each epoch.
        is_unedited = self._code is not None and ours.get("code") == self._code
        if ours.get("probe") and not (is_unedited and _may_have_state(pl_module)):
            self._expected = Probe(**ours["probe"])

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The weights are loaded, and on their device."""
        probe, self._expected = self._expected, None
        if probe and distributed.in_any(not probe.accepts_network(pl_module)):
            refusal = another_model(display.short(Path(str(trainer.ckpt_path))))
            refusal.agreed = True
            raise refusal

    on_validation_start = on_test_start = on_predict_start = on_fit_start


def check_once_loaded(module: LightningModule, checkpoint: dict[str, Any]) -> None:
    def check(*_: Any) -> None:
        hook.remove()
        if not Probe(**stored).accepts_network(module):
            raise another_model("the checkpoint")

    if stored := checkpoint.get(OUR_KEY, {}).get("probe"):
        hook = module.register_load_state_dict_post_hook(check)


def _is_stock(module: LightningModule) -> bool:
    return is_stock(getattr(module, "network", module)) and not overrides(module, "forward")


def _may_have_state(module: LightningModule) -> bool:
    return not _is_stock(module) or overrides(module, "on_load_checkpoint")


def add_probe(module: LightningModule, checkpoint: dict[str, Any]) -> None:
    probe = None if _SWAPPED in checkpoint else _probe_of(module)
    checkpoint.setdefault(OUR_KEY, {})["probe"] = probe and asdict(probe)


def _probe_of(module: LightningModule) -> Probe | None:
    """None for a module that does not turn tokens into the same logits each time."""
    text, forward = text_of(module.trainer), forward_of(module)
    sizes: Any = text or module.hparams
    end = text.corpus.tokenizer.end_of_text if text else None

    def take() -> Probe:
        return Probe.take(forward, sizes.vocab_size, sizes.context_length, rounding_of(module), end)

    if _is_stock(module):
        return take()
    device = module.device
    others = {} if device.type == "cpu" else {"devices": [device], "device_type": device.type}
    with suppress(Exception), torch.random.fork_rng(**others or {"devices": []}):
        return probe if (probe := take()).accepts(forward) else None
    return None


def code_hash(module: LightningModule, with_helpers: bool = False) -> str | None:
    """Of the files that define the user's own module and layers. Git may not know them."""
    homes = {base.__module__ for layer in module.modules() for base in type(layer).__mro__}
    names = {name for name in homes if name.partition(".")[0] not in _LIBRARIES}
    if names and with_helpers:  # what those files import, and the layers that they build on
        if not all(hasattr(sys.modules.get(name), "__file__") for name in names):
            return None  # a notebook's cell may have been edited
        used = (value for name in names for value in vars(sys.modules.get(name, sys)).values())
        names |= {home.__name__ for value in used if (home := inspect.getmodule(value))}
        names |= {name for name in homes if name.startswith("steadygpt.model")}
    digest = hashlib.sha256()
    for name in sorted(names):
        with suppress(KeyError, OSError, TypeError):  # a notebook has no file
            digest.update(inspect.getsource(sys.modules[name]).encode())
    return digest.hexdigest() if names else None
