"""One source's files, by the set that each is in."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from steadygpt.data.reading.sources import Source
from steadygpt.data.settings import HELD_OUT, PARTS, Part
from steadygpt.support.display import first_and_more

NamedParts = dict[Path, Part]  # of the files of one source that are held out
SET_NAMES: dict[Part, str] = {"train": "training", "val": "validation", "test": "test"}


def left_out_for(part: Part) -> str:
    """Return why text that is named for this part is not used."""
    return f"left out of data.path, since data.{part}_path is the {SET_NAMES[part]} set"


@dataclass(frozen=True)
class Division:
    source: Source
    named: NamedParts = field(default_factory=dict)
    elsewhere: frozenset[Part] = frozenset()  # the parts that other sources give
    stated: frozenset[Part] = frozenset()  # of those, the ones of `val_path` and `test_path`
    only: Part | None = None  # for a source of `val_path` or `test_path`
    token_files: tuple[Path, ...] = ()  # none if the source is text
    despite_names: tuple[Path, ...] = ()  # files that are trained on, with `test` in their names

    def part_of(self, file: Path) -> Part:
        return self.only or self.named.get(file, "train")

    def files(self, part: Part) -> tuple[Path, ...]:
        if part in self.stated and not self.only:
            return ()
        return tuple(file for file in self.source.files if self.part_of(file) == part)

    def parts_to_split(self, found: Collection[Part]) -> list[Part]:
        """Return the parts that the training files are divided between, if others give `found`."""
        return [part for part in PARTS if part == "train" or part not in {*found, *self.elsewhere}]

    @property
    def left_out(self) -> dict[Path, str]:
        """The files that are named for a set which another source gives, each with that reason."""
        return {
            file: left_out_for(part) for file, part in self.named.items() if part in self.stated
        }

    def notes(self, found: Collection[Part]) -> list[str]:
        uses: dict[str, list[Path]] = {}
        for file, reason in self.left_out.items():
            uses.setdefault(reason, []).append(file)
        for part in HELD_OUT:
            if part in found and not self.only:
                uses[f"the {SET_NAMES[part]} set, by its name"] = list(self.files(part))
        uses["read like the other files, and not held out by its name"] = list(self.despite_names)
        return [
            f"{first_and_more([self.source.label(file) for file in files])}: {use}."
            for use, files in uses.items()
            if files
        ]
