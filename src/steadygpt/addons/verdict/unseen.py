"""The share of a text that a model was trained on, and its score on the rest."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np

from steadygpt.addons.verdict.passages import Passages, in_found_documents, stretches
from steadygpt.data.cached_corpus import cached_corpus
from steadygpt.data.reading.documents import Pieces, text_documents
from steadygpt.data.splitting.copies import WINDOW
from steadygpt.data.tokens.streaming import encode_stream
from steadygpt.data.tokens.token_file import TokenChain
from steadygpt.data.tokens.tokenizer import Tokens
from steadygpt.errors import UserError
from steadygpt.inference.language_model import LanguageModel
from steadygpt.inference.scoring import Score

SEARCHED_AT_ONCE = 1 << 22  # tokens, for each of which the training set is read again
FEWEST_TOKENS = 8  # a shorter gap is where a passage was cut into other tokens


def split_by_training(
    model: LanguageModel,
    training_sets: list[str],
    pieces: Pieces,
    stride: int | None,
    context_length: int | None,
) -> tuple[float | None, Score | None]:
    """No share if its own set, the first, is not at hand. No score if the rest is all, or none."""
    tokenizer = model.tokenizer
    corpora = [cached_corpus(each, tokenizer) for each in training_sets]
    if not (own := next(iter(corpora), None)):
        return None, None
    training = TokenChain([s for each in corpora if each for s in each.held["train"].segments])
    length = math.ceil(WINDOW / max(1, own.card.bytes_per_token))
    rest, total, end = [], 0, tokenizer.end_of_text
    for tokens in _joined(ids for ids, _ in encode_stream(tokenizer, pieces)):
        passages = Passages(tokens[None], min(length, len(tokens)))
        for _ in passages.search(training):
            pass
        in_documents = in_found_documents(tokens, training, end, length)
        for first, last in stretches(~(passages.covered()[0] | in_documents)):
            gap = tokens[first:last]
            if len(gap) >= min(FEWEST_TOKENS, len(tokens)) or end in gap:
                rest += [gap[a:b] for a, b in stretches(gap != end)]
        total += int(tokenizer.token_bytes[tokens[tokens != end]].sum())
    share = 1 - sum(int(tokenizer.token_bytes[tokens].sum()) for tokens in rest) / max(1, total)

    def documents() -> Pieces:
        for tokens in rest:
            yield from text_documents(tokenizer.decode(tokens).strip("\ufffd"))

    if share and rest:
        with suppress(UserError):  # it is only white space
            return share, model.score_pieces(documents(), None, stride, context_length)
    return share, None


def _joined(blocks: Iterable[Tokens]) -> Iterator[Tokens]:
    held: list[Tokens] = []
    for block in blocks:
        held.append(block)
        if sum(map(len, held)) >= SEARCHED_AT_ONCE:
            yield np.concatenate(held)
            held = []
    if sum(map(len, held)):
        yield np.concatenate(held)
