"""Mistakes in a run's settings, and settings that have no effect, found before any long work."""

import inspect
import logging
from collections.abc import Collection
from dataclasses import fields

from jsonargparse import Namespace

from steadygpt.cli.config_files import Argument
from steadygpt.cli.stated import stated_value
from steadygpt.optim import Schedule
from steadygpt.runs.saved_settings import is_module_of_addon
from steadygpt.runs.settings import flatten
from steadygpt.settings import RULES, ModelSettings
from steadygpt.support.importing import import_class
from steadygpt.training.network.building import check_network_settings, check_shape_settings

log = logging.getLogger(__name__)


def leaves_lr_to_us(arguments: list[Argument], config: Namespace) -> bool:
    """Tell whether the user has named an optimizer class, but has given it no `lr`.

    The parser then fills in the class's default `lr`, and `model.peak_lr` must replace that.
    """
    key = "model.optimizer.init_args.lr"
    is_stated = stated_value(arguments, key, "model.optimizer.lr") is not None
    # A key is missing if no optimizer class with an `lr` is named, or if the user's module has no
    # `peak_lr`.
    if is_stated or key not in config or "model.peak_lr" not in config:
        return False
    # An `lr` other than the class's default was chosen too, as by the run that is being resumed.
    optimizer_class = import_class(config.model.optimizer.class_path)
    lr_parameter = inspect.signature(optimizer_class).parameters.get("lr")
    return lr_parameter is None or config[key] == lr_parameter.default


def refuse_mistakes(
    config: Namespace, gpt_class: type | None, is_new_fit: bool, has_checkpoint: bool
) -> None:
    """Refuse bad `model.*` settings and a bad gradient clip, before the slow reading of text."""
    clip_key = "trainer.gradient_clip_val"
    RULES[clip_key].check(clip_key, config[clip_key])

    # These two depend on the text, which is not read yet, so 1 is a placeholder.
    model = vars(config.model) | {"vocab_size": 1, "context_length": 1}
    names = [field.name for field in fields(ModelSettings)]
    class_path = config.model.class_path
    is_our_module = class_path is None or is_module_of_addon(class_path)
    has_all_settings = all(name in model for name in names)
    if not (is_our_module and has_all_settings):
        return  # such a module may use its settings in another way, so it must check them itself

    values = {name: model[name] for name in names}
    for name in ("optimizer", "schedule"):
        if not isinstance(values[name], str):
            values[name] = type  # any callable stands in for the class, which is not built yet
    ModelSettings(**values)  # which checks them
    own_network = gpt_class or model["network"]
    check_network_settings(model, own_network, is_new_fit)
    if not has_checkpoint:  # a checkpoint may hold another kind of model than these sizes describe
        check_shape_settings(model, own_network)
    if is_new_fit and config.trainer.max_steps > 0 and isinstance(model["schedule"], str):
        # The schedule is built only for its check that the warmup fits into the run.
        # `earlier_horizon` gives it the run's length, and `steps=0` turns off its other check.
        Schedule.from_settings(model, steps=0, earlier_horizon=config.trainer.max_steps)


def warn_of_unused_settings(
    config: Namespace, gpt_class: type | None, defaults: Namespace, keys: Collection[str]
) -> None:
    """Name each of `keys` that is not at its default, and that another leaves without effect."""
    # A setting that a user's class does not take is missing here, and so is never the reason.
    settings = flatten(config.as_dict())
    # Add a pseudo-setting for the rules to read: does the user's network replace the GPT?
    settings["replaces_gpt"] = config.get("model.network") and not gpt_class
    keys_by_reason: dict[str, list[str]] = {}
    for key, rule in RULES.items():
        if key not in keys or not rule.unless or config.get(key) == defaults.get(key):
            continue
        reason = next((case.reason for case in rule.unless if case.holds(settings)), None)
        if reason:
            keys_by_reason.setdefault(reason, []).append(key)
    for reason, unused in keys_by_reason.items():
        log.warning("No effect, since %s: %s.", reason, ", ".join(unused))
