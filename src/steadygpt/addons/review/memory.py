"""Estimating the memory that one device needs. All sizes are in bytes."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from steadygpt.addons.review.plan import Engine, Plan
from steadygpt.model.architecture import Architecture, rows_of_logits

FP32_BYTES = 4
HALF_BYTES = 2  # of a number in bf16 or fp16
CPU_PROCESS_BYTES = 0.39e9  # Python and torch, as measured
CPU_HELD_CONTEXT = 512  # up to which the attention of some CPUs keeps its scores, to be quicker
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
        """The bytes of weights, gradients and optimizer state, which no batch size changes."""
        return self.weights + self.gradients + self.optimizer

    @property
    def total(self) -> float:
        return self.states + (self.activations or 0) + self.logits + self.overhead


class ParameterBytes(NamedTuple):
    weight: int
    gradient: int
    optimizer: int  # Adam's two moments


def bytes_per_parameter(plan: Plan) -> ParameterBytes:
    """Return the bytes that one parameter takes in training, at the plan's precision."""
    is_steadygpt = plan.engine is not None
    # Master weights are the fp32 copy that mixed precision keeps. None (not stated) counts as kept.
    has_only_16_bit_weights = plan.master_weights is False and plan.precision != "fp32"
    if has_only_16_bit_weights:
        # steadygpt keeps Adam's two moments in 16 bits too. Other trainers are taken to use fp32.
        return ParameterBytes(weight=2, gradient=2, optimizer=4 if is_steadygpt else 8)
    if is_steadygpt or plan.precision == "fp32":  # autocast leaves weights and gradients in fp32
        return ParameterBytes(weight=4, gradient=4, optimizer=8)
    # Mixed precision as in the ZeRO paper, which counts the weight's fp32 copy with the optimizer.
    return ParameterBytes(weight=2, gradient=2, optimizer=12)


def count_shards(plan: Plan) -> int:
    """Count the devices over which a sharded tensor is spread."""
    if plan.engine and plan.engine.within_machine:  # hybrid FSDP shards only within each node
        return plan.devices_per_node or 1
    return plan.replicas


def estimate(plan: Plan, stage: int) -> Memory:
    """Estimate one device's memory at a ZeRO stage.

    Stage 1 shards the optimizer's state, 2 also the gradients, and 3 also the weights.
    """
    parameters = (plan.parameters or 0) / plan.model_parallel
    sizes = bytes_per_parameter(plan)
    shards = count_shards(plan)
    model_states = Memory(
        weights=parameters * sizes.weight / (shards if stage >= 3 else 1),
        gradients=parameters * sizes.gradient / (shards if stage >= 2 else 1),
        optimizer=parameters * sizes.optimizer / (shards if stage >= 1 else 1),
    )
    if plan.engine:
        return _estimate_for_steadygpt(plan, plan.engine, stage, model_states)
    return _estimate_for_any_trainer(plan, model_states)


def _estimate_for_any_trainer(plan: Plan, model_states: Memory) -> Memory:
    """Add activations and logits to the weights, gradients and optimizer, for a generic trainer.

    The numbers are those of Korthikanti et al., arXiv 2205.05198, with sequence parallelism, which
    divides the tokens among the tensor-parallel devices. A pipeline of n stages saves nothing: its
    first stage has 1 / n of the layers, but holds the activations of n batches.
    """
    if not (plan.layers and plan.emb_dim and plan.context_length and plan.batch_size):
        return model_states
    tokens = plan.batch_size * plan.context_length / (plan.tensor_parallel or 1)

    # The bytes kept for one token, in 16 bits. The factors 34 and 5 are the paper's.
    layer_bytes = 34 * plan.emb_dim
    if plan.flash_attention is False:  # attention's scores are kept too
        usual_head_size = 128  # a plan file does not state the number of heads
        heads = max(1, plan.emb_dim // usual_head_size)
        layer_bytes += 5 * heads * plan.context_length
    token_bytes = plan.layers * layer_bytes
    if plan.activation_checkpointing:  # each layer's input, and the one layer being recomputed
        token_bytes = plan.layers * HALF_BYTES * plan.emb_dim + layer_bytes

    precision_factor = 2 if plan.precision == "fp32" else 1  # fp32 takes twice the bytes
    activation_bytes = tokens * token_bytes * precision_factor
    logits_bytes = FP32_BYTES * tokens * (plan.vocab_size or 0)
    return replace(model_states, activations=activation_bytes, logits=logits_bytes)


def _estimate_for_steadygpt(plan: Plan, engine: Engine, stage: int, model_states: Memory) -> Memory:
    """Adjust the states of plain AdamW for LoRA, Muon and averaging, and add all else."""
    model_states = Memory(
        # Extra weights are frozen ones beside the model's, like a teacher's.
        weights=model_states.weights * (1 + engine.extra_weights_share),
        gradients=engine.trained_share * model_states.gradients,
        optimizer=engine.trained_share * model_states.optimizer,
        overhead=CPU_PROCESS_BYTES if engine.on_cpu else CUDA_CONTEXT_BYTES,
    )
    shape = engine.shape
    if shape is None:  # a user's own network, whose activations are unknown
        return model_states
    assert plan.parameters and plan.batch_size and plan.context_length

    optimizer_bytes = model_states.optimizer
    if engine.muon:  # for the blocks' matrices, Muon keeps one moment where AdamW keeps two
        muon_share = shape.n_layers * shape.block_weights / plan.parameters
        optimizer_bytes *= 1 - muon_share / 2
    if engine.averages:  # the running mean is one more copy of the trained weights
        optimizer_bytes += engine.trained_share * model_states.weights
    model_states = replace(model_states, optimizer=optimizer_bytes)

    tokens = plan.batch_size * plan.context_length
    return replace(
        model_states,
        activations=tokens * _activations_per_token(plan, engine, shape),
        logits=_logits_bytes(plan, engine, shape.vocab_size, tokens),
        overhead=_overhead_bytes(plan, engine, shape, stage, model_states),
    )


def _activations_per_token(plan: Plan, engine: Engine, shape: Architecture) -> float:
    """Return the bytes that our GPT keeps of each token for the backward pass."""
    # Count the numbers that one block keeps for one token.
    query_width = shape.n_heads * shape.head_size
    key_width = shape.kv_heads * shape.head_size
    numbers = 4 * shape.emb_dim  # the input and the output of both norms
    numbers += 2 * query_width  # the queries, and attention's output
    numbers += 2 * key_width  # the keys and the values
    mlp_tensors = 4 if shape.modern else 2  # `modern` is Llama-style: SwiGLU, not GELU
    numbers += mlp_tensors * shape.hidden_dim
    if shape.modern:  # the queries and keys again, rotated by RoPE
        numbers += query_width + key_width
    if shape.qk_norm:  # the queries and keys again, normalized
        numbers += query_width + key_width
    if shape.dropout:  # the masks after attention and after the MLP
        numbers += 2 * shape.emb_dim

    number_bytes = FP32_BYTES if plan.precision == "fp32" else HALF_BYTES
    block_bytes = number_bytes * numbers
    # The inputs of both norms are the residual stream, which stays in fp32 at any precision.
    residual_numbers = 2 * shape.emb_dim
    block_bytes += (FP32_BYTES - number_bytes) * residual_numbers
    # Without a fused attention kernel, the whole score matrix is kept.
    context = plan.context_length or 0
    is_unfused_on_cpu = engine.on_cpu and (shape.dropout or context <= CPU_HELD_CONTEXT)
    if engine.on_mps or is_unfused_on_cpu:
        scores = shape.n_heads * context
        copies = 3 if shape.dropout else 1  # the scores, their dropout mask and the product
        block_bytes += FP32_BYTES * copies * scores

    backward_bytes = 0.5 * block_bytes  # the backward pass works on about half a block more
    if plan.activation_checkpointing:  # each block's input, and the one block being recomputed
        block_inputs_bytes = shape.n_layers * FP32_BYTES * shape.emb_dim
        return block_inputs_bytes + block_bytes + backward_bytes
    return shape.n_layers * block_bytes + backward_bytes


def _logits_bytes(plan: Plan, engine: Engine, vocab_size: int, tokens: int) -> int:
    """Return the bytes of logits that are in memory at once, for a batch of `tokens` tokens."""
    if engine.on_mps or not engine.fuses_loss:  # the loss is never fused on Apple's GPU
        tensors = 3  # the log-probabilities, and two gradients
        return tokens * vocab_size * tensors * FP32_BYTES
    chunk_tokens = min(tokens, rows_of_logits(vocab_size, engine.on_cpu))
    bytes_per_logit = 4 if plan.precision == "fp32" else 8  # fp32, plus any 16-bit copies
    return chunk_tokens * vocab_size * bytes_per_logit


def _overhead_bytes(
    plan: Plan, engine: Engine, shape: Architecture, stage: int, model_states: Memory
) -> float:
    """Add a step's temporary buffers to the bytes that the libraries take."""
    is_fsdp = stage == 3
    head_bytes = FP32_BYTES * shape.vocab_size * shape.emb_dim
    all_blocks_bytes = FP32_BYTES * shape.n_layers * shape.block_weights
    overhead = model_states.overhead

    is_mixed_precision = plan.precision != "fp32" and plan.master_weights
    if is_mixed_precision:
        # Autocast copies the weights in 16 bits. Under FSDP, about one layer's exist at a time.
        copies_bytes = (all_blocks_bytes + head_bytes) / 2  # half the bytes of fp32
        overhead += copies_bytes / shape.n_layers if is_fsdp else copies_bytes
    if shape.tie_weights and engine.trained_share == 1:  # nothing is frozen by LoRA
        # The tied matrix gets a gradient as embedding and one as head, before the two are added.
        overhead += 2 * head_bytes

    is_accumulating = engine.accumulation > 1
    if plan.replicas > 1 and is_fsdp:
        # FSDP gathers the embedding, the head and two blocks, and holds their gradients too.
        vocab_matrices = 1 if shape.tie_weights else 2
        two_blocks_bytes = 2 * all_blocks_bytes / shape.n_layers
        gathered_bytes = vocab_matrices * head_bytes + two_blocks_bytes
        fsdp_bytes = 2 * gathered_bytes
        if is_accumulating:  # all gradients stay unsharded until the step's last micro-batch
            fsdp_bytes += FP32_BYTES * engine.trained_share * (plan.parameters or 0)
        overhead += fsdp_bytes
    elif plan.replicas > 1 and is_accumulating:
        overhead += model_states.gradients  # DDP's buckets, beside the gradients that accumulate

    if engine.muon:
        working_copies = 2.5  # of the blocks' matrices, while Muon orthogonalizes their updates
        shards = count_shards(plan) if stage else 1
        overhead += working_copies * engine.trained_share * all_blocks_bytes / shards
    # A background save copies the checkpoint into RAM, which counts only when training on the CPU.
    if engine.saves_in_background and engine.on_cpu:
        overhead += engine.trained_share * model_states.weights + model_states.optimizer
    return overhead
