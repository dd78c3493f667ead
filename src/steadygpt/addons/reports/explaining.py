"""Two sentences on a run's time: why the first epoch was slow, and what the later steps wait on."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from steadygpt.runs.record import Epoch, Launch
from steadygpt.support.display import counted, seconds
from steadygpt.support.timing import CATEGORIES

_ONCE = ("startup", "tokenizing", "building", "compiling", "first_step", "verdict")
_COMPUTE = ("forward", "backward", "optimizer")
_NOTABLE_SHARE = 0.15
_MORE_COMPUTE = "Only a faster device, a smaller model or model.compile would change that."
REMEDIES = {
    "startup": "Start-up is imports and checks, which come once for each launch.",
    "tokenizing": "The next run finds the tokens in the cache, and prepare can fill it beforehand.",
    "building": "Building comes once for each launch, and grows with the parameters.",
    "compiling": "The next run finds the compiled code. For a short run, turn model.compile off.",
    "first_step": "The first step allocates the gradients and the optimizer's state.",
    "data": "Raise data.num_workers, or put STEADYGPT_CACHE on a faster disk.",
    "forward": _MORE_COMPUTE,
    "backward": _MORE_COMPUTE,
    "optimizer": "A larger data.batch_size takes fewer updates for the same tokens.",
    "validation": "Raise trainer.val_check_interval, or lower data.val_fraction.",
    "sampling": "Lower sample.max_new_tokens.",
    "saving": "Validate less often, lower checkpoint.save_top_k, or use a faster disk.",
    "verdict": "The verdict comes once, when the run ends.",
    "other": "Raise trainer.log_every_n_steps or data.batch_size, and look at your own callbacks.",
}


@dataclass(frozen=True)
class Explanation:
    cause: str | None  # one of the stopwatch's categories
    text: str


def total_seconds(epochs: Iterable[Epoch]) -> dict[str, float]:
    """For every category, in their order."""
    totals: Counter[str] = Counter()
    for epoch in epochs:
        totals.update(epoch.seconds)
    return {name: float(totals[name]) for name in CATEGORIES}


def first_epoch(launch: Launch) -> Explanation:
    first, later = launch.epochs[0], launch.epochs[1:]
    spent, later_steps = total_seconds([first]), sum(epoch.steps for epoch in later)
    took = seconds(sum(spent.values()))
    if later_steps:
        per_step = {name: value / later_steps for name, value in total_seconds(later).items()}
        usual = {name: value * first.steps for name, value in per_step.items()}
        usual |= {name: per_step[name] * (first.steps - 1) for name in _COMPUTE}
        usual["first_step"] = sum(per_step[name] for name in _COMPUTE)
        start = (
            f"The first epoch took {took}, "
            f"against {seconds(sum(usual.values()))} for as many later steps"
        )
    else:
        usual = {name: 0.0 if name in _ONCE else value for name, value in spent.items()}
        if launch.step_seconds:
            usual["first_step"] = min(spent["first_step"], launch.step_seconds.median)
        start = (
            f"The first launch ended within one epoch, after {counted(first.steps, 'step')}. "
            f"It took {took}, of which {seconds(sum(usual.values()))} is the usual cost of a step"
        )
    if sum(spent.values()) <= 1.05 * sum(usual.values()):
        return Explanation(None, f"{start}, so it was not slower.")
    excess = {name: max(0.0, spent[name] - usual[name]) for name in spent}
    ranked = sorted(excess, key=lambda name: -excess[name])
    notable = [name for name in ranked[1:3] if excess[name] > 0.1 * excess[ranked[0]]]
    causes = [f"{_label(name, launch)} ({seconds(excess[name])})" for name in ranked[:1] + notable]
    remedy = REMEDIES[ranked[0]]
    if ranked[0] == "tokenizing" and launch.cache_hit:
        remedy = "The tokens were cached, so that is checking the files and loading the tokenizer."
    causes_text = f"The extra time went to {', then '.join(causes)}."
    return Explanation(ranked[0], f"{start}. {causes_text} {remedy}")


def _label(name: str, launch: Launch) -> str:
    if name == "tokenizing":
        return f"{CATEGORIES[name]}, with a {'warm' if launch.cache_hit else 'cold'} cache"
    return CATEGORIES[name]


def steady_state(epochs: list[Epoch]) -> Explanation:
    totals = total_seconds(epochs)
    recurring = {name: value for name, value in totals.items() if name not in _ONCE}
    if not recurring["forward"]:
        return Explanation(None, "There was no step after the first.")
    shares = {name: value / sum(recurring.values()) for name, value in recurring.items()}
    passes = shares.pop("forward") + shares.pop("backward")
    start = f"After the first step, {passes:.0%} of the time went to forward and backward"
    worst = max(shares, key=shares.__getitem__)
    if shares[worst] < _NOTABLE_SHARE:
        return Explanation("backward", f"{start}. {_MORE_COMPUTE}")
    rest = f"{shares[worst]:.0%} to {CATEGORIES[worst]}"
    return Explanation(worst, f"{start}, and {rest}. {REMEDIES[worst]}")
