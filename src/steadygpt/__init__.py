"""Pretrain a GPT on your own text with PyTorch Lightning. docs/python.md describes these names."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

if TYPE_CHECKING:
    from steadygpt.cli.dispatch import run
    from steadygpt.datamodule import TextDataModule
    from steadygpt.engine.callbacks.averaging import WeightAverage
    from steadygpt.engine.callbacks.checkpoints import LastCheckpoint, TopK
    from steadygpt.engine.callbacks.samples import TextSamples
    from steadygpt.engine.callbacks.stopping import CleanStop, ResumableEarlyStopping
    from steadygpt.engine.guarantees import guarantees
    from steadygpt.engine.saving import AtomicCheckpointIO
    from steadygpt.errors import UserError
    from steadygpt.inference.language_model import LanguageModel
    from steadygpt.inference.loading import load
    from steadygpt.inference.scoring import Score
    from steadygpt.model.gpt import GPT
    from steadygpt.model.lora import adapters_off
    from steadygpt.module import GPTModule
    from steadygpt.preference import PreferenceModule
    from steadygpt.runs.record import RunResult

_HOMES = {
    "AtomicCheckpointIO": "engine.saving",
    "CleanStop": "engine.callbacks.stopping",
    "GPT": "model.gpt",
    "GPTModule": "module",
    "LanguageModel": "inference.language_model",
    "LastCheckpoint": "engine.callbacks.checkpoints",
    "PreferenceModule": "preference",
    "ResumableEarlyStopping": "engine.callbacks.stopping",
    "RunResult": "runs.record",
    "Score": "inference.scoring",
    "TextDataModule": "datamodule",
    "TextSamples": "engine.callbacks.samples",
    "TopK": "engine.callbacks.checkpoints",
    "UserError": "errors",
    "WeightAverage": "engine.callbacks.averaging",
    "adapters_off": "model.lora",
    "guarantees": "engine.guarantees",
    "load": "inference.loading",
    "run": "cli.dispatch",
}
__all__ = [
    "GPT",
    "AtomicCheckpointIO",
    "CleanStop",
    "GPTModule",
    "LanguageModel",
    "LastCheckpoint",
    "PreferenceModule",
    "ResumableEarlyStopping",
    "RunResult",
    "Score",
    "TextDataModule",
    "TextSamples",
    "TopK",
    "UserError",
    "WeightAverage",
    "adapters_off",
    "guarantees",
    "load",
    "run",
]


def __getattr__(name: str) -> Any:
    """Import on first use, so that `steadygpt --help` does not wait for torch."""
    if name not in _HOMES:
        raise AttributeError(f"module 'steadygpt' has no attribute {name!r}")
    return getattr(importlib.import_module(f"steadygpt.{_HOMES[name]}"), name)
