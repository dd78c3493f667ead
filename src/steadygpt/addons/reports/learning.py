"""What a run's curves say about its learning: each fault, with its step and a remedy."""

import math
from collections import deque
from dataclasses import dataclass
from itertools import pairwise
from statistics import mean, median

from steadygpt.addons.reports.history import Curve, History, has_diverged
from steadygpt.runs.record import OVERFIT_RISE

SPIKE_RISE, SPIKE_DEVIATIONS = 0.15, 8  # above the losses just before it
# Of the training loss, or of 1 nat if it is lower, above its lowest so far, for a tenth of the run.
SETBACK = 0.1
STILL_FALLING = 0.03  # of the training loss, in the second half of a run
MOSTLY_CLIPPED = 0.9


@dataclass(frozen=True)
class Fault:
    kind: str
    step: int
    text: str


def faults(run: History) -> list[Fault]:
    curves = run.logged.curves
    train, val = (dict(sorted(curves.get(tag, {}).items())) for tag in ("train_loss", "val_loss"))
    rate = _rate_too_high(run, train)
    found = [_worse_than_chance(run, train, val), rate, _overfitting(train, val)]
    if not any(found):  # any of those explains these too
        found += [_spike(train), _still_improving(run, train, val)]
    return [fault for fault in (*found, _clipping(run)) if fault]


def _worse_than_chance(run: History, train: Curve, val: Curve) -> Fault | None:
    vocab_size = (run.record["data"] or {}).get("vocab_size")
    if not ((val or train) and vocab_size):
        return None
    step, loss = max((val or train).items())
    chance = math.log(vocab_size)
    if not loss > chance:
        return None
    text = (
        f"The loss at step {step:,} is {loss:.2f}, which is worse than chance: an even guess among "
        f"{vocab_size:,} tokens gets {chance:.2f}."
    )
    if train:
        first_loss = train[min(train)]
        last_loss = train[max(train)]
        if last_loss > max(chance, (1 + SETBACK) * first_loss):
            text += f" The training loss rose from {first_loss:.2f}, so lower model.peak_lr."
        elif last_loss < chance:
            text += f" On its training text, the model gets {last_loss:.2f}."
    return Fault("worse_than_chance", step, text)


def _mean_between(losses: Curve, low: float, high: float) -> float:
    """Of those logged in that part of the run. NaN if there are none."""
    last = max(losses, default=0) or 1
    return mean([loss for step, loss in losses.items() if low < step / last <= high] or [math.nan])


def _running_minima(values: list[float], width: int) -> list[float]:
    """For each value, the lowest of the `width` that end with it."""
    minima, rising = [], deque[int]()  # the places whose values may yet be the lowest
    for place, value in enumerate(values):
        while rising and values[rising[-1]] >= value:
            rising.pop()
        rising.append(place)
        if rising[0] <= place - width:
            rising.popleft()
        minima.append(values[rising[0]])
    return minima


def _rate_too_high(run: History, train: Curve) -> Fault | None:
    def fault(step: int, sign: str) -> Fault:
        remedy = "Try a third of model.peak_lr, or a longer model.warmup."
        return Fault("rate_too_high", step, f"The learning rate looks too high: {sign}. {remedy}")

    if has_diverged(run.record):
        step = run.record["step"]
        return fault(step, f"the run diverged at step {step:,}")
    excess = _times_the_usual_rate(run)
    if excess > 10 and not _has_done_well(run):
        rates = run.logged.curves["lr"]
        step = max(rates, key=rates.__getitem__)
        return fault(step, f"at step {step:,} it was {excess:.0f} times the usual for this model")
    if len(train) < 10 or _tuning_has_helped(run):  # then its small batches are only noisy
        return None
    steps, losses, width = list(train), list(train.values()), max(3, len(train) // 10)
    smoothed = [median(losses[max(0, n - 2) : n + 1]) for n in range(len(losses))]
    before, after = _running_minima(smoothed, 4 * width), _running_minima(losses, width)
    for start in range(1, len(losses) - width):
        if after[start + width - 1] - before[start - 1] > SETBACK * max(1, before[start - 1]):
            if _follows_weight_change(run, steps[start], interval=steps[1] - steps[0]):
                return None
            return fault(steps[start], f"the loss rose at step {steps[start]:,} and stayed up")
    early, middle = _mean_between(train, 0.1, 0.2), _mean_between(train, 0.3, 0.4)
    late_fall = middle - _mean_between(train, 0.9, 1.0)
    if late_fall > 0.05 * middle and early - middle < 0.25 * late_fall:
        step = max(train) // 10
        sign = f"the loss stalled from step {step:,} on, and fell only with the learning rate"
        return fault(step, sign)
    return None


def _tuning_has_helped(run: History) -> bool:
    """By every validation."""
    before = _bits_before_tuning(run)
    scores = run.logged.curves.get("val_bits_per_byte", {}).values()
    return bool(before and scores and max(scores) < before)


def _has_done_well(run: History) -> bool:
    """Whether the model beats the counting baseline, or the model that it was tuned from."""
    verdict = run.record.get("verdict") or {}
    bits = verdict.get("bits_per_byte")
    rival = _bits_before_tuning(run) or verdict.get("baseline_bits_per_byte")
    return bool(rival and bits and bits < rival)


def _bits_before_tuning(run: History) -> float | None:
    """Return the bits per byte that a fine-tune's verdict measured for its base model."""
    verdict = run.record.get("verdict") or {}
    is_only_estimated = verdict.get("initial_margin")  # as an earlier release did
    return None if is_only_estimated else verdict.get("initial_bits_per_byte")


def _times_the_usual_rate(run: History) -> float:
    """Normalization hides such a rate: the loss falls, but to a worse level."""
    settings, rates = run.settings, run.logged.curves.get("lr")
    if not rates or settings.get("model.network") or settings.get("model.class_path"):
        return 0.0
    usual = {"muon": 0.03, "adamw": 0.4 / settings.get("model.emb_dim", 1)}
    return max(rates.values()) / usual.get(str(settings.get("model.optimizer")), math.inf)


def _follows_weight_change(run: History, step: int, interval: int) -> bool:
    """New weights for the sources explain a new level of the loss, for two logged steps."""
    changes = run.settings.get("data.weight_changes") or {}
    return any(0 <= step - int(change) <= 2 * interval for change in changes)


def _overfitting(train: Curve, val: Curve) -> Fault | None:
    if not (train and val):
        return None
    best, last = min(val, key=val.__getitem__), max(val)
    then = [loss for step, loss in train.items() if step <= best][-3:]
    has_learned_on = then and mean(list(train.values())[-3:]) < mean(then)
    if not (has_learned_on and val[last] > (1 + OVERFIT_RISE) * val[best]):
        return None
    text = (
        f"The model overfits from step {best:,} on: the validation loss rose from {val[best]:.3f} "
        f"to {val[last]:.3f} while the training loss fell. Use the best checkpoint, and next time "
        "more text, fewer steps, or a higher model.weight_decay or model.dropout."
    )
    return Fault("overfitting", best, text)


def _spike(train: Curve) -> Fault | None:
    steps, losses = list(train), list(train.values())
    noise = median([abs(b - a) for a, b in pairwise(losses)] or [0])
    for place in range(3, len(losses) - 1):
        before = median(losses[max(0, place - 5) : place])
        rise = losses[place] - max(before, min(losses[place + 1 : place + 6]))
        if rise > max(SPIKE_RISE * max(1, before), SPIKE_DEVIATIONS * noise):
            text = (
                f"The loss spiked at step {steps[place]:,}, from {before:.2f} to "
                f"{losses[place]:.2f}. With recovery.enabled, a run skips such an update and keeps "
                "the text of its batch."
            )
            return Fault("spike", steps[place], text)
    return None


def _still_improving(run: History, train: Curve, val: Curve) -> Fault | None:
    """The decay always brings a gain, so the sign is a model that has not begun to fit its text."""
    record, card = run.record, run.record["data"]
    if record["status"] != "finished" or len(val) < 2:  # a single validation shows no trend
        return None
    if min(val, key=val.__getitem__) != max(val):
        return None
    middle, end = _mean_between(train, 0.3, 0.6), _mean_between(train, 0.8, 1.0)
    epochs = 0
    if card:
        epochs = record["step"] * record["tokens_per_step"] / card["parts"]["train"]["tokens"]
    has_room = epochs < 2 or val[max(val)] < 1.03 * end
    if not (has_room and middle - end > STILL_FALLING * middle):
        return None
    text = (
        f"The model was still improving when the run ended at step {record['step']:,}, with no "
        "sign of overfitting. A longer run may do better: raise trainer.max_steps or --budget."
    )
    return Fault("still_improving", record["step"], text)


def clip_norm(run: History) -> float | None:
    """The gradient norm from which the run clipped, if it clipped by the norm."""
    if run.settings.get("trainer.gradient_clip_algorithm") == "value":
        return None
    return run.settings.get("trainer.gradient_clip_val")


def _clipping(run: History) -> Fault | None:
    norms, limit = run.logged.curves.get("grad_norm", {}), clip_norm(run)
    if len(norms) < 5 or not limit or _tuning_has_helped(run):
        return None
    clipped, usual = [step for step, norm in norms.items() if norm > limit], median(norms.values())
    # AdamW and Muon hardly notice a gradient that is scaled down a little at every step.
    if len(clipped) < MOSTLY_CLIPPED * len(norms) or usual < 2 * limit:
        return None
    text = (
        f"Clipping cut the gradient at {len(clipped) / len(norms):.0%} of the logged steps, from "
        f"step {min(clipped):,} on, so it cannot tell a spike from the usual norm of {usual:.2g}. "
        f"Raise trainer.gradient_clip_val to about {2 * usual:.2g}."
    )
    return Fault("clipping", min(clipped), text)
