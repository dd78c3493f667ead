"""From a conversation to the tokens that ask the model for its next answer."""

import logging
from collections.abc import Sequence

from steadygpt.addons.chat.chat_rows import checked_messages
from steadygpt.addons.chat.chat_template import AS_TEXT, as_text, encode_rendered, render
from steadygpt.addons.chat.chats import Message
from steadygpt.data.tokens.tokenizer import Tokenizer
from steadygpt.inference.prompts import Prompt

log = logging.getLogger(__name__)


def encode_chat(tokenizer: Tokenizer, messages: Sequence[Message], room: int) -> Prompt:
    """Encode a conversation as the prompt for the model's next answer.

    If it takes more than `room` tokens, the oldest turns are dropped. A system message stays.
    """
    # Insert the marker `AS_TEXT` into any special token's name, so that it is encoded as text.
    chat = as_text(tokenizer, checked_messages(messages))
    system = chat[:1] if chat[0]["role"] == "system" else []
    turns = chat[len(system) :]

    # Drop the oldest turns until the rest fits, and always cut just before a user's message.
    # If even the shortest candidate is too long, the loop ends with that candidate.
    later_questions = [index for index in range(1, len(turns)) if turns[index]["role"] == "user"]
    for dropped_count in (0, *later_questions):
        text = render(tokenizer, system + turns[dropped_count:])
        tokenizer.refuse_unknown(text.replace(AS_TEXT, ""))  # characters that a char model lacks
        [(ids, _)] = encode_rendered(tokenizer, [text])
        if len(ids) <= room:
            break
    if dropped_count:
        log.info(
            "The context is full, so the model does not see the first %d messages.", dropped_count
        )
    return Prompt(ids.tolist())
