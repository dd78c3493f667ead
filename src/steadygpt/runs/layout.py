"""The names of the files that a run writes. Any other file in its folder is someone else's."""

import re
from collections.abc import Iterable
from pathlib import Path

LOCK = ".lock"  # held by the one process that writes the run
CHECKPOINTS, SHARDS = "checkpoints", "shards"
LAST, GOOD = "last.ckpt", "good.ckpt"
RECORD, TIMING, CONFIG = "run.json", "timing.json", "config.yaml"
EVENTS = "events.out.tfevents"
SET_ASIDE = "set_aside_"
CODE = "code"  # the source that an earlier release copied into a run

_TOP_K_NAME = re.compile(r"step=(\d+)-\w+=(-?\d+\.\d{4})\.ckpt")


def top_k_template(monitor: str) -> str:
    label = re.sub(r"\W", "_", monitor)
    return f"step={{step}}-{label}={{{monitor}:.4f}}"


def step_in_name(checkpoint: Path) -> int | None:
    match = _TOP_K_NAME.fullmatch(checkpoint.name)
    return int(match[1]) if match else None


def is_live_checkpoint(run: Path, path: Path) -> bool:
    is_named_so = path.name in (LAST, GOOD) or step_in_name(path) is not None
    return path.parent == run / CHECKPOINTS and is_named_so


def is_record(run: Path, path: Path) -> bool:
    is_named_so = path.name in (RECORD, TIMING, CONFIG) or path.name.startswith(EVENTS)
    return path.parent == run and is_named_so


def next_set_aside(run: Path, remote_files: Iterable[Path] = ()) -> Path:
    """A folder for what is in a run's way, which exists neither here nor among those files."""
    taken, number = {path.parent for path in remote_files}, 1
    while (folder := run / CHECKPOINTS / f"{SET_ASIDE}{number}") in taken or folder.exists():
        number += 1
    return folder
