"""How release 0.3 read text."""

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
from steadygpt.data.reading.documents import FileFormat, inspect_file
from steadygpt.data.reading.sources import Source, locate
from steadygpt.data.reading.spool import Cleaner, Spool
from steadygpt.data.settings import HELD_OUT, PARTS, Format, TextSettings
from steadygpt.data.splitting.division import Division
from steadygpt.data.splitting.split_source import Splits, distinct
from steadygpt.seams.examples import ExampleKind

_NAME_IN_KEYS = (
    "Reader(skips_runs=True, guards_split=True, counts_lost_text=True, cuts_answers=False)"
)


@dataclass(frozen=True)
class ThirdRelease(Reader):
    def list_files(self, name: str, settings: TextSettings, also_from: Path | None) -> Source:
        return locate(name, also_from, listing.collect).without_by_products()

    def divide(self, sources: list[Source], settings: TextSettings) -> list[Division]:
        count = len(settings.paths)
        return with_token_files(named_parts.divide(sources[:count], sources[count:]), settings)

    def cache_key(self, contents: Any, divisions: list[Division], settings: TextSettings) -> str:
        """The release's own, so that the tokens which it has cached are found."""
        stated = settings.for_cache_key()
        del stated["test_paths"], stated["exclude"]
        named = [[each.named.get(file) for file in each.source.files] for each in divisions]
        return cache.key(contents, stated, named, _NAME_IN_KEYS)

    def inspect(
        self, path: Path, label: str, settings: TextSettings, kind: Format, note: Note
    ) -> FileFormat:
        return _File(**vars(inspect_file(path, label, settings, kind, note)))

    def spool(self, texts: dict[int, Division], settings: TextSettings, scratch: Path) -> Spools:
        spools: Spools = {number: {} for number in texts}
        with closing(Cleaner(settings, scratch)) as cleaner:
            for part, (number, division) in product((*HELD_OUT, PARTS[0]), texts.items()):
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
        spools = self.spool(texts, settings, scratch)
        splits = arrange(texts, spools, partial(OldSplit, settings=settings))
        remove_copies([s for s in distinct(splits) if isinstance(s, OldSplit)], scratch, has_tokens)
        return splits

    def example_kind(self) -> ExampleKind:
        return _old_chats()


@dataclass(frozen=True)
class _File(FileFormat):
    def check_first_rows(self, rows: list[Any], label: str) -> None:
        """There was no such check."""

    def example_kind(self, label: str) -> ExampleKind:
        return _old_chats()


def _old_chats() -> ExampleKind:
    seams.require_addon("chat", "This run")
    from steadygpt.addons.legacy.chats import ThirdReleaseChats

    return ThirdReleaseChats()
