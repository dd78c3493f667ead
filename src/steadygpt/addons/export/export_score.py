"""Scoring an export's weights as they are written, and refusing a type that undoes the tuning.

The rounded weights are computed with in fp32, so the figure is the same on any machine.

The base is the model that a fine-tune began with, and the tuning is its change since. A small
change can vanish in rounding. A window is one stretch of tokens that the model reads at once. A set
of preferences has pairs of windows, with a chosen and a rejected answer.
"""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from steadygpt import seams
from steadygpt.addons.export.read_back import WeightType
from steadygpt.addons.export.tuned_from import base_name, weights_before_tuning
from steadygpt.addons.pretrained.hf_format import Weights
from steadygpt.data.cached_corpus import cached_corpus
from steadygpt.data.corpus import Corpus
from steadygpt.data.tokens.windows import shuffled
from steadygpt.errors import UserError
from steadygpt.inference.loading import context_length_of
from steadygpt.inference.scoring import TOKENS_PER_BATCH, Score
from steadygpt.runs.checkpoint import Checkpoint
from steadygpt.seams.examples import can_read_examples
from steadygpt.seams.stored_model import StoredModel
from steadygpt.support.display import progress
from steadygpt.training.text.datasets import ScoringWindows

SCORING_FLOPS = 1e12  # for one pass over the sample: a few seconds on a laptop
FEWEST_TOKENS = 2**11
MOST_TOKENS = 2**17
# Limits on the share of the tuning that is left after rounding.
REFUSED_BELOW = 0.5
TOLD_BELOW = 0.9
CLEAR_GAIN = 3  # in standard errors

Batch = tuple[Tensor, Tensor]  # inputs and targets: each (rows, time), or (pairs, 2, time)
Losses = Callable[[Tensor, Tensor], Tensor]  # from inputs and targets to each scored target's nats
LossesWith = Callable[[Weights], Losses]  # of a network with these weights, under our names

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HeldOut:
    """A run's validation set, with the windows in which the run scored it."""

    corpus: Corpus
    windows: Any  # a dataset of (inputs, targets). A negative target is not scored


def held_out_of(stored: StoredModel, network: str | None) -> HeldOut | None:
    """Return the validation set of the model's run, on which the export is scored.

    Return None if the model is from no run, or the set has left the cache, cannot be read, or is
    empty. `network` is the class from `--network`.
    """
    if not isinstance(stored, Checkpoint):
        return None
    card = stored.extras.get("data")  # the checkpoint's record of the data that it was trained on
    corpus = cached_corpus(card["tokens_sha256"], stored.tokenizer) if card else None
    if not corpus:
        return None
    if corpus.card.has_examples and not can_read_examples():  # chat data, without the chat add-on
        log.warning("%s", seams.refusal("chat", "Scoring the export on its chats"))
        return None

    # Use the sequence length of the run, which for a fine-tune may be below the model's context.
    trained_length = stored.contents.get("hyper_parameters", {}).get("context_length")
    windows = ScoringWindows(corpus, "val", trained_length or context_length_of(stored, network))
    return HeldOut(corpus, windows) if len(windows) > 0 else None


@dataclass(frozen=True)
class Scorer:
    """Says how good an export is. Without `held_out` it says that it was not scored."""

    stored: StoredModel
    dtype: WeightType
    held_out: HeldOut | None

    def describe(self, trained: Weights, written: Weights, losses_with: LossesWith) -> list[str]:
        """Score the written weights, and return the sentences for the README and the terminal.

        `trained` are the weights before rounding, and `written` are those read back from the
        export. `losses_with(weights)` gives a function from a batch to its tokens' losses. If
        rounding has undone most of a fine-tune, refuse the type.
        """
        if not isinstance(self.stored, Checkpoint):
            return ["This export was not scored, since the model has no held-out text."]
        is_rounded = self.dtype != "f32"
        # None for f32, for a run that is no fine-tune, or if its base is gone.
        base_weights = weights_before_tuning(self.stored, trained) if is_rounded else None
        sentences = ["This export was not scored, since its validation set was not at hand."]
        kept_share = None  # the share of the fine-tuning's effect that survives the rounding

        # Score a sample with the written weights. If they are rounded, score it with the trained
        # ones and the base's too, to see what the rounding has cost.
        if self.held_out:
            sample = _Sample(self.held_out, sum(weight.numel() for weight in trained.values()))
            written_nats = sample.nats(losses_with(written), "Scoring the export")
            sentences = [f"As written, in {self.dtype}: {sample.figures(written_nats)}."]
            if is_rounded:
                trained_nats = sample.nats(losses_with(trained), "Scoring the checkpoint")
                cost = sample.score(written_nats).loss - sample.score(trained_nats).loss
                sentences.append(f"Rounding to {self.dtype} has changed the loss by {cost:+z.4f}.")
            if base_weights:
                base_nats = sample.nats(losses_with(base_weights), "Scoring its base")
                kept_share = sample.share_of_gain(base_nats, trained_nats, written_nats)

        if not is_rounded:  # these are the run's very weights, so its own scores hold too
            return sentences + _run_figures(self.stored)
        if base_weights and kept_share is None:  # the scores are missing or too noisy
            kept_share = _share_of_change(base_weights, trained, written)
        return sentences + self._judge_kept_tuning(self.stored, kept_share)

    def _judge_kept_tuning(self, checkpoint: Checkpoint, kept_share: float | None) -> list[str]:
        """Refuse a dtype that loses over half of the fine-tuning's effect. Return any warning.

        `kept_share` is the share of that effect that survives rounding. It is None if the model is
        no fine-tune, or the weights that it started from are unavailable.
        """
        if kept_share is None:
            unchecked = (
                "The weights that it began with were not at hand, "
                "so how much of the tuning is left is not known."
            )
            is_fine_tune = bool(base_name(checkpoint))
            return [unchecked] if is_fine_tune else []
        if kept_share < REFUSED_BELOW:
            remedy = "Use --dtype f32"
            if checkpoint.has_adapters:
                remedy += ", or --format peft for the adapters alone"
            raise UserError(
                f"In {self.dtype}, only {max(0, kept_share):.0%} of the tuning would be left, "
                f"since it has changed the model by too little to outlast the rounding. {remedy}."
            )
        if kept_share < TOLD_BELOW:
            return [f"Only {kept_share:.0%} of the tuning is left."]
        return []


class _Sample:
    """The windows of a validation set that are scored: all, or as many as take a few seconds.

    They are drawn once, so that each set of weights is scored on the very same tokens.
    """

    def __init__(self, held_out: HeldOut, parameter_count: int) -> None:
        """Draw as many tokens as `SCORING_FLOPS` allows for a model of this size, within limits."""
        self.corpus = held_out.corpus
        self.windows = held_out.windows
        flops_per_token = 2 * parameter_count  # a multiplication and an addition for each weight
        affordable_tokens = SCORING_FLOPS / flops_per_token
        wanted_tokens = max(FEWEST_TOKENS, affordable_tokens)
        wanted_tokens = min(wanted_tokens, MOST_TOKENS)
        self.batches = list(self._draw(wanted_tokens))

        # `targets` and `is_rejected` have one entry per scored token. A negative target is skipped.
        all_targets = [targets for _, targets in self.batches]
        self.targets = torch.cat([targets[targets >= 0] for targets in all_targets])
        self.is_rejected = torch.cat(
            [_is_of_rejected_answer(targets)[targets >= 0] for targets in all_targets]
        )

    def _draw(self, wanted_tokens: float) -> Iterator[Batch]:
        """Yield batches of random windows (token sequences), until they hold `wanted_tokens`."""
        # Compute only the start of a shuffled order. Each window has at least one token, so
        # `MOST_TOKENS` windows are always enough.
        window_count = len(self.windows)
        positions = np.arange(min(window_count, MOST_TOKENS))
        order = shuffled(positions, window_count, seed=0).tolist()  # a window's index for each

        batch_size = max(1, TOKENS_PER_BATCH // self.windows.context_length)
        drawn_tokens = 0
        for inputs, targets in DataLoader(self.windows, batch_size, sampler=order):
            yield inputs, targets
            drawn_tokens += inputs.numel()
            if drawn_tokens >= wanted_tokens:
                return

    @torch.no_grad()
    def nats(self, losses: Losses, label: str) -> Tensor:
        """Return the loss of each scored token, under a progress bar with this label."""
        batch_nats = []
        with progress(label, len(self.batches), " batches") as bar:
            for inputs, targets in self.batches:
                # Preference pairs, (pairs, 2, time), become rows. A 2-D batch is unchanged.
                batch_nats.append(losses(inputs.flatten(0, -2), targets.flatten(0, -2)))
                bar.update()
        return torch.cat(batch_nats).double()

    def score(self, nats: Tensor) -> Score:
        """Turn the tokens' losses into a loss, a perplexity and bits per byte.

        The rejected answers of preference pairs are left out: the model should not predict them.
        """
        targets = self.targets[~self.is_rejected]
        byte_count: Any = max(1, self.corpus.bytes_in("val", targets.numpy()))
        return Score.from_sums(float(nats[~self.is_rejected].sum()), len(targets), byte_count)

    def figures(self, nats: Tensor) -> str:
        """Give the score in words, with what it was measured on."""
        score = self.score(nats)
        is_whole_set = sum(len(inputs) for inputs, _ in self.batches) == len(self.windows)
        amount = f"all {score.tokens:,}" if is_whole_set else f"a sample of {score.tokens:,}"
        has_preference_pairs = self.corpus.card.example_sides == 2  # a chosen and a rejected answer
        answers = "'s chosen answers" if has_preference_pairs else ""
        return (
            f"loss {score.loss:.4f}, perplexity {score.perplexity:.2f}, {score.bits_per_byte:.4f} "
            f"bits per byte on {amount} scored tokens of the validation set{answers}"
        )

    def share_of_gain(
        self, base_nats: Tensor, trained_nats: Tensor, written_nats: Tensor
    ) -> float | None:
        """Return the share of the tuning's gain in loss that the export keeps.

        That is (base loss - written loss) / (base loss - trained loss). Each argument has one loss
        per scored token. Return None if the tuning's gain is too small to tell from noise.
        """
        # Preference tuning aims to raise the loss of rejected answers, so a rise there is a gain.
        signs = torch.where(self.is_rejected, -1, 1)
        trained_gains = signs * (base_nats - trained_nats)
        written_gains = signs * (base_nats - written_nats)
        # The sum of n independent gains has a standard error of std * sqrt(n).
        standard_error_of_sum = trained_gains.std(correction=0) * math.sqrt(len(trained_gains))
        is_clear = trained_gains.sum() > CLEAR_GAIN * standard_error_of_sum
        return float(written_gains.sum() / trained_gains.sum()) if is_clear else None


def _is_of_rejected_answer(targets: Tensor) -> Tensor:
    """Flag the targets that belong to a rejected answer.

    A batch of preferences is (pairs, 2, time), with the chosen answer at index 0 of the middle axis
    and the rejected answer at index 1. An ordinary batch is (rows, time), and gets no flags.
    """
    flags = torch.zeros_like(targets, dtype=torch.bool)
    if targets.ndim == 3:
        flags[:, 1] = True
    return flags


def _share_of_change(base: Weights, trained: Weights, written: Weights) -> float:
    """Return the share of the tuning's change of the weights that is left after rounding.

    With change = trained - base, the share is dot(written - base, change) / dot(change, change). It
    is 0 if rounding has restored the base's weights, and 1 if it has kept the trained weights.
    """
    dot_product = 0.0
    squared_length = 0.0
    for name, weight in trained.items():
        # For a weight that the base lacks, `base` holds the trained tensor itself.
        is_tuned = weight.is_floating_point() and base[name] is not weight
        if is_tuned:
            base_weight = base[name].float()
            change = weight - base_weight
            written_change = written[name] - base_weight
            dot_product += float((written_change * change).sum())
            squared_length += float(change.square().sum())
    return dot_product / squared_length if squared_length else 1.0


def _run_figures(checkpoint: Checkpoint) -> list[str]:
    """Return a sentence with the run's own validation scores, or none if it has no scores.

    The run measured its scores with unrounded weights, so only an f32 export may quote them.
    """
    formats = {
        "val_loss": "loss {:.4f}",
        "val_perplexity": "perplexity {:.2f}",
        "val_bits_per_byte": "{:.4f} bits per byte",
    }
    scores = checkpoint.extras["scores"]
    if "val_perplexity" not in scores:  # as for preferences, whose loss is no cross-entropy
        formats["val_loss"] = "a training objective of {:.4f}"
    figures = [text.format(scores[name]) for name, text in formats.items() if name in scores]
    if not figures:
        return []

    # To Lightning, the float 1.0 means all batches, and the integer 1 a single one.
    limit = checkpoint.extras.get("settings", {}).get("trainer", {}).get("limit_val_batches")
    is_whole_set = limit is None or (isinstance(limit, float) and limit == 1)
    where = "the validation set" if is_whole_set else "the start of the validation set"
    return [f"Its run measured {', '.join(figures)} on {where}."]
