"""What an add-on hands to the base for a kind of example, like chats. `examples.py` finds it."""

from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from sqlite3 import Connection

    from steadygpt.data.card import Amount, DataCard, SourceCard
    from steadygpt.data.corpus import Corpus
    from steadygpt.data.masks import Mask
    from steadygpt.data.reading.decoding import Note
    from steadygpt.data.reading.documents import FileFormat, Pieces
    from steadygpt.data.settings import Part, TextSettings
    from steadygpt.data.splitting.split_source import Splits
    from steadygpt.data.tokens.tokenizer import Tokenizer, Tokens
    from steadygpt.data.tokens.windows import Indices, Phases
    from steadygpt.errors import UserError
    from steadygpt.inference.language_model import LanguageModel
    from steadygpt.training.text.on_disk import TextOnDisk


Record = dict[str, Any]  # one row of a file, by its fields' names


class ExampleKind(Protocol):
    # Reading

    def check_first_rows(self, file: "FileFormat", label: str, rows: list[Record]) -> None:
        """Refuse a file if its first rows have an example's fields, but are ambiguous."""

    def check_plain_row(self, file: "FileFormat", place: str, row: Record, note: "Note") -> None:
        """Warn of, or refuse, a row that is about to be read as plain text but may be a chat.

        `place` says where the row is, for an error message. `note` shows the user a warning.
        """

    def read_row(self, file: "FileFormat", place: str, row: Record) -> str:
        """Return the row as a document. It begins with `END_OF_TEXT`, as no plain one can."""

    def example_in(self, document: str) -> "Example":
        """Return the example that `read_row` wrote as this document."""

    def linker(self, database: "Connection") -> "Linker":
        """Return a new `Linker`, which may keep tables of its own in the scratch database."""

    # Encoding

    def tokenizer_for(self, tokenizer: "Tokenizer") -> "Tokenizer":
        """Return the tokenizer, extended by any tokens and conventions that frame an example."""

    def framing_tokens(self, tokenizer: "Tokenizer") -> list[int]:
        """List the special tokens that frame an example, which a base model may have to learn."""

    def encode(
        self, settings: "TextSettings", tokenizer: "Tokenizer", pieces: "Pieces", amount: "Amount"
    ) -> "Iterator[tuple[Tokens, Mask]]":
        """Yield the tokens and masks of a source's documents, and add to the totals in `amount`.

        `pieces` yields the text in blocks, with None after each document's last block. A mask says
        which of the tokens are scored.
        """

    def complete_card(self, card: "DataCard", splits: "Splits") -> None:
        """Add its own measurements to a new corpus's card, or refuse the corpus."""

    # Batching

    def windows(self, corpus: "Corpus", part: "Part", length: int) -> "ExampleWindows":
        """Lay out the training, validation or test set in padded sequences of `length` tokens."""

    def require_windows(self, corpus: "Corpus", part: "Part", length: int) -> None:
        """Refuse a source that has no example which fits a window."""

    def refusal_of_module(self, card: "DataCard", module: object) -> "UserError":
        """Word the error for a module that takes pairs and gets single chats, or the reverse."""

    # Showing

    @property
    def command(self) -> str:
        """The command with which the trained model is tried, in place of `generate`."""

    @property
    def sample_prompt(self) -> str:
        """What a sample is written from, unless the user states a prompt."""

    @property
    def score_formats(self) -> Mapping[str, str]:
        """How the closing lines of `fit` word each of this kind's metrics, by its name."""

    def sample(
        self, model: "LanguageModel", prompt: str, max_new_tokens: int, **options: Any
    ) -> str:
        """Return the prompt and the model's answer, as the sample that a run shows."""

    def note_cuts(self, corpus: "Corpus", sources: "list[SourceCard]", length: int) -> None:
        """Note on each card in `sources` the examples that a context of `length` tokens cuts."""

    def join_sides(self, sides: list[str]) -> str:
        """Join one example's texts for printing: two for a preference pair, and otherwise one."""

    def describe(self, text: "TextOnDisk") -> list[str]:
        """Return its lines for the row `Text` of the printed plan."""

    def preview(self, text: "TextOnDisk") -> str:
        """Return the row `Example` of the printed plan."""


class Example(Protocol):
    """One row, as cleaning and splitting see it."""

    @property
    def text(self) -> str:
        """Its whole text, for cleaning to judge and for a tokenizer to learn from."""

    @property
    def reason_to_drop(self) -> str | None:
        """Why nothing can be learned from it, or None if it is to be kept."""

    @property
    def held_out_by(self) -> str | None:
        """What is hashed in place of its text to choose its set, like a pair's prompt."""


class Linker(Protocol):
    """Finds the examples that must lie on one side of the split."""

    def add(self, example: Any) -> bytes:
        """Note an example, and return its key. Examples with one key always stay together."""

    @property
    def distinct(self) -> int:
        """The number of different keys so far."""

    def join(self, held_out_sets: int) -> tuple[dict[bytes, bytes], set[bytes]]:
        """Group related examples, like chats with one question, so that no split divides them.

        A group's id is the key (from `add`) of one of its examples. `held_out_sets` is how many
        sets the split makes besides training: 1 for validation, and 1 for a test set.

        Returns:
            The group of each key that was joined to another key.
            The groups that must stay in the training set. Their questions occur in other groups
            too, so holding them out would leak.
        """


class ExampleWindows(Protocol):
    """One part of a corpus, read like a `TokenChain` in which each source fills whole windows."""

    length: int  # of a window, in tokens
    sizes: list[int]  # of each source, in tokens with their padding

    @property
    def example_sources(self) -> Collection[int]:
        """The numbers of the sources that have examples. The others are plain text."""

    @property
    def longest(self) -> int:
        """The tokens that the longest example needs, or 0 if this part has none."""

    @property
    def mean_tokens(self) -> float:
        """The mean number of tokens in a window, on all its sides and without its padding."""

    def __len__(self) -> int:
        """Count the tokens, with their padding."""

    def read(self, starts: list[int], length: int, side: int = 0) -> "Indices":
        """Read `length` tokens at each start, as an array of shape (len(starts), length).

        A token that the loss ignores is given as `~token`, which is negative. `side` selects one of
        a preference pair's two sequences, and is 0 for any other example.
        """

    def draw(
        self, phases: "Phases", positions: "Indices", step_size: int, epoch_size: int, seed: int
    ) -> "Indices":
        """Return the token offset of the sequence at each of `positions` in the training order.

        `phases` gives the plain order, which is regrouped by length so that a step pads little.
        `step_size` and `epoch_size` count sequences. Several steps are sorted together, and the
        result runs to the end of those, so it may be longer than `positions`.
        """
