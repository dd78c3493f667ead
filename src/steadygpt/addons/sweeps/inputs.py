"""What a trial reads besides its settings: text, models and code. If any changes, it runs anew."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

import steadygpt
from steadygpt.cli.config_files import ConfigFile, expand_configs
from steadygpt.cli.parser import STOCK_KEYS
from steadygpt.data import cache
from steadygpt.data.reading.formats import suffix_of
from steadygpt.data.reading.sources import find_source, fingerprint
from steadygpt.errors import UserError
from steadygpt.runs.checkpoint import read_best
from steadygpt.runs.locating import fetched
from steadygpt.runs.own_code import own_files

_TEXTS = ("data.path", "data.val_path", "data.test_path")
_MODELS = ("model.init_from", "data.tokenizer")


def input_hashes(settings: dict[str, Any]) -> list[str]:
    """`settings` are flat, and have their secrets."""
    hashes = []
    for key, value in settings.items():
        is_own = key not in STOCK_KEYS or isinstance(value, dict)  # a class with its arguments
        is_argument = is_own and key.startswith(("model.", "data."))
        for name in _strings(value):
            if key in _MODELS:
                hashes.append(_model_hash(name))
            elif key in _TEXTS or (is_argument and _may_be_input(name)):
                try:
                    exclude = settings.get("data.exclude") if key in _TEXTS else None
                    hashes.append(_content_hash(name, exclude))
                except UserError:  # a class of the user's own may mean something else by it
                    if key in _TEXTS and not settings.get("data.class_path"):
                        raise
    return hashes + sorted(map(cache.file_sha256, _code(settings)))


def _code(settings: dict[str, Any]) -> set[Path]:
    """Ours, which may be edited, and that of each class that a setting names."""
    modules = {name.rpartition(".")[0] for name in _strings(settings)} & sys.modules.keys()
    return {*Path(steadygpt.__file__).parent.rglob("*.py"), *own_files(modules)}


def watching(settings: dict[str, Any], arguments: list[str]) -> Callable[[], bool]:
    """Whether all that a trial reads is still as it is now."""

    def inputs() -> list[object]:
        configs = [each for each in expand_configs(arguments) if isinstance(each, ConfigFile)]
        # By their times too, since a trial may have read an edit that has been undone.
        edited = [*_code(settings), *filter(Path.is_file, (Path(each.name) for each in configs))]
        times = {file: file.stat().st_mtime_ns for file in edited}
        return [input_hashes(settings), times, *(yaml.serialize(each.mapping) for each in configs)]

    def is_unchanged() -> bool:
        with suppress(UserError, OSError):  # it is gone, or damaged
            return inputs() == before
        return False

    before = inputs()
    return is_unchanged


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str) and value:
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _may_be_input(name: str) -> bool:
    """An argument of the user's own class. The current folder changes with the sweep itself."""
    return os.path.exists(path := os.path.expanduser(name)) and not os.path.samefile(path, ".")


def _content_hash(name: str, exclude: str | list[str] | None = None) -> str:
    """With a folder's names, which may make a file the validation or the test set."""
    source = find_source(name, exclude=exclude)
    names = [str(file) for file in source.files] if source.is_collection else []
    return cache.key(fingerprint(source, suffix_of), names)


def _model_hash(name: str) -> str:
    """A name on the hub stands for itself, since what the hub has answered is kept."""
    path = fetched(name, "one")
    if (path / "checkpoints").is_dir():
        path = read_best(path, verify=False).path
    return _content_hash(str(path)) if path.exists() else ""
