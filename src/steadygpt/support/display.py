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
from typing import Any, NewType

from tqdm import tqdm

from steadygpt.support.places import Place

# Everything that a terminal would act on, other than a tab or a line feed.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Show control characters as escapes, so that a model's text cannot drive the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def markdown(text: str) -> str:
    """Text that stays text in Markdown: no emphasis, HTML, link, cell border or @mention."""
    escaped = re.sub(
        r"[\\|`*<>\[\]~$&#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split())
    )
    return printable(escaped.replace("@", "@<!-- -->"))


def valid_unicode(text: str) -> str:
    """Under a locale that is not UTF-8, an argument holds bytes that Python did not decode."""
    return text.encode("utf-8", "surrogateescape").decode("utf-8", "replace")


def size(count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} {unit}" if unit == "bytes" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def seconds(count: float, digits: int = 3) -> str:
    """In whichever unit suits it, from nanoseconds to days."""
    units = {"days": 86400, "h": 3600, "min": 60, "s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
    fitting = (u for u, length in units.items() if count >= length * (2 if length > 1 else 1))
    unit = next(fitting, "ns" if count else "s")
    value = count / units[unit]
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.{digits}g} {unit}"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def first_and_more(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"


def short(path: Path) -> str:
    """The path from the current folder, if it lies inside it. For a remote file, its URL."""
    if (place := Place.of(path)).is_storage:
        return printable(str(place))
    absolute = path.absolute()
    inside = absolute.is_relative_to(Path.cwd())
    return printable(str(absolute.relative_to(Path.cwd()) if inside else absolute))


def command(*arguments: str | Path, module: str | None = None) -> str:
    """A line that the user can paste: steadygpt as they started it, or another Python module."""
    words = [short(word) if isinstance(word, Path) else printable(word) for word in arguments]
    is_activated = os.environ.get("VIRTUAL_ENV") == sys.prefix
    python = "python" if is_activated else short(Path(sys.executable))
    if module:
        program = [python, "-m", module]
    elif Path(sys.argv[0]).parts[-2:] == ("src", "cli.py"):
        program = [python, "-m", "src.cli"]
    else:
        program = ["steadygpt"]
    return quoted(*program, *words)


def quoted(*words: str) -> str:
    """As the user would type them into this system's shell."""
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def as_typed(value: object) -> str:
    """A setting's value as a config would have it."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, dict) and "class_path" in value:
        arguments = {**value.get("init_args", {}), **value.get("dict_kwargs", {})}
        listed = ", ".join(f"{name}={as_typed(each)}" for name, each in arguments.items())
        return f"{value['class_path']}({listed})"
    return str(value)


def outcome(record: dict[str, Any]) -> str:
    """How a run stands, from its `run.json`."""
    status = record["status"].replace("_", " ")
    text = f"{status} at step {record['step']:,} of {record['planned_steps']:,}"
    if record.get("best_val_loss") is None:
        return text
    text += f", best validation loss {record['best_val_loss']:.4f}"
    bits = record["best_val_bits_per_byte"]
    return text if bits is None else f"{text} ({bits:.4f} bits per byte)"


def wrapped(text: str, width: int = 88) -> str:
    return textwrap.fill(text, width, break_long_words=False, break_on_hyphens=False)


def table(headings: Sequence[str], rows: Iterable[Sequence[str | None]]) -> str:
    lines = [[printable(cell or "") for cell in line] for line in (headings, *rows) if line]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("   ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def row(label: str, text: str) -> str:
    """One labelled entry of a summary, with any further lines aligned under the first."""
    return f"{label:<12}" + printable(text).replace("\n", "\n" + " " * 12)


Amount = NewType("Amount", float)

_SUFFIXES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
_WORDS = {"thousand": "k", "million": "m", "billion": "b", "trillion": "t"}
_AMOUNT = re.compile(r"((?:\d{1,3}(?:[,_ ]\d{3})+|\d*)(?:\.\d*)?(?:e[+-]?\d+)?) ?([a-z]*)")


def amount(typed: object) -> Amount:
    """Raises ValueError for anything else, and for "1,5B", which may mean 1.5 or 15."""
    match = _AMOUNT.fullmatch(str(typed).strip().lower())
    if not match or (suffix := _WORDS.get(match[2], match[2])) not in _SUFFIXES:
        raise ValueError(typed)
    if not math.isfinite(value := float(re.sub("[,_ ]", "", match[1])) * _SUFFIXES[suffix]):
        raise ValueError(typed)
    return Amount(value)


def brief(count: float) -> str:
    for suffix, unit in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if 0.9995 * unit <= count < 1e15:
            return f"{count / unit:.3g}{suffix}"
    return f"{count:.3g}"


def progress(label: str, total: int | None, unit: str = "B") -> "tqdm[Any]":
    return tqdm(
        desc=label, total=total, unit=unit, unit_scale=True, delay=1, disable=None, leave=False
    )
