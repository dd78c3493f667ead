"""Which files are the validation and test sets, by their names or those of their folders.

A name gives a set only where it has one reading, as `test.txt` has beside `train.txt`. Where it may
as well be a title, as `Turing test.txt` beside `Turing.txt`, the user is asked.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from itertools import takewhile
from pathlib import Path

from steadygpt.data.reading.sources import FRONT_MATTER, Source
from steadygpt.data.settings import Part, TextSettings
from steadygpt.data.splitting.division import SET_NAMES, Division, NamedParts
from steadygpt.errors import UserError
from steadygpt.support.display import first_and_more, quoted

Route = tuple[str, ...]  # the names that lead to a file, from its source's own

# Of a name with several of these words, the first here decides.
_PARTS: dict[str, Part] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing", "holdout", "heldout"), "test"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "val"),
}
_EVERYDAY = {"testing", "validation", "evaluation", "eval", "dev"}  # also the titles of pages
_ONLY_BESIDE_TRAIN = {"testing", "evaluation", "eval", "dev"}
_OF_EITHER_SET = {"holdout", "heldout"}
_FILLERS = {"set", "data", "dataset", "split", "text", "file", "corpus", "of"}
_JOINED = re.compile(f"({'|'.join(_PARTS)})({'|'.join(_FILLERS - {'of'})})")  # like `testdata`
_CODE = re.compile(
    r"\.(py[ix]?|ipynb|[cm]?[jt]sx?|[ch](pp)?|cc|cs|cu|go|rs|java|kt|scala|swift|rb|php|pl|lua|r"
    r"|hs|sh|bat|sql|css|toml|ya?ml|ini|cfg)$",
    re.IGNORECASE,
)
_PAGES = {".md", ".mdx", ".markdown", ".rst", ".adoc", ".org", ".tex", ".html", ".htm"}
_TOKENS = {".bin", ".npy"}
_RECORDS = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"}
_PACKED = re.compile(r"\.(gz|gzip|zstd?)$")
_MANY_CODE_FILES = 10
_LEAST_CODE_SHARE = 0.1  # of the bytes
_TITLE_AMONG = 4  # with this many other files for each, names like `the_acid_test.txt` are titles


class Reading(Enum):
    A_SET = auto()
    EITHER = auto()
    A_TITLE = auto()


Readings = dict[Path, tuple[Part, Reading]]  # of the files with a held-out word on their route


def parts_in(label: str) -> set[Part]:
    """Return the sets that a label like `train_sft` names."""
    return {_PARTS[word] for word in _words(label) if word in _PARTS}


def divide(
    sources: list[Source], settings: TextSettings, is_readable: Callable[[Path], bool]
) -> list[Division]:
    """Sort the files into sets, or stop at a name with two readings.

    A source that is all one held-out part stands in for that part's fraction of every source.
    """
    uses = settings.part_of_each_source
    training = sources[: len(settings.paths)]
    stated = frozenset(part for part in uses if part)
    stated_files = {
        file.resolve(): part
        for source, part in zip(sources, uses, strict=True)
        if part
        for file in source.files
    }
    elsewhere = set(stated)
    sorted_files = []
    for source, readings in zip(training, _readings(training), strict=True):
        named = {file: part for file, (part, how) in readings.items() if how is Reading.A_SET}
        for file in source.files if stated_files else ():
            if part := stated_files.get(file.resolve()):
                named[file] = part
        unnamed = {f: each for f, each in readings.items() if f not in named and is_readable(f)}
        if settings.split == "auto":
            doubtful = {
                file: part for file, (part, how) in unnamed.items() if how is Reading.EITHER
            }
            _refuse_doubt(source, {f: part for f, part in doubtful.items() if part not in stated})
        if len(named) == len(source.files):
            elsewhere.update(named.values())
        sorted_files.append((source, named, tuple(unnamed)))
    shared = frozenset(elsewhere)
    divisions = [
        Division(source, named, shared, stated, despite_names=unnamed)
        for source, named, unnamed in sorted_files
    ]
    for source, part in list(zip(sources, uses, strict=True))[len(training) :]:
        divisions.append(Division(source, {}, shared, stated, only=part))
    return divisions


def _refuse_doubt(source: Source, doubtful: NamedParts) -> None:
    if not doubtful:
        return
    part = next(iter(doubtful.values()))
    labels = [source.label(file) for file, its_part in doubtful.items() if its_part == part]
    first = quoted(labels[0])
    others = " (or a folder, a glob or a list, for all of them)" if len(labels) > 1 else ""
    raise UserError(
        f"{first_and_more(labels)}: by its name this may be a held-out {SET_NAMES[part]} set, or "
        "text to train on. Say which.\n"
        f"To hold it out, add --data.test_path {first} or --data.val_path {first}{others}.\n"
        "To train on it, state the split: --data.split documents, interleaved or cut."
    )


def _readings(sources: list[Source]) -> list[Readings]:
    """Read each source's names. Sources count as neighbours, as in `[train.txt, test.txt]`."""
    routes = [_routes(source, is_alone=len(sources) == 1) for source in sources]
    is_source_tree = _is_source_tree([file for each in routes for file in each])
    folders: dict[Route, set[str]] = defaultdict(set)
    for route in (route for each in routes for route in each.values()):
        for depth, name in enumerate(route):
            folders[route[:depth]].add(name)
    marked = {
        (*folder, name): reading
        for folder, names in folders.items()
        for name, reading in _Folder(names, len(folder) < 2, is_source_tree).readings().items()
    }

    def reading_of(route: Route) -> tuple[Part, Reading]:
        """The surest reading on the route decides, and among equals the outermost."""
        outermost_first = (route[:depth] for depth in range(1, len(route) + 1))
        found = [marked[each] for each in outermost_first if each in marked]
        return min(found, key=lambda each: each[1].value, default=("train", Reading.A_SET))

    readings = [{file: reading_of(route) for file, route in each.items()} for each in routes]
    parts = {
        part
        for each in readings
        for file, (part, _) in each.items()
        if not FRONT_MATTER.fullmatch(file.name)
    }
    if len(parts) == 1:  # like `test.txt` alone
        return [{} for _ in sources]
    return [{file: one for file, one in each.items() if one[0] != "train"} for each in readings]


def _is_source_tree(files: list[Path]) -> bool:
    """Tell a program's folder from a dataset with the scripts that made it."""
    code = [file for file in files if _CODE.search(file.name)]
    if len(code) < _MANY_CODE_FILES and 2 * len(code) <= len(files):
        return False
    code_bytes = sum(file.stat().st_size for file in code)
    return code_bytes >= _LEAST_CODE_SHARE * sum(file.stat().st_size for file in files)


def _routes(source: Source, is_alone: bool) -> dict[Path, Route]:
    names = {file: Path(source.label(file)).parts for file in source.files}
    if not source.is_collection:
        return {file: route[-1:] for file, route in names.items()}
    levels = zip(*(route[:-1] for route in names.values()), strict=False)
    shared = [level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels)]
    folder = shared[-1] if shared and not is_alone else ""
    return {file: (folder, *route[len(shared) :]) for file, route in names.items()}


@dataclass(frozen=True)
class _Name:
    text: str
    word: str | None  # that names a set
    rest: tuple[str, ...]  # its other words
    suffix: str  # empty for most folders

    @property
    def part(self) -> Part | None:
        return _PARTS[self.word] if self.word else None

    @property
    def is_bare(self) -> bool:
        """Whether it says nothing but its set, like `test.txt` and `val_data_01.jsonl`."""
        return set(_words(self.text.partition(".")[0])) - _FILLERS == {self.word}


class _Folder:
    """The files and subfolders of one folder, each of which is read beside the others."""

    def __init__(self, names: set[str], is_top: bool, is_source_tree: bool) -> None:
        self.is_top = is_top
        self.is_source_tree = is_source_tree
        texts = [n for n in names if not (_CODE.search(n) or FRONT_MATTER.fullmatch(n))]
        run_together = _twins_in_one_word(texts)
        self.names = [_parse(run_together.get(text, text), text) for text in texts]
        training = [name for name in self.names if name.part == "train"]
        self.train_twins = {name.rest for name in training}
        self.has_bare_train = any(name.is_bare for name in training)
        self.plain_twins = {name.rest for name in self.names if not name.word}
        self.marked = Counter(name.suffix for name in self.names if name.word)
        self.unmarked = Counter(name.suffix for name in self.names if not name.word)

    def readings(self) -> dict[str, tuple[Part, Reading]]:
        found: dict[str, tuple[Part, Reading]] = {}
        for name in self.names:
            # A program has `test/` and `requirements-dev.txt`, and neither is a set.
            is_of_program = self.is_source_tree and name.rest not in self.train_twins
            if name.part and name.part != "train" and not is_of_program:
                found[name.text] = name.part, self._reading(name)
        if any(reading is Reading.A_SET for _, reading in found.values()):
            for name in self.names:
                if name.part == "train":
                    found[name.text] = "train", Reading.A_SET
        return found

    def _reading(self, name: _Name) -> Reading:
        if self._is_a_set(name):
            return Reading.A_SET
        has_twin = name.rest in self.train_twins or name.rest in self.plain_twins
        is_like_a_set = has_twin or name.is_bare or name.word in _OF_EITHER_SET
        is_in_dataset = self.has_bare_train or name.suffix in _RECORDS | _TOKENS
        is_among_many = self.unmarked[name.suffix] >= _TITLE_AMONG * self.marked[name.suffix]
        if is_among_many and not (is_like_a_set or is_in_dataset):
            return Reading.A_TITLE
        return Reading.EITHER

    def _is_a_set(self, name: _Name) -> bool:
        others = self.unmarked[name.suffix]  # of its own kind, that name no set
        is_beside_train = name.rest in self.train_twins or (
            self.has_bare_train and (name.is_bare or " " not in name.text)
        )
        is_alone_at_top = name.is_bare and self.is_top
        if name.word in _OF_EITHER_SET or (name.word in _ONLY_BESIDE_TRAIN and not is_beside_train):
            return False
        if self.is_source_tree:
            return self.is_top and not others
        if name.suffix in _TOKENS:
            return True
        if name.suffix in _RECORDS:  # tales.jsonl and tales_test.jsonl, but no "Blood test.csv"
            has_plain_twin = name.rest in self.plain_twins and " " not in name.text
            return is_beside_train or is_alone_at_top or has_plain_twin
        if not others:  # wiki.train.raw and wiki.test.raw
            return is_beside_train or (is_alone_at_top and name.suffix not in _PAGES)
        if name.suffix in _PAGES or name.word in _EVERYDAY or others > self.marked[name.suffix]:
            return False
        return is_alone_at_top or name.rest in self.train_twins  # corpus.txt and test.txt


def _twins_in_one_word(names: list[str]) -> dict[str, str]:
    """Return `wikitrain.txt` and `wikitest.txt` with their words apart, if both are there."""
    by_lower_case = {name.lower(): name for name in names}
    apart = {}
    for lower_case, name in by_lower_case.items():
        before, found, after = lower_case.partition("train")
        for word in _PARTS if found else ():
            twin = by_lower_case.get(before + word + after)
            if twin and _PARTS[word] != "train":
                apart[name] = f"{before}_train_{after}"
                apart[twin] = f"{before}_{word}_{after}"
    return apart


def _parse(spelling: str, name: str) -> _Name:
    words = _words(spelling)
    word = next((each for each in _PARTS if each in words), None)
    suffix = Path(_PACKED.sub("", name.lower())).suffix
    if suffix[1:] == word:  # as in `wiki.test`
        suffix = ""
    return _Name(name, word, tuple(each for each in words if each != word), suffix)


def _words(name: str) -> list[str]:
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()
    spaced = re.sub(r"(hold|held)[\W_]out(?![a-z])", r"\1out", spaced)
    words: list[str] = []
    for word in re.findall(r"[^\W\d_]+", spaced):
        joined = _JOINED.fullmatch(word)
        words += joined.groups() if joined else [word]
    return words
