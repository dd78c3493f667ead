"""Scoring a text with a `LanguageModel`: encoding it as it is read, and counting its bytes."""

import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from steadygpt.data.card import MOST_LOST, lost_text
from steadygpt.data.reading.documents import Pieces
from steadygpt.data.tokens.streaming import encode_stream
from steadygpt.data.tokens.tokenizer import Tokenizer, Tokens
from steadygpt.errors import UserError
from steadygpt.inference.scoring import Score, scoring_window, summed_nats
from steadygpt.support.display import progress

if TYPE_CHECKING:
    from steadygpt.inference.language_model import LanguageModel

log = logging.getLogger(__name__)


class _CountedText:
    """A text that is encoded block by block, with the counts of what has been read so far."""

    def __init__(self, tokenizer: Tokenizer, pieces: Pieces) -> None:
        self._tokenizer = tokenizer
        self._pieces = pieces
        self.token_count = 0
        self.byte_count = 0  # the text's bytes, less those of an unscored first token
        self.lost_bytes = 0  # the bytes that the tokenizer cannot encode

    def blocks(self) -> Iterator[Tokens]:
        """Yield the model's opening tokens and then the text's, and keep the counts up to date."""
        tokenizer = self._tokenizer
        yield np.array(tokenizer.opening, np.int64)  # like a BOS token. It may be empty
        for ids, block_bytes in encode_stream(tokenizer, self._pieces, self._note_lost):
            is_first_block = self.token_count == 0
            if is_first_block and not tokenizer.opening:
                # Nothing predicts the first token, so it is not scored and its bytes do not count.
                first_token_bytes = len(tokenizer.decode(ids[:1]).encode())
                self.byte_count -= first_token_bytes
            self.byte_count += block_bytes
            self.token_count += len(ids)
            yield ids

    def _note_lost(self, byte_count: int) -> None:
        self.lost_bytes += byte_count

    def bytes_in(self, token_count: int) -> int:
        """Estimate the bytes that so many tokens stand for, to move the progress bar by them."""
        return token_count * self.byte_count // self.token_count


def score_text(
    model: "LanguageModel",
    pieces: Pieces,
    total_bytes: int | None,
    stride: int | None,
    context_length: int | None,
) -> Score:
    """Score a text, or refuse one that is too short, or of which the tokenizer loses too much.

    `pieces` is the text as it is read, and `total_bytes` is only for the progress bar. A `stride`
    or a `context_length` of None means the model's whole context.
    """
    context_length, stride = scoring_window(model.context_length, context_length, stride)
    text = _CountedText(model.tokenizer, pieces)
    with progress("Scoring", total_bytes) as bar:
        nats, scored_tokens = summed_nats(
            model.network,
            text.blocks(),
            context_length,
            stride,
            advance=lambda token_count: bar.update(text.bytes_in(token_count)),
            opening=model.tokenizer.opening,
        )
    if not scored_tokens:
        raise UserError(
            f"The text has {text.token_count} token(s), and scoring needs 2. Use a longer one."
        )
    # Bytes that the tokenizer cannot encode are not scored. A few get a warning, and many an error.
    if text.lost_bytes > MOST_LOST * text.byte_count:
        lost_share = min(1, text.lost_bytes / max(1, text.byte_count))
        raise UserError(lost_text(lost_share))
    if text.lost_bytes:
        log.warning(lost_text(text.lost_bytes / text.byte_count))
    scored_bytes = max(1, text.byte_count - text.lost_bytes)
    return Score.from_sums(nats, scored_tokens, scored_bytes)
