"""What a run's curves say about its learning: each fault, with its step and a remedy.

A function that reports a fault returns None if the run does not show it.
"""

import math
from collections import deque
from dataclasses import dataclass
from itertools import pairwise
from statistics import mean, median

from steadygpt import seams
from steadygpt.addons.reports.history import Curve, History, has_diverged
from steadygpt.runs.record import OVERFIT_RISE

# A learning rate is too high if it is this many times the usual one.
_EXCESSIVE_RATE_RATIO = 10
_USUAL_MUON_RATE = 0.03
_USUAL_ADAMW_RATE_TIMES_WIDTH = 0.4
# A setback is a rise of the training loss by this share that lasts for a tenth of the run. For a
# loss below 1 nat it is a share of 1 nat, and so is a spike's rise.
_SETBACK_RISE = 0.1
_FEWEST_LOSSES_FOR_A_TREND = 10
_SETBACK_LOOKBACK_WINDOWS = 4  # the rise is measured from the low of this many tenths before it
# A stall: the loss falls late by this share of itself, and early by under this share of that fall.
_STALL_LEAST_LATE_FALL = 0.05
_STALL_MOST_EARLY_FALL = 0.25
# A spike rises by this share of the losses around it, and by this many times their usual change.
_SPIKE_RISE = 0.15
_SPIKE_DEVIATIONS = 8
_SPIKE_NEIGHBOURS = 5  # on each side, with which a loss is compared
_FEWEST_LOSSES_BEFORE_A_SPIKE = 3
# A run is still improving if its training loss falls by this share in its second half.
_STILL_FALLING = 0.03
_CLOSE_VAL_RATIO = 1.03  # a validation loss below this multiple of the training loss keeps up
_FEW_EPOCHS = 2  # with fewer, the model has hardly seen any text twice
# Clipping is a fault if it cuts this share of the logged steps.
_MOSTLY_CLIPPED = 0.9
_FEWEST_GRADIENT_NORMS = 5


@dataclass(frozen=True)
class Fault:
    """Something that went wrong in a run's learning."""

    kind: str  # like overfitting
    step: int  # where it begins to show
    text: str  # what was seen, and what to try


def faults(run: History) -> list[Fault]:
    """List the faults that a run's curves show, the gravest first."""
    train_losses = _in_step_order(run.logged.curves.get("train_loss", {}))
    val_losses = _in_step_order(run.logged.curves.get("val_loss", {}))
    candidates = [
        _worse_than_chance(run, train_losses, val_losses),
        _rate_too_high(run, train_losses),
        _overfitting(train_losses, val_losses),
    ]
    if not any(candidates):  # after one of those faults, a spike or a falling loss is no news
        candidates.append(_spike(train_losses))
        candidates.append(_still_improving(run, train_losses, val_losses))
    candidates.append(_clipping(run))
    return [fault for fault in candidates if fault]


def _in_step_order(curve: Curve) -> Curve:
    return dict(sorted(curve.items()))


def _step_of_lowest(curve: Curve) -> int:
    return min(curve, key=lambda step: curve[step])


def _mean_between(curve: Curve, start: float, end: float) -> float:
    """Average the values logged in a part of the run, or return NaN if there are none.

    `start` and `end` are fractions of the last logged step: 0.1 and 0.2 mean the second tenth.
    """
    last_step = max(curve, default=0) or 1
    values = [value for step, value in curve.items() if start < step / last_step <= end]
    return mean(values) if values else math.nan


# What was measured at the run's end


def _bits_before_tuning(run: History) -> float | None:
    """Return the held-out bits per byte of the model that a fine-tune started from.

    None means that the run is no fine-tune, or that the figure was not measured.
    """
    final_scores = run.record.get("verdict") or {}
    # An earlier release only estimated the figure, and stored a margin of error with it.
    is_only_estimated = final_scores.get("initial_margin")
    return None if is_only_estimated else final_scores.get("initial_bits_per_byte")


def _tuning_has_helped(run: History) -> bool:
    """Tell whether this is a fine-tune that beat its base model at every validation.

    Such a run is spared the faults that a noisy training loss or large gradients would suggest.
    """
    bits_before = _bits_before_tuning(run)
    validated_bits = run.logged.curves.get("val_bits_per_byte", {}).values()
    if not (bits_before and validated_bits):
        return False
    return max(validated_bits) < bits_before


def _beats_its_baseline(run: History) -> bool:
    """Tell whether the final score beats the model before fine-tuning, or else an n-gram model.

    An unusually high learning rate is no fault in a run that does.
    """
    final_scores = run.record.get("verdict") or {}
    model_bits = final_scores.get("bits_per_byte")
    rival_bits = _bits_before_tuning(run) or final_scores.get("baseline_bits_per_byte")
    if not (model_bits and rival_bits):
        return False
    return model_bits < rival_bits


# A loss that is worse than chance


def _worse_than_chance(run: History, train_losses: Curve, val_losses: Curve) -> Fault | None:
    """Report a final loss above that of giving every token the same probability.

    Both curves map steps to losses. The validation loss is judged, or else the training loss.
    """
    losses = val_losses or train_losses
    vocab_size = (run.record["data"] or {}).get("vocab_size")
    if not (losses and vocab_size):
        return None
    last_step = max(losses)
    last_loss = losses[last_step]
    chance_loss = math.log(vocab_size)  # the cross-entropy of a uniform guess
    if math.isnan(last_loss) or last_loss <= chance_loss:
        return None

    text = (
        f"The loss at step {last_step:,} is {last_loss:.2f}, which is worse than chance: an even "
        f"guess among {vocab_size:,} tokens gets {chance_loss:.2f}."
    )
    # Add the cause: a training loss that is high too means that the run blew up. A low training
    # loss means that the model has learned only its training text.
    if train_losses:
        first_train_loss = train_losses[min(train_losses)]
        last_train_loss = train_losses[max(train_losses)]
        # An untrained model is near chance already, so the loss must also have clearly risen.
        well_above_start = (1 + _SETBACK_RISE) * first_train_loss
        has_blown_up = last_train_loss > max(chance_loss, well_above_start)
        if has_blown_up:
            text += f" The training loss rose from {first_train_loss:.2f}, so lower model.peak_lr."
        elif last_train_loss < chance_loss:
            text += f" On its training text, the model gets {last_train_loss:.2f}."
    return Fault("worse_than_chance", last_step, text)


# A learning rate that is too high


def _rate_too_high(run: History, train_losses: Curve) -> Fault | None:
    """Report too high a learning rate, by the first of four signs that the run shows.

    The signs: the run diverged, the rate is far above the usual one, the loss rose and stayed up (a
    setback), or the loss hardly fell until the rate decayed (a stall).
    """
    if has_diverged(run.record):
        step = run.record["step"]
        return _rate_fault(step, f"the run diverged at step {step:,}")

    # Thanks to the norm layers, a far too high rate need not diverge: the loss falls, but to a
    # worse level. So the rate itself is checked.
    ratio = _peak_over_usual_rate(run)
    if ratio > _EXCESSIVE_RATE_RATIO and not _beats_its_baseline(run):
        rates = run.logged.curves["lr"]
        step = max(rates, key=lambda step: rates[step])
        sign = f"at step {step:,} it was {ratio:.0f} times the usual for this model"
        return _rate_fault(step, sign)

    if len(train_losses) < _FEWEST_LOSSES_FOR_A_TREND:
        return None
    if _tuning_has_helped(run):  # then a rise or a stall is only the noise of small batches
        return None

    setback_step = _first_setback(train_losses)
    if setback_step is not None:
        if _follows_change_of_mix(run, setback_step, train_losses):
            return None  # the user changed the mix of training texts there, which explains the rise
        return _rate_fault(setback_step, f"the loss rose at step {setback_step:,} and stayed up")

    if _has_stalled(train_losses):
        last_step = max(train_losses)
        step = last_step // 10  # a stall is measured from a tenth of the run on
        sign = f"the loss stalled from step {step:,} on, and fell only with the learning rate"
        return _rate_fault(step, sign)
    return None


def _rate_fault(step: int, sign: str) -> Fault:
    """Make the fault of too high a learning rate. `sign` says what gave it away."""
    remedy = "Try a third of model.peak_lr, or a longer model.warmup."
    return Fault("rate_too_high", step, f"The learning rate looks too high: {sign}. {remedy}")


def _peak_over_usual_rate(run: History) -> float:
    """Divide the highest logged learning rate by the optimizer's typical one. 0 means unknown."""
    settings = run.settings
    rates = run.logged.curves.get("lr")
    is_own_model = settings.get("model.network") or settings.get("model.class_path")
    if not rates or is_own_model:  # the usual rates hold only for steadygpt's GPT
        return 0.0

    optimizer = settings.get("model.optimizer")
    if optimizer == "muon":
        usual_rate = _USUAL_MUON_RATE
    elif optimizer == "adamw":  # its usual rate is inversely proportional to the model's width
        usual_rate = _USUAL_ADAMW_RATE_TIMES_WIDTH / settings.get("model.emb_dim", 1)
    else:
        return 0.0
    return max(rates.values()) / usual_rate


def _first_setback(train_losses: Curve) -> int | None:
    """Find the first step at which the loss rises well above its recent low, and stays there.

    It must stay there for a tenth of the run. None means that there is no such step.
    """
    steps = list(train_losses)
    losses = list(train_losses.values())
    window = max(3, len(losses) // 10)  # how many logged losses in a row must stay up

    # A median of three keeps one lucky batch from setting the low that a rise is measured from.
    smoothed = [median(losses[max(0, index - 2) : index + 1]) for index in range(len(losses))]
    # `lookback_lows[i]` is the lowest smoothed loss in the several windows that end at index i.
    # `window_lows[i]` is the lowest raw loss in the one window that ends there.
    lookback_lows = _running_minima(smoothed, _SETBACK_LOOKBACK_WINDOWS * window)
    window_lows = _running_minima(losses, window)

    for start_index in range(1, len(losses) - window):
        last_index = start_index + window - 1
        # If even the window's lowest loss is well above the earlier low, the loss stayed up.
        low_before_window = lookback_lows[start_index - 1]
        low_in_window = window_lows[last_index]
        least_rise = _SETBACK_RISE * max(1, low_before_window)  # a loss below 1 nat counts as 1
        if low_in_window - low_before_window > least_rise:
            return steps[start_index]
    return None


def _running_minima(values: list[float], window: int) -> list[float]:
    """Return for each value the lowest of the `window` values that end with it, in linear time."""
    minima = []
    # The indices whose values may yet be a window's lowest. Those values rise from left to right.
    candidates: deque[int] = deque()
    for index, value in enumerate(values):
        # An earlier value that is no lower than this one can never be the lowest again.
        while candidates and values[candidates[-1]] >= value:
            candidates.pop()
        candidates.append(index)
        if candidates[0] <= index - window:  # it has left the window
            candidates.popleft()
        minima.append(values[candidates[0]])
    return minima


def _follows_change_of_mix(run: History, step: int, train_losses: Curve) -> bool:
    """Tell whether the mix of training texts changed within two logged steps before `step`.

    Another mixture of texts explains another level of the loss.
    """
    first_logged, second_logged, *_ = train_losses  # its keys, which are steps
    logging_interval = second_logged - first_logged
    # The setting's keys are the steps at which the texts get new sampling weights.
    change_steps = run.settings.get("data.weight_changes") or {}
    steps_since_changes = [step - int(change_step) for change_step in change_steps]
    return any(0 <= steps_since <= 2 * logging_interval for steps_since in steps_since_changes)


def _has_stalled(train_losses: Curve) -> bool:
    """Tell whether the loss hardly fell while the rate was high, and fell well as it decayed.

    Too high a rate holds the loss up until the decay. The means are over tenths of the run: the
    second, the fourth and the last.
    """
    early_loss = _mean_between(train_losses, 0.1, 0.2)
    middle_loss = _mean_between(train_losses, 0.3, 0.4)
    final_loss = _mean_between(train_losses, 0.9, 1.0)
    early_fall = early_loss - middle_loss
    late_fall = middle_loss - final_loss
    fell_well_late = late_fall > _STALL_LEAST_LATE_FALL * middle_loss
    hardly_fell_early = early_fall < _STALL_MOST_EARLY_FALL * late_fall
    return fell_well_late and hardly_fell_early


# The other faults


def _overfitting(train_losses: Curve, val_losses: Curve) -> Fault | None:
    """Report a validation loss that has risen from its best while the training loss fell."""
    if not (train_losses and val_losses):
        return None
    best_step = _step_of_lowest(val_losses)
    best_loss = val_losses[best_step]
    last_loss = val_losses[max(val_losses)]
    val_has_risen = last_loss > (1 + OVERFIT_RISE) * best_loss

    # The training loss is noisy, so compare means of three.
    train_until_best = [loss for step, loss in train_losses.items() if step <= best_step]
    if not train_until_best:
        return None
    train_loss_at_best = mean(train_until_best[-3:])
    train_loss_at_end = mean(list(train_losses.values())[-3:])
    train_has_fallen = train_loss_at_end < train_loss_at_best
    if not (val_has_risen and train_has_fallen):
        return None

    text = (
        f"The model overfits from step {best_step:,} on: the validation loss rose from "
        f"{best_loss:.3f} to {last_loss:.3f} while the training loss fell. Use the best "
        "checkpoint, and next time more text, fewer steps, or a higher model.weight_decay or "
        "model.dropout."
    )
    return Fault("overfitting", best_step, text)


def _spike(train_losses: Curve) -> Fault | None:
    """Report the first loss that stands far above the five before it, and comes down again."""
    steps = list(train_losses)
    losses = list(train_losses.values())
    changes = [abs(later - earlier) for earlier, later in pairwise(losses)]
    usual_change = median(changes) if changes else 0

    # A spike needs some losses before it to rise from, and one after it to come down to.
    for index in range(_FEWEST_LOSSES_BEFORE_A_SPIKE, len(losses) - 1):
        losses_before = losses[max(0, index - _SPIKE_NEIGHBOURS) : index]
        losses_after = losses[index + 1 : index + 1 + _SPIKE_NEIGHBOURS]
        level_before = median(losses_before)
        level_around = max(level_before, min(losses_after))  # so a lasting rise is no spike
        rise = losses[index] - level_around

        # The rise must be large both for this level of loss and for this run's noise.
        least_for_level = _SPIKE_RISE * max(1, level_before)  # a loss below 1 nat counts as 1
        least_for_noise = _SPIKE_DEVIATIONS * usual_change
        least_rise = max(least_for_level, least_for_noise)
        if rise > least_rise:
            text = (
                f"The loss spiked at step {steps[index]:,}, "
                f"from {level_before:.2f} to {losses[index]:.2f}."
            )
            if seams.has_addon("recovery"):
                text += (
                    " With recovery.enabled, a run skips such an update and keeps the text of its "
                    "batch."
                )
            return Fault("spike", steps[index], text)
    return None


def _still_improving(run: History, train_losses: Curve, val_losses: Curve) -> Fault | None:
    """Report a finished run whose losses were still falling, with room to fall further.

    The learning rate's decay always brings a gain at the end, so a falling loss is not enough. The
    run must also show no sign of overfitting.
    """
    record = run.record
    if record["status"] != "finished" or len(val_losses) < 2:  # one validation shows no trend
        return None
    last_val_step = max(val_losses)
    if _step_of_lowest(val_losses) != last_val_step:  # the model was better earlier
        return None

    # Compare the mean loss from 30% to 60% of the run with the mean of its last 20%.
    middle_loss = _mean_between(train_losses, 0.3, 0.6)
    final_loss = _mean_between(train_losses, 0.8, 1.0)
    is_falling = middle_loss - final_loss > _STILL_FALLING * middle_loss
    val_keeps_up = val_losses[last_val_step] < _CLOSE_VAL_RATIO * final_loss
    has_hardly_repeated_text = _epochs_trained(run) < _FEW_EPOCHS
    is_far_from_overfitting = has_hardly_repeated_text or val_keeps_up
    if not (is_falling and is_far_from_overfitting):
        return None

    limits = "trainer.max_steps or --budget" if seams.has_addon("budget") else "trainer.max_steps"
    text = (
        f"The model was still improving when the run ended at step {record['step']:,}, with no "
        f"sign of overfitting. A longer run may do better: raise {limits}."
    )
    return Fault("still_improving", record["step"], text)


def _epochs_trained(run: History) -> float:
    """Return how many times the run has seen its training text, or 0 if that is unknown."""
    data_summary = run.record["data"]  # a user's own data module records none
    if not data_summary:
        return 0
    trained_tokens = run.record["step"] * run.record["tokens_per_step"]
    return trained_tokens / data_summary["parts"]["train"]["tokens"]


def clip_norm(run: History) -> float | None:
    """Return the gradient norm above which the run clipped, if it clipped by the norm."""
    if run.settings.get("trainer.gradient_clip_algorithm") == "value":
        return None
    return run.settings.get("trainer.gradient_clip_val")


def _clipping(run: History) -> Fault | None:
    """Report a gradient clipping limit so low that it cuts nearly every step, not just spikes."""
    norms = run.logged.curves.get("grad_norm", {})
    limit = clip_norm(run)
    if len(norms) < _FEWEST_GRADIENT_NORMS or not limit:
        return None
    if _tuning_has_helped(run):  # a fine-tune that beat its base model needs no such advice
        return None

    clipped_steps = [step for step, norm in norms.items() if norm > limit]
    if len(clipped_steps) < _MOSTLY_CLIPPED * len(norms):
        return None
    # Scaling every gradient down a little hardly changes the updates of AdamW and Muon. So
    # report only a usual norm of at least twice the limit.
    usual_norm = median(norms.values())
    if usual_norm < 2 * limit:
        return None

    first_step = min(clipped_steps)
    text = (
        f"Clipping cut the gradient at {len(clipped_steps) / len(norms):.0%} of the logged steps, "
        f"from step {first_step:,} on, so it cannot tell a spike from the usual norm of "
        f"{usual_norm:.2g}. Raise trainer.gradient_clip_val to about {2 * usual_norm:.2g}."
    )
    return Fault("clipping", first_step, text)
