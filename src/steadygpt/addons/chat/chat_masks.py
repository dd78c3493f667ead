"""Encoding a source with chats into tokens and their mask, which has one byte for each token.

The byte says whether the token is scored (counts in the loss), or that an example begins there. An
example is one sequence that is trained on: a rendered chat, or one side of a preference pair.
"""

from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np

from steadygpt.addons.chat.chat_examples import Encoded
from steadygpt.addons.chat.chats import Chat
from steadygpt.data.card import Amount
from steadygpt.data.masks import (
    FIRST_OF_EXAMPLE,
    FIRST_OF_SECOND_SIDE,
    FIRST_OF_TEXT,
    SCORED,
    UNSCORED,
    Mask,
)
from steadygpt.data.reading.documents import END, Pieces, whole_documents
from steadygpt.data.tokens.streaming import encode_stream
from steadygpt.data.tokens.tokenizer import Tokenizer, Tokens

_BATCH_DOCUMENTS = 512  # that are encoded together

ChatEncoder = Callable[[Tokenizer, list[Chat]], list[list[Encoded]]]


def encode_masked(
    tokenizer: Tokenizer, pieces: Pieces, amount: Amount, encode: ChatEncoder
) -> Iterator[tuple[Tokens, Mask]]:
    """Yield the ids and the mask of each example, and count what they hold into `amount`.

    An example is a rendered chat or a plain document. Its mask marks the example's start, and the
    tokens that are scored (count in the loss). `amount` is the corpus's statistics of this text.
    """
    amount.bytes = 0  # recounted below, as only the bytes of scored tokens
    # `pieces` are blocks of text with a marker after each document. This joins them, and gives a
    # `Chat` or a string for each document.
    documents = whole_documents(pieces)
    while batch := list(islice(documents, _BATCH_DOCUMENTS)):
        # Encode the batch's chats in one call. The loop below takes the results in order.
        chats = [document for document in batch if isinstance(document, Chat)]
        encoded_chats = iter(encode(tokenizer, chats))
        for document in batch:
            if isinstance(document, Chat):
                is_pair = bool(document.rejected)
                examples = _mask_chat(next(encoded_chats), is_pair)
                amount.chats += 1
                if is_pair:
                    amount.pairs += 1
            else:
                examples = [_mask_plain_document(tokenizer, str(document))]

            for ids, mask in examples:
                ids = ids.astype(tokenizer.dtype)
                scored_ids = ids[mask == SCORED]
                amount.bytes += int(tokenizer.token_bytes[scored_ids].sum())
                amount.unscored_tokens += len(ids) - len(scored_ids)
                yield ids, mask


def _mask_chat(examples: list[Encoded], is_pair: bool) -> list[tuple[Tokens, Mask]]:
    """Turn each of a chat's examples from (ids, is_scored) into (ids, mask).

    The first token is never scored, so the mask's first byte is free to mark the example's start. A
    pair has two examples: the chosen side, and then the rejected side.
    """
    masked = []
    for index, (ids, is_scored) in enumerate(examples):
        is_rejected_side = is_pair and index == 1
        mask = np.where(is_scored, SCORED, UNSCORED).astype(np.uint8)
        mask[0] = FIRST_OF_SECOND_SIDE if is_rejected_side else FIRST_OF_EXAMPLE
        masked.append((ids, mask))
    return masked


def _mask_plain_document(tokenizer: Tokenizer, text: str) -> tuple[Tokens, Mask]:
    """Encode a document that is no chat, with a mask that scores all but its first token."""
    # `encode_stream` takes pieces of text, with `END` after each document.
    blocks = [ids for ids, _ in encode_stream(tokenizer, iter([text, END]))]
    ids = np.concatenate([tokenizer.opening, *blocks, [tokenizer.end_of_text]])
    mask = np.full(len(ids), SCORED, np.uint8)
    mask[0] = FIRST_OF_TEXT  # marks the start of a plain document, as opposed to a chat
    return ids, mask
