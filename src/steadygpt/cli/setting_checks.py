"""Mistakes in a run's settings, and settings that have no effect, found before any long work."""

import inspect
from dataclasses import fields

from jsonargparse import Namespace

from steadygpt.cli.config_files import Argument, stated_value
from steadygpt.inference.loading import import_class
from steadygpt.optim import Schedule
from steadygpt.runs.saved_settings import SHIPPED_MODULES
from steadygpt.runs.settings import flatten
from steadygpt.settings import RULES, ModelSettings
from steadygpt.training.network.building import check_network_settings


def leaves_lr_to_us(arguments: list[Argument], config: Namespace) -> bool:
    """Whether `model.optimizer` is a class whose `lr` the parser has merely filled in."""
    key = "model.optimizer.init_args.lr"
    is_stated = stated_value(arguments, key, "model.optimizer.lr") is not None
    if is_stated or key not in config or "model.peak_lr" not in config:
        return False
    usual = inspect.signature(import_class(config.model.optimizer.class_path)).parameters.get("lr")
    return usual is None or config[key] == usual.default


def refuse_mistakes(config: Namespace, gpt_class: type | None, is_new_fit: bool) -> None:
    RULES["trainer.gradient_clip_val"].check(
        "trainer.gradient_clip_val", config.trainer.gradient_clip_val
    )
    if config.model.class_path not in (None, *SHIPPED_MODULES):
        return  # it may read its settings another way, so it checks them when it is built
    model = vars(config.model) | {"vocab_size": 1, "context_length": 1}
    classes = {name: type for name in ("optimizer", "schedule") if not isinstance(model[name], str)}
    ModelSettings(**{each.name: (model | classes)[each.name] for each in fields(ModelSettings)})
    check_network_settings(model, gpt_class or model["network"], is_new_fit)
    if is_new_fit and config.trainer.max_steps > 0 and "schedule" not in classes:
        Schedule.from_settings(model, 0, config.trainer.max_steps)


def unused_settings(config: Namespace, gpt_class: type | None, defaults: Namespace) -> list[str]:
    """A setting that a user's class does not take is unknown here, and explains nothing."""
    known = flatten(config.as_dict())
    known["replaces_gpt"] = config.get("model.network") and not gpt_class
    idle: dict[str, list[str]] = {}
    for key, rule in RULES.items():
        if rule.unless and config.get(key) != defaults.get(key):
            reason = next((case.reason for case in rule.unless if case.holds(known)), None)
            if reason:
                idle.setdefault(reason, []).append(key)
    return [f"No effect, since {reason}: {', '.join(keys)}." for reason, keys in idle.items()]
