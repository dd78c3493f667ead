"""Numbers, commands, progress bars and untrusted text, as people read and type them."""

import math
import os
import re
import shlex
import subprocess
import sys
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NewType

from steadygpt.support.places import Place

if TYPE_CHECKING:
    from tqdm import tqdm

# Everything that a terminal would act on, other than a tab or a line feed.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# What Markdown would act on. An underscore inside a word, as in a_b, is safe.
_MARKUP = re.compile(r"[\\|`*<>\[\]~$&#]|(?<![^\W_])_|_(?![^\W_])")
_UNIT_SECONDS = {"days": 86400, "h": 3600, "min": 60, "s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_LABEL_WIDTH = 12  # of a summary's rows


def printable(text: str) -> str:
    """Show control characters as escapes, so that a model's text cannot drive the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def markdown(text: str) -> str:
    """Escape text so that Markdown finds no emphasis, HTML, link, cell border or @mention in it."""
    one_line = " ".join(text.split())
    escaped = _MARKUP.sub(lambda match: "\\" + match[0], one_line)
    # An empty HTML comment after the @ shows as nothing, and breaks up a mention.
    return printable(escaped.replace("@", "@<!-- -->"))


def valid_unicode(text: str) -> str:
    """Return text from the command line or a file's name in a form that UTF-8 can encode.

    Python keeps the bytes that the locale cannot decode as lone surrogates, on which a tokenizer or
    a writer would fail. Those bytes are decoded as UTF-8, and any that are invalid are replaced.
    """
    return text.encode("utf-8", "surrogateescape").decode("utf-8", "replace")


def size(count: float) -> str:
    """Write a count of bytes in the unit that suits it, like "3.2 MB"."""
    if count < 1000:
        return f"{count:.0f} bytes"
    for unit in ("kB", "MB", "GB"):
        count /= 1000
        if count < 1000:
            return f"{count:.1f} {unit}"
    return f"{count / 1000:.1f} TB"


def duration(seconds: float) -> str:
    """Write seconds as a clock would, like "4:05" or "1:04:05"."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def seconds(count: float, digits: int = 3) -> str:
    """Write seconds in the unit that suits them, from nanoseconds to days.

    `digits` counts significant digits. A value of 100 or more is written whole, and never "1e+03".
    """
    unit = _time_unit(count)
    value = count / _UNIT_SECONDS[unit]
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.{digits}g} {unit}"


def _time_unit(seconds: float) -> str:
    """Choose the largest unit of which `seconds` is at least one.

    Minutes, hours and days begin at two, so that 90 seconds are "90 s" and not "1.5 min".
    """
    for unit, unit_seconds in _UNIT_SECONDS.items():
        least_count = 2 if unit in ("days", "h", "min") else 1
        if seconds >= least_count * unit_seconds:
            return unit
    return "ns" if seconds else "s"  # zero is "0 s"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """Write a count with its noun, like "1 file" or "2,000 files"."""
    plural = plural or f"{noun}s"
    return f"{count:,} {noun if count == 1 else plural}"


def first_and_more(names: Sequence[str]) -> str:
    """Name the first and count the others, like "a.txt and 2 more"."""
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"


def short(path: Path) -> str:
    """Write a path relative to the current folder if it lies there, and a copy as its URL."""
    place = Place.of(path)
    if place.is_storage:  # like s3://
        return printable(str(place))
    path = path.absolute()
    if path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    return printable(str(path))


def command(*arguments: str | Path, module: str | None = None) -> str:
    """Write a command to paste: of steadygpt as the user started it, or of a `module` like pip."""
    words = [short(word) if isinstance(word, Path) else printable(word) for word in arguments]
    is_activated = os.environ.get("VIRTUAL_ENV") == sys.prefix
    python = "python" if is_activated else short(Path(sys.executable))
    if module:
        program = [python, "-m", module]
    elif Path(sys.argv[0]).parts[-2:] == ("src", "cli.py"):  # started as `python -m src.cli`
        program = [python, "-m", "src.cli"]
    else:
        program = ["steadygpt"]
    return quoted(*program, *words)


def quoted(*words: str) -> str:
    """Join words as the user would type them into this system's shell."""
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def as_typed(value: object) -> str:
    """Write a setting's value as a config would have it, and a class like "my.Net(width=8)"."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, dict) and "class_path" in value:
        arguments = {**value.get("init_args", {}), **value.get("dict_kwargs", {})}
        listed = ", ".join(f"{name}={as_typed(item)}" for name, item in arguments.items())
        return f"{value['class_path']}({listed})"
    return str(value)


def wrapped(text: str, width: int = 88) -> str:
    """Break text into lines at its spaces alone, so that a path or a flag stays whole."""
    return textwrap.fill(text, width, break_long_words=False, break_on_hyphens=False)


def table(headings: Sequence[str], rows: Iterable[Sequence[str | None]]) -> str:
    """Lay out rows in aligned columns, under the headings if there are any."""
    cells_by_line = []
    for cells in (headings, *rows):
        if cells:  # empty headings get no line
            cells_by_line.append([printable(cell or "") for cell in cells])
    columns = zip(*cells_by_line, strict=True)
    widths = [max(map(len, column)) for column in columns]
    lines = []
    for line_cells in cells_by_line:
        padded = [cell.ljust(width) for cell, width in zip(line_cells, widths, strict=True)]
        lines.append("   ".join(padded).rstrip())
    return "\n".join(lines)


def row(label: str, text: str) -> str:
    """Write one labelled entry of a summary, with any further lines aligned under the first."""
    return label.ljust(_LABEL_WIDTH) + printable(text).replace("\n", "\n" + " " * _LABEL_WIDTH)


Amount = NewType("Amount", float)  # a number that may be typed like "124M"

_MULTIPLIERS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
_MULTIPLIERS |= {"thousand": 1e3, "million": 1e6, "billion": 1e9, "trillion": 1e12}
# A number and any suffix, like "1,500", "2.5e9" or "3 billion".
_AMOUNT = re.compile(r"((?:\d{1,3}(?:[,_ ]\d{3})+|\d*)(?:\.\d*)?(?:e[+-]?\d+)?) ?([a-z]*)")


def amount(typed: object) -> Amount:
    """Read a number like "124M", or raise ValueError. A comma may only separate thousands."""
    match = _AMOUNT.fullmatch(str(typed).strip().lower())
    if not match:
        raise ValueError(typed)
    number, suffix = match.groups()
    if suffix not in _MULTIPLIERS:
        raise ValueError(typed)
    value = float(re.sub("[,_ ]", "", number)) * _MULTIPLIERS[suffix]
    if not math.isfinite(value):
        raise ValueError(typed)
    return Amount(value)


def brief(count: float) -> str:
    """Write a number in three digits and a suffix, like "124M"."""
    for suffix, unit in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        least_for_suffix = 0.9995 * unit  # so that 999,500 is "1M", and not "1e+03k"
        if least_for_suffix <= count < 1e15:  # from 1,000T on there is no suffix
            return f"{count / unit:.3g}{suffix}"
    return f"{count:.3g}"


def progress(label: str, total: int | None, unit: str = "B") -> "tqdm[Any]":
    """Return a progress bar that shows only on a terminal, and only after a second."""
    from tqdm import tqdm  # a slow import, which `--help` can do without

    return tqdm(
        desc=label, total=total, unit=unit, unit_scale=True, delay=1, disable=None, leave=False
    )


def print_rows(rows: Iterable[tuple[str, str]]) -> None:
    """Print each label with its text."""
    for label, text in rows:
        print(row(label, text))
