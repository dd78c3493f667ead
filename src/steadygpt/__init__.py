"""Pretrain a GPT on your own text with PyTorch Lightning. docs/python.md describes these names."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from steadygpt.dispatch import run
    from steadygpt.errors import UserError
    from steadygpt.inference.language_model import LanguageModel
    from steadygpt.inference.loading import load
    from steadygpt.inference.scoring import Score
    from steadygpt.model.gpt import GPT
    from steadygpt.runs.record import RunResult
    from steadygpt.training.callbacks.averaging import WeightAverage
    from steadygpt.training.callbacks.checkpoints import LastCheckpoint, TopK
    from steadygpt.training.callbacks.stopping import CleanStop, ResumableEarlyStopping
    from steadygpt.training.callbacks.tensorboard import TextSamples
    from steadygpt.training.datamodule import TextDataModule
    from steadygpt.training.guarantees import guarantees
    from steadygpt.training.module import GPTModule
    from steadygpt.training.saving import AtomicCheckpointIO

_HOMES = {
    "AtomicCheckpointIO": "training.saving",
    "CleanStop": "training.callbacks.stopping",
    "GPT": "model.gpt",
    "GPTModule": "training.module",
    "LanguageModel": "inference.language_model",
    "LastCheckpoint": "training.callbacks.checkpoints",
    "ResumableEarlyStopping": "training.callbacks.stopping",
    "RunResult": "runs.record",
    "Score": "inference.scoring",
    "TextDataModule": "training.datamodule",
    "TextSamples": "training.callbacks.tensorboard",
    "TopK": "training.callbacks.checkpoints",
    "UserError": "errors",
    "WeightAverage": "training.callbacks.averaging",
    "guarantees": "training.guarantees",
    "load": "inference.loading",
    "run": "dispatch",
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
    if name not in _HOMES:
        raise AttributeError(f"module 'steadygpt' has no attribute {name!r}")
    return getattr(importlib.import_module(f"steadygpt.{_HOMES[name]}"), name)
