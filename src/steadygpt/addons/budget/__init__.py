"""`--budget` and `--model.init_from auto`: a plan for the time that you have."""

import logging
from typing import TYPE_CHECKING, Any

from steadygpt.seams.addon import Addon
from steadygpt.seams.callbacks import AddsCallbacks, Row, SeesPlan
from steadygpt.seams.choosing import AddsOptions, ChoosesBaseModel, ChoosesSettings, Option

if TYPE_CHECKING:
    import torch
    from lightning.pytorch import Callback

    from steadygpt.cli.request import Request
    from steadygpt.data.tokens.tokenizer import Conventions
    from steadygpt.model.family import Shape
    from steadygpt.settings import Settings
    from steadygpt.training.run import Run

log = logging.getLogger(__name__)


class Budgets(Addon, AddsOptions, ChoosesSettings, ChoosesBaseModel, AddsCallbacks, SeesPlan):
    needs = ("review",)  # for its estimate of memory, and its timing of a step
    uses = ("lora", "pretrained", "small_text", "verdict")
    hints = {
        "time_up": "For a run that ends in a given time with its decay complete, use --budget "
        "instead."
    }

    def options(self) -> dict[str, Option]:
        meaning = "A time like 90s, 5m or 2h, or FLOPs like 1e15. It chooses what is not stated."
        return {"budget": Option(("fit", "review"), meaning)}

    def criteria(self, request: "Request") -> dict[str, str | None]:
        """Return the budget in one spelling, so that 2m and 120s are the same experiment."""
        if not request.config.get("budget"):
            return {"budget": None}
        from steadygpt.addons.budget.budget import Budget

        return {"budget": str(Budget.parse(request.config.budget))}

    def choose_base_model(self, request: "Request", device: "torch.device | None") -> str | None:
        """Name the open model that suits this text and budget, or None to train from scratch."""
        from steadygpt.addons.budget.budgeting import choose_init_from

        return choose_init_from(request, device)

    def choose_settings(
        self,
        request: "Request",
        device: "torch.device | None",
        base_shape: "Shape | None",
        conventions: "Conventions",
    ) -> dict[str, Any]:
        """Write settings that fit `--budget` into `request.config`, and return the plan."""
        if not self.criteria(request)["budget"]:
            return {}
        if request.checkpoint:
            log.info("A resumed run keeps its plan, so --budget has no effect.")
            return {}
        from steadygpt.addons.budget.budgeting import spend_budget

        return {"budget": spend_budget(request, device, base_shape, conventions)}

    def callbacks(self, settings: "Settings") -> "list[Callback]":
        """Return `Pace`, which adjusts `max_steps` so that training ends at the deadline."""
        plan = settings.start.choices.get("budget")
        # There is no deadline for a budget of FLOPs, or if the user has set the run's length.
        if not (plan and plan.deadline and settings.start.keeps_a_run):
            return []
        from steadygpt.addons.budget.pace import Pace

        return [Pace(plan)]

    def on_planned(self, run: "Run") -> list[Row]:
        """Return the printed row on how the budget is spent, and correct the cache-hit flag."""
        plan = run.start.choices.get("budget")
        if not plan:
            return []
        # The run has found its tokens in the cache, but perhaps only because the planner has just
        # put them there. It must not then report them as cached.
        if not plan.recipe.was_cached:
            run.data.text.corpus.from_cache = False
        return [("Budget", plan.describe())]


ADDON = Budgets()
