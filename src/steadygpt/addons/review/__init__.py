"""`review`, `bench` and `cost`: whether a plan is sound, and what it will take."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from steadygpt.seams.addon import Addon, Command
from steadygpt.seams.callbacks import Row, SeesPlan
from steadygpt.support import display
from steadygpt.support.declaring import Decides, free_setting

if TYPE_CHECKING:
    from steadygpt.training.run import Run


_unstated = partial(free_setting, None, decides=Decides.NOTHING)


@dataclass(frozen=True)
class PlanSettings:
    """What review needs to know, and the reasons that it accepts"""

    is_in_long_help_only = True

    # Facts that no other group can state. A number may be typed as text, like 2.8B or 40%.
    gpu: str | None = _unstated()
    """Review the config for this GPU, like H100, in place of this machine."""
    devices_per_node: int | str | None = _unstated()
    """How many of them `trainer.devices: auto` will find."""
    device_memory_gb: float | str | None = _unstated()
    """Each device's memory, in place of what its name or this machine tells."""
    utilization: float | str | None = _unstated()
    """The share of the GPU's peak that you expect, like 0.4."""
    hours_between_failures: float | str | None = _unstated()
    """The usual time between two failures or pre-emptions of the job."""
    unique_tokens: float | str | None = _unstated()
    """The corpus's size in tokens, if it is not on this machine."""

    # One reason for each check in `checks.py`.
    data: str | None = _unstated()
    """Your reason for departing from the `data` check."""
    dedup: str | None = _unstated()
    """Your reason for departing from the `dedup` check."""
    tokenizer: str | None = _unstated()
    """Your reason for departing from the `tokenizer` check."""
    tokens_per_parameter: str | None = _unstated()
    """Your reason for departing from the `tokens_per_parameter` check."""
    memory: str | None = _unstated()
    """Your reason for departing from the `memory` check."""
    parallelism: str | None = _unstated()
    """Your reason for departing from the `parallelism` check."""
    precision: str | None = _unstated()
    """Your reason for departing from the `precision` check."""
    clipping: str | None = _unstated()
    """Your reason for departing from the `clipping` check."""
    schedule: str | None = _unstated()
    """Your reason for departing from the `schedule` check."""
    checkpoints: str | None = _unstated()
    """Your reason for departing from the `checkpoints` check."""
    validation: str | None = _unstated()
    """Your reason for departing from the `validation` check."""
    from_scratch: str | None = _unstated()
    """Your reason for departing from the `from_scratch` check."""


class Review(Addon, SeesPlan):
    uses = ("budget",)
    settings = {"plan": PlanSettings}
    commands = {
        "review": Command(
            "review_command",
            "Check a plan before it spends the compute",
            parses_itself=True,
            parsers="parsers",
        ),
        "bench": Command("bench_command", "Measure this machine's devices", uses_lightning=True),
        "cost": Command(
            "cost_command", "Predict what a GPU would gain", parses_itself=True, parsers="parsers"
        ),
    }

    def on_planned(self, run: "Run") -> list[Row]:
        """Refuse a run that cannot work, and return any warnings as rows to print."""
        from steadygpt.addons.review.before_fit import review_before_fit
        from steadygpt.training.overrides import is_gpt_module
        from steadygpt.training.text.on_disk import text_of

        if not (is_gpt_module(run.module) and text_of(run.trainer)):
            return []  # the checks know nothing of other modules or data
        return [("Review", display.wrapped(warning)) for warning in review_before_fit(run)]


ADDON = Review()
