"""What every command's parser shares: its options, its keys, and short errors."""

import json
import logging
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import pairwise
from typing import Any

from jsonargparse import ArgumentError, ArgumentParser, Namespace

from steadygpt.errors import UserError
from steadygpt.support.limits import MOST_DIGITS
from steadygpt.support.places import scrubbed

PARSER_OPTIONS: dict[str, Any] = {"exit_on_error": False, "allow_abbrev": False}
# A whole number with too many digits, alone or after its flag: `--trainer.max_steps=999...9`.
_OVERLONG_NUMBER = re.compile(rf"(--[\w.]+=)?-?\d{{{MOST_DIGITS + 1},}}")

log = logging.getLogger(__name__)


@lru_cache(maxsize=8)  # a command asks several times, and `get_defaults` is slow
def defaults_of(parser: ArgumentParser) -> Namespace:
    """Return the default of each setting and option. All callers share it, so do not change it."""
    return parser.get_defaults()


def known_keys(parser: ArgumentParser) -> list[str]:
    """Return the dotted key of each setting and option that the parser takes."""
    return list(defaults_of(parser).keys())


@contextmanager
def short_errors(parser: ArgumentParser, arguments: list[str], place: str = "") -> Iterator[None]:
    """Turn the parser's complaint about these arguments into a short `UserError`.

    `place` begins the message, like "my.yaml: ". A number that is too long to parse is refused
    before the parser sees it.
    """
    # The message names the flag before the number. The first word has none, so it gets a stand-in.
    for previous_word, word in pairwise(["An argument", *arguments]):
        if _OVERLONG_NUMBER.fullmatch(word):
            flag = word.partition("=")[0] if "=" in word else previous_word
            raise UserError(f"{flag} is over the limit of {MOST_DIGITS} digits. Lower it.")
    try:
        yield
    except ArgumentError as error:
        from steadygpt.cli.parse_errors import explain

        raise UserError(explain(error, parser, arguments, place)) from None


def note_repeats(arguments: list[str], flags: Iterable[str]) -> None:
    """Warn if one of these flags is given several values, since only the last one counts.

    A user who writes `--data.path a --data.path b` expects both texts to be read.
    """
    words = []
    for argument in arguments:  # `--flag=value` becomes two words
        words += argument.split("=", 1) if argument.startswith("--") else [argument]
    for flag in flags:
        values = [value for word, value in pairwise(words) if word == flag]
        distinct_values = list(dict.fromkeys(values))
        if len(distinct_values) > 1:
            as_list = shlex.quote(json.dumps(scrubbed(distinct_values), ensure_ascii=False))
            log.warning(
                "Only the last %s counts. For all of them, write: %s %s", flag, flag, as_list
            )
