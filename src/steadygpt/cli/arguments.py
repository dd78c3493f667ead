"""Making a command of a typed function: its signature is the schema, its docstring the help."""

import inspect
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any, get_type_hints

from docstring_parser import parse as parse_docstring
from jsonargparse import ArgumentParser

from steadygpt.cli.parsing import PARSER_OPTIONS, note_repeats, short_errors
from steadygpt.support.display import Amount, amount
from steadygpt.support.limits import check_limits

# Text is taken as typed. As YAML, "yes" or "a: b" would turn into something else.
_TEXT_TYPES = (str, str | None)
_LIST_TYPES = (list[str], list[str] | None)
_AMOUNT_TYPES = (Amount, Amount | None)


class _AmountType:
    """Reads a number that may have a suffix, and names itself in the help."""

    def __call__(self, typed: object) -> float:
        return amount(typed)

    def __repr__(self) -> str:
        return "a number, like 25M or 2.5e7"


def call_with_arguments(
    function: Callable[..., None], name: str, arguments: list[str], has_limits: bool = True
) -> None:
    """Parse the arguments of the command `name`, and call its function with them.

    With `has_limits`, absurdly large numbers are refused. `cost` turns that off, since it only
    calculates.
    """
    parser = parser_for(function, name)
    with short_errors(parser, arguments):
        parsed = parser.parse_args(arguments).as_dict()
    # What was not given is left out, so that the function's own default holds.
    values = {key: value for key, value in parsed.items() if value is not None}
    if has_limits:
        check_limits("--", values)  # a message puts "--" before the name
    note_repeats(arguments, ["--text"])  # warns that `evaluate` reads only the last one
    # A parameter that is a dataclass was parsed as one flag for each field. Build it from those.
    for parameter, hint in get_type_hints(function).items():
        if _is_dataclass_type(hint):
            given_fields = [field.name for field in fields(hint) if field.name in values]
            field_values = {field: values.pop(field) for field in given_fields}
            values[parameter] = hint(**field_values)
    function(**values)


def parser_for(function: Callable[..., None], name: str) -> ArgumentParser:
    """Build the parser of the command `name` from its function's signature and docstring."""
    docstring = parse_docstring(function.__doc__ or "")
    parser = ArgumentParser(
        prog=f"steadygpt {name}",
        description=docstring.short_description,
        epilog=docstring.long_description,
        **PARSER_OPTIONS,
    )
    _add_parameters(parser, function)
    return parser


def _is_dataclass_type(hint: Any) -> bool:
    return isinstance(hint, type) and is_dataclass(hint)


def _add_parameters(parser: ArgumentParser, function: Callable[..., Any]) -> None:
    """Add an argument to the parser for each parameter of a function.

    A keyword-only parameter becomes a flag. So does each field of a parameter that is a dataclass,
    which lets several commands share a set of flags.
    """
    documented = parse_docstring(function.__doc__ or "").params
    help_texts = {entry.arg_name: entry.description for entry in documented}
    hints = get_type_hints(function)
    for name, parameter in inspect.signature(function).parameters.items():
        hint = hints[name]
        if _is_dataclass_type(hint):
            _add_parameters(parser, hint)
        # `function` is a dataclass in the recursive call above, and its parameters are its fields.
        elif parameter.kind is parameter.KEYWORD_ONLY or is_dataclass(function):
            options = _flag_options(hint, parameter.default)
            parser.add_argument(f"--{name}", help=help_texts[name], **options)
        else:
            options = _positional_options(hint, parameter.default)
            parser.add_argument(name, help=help_texts[name], **options)


def _flag_options(hint: Any, default: Any) -> dict[str, Any]:
    """Return the options of `add_argument` for a flag of this type and default."""
    options = _type_options(hint)
    if hint in _LIST_TYPES:
        options["action"] = "append"  # the flag is repeated for each item
    if default is inspect.Parameter.empty:
        options["required"] = True
    elif hint in _LIST_TYPES:
        options["default"] = None  # argparse would append to a default list, not replace it
    elif hint is not bool:  # `store_true` has its own default
        options["default"] = default
    return options


def _positional_options(hint: Any, default: Any) -> dict[str, Any]:
    """Return the options of `add_argument` for a positional argument of this type and default."""
    options = _type_options(hint)
    if default is not inspect.Parameter.empty:
        options["nargs"] = "?"
    elif hint in _LIST_TYPES:
        options["nargs"] = "+"
    return options


def _type_options(hint: Any) -> dict[str, Any]:
    """Return the options of `add_argument` that turn a typed word into a value of this type."""
    if hint is bool:
        return {"action": "store_true"}
    if hint in _TEXT_TYPES or hint in _LIST_TYPES:
        return {}  # with no type, the word stays as it was typed
    if hint in _AMOUNT_TYPES:
        return {"type": _AmountType()}
    return {"type": hint}
