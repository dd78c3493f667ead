"""From what a command asks for to the settings of its run. Only an add-on reads text here."""

import logging
from functools import partial
from typing import Any

import torch
from jsonargparse import Namespace
from lightning.pytorch import seed_everything

from steadygpt import seams
from steadygpt.cli import setting_checks as checks
from steadygpt.cli.config_files import is_typed
from steadygpt.cli.hardware import precision_of, settle_device
from steadygpt.cli.request import Request, seed_of
from steadygpt.data.tokens.tokenizer import Conventions
from steadygpt.errors import NeedsOwnProcess, UserError
from steadygpt.inference.loading import StoredModel, conventions_of, open_model
from steadygpt.runs.checkpoint import Checkpoint
from steadygpt.runs.saved_settings import refuse_removed_secrets
from steadygpt.runs.settings import NETWORK_SETTINGS, Change, changes, flatten, refuse_fixed_changes
from steadygpt.seams.choosing import ChoosesBaseModel, ChoosesSettings
from steadygpt.seams.fields import groups_of_addons
from steadygpt.seams.networks import AddsAdapters
from steadygpt.seams.scores import QualifiesScores
from steadygpt.settings import GROUPS, Settings
from steadygpt.support.places import scrubbed
from steadygpt.training.start import Start
from steadygpt.training.trainer import as_list, check_strategy, max_seconds, starts_processes

SCORING = ("validate", "test", "predict")

log = logging.getLogger(__name__)


def resolve(request: Request, may_launch: bool = True) -> Settings:
    if not may_launch and starts_processes(request.config.trainer.as_dict()):
        raise NeedsOwnProcess
    seed_run(request)
    start = settle(request)
    return instantiate(request, start)


def seed_run(request: Request) -> None:
    """Fix the run's seed, and seed whatever objects its arguments will build."""
    request.config.seed_everything = seed_of(request)
    seed_everything(request.config.seed_everything, verbose=False)


def instantiate(request: Request, start: Start) -> Settings:
    """Build the objects that a settled config names, like a logger, and freeze the settings."""
    config = request.config
    built = request.parser.instantiate(config)
    model, trainer = _arguments(built.model), _arguments(built.trainer)
    if request.gpt_class:
        own = config.model.network.get("init_args", Namespace())
        model["network"] = partial(request.gpt_class, **vars(own))
    groups = {name: built[name] for name in GROUPS if name not in request.classes}
    return Settings(
        config.seed_everything,
        module_class=request.classes["model"],
        model=model,
        data_class=request.classes["data"],
        data=_arguments(built.data),
        trainer=trainer | {"callbacks": as_list(trainer["callbacks"])},
        start=start,
        addon_groups={name: groups.pop(name) for name in groups_of_addons()},
        **groups,
    )


def _arguments(group: Namespace) -> dict[str, Any]:
    return {k: v for k, v in vars(group).items() if k != "class_path" and not k.startswith("__")}


def settle(request: Request) -> Start:
    """Completes `request.config`, and makes every check that needs no data."""
    config, checkpoint, command = request.config, request.checkpoint, request.command
    assumed = request.assumed_hardware
    device = assumed.device if assumed else settle_device(config, command)
    if config.get("model.init_from") == "auto":
        config.model.init_from = _choose_base_model(request, device)
    base = _adopt_model(request)
    conventions = conventions_of(base) if base and base.has_tokenizer else Conventions()
    shape = base.base_architecture if base else None
    choices = {}
    for addon in seams.addons_with(ChoosesSettings):
        choices.update(addon.choose_settings(request, device, shape, conventions))
    precision = precision_of(request, device, config.get("model.emb_dim") or 0)

    has_context = "data.context_length" in request.stated and config.get("data.context_length")
    has_text = bool({"data.path", "data.val_path", "data.test_path"} & request.stated)
    if checkpoint and request.takes("data.context_length") and not config.data.context_length:
        trained_with = checkpoint.contents.get("hyper_parameters", {}).get("context_length")
        config.data.context_length = trained_with
    stored = request.settings()
    needed = ("model", "data", "trainer") if command == "fit" else ("model", "data")
    refuse_removed_secrets({group: stored[group] for group in needed})
    if checks.leaves_lr_to_us(request.arguments, config):
        config.model.optimizer.init_args.lr = config.model.peak_lr
    changed = _changes(request, checkpoint, stored) if checkpoint and command == "fit" else []
    for key, value in _implied(request).items():
        if request.takes(key):
            config[key] = value

    checks.refuse_mistakes(
        config, request.gpt_class, is_new_fit=command == "fit" and not checkpoint
    )
    check_strategy(config.trainer.strategy, precision, request.classes["model"])
    config.trainer.precision = precision
    if not checkpoint:
        for notice in checks.unused_settings(
            config, request.gpt_class, request.parser.get_defaults()
        ):
            log.warning(notice)
    trainer = config.trainer
    is_off = trainer.enable_checkpointing is False or trainer.barebones or trainer.fast_dev_run
    return Start(
        command,
        stored,
        device,
        precision,
        saves_checkpoints=command not in SCORING and not is_off,
        checkpoint=checkpoint,
        changes=changed,
        is_branch=request.is_branch,
        request=_asked_for(request, stored, changed) | _notes_on(base),
        choices=choices,
        max_seconds=max_seconds(trainer.max_time),
        conventions=conventions,
        base_shape=shape,
        scores_other_text=command in SCORING and has_text and not has_context,
        is_field_typed=is_typed(request.arguments, "data.text_field"),
    )


def _notes_on(base: StoredModel | None) -> dict[str, Any]:
    """Collect what the add-ons know of the model of `init_from`, which may be gone later."""
    notes: dict[str, Any] = {}
    if base:
        for addon in seams.addons_with(QualifiesScores):
            notes |= addon.notes_on_base(base)
    return notes


def _choose_base_model(request: Request, device: torch.device | None) -> str | None:
    """Return what `model.init_from auto` stands for. A resumed run keeps its choice."""
    if request.checkpoint:
        return request.checkpoint.ours.get("settings", {}).get("model", {}).get("init_from")
    choosers = seams.addons_with(ChoosesBaseModel)
    if not choosers:
        raise seams.refusal("budget", "model.init_from auto")
    return choosers[0].choose_base_model(request, device)


def _changes(request: Request, checkpoint: Checkpoint, stored: dict[str, Any]) -> list[Change]:
    """Since the checkpoint. It refuses those that the run cannot take."""
    saved = checkpoint.ours.get("settings", {})
    before, model = saved.get("model", {}), stored["model"]
    has_new_end = model.get("decay_steps") != before.get("decay_steps")
    if has_new_end and model.get("decay_changes") == (before.get("decay_changes") or {}):
        request.config.model.decay_changes = model["decay_changes"] = None  # they were for the old
    found = changes(scrubbed(saved), scrubbed(stored), request.defaults())
    refuse_fixed_changes(found, checkpoint.path, checkpoint.step)
    return found


def _implied(request: Request) -> dict[str, Any]:
    """What this launch runs with, and the run does not store."""
    implied: dict[str, Any] = {"model.warmup": 0} if request.config.trainer.fast_dev_run else {}
    if checkpoint := request.checkpoint:  # it has the weights and the tokenizer
        implied["model.init_from"] = None
        if checkpoint.has_tokenizer:
            implied["data.tokenizer"] = str(checkpoint.path)
        if checkpoint.has_shape:
            implied["model.max_context_length"] = checkpoint.base_architecture.context_length
    return implied


def _asked_for(request: Request, stored: dict[str, Any], changed: list[Change]) -> dict[str, Any]:
    """Over the run's whole life. `--auto_resume` knows the run by it."""
    name = {"name": request.config.name} if request.config.get("name") else {}
    if not request.checkpoint or request.is_branch:
        asked = {"stated": sorted(request.stated & flatten(stored).keys())}
        return asked | request.criteria | name
    earlier = request.checkpoint.ours.get("request", {})
    keys = {change.key for change in changed}
    lists = {kind: sorted({*earlier.get(kind, ()), *keys}) for kind in ("stated", "changed")}
    return earlier | {kind: each for kind, each in lists.items() if each} | name


def _adopt_model(request: Request) -> StoredModel | None:
    """Returns the model of `init_from`, if this launch starts from it."""
    checkpoint, is_fit = request.checkpoint, request.command == "fit"
    init_from = request.config.get("model.init_from")
    if request.command in SCORING and not (checkpoint or init_from):
        raise UserError(f"{request.command} needs weights. Add --ckpt_path FILE, last or best.")
    # On a resume, the config may still hold what `init_from` overrode when the run began.
    if checkpoint and (init_from or not is_fit):
        tokenizer = checkpoint.ours.get("settings", {}).get("data", {}).get("tokenizer")
        _adopt(request, checkpoint, tokenizer, announce=not is_fit)
    elif init_from:
        _adopt(request, base := open_model(init_from), init_from, announce=True)
        return base
    return None


def _adopt(request: Request, source: StoredModel, tokenizer: str | None, announce: bool) -> None:
    """A model's shape and tokenizer are its own, whatever the config says."""
    config, stated, is_resumed = request.config, request.stated, source is request.checkpoint
    is_other = is_resumed and isinstance(source, Checkpoint) and not source.has_shape
    if is_other or (config.get("model.network") and not request.gpt_class):
        return
    shape = source.base_architecture
    own = {f"model.{name}": getattr(shape, name) for name in NETWORK_SETTINGS}
    own["data.tokenizer"] = tokenizer or str(source.path)
    if isinstance(source, Checkpoint) and is_resumed:
        if source.has_adapters and "settings" not in source.ours:  # a user's own Trainer saved it
            for addon in seams.addons_with(AddsAdapters):
                own |= {f"model.{k}": value for k, value in addon.settings_of(source).items()}
    elif "model.dropout" not in stated:
        own["model.dropout"] = shape.dropout
    elif config.get("model.dropout") and not shape.dropout:
        log.warning(
            "model.dropout is %g, and this model was trained with none. That can wreck it. "
            "Leave model.dropout out, or set it to 0.",
            config.model.dropout,
        )
    own = {key: value for key, value in own.items() if request.takes(key)}
    replaced = [Change(key, config[key], own[key]) for key in own if key in stated]
    if announce and (replaced := [change for change in replaced if change.old != change.new]):
        log.info("The model's own settings replace yours: %s.", "; ".join(map(str, replaced)))
    for key, value in own.items():
        config[key] = value
    if config.get("model.init_from") and request.takes("model.max_context_length"):
        window = config.get("data.context_length") or 0
        config.model.max_context_length = shape.positions_for(window)
