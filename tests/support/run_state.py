"""Everything about a finished run that an interruption must not change."""

import json
import logging
from pathlib import Path

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from steadygpt.runs.checkpoint import read_checkpoint
from steadygpt.runs.shards import whole

SPEEDS = ("tokens_per_second", "utilization")


def events(run: Path) -> EventAccumulator:
    logging.getLogger("tensorboard").setLevel(logging.ERROR)
    return EventAccumulator(str(run), size_guidance={"scalars": 0, "tensors": 0}).Reload()


def curves(run: Path) -> dict[str, list[tuple[int, float]]]:
    logged = events(run)
    return {
        tag: [(point.step, point.value) for point in logged.Scalars(tag)]
        for tag in logged.Tags()["scalars"]
    }


def whole_checkpoint(path: Path) -> dict:
    """What `torch.load` gives, with the tensors that a sharded or LoRA run stores beside it."""
    return whole(read_checkpoint(path).contents)


def _bits(value):
    if isinstance(value, torch.Tensor):
        return value.numpy().tobytes()
    if isinstance(value, dict):
        return {key: _bits(item) for key, item in value.items()}
    return [_bits(item) for item in value] if isinstance(value, list | tuple) else value


def run_state(run: Path) -> dict:
    files = {
        path.name: whole_checkpoint(path)
        for path in sorted((run / "checkpoints").glob("*.ckpt"))
        if path.name != "good.ckpt"
    }
    last, record = files.pop("last.ckpt"), json.loads((run / "run.json").read_text())
    return {
        "weights": _bits(last["state_dict"]),
        "optimizer state": _bits(last["optimizer_states"]),
        "callback state": _bits(last["callbacks"]),
        "top-k files": {name: _bits(saved["state_dict"]) for name, saved in files.items()},
        "logged curves": {k: repr(v) for k, v in curves(run).items() if k not in SPEEDS},  # NaN too
        "recovery's events": record.get("events", []),
        "outcome": {k: v for k, v in record.items() if k.startswith(("status", "step", "best"))},
    }


def differences(a: Path, b: Path) -> list[str]:
    first, second = run_state(a), run_state(b)
    return [name for name in first if first[name] != second[name]]
