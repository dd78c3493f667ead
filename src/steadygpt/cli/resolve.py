"""From what a command asks for to the settings of its run. Only an add-on reads text here."""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from jsonargparse import Namespace
from lightning.pytorch import seed_everything

from steadygpt import seams
from steadygpt.cli import setting_checks
from steadygpt.cli.hardware import precision_of, settle_device
from steadygpt.cli.parsing import defaults_of
from steadygpt.cli.request import TEXT_KEYS, Request, seed_of
from steadygpt.cli.stated import is_typed
from steadygpt.data.tokens.tokenizer import Conventions
from steadygpt.errors import NeedsOwnProcess, UserError
from steadygpt.runs.saved_settings import refuse_removed_secrets
from steadygpt.runs.settings import Change, flatten
from steadygpt.seams.choosing import ChoosesSettings
from steadygpt.seams.fields import groups_of_addons
from steadygpt.settings import GROUPS, RULES, Settings
from steadygpt.training.start import Start
from steadygpt.training.trainer import as_list, check_strategy, max_seconds

if TYPE_CHECKING:
    from steadygpt.seams.stored_model import StoredModel

SCORING = ("validate", "test", "predict")


def resolve(request: Request, may_launch: bool = True) -> Settings:
    """Complete and check a request's settings, and freeze them.

    Without `may_launch`, a job that would start other processes raises `NeedsOwnProcess`.
    """
    if not may_launch:
        from steadygpt.cli.processes import starts_processes

        if starts_processes(request.config.trainer.as_dict()):
            raise NeedsOwnProcess
    seed_run(request)
    start = settle(request)
    return instantiate(request, start)


def seed_run(request: Request) -> None:
    """Write the run's seed into the config, and seed the generators before any object is built."""
    request.config.seed_everything = seed_of(request)
    seed_everything(request.config.seed_everything, verbose=False)


def settle(request: Request) -> Start:
    """Complete `request.config`, and make every check that needs no data."""
    config = request.config
    assumed = request.assumed_hardware  # set by a command that only plans a run
    device = assumed.device if assumed else settle_device(config, request.command)

    # A checkpoint or a fine-tune's base model overrides the config's architecture and tokenizer.
    base = _adopt_model(request, device)
    base_shape = (base.family or base.base_architecture) if base else None
    conventions = _conventions_of(base)
    choices = {}  # the add-ons may choose settings that are still open, as for `--budget`
    for addon in seams.addons_with(ChoosesSettings):
        choices.update(addon.choose_settings(request, device, base_shape, conventions))
    precision = precision_of(request, device, config.get("model.emb_dim") or 0)
    scores_other_text = _scores_other_text(request)
    _default_to_trained_context(request)

    # The run stores the settings as they are now. Any later change is for this launch alone.
    stored = request.settings()
    changed = _check_stored_settings(request, stored)
    _apply_implied_settings(request)
    _check_settings(request, precision, changed)
    config.trainer.precision = precision

    return Start(
        request.command,
        stored,
        device,
        precision,
        saves_checkpoints=_saves_checkpoints(request),
        checkpoint=request.checkpoint,
        changes=changed,
        is_branch=request.is_branch,
        request=_request_record(request, stored, changed, base),
        choices=choices,
        max_seconds=max_seconds(config.trainer.max_time),
        conventions=conventions,
        base_shape=base_shape,
        scores_other_text=scores_other_text,
        is_field_typed=is_typed(request.arguments, "data.text_field"),  # chosen by the user
    )


def _adopt_model(request: Request, device: torch.device | None) -> "StoredModel | None":
    """Write the sizes and tokenizer of a checkpoint or a base into the config. Return any base."""
    base = None
    if request.checkpoint or request.config.get("model.init_from"):
        from steadygpt.cli.from_model import adopt_model

        base = adopt_model(request, device)
    if request.command in SCORING and not (request.checkpoint or base):
        raise UserError(f"{request.command} needs weights. Add --ckpt_path FILE, last or best.")
    return base


def _conventions_of(base: "StoredModel | None") -> Conventions:
    """Return the special tokens and chat template of a fine-tune's base model, or the defaults."""
    if not (base and base.has_tokenizer):
        return Conventions()
    from steadygpt.inference.loading import conventions_of

    return conventions_of(base)


def _scores_other_text(request: Request) -> bool:
    """Tell whether the user scores a model on a text of their choice, with no context length given.

    The data module may then use the network's whole context, and not just the length that the run
    trained with, since the new text may have longer chats.
    """
    stated = request.stated
    states_context = "data.context_length" in stated and request.config.get("data.context_length")
    states_text = any(key in stated for key in TEXT_KEYS)
    return request.command in SCORING and states_text and not states_context


def _default_to_trained_context(request: Request) -> None:
    """Let a null `data.context_length` mean the one that the checkpoint was trained with."""
    key = "data.context_length"
    if request.checkpoint and request.takes(key) and not request.config[key]:
        hyperparameters = request.checkpoint.contents.get("hyper_parameters", {})
        request.config[key] = hyperparameters.get("context_length")


def _check_stored_settings(request: Request, stored: dict[str, Any]) -> list[Change]:
    """Refuse settings that lack a secret or cannot change, and return a resume's changes."""
    is_fit = request.command == "fit"
    needed_groups = ("model", "data", "trainer") if is_fit else ("model", "data")
    refuse_removed_secrets({group: stored[group] for group in needed_groups})
    if not (request.checkpoint and is_fit):
        return []
    from steadygpt.cli.from_checkpoint import changes_since, clear_stale_decay_changes

    clear_stale_decay_changes(request, stored)
    return changes_since(request, request.checkpoint, stored)


def _apply_implied_settings(request: Request) -> None:
    """Override some settings for this launch only, after `settle` has copied those to store."""
    config = request.config
    # An optimizer class with no stated `lr` gets `model.peak_lr`, and not its own default.
    if setting_checks.leaves_lr_to_us(request.arguments, config):
        config.model.optimizer.init_args.lr = config.model.peak_lr
    implied: dict[str, Any] = {}
    if config.trainer.fast_dev_run:  # which is too short for any warmup
        implied["model.warmup"] = 0
    if request.checkpoint:
        from steadygpt.cli.from_checkpoint import implied_settings

        # Take the weights and the tokenizer from the checkpoint, and not from their first source.
        implied |= implied_settings(request.checkpoint)
    for key, value in implied.items():
        if request.takes(key):  # a class of the user's may lack the setting
            config[key] = value


def _check_settings(request: Request, precision: str, changed: list[Change]) -> None:
    """Refuse invalid settings, and warn of those that have no effect.

    With a checkpoint, only the `changed` ones get a warning. The run's start has named the others.
    """
    config = request.config
    is_new_fit = request.command == "fit" and not request.checkpoint
    setting_checks.refuse_mistakes(config, request.gpt_class, is_new_fit, bool(request.checkpoint))
    check_strategy(config.trainer.strategy, precision, request.classes["model"])
    keys = {change.key for change in changed} if request.checkpoint else RULES.keys()
    defaults = defaults_of(request.parser)
    setting_checks.warn_of_unused_settings(config, request.gpt_class, defaults, keys)


def _saves_checkpoints(request: Request) -> bool:
    trainer = request.config.trainer
    is_off = trainer.enable_checkpointing is False or trainer.barebones or trainer.fast_dev_run
    return request.command not in SCORING and not is_off


def _request_record(
    request: Request, stored: dict[str, Any], changed: list[Change], base: "StoredModel | None"
) -> dict[str, Any]:
    """Build the record of the user's request, which each checkpoint stores.

    `--auto_resume` recognizes the run by it. A resume updates its record, and a branch starts anew.
    """
    record: dict[str, Any]
    if request.checkpoint and not request.is_branch:
        from steadygpt.cli.from_checkpoint import request_so_far

        record = request_so_far(request.checkpoint, changed)
    else:
        stated_settings = request.stated & flatten(stored).keys()
        record = {"stated": sorted(stated_settings), **request.criteria}
    if request.config.get("name"):
        record["name"] = request.config.name
    if base:
        from steadygpt.cli.from_model import notes_on

        record |= notes_on(base)
    return record


def instantiate(request: Request, start: Start) -> Settings:
    """Build the objects that a settled config names, like a logger, and freeze the settings."""
    config = request.config
    built = request.parser.instantiate(config)
    model = class_arguments(built.model)
    # Bind the arguments of the user's `GPT` subclass. The module supplies the sizes later.
    if request.gpt_class:
        init_args = config.model.network.get("init_args", Namespace())
        model["network"] = partial(request.gpt_class, **vars(init_args))
    trainer = class_arguments(built.trainer)
    trainer["callbacks"] = as_list(trainer["callbacks"])
    addon_groups = {name: built[name] for name in groups_of_addons()}
    # What is left are the groups like `checkpoint` and `sample`, each a field of `Settings`.
    other_groups = GROUPS.keys() - request.classes.keys() - addon_groups.keys()
    return Settings(
        config.seed_everything,
        module_class=request.classes["model"],
        model=model,
        data_class=request.classes["data"],
        data=class_arguments(built.data),
        trainer=trainer,
        start=start,
        addon_groups=addon_groups,
        **{name: built[name] for name in other_groups},
    )


def class_arguments(group: Namespace) -> dict[str, Any]:
    """Return a group's values as its class's arguments, without the parser's own entries."""
    return {
        name: value
        for name, value in vars(group).items()
        if name != "class_path" and not name.startswith("__")
    }
