"""Checks on gradient clipping, checkpoints and validation.

A *plan* is what is known of a run before it starts, from a config or a plan file. A field of None
is not stated. A check reads the plan, and writes its result and its calculation into a `Finding`.
"""

import math

from steadygpt.addons.review.finding import Finding
from steadygpt.addons.review.plan import Plan
from steadygpt.support.display import counted, seconds, size

LARGE_MODEL_PARAMETERS = 7e9  # from this size on, Gopher's family clipped at 0.25
# Llama 3 had 419 unplanned stops in 54 days on 16,384 GPUs.
DEVICE_HOURS_BETWEEN_FAILURES = 54 * 24 * 16_384 / 419
SAVED_WEIGHT_BYTES = 4  # in fp32
SAVED_OPTIMIZER_BYTES = 8  # two moments
DISK_BYTES_PER_SECOND = 0.5e9  # for each node, where the plan does not say
TOLERATED_LOST_SHARE = 0.03  # of the time, to saving and redoing
TOLERATED_TIMES_LEAST_LOSS = 1.5  # an interval that loses more is clearly worse than the best
FEWEST_VAL_TOKENS = 10_000  # a token's loss varies by about 2.5 nats, so this leaves 0.025


def clipping(plan: Plan, finding: Finding) -> None:
    """Check that the gradient's norm is clipped, and tightly enough for the model's size."""
    clip = plan.gradient_clip
    if clip is None:
        finding.add("unstated", "No gradient clipping is stated.", "Clip the norm at 1.0.")
    elif clip == 0:
        finding.warn("Gradients are not clipped, so one bad batch can undo a run.", "Clip at 1.0.")
    elif clip >= 1 and (plan.parameters or 0) >= LARGE_MODEL_PARAMETERS:
        finding.warn(
            f"The norm is clipped at {clip:g}. Gopher's models of 7.1B and more needed 0.25.",
            "Clip at 0.25, or watch for spikes in the loss.",
        )
    elif clip > 1:
        finding.warn(f"A clip of {clip:g} is looser than the usual 1.0.", "Clip at 1.0.")
    else:
        finding.ok(f"The norm is clipped at {clip:g}.")


def checkpoints(plan: Plan, finding: Finding) -> None:
    """Check that the run is saved, that the files fit on the disk, and how often they are made."""
    if plan.checkpoints_kept == 0:
        finding.warn("Nothing is saved, so any stop loses the run.", "Save checkpoints.")
        return
    _check_disk(plan, finding)
    _check_interval(plan, finding)


def disk_bytes(plan: Plan) -> float | None:
    """Return the size of the checkpoints that are kept, and of the one that is being written."""
    if not plan.parameters:
        return None
    files = (plan.checkpoints_kept or 1) + 1
    return files * _saved_bytes_per_parameter(plan) * plan.parameters


def _saved_bytes_per_parameter(plan: Plan) -> float:
    """Return a checkpoint's mean bytes per parameter. Frozen ones have no optimizer state."""
    if not plan.engine:  # not a steadygpt config, so nothing is known of frozen weights
        return SAVED_WEIGHT_BYTES + SAVED_OPTIMIZER_BYTES
    # Extra weights are those that the module holds beside the model's, like a teacher's.
    weight_bytes = SAVED_WEIGHT_BYTES * (1 + plan.engine.extra_weights_share)
    return weight_bytes + SAVED_OPTIMIZER_BYTES * plan.engine.trained_share


def _check_disk(plan: Plan, finding: Finding) -> None:
    """Fail a plan whose checkpoints would fill the disk."""
    needed_bytes = disk_bytes(plan)
    if not needed_bytes:
        return
    finding.show(
        f"disk: ({plan.checkpoints_kept or 1} kept + 1) x {_saved_bytes_per_parameter(plan):.2g} "
        f"bytes a parameter = {size(needed_bytes)}"
    )
    if plan.disk_gb and needed_bytes > plan.disk_gb * 1e9:
        finding.fail(
            f"Checkpoints need {size(needed_bytes)}, and the disk has {size(plan.disk_gb * 1e9)}.",
            "Keep fewer, or use another disk.",
        )


def _check_interval(plan: Plan, finding: Finding) -> None:
    """Compare the time between saves with the one that loses least to saving and to failures."""
    if not plan.checkpoint_minutes:
        finding.unstated("checkpoint_minutes")
        return
    save_seconds = plan.save_seconds or _assumed_save_seconds(plan)
    if not save_seconds:
        finding.unstated("save_seconds")
        return
    # Where the plan states no failure rate, Llama 3's is scaled to the plan's number of devices.
    assumed_hours_between_failures = DEVICE_HOURS_BETWEEN_FAILURES / (plan.devices or 1)
    hours_between_failures = plan.hours_between_failures or assumed_hours_between_failures
    seconds_between_failures = 3600 * hours_between_failures
    interval = 60 * plan.checkpoint_minutes  # in seconds, like `best_interval`
    best_interval = math.sqrt(2 * save_seconds * seconds_between_failures)  # Young's formula

    speed_note = "" if plan.save_seconds else ", at 0.5 GB/s"
    rate_note = "" if plan.hours_between_failures else ", at Llama 3's rate"
    finding.show(f"a save takes {seconds(save_seconds)}{speed_note}")
    finding.show(f"a failure every {seconds(seconds_between_failures)}{rate_note}")
    finding.show(
        f"the best interval: sqrt(2 x save x time between failures) = {seconds(best_interval)}"
    )

    lost_share = _lost_share(interval, save_seconds, seconds_between_failures)
    least_share = _lost_share(best_interval, save_seconds, seconds_between_failures)
    message = (
        f"With a save every {seconds(interval)}, a failure loses about {seconds(interval / 2)}."
        f" Saving and redoing take {lost_share:.1%} of the time."
    )
    is_notable = lost_share > TOLERATED_LOST_SHARE
    is_far_from_best = lost_share > TOLERATED_TIMES_LEAST_LOSS * least_share
    if is_notable and is_far_from_best:
        finding.warn(
            message, f"Save every {seconds(best_interval)}, which takes {least_share:.1%}."
        )
    else:
        finding.ok(message)


def _assumed_save_seconds(plan: Plan) -> float:
    """Estimate a save's time at a usual disk's speed. It is 0 if the model's size is unknown."""
    checkpoint_bytes = _saved_bytes_per_parameter(plan) * (plan.parameters or 0)
    # steadygpt (the plan has an `engine`) writes from one node. Assume that other trainers use all.
    writing_nodes = 1 if plan.engine else (plan.nodes or 1)
    return checkpoint_bytes / DISK_BYTES_PER_SECOND / writing_nodes


def _lost_share(interval: float, save_seconds: float, seconds_between_failures: float) -> float:
    """Return the share of time lost to saving every `interval` seconds, and to redoing steps."""
    saving = save_seconds / interval
    redoing = interval / 2 / seconds_between_failures  # a failure loses half an interval on average
    return min(1.0, saving + redoing)


def validation(plan: Plan, finding: Finding) -> None:
    """Check that the run is validated often, on enough tokens, and that it has a test set."""
    finding.unstated(*plan.missing("validate_every", "val_tokens", "test_tokens"))
    if plan.validate_every == 0:
        finding.warn("It never validates.", "Validate ten times or so over the run.")
        return
    _check_number_of_validations(plan, finding)
    if plan.val_tokens is not None and plan.val_tokens < FEWEST_VAL_TOKENS:
        finding.warn(
            f"{plan.val_tokens:,.0f} validation tokens give a noisy loss.",
            f"Validate on {FEWEST_VAL_TOKENS:,} or more.",
        )
    if plan.test_tokens == 0:
        finding.warn(
            "There is no test set, and the best of many validations flatters the model.",
            "Hold out a test set: data.test_fraction.",
        )


def _check_number_of_validations(plan: Plan, finding: Finding) -> None:
    """Check that there are several validations, and enough of them for early stopping to act."""
    steps = plan.total_steps
    if not (steps and plan.validate_every):
        return  # the plan does not tell their number
    count = math.ceil(steps / plan.validate_every)
    finding.show(f"{steps:,} steps / {plan.validate_every:,} = {counted(count, 'validation')}")
    if count < 2:
        finding.warn("It validates only at the end.", "Validate several times over the run.")
    else:
        finding.ok(f"It validates {count:,} times.")
    # Patience counts the validations without a new best. The first validation is always a new
    # best, and at the last one the run ends anyway.
    validations_after_first = count - 1
    if plan.patience is not None and plan.patience >= validations_after_first:
        finding.warn(
            f"A patience of {plan.patience} can never stop it early.",
            "Lower the patience or turn it off, or validate more often.",
        )
