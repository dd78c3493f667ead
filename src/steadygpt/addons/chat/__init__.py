"""Tuning on chats and on preferences, and talking with the result."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, cast

from steadygpt.seams.addon import Addon, Command
from steadygpt.seams.examples import AnswersMessages, BringsExamples, ExampleKind, Message
from steadygpt.support.declaring import text_setting, tokenizer_setting

if TYPE_CHECKING:
    from steadygpt.data.tokens.tokenizer import Conventions, Tokenizer
    from steadygpt.inference.prompts import Prompt
    from steadygpt.settings import DataSettings, ReadingSettings


@dataclass(frozen=True, kw_only=True)
class ChatReadingSettings:
    chats: bool | None = text_setting(None)
    """Read records with `messages`, or with fields like `prompt` and `completion`, as chats, and
    score only their answers. Null does so unless they have `text_field` too."""
    special_tokens: bool = text_setting(False)
    """Read a special token's name in a chat's message as that token, and not as text."""


@dataclass(frozen=True, kw_only=True)
class ChatTemplateSettings:
    chat_template: str | None = tokenizer_setting(None)
    """`plain`, or a Jinja file, in place of the model's own. `plain` is ChatML with tools and
    reasoning, which a model without a template gets too."""


class Chats(Addon, BringsExamples, AnswersMessages):
    uses = ("lora",)  # whose adapters DPO turns off, to score by the first weights
    commands = {"chat": Command("command", "Talk with a chat model")}
    settings = {"reading": ChatReadingSettings, "data": ChatTemplateSettings}
    public_names = {"PreferenceModule": "preference"}

    def example_kind(self) -> ExampleKind:
        return self._kind

    @cached_property
    def _kind(self) -> ExampleKind:
        from steadygpt.addons.chat.kind import ChatKind

        return ChatKind()

    def wants_examples(self, settings: "ReadingSettings") -> bool | None:
        return cast(ChatReadingSettings, settings).chats

    def settings_for_examples(self, settings: "ReadingSettings") -> list[str]:
        names = ("chats", "special_tokens", "chat_template")
        return [name for name in names if getattr(settings, name, None)]

    def stated_conventions(
        self, settings: "DataSettings", inherited: "Conventions"
    ) -> "Conventions":
        name = cast(ChatTemplateSettings, settings).chat_template
        if not name:
            return inherited
        from steadygpt.addons.chat.stated_template import with_template

        return with_template(inherited, name)

    def encode_messages(
        self, tokenizer: "Tokenizer", messages: Sequence[Message], room: int
    ) -> "Prompt":
        from steadygpt.addons.chat.prompting import encode_chat

        return encode_chat(tokenizer, messages, room)


ADDON = Chats()
