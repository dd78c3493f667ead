"""A training plan, in which None was not stated, and what a check finds in it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from steadygpt.model.architecture import Architecture
from steadygpt.support import gpus
from steadygpt.support.gpus import Gpu
from steadygpt.support.timing import Spread


@dataclass
class Engine:
    """How steadygpt itself would run the plan, which tells its memory more closely."""

    shape: Architecture | None  # None for a network of the user's own
    on_cpu: bool
    has_bf16: bool
    muon: bool
    accumulation: int
    within_machine: bool  # FSDP shards within a machine, and repeats across machines
    averages: bool = False  # it keeps a mean of the weights
    saves_in_background: bool = False  # from a copy in the host's memory
    trained: float = 1.0  # the share of the parameters that LoRA has not frozen
    held_beside: float = 0.0  # frozen weights, like a teacher's, over the model's parameters
    flops_per_token: float | None = None
    on_mps: bool = False  # Apple's GPU, on which neither attention nor the loss is fused
    fuses_loss: bool = True


@dataclass
class Plan:
    """Each field above `reasons` is a key of a plan file. docs/budget.md explains them."""

    parameters: float | None = None
    layers: int | None = None
    emb_dim: int | None = None
    vocab_size: int | None = None
    tie_weights: bool | None = None
    init_from: str | None = None

    tokens: float | None = None
    unique_tokens: float | None = None
    sources: dict[str, float | None] | None = None
    dedup: bool | None = None
    quality_filter: bool | None = None
    val_overlap: float | None = None

    context_length: int | None = None
    batch_size: int | None = None
    global_batch_size: int | None = None
    activation_checkpointing: bool | None = None
    flash_attention: bool | None = None

    gpu: str | None = None
    utilization: float | None = None
    device_memory_gb: float | None = None
    nodes: int | None = None
    devices_per_node: int | None = None
    zero_stage: int | None = None
    data_parallel: int | None = None
    tensor_parallel: int | None = None
    pipeline_parallel: int | None = None

    precision: str | None = None
    loss_scaling: bool | None = None
    master_weights: bool | None = None
    stochastic_rounding: bool | None = None
    gradient_clip: float | None = None

    steps: int | None = None
    warmup_steps: int | None = None
    decay_steps: int | None = None

    checkpoint_minutes: float | None = None
    checkpoints_kept: int | None = None
    save_seconds: float | None = None
    hours_between_failures: float | None = None
    disk_gb: float | None = None

    validate_every: int | None = None
    val_tokens: float | None = None
    patience: int | None = None
    test_tokens: float | None = None

    total_cost: str | None = None

    reasons: dict[str, str] = field(default_factory=dict)  # by check
    engine: Engine | None = None
    documents: int | None = None
    unseen_tokens: int | None = None
    bytes_per_token: float | None = None
    step_seconds: Spread | None = None
    measured_on: str | None = None

    @property
    def known_gpu(self) -> Gpu | None:
        return gpus.recognize(self.gpu) if self.gpu else None

    @property
    def devices(self) -> int | None:
        return (self.nodes or 1) * self.devices_per_node if self.devices_per_node else None

    @property
    def model_parallel(self) -> int:
        return (self.tensor_parallel or 1) * (self.pipeline_parallel or 1)

    @property
    def replicas(self) -> int:
        return max(
            1, self.devices // self.model_parallel if self.devices else self.data_parallel or 1
        )

    @property
    def total_steps(self) -> int | None:
        if self.steps or not (self.tokens and self.global_batch_size and self.context_length):
            return self.steps
        return max(1, round(self.tokens / self.global_batch_size / self.context_length))

    def missing(self, *names: str) -> list[str]:
        return [name for name in names if getattr(self, name) is None]


# What a config cannot say in its other groups. It says these under `plan:`, beside the reasons.
CONFIG_FACTS: dict[str, tuple[Any, str]] = {
    "gpu": (str, "Review the config for this GPU, like H100, in place of this machine."),
    "devices_per_node": (int, "How many of them `trainer.devices: auto` will find."),
    "device_memory_gb": (
        float,
        "Each device's memory, in place of what its name or this machine tells.",
    ),
    "utilization": (float, "The share of the GPU's peak that you expect, like 0.4."),
    "hours_between_failures": (
        float,
        "The usual time between two failures or pre-emptions of the job.",
    ),
    "unique_tokens": (float, "The corpus's size in tokens, if it is not on this machine."),
}


# `warn` is a challenge, which a reason can answer. `fail` will not run.
Status = Literal["ok", "unstated", "warn", "fail"]
_GRAVITY: tuple[Status, ...] = ("ok", "unstated", "warn", "fail")


@dataclass
class Finding:
    """A check fills one in. It ends with the gravest status that it was given."""

    check: str
    source: str
    status: Status = "ok"
    message: str = ""
    working: list[str] = field(default_factory=list)
    remedy: str = ""
    reason: str | None = None  # for which a challenge was accepted

    def add(self, status: Status, message: str, remedy: str = "") -> None:
        is_graver = _GRAVITY.index(status) > _GRAVITY.index(self.status)
        order = -1 if is_graver else 1  # the gravest comes first
        self.message = " ".join([self.message, message][::order]).strip()
        self.remedy = " ".join([self.remedy, remedy][::order]).strip()
        self.status = status if is_graver else self.status

    def ok(self, message: str) -> None:
        self.add("ok", message)

    def warn(self, message: str, remedy: str) -> None:
        self.add("warn", message, remedy)

    def fail(self, message: str, remedy: str) -> None:
        self.add("fail", message, remedy)

    def unstated(self, *keys: str) -> None:
        if keys:
            self.add("unstated", f"Not stated: {', '.join(keys)}.", "State what is missing.")

    def show(self, line: str) -> None:
        self.working.append(line)
