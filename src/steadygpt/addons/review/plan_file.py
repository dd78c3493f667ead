"""Reading anyone's plan from a short YAML file, with its values as people type them."""

import difflib
import re
from contextlib import suppress
from dataclasses import fields
from datetime import date
from typing import Any, get_args

import yaml

from steadygpt.addons.review.checks import CHECKS
from steadygpt.addons.review.plan import Plan
from steadygpt.cli.config_files import read_mapping
from steadygpt.errors import UserError
from steadygpt.support import files
from steadygpt.support.display import amount


def _keys_of_a_plan_file() -> dict[str, Any]:
    """Return the fields of `Plan` above `reasons`, each with its type: int for `int | None`.

    Those are the keys that a plan file may state. The later fields are filled in from a config.
    """
    keys = {}
    for field in fields(Plan):
        if field.name == "reasons":
            break
        stated_type, _none = get_args(field.type)
        keys[field.name] = stated_type
    return keys


KEYS = _keys_of_a_plan_file()

# Any other number must be above zero.
_MAY_BE_ZERO = (
    "zero_stage",
    "gradient_clip",
    "warmup_steps",
    "val_overlap",
    "patience",
    "checkpoints_kept",
    "validate_every",
    "val_tokens",
    "test_tokens",
)
_AT_MOST = {"zero_stage": 3, "utilization": 1, "val_overlap": 1}
_LARGEST_NUMBER = 1e24
_WORDS_FOR_OFF = ("false", "no", "none", "off", "0")
_PRECISION_SPELLINGS = {
    "fp32": {"32", "fp32", "float32", "tf32"},
    "bf16": {"bf16", "bfloat16"},
    "fp16": {"16", "fp16", "float16", "half"},
}

# Like "cost", "total_budget" or "cost_usd"
_COST_KEY = re.compile("(total_)?(cost|budget)(_[a-z]+)?")
# Like "no" or "not yet."
_MEANS_NO = re.compile(r"(false|no?|none|off|0|never|disabled|not (yet|used|done))\.?")
# Like "yes", or the name of a method, as in "dedup: MinHash at 0.8"
_MEANS_YES = re.compile(
    r"(true|y|yes|on|1|enabled)\.?$|.*\b(dynamic|static|auto|exact|near|fuzzy|min-?hash|simhash|lsh"
    r"|semantic|semdedup|suffix|bloom|url|hash|classifier|fasttext|heuristics?|perplexity|rules"
    r"|gopher|c4|full|selective|flash|fa[234]|sdpa|fp32)"
)
# A word that takes a yes back, as in "MinHash, maybe later"
_DOUBT = re.compile(r"\b(no|not|without|never|off|maybe|later|planned|todo|tbd|disabled)\b|n't|\?")


# The file


def read_plan_file(name: str) -> Plan:
    """Read the plan in a file, and refuse any key or value that is not understood."""
    if not files.locate(name).is_file():
        raise UserError(
            f"There is no plan file {name}. docs/addons/review.md shows how to write one."
        )
    mapping = read_mapping(name)  # as YAML nodes, which still have the text that was typed
    stated = _as_typed(mapping, name) if mapping else {}
    if any(isinstance(stated.get(group), dict) for group in ("model", "trainer")):
        raise UserError(f"{name} is a config, not a plan. Pass it as --config.")

    # The section `plan:` holds the user's reasons for waiving checks. Every other key is a fact.
    plan = Plan(reasons=_read_reasons(stated.pop("plan", None) or {}, name))
    for key, raw_value in stated.items():
        if _COST_KEY.fullmatch(str(key)):  # the cost may go by several names
            key = "total_cost"
            if plan.total_cost:
                raise UserError(f"{name}: the cost is given twice. Keep one.")
        if key not in KEYS:
            raise _unknown_key(str(key), list(KEYS), f"{name}: a plan")
        if raw_value is not None:
            setattr(plan, key, read_value(key, raw_value, f"{name}: "))
    # Lightning's names, like bf16-true, also say that there is no fp32 copy of the weights.
    if str(stated.get("precision")).endswith("-true") and plan.master_weights is None:
        plan.master_weights = False
    return plan


def _as_typed(node: yaml.Node, file_name: str) -> Any:
    """Turn YAML nodes into dicts and lists, with each value as the text that was typed.

    YAML itself would read 010 as 8, and 1:30 as 90.
    """
    if isinstance(node, yaml.MappingNode):
        # Apply YAML's merge key, `<<:`. A malformed merge is left to the checks of keys and values.
        with suppress(yaml.YAMLError):
            yaml.constructor.SafeConstructor().flatten_mapping(node)
        return {key.value: _as_typed(value, file_name) for key, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return [_as_typed(item, file_name) for item in node.value]

    kind = node.tag.rpartition(":")[2]  # "int" of "tag:yaml.org,2002:int"
    if kind == "null":
        return None
    if kind in ("str", "bool", "int", "float"):
        return node.value
    # YAML takes 2024-02-29 for a date, but here it may be the name of a source of text.
    if kind == "timestamp" and _begins_with_date(node.value):
        return node.value
    problem = "not a valid date" if kind == "timestamp" else "not plain YAML"
    raise UserError(
        f"{file_name}, line {node.start_mark.line + 1}: {node.value[:40]} is {problem}. "
        "If it is meant as text, put it in quotes."
    )


def _begins_with_date(text: str) -> bool:
    """Tell whether the text begins with a day that exists, like 2024-02-29."""
    try:
        date.fromisoformat(text[:10])
    except ValueError:
        return False
    return True


def _read_reasons(stated: Any, file_name: str) -> dict[str, str]:
    """Read the `plan:` section, which maps a check's name to the user's reason for waiving it."""
    if not isinstance(stated, dict):
        raise UserError(f"{file_name}: under plan, give each check's name and the reason for it.")
    reasons = {}
    for check, reason in stated.items():
        if check not in CHECKS:
            raise _unknown_key(str(check), CHECKS, f"{file_name}: plan")
        if str(reason).lower() not in _WORDS_FOR_OFF:  # "false" or "none" is no reason
            reasons[check] = str(reason)
    return reasons


def _unknown_key(key: str, known_keys: list[str], section: str) -> UserError:
    """Build the error for an unknown key. It suggests the closest known key, or lists them all."""
    similar = difflib.get_close_matches(key, known_keys, n=1)
    hint = f"Did you mean {similar[0]}?" if similar else f"The keys are: {', '.join(known_keys)}."
    return UserError(f"{section} has no key {key}. {hint}")


# Its values. Each `_parse` function raises ValueError for what it does not understand.


def read_value(key: str, typed: Any, place: str) -> Any:
    """Convert the value that the user typed for a plan's key to that key's type.

    `place` begins the error message and says where the value stood, like "plan." or "my.yaml: ".
    """
    try:
        return _parse_value(key, typed)
    except ValueError:
        raise UserError(f"{place}{key} is {str(typed)[:80]}. Give {_expected_form(key)}.") from None


def _parse_value(key: str, typed: Any) -> Any:
    """Parse what the user `typed` (text, list or dict) as the key's type, which is `KEYS[key]`."""
    if key == "sources":
        return _parse_sources(typed)
    # Any other key takes a single value. The cost is only printed back, so it may be anything.
    if isinstance(typed, dict | list) and key != "total_cost":
        raise ValueError(typed)
    if key == "precision":
        return _parse_precision(typed)
    if KEYS[key] is bool:
        return _parse_yes_or_no(typed)
    if KEYS[key] is str:
        return str(typed)
    return _parse_number(key, typed)


def _expected_form(key: str) -> str:
    """Describe what a key's value should look like, for a refusal."""
    if key == "sources":
        return "names with their shares, like {web: 0.8, code: 0.2}"
    if key == "precision":
        return "fp32, bf16 or fp16"
    if key in _AT_MOST:
        return f"a number up to {_AT_MOST[key]}"
    forms = {
        bool: "true or false",
        str: "text",
        int: "a whole number, like 8",
        float: "a number, like 1.5, 50B or 5e10",
    }
    return forms[KEYS[key]]


def _parse_sources(typed: Any) -> dict[str, float | None]:
    """Return each source of text with its share of the mix, or None where no share is given.

    The user may type one name, a list of names, or a mapping from names to shares.
    """
    if not isinstance(typed, dict):
        names = typed if isinstance(typed, list) else [typed]
        if any(isinstance(name, dict | list) for name in names):
            raise ValueError(typed)
        return {str(name): None for name in names}
    shares: dict[str, float | None] = {}
    for name, share in typed.items():
        # Shares are relative to their sum, so 80% may be read as 80. A share that was left blank
        # arrives as None, which `str` turns into "None".
        text = str(share).removesuffix("%")
        shares[str(name)] = None if text == "None" else amount(text)
    return shares


def _parse_precision(typed: object) -> str:
    """Return fp32, bf16 or fp16, also for spellings like "float16" or Lightning's "16-mixed"."""
    words = set(re.split("[-_ ]", str(typed).lower())) - {"mixed", "true"}
    for name, spellings in _PRECISION_SPELLINGS.items():
        if words and words.issubset(spellings):
            return name
    raise ValueError(typed)


def _parse_yes_or_no(typed: object) -> bool:
    """Read a yes or a no, and raise ValueError for anything unclear.

    A method's name counts as yes, as in "dedup: MinHash". "MinHash, maybe later" is unclear.
    """
    text = str(typed).lower().strip()
    if _MEANS_NO.fullmatch(text):
        return False
    if _MEANS_YES.match(text) and not _DOUBT.search(text):
        return True
    raise ValueError(typed)


def _parse_number(key: str, typed: object) -> float:
    """Read a number like 50B, 40% or 80GB, and hold it to its key's range and type."""
    text = str(typed).lower().strip()
    if key in _MAY_BE_ZERO and text in _WORDS_FOR_OFF:
        return 0
    if key.endswith("_gb"):
        text = text.removesuffix("gb")
    # `amount` reads suffixes like k, M and B, and raises ValueError for what is no number.
    value = amount(text[:-1]) / 100 if text.endswith("%") else amount(text)

    number_type = KEYS[key]
    if value == 0 and key not in _MAY_BE_ZERO:
        raise ValueError(typed)
    if value > _AT_MOST.get(key, _LARGEST_NUMBER):
        raise ValueError(typed)
    if number_type is int and value != int(value):
        raise ValueError(typed)
    return number_type(value)
