"""Which files 0.3 took for the validation and test sets, by their names and their folders'.

A word like `test` counts only where the names around it show a dataset that has been split, so
`the_acid_test.txt` among other books is trained on, and so is `test_io.py` in a source tree.
"""

import re
from collections import defaultdict
from itertools import takewhile
from pathlib import Path

from steadygpt.data.reading.sources import Source
from steadygpt.data.settings import Part
from steadygpt.data.splitting.division import Division, NamedParts

Route = tuple[str, ...]  # the names that lead to a file, from its source's own

# Of a name with several of these words, the first here decides.
_PARTS: dict[str, Part] = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("test", "testing", "testset"), "test"),
    **dict.fromkeys(("val", "valid", "validation", "valset", "dev", "devset", "eval"), "val"),
}
_ONLY_BESIDE_TRAIN = {"dev", "eval", "testing"}
_FILLERS = {"set", "data", "split", "of"}
_CODE = re.compile(
    r"\.(py[ix]?|ipynb|[cm]?[jt]sx?|[ch](pp)?|cc|cs|cu|go|rs|java|kt|scala|swift|rb|php|pl|lua|r"
    r"|hs|sh|bat|sql|css|toml|ya?ml|ini|cfg)$",
    re.IGNORECASE,
)
_MANY_CODE_FILES = 10
_LEAST_CODE_SHARE = 0.1  # of the bytes


def divide(training: list[Source], validation: list[Source]) -> list[Division]:
    """A source that is all one held-out part stands in for that part's fraction of every source."""
    named = named_parts(training)
    elsewhere: set[Part] = {"val"} if validation else set()
    stated = {file.resolve() for source in validation for file in source.files}
    for source, own in zip(training, named, strict=True):
        own.update({file: "val" for file in source.files if stated and file.resolve() in stated})
        if len(own) == len(source.files):
            elsewhere.update(own.values())
    given = frozenset(elsewhere)
    by_path: frozenset[Part] = frozenset(["val"] if validation else [])
    return [
        *(Division(s, own, given, by_path) for s, own in zip(training, named, strict=True)),
        *(Division(source, {}, given, by_path, only="val") for source in validation),
    ]


def named_parts(sources: list[Source]) -> list[NamedParts]:
    """For each source. Sources count as neighbours, as in `[train.txt, test.txt]`."""
    routes = [_routes(source, is_alone=len(sources) == 1) for source in sources]
    everything = [route for each in routes for route in each.values()]
    code = sum(bool(_CODE.search(route[-1])) for route in everything)
    is_source_tree = code >= _MANY_CODE_FILES or 2 * code > len(everything)
    if is_source_tree:  # and not a dataset with the scripts that made it
        sizes = {file: file.stat().st_size for each in routes for file in each}
        of_code = sum(size for file, size in sizes.items() if _CODE.search(file.name))
        is_source_tree = of_code >= _LEAST_CODE_SHARE * sum(sizes.values())
    folders: dict[Route, set[str]] = defaultdict(set)
    for route in everything:
        for depth, name in enumerate(route):
            folders[route[:depth]].add(name)
    marked = {
        (*folder, name): part
        for folder, names in folders.items()
        for name, part in _parts_among(names, len(folder) < 2, is_source_tree).items()
    }

    def part_of(route: Route) -> Part:
        outermost_first = (route[:depth] for depth in range(1, len(route) + 1))
        return next((marked[each] for each in outermost_first if each in marked), "train")

    parts = [{file: part_of(route) for file, route in each.items()} for each in routes]
    if len({part for each in parts for part in each.values()}) == 1:  # like `test.txt` alone
        return [{} for _ in sources]
    return [{file: part for file, part in each.items() if part != "train"} for each in parts]


def _routes(source: Source, is_alone: bool) -> dict[Path, Route]:
    names = {file: Path(source.label(file)).parts for file in source.files}
    if not source.is_collection:
        return {file: route[-1:] for file, route in names.items()}
    levels = zip(*(route[:-1] for route in names.values()), strict=False)
    shared = [level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels)]
    folder = shared[-1] if shared and not is_alone else ""
    return {file: (folder, *route[len(shared) :]) for file, route in names.items()}


def _parts_among(names: set[str], is_top: bool, is_source_tree: bool) -> dict[str, Part]:
    """Of the files and subfolders of one folder."""
    if is_source_tree and not is_top:
        return {}
    words = {name: _words(name) for name in names if not _CODE.search(name)}
    marks = {
        name: word
        for name in words
        if (word := next((each for each in _PARTS if each in words[name]), None))
    }
    stems = {name: tuple(w for w in words[name] if w != marks.get(name)) for name in words}
    parts = {name: _PARTS[word] for name, word in marks.items()}
    of_training = {stems[name] for name, part in parts.items() if part == "train"}
    of_unmarked = {stem for name, stem in stems.items() if name not in marks}

    def counts(name: str) -> bool:
        if stems[name] in of_training:  # wiki.train.raw and wiki.test.raw
            return True
        if is_source_tree:
            return False
        if of_training and 2 * len(marks) >= len(names) and " " not in name:
            return True  # train.csv and test_hard.jsonl, but no book's title
        is_bare = set(_words(name.partition(".")[0])) - _FILLERS == {marks[name]}
        return marks[name] not in _ONLY_BESIDE_TRAIN and (
            (is_bare and is_top)  # corpus.txt and test.txt
            or stems[name] in of_unmarked  # tales.jsonl and tales_test.jsonl
            or name.lower().endswith((".bin", ".npy"))
        )

    return {name: part for name, part in parts.items() if counts(name)}


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
