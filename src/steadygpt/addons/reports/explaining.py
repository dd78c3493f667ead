"""Two sentences on a run's time: why the first epoch was slow, and what the later steps wait on."""

from collections.abc import Iterable
from dataclasses import dataclass

from steadygpt.runs.launches import Epoch, Launch
from steadygpt.support import display
from steadygpt.support.timing import CATEGORIES

Seconds = dict[str, float]  # by timing category, like `forward` or `saving`

_ONCE_PER_LAUNCH = ("startup", "tokenizing", "building", "compiling", "first_step", "verdict")
_COMPUTE = ("forward", "backward", "optimizer")

_SLOWER_FROM_RATIO = 1.05  # of the first epoch's time to the usual time
_NOTABLE_EXCESS = 0.1  # a further cause is named if it cost this share of what the main one did
_NOTABLE_SHARE = 0.15  # of the time after the first step

_COMPUTE_REMEDY = "Only a faster device, a smaller model or model.compile would change that."
_REMEDIES = {
    "startup": "Start-up is imports and checks, which come once for each launch.",
    "tokenizing": "The next run finds the tokens in the cache, and prepare can fill it beforehand.",
    "building": "Building comes once for each launch, and grows with the parameters.",
    "compiling": "The next run finds the compiled code. For a short run, turn model.compile off.",
    "first_step": "The first step allocates the gradients and the optimizer's state.",
    "data": "Raise data.num_workers, or put STEADYGPT_CACHE on a faster disk.",
    "forward": _COMPUTE_REMEDY,
    "backward": _COMPUTE_REMEDY,
    "optimizer": "A larger data.batch_size takes fewer updates for the same tokens.",
    "validation": "Raise trainer.val_check_interval, or lower data.val_fraction.",
    "sampling": "Lower sample.max_new_tokens.",
    "saving": "Validate less often, lower checkpoint.save_top_k, or use a faster disk.",
    "verdict": "The verdict comes once, when the run ends.",
    "other": "Raise trainer.log_every_n_steps or data.batch_size, and look at your own callbacks.",
}


@dataclass(frozen=True)
class Explanation:
    """Where time went, for programs and for people."""

    cause: str | None  # a timing category, like `data`
    text: str


def total_seconds(epochs: Iterable[Epoch]) -> Seconds:
    """Add up the epochs' seconds for each timing category, like `forward` or `saving`."""
    totals = dict.fromkeys(CATEGORIES, 0.0)
    for epoch in epochs:
        for category in CATEGORIES:
            totals[category] += epoch.seconds.get(category, 0.0)
    return totals


def explain_first_epoch(launch: Launch) -> Explanation:
    """Say whether the first epoch was slower than its steps usually are, and if so, why.

    `launch` has the timings from the run's start until its first stop. Each time here is a dict of
    seconds by category, like `tokenizing` or `forward`.
    """
    first_epoch, *later_epochs = launch.epochs
    spent = total_seconds([first_epoch])

    # Work out what those steps would have cost later in the run.
    if any(epoch.steps for epoch in later_epochs):
        usual = _seconds_at_later_pace(first_epoch.steps, later_epochs)
        comparison = (
            f"The first epoch took {_format_total(spent)}, "
            f"against {_format_total(usual)} for as many later steps"
        )
    else:
        usual = _seconds_without_one_time_costs(spent, launch)
        steps = display.counted(first_epoch.steps, "step")
        comparison = (
            f"The first launch ended within one epoch, after {steps}. "
            f"It took {_format_total(spent)}, "
            f"of which {_format_total(usual)} is the usual cost of a step"
        )
    was_about_usual = sum(spent.values()) <= _SLOWER_FROM_RATIO * sum(usual.values())
    if was_about_usual:
        return Explanation(None, f"{comparison}, so it was not slower.")

    # Name the category that took the most extra time, and up to two more.
    excess = {category: max(0.0, spent[category] - usual[category]) for category in spent}
    main_cause, *other_causes = sorted(excess, key=lambda category: -excess[category])
    least_excess = _NOTABLE_EXCESS * excess[main_cause]
    notable_causes = [category for category in other_causes[:2] if excess[category] > least_excess]
    causes = ", then ".join(
        f"{_label(category, launch)} ({display.seconds(excess[category])})"
        for category in (main_cause, *notable_causes)
    )
    remedy = _remedy(main_cause, launch)
    return Explanation(main_cause, f"{comparison}. The extra time went to {causes}. {remedy}")


def _seconds_at_later_pace(steps: int, later_epochs: list[Epoch]) -> Seconds:
    """Return what a first epoch of this many steps would take at the pace of the later epochs.

    The result is seconds by category. At least one of `later_epochs` must have a step.
    """
    later_steps = sum(epoch.steps for epoch in later_epochs)
    later_seconds = total_seconds(later_epochs)
    per_step = {category: seconds / later_steps for category, seconds in later_seconds.items()}
    usual = {category: seconds * steps for category, seconds in per_step.items()}

    # The very first step's forward, backward and optimizer time is booked under `first_step`. So
    # move one step's worth there, to make the categories comparable with the real first epoch's.
    for category in _COMPUTE:
        usual[category] = per_step[category] * (steps - 1)
    usual["first_step"] = sum(per_step[category] for category in _COMPUTE)
    return usual


def _seconds_without_one_time_costs(spent: Seconds, launch: Launch) -> Seconds:
    """Estimate the usual cost of the first epoch's steps, for a launch with no later epoch.

    That is the time `spent` in the epoch, less what comes only once per launch.
    """
    usual = spent | dict.fromkeys(_ONCE_PER_LAUNCH, 0.0)
    # Only the first step's excess over a median step is a one-time cost, so add the rest back.
    if launch.step_seconds:
        usual["first_step"] = min(spent["first_step"], launch.step_seconds.median)
    return usual


def _format_total(seconds: Seconds) -> str:
    """Format the sum of all categories as a duration."""
    return display.seconds(sum(seconds.values()))


def _label(category: str, launch: Launch) -> str:
    """Name a timing category for people. For tokenizing, add whether the cache had the tokens."""
    if category == "tokenizing":
        return f"{CATEGORIES[category]}, with a {'warm' if launch.cache_hit else 'cold'} cache"
    return CATEGORIES[category]


def _remedy(category: str, launch: Launch) -> str:
    """Say what would shorten the time in a category like `saving`, or why it is needed."""
    if category == "tokenizing" and launch.cache_hit:
        return "The tokens were cached, so that is checking the files and loading the tokenizer."
    return _REMEDIES[category]


def explain_steady_state(epochs: list[Epoch]) -> Explanation:
    """Say how much of the time after the first step went to the model, and what else took much."""
    totals = total_seconds(epochs)
    recurring = {name: seconds for name, seconds in totals.items() if name not in _ONCE_PER_LAUNCH}
    if not recurring["forward"]:  # the first step's forward pass is counted under `first_step`
        return Explanation(None, "There was no step after the first.")

    recurring_seconds = sum(recurring.values())
    shares = {name: seconds / recurring_seconds for name, seconds in recurring.items()}
    model_share = shares.pop("forward") + shares.pop("backward")
    opening = f"After the first step, {model_share:.0%} of the time went to forward and backward"

    largest_other = max(shares, key=lambda category: shares[category])
    if shares[largest_other] < _NOTABLE_SHARE:
        # Nothing else took much, so the model is the cause. `backward` stands for both passes.
        return Explanation("backward", f"{opening}. {_COMPUTE_REMEDY}")
    other_cost = f"{shares[largest_other]:.0%} to {CATEGORIES[largest_other]}"
    return Explanation(largest_other, f"{opening}, and {other_cost}. {_REMEDIES[largest_other]}")
