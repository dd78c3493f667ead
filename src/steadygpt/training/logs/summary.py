"""What `fit` prints before and after training: the plan, the result and what to do next."""

import logging
import math
import textwrap
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import ParallelStrategy

from steadygpt import seams
from steadygpt.data.reading.sources import NEWER_THAN_THE_RUN
from steadygpt.errors import Interrupted
from steadygpt.model.protocol import is_stock, shape_of
from steadygpt.model.size import count_parameters
from steadygpt.runs.checkpoint import Checkpoint
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.record import describe_sources
from steadygpt.runs.saved_settings import resume_command
from steadygpt.seams.callbacks import Closing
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
from steadygpt.training.text.on_disk import text_of, tokenizer_of

if TYPE_CHECKING:
    from steadygpt.training.run import Run

_SAMPLE_WIDTH = 76

log = logging.getLogger(__name__)


class PlanPrinter(Callback):
    """Once the optimizer is built and any finder has run, so that it prints what will happen."""

    run: "Run"  # which names itself here, once it has its folder

    def __init__(self) -> None:
        self._has_printed = False

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._has_printed:  # a callback has gone back to a checkpoint
            return
        self._has_printed = True
        run, fast = self.run, self.run.state.fast_paths or FastPaths()
        for warning in _warnings(run):
            log.warning(warning)
        assert run.state.folder is not None
        print(row("Run", display.short(run.state.folder.path)))
        print(row("Device", _hardware(run, fast.compiled)))
        if taken := fast.describe():
            print(row("Fast paths", display.wrapped(taken)))
        print(row("Text", _text(run)))
        text = text_of(trainer)
        if text and (kind := text.corpus.example_kind):
            print(row("Example", display.printable(kind.preview(text))))
        print(row("Model", f"{_network(pl_module)}, {count_parameters(pl_module):,} parameters"))
        print(row("Length", _length(run)))
        print(row("Rate", _rates(run)))
        for label, line in run.rows_of_addons:
            print(row(label, line))
        if run.checkpoint:
            _print_resumption(run, run.checkpoint)
        print(flush=True)


def _warnings(run: "Run") -> list[str]:
    text = text_of(run.trainer)
    warnings = text.card.warnings() if text else []
    for source in text.card.sources if text else ():
        if newer := source.skipped_files.get(NEWER_THAN_THE_RUN):
            warnings.append(
                f"Left out {counted(newer, 'file')} in {source.name}, {NEWER_THAN_THE_RUN}. "
                "To train on new text, start a run with --model.init_from."
            )
    if late := [s for s in (text.weight_changes if text else ()) if s >= run.state.length.steps]:
        warnings.append(
            f"No effect, since the run ends at step {run.state.length.steps:,}: "
            f"data.weight_changes at step {late[0]:,}."
        )
    if text and text.shift_windows and not isinstance(run.state.stream, StepStream):
        warnings.append("No effect, since the loader has no StepSampler: data.shift_windows.")
    if not run.trainer.enable_validation and run.trainer.limit_val_batches:
        warnings.append(
            "There is no val_dataloader or validation_step, so no best checkpoint is kept and "
            "the run cannot stop early."
        )
    if tokenizer_of(run.module)[0] is None:
        warnings.append(
            "The data module has no `tokenizer`, so there are no samples, and generate, evaluate "
            "and export cannot use this run."
        )
    return warnings


def _hardware(run: "Run", compiled: bool) -> str:
    trainer, settings = run.trainer, run.settings["trainer"]
    lines = [describe_hardware(trainer) + (", compiled" if compiled else "")]
    if isinstance(trainer.strategy, ParallelStrategy):
        named = settings["strategy"]
        strategy = named if isinstance(named, str) and named != "auto" else "ddp"
        machines = counted(trainer.num_nodes, "machine")
        lines.append(f"{strategy} over {trainer.world_size} of these, on {machines}")
    if trainer.strategy.root_device.type != "cpu" and settings["deterministic"] is not True:
        lines.append("for the same bits after a resume, a GPU needs --trainer.deterministic true")
    return "\n".join(lines)


def _text(run: "Run") -> str:
    if not (data := text_of(run.trainer)):
        return f"from {type(run.data).__name__}"
    card = data.card
    text = (
        f"{', '.join(source.name for source in card.sources)}: {card.parts['train'].tokens:,} "
        f"training and {card.parts['val'].tokens:,} validation tokens, "
        f"vocabulary {card.vocab_size:,}"
    )
    if kind := data.corpus.example_kind:
        text = "\n".join([text, *kind.describe(data)])
    for step, weights in sorted(data.weight_changes.items()):
        shares = ", ".join(f"{weight / sum(weights):.0%}" for weight in weights)
        text += f"\nafter step {step:,} their shares are {shares}"
    counts = (
        n for s in card.sources for n in (*s.skipped_files.values(), *s.dropped_documents.values())
    )
    if left_out := sum(counts):
        text += f"\n{left_out:,} files or documents were left out; prepare says why"
    return text


def _example_kind(run: "Run") -> ExampleKind | None:
    text = text_of(run.trainer)
    return text.corpus.example_kind if text else None


def _network(module: LightningModule) -> str:
    network = getattr(module, "network", module)
    if not (shape := shape_of(network)):
        return type(network).__name__
    changed = "" if is_stock(network) else " with parts of your own"
    layers = counted(shape.n_layers, "layer")
    return f"{shape.architecture}{changed}, {layers} of width {shape.emb_dim}"


def _length(run: "Run") -> str:
    trainer, length, text = run.trainer, run.state.length, text_of(run.trainer)
    first = length.phases[0].windows_per_step
    batches = first // length.batch_size
    size = (
        f"{first} x {text.context_length} tokens" if text else counted(batches, "batch", "batches")
    )
    if text and text.card.has_examples:
        size = f"{first} x at most {text.context_length} tokens"
    line = f"{counted(length.steps, 'step')} of {size}"
    if run.state.stream and run.state.stream.windows:
        line += f" ({length.epochs:.1f} epochs)"
    if trainer.enable_validation:
        every = length.validate_every
        line += (
            f", validating every {every:,}" if every < length.steps else ", validating at the end"
        )
    lines = [line]
    if text and length.batch_size != first:
        each = f" in each of {trainer.world_size} processes" if trainer.world_size > 1 else ""
        lines.append(
            f"each step is {length.accumulation_after(0)} x {length.batch_size} sequences{each}"
        )
    for phase in length.phases[1:]:
        if phase.first_step < length.steps:
            size = counted(phase.windows_per_step, "sequence")
            lines.append(f"after step {phase.first_step:,}, a step has {size}")
    if length.max_steps and length.max_windows:
        ending, other = "max_steps", "max_epochs"
        if length.steps != length.max_steps:
            ending, other = other, ending
        lines.append(f"trainer.{ending} ends it first; set that to -1 to go by trainer.{other}")
    return "\n".join(lines)


def _our_schedule(run: "Run") -> Any:
    """The module's `Schedule`, if that is what the optimizer follows."""
    schedule, configs = getattr(run.module, "lr_schedule", None), run.trainer.lr_scheduler_configs
    if not (schedule and configs) or run.module.classes.keys() & {"optimizer", "schedule"}:
        return None
    is_followed = schedule.factor in getattr(configs[0].scheduler, "lr_lambdas", ())
    has_its_peak = run.trainer.optimizers[0].defaults.get("lr") == schedule.peak_lr
    return schedule if is_followed and has_its_peak and configs[0].interval == "step" else None


def _rates(run: "Run") -> str:
    optimizer = run.trainer.optimizers[0]
    name = type(getattr(optimizer, "optim", optimizer)).__name__  # ZeRO's holds another
    if schedule := _our_schedule(run):
        decay = f"{schedule.decay} to {schedule.min_lr:g}"
        peak, steps = f"{schedule.peak_lr:g}", schedule.warmup_steps
        rise = f"up to {peak} over {counted(steps, 'step')}" if steps else f"{peak} with no warmup"
        name = {"AdamW": "adamw", "MuonAdamW": "muon"}.get(name, name)
        rates = f"{name}, {rise}, then {'constant' if schedule.decay == 'constant' else decay}"
    else:
        group, configs = optimizer.param_groups[0], run.trainer.lr_scheduler_configs
        schedulers = " and ".join(type(config.scheduler).__name__ for config in configs)
        rate = group.get("initial_lr", group["lr"])
        rates = f"{name} from {rate:g}, with {schedulers or 'no scheduler'}"
    if average := weight_average_of(run.trainer):
        first = average.first_step(run.state.length.steps)
        rates += f"\nthe final model is the mean of the weights from step {first:,} on"
    return rates


def _print_resumption(run: "Run", checkpoint: Checkpoint) -> None:
    step, steps = checkpoint.step, run.state.length.steps
    label = "Branching" if run.start.is_branch else "Resuming"
    print(row(label, f"from step {step:,} of {display.short(checkpoint.path)}"))
    lines = [str(change) for change in run.start.changes]
    if (schedule := _our_schedule(run)) and (before := checkpoint.ours["schedule"]):
        old = type(schedule)(**before).factor(step) * before["peak_lr"]
        new = schedule.factor(step) * schedule.peak_lr
        if not math.isclose(old, new):
            lines.append(f"the learning rate of the next step: {old:.3g} -> {new:.3g}")
        if steps != schedule.end and schedule.decay != "constant":
            beyond = f", and stays at {schedule.min_lr:g} after it" if steps > schedule.end else ""
            lines.append(f"the decay still ends at step {schedule.end:,}{beyond}")
            lines.append(f"to end it with the run instead, add --model.decay_steps {steps}")
    if lines:
        print(row("Changed", "\n".join(lines)))


def print_interruption(run: "Run", folder: RunFolder, interruption: Interrupted) -> None:
    why = "Interrupted" if interruption.exit_status else "trainer.max_time is up"
    saved = "and saved" if folder.last.exists() else "with no checkpoint"
    print(f"\n{why} at step {run.trainer.global_step:,}, {saved}.")
    if folder.last.exists():
        print(row("Resume", resume_command(folder.last, run.settings)))
    if not interruption.exit_status and not run.start.choices:
        for hint in seams.hints_on("time_up"):
            print(hint)


def print_summary(run: "Run", folder: RunFolder, sample: str, closing: Closing) -> None:
    record, stopping, samples = (
        require(run.trainer, Recorder).progress,
        run.callback(ResumableEarlyStopping),
        run.callback(TextSamples),
    )
    step, go_on = record["step"], []
    if record["status"] == "finished":
        print(f"\nFinished: all {counted(step, 'step')} are done.")
        go_on = ["--trainer.max_steps", str(2 * step)]
        if "decay_steps" in run.settings["model"]:
            go_on += ["--model.decay_steps", str(2 * step)]
        if (run.trainer.max_epochs or -1) > 0:
            go_on += ["--trainer.max_epochs", "-1"]
    elif stopping and stopping.exhausted:
        waited = counted(stopping.wait_count, "validation")
        print(f"\nStopped early at step {step:,}: no new best in {waited}.")
    else:
        print(f"\nStopped early at step {step:,}: a callback asked for it.")
    if stopping and stopping.exhausted:
        go_on += ["--early_stopping.patience", "null"]

    skipped = skipped_steps_of(run.trainer)
    if skipped and skipped.count:
        print(row("Skipped", skipped.describe(step)))
    for label, line in closing.events:
        print(row(label, line))
    if record["best_step"] is not None:
        file = (
            record["best_checkpoint"]
            and f"\n{display.short(folder.path / record['best_checkpoint'])}"
        )
        print(row("Best", f"{_best_scores(run)}, at step {record['best_step']:,}{file or ''}"))
        if sources := describe_sources(record):
            print(row("By source", sources))
    if lines := [
        textwrap.fill(line, _SAMPLE_WIDTH) for line in sample.strip().splitlines() if line
    ]:
        print(row("Sample", "\n".join(lines)))
    print()
    if folder.last.exists():
        if samples and (prompt := samples.prompt_for(run.module)) is not None:
            options = *_own_class(run), "--prompt", display.printable(prompt)
            kind = _example_kind(run)
            name = kind.command if kind else "generate"
            print(row(name.capitalize(), display.command(name, folder.path, *options)))
        if closing.offers_training_on:
            print(row("Train on", resume_command(folder.last, run.settings, *go_on)))
    for label, line in closing.commands:
        print(row(label, line))
    if run.trainer.loggers:
        curves = display.command("--logdir", folder.path.parent, module="tensorboard.main")
        print(row("Curves", f"{curves}\nthen open {dashboard.ADDRESS}"))
    for label, line in closing.conclusions:
        print("\n" + row(label, line))


def _best_scores(run: "Run") -> str:
    scores = require(run.trainer, Scores)
    best = scores.best
    monitor = scores.monitor
    forms = {"val_loss": "validation loss {:.4f}", "val_bits_per_byte": "{:.4f} bits per byte"}
    if kind := _example_kind(run):
        forms |= kind.score_formats
    forms = {monitor: monitor + " {:.4f}"} | forms
    return ", ".join(form.format(best[name]) for name, form in forms.items() if name in best)


def _own_class(run: "Run") -> list[str]:
    """What `generate` must be told, since a checkpoint names no code."""
    settings = run.settings["model"]
    if own := settings.get("network"):
        return ["--network", own["class_path"] if isinstance(own, dict) else own]
    if is_stock_module(run.module):
        return []
    return ["--network", settings["class_path"] or "steadygpt.GPTModule"]
