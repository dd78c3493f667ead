"""What `fit` prints before and after training: the plan, the result and what to do next."""

import logging
import textwrap
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import ParallelStrategy

from steadygpt import seams
from steadygpt.data.reading.sources import NEWER_THAN_THE_RUN
from steadygpt.errors import Interrupted
from steadygpt.model.family import Family, FamilyNetwork
from steadygpt.model.protocol import is_stock, shape_of
from steadygpt.model.size import count_parameters
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.record import describe_sources
from steadygpt.runs.saved_settings import resume_command
from steadygpt.seams.callbacks import Closing, Row
from steadygpt.seams.examples import ExampleKind
from steadygpt.support import display
from steadygpt.support.display import counted, row
from steadygpt.training.callbacks import require
from steadygpt.training.devices.fast_paths import FastPaths
from steadygpt.training.devices.hardware import describe_hardware
from steadygpt.training.logs import dashboard
from steadygpt.training.logs.recorder import Recorder
from steadygpt.training.logs.samples import TextSamples
from steadygpt.training.overrides import is_stock_module
from steadygpt.training.rare_callbacks import skipped_steps_of, weight_average_of
from steadygpt.training.resume.streams import StepStream
from steadygpt.training.scores.latest_and_best import Scores
from steadygpt.training.stopping import ResumableEarlyStopping
from steadygpt.training.text.on_disk import TextOnDisk, text_of, tokenizer_of

if TYPE_CHECKING:
    from steadygpt.training.run import Run

_SAMPLE_WIDTH = 76  # in characters
_OPTIMIZER_NAMES = {"AdamW": "adamw", "MuonAdamW": "muon"}  # as `model.optimizer` has them

log = logging.getLogger(__name__)


def _print_rows(rows: list[Row]) -> None:
    for label, text in rows:
        print(row(label, text))


def _example_kind(run: "Run") -> ExampleKind | None:
    """Return the handler of the run's structured data, like chats, or None if it has none."""
    text = text_of(run.trainer)
    return text.corpus.example_kind if text else None


# Before training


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
    kind = _example_kind(run)
    if text and kind:
        print(row("Example", display.printable(kind.preview(text))))

    print(row("Model", f"{_describe_network(module)}, {count_parameters(module):,} parameters"))
    print(row("Length", _describe_length(run)))
    print(row("Rate", _describe_rates(run)))
    _print_rows(run.rows_of_addons)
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


# After training


def print_interruption(run: "Run", folder: RunFolder, interruption: Interrupted) -> None:
    """Say that a signal or the time limit has stopped the run, and how to resume it."""
    is_time_up = not interruption.exit_status  # a stop by a signal has a status other than 0
    cause = "trainer.max_time is up" if is_time_up else "Interrupted"
    is_saved = folder.last.exists()
    outcome = "and saved" if is_saved else "with no checkpoint"
    print(f"\n{cause} at step {run.trainer.global_step:,}, {outcome}.")
    if is_saved:
        print(row("Resume", resume_command(folder.last, run.settings)))
    # Hints on choosing settings are of no use if an add-on, like budget, has chosen them.
    if is_time_up and not run.start.choices:
        for hint in seams.hints_on("time_up"):
            print(hint)


def print_summary(run: "Run", folder: RunFolder, sample: str, closing: Closing) -> None:
    """Print how the run ended, its best scores, a sample, and the commands to try next."""
    record = require(run.trainer, Recorder).progress  # the status and best step, as in `run.json`
    print(f"\n{_describe_ending(run, record)}")

    skipped = skipped_steps_of(run.trainer)
    if skipped and skipped.count:
        print(row("Skipped", skipped.describe(record["step"])))
    _print_rows(closing.events)
    if record["best_step"] is not None:
        _print_best(run, folder, record)
    sample_lines = [line for line in sample.strip().splitlines() if line]
    if sample_lines:
        wrapped = [textwrap.fill(line, _SAMPLE_WIDTH) for line in sample_lines]
        print(row("Sample", "\n".join(wrapped)))
    print()

    if folder.last.exists():
        _print_command_to_try(run, folder)
        if closing.offers_training_on:  # true unless an add-on advises against training longer
            flags = _flags_to_train_on(run, record)
            print(row("Train on", resume_command(folder.last, run.settings, *flags)))
    _print_rows(closing.commands)
    if run.trainer.loggers:
        curves = display.command("--logdir", folder.path.parent, module="tensorboard.main")
        print(row("Curves", f"{curves}\nthen open {dashboard.ADDRESS}"))
    for label, line in closing.conclusions:
        print("\n" + row(label, line))


def _describe_ending(run: "Run", record: dict[str, Any]) -> str:
    """Say whether the run did all its steps, or why it stopped early."""
    step = record["step"]
    if record["status"] == "finished":
        return f"Finished: all {counted(step, 'step')} are done."
    stopping = run.callback(ResumableEarlyStopping)
    if stopping and stopping.exhausted:
        waited = counted(stopping.wait_count, "validation")
        return f"Stopped early at step {step:,}: no new best in {waited}."
    return f"Stopped early at step {step:,}: a callback asked for it."


def _flags_to_train_on(run: "Run", record: dict[str, Any]) -> list[str]:
    """Return the flags that let a resumed run continue past the limit that ended it.

    A finished run gets twice the steps. A run that stopped early gets early stopping turned off.
    """
    flags = []
    if record["status"] == "finished":
        doubled_steps = str(2 * record["step"])
        flags += ["--trainer.max_steps", doubled_steps]
        # A resumed run would keep the old end of its decay, so move that end too.
        if "decay_steps" in run.settings["model"]:
            flags += ["--model.decay_steps", doubled_steps]
        has_epoch_limit = (run.trainer.max_epochs or 0) > 0  # None and -1 mean no limit
        if has_epoch_limit:
            flags += ["--trainer.max_epochs", "-1"]
    stopping = run.callback(ResumableEarlyStopping)
    if stopping and stopping.exhausted:
        flags += ["--early_stopping.patience", "null"]
    return flags


def _print_best(run: "Run", folder: RunFolder, record: dict[str, Any]) -> None:
    """Print the best validation's scores, step and checkpoint, and each source's score."""
    best = f"{_describe_best_scores(run)}, at step {record['best_step']:,}"
    if record["best_checkpoint"]:
        best += f"\n{display.short(folder.path / record['best_checkpoint'])}"
    print(row("Best", best))
    by_source = describe_sources(record)
    if by_source:
        print(row("By source", by_source))


def _describe_best_scores(run: "Run") -> str:
    """Word the scores of the best validation, beginning with the one that is monitored."""
    scores = require(run.trainer, Scores)
    # A format string for each metric. The monitored one stays first even if its format is replaced.
    formats = {scores.monitor: scores.monitor + " {:.4f}"}
    formats["val_loss"] = "validation loss {:.4f}"
    formats["val_bits_per_byte"] = "{:.4f} bits per byte"
    kind = _example_kind(run)
    if kind:
        formats |= kind.score_formats
    best = scores.best
    return ", ".join(form.format(best[name]) for name, form in formats.items() if name in best)


def _print_command_to_try(run: "Run", folder: RunFolder) -> None:
    """Print the command that has the trained model write text, if it can."""
    samples = run.callback(TextSamples)
    prompt = samples.prompt_for(run.module) if samples else None
    if prompt is None:  # samples are off, or the module cannot generate text
        return
    kind = _example_kind(run)
    name = kind.command if kind else "generate"
    flags = [*_network_flags(run), "--prompt", display.printable(prompt)]
    print(row(name.capitalize(), display.command(name, folder.path, *flags)))


def _network_flags(run: "Run") -> list[str]:
    """Return the `--network` flag that a command needs to load this run, if it needs one.

    A checkpoint never names code to import, so the user's class must be named each time.
    """
    settings = run.settings["model"]
    network = settings.get("network")
    if network:
        class_path = network["class_path"] if isinstance(network, dict) else network
        return ["--network", class_path]
    if is_stock_module(run.module):  # it can be rebuilt without the user's code
        return []
    # The module itself is the user's subclass, or ours with a part replaced.
    return ["--network", settings["class_path"] or "steadygpt.GPTModule"]
