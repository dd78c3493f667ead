"""Where a corpus and its learned tokenizer lie in the cache."""

from pathlib import Path

from steadygpt.data import cache
from steadygpt.data.corpus import Corpus
from steadygpt.data.reader import Reader
from steadygpt.data.reading import formats
from steadygpt.data.reading.sources import fingerprint
from steadygpt.data.settings import TextSettings
from steadygpt.data.splitting.division import Division
from steadygpt.data.tokens.tokenizer import Conventions, Tokenizer
from steadygpt.seams.shipped_examples import EXAMPLE_FORMAT


class CacheEntry:
    """All that decides a corpus's tokens, and the places in the cache that follow from it.

    Sources are known by their contents, so the same text under another name finds the same entry.
    """

    def __init__(
        self,
        divisions: list[Division],
        settings: TextSettings,
        reader: Reader,
        tokenizer: str | Tokenizer,
        bpe_vocab_size: int,
        conventions: Conventions | None,
    ) -> None:
        """Hash the sources' files, and name the entry by them and by how they are read."""
        self.divisions = divisions  # each source, with its split into train, val and test files
        self.settings = settings
        self.reader = reader
        self.tokenizer = tokenizer  # a string, like "bpe", names a kind to train on the text
        self.bpe_vocab_size = bpe_vocab_size
        self.conventions = conventions or Conventions()  # special tokens and chat template
        # For each source: a hash of its files' contents, and whether it is a collection of files
        # (like a folder or a glob), some of which may be skipped.
        self.contents = [
            (fingerprint(division.source, formats.suffix_of), division.source.is_collection)
            for division in divisions
        ]
        self.key = reader.cache_key(self.contents, divisions, settings)

    def learned_file(self) -> Path:
        """Return the file of the tokenizer that is learned from this text."""
        name = cache.key(self.key, self.tokenizer, self.bpe_vocab_size)
        return cache.entry("tokenizers", f"{name}.json")

    def examples_marker(self) -> Path:
        """Return the path of an empty file that exists only if this text has examples, like chats.

        A text with examples is encoded with an adapted tokenizer, whose hash is part of the name of
        the tokens' folder. This file tells `open` to adapt the tokenizer, without reading the text.
        """
        return cache.entry("tokenizers", f"{self.key}.{EXAMPLE_FORMAT}")

    def folder(self, tokenizer: Tokenizer) -> Path:
        """Return the folder of the tokens that this tokenizer makes of the text."""
        conventions = tokenizer.conventions
        key_parts: list[object] = [self.key, tokenizer.sha256]
        # Opening tokens (like BOS) and a chat template change how the same text is encoded.
        if conventions.opening_tokens or conventions.chat_template:
            key_parts += [
                conventions.opening_tokens,
                conventions.chat_template,
                conventions.special_tokens,
                conventions.chat_date,
            ]
        return cache.entry("tokens", cache.key(*key_parts))

    def open(self) -> Corpus | None:
        """Load the corpus. Return None if it or its tokenizer is missing or damaged."""
        tokenizer = self.tokenizer
        if isinstance(tokenizer, str):  # `char` or `bpe`, which was learned from the text
            try:
                tokenizer = Tokenizer(self.learned_file().read_bytes().decode())
            except Exception:  # missing or damaged; the library raises nothing narrower
                return None
        tokenizer = tokenizer.with_conventions(self.conventions)
        # Examples, like chats, were encoded with a chat template and its special tokens added.
        has_examples = self.examples_marker().exists()
        if has_examples:
            tokenizer = self.reader.example_kind().tokenizer_for(tokenizer)

        corpus = Corpus.open(self.folder(tokenizer), tokenizer)
        if corpus is None or corpus.card.tokenizer_sha256 != tokenizer.sha256:
            return None
        # If the marker and the corpus disagree, the entry is damaged.
        return corpus if corpus.card.has_examples == has_examples else None
