"""Checks on how the run is steered, saved and watched."""

import math

from steadygpt.addons.review.plan import Finding, Plan
from steadygpt.support.display import counted, seconds, size

LARGE_MODEL = 7e9  # from this size on, Gopher's family clipped at 0.25
DEVICE_HOURS_BETWEEN_FAILURES = 54 * 24 * 16_384 / 419  # Llama 3's unplanned stops
SAVED_BYTES_PER_PARAMETER = 12  # fp32 weights and two moments
DISK_BYTES_PER_SECOND = 0.5e9  # for each node, where the plan does not say
FEWEST_VAL_TOKENS = 10_000  # a token's loss varies by about 2.5 nats, so this leaves 0.025


def clipping(plan: Plan, finding: Finding) -> None:
    clip = plan.gradient_clip
    if clip is None:
        finding.add("unstated", "No gradient clipping is stated.", "Clip the norm at 1.0.")
    elif clip == 0:
        finding.warn("Gradients are not clipped, so one bad batch can undo a run.", "Clip at 1.0.")
    elif clip >= 1 and (plan.parameters or 0) >= LARGE_MODEL:
        finding.warn(
            f"The norm is clipped at {clip:g}. Gopher's models of 7.1B and more needed 0.25.",
            "Clip at 0.25, or watch for spikes in the loss.",
        )
    elif clip > 1:
        finding.warn(f"A clip of {clip:g} is looser than the usual 1.0.", "Clip at 1.0.")
    else:
        finding.ok(f"The norm is clipped at {clip:g}.")


def schedule(plan: Plan, finding: Finding) -> None:
    steps = plan.total_steps
    missing = plan.missing("warmup_steps", "decay_steps")
    if steps is None:
        missing.append("steps")
    finding.unstated(*missing)
    if plan.warmup_steps == 0:
        remedy = "Warm up for a few percent of the run, and for at least one step."
        if plan.engine:
            remedy += " A fraction in model.warmup is rounded down to whole steps."
        finding.warn("There is no warmup, and the first updates are the least reliable.", remedy)
    elif plan.warmup_steps and steps and plan.warmup_steps > steps / 2:
        finding.warn(f"The warmup takes {plan.warmup_steps / steps:.0%} of the run.", "Shorten it.")
    elif plan.warmup_steps:
        finding.ok(f"It warms up for {counted(plan.warmup_steps, 'step')}.")
    if steps and plan.decay_steps:
        ratio, remedy = plan.decay_steps / steps, f"End the decay at step {steps:,}."
        finding.show(f"the decay's end / the run's: {plan.decay_steps:,} / {steps:,} = {ratio:.2f}")
        if ratio > 1.25:
            finding.warn(f"The decay is {ratio - 1:.0%} longer than the run.", remedy)
        elif ratio < 0.8:
            text = f"The last {1 - ratio:.0%} of the run is at the lowest learning rate."
            finding.warn(text, remedy)
        else:
            finding.ok("The decay ends with the run.")


def _saved_bytes(plan: Plan) -> float:
    """For each parameter. A frozen one has its four, and no optimizer state."""
    if not (engine := plan.engine):
        return SAVED_BYTES_PER_PARAMETER
    return 4 * (1 + engine.held_beside) + (SAVED_BYTES_PER_PARAMETER - 4) * engine.trained


def disk_bytes(plan: Plan) -> float | None:
    """The checkpoints that are kept, and the one that is being written."""
    files = (plan.checkpoints_kept or 1) + 1
    return plan.parameters and files * _saved_bytes(plan) * plan.parameters


def checkpoints(plan: Plan, finding: Finding) -> None:
    if plan.checkpoints_kept == 0:
        return finding.warn("Nothing is saved, so any stop loses the run.", "Save checkpoints.")
    if disk := disk_bytes(plan):
        finding.show(
            f"disk: ({plan.checkpoints_kept or 1} kept + 1) x {_saved_bytes(plan):.2g} bytes "
            f"a parameter = {size(disk)}"
        )
        if plan.disk_gb and disk > plan.disk_gb * 1e9:
            text = f"Checkpoints need {size(disk)}, and the disk has {size(plan.disk_gb * 1e9)}."
            finding.fail(text, "Keep fewer, or use another disk.")
    writing = _saved_bytes(plan) * (plan.parameters or 0) / DISK_BYTES_PER_SECOND
    save = plan.save_seconds or writing / (1 if plan.engine else plan.nodes or 1)
    hours = plan.hours_between_failures or DEVICE_HOURS_BETWEEN_FAILURES / (plan.devices or 1)
    if not plan.checkpoint_minutes or not save:
        return finding.unstated("save_seconds" if plan.checkpoint_minutes else "checkpoint_minutes")
    interval, between = 60 * plan.checkpoint_minutes, 3600 * hours
    best = math.sqrt(2 * save * between)

    def lost(every: float) -> float:
        return min(1.0, save / every + every / 2 / between)

    assumed_speed = "" if plan.save_seconds else ", at 0.5 GB/s"
    assumed_rate = "" if plan.hours_between_failures else ", at Llama 3's rate"
    finding.show(f"a save takes {seconds(save)}{assumed_speed}")
    finding.show(f"a failure every {seconds(between)}{assumed_rate}")
    finding.show(f"the best interval: sqrt(2 x save x time between failures) = {seconds(best)}")
    text = (
        f"With a save every {seconds(interval)}, a failure loses about {seconds(interval / 2)}."
        f" Saving and redoing take {lost(interval):.1%} of the time."
    )
    if lost(interval) > max(0.03, 1.5 * lost(best)):
        return finding.warn(text, f"Save every {seconds(best)}, which takes {lost(best):.1%}.")
    return finding.ok(text)


def validation(plan: Plan, finding: Finding) -> None:
    finding.unstated(*plan.missing("validate_every", "val_tokens", "test_tokens"))
    if plan.validate_every == 0:
        return finding.warn("It never validates.", "Validate ten times or so over the run.")
    if plan.validate_every and (steps := plan.total_steps):
        count = math.ceil(steps / plan.validate_every)
        finding.show(f"{steps:,} steps / {plan.validate_every:,} = {counted(count, 'validation')}")
        if count < 2:
            finding.warn("It validates only at the end.", "Validate several times over the run.")
        else:
            finding.ok(f"It validates {count:,} times.")
        if plan.patience is not None and plan.patience >= count - 1:
            finding.warn(
                f"A patience of {plan.patience} can never stop it early.",
                "Lower the patience or turn it off, or validate more often.",
            )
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
    return None
