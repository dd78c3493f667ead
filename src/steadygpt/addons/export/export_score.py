"""Scoring an export's weights as they are written, and refusing a type that undoes the tuning.

The rounded weights are computed with in fp32, so the figure is the same on any machine.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from steadygpt.addons.export.read_back import WeightType
from steadygpt.addons.pretrained.hf_format import Weights
from steadygpt.data.corpus import Corpus
from steadygpt.data.tokens.windows import shuffled
from steadygpt.errors import UserError
from steadygpt.inference.base_model import init_from, weights_before_tuning
from steadygpt.inference.loading import StoredModel
from steadygpt.inference.scoring import TOKENS_PER_BATCH, Score
from steadygpt.runs.checkpoint import Checkpoint
from steadygpt.support.display import progress

SCORING_FLOPS = 1e12  # for one pass over the sample: a few seconds on a laptop
FEWEST_TOKENS = 2**11
MOST_TOKENS = 2**17
REFUSED_BELOW = 0.5  # the share of the tuning that is left
TOLD_BELOW = 0.9
CLEAR_GAIN = 3  # in standard errors

Batch = tuple[Tensor, Tensor]  # inputs and targets: each (rows, time), or (pairs, 2, time)
Losses = Callable[[Tensor, Tensor], Tensor]  # from inputs and targets to each scored target's nats
LossesWith = Callable[[Weights], Losses]  # of a network with these weights, under our names


@dataclass(frozen=True)
class HeldOut:
    """A run's validation set, with the windows in which the run scored it."""

    corpus: Corpus
    windows: Any  # a dataset of (inputs, targets)


@dataclass(frozen=True)
class Scorer:
    """Says how good an export is. Without `held_out` it says that it was not scored."""

    stored: StoredModel
    dtype: WeightType
    held_out: HeldOut | None

    def describe(self, trained: Weights, written: Weights, losses_with: LossesWith) -> list[str]:
        """Returns the sentences for the card and the terminal, unless it refuses the type."""
        if not isinstance(self.stored, Checkpoint):
            return ["This export was not scored, since the model has no held-out text."]
        is_rounded = self.dtype != "f32"
        base = weights_before_tuning(self.stored, trained) if is_rounded else None
        sentences = ["This export was not scored, since its validation set was not at hand."]
        kept_share = None

        if self.held_out:
            sample = _Sample(self.held_out, sum(weight.numel() for weight in trained.values()))
            nats = sample.nats(losses_with(written), "Scoring the export")
            sentences = [f"As written, in {self.dtype}: {sample.figures(nats)}."]
            if is_rounded:
                trained_nats = sample.nats(losses_with(trained), "Scoring the checkpoint")
                cost = sample.score(nats).loss - sample.score(trained_nats).loss
                sentences.append(f"Rounding to {self.dtype} has changed the loss by {cost:+z.4f}.")
            if base:
                base_nats = sample.nats(losses_with(base), "Scoring its base")
                kept_share = sample.share_of_gain(base_nats, trained_nats, nats)

        if base and kept_share is None:
            kept_share = _share_of_change(base, trained, written)
        if is_rounded:
            return sentences + self._on_the_tuning(self.stored, kept_share)
        return sentences + _run_figures(self.stored)

    def _on_the_tuning(self, checkpoint: Checkpoint, kept_share: float | None) -> list[str]:
        if kept_share is None:
            unchecked = (
                "The weights that it began with were not at hand, "
                "so how much of the tuning is left is not known."
            )
            return [unchecked] if init_from(checkpoint) else []
        if kept_share < REFUSED_BELOW:
            adapters = (
                ", or --format peft for the adapters alone" if checkpoint.has_adapters else ""
            )
            raise UserError(
                f"In {self.dtype}, only {max(0, kept_share):.0%} of the tuning would be left, "
                "since it has changed the model by too little to outlast the rounding. "
                f"Use --dtype f32{adapters}."
            )
        return [f"Only {kept_share:.0%} of the tuning is left."] if kept_share < TOLD_BELOW else []


class _Sample:
    """The windows of a validation set that are scored: all, or as many as are quick."""

    def __init__(self, held_out: HeldOut, parameters: int) -> None:
        self.corpus = held_out.corpus
        self.windows = held_out.windows
        affordable = SCORING_FLOPS / (2 * parameters)
        self.batches = list(self._draw(min(max(FEWEST_TOKENS, affordable), MOST_TOKENS)))
        self.targets = torch.cat([targets[targets >= 0] for _, targets in self.batches])
        # Like `targets`, it has an entry for each scored token.
        self.is_rejected = torch.cat([_is_rejected(each)[each >= 0] for _, each in self.batches])

    def _draw(self, tokens: float) -> Iterator[Batch]:
        """Yields batches from all over the set, until they hold that many tokens."""
        count = len(self.windows)
        order = shuffled(np.arange(min(count, MOST_TOKENS)), count, seed=0).tolist()
        size = max(1, TOKENS_PER_BATCH // self.windows.context_length)
        for inputs, targets in DataLoader(self.windows, size, sampler=order):
            yield inputs, targets
            tokens -= inputs.numel()
            if tokens <= 0:
                return

    @torch.no_grad()
    def nats(self, losses: Losses, label: str) -> Tensor:
        """Returns the loss of each scored token."""
        found = []
        with progress(label, len(self.batches), " batches") as bar:
            for inputs, targets in self.batches:
                found.append(losses(inputs.flatten(0, -2), targets.flatten(0, -2)))
                bar.update()
        return torch.cat(found).double()

    def score(self, nats: Tensor) -> Score:
        """Sums up the tokens' losses. Of pairs it takes the chosen answers."""
        targets = self.targets[~self.is_rejected]
        byte_count: Any = max(1, self.corpus.bytes_in("val", targets.numpy()))
        return Score.from_sums(float(nats[~self.is_rejected].sum()), len(targets), byte_count)

    def figures(self, nats: Tensor) -> str:
        """Gives the score in words, with what it was measured on."""
        score = self.score(nats)
        is_whole = sum(len(inputs) for inputs, _ in self.batches) == len(self.windows)
        amount = f"all {score.tokens:,}" if is_whole else f"a sample of {score.tokens:,}"
        answers = "'s chosen answers" if self.corpus.card.has_pairs else ""
        return (
            f"loss {score.loss:.4f}, perplexity {score.perplexity:.2f}, {score.bits_per_byte:.4f} "
            f"bits per byte on {amount} scored tokens of the validation set{answers}"
        )

    def share_of_gain(self, base: Tensor, trained: Tensor, written: Tensor) -> float | None:
        """Returns the share of the tuning's gain that the export keeps, if that gain is clear.

        For pairs, the gain is in how much likelier the chosen answers are than the rejected ones.
        """
        signs = torch.where(self.is_rejected, -1, 1)
        gains = signs * (base - trained)
        standard_error = gains.std(correction=0) * math.sqrt(len(gains))
        if not gains.sum() > CLEAR_GAIN * standard_error:
            return None
        return float((signs * (base - written)).sum() / gains.sum())


def _is_rejected(targets: Tensor) -> Tensor:
    flags = torch.zeros_like(targets, dtype=torch.bool)
    if targets.ndim == 3:
        flags[:, 1] = True
    return flags


def _share_of_change(base: Weights, trained: Weights, written: Weights) -> float:
    """Returns how far the written weights have come, along the way from the base's to the tuned."""
    covered = 0.0
    whole = 0.0
    for name, weight in trained.items():
        if weight.is_floating_point() and base[name] is not weight:
            start = base[name].float()
            change = weight - start
            covered += float(((written[name] - start) * change).sum())
            whole += float(change.square().sum())
    return covered / whole if whole else 1.0


def _run_figures(checkpoint: Checkpoint) -> list[str]:
    """Gives what the run itself measured, which holds for weights that are not rounded."""
    forms = {
        "val_loss": "loss {:.4f}",
        "val_perplexity": "perplexity {:.2f}",
        "val_bits_per_byte": "{:.4f} bits per byte",
    }
    scores = checkpoint.ours["scores"]
    if "val_perplexity" not in scores:  # as for preferences, whose loss is no cross-entropy
        forms["val_loss"] = "a training objective of {:.4f}"
    listed = ", ".join(form.format(scores[name]) for name, form in forms.items() if name in scores)
    limit = checkpoint.ours.get("settings", {}).get("trainer", {}).get("limit_val_batches")
    is_whole = limit is None or (isinstance(limit, float) and limit == 1)
    where = "the validation set" if is_whole else "the start of the validation set"
    return [f"Its run measured {listed} on {where}."] if listed else []
