"""The names of the files that a run writes. Any other file in its folder is someone else's."""

import re
from pathlib import Path

LOCK = ".lock"  # held by the one process that writes the run
RECORD = "run.json"
TIMING = "timing.json"
CONFIG = "config.yaml"
EVENTS = "events.out.tfevents"  # begins the name of each of TensorBoard's files
CODE = "code"  # the source that an earlier release copied into a run
CHECKPOINTS = "checkpoints"

# In the folder of the checkpoints.
LAST = "last.ckpt"
GOOD = "good.ckpt"  # which a diverged run can go back to
SHARDS = "shards"
SET_ASIDE = "set_aside_"  # begins the name of each folder of files that were in the run's way

# Like step=200-val_loss=1.2345.ckpt.
_TOP_K_NAME = re.compile(r"step=(\d+)-\w+=(-?\d+\.\d{4})\.ckpt")


def top_k_template(monitor: str) -> str:
    """Return ModelCheckpoint's `filename`, which gives names like step=200-val_loss=1.2345."""
    label = re.sub(r"\W", "_", monitor)  # a slash in a metric's name would make a folder
    return f"step={{step}}-{label}={{{monitor}:.4f}}"


def step_in_name(checkpoint: Path) -> int | None:
    """Read the step from the name of a top-k file. Return None for any other file."""
    match = _TOP_K_NAME.fullmatch(checkpoint.name)
    return int(match[1]) if match else None


def is_live_checkpoint(run: Path, path: Path) -> bool:
    """Tell whether `path` is a checkpoint that the run wrote, and has not set aside."""
    has_such_a_name = path.name in (LAST, GOOD) or step_in_name(path) is not None
    return path.parent == run / CHECKPOINTS and has_such_a_name


def is_record(run: Path, path: Path) -> bool:
    """Tell whether `path` describes the run: its record, timings, config or TensorBoard log."""
    has_such_a_name = path.name in (RECORD, TIMING, CONFIG) or path.name.startswith(EVENTS)
    return path.parent == run and has_such_a_name
