"""Finding a stored run's tokens in the cache, without reading its text."""

import json
from contextlib import suppress
from typing import Any

from steadygpt.data.corpus import MANIFEST, Corpus
from steadygpt.data.tokens.tokenizer import Tokenizer
from steadygpt.support.files import cache_section


def cached_corpus(tokens_sha256: str, tokenizer: Tokenizer) -> Corpus | None:
    """Open the corpus whose tokens have this hash, or return None unless it is all in the cache.

    Only the cache is searched, since a checkpoint is not trusted to name files or URLs to read.
    """
    for manifest in cache_section("tokens").glob(f"*/{MANIFEST}"):
        # Reading a damaged manifest, or opening a missing file of tokens, raises. Skip that entry.
        with suppress(OSError, ValueError, KeyError, TypeError):
            entry = json.loads(manifest.read_bytes())
            # Compare the tokens' hash, and not the tokenizer's. An export or a chat template
            # rewrites the tokenizer's file, while its token ids stay the same.
            has_these_tokens = entry["card"]["tokens_sha256"] == tokens_sha256
            if not (has_these_tokens and entry["dtype"] == tokenizer.dtype.str):
                continue
            corpus = Corpus.open(manifest.parent, tokenizer)
            if corpus and not corpus.user_token_hashes:  # such files are not in the cache
                corpus.hold_open(token_sources={})  # opens its files, none of which is the user's
                return corpus
    return None


def is_from_text(card: dict[str, Any] | None) -> bool:
    """Tell whether all sources on a stored data card were text, and none files of tokens.

    Only then can `cached_corpus` find the corpus, since files of tokens are not copied into the
    cache.
    """
    if not card:
        return False
    return all(source.get("format") != "tokens" for source in card["sources"])
