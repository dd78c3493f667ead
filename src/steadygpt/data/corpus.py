"""A prepared corpus in the cache: its tokens, its tokenizer, its data card and its manifest."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, astuple, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from steadygpt.data import cache
from steadygpt.data.card import Amount, DataCard
from steadygpt.data.settings import PARTS, Part
from steadygpt.data.tokens.token_file import Segment, TokenChain, TokenFile
from steadygpt.data.tokens.tokenizer import Tokenizer, Tokens
from steadygpt.seams import examples
from steadygpt.seams.examples import ExampleKind, ExampleWindows
from steadygpt.support.files import CACHE_VERSION

if TYPE_CHECKING:
    from steadygpt.data.reading.token_source import TokenSource

MANIFEST = "manifest.json"
# Up to this size a file is hashed at each use. A larger one is hashed when its time has changed.
ALWAYS_HASHED_BYTES = 16 * 2**20
_BLOCK = 1 << 22


@dataclass
class Corpus:
    folder: Path
    tokenizer: Tokenizer
    card: DataCard
    from_cache: bool = False
    text_sha256: str = ""  # of the sources' files, before any split or cleaning
    hashes: dict[str, str] = field(default_factory=dict)  # of each part's file
    in_place: dict[str, list[str]] = field(default_factory=dict)  # by source, its files' hashes
    held: dict[Part, TokenChain] = field(default_factory=dict)
    # Which tokens are scored, for each source with examples.
    masks: dict[Part, dict[int, TokenChain]] = field(default_factory=dict)
    file_ids: str = ""  # of the files in its folders, by which a resumed run finds them again
    find_kind: Callable[[], ExampleKind] = examples.example_kind  # as its reader has it
    _windows: dict[tuple[Part, int], ExampleWindows] = field(default_factory=dict)
    _scales: dict[Part, float] = field(default_factory=dict)

    def file(self, name: str) -> Path:
        """A part's holds the tokens of the sources that are text. `train_mask` has their masks."""
        return self.folder / f"{name}.bin"

    def hold_open(self, pretokenized: Mapping[int, "TokenSource"]) -> None:
        for part in PARTS:
            file = TokenFile(self.file(part), self.tokenizer.dtype, self.hashes[part])
            segments, start = [], 0
            for number, source in enumerate(self.card.sources):
                if number in pretokenized:
                    segments += pretokenized[number].segments(part, self.in_place[str(number)])
                else:
                    segments.append(Segment(file, start, source.parts[part].tokens))
                    start += source.parts[part].tokens
            self.held[part] = TokenChain(segments if pretokenized else [Segment(file, 0, start)])
            if (name := f"{part}_mask") in self.hashes:
                file, start = TokenFile(self.file(name), np.dtype(np.uint8), self.hashes[name]), 0
                self.masks[part] = {}
                for number, source in enumerate(self.card.sources):
                    if source.has_examples:
                        count = source.parts[part].tokens
                        self.masks[part][number] = TokenChain([Segment(file, start, count)])
                        start += count

    @property
    def example_kind(self) -> ExampleKind | None:
        """The kind of its examples, or None if it is all plain text."""
        return self.find_kind() if self.card.has_examples else None

    def example_windows(self, part: Part, length: int) -> ExampleWindows | None:
        """Return a part with a window for each example, or None if all is plain text."""
        if self.masks and (part, length) not in self._windows:
            self._windows[part, length] = self.find_kind().windows(self, part, length)
        return self._windows.get((part, length))

    def are_scored(self, part: Part, starts: Tokens, length: int) -> NDArray[np.bool_]:
        """Tell for each passage of `length` tokens whether it is learned, unlike a prompt."""
        scored = np.ones(len(starts), bool)
        first = 0  # where the source begins in the part
        for number, source in enumerate(self.card.sources):
            if mask := self.masks.get(part, {}).get(number):
                from steadygpt.data.masks import are_learned

                inside = np.flatnonzero((first <= starts) & (starts < first + len(mask)))
                scored[inside] = are_learned(mask, starts[inside].astype(np.int64) - first, length)
            first += source.parts[part].tokens
        return scored

    def add_up(self) -> None:
        """Fills in the card's totals, from its sources and the files' hashes."""
        card = self.card
        for part in PARTS:
            amounts = [astuple(source.parts[part]) for source in card.sources]
            card.parts[part] = Amount(*map(sum, zip(*amounts, strict=True)))
        for source in card.sources:
            source.share = source.parts["train"].tokens / max(1, card.parts["train"].tokens)
        hashed = "".join(self.hashes[part] + self.hashes.get(f"{part}_mask", "") for part in PARTS)
        if self.in_place:
            counts = [[each.parts[part].tokens for part in PARTS] for each in card.sources]
            hashed += cache.key(self.in_place, counts)
        card.tokens_sha256 = hashlib.sha256(hashed.encode()).hexdigest()

    def tokens(self, part: Part, start: int = 0, count: int | None = None) -> Tokens:
        return self.held[part].read([start], len(self.held[part]) if count is None else count)[0]

    def bytes_in(self, part: Part, tokens: Tokens) -> float:
        """The text that some of this part's tokens stand for."""
        sizes, amount = self.tokenizer.token_bytes, self.card.parts[part]
        if part not in self._scales:  # a decoder may add or drop spaces, which `sizes` cannot know
            # The bytes of examples were counted from their tokens, and so need no scaling.
            starts = range(1, 0 if amount.has_examples else amount.tokens, _BLOCK)
            whole = sum(int(sizes[self.tokens(part, start, _BLOCK)].sum()) for start in starts)
            first = len(self.tokenizer.decode(self.tokens(part, count=1)).encode())
            text = max(1, amount.bytes - amount.lost_bytes - first)
            self._scales[part] = text / whole if whole else 1.0
        return int(sizes[tokens].sum()) * self._scales[part]

    def start_token(self) -> int:
        """What a text is begun from when there is no prompt. It must have been trained on."""
        if (inherited := self.tokenizer.conventions.start_token) is not None:
            return inherited
        if self.card.parts["train"].documents > 1:
            return self.tokenizer.end_of_text
        start = self.tokens("train", count=4096).tolist()
        ends_line = (t for t in dict.fromkeys(start) if self.tokenizer.decode([t]).endswith("\n"))
        return int(next(ends_line, start[0]))

    def write_manifest(self) -> None:
        files = {
            name: {
                "sha256": sha256,
                "size": self.file(name).stat().st_size,
                "mtime_ns": self.file(name).stat().st_mtime_ns,
            }
            for name, sha256 in self.hashes.items()
        }
        manifest = {
            "format_version": CACHE_VERSION,
            "dtype": self.tokenizer.dtype.str,
            "files": files,
            "in_place": self.in_place,
            "card": asdict(self.card),
        }
        manifest["checksum"] = cache.key(manifest)
        (self.folder / MANIFEST).write_text(json.dumps(manifest, indent=2))

    @classmethod
    def open(cls, folder: Path, tokenizer: Tokenizer) -> "Corpus | None":
        """None unless the entry is whole."""
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            if manifest.pop("checksum") != cache.key(manifest):
                return None
            files, card = manifest["files"], DataCard.from_dict(manifest["card"])
            corpus = cls(folder, tokenizer, card, from_cache=True, in_place=manifest["in_place"])
            corpus.hashes = {name: files[name]["sha256"] for name in files}
            is_whole = all(_is_whole(corpus.file(name), files[name]) for name in files)
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return None
        return corpus if is_whole else None


def _is_whole(path: Path, recorded: dict[str, Any]) -> bool:
    stat = path.stat()
    if stat.st_size != recorded["size"]:
        return False
    if stat.st_size > ALWAYS_HASHED_BYTES and stat.st_mtime_ns == recorded["mtime_ns"]:
        return True
    return cache.file_sha256(path) == recorded["sha256"]
