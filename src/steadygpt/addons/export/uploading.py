"""The command that puts an export on the Hugging Face hub. It is printed, and never run."""

import glob
import re
from pathlib import Path

from steadygpt.support import display

# What a repository's name cannot have, like the space of "my model" or the dashes of "a--b".
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_.-]+|[.-]{2,}")
_LONGEST_NAME = 96  # the hub's limit


def upload_command(target: Path, exported_names: list[str]) -> str:
    """Return the `hf upload` that makes a private repository of an exported file or folder.

    `exported_names` are the files that the export has written. Only they are to be uploaded.
    """
    words = ["hf", "upload", _repository_name(target), _as_argument(target), "--private"]
    # `--overwrite` leaves the user's other files in a folder, and those are not for the hub.
    if target.is_dir() and any(entry.name not in exported_names for entry in target.iterdir()):
        words += [f"--include={glob.escape(name)}" for name in exported_names]
    return display.quoted(*words)


def _repository_name(target: Path) -> str:
    """Turn the export's name into one that the hub takes for a repository.

    It has no `owner/`, so the hub puts it under the user's own account.
    """
    title = target.name if target.is_dir() else target.stem
    words = [word.strip(".-") for word in _NOT_IN_A_NAME.split(title)]
    name = "-".join(word for word in words if word)[:_LONGEST_NAME]
    # The hub refuses a name that ends in .git, or has a dot or a dash at either end.
    name = name.removesuffix(".git").strip(".-")
    return name or "model"


def _as_argument(path: Path) -> str:
    """Write a path so that no program takes it for an option."""
    typed = display.short(path)
    return f"./{typed}" if typed.startswith("-") else typed
