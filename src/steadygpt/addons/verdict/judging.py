"""Measuring whether a run's model is any good, in a small share of the run's time."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from lightning.pytorch import Trainer

from steadygpt.addons.verdict.initial_score import InitialScore, scored_windows
from steadygpt.addons.verdict.lineage import known_of
from steadygpt.addons.verdict.ngram import kneser_ney_bits
from steadygpt.addons.verdict.passages import trained_share
from steadygpt.addons.verdict.recitation import measure_recitation, tokens_to_check
from steadygpt.addons.verdict.verdict import Verdict
from steadygpt.data.settings import Part
from steadygpt.data.tokens.tokenizer import Tokens
from steadygpt.inference.language_model import LanguageModel
from steadygpt.inference.loading import build
from steadygpt.model.size import count_parameters
from steadygpt.runs.checkpoint import Checkpoint, read_best
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.launches import Launch, read_launches
from steadygpt.runs.record import ENDED, OVERFIT_RISE, read_record, write_record
from steadygpt.support import display
from steadygpt.support.timing import stopwatch
from steadygpt.training.callbacks import find, require
from steadygpt.training.checkpoints.keeping import best_checkpoint_name
from steadygpt.training.logs.timekeeper import Timekeeper
from steadygpt.training.scores.latest_and_best import Scores
from steadygpt.training.text.on_disk import TextOnDisk, text_of

if TYPE_CHECKING:
    from steadygpt.training.run import Run

# The time for the baseline and for searching a base's text. Reciting is checked in any case.
TIME_SHARE = 0.02
MOST_SECONDS = 30.0
SHORTEST_RUN = 7.0  # seconds, of which a process's start takes more than half

# The baseline's speeds, and the sizes of a sample that is worth fitting and that fits in memory.
FITTED_BYTES_PER_SECOND = 6e6
SCORED_BYTES_PER_SECOND = 1.5e6
FEWEST_FITTED_BYTES = 5e5
MOST_FITTED_BYTES = 1.6e7
PIECE_TOKENS = 4096

STILL_FALLING = 0.002  # the share of the loss that the last validation gained, late in the decay


@dataclass(frozen=True)
class Outcome:
    """What a run has measured by the time that it ends."""

    step: int
    best: dict[str, float]  # the step and the scores of its best validation
    latest: dict[str, float]  # the scores of its last one
    initial: dict[str, Any]  # a fine-tune's score before it began
    has_best_checkpoint: bool
    launches: list[Launch]

    @classmethod
    def of_trainer(cls, trainer: Trainer) -> "Outcome":
        scores = require(trainer, Scores)
        return cls(
            trainer.global_step,
            scores.best,
            scores.latest,
            initial=(find(trainer, InitialScore) or InitialScore()).score,
            has_best_checkpoint=best_checkpoint_name(trainer) is not None,
            launches=(find(trainer, Timekeeper) or Timekeeper()).launches,
        )


def allowance(run_seconds: float) -> float:
    """Return the seconds for the parts of the verdict that are fitted to the clock."""
    return min(TIME_SHARE * max(run_seconds, SHORTEST_RUN), MOST_SECONDS)


def judge_trained_run(run: "Run", folder: RunFolder) -> Verdict:
    """Judge the run that has just trained, and put the verdict into its `run.json`."""
    with stopwatch.during("verdict"):
        verdict = judge(run, Outcome.of_trainer(run.trainer))
    if run.trainer.is_global_zero:
        _record(folder, verdict)
    return verdict


def add_missing_verdict(run: "Run", folder: RunFolder, step: int) -> None:
    """Judge a run that has ended, if it was killed between its last save and its verdict."""
    record = read_record(folder)
    has_ended = record.get("status") in ENDED and record["step"] == step
    if not (has_ended and run.checkpoint) or record.get("verdict"):
        return
    stored = run.checkpoint.ours
    outcome = Outcome(
        step,
        best=stored["best"],
        latest=stored["scores"],
        initial=stored.get("initial", {}),
        has_best_checkpoint=bool(record["best_checkpoint"]),
        launches=read_launches(folder),
    )
    verdict = judge(run, outcome, read_best(folder.path))
    _record(folder, verdict)
    print("\n" + display.row("Verdict", verdict.describe()))


def _record(folder: RunFolder, verdict: Verdict) -> None:
    with suppress(OSError):  # the run itself is whole
        record = read_record(folder)
        if record:
            write_record(folder, record | {"verdict": asdict(verdict)})


def judge(run: "Run", outcome: Outcome, stored: Checkpoint | None = None) -> Verdict:
    """Measure the model of a run that has ended.

    Every process must call this, since under FSDP each has only a part of the weights. Only the
    first one's verdict is whole. `stored` is the model of a run that ended in an earlier launch.
    """
    verdict = Verdict(bits_per_byte=outcome.best.get("val_bits_per_byte"))
    text = text_of(run.trainer)
    if not text:
        verdict.left_out["all"] = "it needs text or chats from TextDataModule"
        verdict.left_out["recitation"] = "that needs them too"
    else:
        with _leaving_out_on_failure(verdict, "recitation"):
            _add_recitation(verdict, run, text, outcome, stored)
        if run.trainer.is_global_zero:
            _add_scores(verdict, run, text, outcome)
    _add_next_step(verdict, run, text, outcome)
    return verdict


@contextmanager
def _leaving_out_on_failure(verdict: Verdict, part: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the run has ended well, and may have the user's own code
        verdict.left_out[part] = f"measuring it failed ({type(error).__name__})"


def _add_recitation(
    verdict: Verdict, run: "Run", text: TextOnDisk, outcome: Outcome, stored: Checkpoint | None
) -> None:
    step = outcome.step
    model: LanguageModel
    if stored and stored.holds_gpt:
        model = build(stored, run.trainer.strategy.root_device)
        model.context_length = text.context_length
    elif not stored and hasattr(run.module, "language_model"):
        model = run.module.language_model()
    else:
        verdict.left_out["recitation"] = "that needs the model's class. Give it to export"
        return
    trained_tokens = step * run.state.tokens_per_step(step)
    token_count = tokens_to_check(2 * count_parameters(model.network), trained_tokens)
    found = measure_recitation(model, text.corpus, token_count)
    verdict.add_recitation(found, may_quote=bool(run.settings["sample"]["max_new_tokens"]))
    # A best checkpoint's weights are put back when `fit` ends.
    verdict.checked_best = outcome.best.get("step") == step or outcome.has_best_checkpoint


def _add_scores(verdict: Verdict, run: "Run", text: TextOnDisk, outcome: Outcome) -> None:
    """Add what the best validation is to be held against."""
    epochs = [epoch for launch in outcome.launches for epoch in launch.epochs]
    seconds = allowance(sum(sum(epoch.seconds.values()) for epoch in epochs))
    deadline = time.perf_counter() + seconds
    total = len(text.scoring_windows("val"))
    windows = scored_windows(run.trainer, text) or total  # none, if a resume has turned it off
    verdict.scored_share = windows / total
    verdict.add_overlap(text.card)
    with _leaving_out_on_failure(verdict, "base"):
        _add_base(verdict, run, text, seconds / 3)

    verdict.chosen_loss = outcome.best.get("val_chosen_loss")
    verdict.initial_chosen_loss = outcome.best.get("val_initial_chosen_loss")
    if verdict.bits_per_byte is None:
        if verdict.chosen_loss is None:
            verdict.left_out["all"] = "no validation gave it"
        return
    verdict.scored_bytes = round(text.card.parts["val"].bytes * verdict.scored_share)
    _add_initial(verdict, run, outcome, windows)
    with _leaving_out_on_failure(verdict, "baseline"):
        _add_baseline(verdict, text, windows, deadline - time.perf_counter())


def _add_initial(verdict: Verdict, run: "Run", outcome: Outcome, windows: int) -> None:
    initial = outcome.initial
    is_whole_of_earlier_release = initial.get("scored_share") == 1
    if initial.get("windows") == windows or is_whole_of_earlier_release:
        verdict.initial_bits_per_byte = initial["bits_per_byte"]
    elif run.settings["model"].get("init_from"):
        verdict.left_out["initial"] = "this run did not score it on the same tokens"


def _add_base(verdict: Verdict, run: "Run", text: TextOnDisk, seconds: float) -> None:
    """Search what a base was trained on for the held-out text, which another split may hold."""
    if not run.settings["model"].get("init_from"):
        verdict.seen_by_base = 0.0
        verdict.base_recites = False
        return
    base = known_of(run.state.request.get("base", {}))
    verdict.base_recites = base["recites"]
    share = trained_share(text.corpus, "val", verdict.scored_share, base["training_sets"], seconds)
    if share is None:
        verdict.left_out["base"] = "that text is not in the cache, or is too long to search"
    elif not share and base["has_unknown_text"]:
        verdict.left_out["base"] = "not all of that text is at hand"
    else:
        verdict.seen_by_base = share


def _add_baseline(verdict: Verdict, text: TextOnDisk, windows: int, seconds: float) -> None:
    """Fit the counting baseline to as much text as the time allows, and score the same windows."""
    if verdict.is_flattered_by_base:
        verdict.left_out["baseline"] = "it has not seen that text"
        return
    train_bytes = text.card.parts["train"].bytes
    seconds -= verdict.scored_bytes / SCORED_BYTES_PER_SECOND
    fitted_bytes = min(seconds * FITTED_BYTES_PER_SECOND, MOST_FITTED_BYTES, train_bytes)
    if fitted_bytes < min(FEWEST_FITTED_BYTES, train_bytes):
        verdict.left_out["baseline"] = "it would take too much of the run's time"
        return
    share = fitted_bytes / train_bytes
    held_out = _scored_tokens(text, "val", text.context_length, np.arange(windows))
    length = text.context_length if text.card.has_examples else PIECE_TOKENS
    count = len(text.scoring_windows("train")) * text.context_length // length + 1
    pieces = np.linspace(0, count, math.ceil(share * count), endpoint=False).round().astype(int)
    training = _scored_tokens(text, "train", length, pieces)
    tokenizer = text.corpus.tokenizer
    bits = kneser_ney_bits(tokenizer.to_bytes(training), tokenizer.to_bytes(held_out))
    verdict.baseline_bits_per_byte = bits / text.corpus.bytes_in("val", held_out)
    verdict.baseline_fitted_share = share


def _scored_tokens(text: TextOnDisk, part: Part, length: int, numbers: Tokens) -> Tokens:
    """Of those windows, where they exist. Of a chat, only the answers are scored."""
    source = text.corpus.example_windows(part, length) or text.corpus.held[part]
    starts = [start for start in (numbers * length).tolist() if start < len(source) - 1]
    rows = [source.read([start], length + 1)[0, 1:] for start in starts[-1:]]
    rows += [source.read(starts[:-1], length + 1)[:, 1:].ravel()] if starts[1:] else []
    tokens = np.concatenate(rows[::-1])
    return tokens[tokens >= 0]


def _add_next_step(verdict: Verdict, run: "Run", text: TextOnDisk | None, outcome: Outcome) -> None:
    """Give the advice that follows from a measurement of this run, or none."""
    best = outcome.best
    best_loss = best.get("val_loss", math.nan)
    last_loss = outcome.latest.get("val_loss", math.nan)
    earlier_loss = best.get("earlier_val_loss", math.nan)  # a single validation shows no trend
    has_hurt_chosen_answers = (verdict.chosen_loss or 0) > (verdict.initial_chosen_loss or 0)
    is_last_best = best.get("step") == outcome.step
    is_falling = is_last_best and best_loss < (1 - STILL_FALLING) * earlier_loss
    steps = []
    if verdict.is_flattered_by_base:
        steps.append("For a true score, give text that the base has not seen as data.val_path.")
    elif verdict.is_worse:
        steps.append("Keep the model that you began with.")
    elif last_loss > (1 + OVERFIT_RISE) * best_loss:
        steps.append(
            f"The steps after {best['step']:,} did not help: the validation loss rose from "
            f"{best_loss:.3f} to {last_loss:.3f}."
        )
    elif text and _is_sampled(run, text):
        steps.append("It read a sample of the text, as data.max_train_bytes had it.")
    elif is_falling and not (verdict.recites_often or has_hurt_chosen_answers):
        verdict.can_train_on = True
        steps.append(
            f"The validation loss was still falling at the end, from {earlier_loss:.3f} to "
            f"{best_loss:.3f}, so more steps may help."
        )
    if verdict.recites:
        steps.append("Do not share the model if its training text is private.")
    verdict.next_step = " ".join(steps)


def _is_sampled(run: "Run", text: TextOnDisk) -> bool:
    most_bytes = run.settings["data"].get("max_train_bytes") or math.inf
    return any(source.parts["train"].bytes > 0.9 * most_bytes for source in text.card.sources)
