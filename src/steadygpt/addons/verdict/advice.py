"""The verdict's last words: what to do next."""

import math
from typing import TYPE_CHECKING

from steadygpt.addons.verdict.verdict import Verdict
from steadygpt.runs.record import OVERFIT_RISE
from steadygpt.training.text.on_disk import TextOnDisk

if TYPE_CHECKING:
    from steadygpt.addons.verdict.judging import Outcome
    from steadygpt.training.run import Run

STILL_FALLING = 0.002  # the share of the loss that the last validation gained, late in the decay
NEAR_THE_LIMIT = 0.9  # of data.max_train_bytes, which a sample does not meet exactly


def add_next_step(
    verdict: Verdict, run: "Run", text: TextOnDisk | None, outcome: "Outcome"
) -> None:
    """Set `verdict.next_step` to the advice that follows from the run, and `can_train_on`."""
    # A loss that was not measured is NaN, with which every comparison is false.
    best_loss = outcome.best.get("val_loss", math.nan)
    last_loss = outcome.latest.get("val_loss", math.nan)
    loss_before_best = outcome.best.get("earlier_val_loss", math.nan)
    is_last_best = outcome.best.get("step") == outcome.step
    is_falling = is_last_best and best_loss < (1 - STILL_FALLING) * loss_before_best
    # The loss on the preferred answers, after and before tuning. Only a preference run has them.
    has_hurt_chosen_answers = (verdict.chosen_loss or 0) > (verdict.initial_chosen_loss or 0)
    has_overfitted = last_loss > (1 + OVERFIT_RISE) * best_loss
    has_trained_enough = verdict.recites_often or has_hurt_chosen_answers

    # The first of these cases that applies gives the advice, so their order is their priority.
    advice = []
    # The base, which the fine-tune began from, may have been trained on the held-out text.
    if verdict.is_flattered_by_base:
        advice.append("For a true score, give text that the base has not seen as data.val_path.")
    elif verdict.is_worse:  # than the model that the fine-tune began from
        advice.append("Keep the model that you began with.")
    elif has_overfitted:
        advice.append(
            f"The steps after {outcome.best['step']:,} did not help: the validation loss rose from "
            f"{best_loss:.3f} to {last_loss:.3f}."
        )
    elif text and _read_only_a_sample(run, text):
        advice.append("It read a sample of the text, as data.max_train_bytes had it.")
    elif is_falling and not has_trained_enough:
        verdict.can_train_on = True
        advice.append(
            f"The validation loss was still falling at the end, from {loss_before_best:.3f} to "
            f"{best_loss:.3f}, so more steps may help."
        )
    if verdict.recites:
        advice.append("Do not share the model if its training text is private.")
    verdict.next_step = " ".join(advice)


def _read_only_a_sample(run: "Run", text: TextOnDisk) -> bool:
    """Tell whether `data.max_train_bytes` has cut a source's training text down."""
    most_bytes = run.settings["data"].get("max_train_bytes") or math.inf
    largest_bytes = max(source.parts["train"].bytes for source in text.card.sources)
    return largest_bytes > NEAR_THE_LIMIT * most_bytes
