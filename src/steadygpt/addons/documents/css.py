"""Working out the two CSS properties that hide an element of an e-book: display and visibility.

tinycss2 parses the style sheets, and cssselect2 matches their selectors. A *conditional* rule holds
only for some readers or at some moments, like one under `@media print` or with `:hover`. It may
show text but never hides any, so that text is hidden only if it is hidden from every reader.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import cssselect2
import tinycss2

Location = str  # a style sheet's path in the book
# Takes where a link stands and its address. Returns where it leads, and the content there.
Follow = Callable[[Location, str], tuple[Location, bytes]]

HIDING_VALUES = {"display": ("none",), "visibility": ("hidden", "collapse")}
# What a browser hides unless the book says otherwise. A search shows what is "until-found".
_BROWSER_RULES = """
    [hidden]:not([hidden="until-found"]), dialog:not([open]), datalist, noembed, noframes, rp,
    title, svg desc, svg metadata, script, style, template { display: none }
"""
# Like ":hover": a state into which the reader can bring an element.
_READER_STATE = re.compile(r":(hover|focus(-within|-visible)?|active|target|checked)(?![\w-])")
_ANY_STATE = ":not(:root)"  # holds for every element that matters, and is as specific
_SCREEN_MEDIA = {"", "all", "screen", "only screen"}
_BROWSER, _BOOK, _STYLE_ATTRIBUTE = range(3)  # where a declaration stands, the weakest first


class _Declaration(NamedTuple):
    """A property's value, like `display: none`."""

    name: str
    value: str
    is_important: bool
    origin: int


class Cascade:
    """The style sheets of a chapter, in the order in which they were added."""

    def __init__(self, follow: Follow) -> None:
        self._follow = follow
        self._matcher = cssselect2.Matcher()
        self._linked: set[tuple[Location, bool]] = set()  # so that imports cannot go round
        for rule in tinycss2.parse_stylesheet(_BROWSER_RULES, skip_whitespace=True):
            self._add_rule(rule, {}, is_conditional=False, origin=_BROWSER)

    def add_text(self, css: str, location: Location, is_conditional: bool) -> None:
        """Add the rules of a <style> element in the chapter at `location`."""
        self._add_rules(tinycss2.parse_stylesheet(css), location, {}, is_conditional)

    def add_link(self, address: str, location: Location, is_conditional: bool) -> None:
        """Add the style sheet to which the chapter or style sheet at `location` links."""
        target, css = self._follow(location, address)
        if (target, is_conditional) not in self._linked:
            self._linked.add((target, is_conditional))
            rules, _encoding = tinycss2.parse_stylesheet_bytes(css)
            self._add_rules(rules, target, {}, is_conditional)

    def values_of(self, element: cssselect2.ElementWrapper) -> dict[str, str]:
        """Return the winning value of each of the two properties that is set for an element."""
        declarations = []
        for *_, pseudo_element, matched in self._matcher.match(element):  # least specific first
            if pseudo_element is None:  # one like ::before is no text of the book
                declarations += matched
        style = element.etree_element.get("style")
        if style:
            declarations += _declarations_in(style, _STYLE_ATTRIBUTE)
        declarations.sort(key=lambda declaration: (declaration.is_important, declaration.origin))
        return {declaration.name: declaration.value for declaration in declarations}  # last wins

    def _add_rules(
        self,
        rules: list[Any],
        location: Location,
        namespaces: dict[str | None, str],
        is_conditional: bool,
    ) -> None:
        """Add a style sheet's rules, with those that it imports or has in blocks like `@media`."""
        for rule in rules:
            if rule.type == "qualified-rule":
                self._add_rule(rule, namespaces, is_conditional, _BOOK)
            if rule.type != "at-rule":
                continue
            keyword = rule.lower_at_keyword
            words = [token for token in rule.prelude if token.type not in ("whitespace", "comment")]
            if keyword == "namespace" and words:  # @namespace epub "http://...";
                prefix = words[0].value if words[0].type == "ident" else None
                namespaces[prefix] = _address_in(words[-1])
            elif keyword == "import" and words:  # @import url(base.css) screen;
                is_for_some = not is_for_every_screen(_spaced(words[1:]))
                self.add_link(_address_in(words[0]), location, is_conditional or is_for_some)
            elif keyword in ("media", "supports", "layer") and rule.content:
                is_for_some = keyword != "layer" and not is_for_every_screen(_spaced(words))
                inner_rules = tinycss2.parse_rule_list(rule.content)
                self._add_rules(inner_rules, location, namespaces, is_conditional or is_for_some)

    def _add_rule(
        self, rule: Any, namespaces: dict[str | None, str], is_conditional: bool, origin: int
    ) -> None:
        """Add a rule like `p.note { display: none }`, if it sets one of the two properties."""
        declarations = _declarations_in(rule.content, origin)
        if not declarations:
            return
        showing = [item for item in declarations if item.value not in HIDING_VALUES[item.name]]
        selectors = tinycss2.serialize(rule.prelude)
        # As it is written, a selector with a state like `:hover` matches nothing.
        self._add_selectors(selectors, namespaces, showing if is_conditional else declarations)
        if _READER_STATE.search(selectors):
            self._add_selectors(_READER_STATE.sub(_ANY_STATE, selectors), namespaces, showing)

    def _add_selectors(
        self, selectors: str, namespaces: dict[str | None, str], declarations: list[_Declaration]
    ) -> None:
        """Have the declarations apply to what a list of selectors, like "h1, p.note", matches."""
        try:
            compiled = cssselect2.compile_selector_list(selectors, namespaces)
        except cssselect2.SelectorError:  # a browser, too, skips a rule that it cannot read
            return
        for selector in compiled:
            self._matcher.add_selector(selector, declarations)


def is_for_every_screen(media: str) -> bool:
    """Tell whether a list of media queries, like "screen, print", holds on any screen."""
    return any(query.strip() in _SCREEN_MEDIA for query in media.lower().split(","))


def _declarations_in(block: str | list[Any], origin: int) -> list[_Declaration]:
    """List what a rule's block or a style attribute says of the two properties."""
    declarations = []
    for item in tinycss2.parse_blocks_contents(block):
        if item.type == "declaration" and item.lower_name in HIDING_VALUES:
            value = " ".join(token.lower_value for token in item.value if token.type == "ident")
            declarations.append(_Declaration(item.lower_name, value, item.important, origin))
    return declarations


def _address_in(token: Any) -> str:
    """Return the address of `"a.css"`, `url(a.css)` or `url("a.css")`."""
    if token.type == "function":
        return "".join(map(_address_in, token.arguments))
    return str(token.value) if token.type in ("string", "url") else ""


def _spaced(tokens: list[Any]) -> str:
    return " ".join(token.serialize() for token in tokens)
