"""How the validation loss of each source in a mixture is named in the logs and in `run.json`."""

import math
from collections.abc import Mapping
from typing import Any

from steadygpt.data.card import DataCard, SourceCard
from steadygpt.runs.folder import BY_SOURCE
from steadygpt.support.display import printable, valid_unicode


def tags_of(card: DataCard) -> dict[int, str]:
    """Map each source's index to the name under which its validation loss is logged.

    A source with no validation text is left out. Two sources of one name are told apart by number.
    """
    # A name may be a path. TensorBoard groups curves at slashes, so drop those at its ends.
    names = [printable(valid_unicode(source.name)).strip("/") for source in card.sources]
    tags = {}
    for index, name in enumerate(names):
        if card.sources[index].parts["val"].tokens:
            is_ambiguous = names.count(name) > 1
            tags[index] = BY_SOURCE + (f"{name} ({index + 1})" if is_ambiguous else name)
    return tags


def by_source(card: DataCard, scores: Mapping[str, float]) -> list[dict[str, Any]]:
    """List each source's validation scores, as `run.json` has them under `val_by_source`.

    `scores` is what one validation has logged. A source with no validation text is left out.
    """
    tags = tags_of(card)
    entries = []
    for index, tag in tags.items():
        source = card.sources[index]
        if len(tags) > 1:
            loss = scores.get(tag)
            bits_per_byte = _bits_per_byte(source, loss)
        else:  # the only source's scores are the run's
            loss = scores.get("val_loss")
            bits_per_byte = scores.get("val_bits_per_byte")
        entries.append(
            {
                "name": source.name,
                "val_loss": loss,
                "val_bits_per_byte": bits_per_byte,
                "tokens": source.parts["val"].scored_tokens,
            }
        )
    return entries


def _bits_per_byte(source: SourceCard, nats_per_token: float | None) -> float | None:
    """Convert a source's validation loss to bits per byte.

    Return None if there is no loss, or if examples were cut short, which leaves the number of
    scored bytes unknown.
    """
    if not nats_per_token or source.has_cut_examples:
        return None
    amount = source.parts["val"]
    scored_bytes = amount.bytes - amount.lost_bytes  # lost: those that the tokenizer has dropped
    tokens_per_byte = amount.scored_tokens / max(1, scored_bytes)
    nats_per_byte = nats_per_token * tokens_per_byte
    return nats_per_byte / math.log(2)  # one bit is ln 2 nats
