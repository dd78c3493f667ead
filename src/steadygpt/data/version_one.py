"""How version 1 of the reading rules differs, so that its runs resume on the tokens that they had.

It knew a format only by its suffix, and it read some files wrongly. Nothing here is to be improved.
"""

import codecs
import re
from collections.abc import Iterable
from pathlib import Path

from steadygpt.data.decoding import WIDE, Note, NotText, detect, first_bad_byte, sample_of
from steadygpt.errors import UserError

_CONTROL = re.compile("[\x00-\x07\x0e-\x19\x1c-\x1f]")
_INFERRED = re.compile(r"(.*?)(?: and \d+ more)?: read as (\S+);.*", re.DOTALL)


def suffix_of(file: Path) -> str:
    name = file.name.lower()
    for packed in (".gz", ".gzip", ".zst", ".zstd"):
        name = name.removesuffix(packed)
    return {".jsonl": ".jsonl", ".ndjson": ".jsonl", ".json": ".json"}.get(Path(name).suffix, "")


def find_encoding(
    path: Path, label: str, stated: str | None, note: Note, earlier_notes: Iterable[str]
) -> str:
    """The encodings that the run once inferred are in the notes of its data card."""
    head = sample_of(path, label, is_legacy=False)
    found = detect(head, label) or ""
    marked = found if found.startswith((*WIDE, "utf-8-sig")) else None
    stated = stated and re.sub("^utf-(16|32)$", r"\g<0>-le", codecs.lookup(stated).name)
    start = head.decode(marked or stated or "utf-8", "replace")
    if len(_CONTROL.findall(start)) > max(2, len(start) / 100):
        raise NotText(label, "a binary file")
    if marked or (stated and head.isascii()):
        return marked or stated or ""
    if first_bad_byte(path, label, "utf-8", zeros=False) is None:
        return "utf-8"
    if stated:
        return stated
    inferred = {match[2]: match[1] for each in earlier_notes if (match := _INFERRED.match(each))}
    guess = detect(sample_of(path, label, is_legacy=True), label)
    for name in sorted(inferred, key=lambda name: (inferred[name] != label, name != guess)) or [
        guess
    ]:
        if name and first_bad_byte(path, label, name, zeros=False) is None:
            note(f"read as {name}; if that is wrong, set data.encoding")
            return name
    raise UserError(f"{label} is not valid UTF-8. Name its encoding with --data.encoding.")
