"""A budget as the user types it, and the plan that is made for it."""

import re
from dataclasses import dataclass

from steadygpt.addons.budget.recipe import Recipe
from steadygpt.errors import UserError
from steadygpt.support import display

MOST_SECONDS = 366 * 86400
FEWEST_FLOPS = 1e9
MOST_FLOPS = 1e26

_WORDS = {"sec": 1, "second": 1, "min": 60, "minute": 60, "hr": 3600, "hour": 3600, "day": 86400}
_PLURALS = {f"{word}s": seconds for word, seconds in _WORDS.items()}
_LETTERS = {"s": 1, "m": 60, "h": 3600, "d": 86400}  # with no plural, since 5ms is no five minutes
_SECONDS_PER_UNIT = _WORDS | _PLURALS | _LETTERS
_UNITS_LONGEST_FIRST = "|".join(sorted(_SECONDS_PER_UNIT, key=len, reverse=True))
# A number with its unit of time: `90s`, `1.5hours`.
_TIME = re.compile(rf"(?P<count>\d+\.?\d*|\.\d+)(?P<unit>{_UNITS_LONGEST_FIRST})")
# A number of FLOPs, with or without that word: `2e15`, `3pflops`.
_FLOPS = re.compile(r"(?P<count>\d[\d_]*\.?\d*(?:e\+?\d{1,2})?)(?:(?P<prefix>[gtpe]?)flops?)?")
_FLOPS_PER_PREFIX = {"": 1, "g": 1e9, "t": 1e12, "p": 1e15, "e": 1e18}


@dataclass(frozen=True)
class Budget:
    """What a run may spend: either a time or a number of FLOPs."""

    seconds: float | None = None
    flops: float | None = None

    @classmethod
    def parse(cls, typed: str) -> "Budget":
        """Read a time like `1h30m` or FLOPs like `2e15`, or refuse what is neither."""
        text = re.sub(r"\s", "", str(typed).lower())
        leftover = _TIME.sub("", text)  # without the parts like `1h` and `30m`
        is_time = text and not leftover
        flops_match = _FLOPS.fullmatch(text)
        if is_time:
            parts = _TIME.findall(text)
            seconds = sum(float(count) * _SECONDS_PER_UNIT[unit] for count, unit in parts)
            if 1 <= seconds <= MOST_SECONDS:
                return cls(seconds=seconds)
        elif flops_match:
            count = float(flops_match["count"].replace("_", ""))
            flops = count * _FLOPS_PER_PREFIX[flops_match["prefix"] or ""]
            if FEWEST_FLOPS <= flops <= MOST_FLOPS:
                return cls(flops=flops)
        raise UserError(
            f"--budget is {str(typed)[:40]}. Give a time with its unit, like 90s, 5m or 1h30m, "
            f"from a second to a year, or from {FEWEST_FLOPS:g} to {MOST_FLOPS:g} FLOPs, "
            "like 2e15."
        )

    def __str__(self) -> str:
        return display.seconds(self.seconds) if self.seconds else f"{self.flops:.3g} FLOPs"


@dataclass
class BudgetPlan:
    """The settings that were chosen for a budget, and what `Pace` needs to keep to it."""

    budget: Budget
    recipe: Recipe
    validation_seconds: float = 0.0  # that one validation is expected to take
    # When training must end, by the command's stopwatch. None if the run's length is fixed.
    deadline: float | None = None

    def describe(self) -> str:
        """Return a table of the main choices with their reasons, and then any remarks."""
        recipe = self.recipe
        rows = [[key, display.as_typed(recipe[key]), why] for key, why in recipe.reasons.items()]
        remarks = [display.wrapped(remark) for remark in recipe.remarks]
        return "\n".join([f"{self.budget}, spent like this:", display.table([], rows), *remarks])
