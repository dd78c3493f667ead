"""What a checkpoint holds besides Lightning's own, so that it can be used with nothing else."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import PurePath
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from steadygpt.datamodule import text_of, tokenizer_of
from steadygpt.engine import distributed
from steadygpt.engine.callbacks import Order, find, overrides
from steadygpt.engine.callbacks.figures import Figures
from steadygpt.engine.callbacks.scores import Scores
from steadygpt.engine.callbacks.steps import Steps
from steadygpt.engine.distributed import local_shard
from steadygpt.engine.loop import stated_limits
from steadygpt.errors import Diverged
from steadygpt.model.lora import Lora, has_adapters
from steadygpt.model.protocol import is_stock, shape_of
from steadygpt.runs.checkpoint import FORMAT_VERSION, OUR_KEY, Extras
from steadygpt.support.places import scrubbed


class Contents(Callback):
    order = Order.STATE

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        describe_model(pl_module, checkpoint)


def describe_model(module: LightningModule, checkpoint: dict[str, Any]) -> None:
    """Raises rather than let a value that is not finite be saved."""
    trainer = module.trainer
    if figures := find(trainer, Figures):
        figures.catch_up(trainer)
    # A finite gradient can still make an update overflow.
    finite = all(local_shard(weight.detach()).sum().isfinite() for weight in module.parameters())
    if distributed.in_any(not finite):
        raise Diverged("weights", trainer.global_step)

    ours: Extras = checkpoint.setdefault(OUR_KEY, {})
    ours["format_version"] = FORMAT_VERSION
    network = getattr(module, "network", module)
    shape = shape_of(network)
    ours["base_architecture"] = asdict(shape) if shape else None
    is_ours = is_stock(network) and not overrides(module, "forward")
    ours["architecture"] = ours["base_architecture"] if is_ours else None

    text, (tokenizer, start_token) = text_of(trainer), tokenizer_of(module)
    ours["tokenizer"] = tokenizer.definition if tokenizer else None
    ours["start_token"] = start_token
    ours["conventions"] = asdict(tokenizer.conventions) if tokenizer else {}
    lora = Lora.from_settings(module.hparams) if has_adapters(network) else None
    ours["lora"] = asdict(lora) if lora else None
    ours["data"] = asdict(text.card) if text else None
    ours["listed_files"] = text.corpus.file_ids if text else None
    ours["reader"] = text.resumed.get("reader") if text else None
    ours["data_defaults"] = text.settings_kept_on_resuming if text else {}
    steps, scores = find(trainer, Steps), find(trainer, Scores)
    ours["schedule"] = None
    if steps and steps.horizon and hasattr(module, "plan_schedule"):
        ours["schedule"] = asdict(module.plan_schedule(0, steps.horizon))  # type: ignore[operator]
    ours["best"] = scores.best if scores else {}
    ours["scores"] = scores.of_step(trainer.global_step) if scores else {}
    for key in ("hyper_parameters", "datamodule_hyper_parameters"):
        if key in checkpoint:
            checkpoint[key] = plain_values(checkpoint[key])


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
    names = ("max_epochs", "gradient_clip_val", "precision")
    stated = {name: getattr(trainer, name) for name in names} | asdict(stated_limits(trainer))
    return {
        "model": plain_values(trainer.lightning_module.hparams),
        "trainer": plain_values(stated),
    }
