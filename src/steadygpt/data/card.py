"""The data card: what a corpus holds, and what is amiss with it."""

from dataclasses import dataclass, field
from typing import Any

from steadygpt.seams.shipped_examples import EXAMPLE_FORMAT
from steadygpt.support import display
from steadygpt.support.display import counted, row

MOST_LOST = 0.8  # a tokenizer that loses a larger share of the text is refused
OVERLAP_WARNING = 0.05


@dataclass
class Amount:
    documents: int = 0
    bytes: int = 0
    tokens: int = 0
    lost_bytes: int = 0  # of the text, which the tokens do not decode to
    chats: int = 0  # among the documents. Their `bytes` are those of the answers
    unscored_tokens: int = 0
    pairs: int = 0  # among the chats, with a chosen and a rejected answer

    @property
    def scored_tokens(self) -> int:
        return self.tokens - self.unscored_tokens

    @property
    def has_examples(self) -> bool:
        return bool(self.chats)

    def lose(self, count: int) -> None:
        self.lost_bytes = min(self.lost_bytes + count, self.bytes)


@dataclass
class SourceCard:
    name: str
    files: int
    split: str
    validation_only: bool
    skipped_files: dict[str, int]
    dropped_documents: dict[str, int]
    notes: list[str]
    parts: dict[str, Amount] = field(default_factory=dict)
    share: float = 0.0  # of the training windows
    format: str = "text"  # or `records`, `chats` or `tokens`
    val_unlikeness: float = 0.0
    cut_chats: int = 0  # that are longer than a window
    test_only: bool = False

    @property
    def is_for_training(self) -> bool:
        """Whether it is a source of `data.path`."""
        return not (self.validation_only or self.test_only)

    @property
    def has_examples(self) -> bool:
        """Whether it has rows that each fill a window of their own."""
        return self.format == EXAMPLE_FORMAT

    @property
    def has_cut_examples(self) -> bool:
        return bool(self.cut_chats)

    @property
    def use(self) -> str:
        if self.is_for_training:
            return f"{self.share:.0%} of training"
        return "test only" if self.test_only else "validation only"


@dataclass
class DataCard:
    sources: list[SourceCard]
    parts: dict[str, Amount]
    vocab_size: int
    tokenizer_sha256: str
    tokens_sha256: str
    val_overlap: float  # the share of the validation text's passages that training has too
    dedup: str = "none"
    # Both are None without chats in the validation set, and where they were not measured.
    val_answer_overlap: float | None = None  # the share of its answers that training has too
    val_question_overlap: float | None = None  # of its chats that ask what a training chat asks

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "DataCard":
        def with_amounts(values: dict[str, Any]) -> dict[str, Any]:
            return values | {"parts": {k: Amount(**v) for k, v in values["parts"].items()}}

        sources = [SourceCard(**with_amounts(source)) for source in stored["sources"]]
        return cls(**with_amounts(stored | {"sources": sources}))

    @property
    def bytes_per_token(self) -> float:
        return self.parts["train"].bytes / max(1, self.parts["train"].scored_tokens)

    @property
    def has_examples(self) -> bool:
        return any(source.has_examples for source in self.sources)

    @property
    def example_sides(self) -> int:
        """The sequences in a window: 2 where the loss compares two, and is no cross-entropy."""
        return 2 if any(amount.pairs for amount in self.parts.values()) else 1

    @property
    def lost_share(self) -> float:
        lost = sum(amount.lost_bytes for amount in self.parts.values())
        return lost / max(1, sum(amount.bytes for amount in self.parts.values()))

    def warnings(self) -> list[str]:
        warnings = [note for source in self.sources for note in source.notes]
        if self.lost_share:
            warnings.append(lost_text(self.lost_share))
        if self.val_overlap > OVERLAP_WARNING:
            warnings.append(
                f"{self.val_overlap:.0%} of the validation text is also in the training text."
            )
        if self.val_question_overlap:
            warnings.append(
                f"{_percent(self.val_question_overlap)} of the validation chats ask what a "
                "training chat asks."
            )
        return warnings

    def describe(self) -> str:
        rows = []
        for source in self.sources:
            files = counted(source.files, "file")
            lines = [f"{source.name}: {files}, {source.use}, split: {source.split}"]
            for why, count in source.skipped_files.items():
                lines.append(f"skipped {counted(count, 'file')}: {why}")
            for why, count in source.dropped_documents.items():
                lines.append(f"dropped {counted(count, 'document')}: {why}")
            rows.append(row("Source", "\n".join(lines)))
        for part, label in (("train", "Training"), ("val", "Validation"), ("test", "Test")):
            if (amount := self.parts[part]).tokens:
                line = f"{counted(amount.tokens, 'token')}, {display.size(amount.bytes)}, "
                line += counted(amount.documents, "document")
                if amount.chats:
                    line += f"\n{counted(amount.chats, 'pair' if amount.pairs else 'chat')}, "
                    line += f"with {counted(amount.scored_tokens, 'scored token')}"
                rows.append(row(label, line))
        vocabulary = f"{self.vocab_size:,} tokens, {self.bytes_per_token:.2f} bytes per token"
        overlap = f"{self.val_overlap:.1%} of the validation text is also in the training text"
        if self.val_answer_overlap is not None:
            overlap += f"\n{self.val_answer_overlap:.1%} of its answers are also training answers"
        return "\n".join([*rows, row("Vocabulary", vocabulary), row("Overlap", overlap)])


def _percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 else "under 0.1%"


def lost_text(share: float) -> str:
    amount = _percent(share)
    return (
        f"The tokens do not decode to the text: this tokenizer loses {amount} of its bytes, like "
        "line ends, capitals or unknown characters. The model cannot learn those, and bits per "
        "byte leaves them out. The tokenizers bpe and bytes lose nothing."
    )
