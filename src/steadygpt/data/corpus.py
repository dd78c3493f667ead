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
from steadygpt.support.files import CACHE_VERSION

if TYPE_CHECKING:
    from steadygpt.data.reading.token_source import TokenSource
    from steadygpt.seams.example_kinds import ExampleKind, ExampleWindows

MANIFEST = "manifest.json"
# Up to this size a file is hashed at each use. A larger one is hashed when its time has changed.
ALWAYS_HASHED_BYTES = 16 * 2**20
_BLOCK_TOKENS = 1 << 22  # that are read at once
_OPENING_TOKENS = 4096  # of the training set, among which a line end is looked for


@dataclass
class Corpus:
    """The tokens of the training, validation and test sets, and all that is known of them."""

    folder: Path
    tokenizer: Tokenizer
    card: DataCard
    from_cache: bool = False
    text_sha256: str = ""  # of the sources' files, before any split or cleaning
    hashes: dict[str, str] = field(default_factory=dict)  # of the folder's files, by their names
    # For each source that is the user's own files of tokens, by its number: those files' hashes.
    user_token_hashes: dict[str, list[str]] = field(default_factory=dict)
    token_chains: dict[Part, TokenChain] = field(default_factory=dict)  # filled by `hold_open`
    # Which tokens are scored, for each source with examples.
    masks: dict[Part, dict[int, TokenChain]] = field(default_factory=dict)
    file_ids: str = ""  # of the files in its folders, by which a resumed run finds them again
    find_kind: "Callable[[], ExampleKind]" = examples.example_kind  # as its reader has it
    _windows: "dict[tuple[Part, int], ExampleWindows]" = field(default_factory=dict)
    _byte_scales: dict[Part, float] = field(default_factory=dict)

    def file(self, name: str) -> Path:
        """Return the path of a part's tokens, like `train`, or of their masks, like `train_mask`.

        It holds the sources that are text, one after another.
        """
        return self.folder / f"{name}.bin"

    def hold_open(self, token_sources: Mapping[int, "TokenSource"]) -> None:
        """Open the files of each part, so that `token_chains` and `masks` can be read.

        `token_sources` are the sources that are the user's own files of tokens, by their numbers.
        """
        for part in PARTS:
            self.token_chains[part] = self._open_tokens(part, token_sources)
            if f"{part}_mask" in self.hashes:  # only a corpus with examples has such a file
                self.masks[part] = self._open_masks(part)

    def _open_tokens(self, part: Part, token_sources: Mapping[int, "TokenSource"]) -> TokenChain:
        """Open a part's tokens as one sequence: text from the cache, and token files in place."""
        cache_file = TokenFile(self.file(part), self.tokenizer.dtype, self.hashes[part])
        if not token_sources:
            token_count = sum(source.parts[part].tokens for source in self.card.sources)
            return TokenChain([Segment(cache_file, 0, token_count)])
        segments = []
        start_in_cache_file = 0
        for number, source in enumerate(self.card.sources):
            if number in token_sources:
                file_hashes = self.user_token_hashes[str(number)]
                segments += token_sources[number].segments(part, file_hashes)
            else:
                token_count = source.parts[part].tokens
                segments.append(Segment(cache_file, start_in_cache_file, token_count))
                start_in_cache_file += token_count
        return TokenChain(segments)

    def _open_masks(self, part: Part) -> dict[int, TokenChain]:
        """Open a part's masks, which have a byte for each token that says if it counts in the loss.

        Only a source of examples, like chats, has a mask. The masks lie back to back in one file,
        and the result has each under its source's number.
        """
        name = f"{part}_mask"
        file = TokenFile(self.file(name), np.dtype(np.uint8), self.hashes[name])
        masks = {}
        start = 0
        for number, source in enumerate(self.card.sources):
            if source.has_examples:
                count = source.parts[part].tokens
                masks[number] = TokenChain([Segment(file, start, count)])
                start += count
        return masks

    @property
    def example_kind(self) -> "ExampleKind | None":
        """The kind of its examples, or None if it is all plain text."""
        return self.find_kind() if self.card.has_examples else None

    def example_windows(self, part: Part, length: int) -> "ExampleWindows | None":
        """Return a part as model inputs of `length` tokens, one for each example, like a chat.

        Return None if the corpus is all plain text. A layout is made once, and then kept.
        """
        # Only a corpus with examples has masks.
        if self.masks and (part, length) not in self._windows:
            self._windows[part, length] = self.find_kind().windows(self, part, length)
        return self._windows.get((part, length))

    def are_scored(self, part: Part, starts: Tokens, length: int) -> NDArray[np.bool_]:
        """Tell for each passage whether all of its tokens count in the loss.

        Passage i is the `length` tokens from position `starts[i]` of the part. All plain text
        counts. In an example, like a chat, the answers count. Prompts do not, and neither does the
        rejected answer of a preference pair, which the model is not taught to write.
        """
        scored = np.ones(len(starts), bool)
        source_start_in_part = 0
        for number, source in enumerate(self.card.sources):
            mask = self.masks.get(part, {}).get(number)
            if mask:  # only a source with examples has a mask
                from steadygpt.data.masks import are_learned

                source_end_in_part = source_start_in_part + len(mask)
                is_in_source = (source_start_in_part <= starts) & (starts < source_end_in_part)
                passage_indices = np.flatnonzero(is_in_source)
                starts_in_source = starts[passage_indices].astype(np.int64) - source_start_in_part
                scored[passage_indices] = are_learned(mask, starts_in_source, length)
            source_start_in_part += source.parts[part].tokens
        return scored

    def add_up(self) -> None:
        """Fill in the card's totals, each source's share of training, and the tokens' hash."""
        card = self.card
        for part in PARTS:
            amounts = [astuple(source.parts[part]) for source in card.sources]
            field_totals = [sum(counts) for counts in zip(*amounts, strict=True)]
            card.parts[part] = Amount(*field_totals)
        for source in card.sources:
            source.share = source.parts["train"].tokens / max(1, card.parts["train"].tokens)
        card.tokens_sha256 = self._hash_of_tokens()

    def _hash_of_tokens(self) -> str:
        """Return one hash for all tokens and masks, made from the hashes of their files.

        A checkpoint stores it, and a resumed run must find the same.
        """
        hashed = "".join(self.hashes[part] + self.hashes.get(f"{part}_mask", "") for part in PARTS)
        # A token file's hash does not say how it was split, so each part's count is hashed too.
        if self.user_token_hashes:
            token_counts = []
            for source in self.card.sources:
                token_counts.append([source.parts[part].tokens for part in PARTS])
            hashed += cache.key(self.user_token_hashes, token_counts)
        return hashlib.sha256(hashed.encode()).hexdigest()

    def tokens(self, part: Part, start: int = 0, count: int | None = None) -> Tokens:
        """Read up to `count` tokens of a part, or else all from `start` on."""
        if count is None:
            count = len(self.token_chains[part])
        return self.token_chains[part].read([start], count)[0]

    def bytes_in(self, part: Part, tokens: Tokens) -> float:
        """Estimate how many bytes of text `tokens` stand for: the divisor of bits per byte.

        `tokens` are taken from `part`. Their sizes are summed, and then scaled so that the whole
        part would come out at its true size, since a decoder may add or drop spaces.
        """
        if part not in self._byte_scales:
            self._byte_scales[part] = self._measure_byte_scale(part)
        summed_token_bytes = int(self.tokenizer.token_bytes[tokens].sum())
        return summed_token_bytes * self._byte_scales[part]

    def _measure_byte_scale(self, part: Part) -> float:
        """Return the factor that corrects summed token sizes to bytes of text, for bits per byte.

        The factor is the bytes of the part's text over the summed sizes of all its tokens. It is
        not 1 if the decoder adds or drops spaces. Both counts leave out the part's first token,
        since that token is never predicted.
        """
        amount = self.card.parts[part]
        if amount.has_examples:  # the size of chats is already a sum of token sizes
            return 1.0
        summed_bytes = 0
        for start in range(1, amount.tokens, _BLOCK_TOKENS):
            block = self.tokens(part, start, _BLOCK_TOKENS)
            summed_bytes += int(self.tokenizer.token_bytes[block].sum())
        first_token_bytes = len(self.tokenizer.decode(self.tokens(part, count=1)).encode())
        encoded_bytes = amount.bytes - amount.lost_bytes  # less what the tokenizer cannot spell
        text_bytes = max(1, encoded_bytes - first_token_bytes)
        return text_bytes / summed_bytes if summed_bytes else 1.0

    def start_token(self) -> int:
        """Choose the token that generation starts from when there is no prompt.

        It must be a token that the model has seen in training. In order of preference: the start
        token of a fine-tune's base model, end-of-text, a line end, or the text's first token.
        """
        inherited = self.tokenizer.conventions.start_token
        if inherited is not None:
            return inherited
        if self.card.parts["train"].documents > 1:
            return self.tokenizer.end_of_text
        # One document has no end-of-text token in it, so a line end is the next best.
        opening = self.tokens("train", count=_OPENING_TOKENS).tolist()
        for token in dict.fromkeys(opening):  # each distinct token, in order
            if self.tokenizer.decode([token]).endswith("\n"):
                return int(token)
        return int(opening[0])

    def write_manifest(self) -> None:
        """Store the card, and what `open` needs to tell that the files are undamaged."""
        files = {}
        for name, sha256 in self.hashes.items():
            stat = self.file(name).stat()
            files[name] = {"sha256": sha256, "size": stat.st_size, "mtime_ns": stat.st_mtime_ns}
        manifest = {
            "format_version": CACHE_VERSION,
            "dtype": self.tokenizer.dtype.str,
            "files": files,
            "in_place": self.user_token_hashes,
            "card": asdict(self.card),
        }
        manifest["checksum"] = cache.key(manifest)
        (self.folder / MANIFEST).write_text(json.dumps(manifest, indent=2))

    @classmethod
    def open(cls, folder: Path, tokenizer: Tokenizer) -> "Corpus | None":
        """Load the corpus in a folder of the cache. Return None if it is missing or damaged."""
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            if manifest.pop("checksum") != cache.key(manifest):
                return None
            files = manifest["files"]
            card = DataCard.from_dict(manifest["card"])
            corpus = cls(
                folder, tokenizer, card, from_cache=True, user_token_hashes=manifest["in_place"]
            )
            corpus.hashes = {name: files[name]["sha256"] for name in files}
            is_undamaged = all(_is_undamaged(corpus.file(name), files[name]) for name in files)
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return None  # a file is missing, or the manifest is not JSON of the expected form
        return corpus if is_undamaged else None


def _is_undamaged(path: Path, recorded: dict[str, Any]) -> bool:
    """Tell whether a file is still as the manifest has recorded it.

    A large file is trusted if its size and time are unchanged, since hashing it is slow.
    """
    stat = path.stat()
    if stat.st_size != recorded["size"]:
        return False
    if stat.st_size > ALWAYS_HASHED_BYTES and stat.st_mtime_ns == recorded["mtime_ns"]:
        return True
    return cache.file_sha256(path) == recorded["sha256"]
