"""Estimating the memory that one device needs. All sizes are in bytes.

A *plan* is what is known of a run before it starts, from a config or a plan file. A field of None
is not stated. `plan.engine` describes how steadygpt itself would train, and is None for a plan
file. Its `shape` is the GPT's architecture. The *states* are the weights, the gradients and the
optimizer's state.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from steadygpt.addons.review.plan import Engine, Plan
from steadygpt.model.architecture import Architecture, rows_of_logits

FP32 = 4  # bytes
CPU_PROCESS_BYTES = 0.39e9  # Python and torch, as measured
CUDA_CONTEXT_BYTES = 1e9  # a guess


@dataclass(frozen=True)
class Memory:
    """What one device holds at the peak of a step."""

    weights: float
    gradients: float
    optimizer: float
    activations: float | None = None  # None if the plan does not tell
    logits: float = 0.0
    overhead: float = 0.0  # the libraries, and buffers that come and go

    @property
    def states(self) -> float:
        """The part that no smaller batch would lessen."""
        return self.weights + self.gradients + self.optimizer

    @property
    def total(self) -> float:
        return self.states + (self.activations or 0) + self.logits + self.overhead


class ParameterBytes(NamedTuple):
    weight: int
    gradient: int
    optimizer: int  # Adam's two moments


def bytes_per_parameter(plan: Plan) -> ParameterBytes:
    """Return what one parameter takes at the plan's precision.

    The three numbers are for the weight, its gradient, and the optimizer's state.
    """
    if plan.master_weights is False and plan.precision != "fp32":  # there is no fp32 copy
        # In steadygpt the two moments have the weights' 16 bits. Elsewhere, fp32 is assumed.
        return ParameterBytes(2, 2, 4 if plan.engine else 8)
    if plan.engine or plan.precision == "fp32":  # autocast leaves weights and gradients in fp32
        return ParameterBytes(4, 4, 8)
    return ParameterBytes(2, 2, 12)  # the ZeRO paper counts the fp32 copy with the optimizer


def count_shards(plan: Plan) -> int:
    """Count the devices over which a sharded tensor is spread."""
    if plan.engine and plan.engine.within_machine:  # each machine holds a whole set of shards
        return plan.devices_per_node or 1
    return plan.replicas


def estimate(plan: Plan, stage: int) -> Memory:
    """Estimate one device's memory at a ZeRO stage.

    Stage 1 shards the optimizer's state, 2 also the gradients, and 3 also the weights.
    """
    parameters = (plan.parameters or 0) / plan.model_parallel
    sizes = bytes_per_parameter(plan)
    shards = count_shards(plan)
    states = Memory(
        weights=parameters * sizes.weight / (shards if stage >= 3 else 1),
        gradients=parameters * sizes.gradient / (shards if stage >= 2 else 1),
        optimizer=parameters * sizes.optimizer / (shards if stage >= 1 else 1),
    )
    if plan.engine:
        return _estimate_for_steadygpt(plan, plan.engine, stage, states)
    return _estimate_for_any_trainer(plan, states)


def _estimate_for_any_trainer(plan: Plan, states: Memory) -> Memory:
    """Add the activations and the logits to `states`, for a plan file, whose trainer is unknown.

    The numbers are those of Korthikanti et al., arXiv 2205.05198, with sequence parallelism. A
    pipeline changes nothing: its first stage holds as many batches as there are stages.
    """
    if not (plan.layers and plan.emb_dim and plan.context_length and plan.batch_size):
        return states
    tokens = plan.batch_size * plan.context_length / (plan.tensor_parallel or 1)
    layer_bytes = 34 * plan.emb_dim  # for each token, in 16 bits
    if plan.flash_attention is False:  # attention's scores are kept too
        heads = max(1, plan.emb_dim // 128)  # a plan does not state them, so assume a usual size
        layer_bytes += 5 * heads * plan.context_length
    token_bytes = plan.layers * layer_bytes
    if plan.activation_checkpointing:  # each layer's input, and the one layer being recomputed
        token_bytes = plan.layers * 2 * plan.emb_dim + layer_bytes
    activations = tokens * token_bytes * (2 if plan.precision == "fp32" else 1)
    return replace(states, activations=activations, logits=FP32 * tokens * (plan.vocab_size or 0))


def _estimate_for_steadygpt(plan: Plan, engine: Engine, stage: int, states: Memory) -> Memory:
    """Estimate the memory of a steadygpt run, from the `states` of plain AdamW training.

    Frozen weights, Muon and weight averaging change the states. Then the activations, the logits
    and the buffers of a step are added.
    """
    states = Memory(
        weights=states.weights * (1 + engine.extra_weights_share),
        gradients=engine.trained_share * states.gradients,
        optimizer=engine.trained_share * states.optimizer,
        overhead=CPU_PROCESS_BYTES if engine.on_cpu else CUDA_CONTEXT_BYTES,
    )
    shape = engine.shape
    if shape is None:  # nothing tells what a network of the user's own keeps
        return states
    assert plan.parameters and plan.batch_size and plan.context_length

    optimizer = states.optimizer
    if engine.muon:  # the blocks' matrices have one moment, and not two
        optimizer *= 1 - shape.n_layers * shape.block_weights / 2 / plan.parameters
    if engine.averages:  # the running mean is one more copy of the trained weights
        optimizer += engine.trained_share * states.weights
    states = replace(states, optimizer=optimizer)

    tokens = plan.batch_size * plan.context_length
    return replace(
        states,
        activations=tokens * _activations_per_token(plan, engine, shape),
        logits=_logits_bytes(plan, engine, shape.vocab_size, tokens),
        overhead=_overhead_bytes(plan, engine, shape, stage, states),
    )


def _activations_per_token(plan: Plan, engine: Engine, shape: Architecture) -> float:
    """Return the bytes that our GPT keeps of each token for the backward pass."""
    # Count the numbers that one block keeps for one token.
    queries = shape.n_heads * shape.head_size
    keys = shape.kv_heads * shape.head_size
    numbers = 4 * shape.emb_dim + 2 * queries + 2 * keys  # around the two norms, QKV and its result
    numbers += (4 if shape.modern else 2) * shape.hidden_dim  # SwiGLU, or GELU
    if shape.modern:  # RoPE
        numbers += queries + keys
    if shape.qk_norm:
        numbers += queries + keys
    if shape.dropout:  # the masks after attention and after the MLP
        numbers += 2 * shape.emb_dim

    number_bytes = FP32 if plan.precision == "fp32" else 2
    block_bytes = number_bytes * numbers
    block_bytes += (FP32 - number_bytes) * 2 * shape.emb_dim  # the residual stream stays fp32
    if engine.on_mps or (engine.on_cpu and shape.dropout):  # attention is not fused there
        copies = 3 if shape.dropout else 1  # the scores, their dropout mask and the product
        block_bytes += FP32 * copies * shape.n_heads * (plan.context_length or 0)

    # The backward pass works on about half a block more.
    if plan.activation_checkpointing:  # each block's input, and the one block being recomputed
        return shape.n_layers * FP32 * shape.emb_dim + 1.5 * block_bytes
    return shape.n_layers * block_bytes + 0.5 * block_bytes


def _logits_bytes(plan: Plan, engine: Engine, vocab_size: int, tokens: int) -> int:
    """Return what the loss holds: every token's logits, or a fused loss's few rows at a time.

    The fused loss computes the head and the cross-entropy together, in chunks of tokens.
    """
    if engine.on_mps or not engine.fuses_loss:
        return tokens * vocab_size * 3 * FP32  # the log-probabilities, and two gradients
    rows = min(tokens, rows_of_logits(vocab_size, engine.on_cpu))
    return rows * vocab_size * (4 if plan.precision == "fp32" else 8)  # with the 16-bit copies


def _overhead_bytes(
    plan: Plan, engine: Engine, shape: Architecture, stage: int, states: Memory
) -> float:
    """Add the buffers that come and go within a step to what the libraries take.

    `states.overhead` is the libraries' part. `stage` is the ZeRO stage, of which 3 is FSDP.
    """
    head_bytes = FP32 * shape.vocab_size * shape.emb_dim
    blocks_bytes = FP32 * shape.n_layers * shape.block_weights
    overhead = states.overhead
    if plan.precision != "fp32" and plan.master_weights:  # autocast's 16-bit copies of the weights
        # They take half of fp32's bytes. Under FSDP, about one layer's exist at a time.
        overhead += (blocks_bytes + head_bytes) / 2 / (shape.n_layers if stage == 3 else 1)
    if shape.tie_weights and engine.trained_share == 1:  # two gradients, before they are added
        overhead += 2 * head_bytes

    if plan.replicas > 1 and stage == 3:
        # FSDP gathers the embedding, the head and two blocks, and holds their gradients too.
        gathered = (1 if shape.tie_weights else 2) * head_bytes + 2 * blocks_bytes / shape.n_layers
        # While a step accumulates, the gradients are not sent, and so are not sharded yet.
        whole_gradients = FP32 * engine.trained_share * (plan.parameters or 0)
        overhead += 2 * gathered + (whole_gradients if engine.accumulation > 1 else 0)
    elif plan.replicas > 1 and engine.accumulation > 1:
        overhead += states.gradients  # DDP's buckets, beside the gradients that accumulate

    if engine.muon:  # copies of the matrices, while it orthogonalizes them
        shards = count_shards(plan) if stage else 1
        overhead += 2.5 * engine.trained_share * blocks_bytes / shards
    if engine.saves_in_background and engine.on_cpu:  # the copy that is being written
        overhead += engine.trained_share * states.weights + states.optimizer
    return overhead
