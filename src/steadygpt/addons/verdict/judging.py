"""Measuring whether a run's model is any good, in a small share of the run's time."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer

from steadygpt.addons.verdict.advice import add_next_step
from steadygpt.addons.verdict.baseline import add_baseline
from steadygpt.addons.verdict.recitation import measure_recitation, tokens_to_check
from steadygpt.addons.verdict.verdict import Verdict
from steadygpt.model.size import count_parameters
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.launches import Launch
from steadygpt.runs.record import read_record, write_record
from steadygpt.support.timing import stopwatch
from steadygpt.training.callbacks import find, require
from steadygpt.training.checkpoints.keeping import best_checkpoint_name
from steadygpt.training.logs.timekeeper import Timekeeper
from steadygpt.training.scores.latest_and_best import Scores
from steadygpt.training.text.on_disk import TextOnDisk, batch_size_of, text_of

if TYPE_CHECKING:
    from steadygpt.runs.checkpoint import Checkpoint
    from steadygpt.training.run import Run

# The time for the baseline and for searching a base's text. Reciting is checked in any case.
TIME_SHARE = 0.02
MOST_SECONDS = 30.0
SHORTEST_RUN = 7.0  # seconds, of which a process's start takes more than half


@dataclass(frozen=True)
class Outcome:
    """What a run has measured by the time that it ends."""

    step: int
    best: dict[str, float]  # the step and the scores of its best validation
    latest: dict[str, float]  # the scores of its last one
    initial: dict[str, Any]  # a fine-tune's score before it began
    has_best_checkpoint: bool
    launches: list[Launch]  # one for each time that the run was started or resumed
    checkpoint: "Checkpoint | None" = None  # the model of a run that ended in an earlier launch


def judge_trained_run(run: "Run", folder: RunFolder) -> Verdict:
    """Judge the run that has just trained, and put the verdict into its `run.json`."""
    with stopwatch.during("verdict"):
        verdict = judge(run, _outcome_of(run))
    if run.trainer.is_global_zero:
        record_verdict(folder, verdict)
    return verdict


def _outcome_of(run: "Run") -> Outcome:
    """Collect what the Trainer's callbacks have measured."""
    trainer = run.trainer
    scores = require(trainer, Scores)
    timekeeper = find(trainer, Timekeeper)
    initial_score = {}
    if _is_fine_tune(run):
        from steadygpt.addons.verdict.initial_score import initial_score_of

        initial_score = initial_score_of(trainer)
    return Outcome(
        trainer.global_step,
        scores.best,
        scores.latest,
        initial_score,
        has_best_checkpoint=best_checkpoint_name(trainer) is not None,
        launches=timekeeper.launches if timekeeper else [],
    )


def _is_fine_tune(run: "Run") -> bool:
    return bool(run.settings["model"].get("init_from"))


def record_verdict(folder: RunFolder, verdict: Verdict) -> None:
    """Add the verdict to the run's `run.json`, if it has one."""
    # The write may fail, as on a full disk. The model is saved by now, so the run has not failed.
    with suppress(OSError):
        record = read_record(folder)
        if record:
            write_record(folder, record | {"verdict": asdict(verdict)})


def judge(run: "Run", outcome: Outcome) -> Verdict:
    """Measure the model of a run that has ended, and advise what to do next.

    Every process must call this, since under FSDP each has only a part of the weights. Only the
    first process's verdict is whole. `verdict.left_out` gets the reason for each missing part.
    """
    verdict = Verdict(bits_per_byte=outcome.best.get("val_bits_per_byte"))
    text = text_of(run.trainer)
    if not text:  # the user's own data module. Each reason is printed after "..., since".
        verdict.left_out["all"] = "it needs text or chats from TextDataModule"
        verdict.left_out["recitation"] = "that needs them too"
    else:
        with _leaving_out_on_failure(verdict, "recitation"):
            _add_recitation(verdict, run, text, outcome)
        if run.trainer.is_global_zero:
            _add_comparisons(verdict, run, text, outcome)
    add_next_step(verdict, run, text, outcome)
    return verdict


@contextmanager
def _leaving_out_on_failure(verdict: Verdict, part: str) -> Iterator[None]:
    """Note in the verdict that measuring a part has failed, in place of raising the error."""
    try:
        yield
    except Exception as error:  # a user's own network may raise anything, and the run is done
        verdict.left_out[part] = f"measuring it failed ({type(error).__name__})"


def _add_recitation(verdict: Verdict, run: "Run", text: TextOnDisk, outcome: Outcome) -> None:
    """Add to the verdict how much training text the run's model reproduces word for word."""
    # A run that has just trained has its module in memory. A run that ended earlier has only its
    # checkpoint, from which a model can be built only if the network is steadygpt's own (stock).
    if outcome.checkpoint and outcome.checkpoint.is_stock:
        from steadygpt.inference.loading import build

        model = build(outcome.checkpoint, run.trainer.strategy.root_device)
        model.context_length = text.context_length
    elif not outcome.checkpoint and hasattr(run.module, "language_model"):
        model = run.module.language_model()
    else:  # `steadygpt export --network` can still do this check
        verdict.left_out["recitation"] = "that needs the model's class. Give it to export"
        return
    trained_tokens = outcome.step * run.state.tokens_per_step(outcome.step)
    forward_flops_per_token = 2 * count_parameters(model.network)
    token_count = tokens_to_check(forward_flops_per_token, trained_tokens)
    recitation = measure_recitation(model, text.corpus, token_count)
    # With `sample.max_new_tokens: 0` the user has turned samples off, so quote no text either.
    verdict.add_recitation(recitation, may_quote=bool(run.settings["sample"]["max_new_tokens"]))
    # The checked weights are the best validation's if that was the last one, or if `fit` has put
    # the best checkpoint's weights back as it ended.
    is_last_best = outcome.best.get("step") == outcome.step
    verdict.checked_best = is_last_best or outcome.has_best_checkpoint


def _add_comparisons(verdict: Verdict, run: "Run", text: TextOnDisk, outcome: Outcome) -> None:
    """Add what helps to judge the best score: seen text, the score before tuning, the baseline."""
    epochs = [epoch for launch in outcome.launches for epoch in launch.epochs]
    run_seconds = sum(sum(epoch.seconds.values()) for epoch in epochs)
    allowed_seconds = allowance(run_seconds)
    deadline = time.perf_counter() + allowed_seconds

    # If a resume has turned validation off, the earlier validations are taken to have scored all.
    all_windows = len(text.scoring_windows("val"))
    windows = scored_windows(run.trainer, text) or all_windows
    verdict.scored_share = windows / all_windows

    verdict.add_overlap(text.card)
    if _is_fine_tune(run):
        from steadygpt.addons.verdict.fine_tunes import add_seen_by_base

        search_seconds = allowed_seconds / 3  # the rest is for the baseline
        with _leaving_out_on_failure(verdict, "base"):
            add_seen_by_base(verdict, run, text, search_seconds)
    else:  # trained from scratch, so no base model can have seen or memorized any text
        verdict.seen_by_base = 0.0
        verdict.base_recites = False

    # A run on preference pairs is judged by the loss of its chosen answers.
    verdict.chosen_loss = outcome.best.get("val_chosen_loss")
    verdict.initial_chosen_loss = outcome.best.get("val_initial_chosen_loss")
    # The remaining comparisons need bits per byte. With neither score, nothing can be judged.
    if verdict.bits_per_byte is None:
        if verdict.chosen_loss is None:
            verdict.left_out["all"] = "no validation gave it"
        return

    verdict.scored_bytes = round(text.card.parts["val"].bytes * verdict.scored_share)
    if _is_fine_tune(run):
        from steadygpt.addons.verdict.fine_tunes import add_initial_score

        add_initial_score(verdict, outcome.initial, windows)
    with _leaving_out_on_failure(verdict, "baseline"):
        add_baseline(verdict, text, windows, deadline - time.perf_counter())


def allowance(run_seconds: float) -> float:
    """Return the seconds that the baseline and the search of a base may take after such a run."""
    counted_seconds = max(run_seconds, SHORTEST_RUN)  # so that a tiny run still gets some time
    return min(TIME_SHARE * counted_seconds, MOST_SECONDS)


def scored_windows(trainer: Trainer, text: TextOnDisk) -> int:
    """Return how many sequences (windows) a validation scores, given `limit_val_batches`."""
    windows = len(text.scoring_windows("val"))
    windows_per_batch = batch_size_of(trainer) * trainer.world_size
    batches = trainer.limit_val_batches
    if isinstance(batches, float):  # a share of the batches
        all_batches = math.ceil(windows / windows_per_batch)
        batches = int(batches * all_batches)
    return min(windows, batches * windows_per_batch)
