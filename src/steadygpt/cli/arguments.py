"""Turning a typed function into a command, and a parser's complaint into a short message."""

import difflib
import inspect
import json
import logging
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any, get_type_hints

from docstring_parser import parse as parse_docstring
from jsonargparse import ArgumentError, ArgumentParser

from steadygpt import seams
from steadygpt.errors import UserError
from steadygpt.seams.shipped import deleted_addon_of
from steadygpt.support.display import Amount, amount, quoted
from steadygpt.support.limits import MOST_DIGITS, check_limits
from steadygpt.support.places import scrubbed

PARSER_OPTIONS: dict[str, Any] = {"exit_on_error": False, "allow_abbrev": False}
# Text is taken as typed. As YAML, "yes" or "a: b" would turn into something else.
_TEXT_TYPES = (str, str | None)

log = logging.getLogger(__name__)


class _AmountType:
    def __call__(self, typed: object) -> float:
        return amount(typed)

    def __repr__(self) -> str:
        return "a number, like 25M or 2.5e7"  # as the help shows it


def call_with_arguments(
    function: Callable[..., None], name: str, arguments: list[str], has_limits: bool = True
) -> None:
    parser = parser_for(function, name)
    with short_errors(parser, arguments):
        values = parser.parse_args(arguments).as_dict()
    values = {key: value for key, value in values.items() if value is not None}
    check_limits("--", values if has_limits else {})
    note_repeats(arguments, ["--text"])
    for key, hint in get_type_hints(function).items():
        if isinstance(hint, type) and is_dataclass(hint):
            values[key] = hint(
                **{f.name: values.pop(f.name) for f in fields(hint) if f.name in values}
            )
    function(**values)


def note_repeats(arguments: list[str], flags: Iterable[str]) -> None:
    """For flags that name a source, where a second one looks as if it were added."""
    words = [
        part for word in arguments for part in (word.split("=", 1) if word[:2] == "--" else [word])
    ]
    for flag in flags:
        values = list(dict.fromkeys(value for word, value in pairwise(words) if word == flag))
        if len(values) > 1:
            listed = shlex.quote(json.dumps(scrubbed(values), ensure_ascii=False))
            log.warning(
                "Only the last %s counts. For all of them, write: %s %s", flag, flag, listed
            )


def parser_for(function: Callable[..., None], name: str) -> ArgumentParser:
    """The signature is the schema and the docstring is the help."""
    docs = parse_docstring(function.__doc__ or "")
    parser = ArgumentParser(
        prog=f"steadygpt {name}",
        description=docs.short_description,
        epilog=docs.long_description,
        **PARSER_OPTIONS,
    )
    _add_parameters(parser, function)
    return parser


def _add_parameters(parser: ArgumentParser, function: Callable[..., Any]) -> None:
    """Keyword-only means a flag. So does each field of a dataclass that several commands take."""
    helps = {p.arg_name: p.description for p in parse_docstring(function.__doc__ or "").params}
    hints = get_type_hints(function)
    for parameter in inspect.signature(function).parameters.values():
        hint = hints[parameter.name]
        if isinstance(hint, type) and is_dataclass(hint):
            _add_parameters(parser, hint)
            continue
        is_flag = parameter.kind is parameter.KEYWORD_ONLY or is_dataclass(function)
        is_list = hint in (list[str], list[str] | None)
        options: dict[str, Any] = {"help": helps[parameter.name]}
        if hint is bool:
            options["action"] = "store_true"
        elif is_list:
            options |= {"action": "append"} if is_flag else {"nargs": "+"}
        elif hint not in _TEXT_TYPES:
            options["type"] = _AmountType() if hint in (Amount, Amount | None) else hint
        if not is_flag and parameter.default is not parameter.empty:
            options["nargs"] = "?"
        elif is_flag and parameter.default is parameter.empty:
            options["required"] = True
        elif is_flag and hint is not bool:
            options["default"] = None if is_list else parameter.default
        parser.add_argument(f"--{parameter.name}" if is_flag else parameter.name, **options)


@lru_cache(maxsize=1)  # a command asks for each config, and the parser is slow to answer
def known_keys(parser: ArgumentParser) -> list[str]:
    return list(parser.get_defaults().keys())


def no_such_setting(key: str, keys: list[str], prog: str) -> str:
    """Say that a key is none of `keys`, with the nearest of them or the add-on that it needs."""
    if addon := deleted_addon_of(key):
        return str(seams.refusal(addon, key if "." in key else f"--{key}"))
    keys = keys + sorted({known.partition(".")[0] for known in keys if "." in known})  # the groups
    leaf = key.rpartition(".")[2].replace("-", "_").lower()
    elsewhere = [known for known in keys if known.rpartition(".")[2] == leaf]
    group = key.rpartition(".")[0]
    longer = [known for known in keys if known.startswith(group) and known.endswith(f"_{leaf}")]
    similar = elsewhere or longer[:3] or difflib.get_close_matches(key, keys, n=2, cutoff=0.7)
    hint = f"Did you mean {' or '.join(similar)}?" if similar else f"See {prog} --help."
    return f"There is no setting {key}. {hint}"


@contextmanager
def short_errors(parser: ArgumentParser, arguments: list[str], place: str = "") -> Iterator[None]:
    for flag, word in pairwise(["An argument", *arguments]):
        if re.fullmatch(rf"(--[\w.]+=)?-?\d{{{MOST_DIGITS + 1},}}", word):
            name = word.partition("=")[0] if "=" in word else flag
            raise UserError(f"{name} is over the limit of {MOST_DIGITS} digits. Lower it.")
    try:
        yield
    except ArgumentError as error:
        keys = known_keys(parser)
        known = {*keys, *(key.partition(".")[0] for key in keys), "help", "print_config"}
        for flag in (word[2:].partition("=")[0] for word in arguments if word.startswith("--")):
            # What lies below a setting is an argument of the class that it names.
            if flag.rstrip("+") not in known and not flag.startswith(tuple(f"{k}." for k in keys)):
                raise UserError(no_such_setting(flag, keys, parser.prog)) from None
        raise UserError(place + _shorten(str(error), parser) + _quoting(error, arguments)) from None


def _quoting(error: ArgumentError, arguments: list[str]) -> str:
    """For a value with spaces, which the shell has split into words."""
    stray = str(error).partition("nrecognized arguments: ")[2].split()
    line = "\0".join(arguments)
    for flag, value in re.findall(r"(--[\w.]+)[=\0]((?:[^\s\0-][^\s\0]*(?:\0|$)){2,})", line):
        if (words := value.strip("\0").split("\0"))[-1] in stray:
            whole = quoted(scrubbed(" ".join(words)))
            return f"\nA value with spaces needs quotes: {flag} {whole}"
    return ""


def _shorten(message: str, parser: ArgumentParser) -> str:
    lines = [line.strip() for line in message.splitlines() if line.strip()]
    if len(lines) > 4:  # each member of a union has had its say
        reasons = (line[2:].rpartition("class: ")[2] for line in lines if line.startswith("- "))
        kept = (
            reason.partition(". Got value")[0] for reason in reasons if "NoneType" not in reason
        )
        given = [line for line in lines if line.startswith("Given value:") and "(" not in line]
        lines = [lines[0], *(f"{reason.rstrip('.')}." for reason in kept), *given[-1:]]
    text = " ".join(lines).replace("Parser key", "Wrong value for").replace("typing.", "")
    return f"{text[:500]}\nSee {parser.prog} --help."
