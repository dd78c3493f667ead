"""The check on the learning rate's schedule. `fit` makes it too."""

from steadygpt.addons.review.finding import Finding
from steadygpt.addons.review.plan import Plan
from steadygpt.support.display import counted

# The decay's length, as a multiple of the run's
SHORTEST_DECAY = 0.8
LONGEST_DECAY = 1.25


def schedule(plan: Plan, finding: Finding) -> None:
    """Check that there is a short warmup, and that the decay ends with the run."""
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

    if not (steps and plan.decay_steps):
        return
    ratio = plan.decay_steps / steps
    finding.show(f"the decay's end / the run's: {plan.decay_steps:,} / {steps:,} = {ratio:.2f}")
    remedy = f"End the decay at step {steps:,}."
    if ratio > LONGEST_DECAY:
        finding.warn(f"The decay is {ratio - 1:.0%} longer than the run.", remedy)
    elif ratio < SHORTEST_DECAY:
        finding.warn(f"The last {1 - ratio:.0%} of the run is at the lowest learning rate.", remedy)
    else:
        finding.ok("The decay ends with the run.")
