"""Tuning on chats and on preferences, and talking with the result."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, cast

from steadygpt.seams.addon import Addon, Command
from steadygpt.seams.examples import AnswersMessages, BringsExamples, Message
from steadygpt.support.declaring import text_setting, tokenizer_setting

if TYPE_CHECKING:
    from steadygpt.data.tokens.tokenizer import Conventions, Tokenizer
    from steadygpt.inference.prompts import Prompt
    from steadygpt.seams.example_kinds import ExampleKind
    from steadygpt.settings import DataSettings, ReadingSettings


@dataclass(frozen=True, kw_only=True)
class ChatReadingSettings:
    """The settings of `data` that say how rows are read as chats."""

    chats: bool | None = text_setting(None)
    """Read records with `messages`, or with fields like `prompt` and `completion`, as chats, and
    score only their answers. Null does so unless they have `text_field` too."""
    special_tokens: bool = text_setting(False)
    """Read a special token's name in a chat's message as that token, and not as text."""


@dataclass(frozen=True, kw_only=True)
class ChatTemplateSettings:
    """The setting of `data` that says how chats are written as text."""

    chat_template: str | None = tokenizer_setting(None)
    """`plain`, or a Jinja file, in place of the model's own. `plain` is ChatML with tools and
    reasoning, which a model without a template gets too."""


class Chats(Addon, BringsExamples, AnswersMessages):
    """The add-on. Each method imports what it needs, so that a run without chats loads none."""

    uses = ("lora",)  # whose adapters DPO turns off, to score by the first weights
    commands = {"chat": Command("command", "Talk with a chat model")}
    settings = {"reading": ChatReadingSettings, "data": ChatTemplateSettings}
    public_names = {"PreferenceModule": "preference"}

    def example_kind(self) -> "ExampleKind":
        return self._kind

    @cached_property
    def _kind(self) -> "ExampleKind":
        """The one object through which the rest of the package reads, encodes and batches chats."""
        from steadygpt.addons.chat.kind import ChatKind

        return ChatKind()

    def wants_examples(self, settings: "ReadingSettings") -> bool | None:
        """Return `data.chats`: whether to read rows as chats, or None to let the rows decide."""
        return cast(ChatReadingSettings, settings).chats

    def settings_for_examples(self, settings: "ReadingSettings") -> list[str]:
        """List the chat-only settings that the user has set, which do nothing for plain text."""
        names = ("chats", "special_tokens", "chat_template")
        return [name for name in names if getattr(settings, name, None)]

    def stated_conventions(
        self, settings: "DataSettings", inherited: "Conventions"
    ) -> "Conventions":
        """Return the model's conventions, with `data.chat_template` in place of its own if set."""
        name = cast(ChatTemplateSettings, settings).chat_template
        if not name:
            return inherited
        from steadygpt.addons.chat.stated_template import with_template

        return with_template(inherited, name)

    def encode_messages(
        self, tokenizer: "Tokenizer", messages: Sequence[Message], room: int
    ) -> "Prompt":
        """Encode a conversation as the prompt for its next answer, within `room` tokens."""
        from steadygpt.addons.chat.prompting import encode_chat

        return encode_chat(tokenizer, messages, room)


ADDON = Chats()
