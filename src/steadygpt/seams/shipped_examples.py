"""How steadygpt recognizes chats, even when the add-on that reads them has been deleted.

A row of a chat is then refused, and not trained on as plain text. And a cached corpus keeps its
key. A *form* is a set of fields that marks such a row.
"""

import re
from collections.abc import Iterable
from itertools import product

Forms = tuple[tuple[str, ...], ...]  # each form is the fields that such a row has

EXAMPLE_FORMAT = "chats"  # what a data card and a message call a source with examples
MODULE_WITH_SIDES = "A module with takes_pairs"  # what a refusal calls one that compares answers

WHOLE_EXAMPLES = ("messages", "conversations", "conversation")  # a field that holds all of one
PROMPTS = ("prompt", "instruction", "question", "query", "problem", "user", "human", "input")
ANSWERS = ("completion", "output", "response", "answer", "assistant", "solution")
FORMS: Forms = (
    *((name,) for name in WHOLE_EXAMPLES),
    ("chosen", "rejected"),
    ("preferred_output", "non_preferred_output"),
    *product(PROMPTS, ANSWERS),
)
FORMS_IN_WORDS = (
    "A chat has 'messages' or 'conversations', or two fields like 'prompt' and 'completion', "
    "'instruction' and 'output', or 'question' and 'answer'. A preference has 'prompt', 'chosen' "
    "and 'rejected'."
)

# Every key of the cache holds these: the forms, and the add-on's settings, here by their defaults.
IN_CACHE_KEYS = {"chat_forms": FORMS, "chats": None, "special_tokens": False}


def has_form(fields: Iterable[str], forms: Forms = FORMS) -> bool:
    """Tell whether a row has a set of fields that marks a chat, like "prompt" and "completion"."""
    names = {name.lower() for name in fields}
    return any(map(names.issuperset, forms))


def first_fields_in(text: str) -> list[str]:
    """Find words in `text` that could name a chat's first column, like "Prompt" or "messages".

    Callers look for a table's header row by these words, so each is returned as `text` spells it.
    """
    first_fields = [form[0] for form in FORMS]  # like "prompt" of ("prompt", "completion")
    return re.findall("|".join(first_fields), text, re.IGNORECASE)


def sides_taken_by(module: object) -> int:
    """Return how many token sequences ("sides") a LightningModule expects in each dataset item.

    A module that trains on preferences sets `takes_pairs`, and gets two: the chat with the chosen
    answer, and with the rejected one.
    """
    return 2 if getattr(module, "takes_pairs", False) else 1


def no_examples_for(key: str) -> str:
    """Return the notice that the setting `key` applies only to chats, and the text has none."""
    return f"No effect, since no record is a chat: {key}."
