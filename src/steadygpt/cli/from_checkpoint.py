"""A command that goes on from a checkpoint: which one that is, and the settings that it brings."""

from copy import deepcopy
from pathlib import Path
from typing import Any

from jsonargparse import Namespace

from steadygpt.cli.model_names import expand_model_names
from steadygpt.cli.parser import STOCK_KEYS
from steadygpt.cli.parsing import known_keys
from steadygpt.cli.request import Request
from steadygpt.runs.checkpoint import Checkpoint
from steadygpt.runs.experiment import Experiment
from steadygpt.runs.finding import find_checkpoint
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.locating import fetched
from steadygpt.runs.names import OF_THE_NEWEST, holder_of, run_called
from steadygpt.runs.restoring import (
    changes,
    check_lost_settings,
    refuse_fixed_changes,
    restorable_settings,
)
from steadygpt.runs.settings import Change, flatten
from steadygpt.seams.shipped import refuse_run_of_deleted_addon
from steadygpt.support.places import scrubbed


def checkpoint_for(request: Request) -> Checkpoint | None:
    """Read the checkpoint that `--ckpt_path` and `--auto_resume` mean. None starts a new run."""
    config = request.config
    ckpt_path = _path_to_auto_resume(request) if config.auto_resume else config.ckpt_path
    if not ckpt_path:
        return None
    is_fit = request.command == "fit"
    writes_to_run = is_fit and not request.is_branch  # `--branch` trains on in a new run's folder
    # Given a run's folder, `fit` takes the latest checkpoint, and other commands take the best.
    checkpoint = find_checkpoint(ckpt_path, request.root, latest=is_fit, writes=writes_to_run)
    refuse_run_of_deleted_addon(checkpoint.extras, trains=is_fit)
    # Only its settings are needed here. Its tensors would keep the file memory-mapped.
    return checkpoint.without_tensors()


def _path_to_auto_resume(request: Request) -> str | None:
    """Return the run or checkpoint that `--auto_resume` continues, or None to start a new run.

    `--auto_resume` lets the same command be repeated: the first launch starts a run, and each later
    launch resumes that run. The run is found by its `--name`, or else by its settings.

    With `--branch`, which forks a new run from a checkpoint, only the first launch forks. A later
    launch resumes the fork, and clears `request.is_branch` as a side effect.
    """
    ckpt_path = request.config.ckpt_path
    run_name = request.config.get("name")
    root = request.root
    if request.is_branch:
        if run_name:
            earlier_branch = holder_of(run_name, root)
        else:
            earlier_branch = _experiment_of(request).branch_in(root, ckpt_path)
        if not earlier_branch:  # this is the first launch, so branch off from the named checkpoint
            return ckpt_path
        request.is_branch = False
        return str(earlier_branch.path)
    if ckpt_path in (None, "last"):  # the user has named no particular checkpoint
        run = holder_of(run_name, root) if run_name else _experiment_of(request).run_in(root)
        return str(run.path) if run else None
    # On the first launch the named checkpoint does not exist yet, and a new run starts.
    return ckpt_path if _exists(ckpt_path, root) else None


def _experiment_of(request: Request) -> Experiment:
    """Collect the command's settings, for finding an earlier run that was started with them."""
    expand_model_names(request)  # a run has stored a model's path, and not a name like `best`
    settings = flatten(request.settings())
    return Experiment(
        settings=scrubbed(settings),  # without secrets, as a run stores them
        stated=request.stated & settings.keys(),
        defaults=flatten(request.defaults()),
        criteria=request.criteria,  # options that choose settings, like `--budget`
    )


def _exists(ckpt_path: str, root: Path) -> bool:
    """Tell whether `--ckpt_path` names a run or a file that is there."""
    if ckpt_path in OF_THE_NEWEST:  # `last` or `best`
        return RunFolder.newest(root) is not None
    if run_called(ckpt_path, root):  # a run's `--name`
        return True
    # A path, or a URL that is downloaded first. Of a remote run, "one" checkpoint is enough.
    return fetched(ckpt_path, "one").exists()


def saved_config(request: Request, checkpoint: Checkpoint) -> Namespace:
    """Return the checkpoint's settings as a config, to serve as the command's defaults.

    The caller parses the flags and config files on top of it, so that those win.
    """
    is_fit = request.command == "fit"
    defaults = flatten(request.defaults())
    requested = flatten(request.settings())
    left_at_default = {key: value for key, value in defaults.items() if requested[key] == value}
    parser_keys = known_keys(request.parser)
    keys_of_user_classes = [  # `STOCK_KEYS` are those of the built-in classes
        key for key in parser_keys if key.startswith(("model.", "data.")) and key not in STOCK_KEYS
    ]
    # A checkpoint is untrusted, so the user must give again any setting that names code to import.
    saved = restorable_settings(
        checkpoint, parser_keys, keys_of_user_classes, left_at_default, training=is_fit
    )
    check_lost_settings(checkpoint, requested, is_resumed=is_fit and not request.is_branch)

    # The checkpoint also records how its text was read. That fills in any `data.*` not in `saved`.
    data_defaults = flatten({"data": checkpoint.extras["data_defaults"]})
    known_data_defaults = {key: value for key, value in data_defaults.items() if key in parser_keys}
    settings = deepcopy(known_data_defaults | saved)  # the parser changes lists in place
    return request.parser.parse_object(settings)


def clear_stale_decay_changes(request: Request, stored: dict[str, Any]) -> None:
    """Forget how `--budget` has moved the end of the decay, if the user now sets a new end."""
    old_model = request.saved_settings.get("model", {})
    new_model = stored["model"]
    has_new_end = new_model.get("decay_steps") != old_model.get("decay_steps")
    has_old_record = new_model.get("decay_changes") == (old_model.get("decay_changes") or {})
    if has_new_end and has_old_record:
        new_model["decay_changes"] = None
        request.config.model.decay_changes = None


def changes_since(request: Request, checkpoint: Checkpoint, stored: dict[str, Any]) -> list[Change]:
    """List how this launch's settings (`stored`) differ from the run's. Refuse any fixed one."""
    saved = request.saved_settings
    changed = changes(scrubbed(saved), scrubbed(stored), request.defaults())  # ignoring secrets
    refuse_fixed_changes(changed, checkpoint.path, checkpoint.step)
    return changed


def implied_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the settings by which a launch takes its weights and tokenizer from the checkpoint.

    They replace `model.init_from` and the like, so that a resume does not need the model or the
    tokenizer that the run began with.
    """
    implied: dict[str, Any] = {"model.init_from": None}
    if checkpoint.has_tokenizer:
        implied["data.tokenizer"] = str(checkpoint.path)
    if checkpoint.has_shape:  # its sizes are known, unlike those of a user's arbitrary network
        implied["model.max_context_length"] = checkpoint.base_shape.context_length
    return implied


def request_so_far(checkpoint: Checkpoint, changed: list[Change]) -> dict[str, Any]:
    """Return the checkpoint's record of the user's request, updated with this resume's changes.

    `--auto_resume` recognizes a run by this record. Its list "stated" has the settings that the
    user has ever given, and its list "changed" has the settings that a resume has changed. Each
    setting in `changed` is added to both lists.
    """
    record = dict(checkpoint.extras.get("request", {}))
    changed_keys = [change.key for change in changed]
    for list_name in ("stated", "changed"):
        keys = sorted({*record.get(list_name, ()), *changed_keys})
        if keys:
            record[list_name] = keys
    return record
