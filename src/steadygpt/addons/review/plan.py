"""A training plan: what is known about a run before it starts. None means not stated.

A plan comes from a steadygpt config, or from a *plan file*: a short YAML file about anyone's run.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from steadygpt.model.architecture import Architecture
from steadygpt.support.timing import Spread

if TYPE_CHECKING:
    from steadygpt.support.gpus import Gpu


@dataclass
class Engine:
    """How steadygpt itself would run the plan, which tells its memory more closely."""

    shape: Architecture | None  # None for a network of the user's own
    on_cpu: bool
    has_bf16: bool
    muon: bool
    accumulation: int  # micro-batches in a step
    within_machine: bool  # FSDP shards within a machine, and repeats across machines
    averages: bool = False  # it keeps a mean of the weights
    saves_in_background: bool = False  # from a copy in the host's memory
    trained_share: float = 1.0  # of the parameters. LoRA freezes the rest
    extra_weights_share: float = 0.0  # frozen weights beside the model's, like a teacher's
    flops_per_token: float | None = None
    on_mps: bool = False  # Apple's GPU, on which neither attention nor the loss is fused
    fuses_loss: bool = True


@dataclass
class Plan:
    """Each field above `reasons` is a key of a plan file. docs/addons/review.md explains them."""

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

    reasons: dict[str, str] = field(default_factory=dict)  # for departing from a check, by its name
    # The rest is known only for one of our own configs.
    engine: Engine | None = None
    documents: int | None = None
    unseen_tokens: int | None = None
    bytes_per_token: float | None = None
    step_seconds: Spread | None = None
    measured_on: str | None = None

    @property
    def known_gpu(self) -> "Gpu | None":
        """The entry for `gpu` in our table of GPUs, if it has one."""
        from steadygpt.support.gpus import recognize

        return recognize(self.gpu) if self.gpu else None

    @property
    def device_memory_bytes(self) -> float | None:
        """One device's memory: as stated, or else as the GPU's name tells."""
        if self.device_memory_gb:
            return self.device_memory_gb * 1e9
        return self.known_gpu.memory_gb * 1e9 if self.known_gpu else None

    @property
    def devices(self) -> int | None:
        """The number of devices on all nodes."""
        return (self.nodes or 1) * self.devices_per_node if self.devices_per_node else None

    @property
    def model_parallel(self) -> int:
        """The number of devices that one copy of the model is split over."""
        return (self.tensor_parallel or 1) * (self.pipeline_parallel or 1)

    @property
    def replicas(self) -> int:
        """The number of copies of the model, each of which takes its own part of a batch."""
        if self.devices:
            return max(1, self.devices // self.model_parallel)
        return self.data_parallel or 1

    @property
    def total_steps(self) -> int | None:
        """The run's length: as stated, or else worked out from its tokens."""
        if not self.steps and self.tokens and self.global_batch_size and self.context_length:
            steps = self.tokens / self.global_batch_size / self.context_length
            return max(1, round(steps))
        return self.steps

    def missing(self, *keys: str) -> list[str]:
        """Return those of the keys that the plan does not state."""
        return [key for key in keys if getattr(self, key) is None]
