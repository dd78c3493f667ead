"""Saying in a sentence or two what a parser has refused, and what the user may have meant."""

import difflib
import re
from itertools import pairwise

from jsonargparse import ArgumentError, ArgumentParser

from steadygpt import seams
from steadygpt.cli.parsing import known_keys
from steadygpt.seams.shipped import deleted_addon_of
from steadygpt.support.display import quoted
from steadygpt.support.places import scrubbed

_MOST_LINES_OF_ONE_TYPE = 4  # a longer complaint is about a union of types
_MOST_CHARS = 500
# A flag, and two or more words after it that are no flags, in arguments that are joined by \0:
# `--sample.prompt\0Once\0upon`.
_FLAG_WITH_SEVERAL_WORDS = re.compile(r"(--[\w.]+)[=\0]((?:[^\s\0-][^\s\0]*(?:\0|$)){2,})")


def explain(error: ArgumentError, parser: ArgumentParser, arguments: list[str], place: str) -> str:
    """Return the message for a parser's error: an unknown flag if there is one, or a bad value.

    `place` begins the message about a bad value, like "my.yaml: ".
    """
    keys = known_keys(parser)
    unknown_flag = _first_unknown_flag(arguments, keys)
    if unknown_flag is not None:
        return no_such_setting(unknown_flag, keys, parser.prog)
    complaint = _shortened(str(error))
    return f"{place}{complaint}\nSee {parser.prog} --help.{_hint_on_quotes(error, arguments)}"


def no_such_setting(key: str, keys: list[str], prog: str) -> str:
    """Say that a key is none of `keys`, with the nearest of them or the add-on that it needs.

    `prog` is the command, like "steadygpt fit".
    """
    addon = deleted_addon_of(key)
    if addon:  # a key without a dot is an option, which is shown as a flag: `--budget`
        return str(seams.refusal(addon, key if "." in key else f"--{key}"))
    similar = _similar_keys(key, keys)
    hint = f"Did you mean {' or '.join(similar)}?" if similar else f"See {prog} --help."
    return f"There is no setting {key}. {hint}"


def _similar_keys(key: str, keys: list[str]) -> list[str]:
    """Return the keys or groups that an unknown key most likely stands for."""
    groups = sorted({known.partition(".")[0] for known in keys if "." in known})
    candidates = keys + groups
    group, _, name = key.rpartition(".")
    name = name.replace("-", "_").lower()

    # The right name in the wrong group: `model.batch_size` for `data.batch_size`.
    same_name = [known for known in candidates if known.rpartition(".")[2] == name]
    if same_name:
        return same_name
    # The end of a longer name: `model.lr` for `model.peak_lr`.
    in_group = [known for known in candidates if known.startswith(group)]
    longer_names = [known for known in in_group if known.endswith(f"_{name}")]
    if longer_names:
        return longer_names[:3]
    return difflib.get_close_matches(key, candidates, n=2, cutoff=0.7)


def _first_unknown_flag(arguments: list[str], keys: list[str]) -> str | None:
    """Return the first flag, without its dashes, that is neither a key nor a group of keys."""
    groups = {key.partition(".")[0] for key in keys}
    known = {*keys, *groups, "help", "print_config"}
    # A flag below a setting, like `--model.optimizer.momentum`, is an argument of a class.
    class_prefixes = tuple(f"{key}." for key in keys)
    flags = [word[2:].partition("=")[0] for word in arguments if word.startswith("--")]
    for flag in flags:
        is_known = flag.rstrip("+") in known  # `--key+` appends to a list
        if not is_known and not flag.startswith(class_prefixes):
            return flag
    return None


def _shortened(complaint: str) -> str:
    """Put jsonargparse's complaint about a value on one line, in plainer words."""
    lines = [line.strip() for line in complaint.splitlines() if line.strip()]
    if len(lines) > _MOST_LINES_OF_ONE_TYPE:  # the setting takes several types, each with its error
        lines = _gist_of_union_complaint(lines)
    text = " ".join(lines).replace("Parser key", "Wrong value for").replace("typing.", "")
    return text[:_MOST_CHARS]


def _gist_of_union_complaint(lines: list[str]) -> list[str]:
    """Shorten jsonargparse's complaint about a value that fits no type of a union.

    It has a line that begins with "- " for each type, and repeats the value many times. Keep the
    heading, each type's reason, and the value once.
    """
    reasons = []
    for line, next_line in pairwise([*lines, ""]):
        if not line.startswith("- "):
            continue
        if line.endswith(":"):  # a class is named, and the next line says what is wrong with it
            line = f"{line} {next_line}"
        reason = line.removeprefix("- ").rpartition("class: ")[2]  # what follows any "class: "
        if "NoneType" in reason:  # "the value is not null" would help nobody
            continue
        reason_without_value = reason.partition(". Got value")[0]
        reasons.append(reason_without_value.rstrip(".") + ".")
    heading = lines[0]
    # A value with a parenthesis, like the parser's own `Namespace(...)`, is not shown.
    value_lines = [line for line in lines if line.startswith("Given value:") and "(" not in line]
    return [heading, *reasons, *value_lines[-1:]]


def _hint_on_quotes(error: ArgumentError, arguments: list[str]) -> str:
    """Show how to quote a value with spaces, if the shell has split one into stray words.

    Return "" if that is not what the error is about.
    """
    # The first letter of "unrecognized" is left out, since it may be a capital or not.
    stray_words = str(error).partition("nrecognized arguments: ")[2].split()
    # Look for a flag with several words after it, like `--sample.prompt Once upon`. The arguments
    # are joined by \0 for the regex, since no argument can contain that character.
    for flag, joined_words in _FLAG_WITH_SEVERAL_WORDS.findall("\0".join(arguments)):
        words = joined_words.strip("\0").split("\0")
        if words[-1] in stray_words:
            whole_value = quoted(scrubbed(" ".join(words)))
            return f"\nA value with spaces needs quotes: {flag} {whole_value}"
    return ""
