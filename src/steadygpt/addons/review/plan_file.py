"""Reading anyone's plan from the keys and values of a short YAML file."""

import difflib
import re
from collections.abc import Callable
from dataclasses import fields
from itertools import takewhile
from typing import Any, get_args

from steadygpt.addons.review.checks import CHECKS
from steadygpt.addons.review.plan import Plan
from steadygpt.errors import UserError
from steadygpt.support.display import amount

KEYS = {
    field.name: get_args(field.type)[0]
    for field in takewhile(lambda field: field.name != "reasons", fields(Plan))
}
PRECISIONS = {
    "fp32": "32 fp32 float32 tf32",
    "bf16": "bf16 bfloat16",
    "fp16": "16 fp16 float16 half",
}
_MAY_BE_ZERO = (
    *("zero_stage", "gradient_clip", "warmup_steps", "val_overlap", "patience"),
    *("checkpoints_kept", "validate_every", "val_tokens", "test_tokens"),
)
_AT_MOST = {"zero_stage": 3, "utilization": 1, "val_overlap": 1}
_OFF = ("false", "no", "none", "off", "0")
_NO = re.compile(r"(false|no?|none|off|0|never|disabled|not (yet|used|done))\.?")
# A method's name says yes, unless something near it takes that back.
_YES = re.compile(
    r"(true|y|yes|on|1|enabled)\.?$|.*\b(dynamic|static|auto|exact|near|fuzzy|min-?hash|simhash|lsh"
    r"|semantic|semdedup|suffix|bloom|url|hash|classifier|fasttext|heuristics?|perplexity|rules"
    r"|gopher|c4|full|selective|flash|fa[234]|sdpa|fp32)"
)
_DOUBT = re.compile(r"\b(no|not|without|never|off|maybe|later|planned|todo|tbd|disabled)\b|n't|\?")


def precision_name(typed: object) -> str:
    """Also from Lightning's names, like 16-mixed."""
    words = set(re.split("[-_ ]", str(typed).lower())) - {"mixed", "true"}
    for name, spellings in PRECISIONS.items():
        if words and words <= set(spellings.split()):
            return name
    raise ValueError(typed)


def _number(key: str, typed: object) -> float:
    text = str(typed).lower().strip()
    if key in _MAY_BE_ZERO and text in _OFF:
        return 0
    text = text.removesuffix("gb") if key.endswith("_gb") else text
    value = amount(text[:-1]) / 100 if text.endswith("%") else amount(text)
    is_in_range = (value or key in _MAY_BE_ZERO) and value <= _AT_MOST.get(key, 1e24)
    if not is_in_range or (KEYS[key] is int and value != int(value)):
        raise ValueError(typed)
    return KEYS[key](value)


def _yes_or_no(typed: object) -> bool:
    text = str(typed).lower().strip()
    if _NO.fullmatch(text):
        return False
    if _YES.match(text) and not _DOUBT.search(text):
        return True
    raise ValueError(typed)


def _sources(typed: Any) -> dict[str, float | None]:
    if isinstance(typed, dict):
        shares = {str(name): str(share).removesuffix("%") for name, share in typed.items()}
        return {name: None if share == "None" else amount(share) for name, share in shares.items()}
    names = typed if isinstance(typed, list) else [typed]
    if any(isinstance(name, dict | list) for name in names):
        raise ValueError(typed)
    return dict.fromkeys(map(str, names))


def _reader(key: str) -> tuple[Callable[[Any], Any], str]:
    """How the key's value is read, and what it should look like."""
    if key == "sources":
        return _sources, "names with their shares, like {web: 0.8, code: 0.2}"
    if key == "precision":
        return precision_name, "fp32, bf16 or fp16"
    if KEYS[key] is bool:
        return _yes_or_no, "true or false"
    if KEYS[key] is str:
        return str, "text"
    if key in _AT_MOST:
        return lambda typed: _number(key, typed), f"a number up to {_AT_MOST[key]}"
    kind = "a whole number, like 8" if KEYS[key] is int else "a number, like 1.5, 50B or 5e10"
    return lambda typed: _number(key, typed), kind


def _no_such(key: str, known: list[str], place: str) -> UserError:
    similar = difflib.get_close_matches(key, known, n=1)
    hint = f"Did you mean {similar[0]}?" if similar else f"The keys are: {', '.join(known)}."
    return UserError(f"{place} has no key {key}. {hint}")


def read_value(key: str, typed: Any, place: str) -> Any:
    read, expected = _reader(key)
    try:
        if isinstance(typed, dict | list) and key not in ("sources", "total_cost"):
            raise ValueError(typed)
        return read(typed)
    except ValueError:
        raise UserError(f"{place}{key} is {str(typed)[:80]}. Give {expected}.") from None


def plan_from(stated: dict[Any, Any], name: str) -> Plan:
    if any(isinstance(stated.get(group), dict) for group in ("model", "trainer")):
        raise UserError(f"{name} is a config, not a plan. Pass it as --config.")
    plan, under_plan = Plan(), stated.get("plan") or {}
    if not isinstance(under_plan, dict):
        raise UserError(f"{name}: under plan, give each check's name and the reason for it.")
    for key, reason in under_plan.items():
        if key not in CHECKS:
            raise _no_such(str(key), list(CHECKS), f"{name}: plan")
        plan.reasons[key] = "" if str(reason).lower() in _OFF else str(reason)
    for key, typed in stated.items():
        if re.fullmatch("(total_)?(cost|budget)(_[a-z]+)?", str(key)):
            key = "total_cost"
            if plan.total_cost:
                raise UserError(f"{name}: the cost is given twice. Keep one.")
        if key not in KEYS and key != "plan":
            raise _no_such(str(key), list(KEYS), f"{name}: a plan")
        if key != "plan" and typed is not None:
            setattr(plan, key, read_value(key, typed, f"{name}: "))
    if str(stated.get("precision")).endswith("-true") and plan.master_weights is None:
        plan.master_weights = False
    return plan
