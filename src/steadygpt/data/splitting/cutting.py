"""Cutting copies of held-out text out of a split's training spans, once they have been found.

A split is one source's text, stored in a scratch file called the spool, with the byte spans of that
file that training and the held-out sets each have.
"""

from collections.abc import Iterator

from steadygpt.data.reading.spool import Span, Spool
from steadygpt.data.splitting.copies import COPY, WINDOW
from steadygpt.data.splitting.split_source import SplitSource
from steadygpt.support import display

_NO_MORE_COPIES = (1 << 62, 1 << 62)  # a span beyond any text


def cut_out_of_training(split: SplitSource, copies: Iterator[Span], kind: str) -> None:
    """Cut copies of held-out text out of a source's training text, and tell the user how much.

    `copies` are sorted byte spans in that text. `kind` is the message's word: lines or passages.
    """
    bytes_before = split.sizes["train"]
    split.keep("train", _training_without(split, copies))
    removed_bytes = bytes_before - split.sizes["train"]
    if removed_bytes:
        split.notices.append(
            f"{split.spool.source.name}: {kind} that are also held out are not trained on "
            f"({display.size(removed_bytes)})."
        )


def _training_without(split: SplitSource, copies: Iterator[Span]) -> Iterator[list[Span]]:
    """Yield the spans that are left of each training document once the copies are cut out.

    The spans are offsets in the spool, the scratch file with all of the source's text. The copies
    are sorted offsets in the training text alone. A document with nothing left counts as dropped.
    """
    spool = split.spool
    span_end_in_text = 0
    copy_start, copy_end = next(copies, _NO_MORE_COPIES)
    for spans in split.spans("train"):
        kept_spans = []
        for start, end in spans:
            span_start_in_text = span_end_in_text
            span_end_in_text += end - start
            text_to_spool = start - span_start_in_text  # add this to convert an offset
            # Keep the text before each copy that reaches this span, and move `start` past the copy.
            while copy_start < span_end_in_text:
                cut_start = max(start, copy_start + text_to_spool)
                copy_end_in_spool = max(start, copy_end + text_to_spool)
                cut_end = min(copy_end_in_spool, end)
                kept_spans.append((start, spool.whole_character(cut_start)))
                start = spool.whole_character(cut_end)
                if copy_end > span_end_in_text:  # this copy runs on into the next span
                    break
                copy_start, copy_end = next(copies, _NO_MORE_COPIES)
            kept_spans.append((start, end))

        if kept_spans != spans:  # something was cut out
            kept_spans = [span for span in kept_spans if not _is_blank_scrap(spool, span)]
        if kept_spans:
            yield kept_spans
        else:
            spool.dropped[COPY] += 1


def _is_blank_scrap(spool: Spool, span: Span) -> bool:
    """Tell whether a span is up to `WINDOW` bytes of white space, like the gap between two cuts."""
    start, end = span
    return end - start <= WINDOW and not spool.bytes_at(start, end - start).strip()
