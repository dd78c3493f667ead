"""Pretrain a GPT on your own text with PyTorch Lightning. docs/python.md describes these names."""

import importlib.util
from typing import TYPE_CHECKING, Any

from steadygpt import seams

__version__ = "0.4.0"

if TYPE_CHECKING:
    from steadygpt.cli.from_python import run
    from steadygpt.datamodule import TextDataModule
    from steadygpt.errors import UserError
    from steadygpt.inference.language_model import LanguageModel
    from steadygpt.inference.loading import load
    from steadygpt.inference.scoring import Score
    from steadygpt.model.gpt import GPT
    from steadygpt.module import GPTModule
    from steadygpt.runs.record import RunResult
    from steadygpt.training.checkpoints.averaging import WeightAverage
    from steadygpt.training.checkpoints.keeping import LastCheckpoint, TopK
    from steadygpt.training.checkpoints.saving import AtomicCheckpointIO
    from steadygpt.training.guarantees import guarantees
    from steadygpt.training.logs.samples import TextSamples
    from steadygpt.training.stopping import CleanStop, ResumableEarlyStopping

_MODULE_OF_NAME = {
    "AtomicCheckpointIO": "steadygpt.training.checkpoints.saving",
    "CleanStop": "steadygpt.training.stopping",
    "GPT": "steadygpt.model.gpt",
    "GPTModule": "steadygpt.module",
    "LanguageModel": "steadygpt.inference.language_model",
    "LastCheckpoint": "steadygpt.training.checkpoints.keeping",
    "ResumableEarlyStopping": "steadygpt.training.stopping",
    "RunResult": "steadygpt.runs.record",
    "Score": "steadygpt.inference.scoring",
    "TextDataModule": "steadygpt.datamodule",
    "TextSamples": "steadygpt.training.logs.samples",
    "TopK": "steadygpt.training.checkpoints.keeping",
    "UserError": "steadygpt.errors",
    "WeightAverage": "steadygpt.training.checkpoints.averaging",
    "guarantees": "steadygpt.training.guarantees",
    "load": "steadygpt.inference.loading",
    "run": "steadygpt.cli.from_python",
}
__all__ = [
    "GPT",
    "AtomicCheckpointIO",
    "CleanStop",
    "GPTModule",
    "LanguageModel",
    "LastCheckpoint",
    "ResumableEarlyStopping",
    "RunResult",
    "Score",
    "TextDataModule",
    "TextSamples",
    "TopK",
    "UserError",
    "WeightAverage",
    "guarantees",
    "load",
    "run",
]


def __getattr__(name: str) -> Any:
    """Import on first use, so that `steadygpt --help` does not wait for torch."""
    if name in _MODULE_OF_NAME:
        return getattr(importlib.import_module(_MODULE_OF_NAME[name]), name)
    is_submodule = importlib.util.find_spec(f"{__name__}.{name}")  # `from ... import` asks us first
    if not is_submodule:
        from steadygpt.seams.shipped import refuse_deleted_public_name

        refuse_deleted_public_name(name)
    raise AttributeError(f"module 'steadygpt' has no attribute {name!r}")


def _add_names_of_addons() -> None:
    """Export each add-on's public names too, like `steadygpt.PreferenceModule`."""
    for addon_name, addon in seams.working().items():
        for name, module in addon.public_names.items():
            _MODULE_OF_NAME[name] = seams.module_in(addon_name, module)
            __all__.append(name)


_add_names_of_addons()
