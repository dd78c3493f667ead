"""What the command line tells the planner of a `--budget`, and what it takes back.

The request is the parsed command line: its `config`, the keys that the user has stated, and the
classes to use.
"""

from functools import partial
from typing import Any

import torch

from steadygpt import seams
from steadygpt.addons.budget.budget import Budget, BudgetPlan
from steadygpt.addons.budget.machine import Machine
from steadygpt.addons.budget.planner import Planner
from steadygpt.cli.hardware import precision_of
from steadygpt.cli.processes import processes_of
from steadygpt.cli.request import Request
from steadygpt.cli.resolve import class_arguments
from steadygpt.data.tokens.tokenizer import Conventions
from steadygpt.datamodule import TextDataModule
from steadygpt.errors import UserError
from steadygpt.model.family import Shape
from steadygpt.module import GPTModule
from steadygpt.runs.settings import NETWORK_SETTINGS
from steadygpt.training.overrides import overrides
from steadygpt.training.text.on_disk import TextOnDisk

# For these settings, a stated null means "off". For any other, it lets the plan choose.
_MAY_BE_NULL = (
    "data.max_train_bytes",
    "early_stopping.patience",
    "model.embedding_lr",
    "model.head_lr",
    "model.lora_rank",
    "model.sampled_softmax",
    "trainer.gradient_clip_val",
)


def spend_budget(
    request: Request,
    device: torch.device | None,
    base: Shape | None,
    conventions: Conventions,
) -> BudgetPlan:
    """Plan a run for the request's budget, and write the chosen settings into its config.

    `base` is the fine-tuned model's shape, and `conventions` its special tokens and chat template.
    """
    config = request.config
    budget = _budget_of(request)
    stated = _fixed_settings(request, has_base=base is not None)
    planner = Planner(budget, stated, _machine_of(request, device), base, request.is_stock)
    plan = planner.plan(partial(_data_with, request, conventions, base))
    # A deadline is kept by stretching our learning-rate schedule through `model.decay_changes`.
    # A user's module that builds its own schedule, or lacks that setting, gets no deadline.
    has_users_schedule = overrides(request.classes["model"], "configure_optimizers")
    if has_users_schedule or "model.decay_changes" not in config:
        plan.deadline = None
    for key, value in plan.recipe.chosen.items():
        if key in config:  # a user's class may lack it
            config[key] = value
    return plan


def choose_init_from(request: Request, device: torch.device | None) -> str | None:
    """Return the model that `model.init_from auto` stands for, or None to train from scratch."""
    seams.require_addon("pretrained", "model.init_from auto")
    seams.require_addon("verdict", "model.init_from auto")  # for its counting baseline
    if not (request.config.get("budget") and device):  # no device: `plan.gpu` names an absent GPU
        raise UserError(
            "model.init_from auto weighs what this machine can train in a given time. "
            "Add one, like --budget 5m, and leave plan.gpu out."
        )
    from steadygpt.addons.budget.start import choose_start

    make_data = partial(_data_with, request, Conventions(), None)
    may_be_scratch = not request.config.get("model.lora_rank")  # LoRA needs a trained model
    return choose_start(
        _budget_of(request), make_data, _machine_of(request, device), may_be_scratch
    )


def _budget_of(request: Request) -> Budget:
    """Read the budget, or refuse classes of the user's own that the rules cannot plan for."""
    if request.has_other_network:
        raise UserError("--budget sizes the GPT, and cannot size model.network. Leave one out.")
    has_our_data = issubclass(request.classes["data"], TextDataModule)
    has_our_module = issubclass(request.classes["model"], GPTModule)
    if not (has_our_data and has_our_module):
        raise UserError(
            "--budget plans for GPTModule and TextDataModule, and their subclasses. "
            "Leave it out, and set trainer.max_steps."
        )
    return Budget.parse(request.config.budget)


def _fixed_settings(request: Request, has_base: bool) -> dict[str, Any]:
    """Return the settings that the planner must not change: mainly those that the user gave.

    The tokenizer is always kept, and with a base model so are the network's sizes and its dropout.
    """
    config = request.config
    keys = [key for key in request.stated | {"data.tokenizer"} if key in config]
    if has_base:
        keys += [f"model.{name}" for name in (*NETWORK_SETTINGS, "dropout")]
    fixed = {}
    for key in keys:
        value = config[key]
        means_no_limit = value == -1  # like Lightning's `max_steps=-1`
        means_unset = value is None and key not in _MAY_BE_NULL  # for those, null means "off"
        if not (means_no_limit or means_unset):
            fixed[key] = value
    return fixed


def _machine_of(request: Request, device: torch.device | None) -> Machine:
    """Describe the machine that the request trains on, or that its `plan.*` states."""
    config = request.config
    return Machine(
        device,
        precision=partial(precision_of, request, device),
        processes=processes_of(config, device, config.plan.devices_per_node),
        facts=vars(config.plan),
    )


def _data_with(
    request: Request, conventions: Conventions, base: Shape | None, chosen: dict[str, Any]
) -> TextOnDisk:
    """Build a data module with the `chosen` settings over the config's, and return its text.

    The planner calls this to try its choices out. `conventions` (special tokens and chat template)
    and `base` (which limits the context) come from the model that is fine-tuned, if any.
    """
    arguments = class_arguments(request.config.data)
    for name in arguments:
        if f"data.{name}" in chosen:
            arguments[name] = chosen[f"data.{name}"]
    data: TextDataModule = request.classes["data"](**arguments)
    data.text.inherit(conventions, base)
    return data.text
