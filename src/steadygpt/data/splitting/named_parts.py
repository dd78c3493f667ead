"""Which files are the validation and test sets, by their names or those of their folders.

A name gives a set only where it has one reading, as `test.txt` has beside `train.txt`. Where it may
as well be a title, as `Turing test.txt` beside `Turing.txt`, the user is asked.

A source is one entry of `data.path`, and a part is a set: train, val or test. A file's route is the
names of the folders that lead to it, and its own. Two names are twins if they differ only in the
word for a set. A name is bare if it says nothing but its set.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from steadygpt.data.reading.sources import README_OR_LICENCE, Source
from steadygpt.data.settings import Part
from steadygpt.data.splitting.division import SET_NAMES
from steadygpt.errors import UserError
from steadygpt.support.display import first_and_more, quoted

Route = tuple[str, ...]  # the names that lead to a file, from its source's own

# Of a name with several of these words, the first here decides.
_PARTS: dict[str, Part] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing", "holdout", "heldout"), "test"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "val"),
}
_ALSO_PAGE_TITLES = {"testing", "validation", "evaluation", "eval", "dev"}  # as in a manual
_ONLY_BESIDE_TRAIN = {"testing", "evaluation", "eval", "dev"}  # too common to name a set alone
_OF_EITHER_SET = {"holdout", "heldout"}  # they may mean validation or test
_FILLERS = {"set", "data", "dataset", "split", "text", "file", "corpus", "of"}  # they say nothing
_JOINED = re.compile(f"({'|'.join(_PARTS)})({'|'.join(_FILLERS - {'of'})})")  # like `testdata`
# The suffixes of source code and its configs, like `.py` and `.yaml`.
_CODE_SUFFIX = re.compile(
    r"\.(py[ix]?|ipynb|[cm]?[jt]sx?|[ch](pp)?|cc|cs|cu|go|rs|java|kt|scala|swift|rb|php|pl|lua|r"
    r"|hs|sh|bat|sql|css|toml|ya?ml|ini|cfg)$",
    re.IGNORECASE,
)
_PAGE_SUFFIXES = {".md", ".mdx", ".markdown", ".rst", ".adoc", ".org", ".tex", ".html", ".htm"}
_TOKEN_SUFFIXES = {".bin", ".npy"}
_RECORD_SUFFIXES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"}
_COMPRESSED_SUFFIX = re.compile(r"\.(gz|gzip|zstd?)$")  # the suffix of a compressed file
_MANY_CODE_FILES = 10
_LEAST_CODE_SHARE = 0.1  # of the bytes
# With this many other files for each, names like `the_acid_test.txt` are titles.
_PLAIN_NAMES_PER_TITLE = 4


class Reading(Enum):
    """What a name with a word like `test` in it is taken for. The surest comes first."""

    A_SET = auto()
    EITHER = auto()
    A_TITLE = auto()


class Guess(NamedTuple):
    """The set that a name speaks of, and whether it means that."""

    part: Part
    reading: Reading

    @property
    def is_sure(self) -> bool:
        return self.reading is Reading.A_SET


Guesses = dict[Path, Guess]  # of the files with a held-out word on their route
_TRAINING = Guess("train", Reading.A_SET)


def parts_in(label: str) -> set[Part]:
    """Return the sets that a label like `train_sft` names."""
    return {_PARTS[word] for word in _words(label) if word in _PARTS}


def refuse_doubt(source: Source, guesses: Guesses, stated: Collection[Part]) -> None:
    """Refuse a file name that may mean a held-out set or be a mere title, like `Turing test.txt`.

    `stated` are the sets that `data.val_path` and `data.test_path` give. A name that suggests one
    of those is not refused.
    """
    doubtful = {
        file: guess.part
        for file, guess in guesses.items()
        if guess.reading is Reading.EITHER and guess.part not in stated
    }
    if not doubtful:
        return
    part = next(iter(doubtful.values()))  # the message is about one set, the first
    labels = [source.label(file) for file in doubtful if doubtful[file] == part]
    first = quoted(labels[0])
    others = " (or a folder, a glob or a list, for all of them)" if len(labels) > 1 else ""
    raise UserError(
        f"{first_and_more(labels)}: by its name this may be a held-out {SET_NAMES[part]} set, or "
        "text to train on. Say which.\n"
        f"To hold it out, add --data.test_path {first} or --data.val_path {first}{others}.\n"
        "To train on it, state the split: --data.split documents, interleaved or cut."
    )


def guess_sets(sources: list[Source]) -> list[Guesses]:
    """Guess for each source which of its files are held out, from their names and folders.

    A name is judged by its neighbours, and the sources count as neighbours of each other, as in
    `[train.txt, test.txt]`. A training file gets no guess.
    """
    routes_by_source = [_routes(source, is_alone=len(sources) == 1) for source in sources]
    all_files: list[Path] = []
    all_routes: list[Route] = []
    for routes in routes_by_source:
        all_files += routes.keys()
        all_routes += routes.values()
    guess_by_route = _guess_every_name(all_routes, _is_source_tree(all_files))

    guesses_by_source = []
    parts_with_text = set()
    for routes in routes_by_source:
        guesses: Guesses = {}
        for file, route in routes.items():
            guess = _surest_on(route, guess_by_route)
            if guess.part != "train":
                guesses[file] = guess
            if not README_OR_LICENCE.fullmatch(file.name):  # a README is no training set
                parts_with_text.add(guess.part)
        guesses_by_source.append(guesses)
    if len(parts_with_text) == 1:  # like `test.txt` alone, which is meant to be trained on
        return [{} for _ in sources]
    return guesses_by_source


def _guess_every_name(routes: Iterable[Route], is_source_tree: bool) -> dict[Route, Guess]:
    """Guess the set of each file and folder on these routes whose name speaks of one.

    A route is a path as a tuple of names. The result is keyed by the route to that file or folder.
    `is_source_tree` says that the files are a program's code, where `test/` is seldom a set.
    """
    names_by_folder: dict[Route, set[str]] = defaultdict(set)
    for route in routes:
        for depth, name in enumerate(route):
            names_by_folder[route[:depth]].add(name)

    guess_by_route = {}
    for folder, names in names_by_folder.items():
        is_top = len(folder) < 2  # the names are sources, or lie directly in a source's folder
        for name, guess in _Folder(names, is_top, is_source_tree).guesses().items():
            guess_by_route[(*folder, name)] = guess
    return guess_by_route


def _surest_on(route: Route, guess_by_route: dict[Route, Guess]) -> Guess:
    """Return the guess that decides a file's set: the surest for its own name or a folder's.

    `route` is the path's names, like ("data", "test", "a.txt"). Among equally sure guesses the
    outermost folder's wins. A file with no guess on its route is for training.
    """
    outermost_first = [route[:depth] for depth in range(1, len(route) + 1)]
    guesses = [guess_by_route[step] for step in outermost_first if step in guess_by_route]
    return min(guesses, key=lambda guess: guess.reading.value, default=_TRAINING)


def _is_source_tree(files: list[Path]) -> bool:
    """Tell whether the files are a program's code, and not a dataset with a few scripts.

    In a program, a name like `test/` means no held-out set.
    """
    code_files = [file for file in files if _CODE_SUFFIX.search(file.name)]
    is_mostly_code = 2 * len(code_files) > len(files)
    if len(code_files) < _MANY_CODE_FILES and not is_mostly_code:
        return False
    code_bytes = sum(file.stat().st_size for file in code_files)
    return code_bytes >= _LEAST_CODE_SHARE * sum(file.stat().st_size for file in files)


def _routes(source: Source, is_alone: bool) -> dict[Path, Route]:
    """Return the names on each file's path, with only the last of the folders that all files share.

    `corpus/test/a/1.txt` beside `corpus/test/b/2.txt` gives ("test", "a", "1.txt"). That first name
    tells sources apart, as in `[corpus/train, corpus/test]`. If `is_alone`, it is blank.
    """
    full_routes = {file: Path(source.label(file)).parts for file in source.files}
    if not source.is_collection:  # a single file, and not a folder or a glob
        return {file: route[-1:] for file, route in full_routes.items()}

    shared_folders = []
    for folders_at_depth in zip(*(route[:-1] for route in full_routes.values()), strict=False):
        if len(set(folders_at_depth)) > 1:
            break
        shared_folders.append(folders_at_depth[0])
    top = shared_folders[-1] if shared_folders and not is_alone else ""
    return {file: (top, *route[len(shared_folders) :]) for file, route in full_routes.items()}


@dataclass(frozen=True)
class _Name:
    """The name of a file or a folder, taken apart.

    Two names with the same `rest` are twins, like `wiki.train.raw` and `wiki.test.raw`.
    """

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
        stem = self.text.partition(".")[0]
        return set(_words(stem)) - _FILLERS == {self.word}


class _Folder:
    """The files and subfolders of one folder, each of which is read beside the others."""

    def __init__(self, names: set[str], is_top: bool, is_source_tree: bool) -> None:
        self.is_top = is_top  # the names are sources, or lie directly in a source's folder
        self.is_source_tree = is_source_tree  # the corpus is a program's code
        # The name of a code file, a README or a licence never gives a set, so it is left out.
        text_names = [
            name
            for name in names
            if not (_CODE_SUFFIX.search(name) or README_OR_LICENCE.fullmatch(name))
        ]
        spellings = _twins_in_one_word(text_names)
        self.names = [_parse(name, spellings.get(name, name)) for name in text_names]

        training = [name for name in self.names if name.part == "train"]
        self.has_bare_train = any(name.is_bare for name in training)  # like a mere `train.txt`
        # A name has a twin if its other words are in one of these: `wiki.test.raw` has a train twin
        # in `wiki.train.raw`, and a plain twin in `wiki.raw`.
        self.train_twins = {name.rest for name in training}
        self.plain_twins = {name.rest for name in self.names if not name.word}
        self.set_names_by_suffix = Counter(name.suffix for name in self.names if name.word)
        self.plain_names_by_suffix = Counter(name.suffix for name in self.names if not name.word)

    def guesses(self) -> dict[str, Guess]:
        """For each name with a word like `test`, guess its set and how sure that is."""
        guesses = {}
        for name in self.names:
            # A program has `test/` and `requirements-dev.txt`, and neither is a set.
            # There a name counts only if it also occurs with `train`, as `train/` beside `test/`.
            is_of_program = self.is_source_tree and name.rest not in self.train_twins
            if name.part and name.part != "train" and not is_of_program:
                guesses[name.text] = Guess(name.part, self._reading(name))
        # Beside a sure held-out set, all in `train/` is training, whatever it is called.
        if any(guess.is_sure for guess in guesses.values()):
            for name in self.names:
                if name.part == "train":
                    guesses[name.text] = _TRAINING
        return guesses

    def _reading(self, name: _Name) -> Reading:
        """Decide whether a name means a held-out set, is a title (`acid_test.txt`), or is unclear.

        A bare name says nothing but its set, like `test.txt`. A plain name has no word for a set.
        Twins differ only in that word, and `rest` is a name's other words.
        """
        if self._is_a_set(name):
            return Reading.A_SET
        # It is surely a title only among many plain names, and with no sign of a dataset.
        has_twin = name.rest in self.train_twins or name.rest in self.plain_twins
        is_like_a_set = has_twin or name.is_bare or name.word in _OF_EITHER_SET
        is_in_dataset = self.has_bare_train or name.suffix in _RECORD_SUFFIXES | _TOKEN_SUFFIXES
        plain_names = self.plain_names_by_suffix[name.suffix]
        set_names = self.set_names_by_suffix[name.suffix]
        is_among_many = plain_names >= _PLAIN_NAMES_PER_TITLE * set_names
        if is_among_many and not (is_like_a_set or is_in_dataset):
            return Reading.A_TITLE
        return Reading.EITHER

    def _is_a_set(self, name: _Name) -> bool:
        """Tell whether a name with a word like `test` surely means a held-out set.

        A bare name says nothing else, like `test.txt`. A plain name has no word for a set. Twins
        differ only in that word, like `wiki.train.raw` and `wiki.test.raw`.
        """
        plain_neighbours = self.plain_names_by_suffix[name.suffix]
        has_train_twin = name.rest in self.train_twins
        has_no_spaces = " " not in name.text  # unlike most titles
        is_beside_train = has_train_twin or (
            self.has_bare_train and (name.is_bare or has_no_spaces)
        )
        is_bare_at_top = name.is_bare and self.is_top

        # Some words are too vague: `holdout` may mean either set, and `dev` may mean no set at all.
        if name.word in _OF_EITHER_SET:
            return False
        if name.word in _ONLY_BESIDE_TRAIN and not is_beside_train:
            return False

        # The kind of folder or of file may settle it.
        if self.is_source_tree:  # code must be sorted into just `train/` and `test/` at the top
            return self.is_top and not plain_neighbours
        if name.suffix in _TOKEN_SUFFIXES:
            return True
        if name.suffix in _RECORD_SUFFIXES:
            # `tales_test.jsonl` beside `tales.jsonl` is a set. "Blood test.csv" may be a title.
            has_plain_twin = name.rest in self.plain_twins and has_no_spaces
            return is_beside_train or is_bare_at_top or has_plain_twin

        # For other text and for folders, the neighbours decide.
        if not plain_neighbours:  # wiki.train.raw and wiki.test.raw
            return is_beside_train or (is_bare_at_top and name.suffix not in _PAGE_SUFFIXES)
        is_outnumbered = plain_neighbours > self.set_names_by_suffix[name.suffix]
        may_be_page = name.suffix in _PAGE_SUFFIXES or name.word in _ALSO_PAGE_TITLES
        if may_be_page or is_outnumbered:
            return False
        return is_bare_at_top or has_train_twin  # corpus.txt and test.txt


def _twins_in_one_word(names: list[str]) -> dict[str, str]:
    """Spell `wikitrain.txt` and `wikitest.txt` with their words apart, if both are there.

    Return each such name's new spelling, like `wiki_test_.txt`, in which `_words` finds the set.
    """
    by_lower_case = {name.lower(): name for name in names}
    spellings = {}
    for lower_case, name in by_lower_case.items():
        if "train" not in lower_case:
            continue
        before, _, after = lower_case.partition("train")
        for word, part in _PARTS.items():
            twin = by_lower_case.get(before + word + after)
            if twin and part != "train":
                spellings[name] = f"{before}_train_{after}"
                spellings[twin] = f"{before}_{word}_{after}"
    return spellings


def _parse(name: str, spelling: str) -> _Name:
    """Take a name apart. Its words come from `spelling`, which `_twins_in_one_word` may change."""
    words = _words(spelling)
    # If the name has several words for a set, the first in `_PARTS` wins: train, test, then val.
    set_word = next((word for word in _PARTS if word in words), None)
    other_words = tuple(word for word in words if word != set_word)
    suffix = Path(_COMPRESSED_SUFFIX.sub("", name.lower())).suffix
    if suffix[1:] == set_word:  # as in `wiki.test`
        suffix = ""
    return _Name(name, set_word, other_words, suffix)


def _words(name: str) -> list[str]:
    """Split a name into words in lower case: `myTestdata_01` gives my, test and data."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()  # myTest becomes "my test"
    spaced = re.sub(r"(hold|held)[\W_]out(?![a-z])", r"\1out", spaced)  # held-out is one word
    words: list[str] = []
    for word in re.findall(r"[^\W\d_]+", spaced):  # each run of letters
        joined = _JOINED.fullmatch(word)
        if joined:
            words += joined.groups()
        else:
            words.append(word)
    return words
