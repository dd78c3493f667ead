"""What `fit` prints after training: how it ended, its best scores, and what to do next."""

import textwrap
from typing import TYPE_CHECKING, Any

from steadygpt import seams
from steadygpt.errors import Interrupted
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.record import describe_sources
from steadygpt.runs.saved_settings import resume_command
from steadygpt.seams.callbacks import Closing
from steadygpt.support import display
from steadygpt.support.display import counted, print_rows, row
from steadygpt.training.callbacks import require
from steadygpt.training.logs import dashboard
from steadygpt.training.logs.recorder import Recorder
from steadygpt.training.logs.samples import TextSamples
from steadygpt.training.overrides import is_stock_module
from steadygpt.training.rare_callbacks import skipped_steps_of
from steadygpt.training.scores.latest_and_best import Scores
from steadygpt.training.stopping import ResumableEarlyStopping
from steadygpt.training.text.on_disk import example_kind_of

if TYPE_CHECKING:
    from steadygpt.training.run import Run


_SAMPLE_WIDTH = 76  # in characters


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
    progress = require(run.trainer, Recorder).progress  # the status and best step, as in `run.json`
    print(f"\n{_describe_ending(run, progress)}")

    skipped = skipped_steps_of(run.trainer)
    if skipped and skipped.count:
        print(row("Skipped", skipped.describe(progress["step"])))
    print_rows(closing.events)
    if progress["best_step"] is not None:
        _print_best(run, folder, progress)
    sample_lines = [line for line in sample.strip().splitlines() if line]
    if sample_lines:
        wrapped = [textwrap.fill(line, _SAMPLE_WIDTH) for line in sample_lines]
        print(row("Sample", "\n".join(wrapped)))
    print()

    if folder.last.exists():
        _print_command_to_try(run, folder)
        if closing.offers_training_on:  # true unless an add-on advises against training longer
            flags = _flags_to_train_on(run, progress)
            print(row("Train on", resume_command(folder.last, run.settings, *flags)))
    print_rows(closing.commands)
    if run.trainer.loggers:
        curves = display.command("--logdir", folder.path.parent, module="tensorboard.main")
        print(row("Curves", f"{curves}\nthen open {dashboard.ADDRESS}"))
    for label, line in closing.conclusions:
        print("\n" + row(label, line))


def _describe_ending(run: "Run", record: dict[str, Any]) -> str:
    """Say whether the run did all its steps, or why it stopped early."""
    step = record["step"]
    if record["status"] == "finished":
        steps = "its one step is" if step == 1 else f"all {counted(step, 'step')} are"
        return f"Finished: {steps} done."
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
    kind = example_kind_of(run.trainer)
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
    kind = example_kind_of(run.trainer)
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
