"""Working out the two CSS properties that hide an element of a page: display and visibility.

tinycss2 parses the style sheets, and cssselect2 matches their selectors. A *conditional* rule holds
only for some readers or at some moments, like one under `@media print` or with `:hover`. It may
show text but never hides any, so that text is hidden only if it is hidden from every reader.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import cssselect2
import tinycss2

Location = str  # a style sheet's path in the book
# Takes where a link stands and its address. Returns where it leads, and the content there.
Follow = Callable[[Location, str], tuple[Location, bytes]]
Values = Mapping[str, str]  # of the two properties, where they are set for an element

_HIDING_VALUES = {"display": ("none",), "visibility": ("hidden", "collapse")}
_PROPERTY_NAME = re.compile("|".join(_HIDING_VALUES), re.IGNORECASE)
# What a browser hides unless the page says otherwise. A search shows what is "until-found".
_BROWSER_RULES = """
    [hidden]:not([hidden="until-found"]), dialog:not([open]), datalist, noembed, noframes, rp,
    title, svg desc, svg metadata, script, style, template { display: none }
"""
# Like ":hover": a state into which the reader can bring an element.
_READER_STATE = re.compile(r":(hover|focus(-within|-visible)?|active|target|checked)(?![\w-])")
_ANY_STATE = ":not(:root)"  # holds for every element that matters, and is as specific
_SCREEN_MEDIA = {"", "all", "screen", "only screen"}
_MOST_NESTED_CHARACTERS = 10**6  # spelled out, nested selectors may double with each level
_BLOCK_KEYWORDS = ("media", "supports", "container", "scope", "layer")  # these hold other rules
_BROWSER, _LAYER, _SHEET, _STYLE_ATTRIBUTE = range(4)  # where a declaration stands, weakest first


class Hiding(NamedTuple):
    """Why an element is not seen."""

    is_undisplayed: bool = False  # by `display: none`, here or on an ancestor
    is_invisible: bool = False  # by `visibility: hidden`, which a descendant may undo

    def of_child(self, values: Values) -> "Hiding":
        """Return how a child of this element is hidden, given the child's CSS values."""
        if not values:
            return self
        is_undisplayed = values.get("display") in _HIDING_VALUES["display"]
        visibility = values.get("visibility", "inherit")
        is_invisible = visibility in _HIDING_VALUES["visibility"]
        if visibility in ("inherit", "unset"):
            is_invisible = self.is_invisible
        return Hiding(is_undisplayed or self.is_undisplayed, is_invisible)


class Element(cssselect2.ElementWrapper):  # type: ignore[misc]
    """An element to match. cssselect2's own finds relatives by recursion, and fails at 1,000."""

    @property
    def ancestors(self) -> Iterator["Element"]:
        element = self.parent
        while element is not None:
            yield element
            element = element.parent

    @property
    def previous_siblings(self) -> Iterator["Element"]:
        element = self.previous
        while element is not None:
            yield element
            element = element.previous


class _Scope(NamedTuple):
    """What a rule takes from the sheet and the blocks around it."""

    namespaces: dict[str | None, str]
    is_conditional: bool
    origin: int = _SHEET
    selectors: str = ""  # of the rule in which it is nested, if any


class _Declaration(NamedTuple):
    """A property's value, like `display: none`."""

    name: str
    value: str
    is_important: bool
    origin: int


class Cascade:
    """The style sheets of a chapter or a web page, in the order in which they were added."""

    def __init__(self, follow: Follow) -> None:
        self._follow = follow
        self._matcher = cssselect2.Matcher()
        self._linked: set[tuple[Location, bool]] = set()  # so that imports cannot go round
        self.has_own_rules = False  # whether any of the sheets sets one of the two properties
        self._add_rules(_parsed(_BROWSER_RULES), "", _Scope({}, False, _BROWSER))

    def add_text(self, css: str, location: Location, is_conditional: bool) -> None:
        """Add the rules of a <style> element in the page at `location`."""
        self._add_rules(_parsed(css), location, _Scope({}, is_conditional))

    def add_link(self, address: str, location: Location, is_conditional: bool) -> None:
        """Add the style sheet to which the chapter or style sheet at `location` links."""
        target, css = self._follow(location, address)
        if (target, is_conditional) not in self._linked:
            self._linked.add((target, is_conditional))
            rules, _encoding = tinycss2.parse_stylesheet_bytes(css)
            self._add_rules(rules, target, _Scope({}, is_conditional))

    def values_of(self, element: Element) -> Values:
        """Return the winning value of each of the two properties that is set for an element."""
        declarations = []
        for *_, pseudo_element, matched in self._matcher.match(element):  # least specific first
            if pseudo_element is None:  # one like ::before is no text of the page
                declarations += matched
        style = element.etree_element.get("style")
        if style and _PROPERTY_NAME.search(style):
            declarations += _declarations_in(
                tinycss2.parse_blocks_contents(style), _STYLE_ATTRIBUTE
            )
        if not declarations:
            return {}
        declarations.sort(key=lambda declaration: (declaration.is_important, declaration.origin))
        return {declaration.name: declaration.value for declaration in declarations}  # last wins

    def _add_rules(self, rules: list[Any], location: Location, scope: _Scope) -> None:
        """Add the content of a style sheet or of a block, with all that it nests or imports."""
        if scope.selectors:
            self._add_declarations(_declarations_in(rules, scope.origin), scope)
        for rule in rules:
            if rule.type == "at-rule":
                self._add_at_rule(rule, location, scope)
            elif rule.type == "qualified-rule" and _may_matter(rule.content):
                selectors = _nested(tinycss2.serialize(rule.prelude), scope.selectors)
                content = tinycss2.parse_blocks_contents(rule.content)
                self._add_rules(content, location, scope._replace(selectors=selectors))

    def _add_at_rule(self, rule: Any, location: Location, scope: _Scope) -> None:
        """Add a rule like `@import` or `@media`."""
        keyword = rule.lower_at_keyword
        words = [token for token in rule.prelude if token.type not in ("whitespace", "comment")]
        if keyword == "namespace" and words:  # @namespace epub "http://...";
            prefix = words[0].value if words[0].type == "ident" else None
            scope.namespaces[prefix] = _address_in(words[-1])
        elif keyword == "import" and words:  # @import url(base.css) screen;
            is_for_some_screens = not is_for_every_screen(_spaced(words[1:]))
            self.add_link(
                _address_in(words[0]), location, scope.is_conditional or is_for_some_screens
            )
        elif keyword in _BLOCK_KEYWORDS and rule.content:
            if keyword == "layer":
                scope = scope._replace(origin=_LAYER)
            elif keyword != "media" or not is_for_every_screen(_spaced(words)):
                scope = scope._replace(is_conditional=True)
            self._add_rules(tinycss2.parse_blocks_contents(rule.content), location, scope)

    def _add_declarations(self, declarations: list[_Declaration], scope: _Scope) -> None:
        """Have the declarations apply to what the scope's selectors, like "h1, p.note", match."""
        if not declarations:
            return
        self.has_own_rules = self.has_own_rules or scope.origin != _BROWSER
        showing = [item for item in declarations if item.value not in _HIDING_VALUES[item.name]]
        namespaces = tuple(scope.namespaces.items())
        for selector in _split(scope.selectors):
            # A selector with a state matches as it is written, and also in that state.
            in_state = _READER_STATE.sub(_ANY_STATE, selector)
            is_conditional = scope.is_conditional or in_state != selector
            for form in dict.fromkeys([selector, in_state]):
                for compiled in _compiled(form, namespaces):
                    self._matcher.add_selector(
                        compiled, showing if is_conditional else declarations
                    )


def is_for_every_screen(media: str) -> bool:
    """Tell whether a list of media queries, like "screen, print", holds on any screen."""
    return any(query.strip() in _SCREEN_MEDIA for query in media.lower().split(","))


@lru_cache(maxsize=8)  # the pages of a site, and a sender's mails, repeat their sheets
def _parsed(css: str) -> list[Any]:
    return list(tinycss2.parse_stylesheet(css))


@lru_cache(maxsize=4096)
def _compiled(selector: str, namespaces: tuple[tuple[str | None, str], ...]) -> list[Any]:
    """Compile a selector. One that cannot be read gives nothing, as in a browser."""
    try:
        return list(cssselect2.compile_selector_list(selector, dict(namespaces)))
    except (cssselect2.SelectorError, NotImplementedError, SyntaxError):
        return []


def _split(selectors: str) -> list[str]:
    """Split a list of selectors at its commas, but not at those in brackets or strings."""
    if "," not in selectors:
        return [selectors]
    groups = groupby(tinycss2.parse_component_value_list(selectors), lambda token: token == ",")
    return [tinycss2.serialize(tokens) for is_comma, tokens in groups if not is_comma]


def _nested(selectors: str, outer_selectors: str) -> str:
    """Spell out the selectors of a rule inside another, for which "&" stands."""
    if not outer_selectors:
        return selectors
    explicit = [part if "&" in part else f"& {part}" for part in _split(selectors)]
    template = ",".join(explicit)
    if template.count("&") * len(outer_selectors) > _MOST_NESTED_CHARACTERS:
        raise RecursionError("CSS rules that are nested too deeply")
    return template.replace("&", f":is({outer_selectors})")


def _may_matter(block: list[Any]) -> bool:
    """Tell whether a block names one of the two properties or holds a block. Few do."""
    return any(
        token.lower_value in _HIDING_VALUES if token.type == "ident" else token.type == "{} block"
        for token in block
    )


def _declarations_in(content: list[Any], origin: int) -> list[_Declaration]:
    """List what the content of a block or of a style attribute says of the two properties."""
    declarations = []
    for item in content:
        if item.type == "declaration" and item.lower_name in _HIDING_VALUES:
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
