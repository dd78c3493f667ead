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
    """The sources of a corpus, with all that decides how they are read and split."""

    paths: tuple[str, ...]
    val_paths: tuple[str, ...] = ()
    formats: tuple[Format, ...] = ("auto",)  # one for all sources, or one for each
    test_paths: tuple[str, ...] = ()
    is_field_typed: bool = False  # the user has stated `text_field`, if only as its default
    example_forms: Forms = FORMS  # the fields by which a row is known as an example
    reads_nested_text: bool = True  # off for runs of earlier releases, which read flat fields only

    @property
    def all_paths(self) -> tuple[str, ...]:
        return self.paths + self.val_paths + self.test_paths

    @property
    def part_of_each_source(self) -> list[Part | None]:
        """The set that each of `all_paths` is stated to be. None for those of `paths`."""
        parts: list[Part | None] = [None for _ in self.paths]
        parts += ["val" for _ in self.val_paths]
        parts += ["test" for _ in self.test_paths]
        return parts

    @property
    def is_field_stated(self) -> bool:
        """Whether the user has chosen the field that holds a record's text."""
        return self.is_field_typed or self.text_field != DEFAULT_FIELD

    @cached_property
    def wants_examples(self) -> bool | None:
        """`data.chats`, which belongs to an add-on. With None, each record's fields decide."""
        addon = next(iter(seams.addons_with(BringsExamples)), None)
        return None if addon is None else addon.wants_examples(self)

    def takes_as_example(self, fields: Collection[str]) -> bool:
        """Tell whether a record with these fields is read as an example, like a chat."""
        is_wanted = self.wants_examples
        if is_wanted is None:  # not set: prefer plain text if a text field is chosen or present
            has_text = self.is_field_stated or self.text_field in fields
            is_wanted = not has_text
        # An example needs a known combination of fields, like "prompt" and "completion".
        return is_wanted and has_form(fields, self.example_forms)

    def for_cache_key(self) -> dict[str, Any]:
        """Return the settings as they go into the name of a corpus in the cache.

        The paths are only counted, since the cache knows a source by its content and not by its
        name.
        """
        # `IN_CACHE_KEYS` has the defaults of the chat add-on's settings. With them, a key is the
        # same whether or not that add-on is installed.
        values: dict[str, Any] = IN_CACHE_KEYS | asdict(self)
        del values["example_forms"]  # `IN_CACHE_KEYS` has them, as `chat_forms`
        del values["reads_nested_text"]  # implied by the reader's version, also in the key
        for name in ("paths", "val_paths", "test_paths"):
            values[name] = len(values[name])
        return values

    def fractions(self, parts: Collection[Part]) -> tuple[Fraction, Fraction]:
        """Return the shares of a text that go to validation and to test.

        `parts` are those that the text is split between, and any other gets 0. The shares are
        exact, since int(n * (1 - 0.1)) in floats falls one short for some n.
        """
        val = self.val_fraction if "val" in parts else 0
        test = self.test_fraction if "test" in parts else 0
        return Fraction(str(val)), Fraction(str(test))

    def format_of(self, source: int) -> Format:
        """Return the stated format of the source at this index of `all_paths`."""
        if len(self.formats) == 1:  # one format for all sources
            return self.formats[0]
        return self.formats[source]

    def __post_init__(self) -> None:
        """Refuse a wrong number of formats, a missing source and an unknown encoding."""
        super().__post_init__()
        sources = len(self.all_paths)
        if len(self.formats) not in (1, sources):
            raise UserError(
                f"data.format has {len(self.formats)} entries, for {sources} source(s). Give one "
                "for all, or one for each source in data.path, data.val_path and data.test_path."
            )
        if not self.paths or not all(self.paths):
            raise UserError("There is no text to train on. Name it with --data.path my.txt.")
        encoding = self.encoding or "utf-8"
        try:
            b"".decode(codecs.lookup(encoding).name)
            "".encode(encoding)  # refuses codecs that are not for text, like hex
        except LookupError:
            raise UserError(
                f"data.encoding is {self.encoding!r}, which Python does not know. "
                "Common ones are utf-8, cp1252, cp1251, shift_jis and gb18030."
            ) from None


def ignoring(*names: str) -> str:
    """Return the flag that leaves these fields out, for a message to offer as a remedy."""
    value = names[0] if len(names) == 1 else json.dumps(names, ensure_ascii=False)
    return f"--data.ignore_fields+ {display.quoted(value)}"


def check_weights(
    weights: list[float] | None, changes: dict[int, list[float]], source_count: int
) -> None:
    """Refuse invalid sampling weights. Each source must have one.

    `weights` apply from the start, and `changes` maps a step to the weights from that step on. A
    source may have the weight 0 in some of these phases, but not in all.
    """
    phases = {"data.weights": [1.0] * source_count if weights is None else weights}
    for step, changed in changes.items():
        phases[f"data.weight_changes at step {step}"] = changed

    allows_zero = bool(changes)
    for name, phase in phases.items():
        are_in_range = all(0 <= weight < math.inf for weight in phase)
        # A weight of 0 is allowed only if the weights change, and never for all sources at once.
        are_zeros_valid = any(phase) and (allows_zero or all(phase))
        if not (len(phase) == source_count and are_in_range and are_zeros_valid):
            rule = "of 0 or more for each source" if allows_zero else "above 0 for each source"
            raise UserError(
                f"{name} is {phase} and data.path names {source_count} "
                f"source(s). Give one weight {rule}, or leave it out."
            )

    weights_by_source = zip(*phases.values(), strict=True)
    if not all(any(source_weights) for source_weights in weights_by_source):
        raise UserError("A source has the weight 0 throughout. Take it out of data.path.")
    if min(changes, default=1) < 1:
        raise UserError("data.weight_changes has a step below 1. Set the first with data.weights.")
