"""The check that a plan fits into its devices' memory. `fit` makes it too.

A *plan* is what is known of a run before it starts, from a config or a plan file. A field of None
is not stated. A check reads the plan, and writes its result and its calculation into a `Finding`.
"""

from steadygpt.addons.review.finding import Finding
from steadygpt.addons.review.memory import Memory, bytes_per_parameter, count_shards, estimate
from steadygpt.addons.review.plan import Plan
from steadygpt.support.display import brief, size

ESTIMATE_ERROR = 1.25  # activations are estimated, so a plan fails only this far beyond the limit

# The ways to shard, by their ZeRO stage: in one of our configs, and in anyone's plan.
_OUR_SHARDINGS = {0: "no sharding", 1: "configs/zero.yaml", 3: "configs/fsdp.yaml"}
_ZERO_SHARDINGS = {stage: f"ZeRO stage {stage}" for stage in range(4)}


def memory(plan: Plan, finding: Finding) -> None:
    """Check that the run fits on each device, and name the least sharding with which it would."""
    if not plan.parameters:
        finding.unstated("parameters")
        return
    needed = estimate(plan, stage=plan.zero_stage or 0)
    shardings = _OUR_SHARDINGS if plan.engine else _ZERO_SHARDINGS  # engine: a steadygpt config
    bytes_by_sharding = {name: estimate(plan, stage).total for stage, name in shardings.items()}
    _show_calculation(plan, finding, needed, bytes_by_sharding)

    message = f"Each device needs {size(needed.total)}"
    if needed.activations is None:
        message += " before activations"
    limit_bytes = plan.device_memory_bytes
    if not limit_bytes:
        finding.ok(f"{message}.")
        finding.unstated("device_memory_gb or gpu")  # overrides the ok, and asks for these
        return
    message += f", and has {size(limit_bytes)}."
    # The shardings that would fit, the least first.
    fitting = [name for name, total in bytes_by_sharding.items() if total <= limit_bytes]

    if needed.total > limit_bytes:
        _report_shortage(plan, finding, message, needed, limit_bytes, fitting)
        return
    finding.ok(message)
    if plan.replicas > 1:
        finding.ok(f"The least sharding that fits is {fitting[0]}.")
    # Unknown activations could still overflow a device that is over half full without them. So
    # ask for the sizes that determine them, which only a hand-written plan (no engine) can lack.
    activations_could_overflow = needed.activations is None and needed.total > limit_bytes / 2
    if activations_could_overflow and not plan.engine:
        finding.unstated(*plan.missing("layers", "emb_dim", "context_length", "batch_size"))


def _report_shortage(
    plan: Plan,
    finding: Finding,
    message: str,
    needed: Memory,
    limit_bytes: float,
    fitting_shardings: list[str],
) -> None:
    """Report a plan that needs more memory than a device has, with a remedy.

    A certain shortage is a failure, and one within the estimate's error is a warning. `message`
    states both sizes. `fitting_shardings` names the shardings that would fit, the least first.
    """
    # If the plan leaves its devices or its sharding open, some choice of them may still fit. Then
    # report no shortage, and only ask the user to state them.
    missing = plan.missing("devices_per_node", "zero_stage")
    may_yet_fit = fitting_shardings or not plan.devices  # None: their number is not stated
    if missing and may_yet_fit:
        finding.ok(message)
        finding.unstated(*missing)
        return

    if fitting_shardings:
        remedy = f"The least sharding that fits is {fitting_shardings[0]}."
    elif needed.states < limit_bytes:  # the weights, gradients and optimizer state alone fit
        remedy = "Lower the batch on each device and accumulate, or recompute the activations."
    else:
        remedy = "No sharding fits on these devices. Use more of them, or a smaller model."
    # `states` is exact, while the rest of the total is an estimate.
    is_certain = needed.states > limit_bytes or needed.total > ESTIMATE_ERROR * limit_bytes
    finding.add("fail" if is_certain else "warn", message, remedy)


def _show_calculation(
    plan: Plan, finding: Finding, needed: Memory, bytes_by_sharding: dict[str, float]
) -> None:
    """Show the bytes per parameter, the parts of the total, and the total under each sharding."""
    parameters = f"{brief(plan.parameters or 0)} parameters"
    if plan.model_parallel > 1:
        parameters += f" / {plan.model_parallel} model-parallel"
    weight_gradient_optimizer = " + ".join(f"{count:g}" for count in bytes_per_parameter(plan))
    finding.show(f"{parameters} x ({weight_gradient_optimizer}) bytes, before sharding")
    if plan.engine and plan.engine.trained_share < 1:
        # "The last two" of those three terms are the gradient and the optimizer's state.
        finding.show(f"under LoRA, only {plan.engine.trained_share:.1%} of them have the last two")

    parts = {
        "weights": needed.weights,
        "gradients": needed.gradients,
        "optimizer": needed.optimizer,
        "activations": needed.activations,
        "logits": needed.logits,
        "libraries and buffers": needed.overhead,
    }
    finding.show(" + ".join(f"{name} {size(count)}" for name, count in parts.items() if count))

    if plan.replicas > 1:
        totals = ", ".join(f"{name} {size(total)}" for name, total in bytes_by_sharding.items())
        finding.show(f"over {count_shards(plan)} replicas: {totals}")
