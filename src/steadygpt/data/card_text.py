"""The data card in words, as `prepare` and an export's model card show it."""

from steadygpt.data.card import Amount, DataCard, SourceCard
from steadygpt.support import display
from steadygpt.support.display import counted, row

_LABELS = {"train": "Training", "val": "Validation", "test": "Test"}


def describe_card(card: DataCard) -> str:
    """Return the card as the rows that `prepare` prints."""
    rows = [row("Source", _describe_source(source)) for source in card.sources]
    for part, label in _LABELS.items():
        if card.parts[part].tokens:
            rows.append(row(label, _describe_amount(card.parts[part])))

    vocabulary = f"{card.vocab_size:,} tokens, {card.bytes_per_token:.2f} bytes per token"
    rows.append(row("Vocabulary", vocabulary))

    overlap = f"{card.val_overlap:.1%} of the validation text is also in the training text"
    if card.val_answer_overlap is not None:
        overlap += f"\n{card.val_answer_overlap:.1%} of its answers are also training answers"
    rows.append(row("Overlap", overlap))
    return "\n".join(rows)


def _describe_source(source: SourceCard) -> str:
    """Return a line on the source, and lines on the files opened and on what was left out."""
    files = counted(source.files, "file")
    lines = [f"{source.name}: {files}, {_use_of(source)}, split: {source.split}"]
    for kind, count in source.opened_files.items():  # files that an add-on has read, like PDFs
        lines.append(f"opened {counted(count, 'file')}: {kind}")
    for reason, count in source.skipped_files.items():
        lines.append(f"skipped {counted(count, 'file')}: {reason}")
    for reason, count in source.dropped_documents.items():
        lines.append(f"dropped {counted(count, 'document')}: {reason}")
    return "\n".join(lines)


def _use_of(source: SourceCard) -> str:
    """Say what the source is used for."""
    if source.is_for_training:
        return f"{source.share:.0%} of training"
    return "test only" if source.test_only else "validation only"


def _describe_amount(amount: Amount) -> str:
    """Return its sizes in a line. A second counts any chats and their tokens in the loss."""
    tokens = counted(amount.tokens, "token")
    line = f"{tokens}, {display.size(amount.bytes)}, {counted(amount.documents, 'document')}"
    if not amount.has_examples:
        return line
    examples = counted(amount.chats, "pair" if amount.pairs else "chat")
    return f"{line}\n{examples}, with {counted(amount.scored_tokens, 'scored token')}"
