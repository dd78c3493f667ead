"""Removing from an RTF file its hidden text, tracked deletions and comments.

Formatting is set by control words like `\\v`, and lasts until its group's closing brace. By
the specification, a style's formatting is repeated wherever the style is used.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

# Hidden, deleted, and moved away from here. A parameter of 0, as in `\v0`, switches each off.
_HIDING_WORDS = (b"v", b"deleted", b"mvf")
_COMMENT = b"annotation"
_ANY_HIDING = re.compile(rb"\\(?:%b)(?![a-zA-Z])" % b"|".join((*_HIDING_WORDS, _COMMENT)))
# Footnotes, shapes and objects have formatting of their own, but vanish with their anchor.
_ANCHORED_WORDS = (b"footnote", b"shp", b"object")
_STYLE_WORDS = (b"s", b"cs")  # a paragraph's style, and a character's
_CHARACTER_WORDS = {
    *(b"u", b"tab", b"line", b"bullet", b"emdash", b"endash", b"emspace", b"enspace", b"qmspace"),
    *(b"lquote", b"rquote", b"ldblquote", b"rdblquote"),
}
_TOKEN = re.compile(
    rb"""
    \\(?P<word>[a-zA-Z]+)(?P<number>-?\d{1,10})?[ ]?  # a control word, like \fs24
    | (?P<text>[^\\{}]+ | \\'[0-9a-fA-F]{2} | \\[\\{}~_-])  # like abc, \'e9 or \{
    | \\?.  # a brace, or a control symbol like \*
    """,
    re.VERBOSE | re.DOTALL,
)

_Style = tuple[bytes, int | None]  # like (b"cs", 15) for \cs15


class _Token(NamedTuple):
    """A control word, a run of text or a brace."""

    source: bytes
    word: bytes | None  # like b"fs" of \fs24
    number: int | None  # like 24 of \fs24
    is_text: bool


class _State(NamedTuple):
    """What holds at a place in the file, until a control word changes it or its group ends."""

    hiding: frozenset[bytes] = frozenset()  # the control words that hide the text
    in_style_sheet: bool = False
    style: _Style | None = None  # the last one named, until \v or \v0 settles the matter


class HiddenByStyleAlone(Exception):
    """Some text has a style that hides it, but lacks the `\\v` that should go with that.

    LibreOffice hides such text. A program that follows the specification may show it.
    """


def as_shown(content: bytes) -> bytes | None:
    """Return a copy of an RTF file without hidden text, or None if it has none."""
    if not _ANY_HIDING.search(content):
        return None
    hiding_styles = _hiding_styles(content)
    shown = bytearray()
    for token, state in _tokens_with_states(content):
        # Only text is dropped, so that paragraphs, tables and fields keep their structure.
        if token.is_text and not state.in_style_sheet:
            if state.hiding:
                continue
            if state.style in hiding_styles and token.source.strip():
                raise HiddenByStyleAlone
        shown += token.source
    return bytes(shown)


def _hiding_styles(content: bytes) -> set[_Style]:
    """Find the styles that hide their text, themselves or through a parent style."""
    stated_hiding: dict[_Style, bool] = {}
    heirs: dict[_Style, list[_Style]] = {}
    style: _Style = (b"s", 0)  # the one being defined. The first needs no number
    for token, state in _tokens_with_states(content):
        if not state.in_style_sheet:
            continue
        if token.word in _STYLE_WORDS:
            style = (token.word, token.number)
        elif token.word == b"v":
            stated_hiding[style] = token.number != 0
        elif token.word == b"sbasedon":
            heirs.setdefault((style[0], token.number), []).append(style)
    hiding = [style for style, hides in stated_hiding.items() if hides]
    for style in hiding:  # the list grows as it is read, until no heir is left
        hiding += [heir for heir in heirs.pop(style, []) if heir not in stated_hiding]
    return set(hiding)


def _tokens_with_states(content: bytes) -> Iterator[tuple[_Token, _State]]:
    """Yield each token, with the state that holds after it."""
    state = _State()
    outer_states = []  # those of the groups around this one
    for token in _tokens(content):
        if token.source == b"{":
            outer_states.append(state)
        elif token.source == b"}" and outer_states:
            state = outer_states.pop()
        elif token.word:
            state = _state_after(token.word, token.number, state)
        yield token, state


def _tokens(content: bytes) -> Iterator[_Token]:
    """Cut an RTF file into tokens, whose sources together are the whole file."""
    position = 0
    while match := _TOKEN.match(content, position):
        word = match["word"]
        number = int(match["number"]) if match["number"] else None
        end = match.end()
        if word == b"bin":  # that many raw bytes follow, and may look like braces
            end += max(number or 0, 0)
        is_text = bool(match["text"]) or word in _CHARACTER_WORDS
        yield _Token(content[position:end], word, number, is_text)
        position = end


def _state_after(word: bytes, number: int | None, state: _State) -> _State:
    """Return the state after a control word and its number, given the state before it."""
    if word in _HIDING_WORDS:
        hiding = state.hiding - {word} if number == 0 else state.hiding | {word}
        return state._replace(hiding=hiding, style=None if word == b"v" else state.style)
    if word == b"plain":  # resets the characters' formatting
        return state._replace(hiding=state.hiding.difference(_HIDING_WORDS), style=None)
    if word == b"pard":  # resets the paragraph's formatting
        return state._replace(style=None)
    if word in _STYLE_WORDS:
        return state._replace(style=(word, number))
    if word == b"stylesheet":
        return state._replace(in_style_sheet=True)
    if word == _COMMENT or (state.hiding and word in _ANCHORED_WORDS):
        return state._replace(hiding=state.hiding | {word})  # which only the group's end undoes
    return state
