"""All that touches Lightning's private state. `tests/training/test_loop.py` tries each use.

Lightning can resume only at the end of an epoch, and we resume at any step. So it is given the
whole run as one long epoch, and this file keeps its counters and epoch hooks in line with the data.

Some functions replace a method of one object, by `vars(object)[name] = ...`. That hides the class's
method until the entry is deleted.
"""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields, replace
from datetime import timedelta
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities.parsing import lightning_hasattr
from torch.optim import Optimizer

FINDERS = (BatchSizeFinder, LearningRateFinder)
HANDED_BACK = ".temp.ckpt"  # the bare weights, which forked processes return to a notebook


# The Trainer's limits


@dataclass(frozen=True)
class Limits:
    """The Trainer's settings that are translated while it runs one long epoch."""

    max_steps: int
    accumulate_grad_batches: int
    val_check_interval: Any
    check_val_every_n_epoch: int | None
    limit_train_batches: int | float


# What the user gave each Trainer, for as long as it holds our values instead.
_stated_limits: WeakKeyDictionary[Trainer, Limits] = WeakKeyDictionary()
_stated_epochs: WeakKeyDictionary[Trainer, int | None] = WeakKeyDictionary()


def stated_limits(trainer: Trainer) -> Limits:
    """Return the limits that the user gave the Trainer, even after `impose_limits` changed them."""
    if trainer in _stated_limits:
        return _stated_limits[trainer]
    values: list[Any] = [getattr(trainer, field.name, None) for field in fields(Limits)]
    return Limits(*values)


def impose_limits(trainer: Trainer, limits: Limits) -> None:
    """Overwrite the Trainer's limits, like `max_steps`, and keep the user's for `restore`."""
    _stated_limits[trainer] = stated_limits(trainer)  # still the user's, even on a second call
    for name, value in asdict(limits).items():
        # The Trainer's `max_steps` is a property that reads the loop's.
        owner = trainer.fit_loop.epoch_loop if name == "max_steps" else trainer
        setattr(owner, name, value)


def restate_max_steps(trainer: Trainer, steps: int) -> None:
    """Change `max_steps` in the middle of a run, as if the user had given that number.

    The budget add-on does this, so that a run ends on time.
    """
    _stated_limits[trainer] = replace(stated_limits(trainer), max_steps=steps)
    trainer.fit_loop.epoch_loop.max_steps = steps


def show_epochs(trainer: Trainer, epochs: int) -> None:
    """Set `max_epochs` for progress bars to show, and keep the user's value for `restore`."""
    _stated_epochs.setdefault(trainer, trainer.max_epochs)
    trainer.fit_loop.max_epochs = epochs


def stated_epochs(trainer: Trainer) -> int | None:
    """Return `max_epochs` as the user gave it."""
    return _stated_epochs.get(trainer, trainer.max_epochs)


def restore(trainer: Trainer) -> None:
    """Undo this file's changes to the Trainer: put back the user's limits and patched methods."""
    trainer.fit_loop.max_epochs = _stated_epochs.pop(trainer, trainer.max_epochs)
    if trainer in _stated_limits:
        impose_limits(trainer, _stated_limits[trainer])
        del _stated_limits[trainer]  # only now, since `impose_limits` stores this entry again
    # Undo `replace_train_loader`, `log_by_optimizer_step` and `before_each_batch`.
    vars(trainer.fit_loop._data_source).pop("dataloader", None)
    vars(trainer._logger_connector).pop("log_metrics", None)
    vars(trainer.strategy).pop("on_train_batch_start", None)


def trainer_of(module: LightningModule) -> Trainer | None:
    """Return the module's Trainer, or None, where `module.trainer` would raise."""
    return module._trainer


# The training loader


def given_train_loader(trainer: Trainer) -> Any:
    """Return the user's training loader, wherever it is from, also after `replace_train_loader`."""
    source = trainer.fit_loop._data_source
    return type(source).dataloader(source)  # the class's method, which is never replaced


def replace_train_loader(trainer: Trainer, make: Callable[[], Any]) -> None:
    """Have Lightning call `make` for its training loader, in place of asking for the user's."""
    vars(trainer.fit_loop._data_source)["dataloader"] = make


# Counters


def _epoch_progress(epoch: int) -> dict[str, Any]:
    """Return Lightning's counters of epochs while this one, counted from 0, is under way."""
    # This epoch counts as ready and started. Only the earlier ones are processed and completed.
    counts = {"ready": epoch + 1, "started": epoch + 1, "processed": epoch, "completed": epoch}
    return {"total": counts, "current": dict(counts)}


def _batch_progress(batches_done: int) -> dict[str, Any]:
    """Return Lightning's counters of batches, as they stand between two batches."""
    counts = dict.fromkeys(("ready", "started", "processed", "completed"), batches_done)
    return {"total": counts, "current": counts, "is_last_batch": False}


def restate_progress(checkpoint: dict[str, Any], accumulation: int, epoch: int) -> None:
    """Rewrite Lightning's counters in a loaded checkpoint, so that it resumes at a step's start.

    The saved counters depend on which hook saved the checkpoint, and on the batches per step of
    that time. `accumulation` is the batches per step of the resumed run.
    """
    saved = checkpoint["loops"]["fit_loop"]
    step = checkpoint["global_step"]
    batches_done = step * accumulation
    optimizer_key = "epoch_loop.automatic_optimization.optim_progress"  # it holds `global_step`
    checkpoint["loops"]["fit_loop"] = {
        "epoch_progress": _epoch_progress(epoch),
        "epoch_loop.batch_progress": _batch_progress(batches_done),
        "epoch_loop.state_dict": {"_batches_that_stepped": step},
        optimizer_key: saved[optimizer_key],
    }


def resize_steps(trainer: Trainer, accumulation: int, steps: int) -> None:
    """Set the batches per step (`accumulation`) and the run's `steps`. Call it between two steps.

    Lightning ends a step when its batch count is a multiple of `accumulation`. So that count is
    reset, as if every earlier step had had `accumulation` batches too.
    """
    fit_loop = trainer.fit_loop
    batches_done = trainer.global_step * accumulation
    batches_in_run = steps * accumulation
    trainer.accumulate_grad_batches = accumulation
    fit_loop.epoch_loop.max_steps = steps
    fit_loop.epoch_loop.batch_progress.load_state_dict(_batch_progress(batches_done))
    fit_loop.max_batches = batches_in_run
    # The fetcher keeps its own count and length, by which it finds the last batch.
    assert fit_loop._data_fetcher is not None
    fit_loop._data_fetcher.fetched = batches_done
    fit_loop._data_fetcher.length = batches_in_run


def validate_after_this_step(trainer: Trainer, is_due: bool) -> None:
    """Make Lightning validate after the step that begins now if `is_due`, and otherwise not.

    Lightning validates whenever its batch count is a multiple of `val_check_batch`.
    """
    batches_after_step = (trainer.global_step + 1) * trainer.accumulate_grad_batches
    beyond_this_step = batches_after_step + 1
    trainer.val_check_batch = batches_after_step if is_due else beyond_this_step


# Hooks


def before_each_batch(trainer: Trainer, hook: Callable[[], None]) -> None:
    """Call `hook` before each batch, after every callback's and the module's own hook for that."""
    strategy = trainer.strategy  # whose hook Lightning calls last

    def on_train_batch_start(*args: Any, **kwargs: Any) -> None:
        hook()
        type(strategy).on_train_batch_start(strategy, *args, **kwargs)

    vars(strategy)["on_train_batch_start"] = on_train_batch_start  # patches only this instance


def end_epoch(trainer: Trainer) -> None:
    """Do what Lightning does at an epoch's end, in its order."""
    connector = trainer._logger_connector
    connector.epoch_end_reached()

    # The hooks. Callbacks that monitor a metric come last, since the module may log it in its hook.
    call._call_callback_hooks(trainer, "on_train_epoch_end", monitoring_callbacks=False)
    call._call_lightning_module_hook(trainer, "on_train_epoch_end")
    call._call_callback_hooks(trainer, "on_train_epoch_end", monitoring_callbacks=True)
    connector.on_epoch_end()

    # Step the per-epoch schedulers, and then log the per-epoch metrics.
    trainer.fit_loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
    trainer.fit_loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
    connector.update_train_epoch_metrics()


def start_epoch(trainer: Trainer, epoch: int, callbacks: list[Callback]) -> None:
    """Count a new epoch, and call `on_train_epoch_start` of these callbacks and of the module."""
    trainer.fit_loop.epoch_progress.load_state_dict(_epoch_progress(epoch))
    module = trainer.lightning_module
    module._current_fx_name = "on_train_epoch_start"  # or `self.log` would refuse the hook
    for callback in callbacks:
        callback.on_train_epoch_start(trainer, module)
    module._current_fx_name = None
    call._call_lightning_module_hook(trainer, "on_train_epoch_start")


_HOOKS_OF_A_BATCH = (
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
)


def skip_empty_hooks(callback: Callback) -> None:
    """Set each hook of a batch that the callback does not define to None, which saves time.

    Lightning profiles each call of a hook, even an empty one, but skips one that is not callable.
    """
    for hook in _HOOKS_OF_A_BATCH:
        is_inherited = getattr(type(callback), hook) is getattr(Callback, hook)
        if is_inherited:
            vars(callback).setdefault(hook, None)


# Signals


def take_over_sigterm(trainer: Trainer, set_our_handlers: Callable[[], None]) -> None:
    """Call `set_our_handlers` as soon as Lightning has set its own handler of SIGTERM.

    Lightning's would end the run with the status 0, and with no save.
    """
    connector = trainer._signal_connector

    def register() -> None:
        """Set Lightning's handlers and then ours, and pass on a signal that came in between."""
        del vars(connector)["register_signal_handlers"]  # which uncovers Lightning's method
        connector.register_signal_handlers()
        set_our_handlers()
        if connector.received_sigterm:
            connector.received_sigterm = False
            signal.raise_signal(signal.SIGTERM)

    vars(connector)["register_signal_handlers"] = register


# `self.log`


def log_by_optimizer_step(trainer: Trainer) -> None:
    """Make `self.log` number the first update as step 1, like our curves. Lightning would say 0."""
    connector = trainer._logger_connector

    def log_metrics(metrics: dict[str, Any], step: int | None = None) -> None:
        if step is None and "step" not in metrics:  # a module may log a step of its own choice
            step = trainer.global_step
        type(connector).log_metrics(connector, metrics, step)

    vars(connector)["log_metrics"] = log_metrics


def weigh_logged_means(trainer: Trainer, tokens: int) -> None:
    """Weight the current evaluation batch by its scored `tokens` in the means of `self.log`.

    Lightning would weight it by its number of rows, though a padded row holds fewer tokens. A
    `self.log` call that passes its own `batch_size` keeps that weight.
    """
    assert trainer._results is not None
    trainer._results.batch_size = tokens


@contextmanager
def without_logging(module: LightningModule) -> Iterator[None]:
    """Make `self.log` do nothing, while a step runs outside Lightning's loops."""
    vars(module)["log"] = lambda *args, **options: None
    try:
        yield
    finally:
        del vars(module)["log"]


def as_step(trainer: Trainer, loss: Callable[[], Any]) -> Any:
    """Call `loss` as the strategy calls `training_step`: inside DDP's wrapper and autocast.

    A dry run, which is a pass outside Lightning's loop, thus takes the same path as a real step.
    """
    module = trainer.lightning_module
    vars(module)["training_step"] = loss  # hides the class's method, until it is deleted below
    try:
        with without_logging(module):
            return trainer.strategy.training_step()
    finally:
        del vars(module)["training_step"]


def count_logged_steps(trainer: Trainer) -> None:
    """Reset the step counter that Lightning compares with `log_every_n_steps`.

    Some resumes leave the counter one too high, which would shift the logged steps by one.
    """
    trainer.fit_loop.epoch_loop._batches_that_stepped = trainer.global_step


def names_logged(trainer: Trainer) -> set[str]:
    """Return the names that `self.log` has given a value in the loop that is running."""
    names = set()
    for result in (trainer._results or {}).values():
        has_value = not result.has_reset
        # "loss" logged both by step and by epoch is renamed to "loss_step" and "loss_epoch".
        is_renamed = result.meta.forked
        if has_value and not is_renamed:
            names.add(result.meta.name)
    return names


def epoch_sums(trainer: Trainer) -> dict[str, tuple[float, int]]:
    """Return the sum and the weight so far of each number that training logs with `on_epoch`.

    Lightning saves neither, so a run that is resumed within an epoch would lose them.
    """
    sums = {}
    for key, result in trainer.fit_loop.epoch_loop._results.items():
        if result.meta.on_epoch and result.is_tensor and not result.has_reset:
            weight = getattr(result, "cumulated_batch_size", 0)  # only a mean has one
            sums[key] = (float(result.value), int(weight))
    return sums


def epoch_metrics(trainer: Trainer) -> list[str]:
    """Name the module's torchmetrics objects that training logs with `on_epoch`."""
    results = trainer.fit_loop.epoch_loop._results.values()
    names = [result.meta.metric_attribute for result in results if result.meta.on_epoch]
    return [name for name in names if name]  # a plain number has none


def add_epoch_sums(trainer: Trainer, saved_sums: dict[str, tuple[float, int]]) -> None:
    """Merge the epoch's sums from before a resume into Lightning's running sums.

    Lightning has a running sum only for a name that has been logged since the resume. Each merged
    name is removed from `saved_sums`, and the other names stay there for a later call.
    """
    results = trainer.fit_loop.epoch_loop._results
    for key in saved_sums.keys() & results.keys():
        result = results[key]
        value, weight = saved_sums.pop(key)
        if result.meta.is_max_reduction or result.meta.is_min_reduction:
            result.value = result.meta.reduce_fx(result.value, result.value.new_tensor(value))
        else:
            result.value = result.value + value
        if result.meta.is_mean_reduction:
            result.cumulated_batch_size = result.cumulated_batch_size + weight


# Clipping


def allow_clipping(optimizer: Optimizer) -> None:
    """Let `self.clip_gradients` take a fused optimizer, in a run that scales no loss.

    Under fp16 a fused optimizer unscales the gradients too late for clipping. For that reason
    Lightning refuses to clip under any mixed precision, even bf16, which has no loss scaling.
    """
    if getattr(optimizer, "_step_supports_amp_scaling", False):
        # Lightning recognizes a fused optimizer by this flag.
        vars(optimizer)["_step_supports_amp_scaling"] = False


# Loggers and strategies


def name_version(logger: Any, version: str) -> None:
    """Choose the folder of a logger that has been built, unless its user has named one."""
    # Lightning's loggers name their folder by `_version`, and pick a number while it is None.
    has_unnamed_folder = hasattr(logger, "_version") and logger._version is None
    if has_unnamed_folder:
        logger._version = version


def timeout_of(strategy: Any) -> timedelta | None:
    """Return how long the strategy's processes wait for one another."""
    return strategy._timeout


# BatchSizeFinder and LearningRateFinder


def tuned_setting(trainer: Trainer, finder: Callback) -> str | None:
    """Name the attribute that a finder will set, or return None for a callback that sets none.

    This also sets a LearningRateFinder's attribute if the user has named none, since Lightning
    would not look for our `peak_lr`. The result is "" if the module has none of the usual names.
    """
    if isinstance(finder, BatchSizeFinder):
        return finder._batch_arg_name
    if not isinstance(finder, LearningRateFinder):
        return None
    if not finder._update_attr:  # the finder only suggests a rate
        return None
    # Take the first of the usual names that the module has.
    if not finder._attr_name:
        names = ("lr", "learning_rate", "peak_lr")
        present = (name for name in names if lightning_hasattr(trainer.lightning_module, name))
        finder._attr_name = next(present, "")
    return finder._attr_name


def is_resuming(trainer: Trainer) -> bool:
    """Tell whether this `fit` goes on from a checkpoint.

    The temporary checkpoint that a `BatchSizeFinder` or `LearningRateFinder` loads does not count.
    """
    file_name = Path(str(trainer.ckpt_path or "")).name
    is_finders_file = file_name.startswith((".scale_batch_size_", ".lr_find_"))
    return trainer.state.fn == "fit" and bool(file_name) and not is_finders_file


def forget_trials(trainer: Trainer) -> None:
    """Reset the Trainer after a batch size or learning rate search, to train with the result."""
    fit_loop = trainer.fit_loop

    # The loaders are made anew, perhaps with another batch size.
    fit_loop._combined_loader = None
    fit_loop.epoch_loop.val_loop._combined_loader = None

    # The finder has stopped the Trainer and loaded a checkpoint, and yet this is no resume.
    fit_loop.restarting = False
    fit_loop.epoch_loop.restarting = False
    trainer.should_stop = False
    trainer._checkpoint_connector._ckpt_path = None

    trainer.strategy.setup_optimizers(trainer)  # for the new learning rate and the new length
