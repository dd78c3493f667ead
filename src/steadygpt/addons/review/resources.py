"""What a plan will take: FLOPs, time, memory and disk."""

from dataclasses import dataclass, field

from steadygpt.addons.review import memory
from steadygpt.addons.review.plan import Plan
from steadygpt.addons.review.recipe_checks import disk_bytes
from steadygpt.support.display import brief, seconds, size
from steadygpt.support.gpus import GPUS

FLOPS_PER_PARAMETER = 6  # for each token: 2 in the forward pass, and 4 in the backward pass


@dataclass
class Resources:
    """The estimates, each None if the plan does not tell. `review --json` has them as `budget`."""

    flops: float | None = None
    seconds: float | None = None
    step_seconds: float | None = None
    memory_bytes: float | None = None
    disk_bytes: float | None = None
    working: dict[str, str] = field(default_factory=dict)  # the printed lines, by their labels


def estimate_resources(plan: Plan) -> Resources:
    """Estimate the run's FLOPs, time, memory and disk, as far as the plan states enough.

    `working` in the result holds the line that is printed for each, and for any stated cost.
    """
    resources = Resources()
    _add_flops(resources, plan)
    _add_time(resources, plan)
    _add_memory_and_disk(resources, plan)
    if plan.total_cost:
        resources.working["Cost"] = f"{plan.total_cost}, as stated"
    return resources


def _add_flops(resources: Resources, plan: Plan) -> None:
    """Fill in the run's FLOPs, and the printed line that shows the calculation."""
    if not (plan.parameters and plan.tokens):
        return
    flops_per_token = FLOPS_PER_PARAMETER * plan.parameters
    if plan.engine and plan.engine.flops_per_token:  # a steadygpt network's own, closer count
        flops_per_token = plan.engine.flops_per_token
    resources.flops = flops_per_token * plan.tokens
    product = f"{brief(flops_per_token)} a token x {brief(plan.tokens)} tokens"
    resources.working["FLOPs"] = f"{resources.flops:.3g} = {product}"


def _add_time(resources: Resources, plan: Plan) -> None:
    """Fill in the run's time: from a measured step, or else from the FLOPs and the GPU's peak."""
    steps = plan.total_steps
    gpu = plan.known_gpu
    if plan.step_seconds and steps:
        resources.step_seconds = plan.step_seconds.median
        resources.seconds = resources.step_seconds * steps
        line = (
            f"{seconds(resources.seconds)} = {steps:,} steps x "
            f"{plan.step_seconds.describe(seconds)}, measured on {plan.measured_on}, "
            "without validation, saving, compiling or traffic"
        )
    elif resources.flops and gpu and plan.utilization:
        devices = plan.devices or 1
        flops_per_second = devices * gpu.flops * plan.utilization
        resources.seconds = resources.flops / flops_per_second
        resources.step_seconds = resources.seconds / steps if steps else None
        line = (
            f"{seconds(resources.seconds)} = FLOPs / ({devices} x {gpu.name} at "
            f"{gpu.flops / 1e12:.0f} TFLOP/s x {plan.utilization:.0%} utilization)"
        )
    elif plan.engine:  # the plan is from a steadygpt config, so a step can be timed
        line = "unknown: add --measure, or state plan.gpu and plan.utilization"
    else:
        choices = f" (one of {', '.join(GPUS)})" if plan.gpu and not gpu else ""
        line = f"unknown: it needs parameters, tokens, gpu{choices} and utilization"
    resources.working["Time"] = line


def _add_memory_and_disk(resources: Resources, plan: Plan) -> None:
    """Fill in each device's memory, and the disk space of the checkpoints."""
    if not plan.parameters:
        return
    needed = memory.estimate(plan, stage=plan.zero_stage or 0)
    resources.memory_bytes = needed.total
    resources.disk_bytes = disk_bytes(plan)
    caveat = ", before activations" if needed.activations is None else ""
    resources.working["Memory"] = f"{size(needed.total)} on each device{caveat}"
    resources.working["Disk"] = f"{size(resources.disk_bytes or 0)} for checkpoints"
