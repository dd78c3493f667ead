"""The seam of a kind of example. `example_kinds.py` has how its rows are read, batched and shown.

Plain text is one stream of tokens, which is cut anywhere. An example is a row that stays whole, in
a window of its own, with a mask that says which of its tokens are scored. A chat is one.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from steadygpt import seams
from steadygpt.seams.shipped_examples import EXAMPLE_FORMAT

if TYPE_CHECKING:
    from steadygpt.data.tokens.tokenizer import Conventions, Tokenizer
    from steadygpt.inference.prompts import Prompt
    from steadygpt.seams.example_kinds import ExampleKind
    from steadygpt.settings import DataSettings, ReadingSettings

Message = dict[str, Any]  # with a `role` and a `content`

PAD = ~0  # fills a window up. Like any negative id, it is not scored
MOST_FRAMING_TOKENS = 2  # that `ExampleKind.tokenizer_for` adds to a vocabulary


# For an add-on to inherit. Plain text calls these too, so only `example_kind` may import much.


class BringsExamples(Protocol):
    def example_kind(self) -> "ExampleKind":
        """Return its kind. This is first called when a row or a cached corpus has an example."""

    def wants_examples(self, settings: "ReadingSettings") -> bool | None:
        """Say whether the user has asked for examples or for plain text. None if for neither."""

    def settings_for_examples(self, settings: "ReadingSettings") -> list[str]:
        """Name the stated settings that only examples use, so that plain text gets a notice."""

    def stated_conventions(
        self, settings: "DataSettings", inherited: "Conventions"
    ) -> "Conventions":
        """Override the model's conventions by any settings like `data.chat_template`."""


class AnswersMessages(Protocol):
    def encode_messages(
        self, tokenizer: "Tokenizer", messages: Sequence[Message], room: int
    ) -> "Prompt":
        """Encode the prompt for the next answer, shortened to `room` tokens where possible."""


def can_read_examples() -> bool:
    """Tell whether any add-on can read examples, like chats, without importing its reader."""
    return bool(seams.addons_with(BringsExamples))


def example_kind(needed_by: str = f"Text with {EXAMPLE_FORMAT}") -> "ExampleKind":
    """Return what reads, encodes and batches examples."""
    addons = seams.addons_with(BringsExamples)
    if not addons:
        raise seams.refusal("chat", needed_by)
    return addons[0].example_kind()


def message_encoder(needed_by: str) -> AnswersMessages:
    """Return the add-on that turns messages into a prompt."""
    addons = seams.addons_with(AnswersMessages)
    if not addons:
        raise seams.refusal("chat", needed_by)
    return addons[0]
