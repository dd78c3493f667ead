"""What the command line tells the planner of a `--budget`, and what it takes back."""

from functools import partial
from typing import Any

import torch

from steadygpt.cli.hardware import precision_of, processes_of
from steadygpt.cli.request import Request
from steadygpt.data.tokenizer import Conventions
from steadygpt.datamodule import TextDataModule
from steadygpt.engine.overrides import overrides
from steadygpt.errors import UserError
from steadygpt.model.architecture import Architecture
from steadygpt.module import GPTModule
from steadygpt.plan.budget import Budget, BudgetPlan, plan_budget
from steadygpt.plan.machine import Machine
from steadygpt.runs.settings import NETWORK_SETTINGS

# For these, null is a choice. For any other it leaves the choice open.
_MAY_BE_NULL = (
    *("early_stopping.patience", "trainer.gradient_clip_val", "data.max_train_bytes"),
    *("model.head_lr", "model.embedding_lr", "model.sampled_softmax"),
)


def spend_budget(
    request: Request,
    device: torch.device | None,
    base: Architecture | None,
    conventions: Conventions,
) -> BudgetPlan:
    """Writes the chosen settings into `request.config`."""
    config, classes, budget = request.config, request.classes, Budget.parse(request.config.budget)
    if config.get("model.network") and not request.gpt_class:
        raise UserError("--budget sizes the GPT, and cannot size model.network. Leave one out.")
    if not (
        issubclass(classes["data"], TextDataModule) and issubclass(classes["model"], GPTModule)
    ):
        raise UserError(
            "--budget plans for GPTModule and TextDataModule, and their subclasses. "
            "Leave it out, and set trainer.max_steps."
        )
    keys = [key for key in request.stated | {"data.tokenizer"} if key in config]
    keys += [f"model.{name}" for name in (*NETWORK_SETTINGS, "dropout") if base]
    stated = {
        key: config[key]
        for key in keys
        if (config[key] is not None or key in _MAY_BE_NULL) and config[key] != -1
    }

    def make_data(chosen: dict[str, Any]) -> TextDataModule:
        own = {key.removeprefix("data."): v for key, v in chosen.items() if key.startswith("data.")}
        given = {k: v for k, v in vars(config.data).items() if k != "class_path" and k[0] != "_"}
        data: TextDataModule = classes["data"](**given | {k: own[k] for k in own if k in given})
        data.inherit(conventions, base)
        return data

    precision = partial(precision_of, request, device)
    machine = Machine(device, precision, processes_of(config, device), vars(config.plan))
    plan = plan_budget(budget, stated, make_data, machine, base, request.is_stock)
    if overrides(classes["model"], "configure_optimizers") or "model.decay_changes" not in config:
        plan.deadline = None
    for key, value in plan.recipe.chosen.items():
        if key in config:
            config[key] = value
    return plan
