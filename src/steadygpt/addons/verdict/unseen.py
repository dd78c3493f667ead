"""The share of a text that a model was trained on, and its score on the rest."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from steadygpt.addons.verdict.passages import Passages, in_found_documents
from steadygpt.addons.verdict.spans import true_spans
from steadygpt.data.cached_corpus import cached_corpus
from steadygpt.data.reading.documents import Pieces, text_documents
from steadygpt.data.splitting.copies import WINDOW
from steadygpt.data.tokens.streaming import encode_stream
from steadygpt.data.tokens.token_file import TokenChain
from steadygpt.data.tokens.tokenizer import Tokenizer, Tokens
from steadygpt.errors import UserError
from steadygpt.inference.language_model import LanguageModel
from steadygpt.inference.scoring import Score

SEARCHED_AT_ONCE = 1 << 22  # tokens, for each of which the training set is read again
FEWEST_GAP_TOKENS = 8


def seen_share_and_unseen_score(
    model: LanguageModel,
    training_sets: list[str],
    text: Pieces,
    stride: int | None,
    context_length: int | None,
) -> tuple[float | None, Score | None]:
    """Return the share of the text's bytes that the model was trained on, and the rest's score.

    `training_sets` are hashes of cached corpora, with the model's own first and then those of the
    models that it was tuned from. The share is None if the first is not in the cache. The score is
    None if the rest is all of the text, or none of it.
    """
    tokenizer = model.tokenizer
    corpora = [cached_corpus(tokens_sha256, tokenizer) for tokens_sha256 in training_sets]
    if not corpora or not corpora[0]:
        return None, None
    segments = []  # of all the cached training sets, to be searched as one text
    for corpus in filter(None, corpora):
        segments += corpus.token_chains["train"].segments
    training = TokenChain(segments)
    # Text counts as trained on where `WINDOW` bytes in a row, a passage, occur in `training`.
    bytes_per_token = max(1, corpora[0].card.bytes_per_token)
    passage_tokens = math.ceil(WINDOW / bytes_per_token)

    unseen = []
    text_bytes = 0
    for tokens in _in_large_blocks(ids for ids, _ in encode_stream(tokenizer, text)):
        unseen += _unseen_parts(tokens, training, tokenizer.end_of_text, passage_tokens)
        text_bytes += _bytes_of(tokenizer, tokens[tokens != tokenizer.end_of_text])
    unseen_bytes = sum(_bytes_of(tokenizer, tokens) for tokens in unseen)
    share = 1 - unseen_bytes / max(1, text_bytes)

    if share == 0 or not unseen:
        return share, None
    try:
        # None is the text's total size, which only a progress bar would use.
        score = model.score_pieces(_as_documents(tokenizer, unseen), None, stride, context_length)
    except UserError:  # the rest is only white space
        return share, None
    return share, score


def _unseen_parts(
    tokens: Tokens, training: TokenChain, end_of_text: int, passage_tokens: int
) -> list[Tokens]:
    """Return the parts of the tokens that are not in the training text, each within a document.

    `tokens` are the documents being scored, with `end_of_text` between them. A passage is any
    `passage_tokens` tokens in a row.
    """
    # A token is seen if it lies in a passage, or in a whole short document, that training has.
    # `Passages` works on rows of tokens, so this passes a single row, and later takes row 0.
    passages = Passages(tokens[None], min(passage_tokens, len(tokens)))
    for _ in passages.search(training):
        pass  # the search is a generator, which marks the passages that it finds as it runs
    in_short_documents = in_found_documents(tokens, training, end_of_text, passage_tokens)
    is_seen = passages.covered()[0] | in_short_documents

    parts = []
    for gap_start, gap_end in true_spans(~is_seen):
        gap = tokens[gap_start:gap_end]
        # A very short gap between seen passages is usually seen text that was tokenized another
        # way. It counts as unseen only if it has an end of text, and so may be a whole document.
        is_long_enough = len(gap) >= min(FEWEST_GAP_TOKENS, len(tokens))
        if is_long_enough or end_of_text in gap:
            parts += [gap[start:end] for start, end in true_spans(gap != end_of_text)]
    return parts


def _in_large_blocks(blocks: Iterable[Tokens]) -> Iterator[Tokens]:
    """Join blocks of tokens into ones of at least `SEARCHED_AT_ONCE`, but for the last.

    Searching for a block takes a pass over the whole training set, so there should be few.
    """
    waiting = []
    waiting_tokens = 0
    for block in blocks:
        waiting.append(block)
        waiting_tokens += len(block)
        if waiting_tokens >= SEARCHED_AT_ONCE:
            yield np.concatenate(waiting)
            waiting = []
            waiting_tokens = 0
    if waiting_tokens:
        yield np.concatenate(waiting)


def _as_documents(tokenizer: Tokenizer, parts: list[Tokens]) -> Pieces:
    """Decode each part into a document of its own."""
    for tokens in parts:
        # A part may begin or end inside a character, which then decodes as U+FFFD.
        yield from text_documents(tokenizer.decode(tokens).strip("\ufffd"))


def _bytes_of(tokenizer: Tokenizer, tokens: Tokens) -> int:
    return int(tokenizer.token_bytes[tokens].sum())
