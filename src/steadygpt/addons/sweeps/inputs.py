"""What a trial reads besides its settings: text, models and code. If any changes, it runs anew.

A *trial* is one run of a sweep.
"""

import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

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
from steadygpt.runs.own_imports import own_files
from steadygpt.seams.datasets import dataset_named

_TEXT_KEYS = ("data.path", "data.val_path", "data.test_path")
_MODEL_KEYS = ("model.init_from", "data.tokenizer", "data.chat_template")


# Hashing the inputs


def input_hashes(settings: dict[str, Any]) -> list[str]:
    """Hash each text, model and source file that a trial with these settings reads.

    The hashes go into the name of the trial's folder, so a changed input makes the trial run anew.
    `settings` has dotted keys, like "data.path", and keeps its secrets so that URLs can be opened.
    """
    hashes = []
    for key, value in settings.items():
        if key in _MODEL_KEYS:
            hashes += [_model_hash(name) for name in _strings_in(value)]
        elif key in _TEXT_KEYS:
            hashes += _text_hashes(value, settings)
        elif _is_for_own_class(key, value):
            hashes += _argument_hashes(value)
    code_hashes = sorted(cache.file_sha256(file) for file in _source_files(settings))
    return hashes + code_hashes


def _model_hash(name: str) -> str:
    """Hash the files of a model, a tokenizer or a chat template, or for a run its best checkpoint.

    A name that is not a path, like a model's on the hub, gives "". Such a model cannot change,
    since the version that was downloaded first stays in the cache.
    """
    path = fetched(name, checkpoints="one")  # a local path: anything remote is downloaded first
    is_run_folder = (path / "checkpoints").is_dir()
    if is_run_folder:
        path = read_best(path, verify=False).path
    return _content_hash(str(path)) if path.exists() else ""


def _text_hashes(value: Any, settings: dict[str, Any]) -> list[str]:
    """Hash each source of text that a setting like `data.path` names."""
    hashes = []
    for name in _strings_in(value):
        try:
            hashes.append(_content_hash(name, settings.get("data.exclude")))
        except UserError:
            # A data module of the user's own may mean something else by the name.
            if not settings.get("data.class_path"):
                raise
    return hashes


def _is_for_own_class(key: str, value: Any) -> bool:
    """Tell whether a setting holds arguments for a user's own model or data class.

    Such arguments may name files, which must then be hashed too.
    """
    is_model_or_data = key.startswith(("model.", "data."))
    is_unknown_to_steadygpt = key not in STOCK_KEYS  # the built-in classes' settings
    is_class_with_arguments = isinstance(value, dict)  # like {class_path: ..., init_args: ...}
    return is_model_or_data and (is_unknown_to_steadygpt or is_class_with_arguments)


def _argument_hashes(value: Any) -> list[str]:
    """Hash the files and folders that the arguments of a user's own class seem to name."""
    hashes = []
    for name in _strings_in(value):
        path = os.path.expanduser(name)
        # The current folder is left out: the sweep writes its runs there, which changes the hash.
        if not os.path.exists(path) or os.path.samefile(path, "."):
            continue
        try:
            hashes.append(_content_hash(name))
        except UserError:  # unreadable as text, so the argument may not be meant as a path
            continue
    return hashes


def _content_hash(name: str, exclude: str | list[str] | None = None) -> str:
    """Hash a file, a folder of text without the files matching `exclude`, or a hosted dataset.

    A folder's file names are hashed too, since a name can mark a file as validation or test data.
    """
    dataset = dataset_named(name)
    if dataset:  # its revision identifies its content, so nothing is downloaded
        return dataset.revision
    source = find_source(name, exclude=exclude)
    file_names = [str(file) for file in source.files] if source.is_collection else []
    # `fingerprint` hashes each file's bytes, and its suffix, which decides how it is read.
    return cache.key(fingerprint(source, suffix_of), file_names)


def _source_files(settings: dict[str, Any]) -> set[Path]:
    """List the code that a trial runs: steadygpt's source files, and those of the user's classes.

    An edit to any of these files could change the trial's result.
    """
    # A class is named like my_module.MyClass, and parsing the settings has imported its module. So
    # cut every string at its last dot, and keep the results that name an imported module.
    possible_modules = {text.rpartition(".")[0] for text in _strings_in(settings)}
    named_modules = possible_modules & sys.modules.keys()
    package_folder = Path(steadygpt.__file__).parent
    return {*package_folder.rglob("*.py"), *own_files(named_modules)}


def _strings_in(value: Any) -> Iterator[str]:
    """Yield each string that is not empty, at any depth of a value's lists and dictionaries."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _strings_in(item)
    elif isinstance(value, str) and value:
        yield value


# Noticing an edit while the sweep runs


class _Snapshot(NamedTuple):
    """The state of a trial's inputs at one moment."""

    hashes: list[str]
    configs: list[str]  # the text of each
    # Of the code and the configs. They show an edit that was undone, which a trial may have read.
    modified_times_ns: dict[Path, int]


def watch_inputs(settings: dict[str, Any], arguments: list[str]) -> Callable[[], bool]:
    """Record a trial's inputs now, and return a function that tells whether they are unchanged.

    The sweep uses it to notice a text, a config or code that is edited while the trials run.
    `arguments` is the trial's command line, which names its config files.
    """
    at_start = _snapshot(settings, arguments)

    def is_unchanged() -> bool:
        """Look at the inputs again, and compare."""
        try:
            return _snapshot(settings, arguments) == at_start
        except (UserError, OSError):  # an input is gone, or damaged
            return False

    return is_unchanged


def _snapshot(settings: dict[str, Any], arguments: list[str]) -> _Snapshot:
    """Record the present state of a trial's texts, models, code and config files."""
    configs = [item for item in expand_configs(arguments) if isinstance(item, ConfigFile)]
    local_configs = [Path(config.name) for config in configs if Path(config.name).is_file()]
    editable_files = [*_source_files(settings), *local_configs]
    return _Snapshot(
        modified_times_ns={file: file.stat().st_mtime_ns for file in editable_files},
        hashes=input_hashes(settings),
        configs=[yaml.serialize(config.mapping) for config in configs],
    )
