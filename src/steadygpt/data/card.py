"""The data card: what a corpus holds, and what is amiss with it."""

from dataclasses import dataclass, field
from typing import Any

from steadygpt.seams.shipped_examples import EXAMPLE_FORMAT

MOST_LOST = 0.8  # a tokenizer that loses a larger share of the text is refused
OVERLAP_WARNING = 0.05  # of the validation text. If training has more of it, the card warns


@dataclass
class Amount:
    """How much text one part has, of one source or of all."""

    documents: int = 0
    bytes: int = 0
    tokens: int = 0
    lost_bytes: int = 0  # of the text, which the tokens do not decode to
    chats: int = 0  # among the documents. Their `bytes` are those of the answers
    unscored_tokens: int = 0  # like those of a prompt
    pairs: int = 0  # among the chats, with a chosen and a rejected answer

    @property
    def scored_tokens(self) -> int:
        return self.tokens - self.unscored_tokens

    @property
    def has_examples(self) -> bool:
        return bool(self.chats)

    def lose(self, size_bytes: int) -> None:
        """Add to `lost_bytes`, the text that the tokenizer cannot give back. Cap it at `bytes`."""
        self.lost_bytes = min(self.lost_bytes + size_bytes, self.bytes)


@dataclass
class SourceCard:
    """What one source gave: an entry of `data.path`, `data.val_path` or `data.test_path`."""

    name: str
    files: int
    split: str  # how it was divided: `none`, `cut`, `interleaved` or `documents`
    validation_only: bool
    skipped_files: dict[str, int]  # how many, for each reason
    dropped_documents: dict[str, int]  # how many, for each reason
    notes: list[str]
    parts: dict[str, Amount] = field(default_factory=dict)
    share: float = 0.0  # of the training sequences
    format: str = "text"  # or `records`, `chats` or `tokens`
    val_unlikeness: float = 0.0  # how far a held-out end is from the rest, from 0 to 1
    cut_chats: int = 0  # that are longer than the context
    test_only: bool = False
    revision: str = ""  # of a dataset of the hub, on which a resumed run goes on
    opened_files: dict[str, int] = field(default_factory=dict)  # by add-ons, like {"PDF": 3}
    libraries: dict[str, str] = field(default_factory=dict)  # the version of each that read them
    # Of its training text, what `data.max_train_bytes` has left. None where that was not counted.
    sampled_share: float | None = None

    @property
    def is_for_training(self) -> bool:
        """Whether it is a source of `data.path`."""
        return not (self.validation_only or self.test_only)

    @property
    def has_examples(self) -> bool:
        """Whether its rows are examples, like chats, each of which is a sequence of its own."""
        return self.format == EXAMPLE_FORMAT

    @property
    def has_cut_examples(self) -> bool:
        """Whether any example, like a chat, was cut short because it is longer than the context."""
        return bool(self.cut_chats)


@dataclass
class DataCard:
    """What a whole corpus holds. It is stored in the cache, in checkpoints and in run.json."""

    sources: list[SourceCard]
    parts: dict[str, Amount]  # summed over the sources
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
        """Rebuild a card from what `dataclasses.asdict` made of it."""
        sources = [SourceCard(**_with_amounts(source)) for source in stored["sources"]]
        return cls(**_with_amounts(stored | {"sources": sources}))

    @property
    def bytes_per_token(self) -> float:
        return self.parts["train"].bytes / max(1, self.parts["train"].scored_tokens)

    @property
    def has_examples(self) -> bool:
        return any(source.has_examples for source in self.sources)

    @property
    def example_sides(self) -> int:
        """The sequences in one training item: 2 for a chosen and a rejected answer, and else 1."""
        return 2 if any(amount.pairs for amount in self.parts.values()) else 1

    @property
    def lost_share(self) -> float:
        """The share of the text's bytes that the tokens do not decode to."""
        lost_bytes = sum(amount.lost_bytes for amount in self.parts.values())
        total_bytes = sum(amount.bytes for amount in self.parts.values())
        return lost_bytes / max(1, total_bytes)

    def warnings(self) -> list[str]:
        """Return the sources' notes, and a sentence for each fault of the whole corpus."""
        warnings = []
        for source in self.sources:
            warnings += source.notes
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


def _with_amounts(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a stored card's fields, with each dict under `parts` turned into an `Amount`."""
    parts = {part: Amount(**amount) for part, amount in stored["parts"].items()}
    return stored | {"parts": parts}


def _percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 else "under 0.1%"


def lost_text(share: float) -> str:
    """Return the warning that a tokenizer loses this share of the text's bytes."""
    amount = _percent(share)
    return (
        f"The tokens do not decode to the text: this tokenizer loses {amount} of its bytes, like "
        "line ends, capitals or unknown characters. The model cannot learn those, and bits per "
        "byte leaves them out. The tokenizers bpe and bytes lose nothing."
    )
