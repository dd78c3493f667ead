"""Taking a run's settings from its checkpoint safely, and which changes to them it cannot take."""

import logging
from pathlib import Path
from typing import Any

from steadygpt.errors import UserError
from steadygpt.runs.checkpoint import Checkpoint
from steadygpt.runs.finding_code import how_to_restore
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.saved_settings import CLASS_KEYS, NOT_SAVED, is_harmless
from steadygpt.runs.settings import OF_ONE_LAUNCH, Change, cannot_resume, flatten, on_resume
from steadygpt.seams.shipped import is_idle_without_addon
from steadygpt.support import display
from steadygpt.support.declaring import OnResume
from steadygpt.support.places import Place, scrubbed

_KEYS_OF_PROCESSES = ("trainer.strategy", "trainer.devices", "trainer.num_nodes")
_TRAINING_ONLY_PREFIXES = ("trainer.", "model.optimizer", "model.schedule")

log = logging.getLogger(__name__)


def restorable_settings(
    checkpoint: Checkpoint,
    known_keys: list[str],
    user_class_keys: list[str],
    left_at_default: dict[str, Any],
    training: bool,
) -> dict[str, Any]:
    """Return the saved settings by dotted key, without any that could name code to import.

    A checkpoint may come from anyone. So if the command needs a setting that names code, the user
    must state that setting, or the command is refused.

    Args:
        known_keys: The settings that the command has. Any other saved setting is left out.
        user_class_keys: The arguments of the user's classes, any of which may take a class.
        left_at_default: The settings that the user has not stated, with their values.
        training: Whether the command trains. A command that only scores needs fewer settings.
    """
    left_out = NOT_SAVED + OF_ONE_LAUNCH  # these apply to one command only, like a time limit
    if not training:
        left_out += _KEYS_OF_PROCESSES  # scoring takes one process by default
    restorable = {}
    for key, value in flatten(checkpoint.extras.get("settings", {})).items():
        if key not in known_keys or key in left_out:
            continue
        may_name_class = key in CLASS_KEYS or key in user_class_keys
        if not may_name_class or is_harmless(value):
            restorable[key] = value
            continue
        # The value names code, and is left out. If the user has not stated this setting, its
        # default would silently take its place. Refuse that, unless the command never uses it.
        is_needed = training or not key.startswith(_TRAINING_ONLY_PREFIXES)
        gets_another_default = key in left_at_default and left_at_default[key] != value
        if is_needed and gets_another_default:
            run = RunFolder.holding(checkpoint.path)
            config = display.short(run.config) if run else "RUN/config.yaml"
            raise UserError(
                f"The run's {key} names code to import, and a checkpoint is not trusted to do "
                f"that. If you trust the run, add --config {config}."
            )
    return restorable


def check_lost_settings(checkpoint: Checkpoint, current: dict[str, Any], is_resumed: bool) -> None:
    """Warn of the run's settings that today's source no longer has.

    A resume is refused if the user had stated such a setting and it affects the experiment.
    `current` has each of today's settings, by its dotted key.
    """
    saved = flatten(scrubbed(checkpoint.extras.get("settings", {})))
    if any(saved.get(key) != current.get(key) for key in ("model.class_path", "data.class_path")):
        return  # another class has other settings, and the change of class is reported anyway
    stated = checkpoint.extras.get("request", {}).get("stated", ())  # keys that the user had set
    lost = []
    needed = []  # the lost settings without which the run would be another experiment
    for key, value in saved.items():
        if key in current or key in NOT_SAVED:
            continue
        if is_idle_without_addon(key, value):  # a deleted add-on's setting that was never used
            continue
        description = f"{key} ({display.as_typed(value)})"
        lost.append(description)
        if key in stated and on_resume(key) is not OnResume.FREE:
            needed.append(description)
    if needed and is_resumed:
        restore = how_to_restore(checkpoint.extras, RunFolder.holding(checkpoint.path))
        raise UserError(
            f"Cannot resume, since the run was trained with {', '.join(needed)}, and the source "
            "has no such setting now. To go on without it in a new run, add --branch. "
            f"Or use the code that it was trained with.\n{restore}"
        )
    if lost:
        log.warning("No effect, since the source no longer has them: %s.", ", ".join(lost))


def changes(old: dict[str, Any], new: dict[str, Any], defaults: dict[str, Any]) -> list[Change]:
    """List the settings whose values differ between a stored run and a command.

    `old` has the run's settings, and `new` the command's. All three arguments are nested by group.
    A setting that holds for one launch alone, like a time limit, never counts as changed.
    """
    if not old:  # a user's own Trainer stores none
        return []
    # A run that is older than a setting ran as that setting's default does.
    old_values = flatten(defaults) | flatten(old)
    changed = []
    for key, value in flatten(new).items():
        if key in old_values and key not in OF_ONE_LAUNCH and not is_same(old_values[key], value):
            changed.append(Change(key, old_values[key], value))
    return changed


def is_same(old: Any, new: Any) -> bool:
    """Tell whether two values of a setting mean the same, however a path or URL is spelt."""
    return bool(_comparable(old) == _comparable(new))


def _comparable(value: Any) -> Any:
    """Reduce a setting's value to a form in which two spellings of a path or URL are equal.

    A URL loses its secrets, or the hash that a saved run has in their place. A path loses a leading
    `./`.
    """
    if isinstance(value, list):
        return [_comparable(item) for item in value]
    if isinstance(value, str):
        return str(Place(value)).removeprefix("./")
    return scrubbed(value)


def refuse_fixed_changes(changed: list[Change], checkpoint: Path, step: int) -> None:
    """Refuse to resume at this step if a setting has changed that the run so far depends on."""
    forbidden = [change for change in changed if _is_forbidden(change, step)]
    if not forbidden:
        return
    lines = ["these settings cannot change:", *map(str, forbidden)]
    if any(change.key == "data.weight_changes" for change in forbidden):
        lines.append(f"(keep its entries before step {step:,}; the later ones may change)")
    raise cannot_resume("\n  ".join(lines), checkpoint)


def _is_forbidden(change: Change, step: int) -> bool:
    """Tell whether this change of a setting is forbidden when a run resumes at `step`."""
    if change.key == "data.weight_changes":  # only its entries for later steps may change
        return _entries_before(step, change.old) != _entries_before(step, change.new)
    are_classes = isinstance(change.old, dict) and isinstance(change.new, dict)
    if change.key == "model.optimizer" and are_classes:  # the class is fixed, but not its arguments
        return change.old.get("class_path") != change.new.get("class_path")
    return on_resume(change.key) is OnResume.FIXED


def _entries_before(step: int, weight_changes: Any) -> dict[int, Any]:
    """Return the entries of `data.weight_changes` that have taken effect before this step.

    That setting is None, or maps a step to the sources' weights from then on, like {800: [1, 3]}.
    """
    by_step = {int(first_step): weights for first_step, weights in (weight_changes or {}).items()}
    return {first_step: weights for first_step, weights in by_step.items() if first_step < step}
