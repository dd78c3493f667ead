"""A chat as it is held between reading its row and rendering it.

A scored message counts in the loss. A pair is one prompt with a chosen and a rejected answer.
"""

import json
from dataclasses import dataclass, field, replace
from typing import Any

from steadygpt.data.tokens.tokenizer_spec import END_OF_TEXT

Message = dict[str, Any]

REASONING = "reasoning_content"
REASONING_KEYS = (REASONING, "thinking", "reasoning")  # rows and templates use any of these
_ALWAYS_WRITTEN = ("place", "messages", "prompt_messages", "tools")  # also where they are empty


@dataclass
class Chat:
    """A conversation to train on. With `rejected` it is a pair, and `messages` its chosen side."""

    place: str  # the file and the line
    messages: list[Message]
    prompt_messages: int = 0  # how many of the first messages are not scored, whoever speaks
    tools: Any = None
    unscored: list[int] = field(default_factory=list)  # indices of answers that are marked as bad
    rejected: list[Message] = field(default_factory=list)  # in place of all after the prompt
    variables: dict[str, Any] = field(default_factory=dict)  # for the template
    more_text: str = ""  # the text of its tools, tool calls and reasoning
    was_pair: bool = False  # its row has a rejected answer, which the settings ignore

    @property
    def pair_prompt(self) -> list[Message]:
        """The messages that both sides of a pair answer, or [] for a chat that is no pair.

        A pair has a chosen and a rejected answer. `was_pair` means that the row had both, but the
        user's settings dropped the rejected one.
        """
        if not (self.rejected or self.was_pair):
            return []
        if self.prompt_messages:
            return self.messages[: self.prompt_messages]
        # No prompt was set apart, so the last message is the answer.
        return self.messages[:-1]

    @property
    def held_out_by(self) -> str | None:
        """The text whose hash decides whether a pair goes to training, validation or test.

        It is the pair's prompt, so all pairs for one prompt land in the same set. It is None for a
        chat that is no pair, whose whole text is hashed instead.
        """
        return ascii(self.pair_prompt) if self.pair_prompt else None  # the messages as a string

    @property
    def questions(self) -> list[str]:
        """The texts of the user's messages. Of a pair, only those in its prompt."""
        messages = self.pair_prompt or self.messages
        return [message["content"] for message in messages if message["role"] == "user"]

    @property
    def answers(self) -> list[int]:
        """The indices of the assistant's messages after the prompt, except those marked as bad."""
        first = max(1, self.prompt_messages)  # the very first message answers nothing
        return [
            index
            for index in range(first, len(self.messages))
            if self.messages[index]["role"] == "assistant" and index not in self.unscored
        ]

    @property
    def as_rejected(self) -> "Chat":
        """The rejected side of a pair, as a chat of its own."""
        messages = self.messages[: self.prompt_messages] + self.rejected
        return replace(self, messages=messages, rejected=[], unscored=[])

    @property
    def text(self) -> str:
        """The whole chat as plain text, for the cleaning filters and for training a tokenizer."""
        messages = self.messages + self.rejected
        turns = [f"{message['role']}\n{message['content']}" for message in messages]
        return "\n".join(turns) + self.more_text  # plus its tools, tool calls and reasoning

    @property
    def reason_to_drop(self) -> str | None:
        """The reason why nothing can be learned from this chat, or None if it is sound."""
        answers = set(self.answers)
        if not answers:
            return "marked as bad" if self.unscored else "no answer"

        # Some answer must have content, and so must some message that is not an answer.
        filled = {index for index, message in enumerate(self.messages) if _says_something(message)}
        filled_answers = filled & answers
        filled_prompts = filled - answers
        if not filled_answers or not filled_prompts:
            return "empty"
        if self.rejected and not any(map(_says_something, self.rejected)):
            return "empty"

        chosen = self.messages[self.prompt_messages :]
        if self.rejected == chosen:
            return "the same answer is chosen and rejected"
        return None

    def as_document(self) -> str:
        """Write the chat as a string, to be stored among a source's plain documents.

        The string is the end-of-text marker followed by JSON. Plain documents are split at that
        marker and never begin with it, so the marker tells a chat from a plain document.
        """
        # Empty optional fields may be left out, since `from_document` restores their defaults.
        fields = {
            name: value for name, value in vars(self).items() if value or name in _ALWAYS_WRITTEN
        }
        return END_OF_TEXT + json.dumps(fields, default=str)

    @classmethod
    def from_document(cls, document: str) -> "Chat":
        """Read what `as_document` wrote."""
        return cls(**json.loads(document.removeprefix(END_OF_TEXT)))


def _says_something(message: Message) -> bool:
    """Tell whether a message has any text or calls a tool."""
    return bool(message["content"].strip() or message.get("tool_calls"))
