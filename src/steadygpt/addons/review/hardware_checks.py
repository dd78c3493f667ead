"""Checks on how the plan uses its devices."""

from steadygpt.addons.review import memory as memory_model
from steadygpt.addons.review.cost_model import ring_bytes
from steadygpt.addons.review.plan import Finding, Plan
from steadygpt.support.display import brief, counted, size

ESTIMATE_ERROR = 1.25  # activations are estimated, so a plan fails only this far beyond the limit
_OVERLAYS = {0: "no sharding", 1: "configs/zero.yaml", 3: "configs/fsdp.yaml"}


def memory(plan: Plan, finding: Finding) -> None:
    if not plan.parameters:
        return finding.unstated("parameters")
    stages = _OVERLAYS if plan.engine else {n: f"ZeRO stage {n}" for n in range(4)}
    by_stage = {stage: memory_model.estimate(plan, stage) for stage in stages}
    needed = by_stage[plan.zero_stage or 0]
    _show_memory(plan, finding, needed)
    if plan.replicas > 1:
        each = ", ".join(f"{name} {size(by_stage[n].total)}" for n, name in stages.items())
        finding.show(f"over {memory_model.shards(plan)} replicas: {each}")
    text = f"Each device needs {size(needed.total)}"
    if needed.activations is None:
        text += " before activations"
    gigabytes = plan.device_memory_gb or (plan.known_gpu and plan.known_gpu.memory_gb)
    if not gigabytes:
        finding.ok(f"{text}.")
        return finding.unstated("device_memory_gb or gpu")
    limit, text = gigabytes * 1e9, f"{text}, and has {size(gigabytes * 1e9)}."
    fitting = [name for stage, name in stages.items() if by_stage[stage].total <= limit]
    if needed.total <= limit:
        finding.ok(text)
        if plan.replicas > 1:
            finding.ok(f"The least sharding that fits is {fitting[0]}.")
        if needed.activations is None and needed.total > limit / 2 and not plan.engine:
            finding.unstated(*plan.missing("layers", "emb_dim", "context_length", "batch_size"))
        return None
    missing = plan.missing("devices_per_node", "zero_stage")
    if missing and (fitting or not plan.devices):  # it may yet fit, depending on what is not said
        finding.ok(text)
        return finding.unstated(*missing)
    if fitting:
        remedy = f"The least sharding that fits is {fitting[0]}."
    elif needed.states < limit:
        remedy = "Lower the batch on each device and accumulate, or recompute the activations."
    else:
        remedy = "No sharding fits on these devices. Use more of them, or a smaller model."
    is_certain = needed.states > limit or needed.total > ESTIMATE_ERROR * limit
    return finding.add("fail" if is_certain else "warn", text, remedy)


def _show_memory(plan: Plan, finding: Finding, needed: memory_model.Memory) -> None:
    each = " + ".join(f"{count:g}" for count in memory_model.bytes_per_parameter(plan))
    split = f" / {plan.model_parallel} model-parallel" if plan.model_parallel > 1 else ""
    parameters = brief(plan.parameters or 0)
    finding.show(f"{parameters} parameters{split} x ({each}) bytes, before sharding")
    if plan.engine and plan.engine.trained < 1:
        finding.show(f"under LoRA, only {plan.engine.trained:.1%} of them have the last two")
    parts = {
        "weights": needed.weights,
        "gradients": needed.gradients,
        "optimizer": needed.optimizer,
        "activations": needed.activations,
        "logits": needed.logits,
        "libraries and buffers": needed.working,
    }
    finding.show(" + ".join(f"{name} {size(count)}" for name, count in parts.items() if count))


def parallelism(plan: Plan, finding: Finding) -> None:
    if not (plan.devices and plan.devices_per_node):
        return finding.unstated(*plan.missing("nodes", "devices_per_node"))
    tensor, pipeline = plan.tensor_parallel or 1, plan.pipeline_parallel or 1
    replicas = plan.data_parallel or plan.replicas
    sizes = f"data {replicas} x tensor {tensor} x pipeline {pipeline}"
    if tensor > plan.devices_per_node or plan.devices_per_node % tensor:
        finding.warn(
            f"Tensor parallel {tensor} is split across nodes of {plan.devices_per_node}, so the "
            "all-reduces of every layer cross the slow link.",
            f"Keep it to a divisor of {plan.devices_per_node}, and cross nodes by pipeline.",
        )
    if replicas * tensor * pipeline != plan.devices:
        return finding.fail(
            f"The sizes, {sizes}, do not make {counted(plan.devices, 'device')}.",
            "Choose sizes whose product is the number of devices.",
        )
    if plan.layers and pipeline > plan.layers:
        finding.fail(f"{pipeline} stages need more than {plan.layers} layers.", "Use fewer stages.")
    finding.ok(f"{plan.devices:,} devices: {sizes}." if plan.devices > 1 else "One device.")
    if plan.parameters and replicas > 1:
        gradient = memory_model.bytes_per_parameter(plan)[1] * plan.parameters / plan.model_parallel
        more = 1.5 if plan.zero_stage == 3 else 1  # the weights are gathered twice as well
        finding.show(
            f"each sends {more:g} x 2 x {replicas - 1} / {replicas} x {size(gradient)} of gradients"
            f" = {size(more * ring_bytes(gradient, replicas))} a step"
        )
    batch, context = plan.global_batch_size, plan.context_length
    if tensor > 1 and plan.layers and plan.emb_dim and batch and context:
        stream = 2 * batch / replicas * context * plan.emb_dim
        sent = 4 * plan.layers / pipeline * ring_bytes(stream, tensor)
        finding.show(f"and 4 all-reduces of {size(stream)} for each layer = {size(sent)} a step")
    return None


def precision(plan: Plan, finding: Finding) -> None:
    if plan.precision is None:
        return finding.unstated("precision")
    if plan.precision == "fp16" and plan.loss_scaling is None:
        finding.add("unstated", "fp16 needs loss scaling, and none is stated.", "State it.")
    elif plan.precision == "fp16" and not plan.loss_scaling:
        finding.warn(
            "fp16 has 5 exponent bits, so without loss scaling small gradients round to zero.",
            "Turn loss scaling on, or use bf16.",
        )
    elif plan.precision != "fp16" and plan.loss_scaling:
        why = "has fp32's 8 exponent bits" if plan.precision == "bf16" else "has 8 exponent bits"
        finding.warn(
            f"{plan.precision} {why}, so its gradients do not underflow and loss scaling gains "
            "nothing. Only fp16, with 5, needs it.",
            "Turn loss scaling off.",
        )
    else:
        finding.ok(f"{plan.precision}, {'with' if plan.loss_scaling else 'with no'} loss scaling.")
    if plan.precision != "fp32" and plan.master_weights is False and not plan.stochastic_rounding:
        finding.warn(
            f"Small updates are rounded away in {plan.precision} weights.",
            "Keep an fp32 copy of them, as mixed precision does, or round stochastically.",
        )
    if plan.precision == "bf16" and plan.known_gpu and not plan.known_gpu.has_bf16:
        finding.fail(f"A {plan.known_gpu.name} has no bf16.", "Use fp16 with loss scaling.")
    elif plan.precision == "bf16" and plan.engine and not plan.engine.has_bf16:
        finding.warn("This device has no bf16, and can be 100 times slower with it.", "Use fp32.")
    return None
