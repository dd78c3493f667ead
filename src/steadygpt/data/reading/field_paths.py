"""`data.text_field` as a path into nested records, like `messages[].text`. It is JMESPath."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import jmespath
from jmespath import exceptions, functions

from steadygpt.data.reading.decoding import Note
from steadygpt.data.settings import DEFAULT_FIELD
from steadygpt.errors import UserError

BETWEEN_TEXTS = "\n\n"  # of one record, which is one document

# Either something in quotation marks, or the wildcard in `mapping.*.message`.
_QUOTED_OR_WILDCARD = re.compile(r"""(["'`])(?:\\.|[^\\])*?\1|(?P<wildcard>\.\*)(?=\.)""")
_GATHERING_SYNTAX = re.compile(
    r"[\[*(]"
)  # a path with one of these gives a list of all that it reaches


class _Functions(functions.Functions):
    """JMESPath's functions, and one for records that are nested to any depth, which it lacks."""

    @functions.signature({"types": []}, {"types": ["expref"]})
    def _func_tree(self, start: Any, link: Any) -> list[dict[str, Any]]:
        """Flatten a tree into a list of its objects, depth first.

        A path calls this as in `tree(comments, &replies)[].text`: `start` is then the comments, and
        `link` is the expression `replies`, which leads from an object to its children. jmespath
        finds the method by its prefix `_func_`.
        """
        nodes = []
        if isinstance(start, list):
            for item in start:
                nodes += self._func_tree(item, link)
        elif isinstance(start, dict):
            children = link.visit(link.expression, start)
            nodes = [start, *self._func_tree(children, link)]
        return nodes


_OPTIONS = jmespath.Options(custom_functions=_Functions())


class FieldPath:
    """Reads the text that a path reaches in a record."""

    def __init__(self, path: str) -> None:
        self.path = path

    @property
    def is_valid(self) -> bool:
        """Whether it parses as a path. A column's name like `full text` does not."""
        try:
            return bool(self._expression)
        except exceptions.JMESPathError:
            return False

    @property
    def has_condition(self) -> bool:
        """Whether it selects, like `messages[?from=='Ann'].text`, and so may seldom reach text."""
        return "[?" in self.path or "&&" in self.path

    @cached_property
    def _expression(self) -> Any:
        """The compiled path, with each `.*.` rewritten as `.*[].`, except inside quotation marks.

        This works around jmespath, which applies only one name after `.*` to each value, and so
        finds nothing at `a.*.b.c`. It does find `a.*[].b.c`.
        """
        mended = _QUOTED_OR_WILDCARD.sub(
            lambda match: ".*[]" if match["wildcard"] else match[0], self.path
        )
        return jmespath.compile(mended)

    def text_in(self, place: str, record: Any, note: Note) -> str:
        """Return all the texts that the path reaches in a record, as one document.

        `place` names the record in an error, like "a.jsonl, line 3".
        """
        try:
            reached = self._expression.search(record, _OPTIONS)
        except (exceptions.JMESPathError, TypeError, RecursionError) as error:
            cause = " ".join(str(error).split())[:200]
            raise UserError(
                f"{place}: the path {self.path!r} fails here ({cause}). Check data.text_field."
            ) from None
        # A path like `messages[].text` gathers separate texts. A path like `a.b` gives one value.
        # If that value is a list, it may be the pieces of a single formatted text.
        is_gathered = isinstance(reached, list) and _GATHERING_SYNTAX.search(self.path)
        return joined(reached if is_gathered else [reached], note)


def joined(values: list[Any], note: Note) -> str:
    """Return the texts in these values as one document."""
    texts: list[str] = []
    for value in values:
        texts += _texts_in(value, note)
    return BETWEEN_TEXTS.join(text for text in texts if text.strip())


def _texts_in(value: Any, note: Note) -> Iterator[str]:
    """Yield the texts in a value: a piece of text, or a list of such pieces or of such lists."""
    text = as_one_text(value)  # a string, or a list that mixes strings and objects
    if text is None:
        text = _text_of_piece(value)  # one object, like {"text": "hot"}
    if text is not None:
        yield text
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item, note)
    elif value is not None:
        note("data.text_field also reaches numbers or objects without text, which are left out")


def as_one_text(value: Any) -> str | None:
    """Return a string as it is, and a formatted text joined up. Return None for any other value.

    A formatted text mixes strings and objects: `["It is ", {"type": "bold", "text": "hot"}, "."]`.
    """
    if isinstance(value, str):
        return value
    # Both types must occur: a list of strings alone, or of objects alone, is separate texts.
    if not isinstance(value, list) or {type(piece) for piece in value} != {str, dict}:
        return None
    pieces = [_text_of_piece(piece) for piece in value]
    if None in pieces:  # an object has no text, so the list is something else
        return None
    return "".join(filter(None, pieces))


def _text_of_piece(piece: Any) -> str | None:
    """Return a string, or the `text` of an object like `{"type": "bold", "text": "hot"}`."""
    text = piece.get(DEFAULT_FIELD) if isinstance(piece, dict) else piece
    return text if isinstance(text, str) else None
