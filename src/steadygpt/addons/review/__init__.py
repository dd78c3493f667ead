"""`review`, `bench` and `cost`: whether a plan is sound, and what it will take."""

from typing import TYPE_CHECKING

from steadygpt.seams.addon import Addon, Command
from steadygpt.seams.callbacks import Row, SeesPlan
from steadygpt.support import display

if TYPE_CHECKING:
    from steadygpt.runs.folder import RunFolder as RunFolder
    from steadygpt.settings import Settings as Settings
    from steadygpt.training.run import Run


class Review(Addon, SeesPlan):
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
        """Challenge the plan of a `GPTModule` on our text, and refuse one that will not run."""
        from steadygpt.addons.review.of_run import review_before_fit
        from steadygpt.training.overrides import is_gpt_module
        from steadygpt.training.text.on_disk import text_of

        if not (is_gpt_module(run.module) and text_of(run.trainer)):
            return []
        return [("Review", display.wrapped(challenge)) for challenge in review_before_fit(run)]


ADDON = Review()
