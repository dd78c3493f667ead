"""Tuning on chats and on preferences, and talking with the result."""

from dataclasses import dataclass

from steadygpt.seams.addon import Addon, Command
from steadygpt.support.declaring import Decides as Decides
from steadygpt.support.declaring import Unless as Unless
from steadygpt.support.declaring import check_values as check_values
from steadygpt.support.declaring import fixed_setting as fixed_setting
from steadygpt.support.declaring import free_setting as free_setting
from steadygpt.support.declaring import network_setting as network_setting
from steadygpt.support.declaring import setting as setting
from steadygpt.support.declaring import (
    text_setting,
    tokenizer_setting,
)


@dataclass(frozen=True, kw_only=True)
class ChatReadingSettings:
    chats: bool | None = text_setting(None)
    """Read records with `messages`, or with fields like `prompt` and `completion`, as chats, and
    score only their answers. Null does so unless they have `text_field` too."""
    ignore_fields: list[str] | None = text_setting(None, is_hashed=False)
    """Fields of a chat's row or message to leave out. Any other that has no place is refused.
    With `split` among them, that column gives no sets."""
    special_tokens: bool = text_setting(False)
    """Read a special token's name in a chat's message as that token, and not as text."""


@dataclass(frozen=True, kw_only=True)
class ChatTemplateSettings:
    chat_template: str | None = tokenizer_setting(None)
    """`plain`, or a Jinja file, in place of the model's own. `plain` is ChatML with tools and
    reasoning, which a model without a template gets too."""


class Chats(Addon):
    commands = {"chat": Command("command", "Talk with a chat model")}
    settings = {"reading": ChatReadingSettings, "data": ChatTemplateSettings}
    public_names = {"PreferenceModule": "preference"}


ADDON = Chats()
