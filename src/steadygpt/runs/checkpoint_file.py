"""A checkpoint's file: its format, our keys in it, and loading it without running any code.

`checkpoint.py` builds on this, for the commands that use a stored model or resume a run.
"""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from steadygpt.errors import UserError
from steadygpt.runs.record import refuse_newer_format
from steadygpt.support import display

FORMAT_VERSION = 4
OUR_KEY = "steadygpt"  # what we add to Lightning's checkpoint lies under this one key
# The keys of two callbacks' states, under `callbacks`.
TOP_K_STATE = "top_k"
EARLY_STOPPING_STATE = "early_stopping"


class DamagedCheckpoint(UserError):
    """A checkpoint's file, or its shards, cannot be read whole."""


def load_contents(path: Path, verify: bool) -> dict[str, Any]:
    """Load a checkpoint's file as it is, or refuse one that is missing, damaged or unsafe.

    Tensors are mapped, not read. `verify` checks every byte against the file's own CRCs.
    """
    name = display.short(path)
    if not path.is_file():
        raise UserError(f"There is no checkpoint at {name}. Check the path, or the run's name.")
    try:
        with zipfile.ZipFile(path) as archive:  # torch itself does not check the CRCs
            if verify and archive.testzip() is not None:
                raise zipfile.BadZipFile
        contents = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except PermissionError:
        raise UserError(f"{name} may not be read. Change its permissions.") from None
    except pickle.UnpicklingError:
        raise UserError(
            f"{name} holds more than weights and plain values. Loading it could run code, "
            "so it was not loaded. Use a checkpoint that steadygpt wrote."
        ) from None
    except Exception:  # damage surfaces as almost any error
        raise DamagedCheckpoint(f"{name} is damaged, or is not a checkpoint.") from None
    if not isinstance(contents, dict) or not isinstance(contents.get(OUR_KEY), dict):
        raise UserError(f"{name} is not a steadygpt checkpoint. Use one that fit wrote.")
    refuse_newer_format(contents[OUR_KEY].get("format_version"), FORMAT_VERSION, name)
    return contents
