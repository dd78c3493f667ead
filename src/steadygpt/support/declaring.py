"""What `settings.py` declares a setting with, and checking values against that."""

import math
from collections.abc import Callable, Mapping
from dataclasses import Field, dataclass, field, fields
from enum import Enum, auto
from functools import partial
from typing import Any, Literal, NamedTuple, get_args, get_origin

from steadygpt.errors import UserError
from steadygpt.support.limits import check_limits


class Decides(Enum):
    """What a setting decides. `compare` lists the likeliest causes of a difference first."""

    NETWORK = auto()
    SPLIT = auto()
    TOKENIZER = auto()
    BATCHES = auto()
    RECIPE = auto()
    NOTHING = auto()  # a place, a wish whose outcome is recorded, or how the run is shown


class OnResume(Enum):
    """What another value does to a stored run, and whether `--auto_resume` still takes that run."""

    FIXED = auto()  # refused, since it fixes the weights, the optimizer's state or the tokens
    APPLIES = auto()  # it applies, and makes another experiment
    CHECKED = auto()  # it applies if the tokens and a step's size stay as they were
    FREE = auto()  # it applies, and is the same experiment
    NOT_KEPT = auto()  # it was for one launch, so it is neither restored nor counted as changed


class Unless(NamedTuple):
    """A case in which a setting has no effect. `holds` gets every setting by its dotted key."""

    reason: str
    holds: Callable[[Mapping[str, Any]], object]


@dataclass(frozen=True)
class Rule:
    decides: Decides = Decides.RECIPE
    resume: OnResume = OnResume.APPLIES
    unless: tuple[Unless, ...] = ()
    least: float | None = None
    above: float | None = None
    below: float | None = None
    most: float | None = None
    is_from_text: bool = False  # null leaves it to the text, and the run stores the outcome
    limit: int | None = None  # for a size, far above real use

    def check(self, key: str, value: Any) -> None:
        if isinstance(value, list | tuple):
            for each in value:
                self.check(key, each)
        if not isinstance(value, int | float):
            return
        bounds = {}  # each is written so that NaN is refused too
        if self.least is not None:
            bounds[f"of {self.least} or more"] = value >= self.least
        if self.above is not None:
            bounds[f"above {self.above}"] = value > self.above
        if self.below is not None:
            bounds["that is finite" if self.below == math.inf else f"below {self.below}"] = (
                value < self.below
            )
        if self.most is not None:
            bounds[f"at most {self.most}"] = value <= self.most
        if not all(bounds.values()):
            raise UserError(f"{key} is {value}. Set it to a number {' and '.join(bounds)}.")
        check_limits("", {key: value}, {key.rpartition(".")[2]: self.limit} if self.limit else {})


def setting(default: Any, *unless: Unless, is_hashed: bool = True, **rule: Any) -> Any:
    """A dataclass field with a `Rule`. The string below the field is its help."""
    return field(default=default, hash=is_hashed, metadata={"rule": Rule(unless=unless, **rule)})


# The usual rules. A plain `setting` may change when a run is resumed.
fixed_setting = partial(setting, resume=OnResume.FIXED)
free_setting = partial(setting, resume=OnResume.FREE)
network_setting = partial(setting, decides=Decides.NETWORK, resume=OnResume.FIXED)
source_setting = partial(setting, decides=Decides.NOTHING, resume=OnResume.CHECKED)
text_setting = partial(setting, decides=Decides.SPLIT)
tokenizer_setting = partial(setting, decides=Decides.TOKENIZER, resume=OnResume.FIXED)
order_setting = partial(setting, decides=Decides.BATCHES, resume=OnResume.FIXED)
batch_setting = partial(setting, decides=Decides.BATCHES, resume=OnResume.CHECKED)


def rule_of(declared: "Field[Any]") -> Rule:
    return declared.metadata.get("rule", Rule())


def check_values(group: str, settings: Any) -> None:
    """Each field of a dataclass, against its rule and any names that its type lists."""
    for declared in fields(settings):
        key, value = f"{group}.{declared.name}", getattr(settings, declared.name)
        rule_of(declared).check(key, value)
        if isinstance(value, str) and (names := _names_in(declared.type)) and value not in names:
            raise UserError(f"{key} is {value}. Choose from: {', '.join(names)}.")


def _names_in(hint: Any) -> list[str]:
    if get_origin(hint) is Literal:
        return list(get_args(hint))
    return list(dict.fromkeys(name for part in get_args(hint) for name in _names_in(part)))
