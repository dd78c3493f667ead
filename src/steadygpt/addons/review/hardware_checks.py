"""Checks on how the plan uses its devices. The check of their memory is in `memory_check.py`.

A *plan* is what is known of a run before it starts, from a config or a plan file. A field of None
is not stated. A check reads the plan, and writes its result and its calculation into a `Finding`.
"""

from steadygpt.addons.review.cost_model import ring_bytes
from steadygpt.addons.review.finding import Finding
from steadygpt.addons.review.memory import bytes_per_parameter
from steadygpt.addons.review.plan import Plan
from steadygpt.support.display import counted, size


def parallelism(plan: Plan, finding: Finding) -> None:
    """Check that data, tensor and pipeline parallelism suit the nodes and use every device."""
    if not (plan.devices and plan.devices_per_node):
        finding.unstated(*plan.missing("nodes", "devices_per_node"))
        return
    # The data-parallel size: as stated, or else devices // (tensor x pipeline).
    replicas = plan.data_parallel or plan.replicas
    tensor = plan.tensor_parallel or 1
    pipeline = plan.pipeline_parallel or 1
    sizes = f"data {replicas} x tensor {tensor} x pipeline {pipeline}"

    if plan.devices_per_node % tensor != 0:
        finding.warn(
            f"Tensor parallel {tensor} is split across nodes of {plan.devices_per_node}, so the "
            "all-reduces of every layer cross the slow link.",
            f"Keep it to a divisor of {plan.devices_per_node}, and cross nodes by pipeline.",
        )
    if replicas * tensor * pipeline != plan.devices:
        finding.fail(
            f"The sizes, {sizes}, do not make {counted(plan.devices, 'device')}.",
            "Choose sizes whose product is the number of devices.",
        )
        return
    if plan.layers and pipeline > plan.layers:
        finding.fail(f"{pipeline} stages need more than {plan.layers} layers.", "Use fewer stages.")
    # `ok` only adds its message. An earlier warning or failure stands.
    finding.ok(f"{plan.devices:,} devices: {sizes}." if plan.devices > 1 else "One device.")
    _show_gradient_traffic(plan, finding, replicas)
    _show_tensor_traffic(plan, finding, replicas)


def _show_gradient_traffic(plan: Plan, finding: Finding, replicas: int) -> None:
    """Show what each device sends in a step to average the gradients over the replicas."""
    if not plan.parameters or replicas == 1:
        return
    # One device holds the gradients of only its own part of the model.
    gradient_bytes = bytes_per_parameter(plan).gradient * plan.parameters / plan.model_parallel
    # An all-reduce passes the data round twice. ZeRO stage 3 does so three times: once for the
    # gradients, and twice to gather the weights.
    factor = 1.5 if plan.zero_stage == 3 else 1
    sent_bytes = factor * ring_bytes(gradient_bytes, replicas)  # sent in one ring all-reduce
    finding.show(
        f"each sends {factor:g} x 2 x {replicas - 1} / {replicas} x {size(gradient_bytes)} of "
        f"gradients = {size(sent_bytes)} a step"
    )


def _show_tensor_traffic(plan: Plan, finding: Finding, replicas: int) -> None:
    """Show the bytes that each device sends per step in tensor parallelism's ring all-reduces."""
    tensor_devices = plan.tensor_parallel or 1
    pipeline_stages = plan.pipeline_parallel or 1
    if tensor_devices == 1:
        return
    if not (plan.layers and plan.emb_dim and plan.global_batch_size and plan.context_length):
        return
    # What is sent is the residual stream of one replica's batch: (batch, context, emb_dim).
    number_bytes = 2  # 16 bits
    replica_batch_size = plan.global_batch_size / replicas
    stream_bytes = number_bytes * replica_batch_size * plan.context_length * plan.emb_dim
    all_reduces_per_layer = 4  # after attention and after the MLP, both forward and backward
    all_reduces_per_device = all_reduces_per_layer * plan.layers / pipeline_stages
    sent_bytes = all_reduces_per_device * ring_bytes(stream_bytes, tensor_devices)
    finding.show(
        f"and 4 all-reduces of {size(stream_bytes)} for each layer = {size(sent_bytes)} a step"
    )


def precision(plan: Plan, finding: Finding) -> None:
    """Check that small gradients and updates survive the precision, and that the device has it."""
    if plan.precision is None:
        finding.unstated("precision")
        return
    _check_loss_scaling(plan, finding)

    # Master weights are the fp32 copy that mixed precision keeps.
    has_16_bit_weights = plan.precision != "fp32" and plan.master_weights is False
    if has_16_bit_weights and not plan.stochastic_rounding:
        finding.warn(
            f"Small updates are rounded away in {plan.precision} weights.",
            "Keep an fp32 copy of them, as mixed precision does, or round stochastically.",
        )

    # bf16 needs hardware support. A GPU in our table of models that lacks it is a failure. This
    # machine's own device (`plan.engine`), such as an older CPU, emulates it, slowly.
    if plan.precision != "bf16":
        return
    if plan.known_gpu and not plan.known_gpu.has_bf16:
        finding.fail(f"A {plan.known_gpu.name} has no bf16.", "Use fp16 with loss scaling.")
    elif plan.engine and not plan.engine.has_bf16:
        finding.warn("This device has no bf16, and can be 100 times slower with it.", "Use fp32.")


def _check_loss_scaling(plan: Plan, finding: Finding) -> None:
    """Check that loss scaling is on for fp16, and for no other precision."""
    if plan.precision == "fp16" and plan.loss_scaling is None:
        finding.add("unstated", "fp16 needs loss scaling, and none is stated.", "State it.")
    elif plan.precision == "fp16" and not plan.loss_scaling:
        finding.warn(
            "fp16 has 5 exponent bits, so without loss scaling small gradients round to zero.",
            "Turn loss scaling on, or use bf16.",
        )
    elif plan.precision != "fp16" and plan.loss_scaling:
        bits = "fp32's 8 exponent bits" if plan.precision == "bf16" else "8 exponent bits"
        finding.warn(
            f"{plan.precision} has {bits}, so its gradients do not underflow and loss scaling "
            "gains nothing. Only fp16, with 5, needs it.",
            "Turn loss scaling off.",
        )
    else:
        finding.ok(f"{plan.precision}, {'with' if plan.loss_scaling else 'with no'} loss scaling.")
