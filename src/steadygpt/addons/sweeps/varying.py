"""`--vary KEY=A,B`: its values, their combinations, and the arguments that each gives to `fit`.

A varied setting may name a class, as in `model.optimizer=adamw,torch.optim.SGD`. A key below it,
like `model.optimizer.momentum`, is then an *argument* of that class. The argument is *unused* in a
combination whose value is no class.
"""

import json
import os
import re
from contextlib import suppress
from itertools import pairwise, product

import yaml

from steadygpt.errors import UserError
from steadygpt.support.places import REMOVED, Place, is_secret, redacted, scrubbed

Combination = dict[str, str]  # one typed value for each varied setting, by its dotted key

NOT_FOR_A_SWEEP = ("ckpt_path", "auto_resume", "branch", "name", "print_config")
UNUSED = "n/a"  # the value of a class's argument, in a combination that has no such class
_SET_BY_THE_SWEEP = ("seed_everything", "trainer.default_root_dir")
_KEY = re.compile(r"[\w.+-]+")  # like model.peak_lr or trainer.callbacks+


# Reading --vary


def parse_varied(typed_options: list[str]) -> dict[str, list[str]]:
    """Turn options like "model.peak_lr=0.001,0.01" into the values of each key, or refuse them."""
    varied: dict[str, list[str]] = {}
    for option in typed_options:
        key, _, listed_values = option.partition("=")
        key = key.strip().lstrip("-")
        values = _split_values(listed_values)
        if not (_KEY.fullmatch(key) and values):
            raise UserError(
                f"--vary {redacted(key)} names no values. Write it like model.peak_lr=0.001,0.01."
            )
        if key in varied or len(set(values)) < len(values):
            raise UserError(f"--vary has {key}, or one of its values, twice. Give each once.")
        if key in _SET_BY_THE_SWEEP or key in NOT_FOR_A_SWEEP:
            raise UserError(f"A sweep sets {key} itself. For more seeds, use --seeds.")
        _refuse_comma_in_secret(key, values)
        varied[key] = values
    return varied


def _split_values(listed: str) -> list[str]:
    """Split at the commas outside brackets, so that [0.9,0.95],[0.8,0.95] gives two values."""
    values = [""]
    open_brackets = 0
    for character in listed:
        if character in "[{":
            open_brackets += 1
        elif character in "]}":
            open_brackets -= 1

        if character == "," and open_brackets <= 0:
            values.append("")
        else:
            values[-1] += character
    return [value.strip() for value in values if value.strip()]


def _refuse_comma_in_secret(key: str, values: list[str]) -> None:
    """Refuse two values that may be one URL, cut at a comma inside its password or query.

    `--vary` splits at commas, so `https://me:pass,word@host` becomes two values. Nothing would
    recognize `word@host` as part of a password, and the report would show it.
    """
    for value, next_value in pairwise(values):
        # `Place` parses a path or a URL. Refuse if the two, rejoined, make a URL with a password or
        # a query, unless the second is itself a URL or an existing path.
        next_is_url_or_path = Place(next_value).scheme or os.path.exists(next_value)
        if Place(f"{value},{next_value}").has_secrets and not next_is_url_or_path:
            raise UserError(
                f"--vary {key} has a comma that may be part of a URL's password or query. "
                "If it is, write it as %2C. If not, put the URLs last."
            )


# Showing values


def display_names(key: str, values: list[str]) -> dict[str, str]:
    """Map each value to how it is shown. Values that differ only in their secrets are numbered."""
    public_values = [without_secrets(key, value) for value in values]
    names = {}
    for index, (value, public) in enumerate(zip(values, public_values, strict=True)):
        if public_values.count(public) == 1:
            names[value] = public
        else:
            # The first of the equal values is #1, the second #2, and so on.
            number = public_values[: index + 1].count(public)
            names[value] = f"{public} #{number}"
    return names


def without_secrets(key: str, typed: str) -> str:
    """Return a setting's value, as the user typed it, without any token, password or signature."""
    if is_secret(_last_word(key), typed):
        return REMOVED
    is_list_or_mapping = typed.startswith(("[", "{"))
    if is_list_or_mapping:
        with suppress(yaml.YAMLError):  # if `safe_load` fails, it is treated as plain text below
            value = yaml.safe_load(typed)
            public_value = scrubbed(value)
            if public_value != value:  # without a secret, it keeps the spelling that was typed
                return json.dumps(public_value, default=str)
    # `saved` strips the password and query if the value is a URL, and `redacted` does so for any
    # URLs inside it.
    return redacted(Place(typed).saved)


def label_of(combination: Combination) -> str:
    """Name a combination for people, like "peak_lr 0.01, n_layers 4"."""
    used = {key: value for key, value in combination.items() if value != UNUSED}
    return ", ".join(f"{_last_word(key)} {value}" for key, value in used.items())


def folder_name_of(combination: Combination) -> str:
    """Name a combination for a folder, like "peak_lr=0.01_n_layers=4", in at most 80 characters."""
    name = "_".join(f"{_last_word(key)}={value}" for key, value in combination.items())
    return re.sub(r"[^\w=.+-]", "", name)[:80]  # drops slashes, spaces, brackets and the like


def _last_word(dotted_key: str) -> str:
    return dotted_key.rpartition(".")[2]


# Combining values


def combinations_of(varied: dict[str, list[str]]) -> list[Combination]:
    """List every combination of the values, without those that would train the same run twice.

    For example, the values of model.optimizer.momentum make no difference to adamw. Such an
    argument gets the value `UNUSED`, and the combinations that are then equal count once.
    """
    combination_by_values = {}
    for values in product(*varied.values()):
        combination = dict(zip(varied, values, strict=True))
        unused_keys = [key for key in combination if _is_unused_argument(key, combination)]
        combination |= dict.fromkeys(unused_keys, UNUSED)
        combination_by_values[tuple(combination.values())] = combination
    return list(combination_by_values.values())


def arguments_for(
    combination: Combination, fit_arguments: list[str], all_combinations: list[Combination]
) -> list[str]:
    """Return the arguments of `fit` for one combination: the shared ones, and its own values.

    Take `--vary model.optimizer=adamw,torch.optim.SGD` with `--model.optimizer.momentum 0.9`. For
    SGD the momentum goes last, since the parser needs a class before that class's arguments. For
    adamw it is left out. A flag that none of `all_combinations` can use is refused.
    """
    varied_flags = [f"--{key}={value}" for key, value in combination.items()]
    plain_settings = []
    class_arguments = []
    for words in _grouped_by_flag([*fit_arguments, *varied_flags]):
        key = words[0][2:].partition("=")[0]  # from --KEY or --KEY=VALUE
        if all(_is_unused_argument(key, other) for other in all_combinations):
            raise UserError(f"No group of this sweep has a class that takes {key}. Leave it out.")
        # Like model.optimizer.momentum, if model.optimizer is varied.
        is_below_varied_setting = bool(_varied_parent_value(key, combination))
        if not is_below_varied_setting:
            plain_settings += words
        elif not _is_unused_argument(key, combination):
            class_arguments += words
    return plain_settings + class_arguments


def _grouped_by_flag(words: list[str]) -> list[list[str]]:
    """Put each flag together with its values: --a 1 --b=2 gives [--a, 1] and [--b=2]."""
    groups: list[list[str]] = []
    for word in words:
        if word.startswith("--") or not groups:
            groups.append([])
        groups[-1].append(word)
    return groups


def _varied_parent_value(key: str, combination: Combination) -> str | None:
    """Return the value of the varied setting that `key` is an argument of, if there is one.

    For the key model.network.scale, that is the value of model.network.
    """
    for varied_key, value in combination.items():
        if key.startswith(f"{varied_key}."):
            return value
    return None


def _is_unused_argument(key: str, combination: Combination) -> bool:
    """Tell whether `key` is an argument of a varied setting whose value here takes no arguments.

    For example, `model.optimizer.momentum` is unused where `model.optimizer` is `adamw`, and used
    where it is `torch.optim.SGD`. Only a class takes arguments.
    """
    parent_value = _varied_parent_value(key, combination)
    if not parent_value:
        return False
    parent_is_class = "." in parent_value  # a dotted path, unlike the built-in `adamw` or `null`
    return not parent_is_class
