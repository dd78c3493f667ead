"""What a checkpoint says of its model, so that it can be used with nothing else.

With it comes a probe of the logits, and a network that does not give them is refused.
"""

import hashlib
import inspect
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path, PurePath
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from steadygpt import seams
from steadygpt.data.tokens.tokenizer import Conventions
from steadygpt.errors import Diverged
from steadygpt.model.adapter_layers import has_adapters
from steadygpt.model.probe import Probe, forward_of, rounding_of
from steadygpt.model.protocol import shape_of
from steadygpt.runs.checkpoint import FORMAT_VERSION, OUR_KEY, read_frozen_weights
from steadygpt.runs.extras import Extras
from steadygpt.runs.finding_code import another_model
from steadygpt.seams.networks import AddsAdapters
from steadygpt.support import display
from steadygpt.support.places import scrubbed
from steadygpt.training import distributed
from steadygpt.training.callbacks import find
from steadygpt.training.distributed import local_shard
from steadygpt.training.logs.step_logger import StepLogger
from steadygpt.training.loop import stated_epochs, stated_limits, trainer_of
from steadygpt.training.overrides import is_stock_module, overrides
from steadygpt.training.resume.seeding import keeping_random_state
from steadygpt.training.scores.latest_and_best import Scores
from steadygpt.training.state import state_of
from steadygpt.training.text.on_disk import text_of, tokenizer_of

_LIBRARIES = ("builtins", "typing", "abc", "torch", "torchmetrics", "lightning", "steadygpt")
_SWAPPED = "current_model_state"  # Lightning's WeightAveraging saves other weights than it trains


class Description(Callback):
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._code = code_hash(pl_module, with_helpers=True)  # now, since a file may be edited
        self._expected: Probe | None = None

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint.setdefault(OUR_KEY, {})["code"] = self._code
        describe(pl_module, checkpoint)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        ours = checkpoint.get(OUR_KEY, {})
        # The user's code may depend on what a hook will set, like a temperature for each epoch.
        is_unedited = self._code is not None and ours.get("code") == self._code
        if ours.get("probe") and not (is_unedited and _may_have_state(pl_module)):
            self._expected = Probe(**ours["probe"])
            self._kept_code = {"kept_code": ours.get("kept_code")}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The weights are loaded, and on their device."""
        probe, self._expected = self._expected, None
        if probe and distributed.in_any(not probe.accepts_network(pl_module)):
            path = Path(str(trainer.ckpt_path))
            refusal = another_model(display.short(path), self._kept_code, path)
            refusal.agreed = True
            raise refusal

    on_validation_start = on_test_start = on_predict_start = on_fit_start


def describe(module: LightningModule, checkpoint: dict[str, Any]) -> None:
    """Raises rather than let a value that is not finite be saved."""
    trainer, state = module.trainer, state_of(module.trainer)
    if logger := find(trainer, StepLogger):
        logger.steps.catch_up()
    # A finite gradient can still make an update overflow.
    finite = all(local_shard(weight.detach()).sum().isfinite() for weight in module.parameters())
    if distributed.in_any(not finite):
        raise Diverged("weights", trainer.global_step)

    ours: Extras = checkpoint.setdefault(OUR_KEY, {})
    ours["format_version"], ours["precision"] = FORMAT_VERSION, trainer.precision
    network = getattr(module, "network", module)
    shape = shape_of(network)
    ours["base_architecture"] = asdict(shape) if shape else None
    ours["architecture"] = ours["base_architecture"] if is_stock_module(module) else None

    text, (tokenizer, start_token) = text_of(trainer), tokenizer_of(module)
    ours["tokenizer"] = tokenizer.definition if tokenizer else None
    ours["start_token"] = start_token
    ours["conventions"] = asdict(tokenizer.conventions) if tokenizer else {}
    if has_adapters(network):
        for addon in seams.addons_with(AddsAdapters):
            checkpoint[OUR_KEY] |= addon.describe(module.hparams)
    ours["data"] = asdict(text.card) if text else None
    ours["listed_files"] = text.corpus.file_ids if text else None
    ours["reader"] = text.resumed.get("reader") if text else None
    ours["data_defaults"] = text.settings_kept_on_resuming if text else {}
    ours["schedule"] = None
    if state.horizon and hasattr(module, "plan_schedule"):
        ours["schedule"] = asdict(module.plan_schedule(0, state.horizon))  # type: ignore[operator]
    scores = find(trainer, Scores) or Scores()
    ours["best"] = scores.best
    ours["scores"] = scores.of_step(trainer.global_step)
    probe = None if _SWAPPED in checkpoint else _probe_of(module)
    ours["probe"] = asdict(probe) if probe else None
    for key in ("hyper_parameters", "datamodule_hyper_parameters"):
        if key in checkpoint:
            checkpoint[key] = plain_values(checkpoint[key])


def describe_if_missing(module: LightningModule, checkpoint: dict[str, Any]) -> None:
    """Describe the module where no `Description` has, as in a save of the weights alone."""
    if "format_version" not in checkpoint.get(OUR_KEY, {}):
        describe(module, checkpoint)


def take_description(module: Any, checkpoint: dict[str, Any]) -> None:
    """Do for Lightning's own ways to load, like `load_from_checkpoint`, what no callback can."""
    trainer = trainer_of(module)
    read_frozen_weights(checkpoint, Path(str(trainer.ckpt_path)) if trainer else None)
    ours = checkpoint.get(OUR_KEY, {})
    if trainer:
        return
    if ours.get("tokenizer"):
        conventions = ours.get("conventions", {}) | {"start_token": ours["start_token"]}
        module.weights_source.tokenizer = ours["tokenizer"]
        module.weights_source.conventions = Conventions(**conventions)

    def check_probe(*_: Any) -> None:
        hook.remove()
        if ours.get("probe") and not Probe(**ours["probe"]).accepts_network(module):
            raise another_model("the checkpoint", ours)

    hook = module.register_load_state_dict_post_hook(check_probe)


def _may_have_state(module: LightningModule) -> bool:
    return not is_stock_module(module) or overrides(module, "on_load_checkpoint")


def _probe_of(module: LightningModule) -> Probe | None:
    """None for a module that does not turn tokens into the same logits each time."""
    text, forward = text_of(module.trainer), forward_of(module)
    sizes: Any = text or module.hparams
    end = text.corpus.tokenizer.end_of_text if text else None

    def take() -> Probe:
        return Probe.take(forward, sizes.vocab_size, sizes.context_length, rounding_of(module), end)

    with suppress(Exception), keeping_random_state(module.device):  # a check never fails a run
        probe = take()
        return probe if is_stock_module(module) or probe.accepts(forward) else None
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


def plain_values(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Without classes and objects, which a weights-only load would refuse. A path becomes text."""

    def is_plain(value: Any) -> bool:
        if type(value) in (list, tuple, dict):
            return all(map(is_plain, value.items() if isinstance(value, dict) else value))
        return type(value) in (bool, int, float, str, type(None))

    as_text = {k: str(v) if isinstance(v, PurePath) else v for k, v in settings.items()}
    return scrubbed({name: value for name, value in as_text.items() if is_plain(value)})


def stated_settings(trainer: Trainer) -> dict[str, Any]:
    """What stands in for the command line's settings under a user's own Trainer."""
    stated = {
        "max_epochs": stated_epochs(trainer),
        "gradient_clip_val": trainer.gradient_clip_val,
        "precision": trainer.precision,
    } | asdict(stated_limits(trainer))
    return {
        "model": plain_values(trainer.lightning_module.hparams),
        "trainer": plain_values(stated),
    }
