"""How release 0.3 read text.

A run that 0.3 began must get the same tokens when it is resumed. A *part* is the training,
validation or test set, and a `Division` says which part each of a source's files is in. An *example
kind* is the code that reads and encodes chats.
"""

from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from steadygpt import seams
from steadygpt.addons.legacy import listing, named_parts
from steadygpt.addons.legacy.copies import remove_copies
from steadygpt.addons.legacy.split import OldSplit
from steadygpt.data import cache
from steadygpt.data.reader import Reader, Spools, arrange, with_token_files
from steadygpt.data.reading.decoding import Note
from steadygpt.data.reading.documents import FileFormat, inspect_raw_file
from steadygpt.data.reading.sources import Source, locate
from steadygpt.data.reading.spool import Cleaner, Spool
from steadygpt.data.settings import HELD_OUT, Format, Part, TextSettings
from steadygpt.data.splitting.division import Division
from steadygpt.data.splitting.split_source import Splits, distinct
from steadygpt.seams.example_kinds import ExampleKind

# How 0.3 named its reader in the keys of the cache.
_NAME_IN_KEYS = (
    "Reader(skips_runs=True, guards_split=True, counts_lost_text=True, cuts_answers=False)"
)


@dataclass(frozen=True)
class ThirdRelease(Reader):
    """Today's reader, with each step that has changed since 0.3 put back as it was."""

    def open_dataset(self, name: str) -> None:
        """Return None, so that a Hugging Face dataset is read as a remote folder, as in 0.3."""

    def list_files(self, name: str, settings: TextSettings, also_from: Path | None) -> Source:
        """List a source's files, with no regard to `.gitignore` or `data.exclude`."""
        return locate(name, also_from, listing.collect).without_by_products()

    def divide(self, sources: list[Source], settings: TextSettings) -> list[Division]:
        """Give files to the held-out sets by their names, and by `data.val_path`."""
        # `sources` has those of `data.path` first, and then those of `data.val_path`.
        training = sources[: len(settings.paths)]
        validation = sources[len(settings.paths) :]
        return with_token_files(named_parts.divide(training, validation), settings)

    def cache_key(self, contents: Any, divisions: list[Division], settings: TextSettings) -> str:
        """Return the very key that 0.3 used, so that the tokens which it has cached are found."""
        old_settings = settings.for_cache_key()
        del old_settings["test_paths"]  # 0.3 had neither of these
        del old_settings["exclude"]
        parts_of_files = []  # for each source and file: the held-out set by its name, or None
        for division in divisions:
            parts_of_files.append(
                [division.held_out_files.get(file) for file in division.source.files]
            )
        return cache.key(contents, old_settings, parts_of_files, _NAME_IN_KEYS)

    def inspect(
        self, path: Path, label: str, settings: TextSettings, kind: Format, note: Note
    ) -> FileFormat:
        """Find a file's format as today, but have its rows read as 0.3 read them."""
        settings = replace(settings, reads_nested_text=False)  # 0.3 read only top-level fields
        file_format = inspect_raw_file(path, label, settings, kind, note)
        return _File(**vars(file_format))  # the same fields, in the class with 0.3's methods

    def spool(self, texts: dict[int, Division], settings: TextSettings, scratch: Path) -> Spools:
        """Clean each source's files into one temporary file for each part.

        The held-out files are read first, so that of two duplicates the one in training is dropped.
        `texts` and the result are keyed by each source's number.
        """
        parts: tuple[Part, ...] = (*HELD_OUT, "train")
        spools: Spools = {number: {} for number in texts}
        with closing(Cleaner(settings, scratch)) as cleaner:
            for part, (number, division) in product(parts, texts.items()):
                source = replace(division.source, files=division.files(part))
                path = scratch / f"{number}_{part}"
                kind = settings.format_of(number)
                spools[number][part] = Spool(
                    source, settings, kind, cleaner, path, inspect=self.inspect
                )
        return spools

    def split(
        self, texts: dict[int, Division], settings: TextSettings, scratch: Path, has_tokens: bool
    ) -> Splits:
        """Split each source into train, val and test, and remove held-out text from training.

        `has_tokens` says that the run also trains on token files.
        """
        spools = self.spool(texts, settings, scratch)  # the cleaned text, in temporary files
        splits = arrange(texts, spools, partial(OldSplit, settings=settings))
        # One split may serve several parts, so list each once. `isinstance` only narrows the type.
        old_splits = [split for split in distinct(splits) if isinstance(split, OldSplit)]
        remove_copies(old_splits, scratch, has_other_training=has_tokens)
        return splits

    def example_kind(self) -> ExampleKind:
        return _old_chats()


@dataclass(frozen=True)
class _File(FileFormat):
    """A file whose rows are read as 0.3 read them."""

    def check_first_rows(self, rows: list[Any], label: str) -> None:
        """Check nothing, since the check of the first rows came with a later release."""

    def example_kind(self, label: str) -> ExampleKind:
        return _old_chats()


def _old_chats() -> ExampleKind:
    """Return 0.3's reader of chats. Refuse the run if the `chat` add-on has been deleted."""
    seams.require_addon("chat", "This run")
    from steadygpt.addons.legacy.chats import ThirdReleaseChats

    return ThirdReleaseChats()
