"""The memory that one device needs, in bytes."""

from dataclasses import dataclass

from steadygpt.addons.review.plan import Engine, Plan
from steadygpt.model.architecture import Architecture, rows_of_logits

LIBRARIES = {True: 0.39e9, False: 1e9}  # a process on the CPU as measured; CUDA's context, a guess


@dataclass(frozen=True)
class Memory:
    weights: float
    gradients: float
    optimizer: float
    activations: float | None = None  # None if the plan does not tell
    logits: float = 0.0
    working: float = 0.0  # the libraries, and buffers that come and go

    @property
    def states(self) -> float:
        return self.weights + self.gradients + self.optimizer

    @property
    def total(self) -> float:
        return self.states + (self.activations or 0) + self.logits + self.working


def bytes_per_parameter(plan: Plan) -> tuple[float, float, float]:
    """Weights, gradients and Adam's state. The ZeRO paper counts the fp32 copy with the last."""
    if plan.master_weights is False and plan.precision != "fp32":
        return (2, 2, 4) if plan.engine else (2, 2, 8)
    return (4, 4, 8) if plan.engine or plan.precision == "fp32" else (2, 2, 12)


def shards(plan: Plan) -> int:
    within_machine = plan.engine and plan.engine.within_machine
    return plan.devices_per_node or 1 if within_machine else plan.replicas


def estimate(plan: Plan, stage: int) -> Memory:
    held = (plan.parameters or 0) / plan.model_parallel
    weights, gradients, optimizer = (
        held * size / (shards(plan) if stage >= from_stage else 1)
        for size, from_stage in zip(bytes_per_parameter(plan), (3, 2, 1), strict=True)
    )
    if engine := plan.engine:
        weights *= 1 + engine.held_beside
        states = Memory(weights, engine.trained * gradients, engine.trained * optimizer)
        return _as_steadygpt_runs_it(plan, engine, stage, states)
    states = Memory(weights, gradients, optimizer)
    if not (plan.layers and plan.emb_dim and plan.context_length and plan.batch_size):
        return states
    # Korthikanti et al., with sequence parallelism. A pipeline's first stage holds as many
    # batches as there are stages, so it keeps as much as all the layers would for one.
    tokens = plan.batch_size * plan.context_length / (plan.tensor_parallel or 1)
    whole_layer = 34 * plan.emb_dim
    if plan.flash_attention is False:
        whole_layer += 5 * max(1, plan.emb_dim // 128) * plan.context_length
    kept = plan.layers * whole_layer
    if plan.activation_checkpointing:
        kept = plan.layers * 2 * plan.emb_dim + whole_layer
    activations = tokens * kept * (2 if plan.precision == "fp32" else 1)
    return Memory(weights, gradients, optimizer, activations, 4 * tokens * (plan.vocab_size or 0))


def _numbers_kept_by_a_block(shape: Architecture) -> int:
    """For each token, until the backward pass."""
    queries, keys = shape.n_heads * shape.head_size, shape.kv_heads * shape.head_size
    kept = 4 * shape.emb_dim + 2 * queries + 2 * keys  # around the two norms, QKV and its result
    kept += (4 if shape.modern else 2) * shape.hidden_dim
    kept += (queries + keys) * (shape.modern + shape.qk_norm)
    if shape.dropout:
        kept += 2 * shape.emb_dim
    return kept


def _scores_kept_by_a_block(shape: Architecture, context_length: int, engine: Engine) -> int:
    """Count attention's scores for each token. A fused kernel keeps none."""
    is_fused = not (engine.on_mps or (engine.on_cpu and shape.dropout))
    if is_fused:
        return 0
    copies = 3 if shape.dropout else 1  # the scores, their dropout mask and the product
    return copies * shape.n_heads * context_length


def _as_steadygpt_runs_it(plan: Plan, engine: Engine, stage: int, states: Memory) -> Memory:
    shape, working = engine.shape, LIBRARIES[engine.on_cpu]
    if shape is None:
        return Memory(states.weights, states.gradients, states.optimizer, working=working)
    assert plan.parameters and plan.batch_size and plan.context_length
    tokens, number = plan.batch_size * plan.context_length, 4 if plan.precision == "fp32" else 2
    block = number * _numbers_kept_by_a_block(shape)
    block += 4 * _scores_kept_by_a_block(shape, plan.context_length, engine)  # always in fp32
    block += (4 - number) * 2 * shape.emb_dim  # the residual stream stays fp32
    kept = shape.n_layers * (4 * shape.emb_dim if plan.activation_checkpointing else block)
    activations = tokens * (kept + block * (1.5 if plan.activation_checkpointing else 0.5))
    rows = min(tokens, rows_of_logits(shape.vocab_size, engine.on_cpu))
    logits = rows * shape.vocab_size * (4 if number == 4 else 8)
    if engine.on_mps or not engine.fuses_loss:
        # All rows: the log-probabilities, their gradient and that of the logits
        logits = tokens * shape.vocab_size * 3 * 4

    head, hidden = 4 * shape.vocab_size * shape.emb_dim, 4 * shape.n_layers * shape.block_weights
    optimizer, several = states.optimizer, plan.replicas > 1
    if engine.muon:  # one moment for the hidden matrices, and copies while it orthogonalizes
        optimizer *= 1 - hidden / 8 / plan.parameters
    if engine.averages:
        optimizer += engine.trained * states.weights
    if number == 2 and plan.master_weights:
        working += (hidden + head) / 2 / (shape.n_layers if stage == 3 else 1)  # autocast's copies
    if shape.tie_weights and engine.trained == 1:
        working += 2 * head  # its two gradients, before they are added
    if several and stage == 3:  # gathered weights with their gradients, and all under accumulation
        gathered = (1 if shape.tie_weights else 2) * head + 2 * hidden / shape.n_layers
        working += 2 * gathered + (
            4 * engine.trained * plan.parameters if engine.accumulation > 1 else 0
        )
    elif several and engine.accumulation > 1:
        working += states.gradients  # DDP's buckets, beside the gradients that accumulate
    if engine.muon:
        working += 2.5 * engine.trained * hidden / (shards(plan) if stage else 1)
    if engine.saves_in_background and engine.on_cpu:
        working += engine.trained * states.weights + optimizer
    return Memory(states.weights, states.gradients, optimizer, activations, logits, working)
