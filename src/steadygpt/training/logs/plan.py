"""What `fit` prints before training: its warnings, and the run's plan."""

import logging
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import ParallelStrategy

from steadygpt.data.reading.sources import NEWER_THAN_THE_RUN
from steadygpt.model.family import Family, FamilyNetwork
from steadygpt.model.protocol import is_stock, shape_of
from steadygpt.model.size import count_parameters
from steadygpt.support import display
from steadygpt.support.display import counted, print_rows, row
from steadygpt.training.devices.fast_paths import FastPaths
from steadygpt.training.devices.hardware import describe_hardware
from steadygpt.training.rare_callbacks import weight_average_of
from steadygpt.training.resume.streams import StepStream
from steadygpt.training.text.on_disk import TextOnDisk, example_kind_of, text_of, tokenizer_of

if TYPE_CHECKING:
    from steadygpt.training.run import Run

_OPTIMIZER_NAMES = {"AdamW": "adamw", "MuonAdamW": "muon"}  # as `model.optimizer` has them

log = logging.getLogger(__name__)


class PlanPrinter(Callback):
    """Prints the run's plan.

    It waits until the optimizer is built and any finder has run, so it prints what will happen.
    """

    run: "Run"  # the run sets this, once it has its folder

    def __init__(self) -> None:
        self._has_printed = False

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Print the warnings and then the plan, once."""
        if self._has_printed:  # a callback has gone back to a checkpoint, and fits again
            return
        self._has_printed = True
        for warning in _warnings(self.run):
            log.warning(warning)
        _print_plan(self.run, pl_module)


def _print_plan(run: "Run", module: LightningModule) -> None:
    """Print an overview of the run: its folder, device, data, model, length and learning rate."""
    assert run.state.folder is not None
    print(row("Run", display.short(run.state.folder.path)))

    fast_paths = run.state.fast_paths or FastPaths()
    print(row("Device", _describe_devices(run, fast_paths.compiled)))
    paths_taken = fast_paths.describe()
    if paths_taken:
        print(row("Fast paths", display.wrapped(paths_taken)))

    text = text_of(run.trainer)
    print(row("Text", _describe_text(text) if text else f"from {type(run.data).__name__}"))
    kind = example_kind_of(run.trainer)
    if text and kind:
        print(row("Example", display.printable(kind.preview(text))))

    print(row("Model", f"{_describe_network(module)}, {count_parameters(module):,} parameters"))
    print(row("Length", _describe_length(run)))
    print(row("Rate", _describe_rates(run)))
    print_rows(run.rows_of_addons)
    if run.checkpoint:  # the run is resumed
        from steadygpt.training.logs.resumption import print_resumption

        print_resumption(run, run.checkpoint, _followed_schedule(run))
    print(flush=True)


def _warnings(run: "Run") -> list[str]:
    """List what the run leaves out or cannot do, though the user may expect it."""
    text = text_of(run.trainer)
    warnings = _warnings_on_text(run, text) if text else []
    wants_validation = run.trainer.limit_val_batches
    if wants_validation and not run.trainer.enable_validation:
        warnings.append(
            "There is no val_dataloader or validation_step, so no best checkpoint is kept and "
            "the run cannot stop early."
        )
    tokenizer, _ = tokenizer_of(run.module)
    if tokenizer is None:
        warnings.append(
            "The data module has no `tokenizer`, so there are no samples, and generate, evaluate "
            "and export cannot use this run."
        )
    return warnings


def _warnings_on_text(run: "Run", text: TextOnDisk) -> list[str]:
    """List warnings about the data: its own, files left out, and settings without effect."""
    card = text.card
    warnings = card.warnings()
    for source in card.sources:
        newer_files = source.skipped_files.get(NEWER_THAN_THE_RUN)
        if newer_files:
            warnings.append(
                f"Left out {counted(newer_files, 'file')} in {source.name}, {NEWER_THAN_THE_RUN}. "
                "To train on new text, start a run with --model.init_from."
            )
    last_step = run.state.length.steps
    late_changes = [step for step in text.weight_changes if step >= last_step]
    if late_changes:
        warnings.append(
            f"No effect, since the run ends at step {last_step:,}: "
            f"data.weight_changes at step {late_changes[0]:,}."
        )
    # Only our own sampler can start the sequences at another offset in each epoch.
    if text.shift_windows and not isinstance(run.state.stream, StepStream):
        warnings.append("No effect, since the loader has no StepSampler: data.shift_windows.")
    return warnings


def _describe_devices(run: "Run", is_compiled: bool) -> str:
    """Name the device, say how several work together, and whether a resume is exact on it."""
    trainer = run.trainer
    settings = run.settings["trainer"]
    lines = [describe_hardware(trainer) + (", compiled" if is_compiled else "")]
    if isinstance(trainer.strategy, ParallelStrategy):
        strategy = settings["strategy"]
        if not isinstance(strategy, str) or strategy == "auto":
            strategy = "ddp"  # the default, and what a Strategy object is shown as
        machines = counted(trainer.num_nodes, "machine")
        lines.append(f"{strategy} over {trainer.world_size} of these, on {machines}")
    if trainer.strategy.root_device.type != "cpu" and settings["deterministic"] is not True:
        lines.append("for the same bits after a resume, a GPU needs --trainer.deterministic true")
    return "\n".join(lines)


def _describe_text(text: TextOnDisk) -> str:
    """Name the sources, count their tokens, and say how they are mixed and what was left out."""
    card = text.card
    names = ", ".join(source.name for source in card.sources)
    lines = [
        f"{names}: {card.parts['train'].tokens:,} training and {card.parts['val'].tokens:,} "
        f"validation tokens, vocabulary {card.vocab_size:,}"
    ]
    kind = text.corpus.example_kind
    if kind:
        lines += kind.describe(text)
    for step, weights in sorted(text.weight_changes.items()):
        shares = ", ".join(f"{weight / sum(weights):.0%}" for weight in weights)
        lines.append(f"after step {step:,} their shares are {shares}")

    left_out = 0
    for source in card.sources:
        left_out += sum(source.skipped_files.values())
        left_out += sum(source.dropped_documents.values())
    if left_out:
        subject = counted(left_out, "file or document was", "files or documents were")
        lines.append(f"{subject} left out; prepare says why")
    return "\n".join(lines)


def _describe_network(module: LightningModule) -> str:
    """Give the architecture, depth and width of a GPT or a transformers model, else its class."""
    network = getattr(module, "network", module)
    shape = network.shape if isinstance(network, FamilyNetwork) else shape_of(network)
    if not shape:
        return type(network).__name__
    changed = "" if is_stock(network) else " with parts of your own"
    layers = counted(shape.n_layers, "layer")
    name = f"transformers' {shape.name}" if isinstance(shape, Family) else shape.architecture
    return f"{name}{changed}, {layers} of width {shape.emb_dim}"


def _describe_length(run: "Run") -> str:
    """Say how many steps the run has, how each is divided, and which limit ends it."""
    length = run.state.length
    processes = run.trainer.world_size
    lines = [_describe_steps(run)]

    is_step_divided = length.batch_size != length.phases[0].windows_per_step
    if text_of(run.trainer) and is_step_divided:
        batches_per_process = length.accumulation_after(step=0)
        division = f"each step is {batches_per_process} x {length.batch_size} sequences"
        if processes > 1:
            division += f" in each of {processes} processes"
        lines.append(division)

    for phase in length.phases[1:]:
        if phase.first_step < length.steps:
            size = counted(phase.windows_per_step, "sequence")
            lines.append(f"after step {phase.first_step:,}, a step has {size}")

    has_both_limits = length.max_steps and length.max_windows  # the second is from `max_epochs`
    if has_both_limits:
        ends_by_steps = length.steps == length.max_steps
        earlier = "max_steps" if ends_by_steps else "max_epochs"
        later = "max_epochs" if ends_by_steps else "max_steps"
        lines.append(f"trainer.{earlier} ends it first; set that to -1 to go by trainer.{later}")
    return "\n".join(lines)


def _describe_steps(run: "Run") -> str:
    """Write a line like "200 steps of 8 x 64 tokens (5.6 epochs), validating every 50"."""
    length = run.state.length
    text = text_of(run.trainer)
    sequences = length.phases[0].windows_per_step  # in the run's first step
    if not text:  # the user's own data module, whose sequence length is unknown
        batches_per_step = sequences // length.batch_size
        step_size = counted(batches_per_step, "batch", "batches")
    elif text.card.has_examples:  # like chats, which vary in length
        step_size = f"{sequences} x at most {text.context_length} tokens"
    else:
        step_size = f"{sequences} x {text.context_length} tokens"

    line = f"{counted(length.steps, 'step')} of {step_size}"
    if run.state.stream and run.state.stream.windows:  # else an epoch's size is unknown
        line += f" ({length.epochs:.1f} epochs)"
    if not run.trainer.enable_validation:
        return line
    if length.validate_every < length.steps:
        return f"{line}, validating every {length.validate_every:,}"
    return f"{line}, validating at the end"


def _followed_schedule(run: "Run") -> Any:
    """Return the module's `Schedule` if the optimizer really follows it, and else None.

    It may not if the user has set an optimizer or scheduler class of their own (`module.classes`),
    or written a `configure_optimizers` that ignores it.
    """
    schedule = getattr(run.module, "lr_schedule", None)
    configs = run.trainer.lr_scheduler_configs
    if not schedule or not configs:
        return None
    if "optimizer" in run.module.classes or "schedule" in run.module.classes:
        return None
    # A scheduler that follows it is a `LambdaLR` that multiplies `peak_lr` by `factor(step)`.
    lr_lambdas = getattr(configs[0].scheduler, "lr_lambdas", ())
    uses_factor = schedule.factor in lr_lambdas
    uses_peak_lr = run.trainer.optimizers[0].defaults.get("lr") == schedule.peak_lr
    moves_each_step = configs[0].interval == "step"
    return schedule if uses_factor and uses_peak_lr and moves_each_step else None


def _describe_rates(run: "Run") -> str:
    """Name the optimizer, and say how its learning rate moves and whether weights are averaged."""
    optimizer = run.trainer.optimizers[0]
    name = type(getattr(optimizer, "optim", optimizer)).__name__  # ZeRO wraps the real one
    schedule = _followed_schedule(run)
    # Our own schedule can be described in full. Any other scheduler is only named.
    if schedule:
        rates = f"{_OPTIMIZER_NAMES.get(name, name)}, {_describe_schedule(schedule)}"
    else:
        group = optimizer.param_groups[0]
        first_rate = group.get("initial_lr", group["lr"])
        configs = run.trainer.lr_scheduler_configs
        schedulers = " and ".join(type(config.scheduler).__name__ for config in configs)
        rates = f"{name} from {first_rate:g}, with {schedulers or 'no scheduler'}"

    average = weight_average_of(run.trainer)
    if average:
        first_step = average.first_step(run.state.length.steps)
        rates += f"\nthe final model is the mean of the weights from step {first_step:,} on"
    return rates


def _describe_schedule(schedule: Any) -> str:
    """Write a line like "up to 0.001 over 20 steps, then cosine to 0.0001"."""
    if schedule.warmup_steps:
        warmup = f"up to {schedule.peak_lr:g} over {counted(schedule.warmup_steps, 'step')}"
    else:
        warmup = f"{schedule.peak_lr:g} with no warmup"
    if schedule.decay == "constant":
        return f"{warmup}, then constant"
    return f"{warmup}, then {schedule.decay} to {schedule.min_lr:g}"
