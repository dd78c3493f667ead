"""Taking values out of a row, and reading them as text or as the lists that they spell."""

import ast
import json
from contextlib import suppress
from typing import Any

from steadygpt.data.reading.decoding import clean_text

Row = dict[str, Any]

_PARSE_ERRORS = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


def is_empty(value: Any) -> bool:
    """Tell whether a field holds nothing. Zero and false are values."""
    return value is None or value in ("", [], {})


def take(fields: Row, *names: str) -> Any:
    """Pop a field that may go by any of these names, or return None if the row has none of them.

    The first non-empty field gives the value. Fields that are empty or equal to it are removed too.
    A field with a different value stays in the row, so that it is refused later and not lost.
    """
    present_names = [name for name in names if name in fields]
    if not present_names:
        return None
    filled_names = [name for name in present_names if not is_empty(fields[name])]
    chosen_name = filled_names[0] if filled_names else present_names[0]
    value = fields[chosen_name]
    for name in present_names:
        if name not in filled_names or fields[name] == value:
            del fields[name]
    return value


def parsed(value: Any) -> Any:
    """Parse a list or dict written as JSON or as a Python or NumPy repr. Other values pass."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    text = value.strip()
    with suppress(*_PARSE_ERRORS):
        return json.loads(text)
    with suppress(*_PARSE_ERRORS):
        # NumPy separates the dicts in an array with a newline, and no comma.
        return ast.literal_eval(text.replace("}\n {", "}, {"))
    return value  # both parsers have failed, so it is only text that begins with a bracket


def without_nulls(value: Any) -> Any:
    """Drop the keys whose value is null, in all the objects that a value holds."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value


def text_of(value: Any, name: str) -> str:
    """Return a value as clean text, or raise a ValueError that calls it `name`."""
    if are_text_parts(value):
        value = "".join(part["text"] for part in value)
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"{name} holds a {type(value).__name__}, not text. Write it as a string.")
    return cleaned("" if value is None else str(value))


def are_text_parts(value: Any) -> bool:
    """Tell whether a value is text in OpenAI's parts, like [{"type": "text", "text": "Hi"}]."""
    if not isinstance(value, list):
        return False
    return all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in value)


def as_json(value: Any) -> str:
    """Return a value as clean text: a string as it is, and anything else as JSON."""
    if not isinstance(value, str):
        value = json.dumps(value, ensure_ascii=False, default=str)
    return cleaned(value)


def cleaned(text: str) -> str:
    """Clean text like any document's, after mending the surrogates that JSON's escapes allow."""
    # The way through UTF-16 joins each surrogate pair, and replaces a lone surrogate.
    valid_text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return clean_text(valid_text)
