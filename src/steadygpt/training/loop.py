"""All that touches Lightning's private state. `tests/training/test_loop.py` tries each use.

Lightning can resume only at the end of an epoch, and we resume at any step. So it is given the
whole run as one long epoch, and this file keeps its counters and epoch hooks in line with the data.

These functions put something in the place of a method: `replace_train_loader`, `before_each_batch`,
`take_over_sigterm`, `log_by_optimizer_step`, `skip_empty_hooks`, `without_logging` and `as_step`.
"""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields, replace
from datetime import timedelta
from functools import partial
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


@dataclass(frozen=True)
class Limits:
    """The Trainer's settings that are translated while it runs one long epoch."""

    max_steps: int
    accumulate_grad_batches: int
    val_check_interval: Any
    check_val_every_n_epoch: int | None
    limit_train_batches: int | float


_stated: WeakKeyDictionary[Trainer, Limits] = WeakKeyDictionary()
_stated_epochs: WeakKeyDictionary[Trainer, int | None] = WeakKeyDictionary()


def stated_limits(trainer: Trainer) -> Limits:
    """As the user gave them, also while others are imposed."""
    values: list[Any] = [getattr(trainer, field.name, None) for field in fields(Limits)]
    return _stated.get(trainer) or Limits(*values)


def impose_limits(trainer: Trainer, limits: Limits) -> None:
    _stated[trainer] = stated_limits(trainer)
    for name, value in asdict(limits).items():
        setattr(trainer.fit_loop.epoch_loop if name == "max_steps" else trainer, name, value)


def restate_max_steps(trainer: Trainer, steps: int) -> None:
    """In the middle of a run."""
    _stated[trainer] = replace(stated_limits(trainer), max_steps=steps)
    trainer.fit_loop.epoch_loop.max_steps = steps


def show_epochs(trainer: Trainer, epochs: int) -> None:
    """Tell progress bars the run's epochs. Nothing stops by them inside the one long epoch."""
    _stated_epochs.setdefault(trainer, trainer.max_epochs)
    trainer.fit_loop.max_epochs = epochs


def stated_epochs(trainer: Trainer) -> int | None:
    """Return `max_epochs` as the user gave it."""
    return _stated_epochs.get(trainer, trainer.max_epochs)


def restore(trainer: Trainer) -> None:
    """Leave the Trainer as its user made it."""
    trainer.fit_loop.max_epochs = _stated_epochs.pop(trainer, trainer.max_epochs)
    if trainer in _stated:
        impose_limits(trainer, _stated[trainer])
        del _stated[trainer]
    vars(trainer.fit_loop._data_source).pop("dataloader", None)
    vars(trainer._logger_connector).pop("log_metrics", None)
    vars(trainer.strategy).pop("on_train_batch_start", None)


def trainer_of(module: LightningModule) -> Trainer | None:
    """The public property raises where there is none, as in `load_from_checkpoint`."""
    return module._trainer


# The training loader


def given_train_loader(trainer: Trainer) -> Any:
    """From the data module, the module or the arguments of `fit`, whichever has it."""
    source = trainer.fit_loop._data_source
    return type(source).dataloader(source)


def replace_train_loader(trainer: Trainer, make: Callable[[], Any]) -> None:
    vars(trainer.fit_loop._data_source)["dataloader"] = make


# Counters


def _epoch_counts(epoch: int) -> dict[str, int]:
    return {"ready": epoch + 1, "started": epoch + 1, "processed": epoch, "completed": epoch}


def restate_progress(checkpoint: dict[str, Any], accumulation: int, epoch: int) -> None:
    """Make the saved counters say "between two steps, with any validation done".

    That is true of each of our checkpoints, whichever hook saved it, and it still holds when the
    batch has been divided another way.
    """
    saved, step = checkpoint["loops"]["fit_loop"], checkpoint["global_step"]
    batches = dict.fromkeys(("ready", "started", "processed", "completed"), step * accumulation)
    optimizer_progress = "epoch_loop.automatic_optimization.optim_progress"
    checkpoint["loops"]["fit_loop"] = {
        "epoch_progress": {"total": _epoch_counts(epoch), "current": _epoch_counts(epoch)},
        "epoch_loop.batch_progress": {"total": batches, "current": batches, "is_last_batch": False},
        "epoch_loop.state_dict": {"_batches_that_stepped": step},
        optimizer_progress: saved[optimizer_progress],
    }


def resize_steps(trainer: Trainer, accumulation: int, steps: int) -> None:
    """Between two steps. Lightning then counts as if every step had had this many batches."""
    loop, done = trainer.fit_loop, trainer.global_step * accumulation
    trainer.accumulate_grad_batches, loop.epoch_loop.max_steps = accumulation, steps
    batches = dict.fromkeys(("ready", "started", "processed", "completed"), done)
    progress = {"total": batches, "current": batches, "is_last_batch": False}
    loop.epoch_loop.batch_progress.load_state_dict(progress)
    assert loop._data_fetcher is not None
    loop._data_fetcher.fetched = done
    loop._data_fetcher.length = loop.max_batches = steps * accumulation


def validate_after_this_step(trainer: Trainer, is_due: bool) -> None:
    last_batch = (trainer.global_step + 1) * trainer.accumulate_grad_batches
    trainer.val_check_batch = last_batch if is_due else last_batch + 1


def before_each_batch(trainer: Trainer, hook: Callable[[], None]) -> None:
    """After every callback's `on_train_batch_start`, and the module's."""
    strategy = trainer.strategy

    def on_train_batch_start(*args: Any, **kwargs: Any) -> None:
        hook()
        type(strategy).on_train_batch_start(strategy, *args, **kwargs)

    vars(strategy)["on_train_batch_start"] = on_train_batch_start


def end_epoch(trainer: Trainer) -> None:
    """What Lightning does at an epoch's end: hooks, metrics by epoch, and schedulers by epoch."""
    connector = trainer._logger_connector
    connector.epoch_end_reached()
    call._call_callback_hooks(trainer, "on_train_epoch_end", monitoring_callbacks=False)
    call._call_lightning_module_hook(trainer, "on_train_epoch_end")
    call._call_callback_hooks(trainer, "on_train_epoch_end", monitoring_callbacks=True)
    connector.on_epoch_end()
    for on_plateau in (False, True):
        trainer.fit_loop.epoch_loop.update_lr_schedulers("epoch", on_plateau)
    connector.update_train_epoch_metrics()


def start_epoch(trainer: Trainer, epoch: int, callbacks: list[Callback]) -> None:
    """Count a new epoch, and call the hook for its start of these callbacks and of the module."""
    counts = _epoch_counts(epoch)
    trainer.fit_loop.epoch_progress.load_state_dict({"total": counts, "current": counts})
    module = trainer.lightning_module
    module._current_fx_name = "on_train_epoch_start"  # or `self.log` would refuse the hook
    for callback in callbacks:
        callback.on_train_epoch_start(trainer, module)
    module._current_fx_name = None
    call._call_lightning_module_hook(trainer, "on_train_epoch_start")


_HOOKS_OF_A_BATCH = (
    *("on_train_batch_start", "on_before_zero_grad", "on_before_backward", "on_after_backward"),
    *("on_before_optimizer_step", "on_train_batch_end"),
)


def skip_empty_hooks(callback: Callback) -> None:
    """Lightning profiles each call of a hook, and passes over one that is not callable."""
    for hook in _HOOKS_OF_A_BATCH:
        if getattr(type(callback), hook) is getattr(Callback, hook):
            vars(callback).setdefault(hook, None)


# Signals


def take_over_sigterm(trainer: Trainer, take: Callable[[], None]) -> None:
    """Calls `take` as soon as Lightning has put in its handler.

    Lightning's own would end the run with the status 0, and with no save.
    """
    connector = trainer._signal_connector

    def register() -> None:
        del vars(connector)["register_signal_handlers"]
        connector.register_signal_handlers()
        take()
        if connector.received_sigterm:  # in between the two
            connector.received_sigterm = False
            signal.raise_signal(signal.SIGTERM)

    vars(connector)["register_signal_handlers"] = register


# `self.log`


def log_by_optimizer_step(trainer: Trainer) -> None:
    """Put `self.log` on our axis, where the first update is step 1. Lightning's begins at 0."""
    connector = trainer._logger_connector
    stock = partial(type(connector).log_metrics, connector)

    def log_metrics(metrics: dict[str, Any], step: int | None = None) -> None:
        stock(metrics, trainer.global_step if step is None and "step" not in metrics else step)

    vars(connector)["log_metrics"] = log_metrics


def weigh_logged_means(trainer: Trainer, tokens: int) -> None:
    """Count this held-out batch by its scored tokens, in each mean that states no `batch_size`.

    Lightning would count its rows, of which a padded one or a short chat holds fewer tokens.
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
    """Call `loss` as the strategy calls `training_step`: inside DDP's wrapper and autocast."""
    module = trainer.lightning_module
    vars(module)["training_step"] = loss
    try:
        with without_logging(module):
            return trainer.strategy.training_step()
    finally:
        del vars(module)["training_step"]


def count_logged_steps(trainer: Trainer) -> None:
    """This count decides which steps are logged, and Lightning adds one to it on some resumes."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = trainer.global_step


def names_logged(trainer: Trainer) -> set[str]:
    """By `self.log`, in the loop that is running."""
    results = (trainer._results or {}).values()
    return {each.meta.name for each in results if not (each.has_reset or each.meta.forked)}


def epoch_sums(trainer: Trainer) -> dict[str, tuple[float, int]]:
    """Of each number that training logs with `on_epoch`, with its weight. Lightning saves none."""
    return {
        key: (float(each.value), int(getattr(each, "cumulated_batch_size", 0)))
        for key, each in trainer.fit_loop.epoch_loop._results.items()
        if each.meta.on_epoch and each.is_tensor and not each.has_reset
    }


def epoch_metrics(trainer: Trainer) -> list[str]:
    """Name the module's torchmetrics objects that training logs with `on_epoch`."""
    results = trainer.fit_loop.epoch_loop._results.values()
    names = [each.meta.metric_attribute for each in results if each.meta.on_epoch]
    return [name for name in names if name]


def add_epoch_sums(trainer: Trainer, earlier: dict[str, tuple[float, int]]) -> None:
    """Takes out of `earlier` those that have been logged again."""
    results = trainer.fit_loop.epoch_loop._results
    for key in earlier.keys() & results.keys():
        each, (value, weight) = results[key], earlier.pop(key)
        if each.meta.is_max_reduction or each.meta.is_min_reduction:
            each.value = each.meta.reduce_fx(each.value, each.value.new_tensor(value))
        else:
            each.value = each.value + value
        if each.meta.is_mean_reduction:
            each.cumulated_batch_size = each.cumulated_batch_size + weight


# Clipping


def allow_clipping(optimizer: Optimizer) -> None:
    """Let `self.clip_gradients` take a fused optimizer, in a run that scales no loss.

    Lightning refuses one under any mixed precision, since under fp16 it would unscale too late.
    """
    if getattr(optimizer, "_step_supports_amp_scaling", False):
        vars(optimizer)["_step_supports_amp_scaling"] = False


# Loggers and strategies


def name_version(logger: Any, version: str) -> None:
    """Choose the folder of a logger that has been built, unless its user has named one."""
    if getattr(logger, "_version", "") is None:
        logger._version = version


def timeout_of(strategy: Any) -> timedelta | None:
    """Return how long the strategy's processes wait for one another."""
    return strategy._timeout


# BatchSizeFinder and LearningRateFinder


def tuned_setting(trainer: Trainer, finder: Callback) -> str | None:
    """The attribute that a finder sets. Our learning rate has another name than it looks for."""
    if isinstance(finder, BatchSizeFinder):
        return finder._batch_arg_name
    if not (isinstance(finder, LearningRateFinder) and finder._update_attr):
        return None
    names = ("lr", "learning_rate", "peak_lr")
    present = (name for name in names if lightning_hasattr(trainer.lightning_module, name))
    finder._attr_name = finder._attr_name or next(present, "")
    return finder._attr_name


def is_resuming(trainer: Trainer) -> bool:
    """Not so when a finder loads the file that it saved before its trials."""
    name = Path(str(trainer.ckpt_path or "")).name
    is_finders = name.startswith((".scale_batch_size_", ".lr_find_"))
    return trainer.state.fn == "fit" and bool(name) and not is_finders


def forget_trials(trainer: Trainer) -> None:
    """After a finder: new loaders, and an optimizer and a schedule for what it has found."""
    loop = trainer.fit_loop
    loop._combined_loader = loop.epoch_loop.val_loop._combined_loader = None
    loop.restarting = loop.epoch_loop.restarting = trainer.should_stop = False
    trainer._checkpoint_connector._ckpt_path = None
    trainer.strategy.setup_optimizers(trainer)
