"""The outline of a run's plan: its network, steps and devices, which tell memory and schedule.

It is the part that is quick enough to gather at the start of every `fit`.
"""

from dataclasses import replace

import torch

from steadygpt.addons.review.memory import estimate
from steadygpt.addons.review.plan import Engine, Plan
from steadygpt.model.protocol import shape_of
from steadygpt.model.size import count_parameters, flops_per_token, model_parameters
from steadygpt.optim import warmup_steps
from steadygpt.support.devices import device_name, has_bf16, memory_bytes
from steadygpt.training.checkpoints.saving import LARGEST_SHARE_OF_MEMORY, SMALLEST_IN_BACKGROUND
from steadygpt.training.devices.fused_loss import is_worth_fusing
from steadygpt.training.network.parameters import trained_parameters
from steadygpt.training.rare_callbacks import weight_average_of
from steadygpt.training.resume.length import RunLength
from steadygpt.training.run import Run
from steadygpt.training.trainer import SHARDED


def with_outline(stated: Plan, run: Run, length: RunLength) -> Plan:
    """Return a copy of the user's `stated` plan, plus what the memory and schedule checks need."""
    strategy = run.settings["trainer"]["strategy"]
    precision = str(run.start.precision)  # Lightning's name, like "bf16-mixed"
    number_format = precision.partition("-")[0]  # like "bf16", "16" or "32"
    plan = replace(
        stated,
        parameters=count_parameters(run.module),
        context_length=run.data.context_length,
        batch_size=length.batch_size,
        steps=length.steps,
        activation_checkpointing=run.module.hparams["activation_checkpointing"],
        nodes=run.trainer.num_nodes,
        devices_per_node=run.trainer.num_devices,
        zero_stage=_zero_stage(strategy),
        precision={"bf16": "bf16", "16": "fp16"}.get(number_format, "fp32"),
        loss_scaling=precision in ("16", "16-mixed"),
        master_weights=not precision.endswith("16-true"),
        checkpoints_kept=run.checkpoints_kept,
        engine=_engine_of(run, length),
    )
    _add_schedule(plan, run, length)
    # There is no device if the plan is for a GPU that this machine lacks.
    if run.start.device:
        plan = on_device(plan, run.start.device)
        # What the user has stated overrides what the device reports.
        plan.device_memory_gb = stated.device_memory_gb or plan.device_memory_gb
    return _with_background_saves(plan, run.settings["checkpoint"]["background"])


def _zero_stage(strategy: object) -> int:
    """Return the ZeRO stage that `trainer.strategy` amounts to."""
    if strategy in SHARDED:  # the FSDP strategies, which shard the weights too
        return 3
    return 1 if strategy == "zero" else 0


def _engine_of(run: Run, length: RunLength) -> Engine:
    """Gather the details of the run's training that the estimates of memory and time need.

    The device is taken to be a GPU with bf16. `on_device` corrects that for a real device.
    """
    module = run.module
    model_count = count_parameters(module)
    # The model's weights that the optimizer updates: all but those that LoRA has frozen.
    trained_weights = set(model_parameters(module)) & set(trained_parameters(module).values())
    trained_count = sum(weight.numel() for weight in trained_weights)
    # The module may also hold weights that are not the model's, like a teacher's.
    module_count = sum(weight.numel() for weight in module.parameters())
    return Engine(
        shape=shape_of(module.network),
        on_cpu=False,
        has_bf16=True,
        muon=module.hparams.get("optimizer") == "muon",
        accumulation=length.accumulation,
        within_machine=run.settings["trainer"]["strategy"] == "fsdp2_hybrid",  # shards per node
        averages=weight_average_of(run.trainer) is not None,
        trained_share=trained_count / model_count,
        extra_weights_share=module_count / model_count - 1,
        fuses_loss=is_worth_fusing(module),
        flops_per_token=flops_per_token(module.network, run.data.context_length),
    )


def _add_schedule(plan: Plan, run: Run, length: RunLength) -> None:
    """Fill in the steps at which the warmup and the decay end."""
    hparams = run.module.hparams
    # The horizon is the run's first length. A resume may have changed `length.steps` since.
    decay_steps = hparams["decay_steps"] or run.state.horizon or length.steps
    plan.warmup_steps = warmup_steps(hparams["warmup"], decay_steps)
    plan.decay_steps = decay_steps
    new_end_by_step = hparams.get("decay_changes")  # if the decay's end has moved during the run
    if new_end_by_step:
        latest_change = max(new_end_by_step, key=int)  # keys that have been through JSON are text
        plan.decay_steps = new_end_by_step[latest_change]


def on_device(plan: Plan, device: torch.device) -> Plan:
    """Return the plan as it would run on one of this machine's devices."""
    assert plan.engine
    on_cpu = device.type == "cpu"
    on_mps = device.type == "mps"
    device_bytes = memory_bytes(device)
    sharing_processes = (plan.devices_per_node or 1) if on_cpu else 1  # they share one RAM
    return replace(
        plan,
        engine=replace(plan.engine, on_cpu=on_cpu, on_mps=on_mps, has_bf16=has_bf16(device)),
        gpu=device_name(device) if device.type == "cuda" else None,
        device_memory_gb=device_bytes / sharing_processes / 1e9 if device_bytes else None,
    )


def _with_background_saves(plan: Plan, background: bool | str) -> Plan:
    """Mark the plan as saving in the background, if the run would do so.

    "auto" does so only if the checkpoint's copy fits into memory, and is large enough to save time.
    """
    assert plan.engine
    if not (background and plan.checkpoints_kept):
        return plan
    with_copy = replace(plan, engine=replace(plan.engine, saves_in_background=True))
    if background != "auto":
        return with_copy
    needed = estimate(with_copy, stage=plan.zero_stage or 0)
    allowed_bytes = LARGEST_SHARE_OF_MEMORY * (plan.device_memory_gb or 0) * 1e9
    checkpoint_bytes = needed.weights + needed.optimizer
    fits = needed.total <= allowed_bytes
    is_large_enough = checkpoint_bytes >= SMALLEST_IN_BACKGROUND
    return with_copy if fits and is_large_enough else plan
