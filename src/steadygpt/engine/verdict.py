"""Measuring whether a run's model is any good, in a small share of the run's time."""

import math
import time
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import numpy as np

from steadygpt.analysis.explaining import total_seconds
from steadygpt.analysis.verdict import Verdict
from steadygpt.data.ngram import kneser_ney_bits
from steadygpt.data.passages import trained_share
from steadygpt.data.settings import Part
from steadygpt.data.tokenizer import Tokens
from steadygpt.engine.overrides import is_stock_module
from steadygpt.engine.text import TextOnDisk, text_of
from steadygpt.inference.recitation import measure_recitation
from steadygpt.settings import ReadingSettings
from steadygpt.support import display

if TYPE_CHECKING:
    from steadygpt.engine.run import Run

TIME_SHARE, MOST_SECONDS = 0.02, 30.0  # a fine-tune has spent up to 1% more, on its first score
SHORTEST_RUN = 7.0  # seconds, of which a process's start takes more than half
FEWEST_SECONDS_TO_SAMPLE = 0.05
# The baseline's bytes a second, and the sizes of a sample that is worth fitting and that fits.
COUNTED_BYTES, SCORED_BYTES = 6e6, 1.5e6
FEWEST_BYTES, MOST_BYTES = 5e5, 1.6e7
PIECE_TOKENS = 4096
# Tuning's effect on a token is assumed to vary by 15% of the loss. This is twice that.
MARGIN_OF_ONE_TOKEN = 0.3
SMALL_TEXT_BYTES = 5e7
TOO_SLOW = "it would take too much of the run's time"
UNSEEN_TEXT = "For a true score, give text that the base has not seen as data.val_path."
TEXT_SETTINGS = ("path", "val_path", "format", *(each.name for each in fields(ReadingSettings)))


def allowance(run_seconds: float) -> float:
    return min(TIME_SHARE * max(run_seconds, SHORTEST_RUN), MOST_SECONDS)


def judge(run: "Run") -> Verdict:
    """In the first process alone, once training has ended."""
    state, text, verdict = run.state, text_of(run.trainer), Verdict()
    spent = total_seconds(epoch for launch in state.launches for epoch in launch.epochs)
    deadline = time.perf_counter() + allowance(sum(spent.values()))
    verdict.bits_per_byte = state.best.get("val_bits_per_byte")
    if not text:
        verdict.left_out["all"] = "it needs text or chats from TextDataModule"
    elif text.card.has_pairs:
        verdict.left_out["all"] = "preferences have no bits per byte. See val_reward_accuracy"
        _add_base(verdict, run, text, deadline - time.perf_counter())
        verdict.next_step = UNSEEN_TEXT if verdict.seen_by_base else ""
    elif verdict.bits_per_byte is None:
        verdict.left_out["all"] = "the run has no validation score in bits per byte"
    else:
        windows = _scored_windows(run, text) or math.inf  # none, if a resume has turned it off
        verdict.scored_share = min(1, windows / len(text.scoring_windows("val")))
        verdict.scored_bytes = round(text.card.parts["val"].bytes * verdict.scored_share)
        _add_initial(verdict, run, text)
        for part, add, share in (
            ("base", _add_base, 0.3),
            ("baseline", _add_baseline, 0.6),
            ("recitation", _add_recitation, 1),
        ):
            try:
                add(verdict, run, text, share * (deadline - time.perf_counter()))
            except Exception as error:  # the run has ended well, and may have the user's own code
                verdict.left_out[part] = f"measuring it failed ({type(error).__name__})"
        _add_next_step(verdict, run, text)
    return verdict


def _scored_windows(run: "Run", text: TextOnDisk) -> int:
    return int(sum(run.trainer.num_val_batches)) * text.batch_size * run.trainer.world_size


def _add_initial(verdict: Verdict, run: "Run", text: TextOnDisk) -> None:
    if initial := run.state.initial:
        verdict.initial_bits_per_byte = initial["bits_per_byte"]
        if (share := initial["scored_share"]) < 1:
            tokens = share * verdict.scored_share * text.card.parts["val"].scored_tokens
            verdict.initial_margin = MARGIN_OF_ONE_TOKEN * math.sqrt((1 - share) / max(1, tokens))
    elif run.settings["model"].get("init_from"):
        verdict.left_out["initial"] = "this run did not score it"


def _add_base(verdict: Verdict, run: "Run", text: TextOnDisk, seconds: float) -> None:
    """A base of the user's own may have been trained on this text, under another split."""
    base = run.state.request.get("base", {})
    verdict.base_recites, sets = bool(base.get("recites")), base.get("training_sets", ())
    share = trained_share(text.corpus, "val", verdict.scored_share, sets, seconds)
    if share is None:
        verdict.left_out["base"] = "that text is not in the cache, or is too long to search"
    verdict.seen_by_base = share or 0


def _add_baseline(verdict: Verdict, run: "Run", text: TextOnDisk, seconds: float) -> None:
    train, windows = text.card.parts["train"], _scored_windows(run, text)
    if verdict.seen_by_base:
        verdict.left_out["baseline"] = "it has not seen that text"
        return
    seconds -= verdict.scored_bytes / SCORED_BYTES
    size = min(seconds * COUNTED_BYTES, MOST_BYTES, train.bytes)
    if size < min(FEWEST_BYTES, train.bytes):
        verdict.left_out["baseline"] = TOO_SLOW
        return
    share, tokenizer = size / train.bytes, text.corpus.tokenizer
    held_out = _scored_tokens(text, "val", text.context_length, np.arange(windows))
    length = text.context_length if text.card.has_chats else PIECE_TOKENS
    count = len(text.scoring_windows("train")) * text.context_length // length + 1
    pieces = np.linspace(0, count, math.ceil(share * count), endpoint=False).round().astype(int)
    training = _scored_tokens(text, "train", length, pieces)
    bits = kneser_ney_bits(tokenizer.to_bytes(training), tokenizer.to_bytes(held_out))
    byte_count = text.corpus.bytes_in("val", held_out)
    verdict.baseline_bits_per_byte, verdict.baseline_fitted_share = bits / byte_count, share


def _scored_tokens(text: TextOnDisk, part: Part, length: int, numbers: Tokens) -> Tokens:
    """Of those windows, where they exist. Of a chat, only the answers are scored."""
    source = text.corpus.chat_windows(part, length) or text.corpus.held[part]
    starts = [start for start in (numbers * length).tolist() if start < len(source) - 1]
    rows = [source.read([start], length + 1)[0, 1:] for start in starts[-1:]]
    rows += [source.read(starts[:-1], length + 1)[:, 1:].ravel()] if starts[1:] else []
    tokens = np.concatenate(rows[::-1])
    return tokens[tokens >= 0]


def _add_recitation(verdict: Verdict, run: "Run", text: TextOnDisk, seconds: float) -> None:
    module: Any = run.module
    needs_others = hasattr(run.trainer.strategy, "shard") or not is_stock_module(module)
    if not hasattr(module, "language_model") or (run.trainer.world_size > 1 and needs_others):
        verdict.left_out["recitation"] = "this module cannot write text in one process"
        return
    found = None
    if seconds > FEWEST_SECONDS_TO_SAMPLE:
        found = measure_recitation(module.language_model(), text.corpus, seconds)
    if not found:
        verdict.left_out["recitation"] = TOO_SLOW
        return
    verdict.recited_share = found.share
    verdict.longest_recited = found.longest if run.settings["sample"]["max_new_tokens"] else ""
    verdict.sampled_bytes, verdict.searched_share = found.sampled_bytes, found.searched_share
    is_last_best = run.state.best["step"] == run.trainer.global_step
    verdict.sampled_is_best = is_last_best or bool(run.state.best_checkpoint)  # which is put back


def _add_next_step(verdict: Verdict, run: "Run", text: TextOnDisk) -> None:
    state = run.state
    stated = state.request.get("stated", ())
    is_tuned = "model.init_from" in stated and state.request.get("budget")  # or was weighed
    is_tuned = is_tuned or run.settings["model"].get("init_from")
    last, best = (each.get("val_loss", 0) for each in (state.scores, state.best))
    is_used_up = run.trainer.global_step >= state.request.get("most_steps", math.inf)
    has_overfit = state.length.epoch_after(run.trainer.global_step) > 0 and last > best
    verdict.can_train_on = not (verdict.is_worse or verdict.recites or is_used_up or has_overfit)
    is_small = text.card.parts["train"].bytes < SMALL_TEXT_BYTES
    most = run.settings["data"].get("max_train_bytes") or math.inf
    is_sampled = any(each.parts["train"].bytes > 0.9 * most for each in text.card.sources)
    is_text = not any(source.format in ("tokens", "chats") for source in text.card.sources)
    if verdict.seen_by_base:
        step = UNSEEN_TEXT
    elif verdict.is_worse:
        step = "Keep the model that you began with, or tune it with a third of model.peak_lr."
    elif verdict.recites:
        step = "Do not share it if the text is private. Train on more text, or for fewer steps."
    elif is_sampled:
        verdict.can_train_on = False  # it would only repeat the sample
        step = "It read a sample of the text. Raise data.max_train_bytes in a new, longer run."
        if state.request.get("budget") and "data.max_train_bytes" not in stated:
            step = "It had time for only a sample of the text. Run it again with a larger --budget."
    elif is_small and is_text and not is_tuned:
        step = "On so little text, a pretrained model often does better. To find out, run:"
        verdict.next_command = _command_for_auto(run)
    elif not verdict.can_train_on:
        step = "More steps cannot help, since the model has learned what this text gives. Add text."
    else:
        step = "Nothing shows that the text is used up, so train for longer."
    verdict.next_step = step


def _command_for_auto(run: "Run") -> str:
    """With the settings that say what the text is, so that the two scores compare."""
    data, stated = run.settings["data"], run.state.request.get("stated", ())
    names = [
        n
        for n in TEXT_SETTINGS
        if data.get(n) is not None and (f"data.{n}" in stated or n == "path")
    ]
    flags = [word for n in names for word in (f"--data.{n}", display.as_typed(data[n]))]
    plan = run.start.budget  # in much less than five minutes, no model could be tuned
    budget = f"{math.ceil(max(300, (plan and plan.budget.seconds) or 0) / 60)}m"
    return display.command("fit", *flags, "--budget", budget, "--model.init_from", "auto")
