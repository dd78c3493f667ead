"""Asking the add-ons which files they open, like PDFs, and with which libraries."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from steadygpt import seams
from steadygpt.data import cache
from steadygpt.data.reading.decoding import NotText, start_of
from steadygpt.seams import shipped_files
from steadygpt.seams.files import Opener, OpensFiles
from steadygpt.support.files import write_text

OPENING_FORMATS = ("auto", "lines")  # any other `data.format` takes a file as it is
# Raise this when the add-ons' own code gets other text from a file, so that it is read anew.
READING_VERSION = 4


class NeedsAddon(NotText):
    """The error for a file like a PDF, if the add-on `documents` has been deleted.

    In a folder such a file is skipped, like any other `NotText`, and the data card names it.
    """

    def __init__(self, label: str, file_kind: str) -> None:
        """Word the error for the file `label`. `file_kind` is like "a PDF"."""
        addon = shipped_files.ADDON_NAME
        super().__init__(label, f"a file that needs the add-on {addon} ({file_kind})")
        # In place of the usual message, give the sentence that says how to put the add-on back.
        self.args = seams.refusal(addon, f"{label} ({file_kind})").args


def opener_for(path: Path, label: str) -> Opener | None:
    """Return an add-on's text extractor for a file like a PDF, or None if the file needs none."""
    start = start_of(path, label)
    for addon in seams.addons_with(OpensFiles):
        opener = addon.opener(path, start)
        if opener:
            return opener
    # With the add-on deleted, a file like a PDF is refused with the add-on's name.
    if not seams.has_addon(shipped_files.ADDON_NAME):
        kind = shipped_files.kind_of(path, start)
        if kind:
            raise NeedsAddon(label, kind)
    return None


class Openings(NamedTuple):
    """What the add-ons have to do with the text of some files."""

    kinds: dict[str, str]  # of each file that they open or would open, by its place in the list
    libraries: list[str]


def openings_of(files: tuple[Path, ...], contents: object) -> Openings:
    """Find which of these files the add-ons open, like PDFs, and with which libraries.

    The text depends on both, so the result goes into the corpus's cache key. It is itself cached,
    by the files' fingerprint `contents`.
    """
    addons = [type(addon).__module__ for addon in seams.addons_with(OpensFiles)]
    names = [file.name for file in files]
    memo = cache.entry("fingerprints", cache.key(contents, names, addons, READING_VERSION))
    with suppress(OSError, ValueError, TypeError):  # a missing or damaged memo is made anew below
        return Openings(*json.loads(memo.read_bytes()))

    kinds = {}  # like {"3": "PDF 2"}, keyed by the file's index as a string, as JSON needs
    libraries: set[str] = set()
    for number, file in enumerate(files):
        try:
            opener = opener_for(file, str(file))
        except NeedsAddon as error:
            kinds[str(number)] = error.kind
            continue
        if opener:
            kinds[str(number)] = f"{opener.kind} {READING_VERSION}"
            libraries.update(opener.libraries)
    openings = Openings(kinds, sorted(libraries))
    with suppress(OSError):  # the memo only saves time, so a full or read-only cache is no error
        write_text(memo, json.dumps(openings))
    return openings


def installed_versions(libraries: Iterable[str]) -> dict[str, str]:
    """Return the version of each package, by its name."""
    import importlib.metadata

    return {name: importlib.metadata.version(name) for name in sorted(libraries)}
