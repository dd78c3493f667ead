"""One source's files, by the set that each is in."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from steadygpt.data.reading.sources import Source
from steadygpt.data.settings import HELD_OUT, PARTS, Part, TextSettings
from steadygpt.support.display import first_and_more

if TYPE_CHECKING:
    from steadygpt.data.splitting.named_parts import Guesses

PartByFile = dict[Path, Part]
SET_NAMES: dict[Part, str] = {"train": "training", "val": "validation", "test": "test"}


def left_out_for(part: Part) -> str:
    """Return why text that is named for this part is not used."""
    return f"left out of data.path, since data.{part}_path is the {SET_NAMES[part]} set"


@dataclass(frozen=True)
class Division:
    """One source, with what is known of its sets before any text is read."""

    source: Source
    held_out_files: PartByFile = field(default_factory=dict)
    given_parts: frozenset[Part] = frozenset()  # held-out parts that some whole source supplies
    parts_from_settings: frozenset[Part] = frozenset()  # given by `data.val_path` or `test_path`
    only_part: Part | None = None  # set if this source is itself one of those two
    token_files: tuple[Path, ...] = ()  # none if the source is text
    trained_despite_name: tuple[Path, ...] = ()  # files like `Turing test.txt`

    def part_of(self, file: Path) -> Part:
        """Return the set that one of the source's files is in."""
        return self.only_part or self.held_out_files.get(file, "train")

    def files(self, part: Part) -> tuple[Path, ...]:
        """Return this source's files to read for a part.

        If `data.test_path` is set, say, a `test.txt` under `data.path` is not read at all.
        """
        is_of_data_path = not self.only_part
        if is_of_data_path and part in self.parts_from_settings:
            return ()
        return tuple(file for file in self.source.files if self.part_of(file) == part)

    def parts_to_split(self, parts_with_text: Collection[Part]) -> list[Part]:
        """Return the parts that the training files are divided between.

        These are training, and each held-out part whose text comes ready-made neither from this
        source (`parts_with_text`) nor from another (`self.given_parts`).
        """
        ready_made = {*parts_with_text, *self.given_parts}
        return [part for part in PARTS if part == "train" or part not in ready_made]

    @property
    def left_out(self) -> dict[Path, str]:
        """The skipped files, each with its reason, like `test.txt` if `data.test_path` is set."""
        return {
            file: left_out_for(part)
            for file, part in self.held_out_files.items()
            if part in self.parts_from_settings
        }

    def notes(self, parts_with_text: Collection[Part]) -> list[str]:
        """Return notices on how the files with names like `test.txt` are used.

        `parts_with_text` are the parts for which this source has text of their own.
        """
        files_by_use: dict[str, list[Path]] = {}
        for file, reason in self.left_out.items():
            files_by_use.setdefault(reason, []).append(file)
        why = "as its dataset has it" if self.source.declared_sets else "by its name"
        for part in HELD_OUT:
            if part in parts_with_text and not self.only_part:
                files_by_use[f"the {SET_NAMES[part]} set, {why}"] = list(self.files(part))
        not_held_out = "read like the other files, and not held out by its name"
        files_by_use[not_held_out] = list(self.trained_despite_name)  # like `Turing test.txt`

        notes = []
        for use, files in files_by_use.items():
            if files:
                labels = [self.source.label(file) for file in files]
                notes.append(f"{first_and_more(labels)}: {use}.")
        return notes


def divide(
    sources: list[Source], settings: TextSettings, is_readable: Callable[[Path], bool]
) -> list[Division]:
    """Sort each source's files into sets. Refuse a name that leaves a file's set in doubt.

    If a whole source is the test set, say, no test fraction is split off any other source.
    `is_readable` tells whether a file is text or tokens, so that `test.png` is never refused.
    """
    training_sources = []
    held_out_divisions = []
    stated_files: PartByFile = {}  # those of `data.val_path` and `data.test_path`, resolved
    for source, part in zip(sources, settings.part_of_each_source, strict=True):
        if part is None:
            training_sources.append(source)
        else:
            held_out_divisions.append(Division(source, only_part=part))
            stated_files |= {file.resolve(): part for file in source.files}
    parts_from_settings = frozenset(part for part in settings.part_of_each_source if part)

    divisions = []
    given_parts = set(parts_from_settings)  # grows by the parts of sources that are wholly held out
    for source, guesses in zip(training_sources, _guess_by_names(training_sources), strict=True):
        held_out = _held_out_files(source, guesses, stated_files)
        # Names like `Turing test.txt` only hint at a held-out set. Such files are trained on,
        # unless `data.split` is unset and `refuse_doubt` asks the user to decide.
        unsettled = {
            file: guess
            for file, guess in guesses.items()
            if file not in held_out and is_readable(file)
        }
        if unsettled and settings.split == "auto":
            from steadygpt.data.splitting.named_parts import refuse_doubt

            refuse_doubt(source, unsettled, parts_from_settings)
        if len(held_out) == len(source.files):  # the whole source is held out
            given_parts.update(held_out.values())
        divisions.append(Division(source, held_out, trained_despite_name=tuple(unsettled)))

    return [
        replace(
            division, given_parts=frozenset(given_parts), parts_from_settings=parts_from_settings
        )
        for division in divisions + held_out_divisions
    ]


def _guess_by_names(sources: list[Source]) -> list["Guesses"]:
    """Guess from their names which files of each source are held out.

    A dataset that declares its own sets gets no guesses. Nor does a lone file.
    """
    undeclared = [source for source in sources if not source.declared_sets]
    if sum(len(source.files) for source in undeclared) < 2:
        return [{} for _ in sources]
    from steadygpt.data.splitting.named_parts import guess_sets

    guesses = iter(guess_sets(undeclared))
    return [{} if source.declared_sets else next(guesses) for source in sources]


def _held_out_files(source: Source, guesses: "Guesses", stated_files: PartByFile) -> PartByFile:
    """Return the source's files that are surely held out, each with its set.

    Three things can give a file's set, and a later one overrides an earlier one: a sure guess from
    its name, its dataset's own split, and `stated_files`. The last has the resolved paths of
    `data.val_path` and `data.test_path`.
    """
    parts = {file: guess.part for file, guess in guesses.items() if guess.is_sure}
    parts |= {file: part for file, part in (source.declared_sets or {}).items() if part in HELD_OUT}
    if stated_files:  # resolving every path is slow
        for file in source.files:
            stated_part = stated_files.get(file.resolve())
            if stated_part:
                parts[file] = stated_part
    return parts
