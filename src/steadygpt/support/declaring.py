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
    """All that is declared of one setting, apart from its type, its default and its help."""

    decides: Decides = Decides.RECIPE
    resume: OnResume = OnResume.APPLIES
    unless: tuple[Unless, ...] = ()
    # The bounds of a number: least <= value <= most, and above < value < below.
    least: float | None = None
    above: float | None = None
    below: float | None = None
    most: float | None = None
    is_from_text: bool = False  # null leaves it to the text, and the run stores the outcome
    limit: int | None = None  # for a size, far above real use

    def check(self, key: str, value: Any) -> None:
        """Refuse a number, also in a list, that is out of bounds or so large that it is a typo."""
        if isinstance(value, list | tuple):
            for item in value:
                self.check(key, item)
        if not isinstance(value, int | float):
            return
        bounds = self._bounds_met_by(value)  # like {"above 0": True, "at most 1": False}
        if not all(bounds.values()):
            raise UserError(f"{key} is {value}. Set it to a number {' and '.join(bounds)}.")
        # Catch typos like extra zeros.
        name = key.rpartition(".")[2]
        check_limits("", {key: value}, limits={name: self.limit} if self.limit else {})

    def _bounds_met_by(self, value: float) -> dict[str, bool]:
        """Return each bound in words, and whether the value meets it. NaN meets none."""
        bounds = {}
        if self.least is not None:
            bounds[f"of {self.least} or more"] = value >= self.least
        if self.above is not None:
            bounds[f"above {self.above}"] = value > self.above
        if self.below is not None:
            words = "that is finite" if self.below == math.inf else f"below {self.below}"
            bounds[words] = value < self.below
        if self.most is not None:
            bounds[f"at most {self.most}"] = value <= self.most
        return bounds


def setting(default: Any, *unless: Unless, is_hashed: bool = True, **rule: Any) -> Any:
    """Return a dataclass field with a `Rule`. The string below the field is its help.

    `unless` lists the conditions under which the setting has no effect. The other keywords go to
    `Rule`, like `least=1`. Pass `is_hashed=False` if the value may be a list or a dict, so that the
    dataclass stays hashable.
    """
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
    """Return a dataclass field's rule. One that is not a `setting` has the default rule."""
    return declared.metadata.get("rule", Rule())


def check_values(group: str, settings: Any) -> None:
    """Check each field of a group, like "model", against its rule and its type's choices."""
    for declared in fields(settings):
        key = f"{group}.{declared.name}"
        value = getattr(settings, declared.name)
        rule_of(declared).check(key, value)
        if isinstance(value, str):
            choices = _choices_in(declared.type)
            if choices and value not in choices:
                raise UserError(f"{key} is {value}. Choose from: {', '.join(choices)}.")


def _choices_in(hint: Any) -> list[str]:
    """Return the values of each `Literal` in a type, like ["auto"] for `int | Literal["auto"]`."""
    if get_origin(hint) is Literal:
        return list(get_args(hint))
    choices = []
    for member in get_args(hint):
        choices += _choices_in(member)
    return list(dict.fromkeys(choices))  # without repeats
