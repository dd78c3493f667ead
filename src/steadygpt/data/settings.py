"""The settings that decide which text is trained on, and how it is split."""

import codecs
import json
import math
from collections.abc import Collection
from dataclasses import asdict, dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any, Literal

from steadygpt import seams
from steadygpt.errors import UserError
from steadygpt.seams.examples import BringsExamples
from steadygpt.seams.shipped_examples import FORMS, IN_CACHE_KEYS, Forms, has_form
from steadygpt.settings import Format, ReadingSettings
from steadygpt.support import display

Part = Literal["train", "val", "test"]
PARTS: tuple[Part, ...] = ("train", "val", "test")
HELD_OUT: tuple[Part, ...] = ("val", "test")
DEFAULT_FIELD = ReadingSettings.text_field
SPLIT_COLUMN = "split"  # which may say what set each row is in


@dataclass(frozen=True)
class TextSettings(ReadingSettings):
    paths: tuple[str, ...]
    val_paths: tuple[str, ...] = ()
    formats: tuple[Format, ...] = ("auto",)  # one for all sources, or one for each
    test_paths: tuple[str, ...] = ()
    is_field_typed: bool = False  # the user has stated `text_field`, if only as its default
    example_forms: Forms = FORMS  # the fields by which a row is known as an example

    @property
    def all_paths(self) -> tuple[str, ...]:
        return self.paths + self.val_paths + self.test_paths

    @property
    def part_of_each_source(self) -> list[Part | None]:
        """The set that each of `all_paths` is stated to be. None for those of `paths`."""
        stated: dict[Part | None, tuple[str, ...]]
        stated = {None: self.paths, "val": self.val_paths, "test": self.test_paths}
        return [part for part, paths in stated.items() for _ in paths]

    @property
    def is_field_stated(self) -> bool:
        return self.is_field_typed or self.text_field != DEFAULT_FIELD

    @cached_property
    def wants_examples(self) -> bool | None:
        """Whether the user has asked for examples or for plain text. None if for neither."""
        for addon in seams.addons_with(BringsExamples):
            return addon.wants_examples(self)
        return None

    def takes_as_example(self, fields: Collection[str]) -> bool:
        """Tell whether a record with these fields is read as an example, and not as plain text."""
        has_text = self.is_field_stated or self.text_field in fields
        is_wanted = self.wants_examples
        if is_wanted is None:
            is_wanted = not has_text
        return is_wanted and has_form(fields, self.example_forms)

    def for_cache_key(self) -> dict[str, Any]:
        """Return the settings as the cache knows them, with only the number of each set's paths."""
        stated: dict[str, Any] = IN_CACHE_KEYS | asdict(self)
        del stated["example_forms"]  # they are there already, under their stored name
        return stated | {name: len(stated[name]) for name in ("paths", "val_paths", "test_paths")}

    def fractions(self, parts: Collection[Part]) -> tuple[Fraction, Fraction]:
        """The shares for validation and test of a text that is divided between these parts.

        They are exact, since int(n * (1 - 0.1)) in floats falls one short for some n.
        """
        val = self.val_fraction if "val" in parts else 0
        test = self.test_fraction if "test" in parts else 0
        return Fraction(str(val)), Fraction(str(test))

    def format_of(self, source: int) -> Format:
        return self.formats[source if len(self.formats) > 1 else 0]

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.formats) not in (1, sources := len(self.all_paths)):
            raise UserError(
                f"data.format has {len(self.formats)} entries, for {sources} source(s). Give one "
                "for all, or one for each source in data.path, data.val_path and data.test_path."
            )
        if not self.paths or not all(self.paths):
            raise UserError("There is no text to train on. Name it with --data.path my.txt.")
        try:
            b"".decode(codecs.lookup(self.encoding or "utf-8").name)
            "".encode(self.encoding or "utf-8")  # refuses codecs that are not for text, like hex
        except LookupError:
            raise UserError(
                f"data.encoding is {self.encoding!r}, which Python does not know. "
                "Common ones are utf-8, cp1252, cp1251, shift_jis and gb18030."
            ) from None


def ignoring(*names: str) -> str:
    """Return the flag that leaves these fields out."""
    value = names[0] if len(names) == 1 else json.dumps(names, ensure_ascii=False)
    return f"--data.ignore_fields+ {display.quoted(value)}"


def check_weights(
    weights: list[float] | None, changes: dict[int, list[float]], sources: int
) -> None:
    """A source may rest in a phase, as long as it has a weight in another."""
    phases = {"data.weights": weights or [1.0] * sources}
    phases |= {f"data.weight_changes at step {step}": each for step, each in changes.items()}
    for name, each in phases.items():
        is_valid = len(each) == sources and all(0 <= weight < math.inf for weight in each)
        if weights == [] or not (is_valid and any(each) and (changes or all(each))):
            rule = "of 0 or more for each source" if changes else "above 0 for each source"
            raise UserError(
                f"{name} is {each if weights != [] else []} and data.path names {sources} "
                f"source(s). Give one weight {rule}, or leave it out."
            )
    if not all(any(column) for column in zip(*phases.values(), strict=True)):
        raise UserError("A source has the weight 0 throughout. Take it out of data.path.")
    if min(changes, default=1) < 1:
        raise UserError("data.weight_changes has a step below 1. Set the first with data.weights.")
