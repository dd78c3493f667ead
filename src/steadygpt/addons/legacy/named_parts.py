"""Which files 0.3 took for the validation and test sets, by their names and their folders'.

A word like `test` counts only where the names around it show a dataset that has been split, so
`the_acid_test.txt` among other books is trained on, and so is `test_io.py` in a source tree.

A source is one entry of `data.path`, and a part is train, val or test. A mark is a word in a name
that speaks of a part, and the name's other words are its stem. A `Division` records which of a
source's files are in which part.
"""

import re
from collections import defaultdict
from pathlib import Path

from steadygpt.data.reading.sources import Source
from steadygpt.data.settings import Part
from steadygpt.data.splitting.division import Division, PartByFile

# The names that lead to a file, from its source's own: ("wiki", "test", "a.txt").
Route = tuple[str, ...]

# The words that mark a part. Of a name with several of them, the first here decides.
_PART_OF_WORD: dict[str, Part] = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("test", "testing", "testset"), "test"),
    **dict.fromkeys(("val", "valid", "validation", "valset", "dev", "devset", "eval"), "val"),
}
_ONLY_BESIDE_TRAIN = {"dev", "eval", "testing"}  # which often mean something else
_FILLERS = {"set", "data", "split", "of"}  # as in test_set.txt
# The name of a file with code or its settings, like "train.py" or "test.yaml".
_CODE = re.compile(
    r"\.(py[ix]?|ipynb|[cm]?[jt]sx?|[ch](pp)?|cc|cs|cu|go|rs|java|kt|scala|swift|rb|php|pl|lua|r"
    r"|hs|sh|bat|sql|css|toml|ya?ml|ini|cfg)$",
    re.IGNORECASE,
)
_MANY_CODE_FILES = 10
_LEAST_CODE_SHARE = 0.1  # of the bytes


def divide(training: list[Source], validation: list[Source]) -> list[Division]:
    """Say for each source of `data.path` and `data.val_path` which of its files are held out.

    If a source is all held out, like `test.txt`, it is that set for the whole corpus. No share of
    the other sources is then split off for the same set.
    """
    stated_parts: frozenset[Part] = frozenset(["val"] if validation else [])  # by `data.val_path`
    val_files: set[Path] = set()
    for source in validation:
        val_files.update(file.resolve() for file in source.files)

    # The held-out sets that have a whole source to themselves.
    parts_with_own_source = set(stated_parts)
    sources_and_held_out = list(zip(training, named_parts(training), strict=True))
    for source, held_out_files in sources_and_held_out:
        for file in source.files:
            if val_files and file.resolve() in val_files:  # both settings name this file
                held_out_files[file] = "val"
        is_all_held_out = len(held_out_files) == len(source.files)
        if is_all_held_out:
            parts_with_own_source.update(held_out_files.values())

    parts_elsewhere = frozenset(parts_with_own_source)
    divisions = []
    for source, held_out_files in sources_and_held_out:
        divisions.append(Division(source, held_out_files, parts_elsewhere, stated_parts))
    for source in validation:
        divisions.append(Division(source, {}, parts_elsewhere, stated_parts, only_part="val"))
    return divisions


def named_parts(sources: list[Source]) -> list[PartByFile]:
    """Map the held-out files of each source to "val" or "test", going by their names.

    The sources' own names are compared too, as if they lay in one folder: `[train.txt, test.txt]`.
    """
    routes_by_source = [_routes(source, is_alone=len(sources) == 1) for source in sources]
    marked = _marked_routes(routes_by_source)  # the part of each file or folder named for one

    parts_in_use: set[Part] = set()
    named_by_source: list[PartByFile] = []
    for routes in routes_by_source:
        parts = {file: _part_of(route, marked) for file, route in routes.items()}
        parts_in_use.update(parts.values())
        named_by_source.append({file: part for file, part in parts.items() if part != "train"})
    if len(parts_in_use) == 1:  # all files in one part, like `test.txt` alone: hold none out
        return [{} for _ in sources]
    return named_by_source


def _routes(source: Source, is_alone: bool) -> dict[Path, Route]:
    """Return the names that lead to each file, from the deepest folder that all the files share.

    For `data/wiki/a.txt` and `data/wiki/test/b.txt`, the second route is ("wiki", "test", "b.txt").
    If this is the only source (`is_alone`), "wiki" becomes "", since every file is in that folder.
    """
    full_routes = {file: Path(source.label(file)).parts for file in source.files}
    if not source.is_collection:  # a single file, and not a folder or a glob
        return {file: route[-1:] for file, route in full_routes.items()}

    folder_routes = [route[:-1] for route in full_routes.values()]
    shared_folders = []
    for names_at_depth in zip(*folder_routes, strict=False):
        if len(set(names_at_depth)) != 1:
            break
        shared_folders.append(names_at_depth[0])
    top = shared_folders[-1] if shared_folders and not is_alone else ""
    return {file: (top, *route[len(shared_folders) :]) for file, route in full_routes.items()}


def _marked_routes(routes_by_source: list[dict[Path, Route]]) -> dict[Route, Part]:
    """Return the routes of all the files and folders whose names give them a part.

    A route is the names that lead to a file or folder, like ("wiki", "test"). `routes_by_source`
    has each file's route, in one dict for each source.
    """
    names_in_folder: dict[Route, set[str]] = defaultdict(set)
    for routes in routes_by_source:
        for route in routes.values():
            for depth, name in enumerate(route):
                names_in_folder[route[:depth]].add(name)

    is_source_tree = _is_source_tree(routes_by_source)
    marked = {}
    for folder, names in names_in_folder.items():
        # The route () holds the sources themselves, and a route like ("wiki",) is one source.
        is_top = len(folder) < 2
        # Deep inside a program's code, a name like `test` means no held-out set.
        if is_top or not is_source_tree:
            for name, part in _parts_among(names, is_top, is_source_tree).items():
                marked[(*folder, name)] = part
    return marked


def _is_source_tree(routes_by_source: list[dict[Path, Route]]) -> bool:
    """Tell whether the sources are a program's code, and not a dataset with a few scripts."""
    files = []
    names = []
    for routes in routes_by_source:
        files += list(routes)
        names += [route[-1] for route in routes.values()]
    code_names = [name for name in names if _CODE.search(name)]
    is_mostly_code = 2 * len(code_names) > len(names)
    has_many_code_files = len(code_names) >= _MANY_CODE_FILES or is_mostly_code
    if not has_many_code_files:
        return False
    size_bytes = {file: file.stat().st_size for file in files}
    code_bytes = sum(size for file, size in size_bytes.items() if _CODE.search(file.name))
    return code_bytes >= _LEAST_CODE_SHARE * sum(size_bytes.values())


def _part_of(route: Route, marked: dict[Route, Part]) -> Part:
    """Return the set of the file whose path components are `route`. The default is "train".

    `marked` has the paths that are named for a set. The outermost decides, as in `test/train.txt`.
    """
    for depth in range(1, len(route) + 1):
        if route[:depth] in marked:
            return marked[route[:depth]]
    return "train"


def _parts_among(names: set[str], is_top: bool, is_source_tree: bool) -> dict[str, Part]:
    """Pick the names in one folder that stand for a dataset's train, val or test set.

    A word like "test" in a name is its mark, and the other words are its stem. A mark alone proves
    nothing, as in `the_acid_test.txt`, so each name is judged by the names beside it.

    Args:
        names: The files and folders in the folder.
        is_top: The names are the sources themselves, or lie directly in a source.
        is_source_tree: The sources are a program's code.
    """
    # Split each name into its mark and its stem: wiki.test.raw has "test" and ("wiki", "raw").
    marks: dict[str, str] = {}
    stems: dict[str, tuple[str, ...]] = {}
    for name in names:
        if _CODE.search(name):
            continue
        words = _words(name)
        # The order of `_PART_OF_WORD` is a priority: train_test.txt is marked "train".
        mark = next((word for word in _PART_OF_WORD if word in words), None)
        if mark:
            marks[name] = mark
        stems[name] = tuple(word for word in words if word != mark)

    parts = {name: _PART_OF_WORD[mark] for name, mark in marks.items()}
    training_stems = {stems[name] for name, part in parts.items() if part == "train"}
    unmarked_stems = {stem for name, stem in stems.items() if name not in marks}
    is_mostly_marked = 2 * len(marks) >= len(names)

    def is_mark_meant(name: str) -> bool:
        """Tell whether "test" or "val" in a name means a dataset's split, going by its siblings."""
        if stems[name] in training_stems:  # the same other words: wiki.train.raw, wiki.test.raw
            return True
        if is_source_tree:  # among code, the weaker signs below do not count
            return False
        if training_stems and is_mostly_marked and " " not in name:
            return True  # train.csv and test_hard.jsonl, but no book's title
        if marks[name] in _ONLY_BESIDE_TRAIN:  # like "dev", which often means something else
            return False
        without_suffixes, _, _ = name.partition(".")
        is_only_mark = set(_words(without_suffixes)) - _FILLERS == {marks[name]}
        if is_only_mark and is_top:  # corpus.txt and test.txt
            return True
        if stems[name] in unmarked_stems:  # tales.jsonl and tales_test.jsonl
            return True
        return name.lower().endswith((".bin", ".npy"))  # a file of tokens is no book

    return {name: part for name, part in parts.items() if is_mark_meant(name)}


def _words(name: str) -> list[str]:
    """Split a name into lower-case words: "myTest_2.txt" gives "my", "test" and "txt"."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", name)  # "myTest" becomes "my Test"
    return re.findall(r"[^\W\d_]+", spaced.lower())  # each run of letters
