"""The settings that decide which text is trained on, and how it is split."""

import codecs
import math
from collections.abc import Collection
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from steadygpt.addons.chat.chat_rows import FORMS, Forms, has_form
from steadygpt.errors import UserError
from steadygpt.settings import Format, ReadingSettings

Part = Literal["train", "val", "test"]
PARTS: tuple[Part, ...] = ("train", "val", "test")
HELD_OUT: tuple[Part, ...] = ("val", "test")
DEFAULT_FIELD = ReadingSettings.text_field


@dataclass(frozen=True)
class TextSettings(ReadingSettings):
    paths: tuple[str, ...]
    val_paths: tuple[str, ...] = ()
    formats: tuple[Format, ...] = ("auto",)  # one for all sources, or one for each
    test_paths: tuple[str, ...] = ()
    is_field_typed: bool = False  # the user has stated `text_field`, if only as its default
    chat_forms: Forms = FORMS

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

    def takes_as_chat(self, fields: Collection[str]) -> bool:
        """Whether a record with these fields is read as a chat."""
        has_text = self.is_field_stated or self.text_field in fields
        is_wanted = not has_text if self.chats is None else self.chats
        return is_wanted and has_form(fields, self.chat_forms)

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
