"""A dataset's splits and their files: as its card declares them, or else by the hub's names.

The *card* is the dataset's README. Its YAML header lists *configs*, which are variants of the
dataset, like one for each language. A config has *splits*, like `train` and `test`.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any

from fsspec.utils import glob_translate

from steadygpt.addons.datasets.address import Address
from steadygpt.addons.datasets.hub import Snapshot
from steadygpt.data.reading.sources import README_OR_LICENCE
from steadygpt.errors import UserError

Splits = dict[str, list[str]]  # the paths of each split's files, by its name
UNNAMED = "files that name no split"  # stands for a split's name

_MOST_NAMES = 12  # in one message
_KEYS_OF_FILES = {"config_name", "data_files", "data_dir", "default", "description", "version"}
_METADATA = {"config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json"}
_SCRIPT = re.compile(r"\.(py|ipynb|sh)$")
# Like a.parquet and a.jsonl.zst.
_DATA_FILE = re.compile(r"\.(parquet|jsonl?|ndjson|[ct]sv|txt|zip|tar)(\.|$)", re.IGNORECASE)
# Like data/train_sft-00000-of-00003.parquet, which is how the hub's own tools write a split.
_SHARD = re.compile(r"data/(?P<split>\w+)-\d{5}-of-\d{5}[^/]*")
# The words by which the hub knows a split. Of a name with several, the first here decides.
_WORDS_OF_SPLITS = {
    "test": {"test", "testing", "eval", "evaluation"},
    "validation": {"validation", "valid", "dev", "val"},
    "train": {"train", "training"},
}


@dataclass(frozen=True)
class Layout:
    splits: Splits
    unused_options: list[str] = field(default_factory=list)  # of the config, like `sep`


def layout_of(snapshot: Snapshot, address: Address) -> Layout:
    """Find each split's files, for the config (the dataset's variant) that the URL chooses."""
    paths = list(snapshot.sizes)
    if address.inside:  # the URL names a file, folder or glob, so the README's configs are ignored
        return Layout(_splits_by_name(_named_files(paths, address)))
    header = snapshot.card_header()
    try:
        config = _chosen_config(header.get("configs") or [], address)
        splits = _splits_of(config, paths, address)
    except UserError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError):  # the YAML has another shape
        raise snapshot.damaged_card() from None
    # The config's other keys are reading options, like `sep`. They are ignored, with a notice.
    unused_options = sorted(config.keys() - _KEYS_OF_FILES)
    return Layout(splits, unused_options)


def some_of(names: list[str]) -> str:
    """List names for a message, and count those that do not fit."""
    listed = ", ".join(names[:_MOST_NAMES]) or "none"
    unlisted_count = len(names) - _MOST_NAMES
    return f"{listed} and {unlisted_count} more" if unlisted_count > 0 else listed


def _chosen_config(declared: list[dict[str, Any]], address: Address) -> dict[str, Any]:
    """Return the config that the URL names, or else the default or only one in the README."""
    # A dataset that declares no config gets an empty one, which means all its files.
    configs = {str(config["config_name"]): config for config in declared} or {"default": {}}
    if address.config in configs:
        return configs[address.config]
    names = list(configs)
    defaults = [name for name in names if name == "default" or configs[name].get("default")]
    candidates = defaults or names
    if not address.config and len(candidates) == 1:
        return configs[candidates[0]]
    trouble = f"no config {address.config!r}" if address.config else "no default config"
    raise UserError(
        f"{address.location} has {trouble}. It has: {some_of(names)}. "
        f"Choose one, as in {replace(address, config=candidates[0]).to_type}"
    )


def _splits_of(config: dict[str, Any], paths: list[str], address: Address) -> Splits:
    """Return each split's files, as a config in the README lists them, or else by their names."""
    folder = PurePosixPath(config.get("data_dir") or "")
    declared = config.get("data_files")
    if not declared:
        files = _matching(paths, str(folder / "**"))
        if not files:
            raise UserError(
                f"{address.location} holds no data files, and a dataset's own script is never "
                "run. If the hub has converted it, add @refs/convert/parquet/CONFIG to its name."
            )
        return _splits_by_name(files)

    # An entry is like {split: test, path: "test/*"}, or a bare pattern of training files.
    splits: Splits = {}
    for entry in _as_list(declared):
        names_split = isinstance(entry, dict)
        split = str(entry["split"]) if names_split else "train"
        patterns = _as_list(entry["path"] if names_split else entry)
        files = splits.setdefault(split, [])
        for pattern in patterns:
            matches = _matching(paths, str(folder / pattern))
            if not matches:
                raise UserError(
                    f"The card of {address.location} declares the files {pattern}, and it has no "
                    f"such file. Name its files yourself, as in '{address.location}/data/*'."
                )
            files += matches
    # Several patterns may match the same file, so drop the duplicates.
    return {name: list(dict.fromkeys(files)) for name, files in splits.items()}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _named_files(paths: list[str], address: Address) -> list[str]:
    """Return those of the repository's `paths` that the URL names as a folder, file or glob."""
    in_folder = [path for path in paths if path.startswith(f"{address.inside}/")]
    # Take the path for a folder first, and otherwise for a file or a glob.
    files = _data_among(in_folder) or _matching(paths, address.inside)
    if not files:
        top_names = list(dict.fromkeys(path.split("/")[0] for path in paths if path[0] != "."))
        raise UserError(
            f"No file matches {address.location}. At its top the dataset has: "
            f"{some_of(top_names)}. A config is chosen by ending the dataset's URL in #config=NAME."
        )
    return files


def _matching(paths: list[str], pattern: str) -> list[str]:
    """Return the file that a pattern spells out, or else the data files that it matches."""
    if pattern in paths:
        return [pattern]
    # Older cards have `**.csv`, for which fsspec wants `**/*.csv`.
    fsspec_pattern = re.sub(r"\*\*(?=[^/])", "**/*", pattern)
    regex = re.compile(glob_translate(fsspec_pattern))
    return _data_among([path for path in paths if regex.match(path)])


def _data_among(paths: list[str]) -> list[str]:
    """Return the paths that hold data, leaving out metadata like READMEs and scripts.

    If any path has a known data suffix, like .parquet, only such paths count.
    """
    candidates = [path for path in paths if not _is_about_the_data(PurePosixPath(path))]
    with_data_suffix = [path for path in candidates if _DATA_FILE.search(path)]
    return with_data_suffix or candidates


def _is_about_the_data(path: PurePosixPath) -> bool:
    """Tell whether a file is hidden, or is metadata, a README, a licence or a script."""
    is_hidden = any(name.startswith((".", "__")) for name in path.parts)
    is_description = path.name in _METADATA or README_OR_LICENCE.fullmatch(path.name)
    return bool(is_hidden or is_description or _SCRIPT.search(path.name))


def _splits_by_name(paths: list[str]) -> Splits:
    """Sort files into splits by their names.

    Files that name no split are the training split, unless other files are named for training.
    """
    splits: Splits = defaultdict(list)
    for path in paths:
        splits[_split_named_by(path)].append(path)
    if UNNAMED in splits and "train" not in splits:
        splits["train"] = splits.pop(UNNAMED)
    return dict(splits)


def _split_named_by(path: str) -> str:
    """Return the split that a path names, like "validation" for dev/a.txt, or else `UNNAMED`."""
    shard = _SHARD.fullmatch(path)  # like data/train_sft-00000-of-00003.parquet
    if shard:
        return shard["split"]
    # The outermost folder or file name with a word like `dev` decides. Within a name, test wins.
    for name in path.split("/"):
        words = set(re.split(r"[-._ 0-9]", name.lower()))
        for split, split_words in _WORDS_OF_SPLITS.items():
            if words & split_words:
                return split
    return UNNAMED
