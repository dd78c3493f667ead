"""Finding where the text of nested records lies, so that a refusal can give the path to it.

A *route* is the steps from a record to a value in it. A *place* is a route that holds prose,
together with any deeper routes that hold more of the same, like replies.

A *path* spells a place for `data.text_field`, like `messages[].text`. A *link* is the steps from an
object to more objects of its kind, like `replies[]`.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from steadygpt.data.reading.field_paths import as_one_text
from steadygpt.data.splitting.named_parts import parts_in
from steadygpt.support.display import quoted

# Two words in a row, like "a cat", or eight characters of a script that has no spaces.
PROSE = re.compile(r"[^\W\d]\W{0,3}\s\W{0,3}[^\W\d]{2}|[\u0e00-\u10ff\u3040-\u9fff]{8}")
ADVISED_SHARE = 0.1  # of the text, from which a place is part of the advised path
NAMED_SHARE = 0.02  # from which it is at least named
_COPIED_SHARE = 0.9  # of a route's text that another has too, from which it counts as a copy
_MOST_PLACES = 5  # in one message
_DIGIT = re.compile(r"\d")
_PLAIN_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)  # any other needs quotation marks in a path


class Each(Enum):
    """A step to many values, as a path spells it."""

    ITEM = "[]"  # of a list
    VALUE = "*"  # of an object whose keys are ids


Route = tuple[str | Each, ...]  # the steps from a record to a value. A string is a field's name


@dataclass
class TextPlace:
    """One place at which records hold text, like `messages[].text`."""

    route: Route
    chars: int
    position: int = 0  # among the places, in the order in which the records have them
    # Where such texts hold more of their kind, like replies: the routes from one to the next,
    # and how many steps of `route` lead to the first.
    links: list[Route] = field(default_factory=list)
    root_steps: int = 0

    @property
    def is_nested(self) -> bool:
        return len(self.route) > 1 or bool(self.links)

    @property
    def has_many_texts(self) -> bool:
        """Whether one record can have any number of texts here."""
        return bool(self.links) or any(isinstance(step, Each) for step in self.route)

    @property
    def path(self) -> str:
        """The JMESPath that reads this text, as a value for `data.text_field`."""
        if not self.links:
            return _spelled(self.route)
        # Recursive text gives `tree(comments[], &replies)[].text`: start at the root `comments[]`,
        # follow the link `replies` to any depth, and read each object's `text`.
        root = _spelled(self.route[: self.root_steps])
        links = _listed([_spelled(link).removesuffix(Each.ITEM.value) for link in self.links])
        to_text = _spelled((Each.ITEM, *self.route[self.root_steps :]))
        return f"tree({root}, &{links}){to_text}"

    def absorb(self, deeper: "TextPlace") -> bool:
        """Merge a deeper place into this place, if it holds the same kind of text further down.

        For example, `posts[].text` absorbs `posts[].replies[].text`. The deeper route is this route
        with the link `replies[]` inserted after the root `posts[]`. Return False, and change
        nothing, if the deeper route is not of that form.
        """
        # All links must be inserted at the same step. For the first link, try every step.
        root_lengths = [self.root_steps] if self.links else reversed(range(len(self.route)))
        for root_steps in root_lengths:
            root = self.route[:root_steps]
            root_to_text = self.route[root_steps:]
            link = _between(deeper.route, root, root_to_text)
            if link:
                self.root_steps = root_steps
                self.chars += deeper.chars
                self._add_link(link)
                return True
        return False

    def _add_link(self, route: Route) -> None:
        """Record a link (the steps from a post to its replies), minus any known links at its start.

        With `replies[]` known, `replies[].replies[]` adds nothing, since `tree` follows a link
        repeatedly.
        """
        for link in self.links:
            if route[: len(link)] == link:
                self._add_link(route[len(link) :])
                return
        if route:
            self.links.append(route)


def _between(route: Route, start: Route, end: Route) -> Route:
    """Return the steps of a route between this start and this end, or () if it lacks either."""
    if route[: len(start)] != start or route[-len(end) :] != end:
        return ()
    return route[len(start) : -len(end)]


def _spelled(route: Route) -> str:
    """Write a route as a path, like `messages[].text`."""
    path = ""
    for step in route:
        if step is Each.ITEM:
            path += step.value
        elif step is Each.VALUE:
            path += f".{step.value}"
        elif _PLAIN_NAME.fullmatch(step):
            path += f".{step}"
        else:
            path += f".{json.dumps(step, ensure_ascii=False)}"
    return path.removeprefix(".") or "@"  # JMESPath's name for the record itself


def _listed(paths: list[str]) -> str:
    """Join paths into one that reads them all, like `[title, body]`."""
    return paths[0] if len(paths) == 1 else f"[{', '.join(paths)}]"


def text_places(records: list[Any]) -> list[TextPlace]:
    """Find the JSON paths, like `messages[].text`, that hold prose. The largest comes first."""
    tally = _Tally()
    for record in records:
        tally.add(record, route=(), above={})
    places: list[TextPlace] = []
    routes = _without_held_out(tally.routes_without_copies())  # each a path, as a tuple of steps
    positions = {route: position for position, route in enumerate(routes)}
    # Shallow routes come first. `absorb` merges a deeper route with the same kind of text, like
    # replies, into a shallower place, and returns whether it did.
    for route in sorted(routes, key=len):
        place = TextPlace(route, tally.chars[route], positions[route])
        if not any(shallower.absorb(place) for shallower in places):
            places.append(place)
    return sorted(places, key=lambda place: place.chars, reverse=True)


def _without_held_out(routes: list[Route]) -> list[Route]:
    """Leave out the JSON paths that begin with a field like `test`, if one begins with `train`.

    The advice must not lead the user to train on a file's own test set.
    """
    # `parts_in` gives the splits that a field's name stands for, like {"train"} for `train_sft`.
    sets_by_route = {route: parts_in(str(route[0])) if route else set() for route in routes}
    if {"train"} not in sets_by_route.values():
        return routes
    # An ordinary field names no split. Its empty set passes this test, so it stays.
    return [route for route in routes if sets_by_route[route] <= {"train"}]


class _Tally:
    """Counts the prose on each route, and how much of it repeats a text further up."""

    def __init__(self) -> None:
        self.chars: Counter[Route] = Counter()  # without white space
        self._repeated_chars: dict[Route, Counter[Route]] = defaultdict(Counter)  # by the original
        self._seen: set[tuple[Route, str]] = set()

    def add(self, value: Any, route: Route, above: dict[Route, str]) -> None:
        """Count the prose in a JSON value, which lies at `route` in its record.

        `above` has the texts of the enclosing objects by their routes, for finding copies.
        """
        text = as_one_text(value)
        if text is not None:
            self._add_text(text, route, above)
        elif isinstance(value, list):
            for item in value:
                # The path `paragraphs` already reads the strings in that list, without a `[]`.
                is_string_in_field = isinstance(item, str) and bool(route)
                item_route = route if is_string_in_field else (*route, Each.ITEM)
                self.add(item, item_route, above)
        elif isinstance(value, dict):
            self._add_object(value, route, above)

    def _add_object(self, value: dict[str, Any], route: Route, above: dict[Route, str]) -> None:
        """Count the strings in an object's own fields, and then the lists and objects in it.

        `above` has the texts of the enclosing objects by their routes. This object's strings are
        added to it for the deeper values, which may repeat them.
        """
        own_texts = {}
        containers = []
        for child_route, child in _children(value, route):
            text = as_one_text(child)
            if text is None:
                containers.append((child_route, child))
            else:
                self._add_text(text, child_route, above)
                own_texts[child_route] = text
        for child_route, child in containers:
            self.add(child, child_route, above | own_texts)

    def _add_text(self, text: str, route: Route, above: dict[Route, str]) -> None:
        """Add a text's size to its route's count, if it is prose and is new on that route.

        So a text that recurs, like an author's name, counts once. `above` has the texts of the
        enclosing objects by their routes, the outermost first.
        """
        digit_count = len(_DIGIT.findall(text))
        is_over_a_third_digits = 3 * digit_count > len(text)  # like a date
        if is_over_a_third_digits or not PROSE.search(text) or (route, text) in self._seen:
            return
        self._seen.add((route, text))
        chars = len("".join(text.split()))
        self.chars[route] += chars
        # If an enclosing object's text contains this text, count it as a repeat of the nearest one.
        for original_route, original in reversed(above.items()):
            if text in original:
                self._repeated_chars[route][original_route] += chars
                return

    def routes_without_copies(self) -> list[Route]:
        """List the routes with prose, with only one of any two that hold the same text.

        Exports often hold a message twice: as one string, and below it as a list of pieces. The
        outer route is kept, unless the inner one has all its text and more.
        """
        copies = set()
        for inner, repeats_by_outer in self._repeated_chars.items():
            outer, shared_chars = repeats_by_outer.most_common(1)[0]
            inner_chars = self.chars[inner]
            outer_chars = self.chars[outer]
            all_repeated_chars = repeats_by_outer.total()

            inner_covers_outer = shared_chars >= _COPIED_SHARE * outer_chars
            inner_has_more = inner_chars > outer_chars and inner_chars > all_repeated_chars
            inner_only_repeats = all_repeated_chars >= _COPIED_SHARE * inner_chars
            if inner_covers_outer and inner_has_more:
                copies.add(outer)
            elif inner_only_repeats:
                copies.add(inner)
        return [route for route in self.chars if route not in copies]


def _children(value: dict[str, Any], route: Route) -> Iterator[tuple[Route, Any]]:
    """Yield an object's values with their routes. Keys that are ids all become the step `*`."""
    has_ids = _is_keyed_by_ids(value)
    for name, child in value.items():
        yield (*route, Each.VALUE if has_ids else name), child


def _is_keyed_by_ids(value: dict[str, Any]) -> bool:
    """Tell whether an object's keys are ids, as in {"a1": {...}, "b2": {...}}, and not fields."""
    has_one_type = len({type(child) for child in value.values()}) == 1
    names_a_set = any(parts_in(name) for name in value)  # like `train` or `test`
    if not has_one_type or names_a_set:
        return False
    keys_with_digits = [name for name in value if _DIGIT.search(name)]
    if len(keys_with_digits) > len(value) / 2:
        return True
    # Other keys are ids if there are several, and all their values are objects with equal fields.
    field_sets = {_fields_of(child) for child in value.values()}
    return len(value) > 1 and len(field_sets) == 1 and frozenset() not in field_sets


def _fields_of(value: Any) -> frozenset[str]:
    """Return the fields of an object, or of the first in a list. Any other value has none."""
    if isinstance(value, list) and value:
        return _fields_of(value[0])
    return frozenset(value) if isinstance(value, dict) else frozenset()


def advised(places: list[TextPlace], current_field: str | None = None) -> list[TextPlace]:
    """Choose the JSON paths to suggest for `data.text_field`, in the records' own order.

    `places` is sorted with the most text first. That first place is always chosen. So is any place
    with `ADVISED_SHARE` of the text, and `current_field`, the field that is read so far.
    """
    total_chars = sum(place.chars for place in places)
    chosen = places[:1]
    for place in places[1:]:
        if place.chars >= ADVISED_SHARE * total_chars or place.route == (current_field,):
            chosen.append(place)
    return sorted(chosen, key=lambda place: place.position)


def flag_for(places: list[TextPlace]) -> str:
    """Return the `--data.text_field` option that reads the text at all these JSON paths.

    The fields of one object are read together, as in `turns[].[question, answer]`, and so in order.
    """
    # Group fields by their parent object. A `route` is a path as a tuple of steps. Top-level
    # fields, list items and recursive texts like replies (`links`) stand alone.
    by_object: dict[Route, list[TextPlace]] = defaultdict(list)
    for place in places:
        is_field = len(place.route) > 1 and isinstance(place.route[-1], str) and not place.links
        by_object[place.route[:-1] if is_field else place.route].append(place)
    paths = []
    for route, siblings in by_object.items():
        are_all_fields = all(place.route[:-1] == route for place in siblings)
        if len(siblings) > 1 and are_all_fields:
            names = [_spelled(place.route[-1:]) for place in siblings]
            paths.append(f"{_spelled(route)}.{_listed(names)}")
        else:
            paths += [place.path for place in siblings]
    return f"--data.text_field {quoted(_listed(paths))}"


def advice(places: list[TextPlace], current_field: str | None = None) -> str:
    """Say where the text lies, and end with the flag that reads it.

    `places` is sorted with the most text first, and is not empty. `current_field` is the field that
    is read so far, which the advised flag then keeps.
    """
    total_chars = sum(place.chars for place in places)
    named = [place for place in places[1:] if place.chars >= NAMED_SHARE * total_chars]
    where = places[0].path
    if named:
        shown = [places[0], *named][:_MOST_PLACES]
        where = ", ".join(f"{place.path} ({place.chars / total_chars:.0%})" for place in shown)
    return f"Its text lies at {where}. To read it, add {flag_for(advised(places, current_field))}"
