"""What the command line tells the planner of a `--budget`, and what it takes back."""

from functools import partial
from typing import Any

import torch

from steadygpt import seams
from steadygpt.addons.budget.budget import Budget, BudgetPlan, plan_budget
from steadygpt.addons.budget.machine import Machine
from steadygpt.cli.hardware import precision_of, processes_of
from steadygpt.cli.request import Request
from steadygpt.data.tokens.tokenizer import Conventions
from steadygpt.datamodule import TextDataModule
from steadygpt.errors import UserError
from steadygpt.model.architecture import Architecture
from steadygpt.module import GPTModule
from steadygpt.runs.settings import NETWORK_SETTINGS
from steadygpt.training.overrides import overrides
from steadygpt.training.text.on_disk import TextOnDisk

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
    config, classes, budget = request.config, request.classes, _budget_of(request)
    keys = [key for key in request.stated | {"data.tokenizer"} if key in config]
    keys += [f"model.{name}" for name in (*NETWORK_SETTINGS, "dropout") if base]
    stated = {
        key: config[key]
        for key in keys
        if (config[key] is not None or key in _MAY_BE_NULL) and config[key] != -1
    }

    make_data = partial(_data_with, request, conventions, base)
    machine = _machine_of(request, device)
    plan = plan_budget(budget, stated, make_data, machine, base, request.is_stock)
    if overrides(classes["model"], "configure_optimizers") or "model.decay_changes" not in config:
        plan.deadline = None
    for key, value in plan.recipe.chosen.items():
        if key in config:
            config[key] = value
    return plan


def choose_init_from(request: Request, device: torch.device | None) -> str | None:
    """Return the model that `auto` stands for in a new run."""
    seams.require_addon("pretrained", "model.init_from auto")
    seams.require_addon("verdict", "model.init_from auto")  # for its counting baseline
    if not (request.config.get("budget") and device):
        raise UserError(
            "model.init_from auto weighs what this machine can train in a given time. "
            "Add one, like --budget 5m, and leave plan.gpu out."
        )
    from steadygpt.addons.budget.start import choose_start

    make_data = partial(_data_with, request, Conventions(), None)
    may_be_scratch = not request.config.get("model.lora_rank")
    return choose_start(
        _budget_of(request), make_data, _machine_of(request, device), may_be_scratch
    )


def _budget_of(request: Request) -> Budget:
    config, classes = request.config, request.classes
    if config.get("model.network") and not request.gpt_class:
        raise UserError("--budget sizes the GPT, and cannot size model.network. Leave one out.")
    if not (
        issubclass(classes["data"], TextDataModule) and issubclass(classes["model"], GPTModule)
    ):
        raise UserError(
            "--budget plans for GPTModule and TextDataModule, and their subclasses. "
            "Leave it out, and set trainer.max_steps."
        )
    return Budget.parse(config.budget)


def _machine_of(request: Request, device: torch.device | None) -> Machine:
    config, precision = request.config, partial(precision_of, request, device)
    processes = processes_of(config, device, config.plan.devices_per_node)
    return Machine(device, precision, processes, vars(config.plan))


def _data_with(
    request: Request, conventions: Conventions, base: Architecture | None, chosen: dict[str, Any]
) -> TextOnDisk:
    own = {key.removeprefix("data."): v for key, v in chosen.items() if key.startswith("data.")}
    given = {
        k: v for k, v in vars(request.config.data).items() if k != "class_path" and k[0] != "_"
    }
    data: TextDataModule = request.classes["data"](**given | {k: own[k] for k in own if k in given})
    data.text.inherit(conventions, base)
    return data.text
