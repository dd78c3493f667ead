"""A chat as it is held between reading its row and rendering it."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

from steadygpt.data.tokens.tokenizer_spec import END_OF_TEXT

Message = dict[str, Any]

REASONING = "reasoning_content"
REASONING_KEYS = (REASONING, "thinking", "reasoning")  # rows and templates use any of these
_ALWAYS_WRITTEN = ("place", "messages", "prompt_messages", "tools")


@dataclass
class Chat:
    place: str  # the file and the line
    messages: list[Message]
    prompt_messages: int = 0  # the first so many are not scored, whoever speaks in them
    tools: Any = None
    unscored: list[int] = field(default_factory=list)  # answers that the row marks so
    rejected: list[Message] = field(default_factory=list)  # in place of all after the prompt
    variables: dict[str, Any] = field(default_factory=dict)  # for the template
    more_text: str = ""  # of its tools, calls and reasoning
    was_pair: bool = False  # its rejected answer is ignored

    @property
    def pair_prompt(self) -> list[Message]:
        """What a pair is held out by, also where it is tuned on as a chat."""
        return self.messages[: self.prompt_messages or -1] if self.rejected or self.was_pair else []

    @property
    def held_out_by(self) -> str | None:
        """A pair's prompt, so that all the pairs for one prompt are in the same set."""
        return ascii(self.pair_prompt) if self.pair_prompt else None

    @property
    def questions(self) -> list[str]:
        """What the user says in it. Of a pair, in its prompt."""
        messages = self.pair_prompt or self.messages
        return [each["content"] for each in messages if each["role"] == "user"]

    @property
    def answers(self) -> list[int]:
        """The places of the messages that are scored."""
        later = range(max(1, self.prompt_messages), len(self.messages))
        return [
            n for n in later if self.messages[n]["role"] == "assistant" and n not in self.unscored
        ]

    @property
    def as_rejected(self) -> "Chat":
        messages = self.messages[: self.prompt_messages] + self.rejected
        return replace(self, messages=messages, rejected=[], unscored=[])

    @property
    def text(self) -> str:
        """What cleaning judges, and BPE learns from."""
        said = (f"{each['role']}\n{each['content']}" for each in self.messages + self.rejected)
        return "\n".join(said) + self.more_text

    @property
    def reason_to_drop(self) -> str | None:
        if not (answers := set(self.answers)):
            return "marked as bad" if self.unscored else "no answer"
        filled = {
            n for n, m in enumerate(self.messages) if m["content"].strip() or m.get("tool_calls")
        }
        has_rejected = any(
            each["content"].strip() or each.get("tool_calls") for each in self.rejected
        )
        if not (filled & answers and filled - answers) or (self.rejected and not has_rejected):
            return "empty"
        is_tie = self.rejected == self.messages[self.prompt_messages :]
        return "the same answer is chosen and rejected" if is_tie else None

    def as_document(self) -> str:
        """No plain document can begin like this, since the marker would have ended it."""
        stated = {k: v for k, v in vars(self).items() if v or k in _ALWAYS_WRITTEN}
        return END_OF_TEXT + json.dumps(stated, default=str)

    @classmethod
    def from_document(cls, document: str) -> "Chat":
        return cls(**json.loads(document.removeprefix(END_OF_TEXT)))
