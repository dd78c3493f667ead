"""The rules that turn an amount of compute and an amount of text into a recipe.

Each curve passes through a few points, and is a straight line between them on log scales. The small
points are fitted to `python -m benchmarks rules`. The large ones are nanochat's at depth 12 and
beyond, and for repeated text those of qlabs-eng/slowrun.

A recipe is a run's settings. A setting is stated if the user gave it, and chosen if a rule did. A
shape is a network's `Architecture`, a window is one training sequence, and a source is one of the
texts of `data.path`. A sample is the part of a large text that gets tokenized.
"""

import math
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from steadygpt.model.architecture import Architecture
from steadygpt.support.display import brief, size

Curve = dict[float, float]

MEASURED_UP_TO_FLOPS = 1e13
# By the run's FLOPs. The last two points are 12 tokens for each parameter.
PARAMETERS: Curve = {6e11: 1.9e5, 9e12: 6.5e5, 8.7e17: 1.1e8, 8.7e19: 1.1e9}
VOCABULARY: Curve = {1e10: 1500, 6e11: 2700, 9e12: 4500, 8.7e17: 32768, 8.7e19: 32768}
# With a sampled softmax, the vocabulary is this many times the curve's, up to a limit.
SAMPLED_GROWTH = 3
MOST_SAMPLED_VOCABULARY = 12288
SAMPLED_SHARE = 0.36  # the tokens that a step samples, as a share of the curve's vocabulary
# By the text's bytes: the most that it can bear.
MOST_VOCABULARY: Curve = {1e5: 2048, 1e6: 8192, 1e9: 65536}
MOST_PARAMETERS: Curve = {1e5: 7e5, 4e8: 1e9}
# By the tokens that the run trains on.
CONTEXT: Curve = {1e5: 16, 4e5: 56, 1.6e6: 128, 1.3e9: 2048, 1e10: 2048}
BATCH_TOKENS: Curve = {1e5: 768, 1.5e6: 2200, 1.3e9: 2**19, 1.3e10: 2**19 * 10**0.383}
MUON_LR: Curve = {1e5: 0.035, 1.6e6: 0.023, 1.3e9: 0.02, 1e10: 0.02}
HEAD_LR: Curve = {1e5: 0.026, 1.6e6: 0.011, 1.3e9: 0.006, 1e10: 0.006}
# By the epochs.
WEIGHT_DECAY: Curve = {0.5: 0.025, 1: 0.025, 4: 0.1, 7: 0.3, 10: 1.1, 13: 1.7, 21: 2.5, 42: 2.5}
# Muon's weights remember about 1 / (rate x decay) steps. Where an epoch has few steps, the curve
# is raised, so that from this many epochs on they remember only about one epoch.
FORGETTING_FROM_EPOCHS = 6
BPE_DROPOUT: Curve = {1: 0.05, 3.6: 0.1, 9: 0.25, 13: 0.3, 26: 0.3}
FRESH_BY_BPE_DROPOUT = 0.8  # with it, an epoch counts as this much towards the weight decay
HEAD_LR_BY_EPOCHS: Curve = {1: 1, 13: 0.41, 26: 0.22, 52: 0.2}  # a factor
# Beyond the usual epochs, a larger model gains more, until it is as large as the text can bear.
USUAL_EPOCHS = 13
MOST_EPOCHS = 26

BYTES_PER_TOKEN = 3  # a guess, until the text has been tokenized
VALIDATION_BYTES = 200_000
FEWEST_SAMPLED_BYTES = 1.5e6
FEWEST_STEPS = 10
_ENDLESS_BYTES = 1e30  # a text too large to limit anything
# To train a weight on a token. It is 6 for the weight itself, and about 1 more for attention.
FLOPS_PER_WEIGHT = 7
WIDTHS = (32, 48, 64, 80, 96, 112, 128, 160, *range(192, 768, 64), *range(768, 8193, 128))


def along(curve: Curve, x: float) -> float:
    """Return the curve's value at `x`. Beyond its ends, a curve keeps its slope."""
    points = sorted(curve)
    upper_index = min(max(bisect(points, x), 1), len(points) - 1)
    low = points[upper_index - 1]
    high = points[upper_index]
    share_of_the_way = math.log(x / low) / math.log(high / low)  # on a log scale
    return curve[low] * (curve[high] / curve[low]) ** share_of_the_way


def power_of_two(x: float) -> int:
    """Return the power of two that is nearest on a log scale, and at least 1."""
    return 2 ** max(0, round(math.log2(x)))


def rounded(x: float) -> float:
    """Round to two significant digits."""
    return float(f"{x:.2g}")


class TrainingText(NamedTuple):
    """The size of the training set, once it has been tokenized."""

    bytes: int
    tokens: int
    vocab_size: int


@dataclass
class Recipe:
    """A run's settings by dotted key. What the user has stated is kept, and the rest is chosen.

    Each choice is fitted around what is stated, and around the choices before it.
    """

    stated: dict[str, Any]
    chosen: dict[str, Any] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)  # for the choices that are printed
    remarks: list[str] = field(default_factory=list)
    was_cached: bool = True  # the text's tokens, before the planner measured it
    # Whether our own GPT trains from scratch on a CPU, and the budget is a time. A large vocabulary
    # then costs more than its FLOPs say, and a sampled softmax pays.
    counts_cpu_time: bool = False
    has_small_text: bool = True  # the add-on, which brings the sampled softmax and BPE dropout
    has_own_bpe: bool = False  # whether the run learns a vocabulary that those two can work on
    most_steps: int = 0  # beyond which the text has nothing more to give

    def choose(self, key: str, value: Any, reason: str = "") -> Any:
        """Give a setting this value, unless it is stated or chosen. Return the value that holds.

        A `reason` puts the setting into the plan's printed table.
        """
        if key in self.chosen:  # the first choice holds, like a context fitted to the chats
            return self[key]
        if key not in self.stated:
            self.chosen[key] = value
        if reason:
            self.reasons[key] = "as stated" if key in self.stated else reason
        return self[key]

    def __getitem__(self, key: str) -> Any:
        """Return the stated or the chosen value, or None while the setting is open."""
        return self.stated[key] if key in self.stated else self.chosen.get(key)

    def shape(self, vocab_size: int, **changes: Any) -> Architecture:
        """Return the network that the settings so far describe, with these changes.

        Its context length is a placeholder, since the context is chosen after the network.
        """
        values = {entry.name: self[f"model.{entry.name}"] for entry in fields(Architecture)}
        values |= {"vocab_size": vocab_size, "context_length": 1} | changes
        return Architecture(**{name: value for name, value in values.items() if value is not None})

    @property
    def tokens_per_step(self) -> int:
        return self["data.global_batch_size"] * self["data.context_length"]

    @property
    def accumulation(self) -> int:
        """The micro-batches in a step that the user has stated, or 1."""
        return self.stated.get("trainer.accumulate_grad_batches", 1)


def weights_of(shape: Architecture) -> int:
    """Count the weights that compute: those of the blocks and the head, and not the embedding."""
    return shape.n_layers * shape.block_weights + shape.vocab_size * shape.emb_dim


def step_flops(recipe: Recipe, shape: Architecture, with_overhead: bool) -> float:
    """Return what one training step costs, in FLOPs.

    The overhead is the optimizer's and the loop's time, as the FLOPs that it would buy. Its factors
    are fitted to timings.
    """
    tokens = recipe.tokens_per_step
    flops = tokens * shape.training_flops_per_token(recipe["data.context_length"])
    if not with_overhead:
        return flops
    sampled_share = recipe["model.sampled_softmax"]
    if sampled_share:  # the head scores the step's targets, and only that share of other tokens
        distinct_targets = 3 * tokens**0.73  # by Heaps' law
        other_tokens = max(0, shape.vocab_size - distinct_targets)
        flops -= 6 * tokens * shape.emb_dim * other_tokens * (1 - sampled_share)
    if recipe["model.optimizer"] == "muon":  # it orthogonalizes each layer's matrices
        flops += 240 * shape.n_layers * shape.emb_dim**3
    if recipe.counts_cpu_time:  # updating the embedding and the head takes time too
        flops += 1000 * shape.vocab_size * shape.emb_dim
    loop_flops = 1.5e8 * (1 + shape.n_layers / 2)
    return flops + loop_flops


def choose_text(
    recipe: Recipe,
    flops: float,
    text_bytes: float,
    is_bpe: bool,
    weights: float | None,
    sizes: Sequence[float] = (),
    affordable: float = math.inf,
) -> None:
    """Choose what must be settled before tokenizing: the split, the vocabulary and any sample.

    `weights` is how many weights the network is likely to have, which tells how much text the run
    can read. With None, no sample is taken. `sizes` are the bytes of each source, and `affordable`
    is how many bytes there is time to tokenize.
    """
    if not recipe["data.val_path"]:
        share = rounded(min(0.1, max(0.002, VALIDATION_BYTES / text_bytes)))
        why = f"about {size(share * text_bytes)} is enough to validate on" if share < 0.1 else ""
        recipe.choose("data.val_fraction", share, why)
    recipe.has_own_bpe = is_bpe and recipe.has_small_text
    if is_bpe:
        _choose_vocabulary(recipe, flops, text_bytes)
    if weights:
        trained_bytes = BYTES_PER_TOKEN * flops / (6 * weights)  # 6 FLOPs a weight and token
        _choose_sample(recipe, trained_bytes, sizes or [text_bytes], affordable)


def _choose_vocabulary(recipe: Recipe, flops: float, text_bytes: float) -> None:
    """Choose the largest vocabulary that both the compute and the text can bear."""
    by_compute = along(VOCABULARY, flops)
    if recipe.counts_cpu_time and recipe.has_small_text:  # a sampled softmax makes it cheaper
        by_compute = max(by_compute, min(SAMPLED_GROWTH * by_compute, MOST_SAMPLED_VOCABULARY))
    by_text = along(MOST_VOCABULARY, text_bytes)
    if by_text < by_compute:
        why = "a larger one would have rare tokens in this text"
    else:
        why = "a larger one would take too much of the compute"
    # It is rounded only a little, or the loss would jump between two nearly equal budgets.
    vocab_size = min(by_compute, by_text)
    unit = power_of_two(vocab_size / 8)
    recipe.choose("data.bpe_vocab_size", max(512, round(vocab_size / unit) * unit), why)


def _choose_sample(
    recipe: Recipe, trained_bytes: float, source_bytes: Sequence[float], affordable_bytes: float
) -> None:
    """Limit the bytes that are taken from each source, if one has far more than the run reads."""
    # More than the model will read, since the text may be denser or the machine quicker.
    limit_bytes = max(1.4 * trained_bytes, FEWEST_SAMPLED_BYTES)
    # One limit holds for all sources, so it must suit the largest share that any source has at any
    # time of the run. Without stated weights, the shares follow the sizes.
    mixtures = [recipe["data.weights"] or source_bytes]
    mixtures += (recipe["data.weight_changes"] or {}).values()
    limit_bytes *= max(max(weights) / sum(weights) for weights in mixtures)
    limit_bytes = min(limit_bytes, _limit_for_total(source_bytes, affordable_bytes))
    if max(source_bytes) > 1.5 * limit_bytes:  # a text that is only a little longer is taken whole
        why = "an even sample, since the run cannot read more, and tokenizing takes time"
        recipe.choose("data.max_train_bytes", int(rounded(limit_bytes)), why)


def _limit_for_total(source_bytes: Sequence[float], total_bytes: float) -> float:
    """Return the limit for each source at which they all add up to `total_bytes`.

    Short sources are taken whole, and the others share what is left.
    """
    limits = []  # if none is taken whole, if the shortest one is, and so on
    whole_bytes = 0.0
    for whole_count, size_bytes in enumerate(sorted(source_bytes)):
        limits.append((total_bytes - whole_bytes) / (len(source_bytes) - whole_count))
        whole_bytes += size_bytes
    # Taking a source whole raises the others' limit just when that source is below the limit.
    return max(limits)


def pretraining(
    recipe: Recipe,
    flops: float,
    text: TrainingText,
    processes: int = 1,
    with_overhead: bool = False,
) -> Architecture:
    """Choose the network, the batches, the length and the optimizer of a run from scratch.

    Return the network's shape. `with_overhead` also counts the optimizer's and the loop's time in a
    step's cost, as a budget of time must.
    """
    text_bytes, text_tokens, vocab_size = text
    scored_vocab_size = _choose_sampled_softmax(recipe, flops, vocab_size)
    # Where we have taken a sample, the text has more than enough, and does not limit the network.
    is_sampled = recipe["data.max_train_bytes"] and "data.max_train_bytes" not in recipe.stated
    limiting_bytes = _ENDLESS_BYTES if is_sampled else text_bytes
    _choose_network(recipe, flops, limiting_bytes, text_tokens, scored_vocab_size)

    # The context and the batch follow from a first estimate of the tokens that the run trains on.
    # A context of 64 stands in until then.
    flops_per_token = recipe.shape(scored_vocab_size).training_flops_per_token(64)
    most_epochs = recipe.stated.get("trainer.max_epochs") or MOST_EPOCHS
    estimated_tokens = min(flops / flops_per_token, most_epochs * text_tokens)
    _choose_windows(recipe, estimated_tokens, text_tokens, processes)

    shape = recipe.shape(vocab_size)
    recipe.choose("model.optimizer", "muon")
    flops_per_step = step_flops(recipe, shape, with_overhead)
    steps = choose_length(recipe, flops, flops_per_step, text_tokens, MOST_EPOCHS)
    trained_tokens = steps * recipe.tokens_per_step
    epochs = trained_tokens / text_tokens
    peak_lr = _choose_rates(recipe, trained_tokens, epochs)
    choose_schedule(recipe, peak_lr, warmup=0.03, floor=0.1)
    recipe.choose("averaging.last", 0.2)
    _choose_regularization(recipe, trained_tokens, epochs)
    return shape


def _choose_sampled_softmax(recipe: Recipe, flops: float, vocab_size: int) -> int:
    """Turn the sampled softmax on where it saves time.

    Return the vocabulary size by which to size the network. A sampled head costs only as much as a
    plain head of the usual size.
    """
    usual_size = along(VOCABULARY, flops)
    share = rounded(SAMPLED_SHARE * usual_size / vocab_size)
    if recipe.counts_cpu_time and recipe.has_own_bpe and share < 0.6:
        why = "the head scores a sample of the tokens, which saves time"
        is_on = recipe.choose("model.sampled_softmax", share, why)  # the user may have stated null
        if is_on:
            return min(vocab_size, round(usual_size))
    return vocab_size


def _choose_network(
    recipe: Recipe, flops: float, text_bytes: float, text_tokens: float, vocab_size: int
) -> None:
    """Choose the width, the depth and the heads that come nearest to the best number of weights."""
    is_modern = recipe.choose("model.architecture", "modern") == "modern"
    recipe.choose("model.qk_norm", is_modern)
    recipe.choose("model.zero_init_outputs", True)
    target_weights, why = _best_weights(recipe, flops, text_bytes, text_tokens)

    def distance_from_target(width: int) -> float:
        shape = recipe.shape(vocab_size, **_sizes_for(recipe, width))
        return abs(math.log(weights_of(shape) / target_weights))

    # A head's size must be even, so stated heads allow only the multiples of this.
    unit = 2 * (recipe.stated.get("model.n_heads") or recipe.stated.get("model.n_kv_heads") or 1)
    widths = [math.ceil(width / unit) * unit for width in WIDTHS]
    best_width = recipe.stated.get("model.emb_dim") or min(widths, key=distance_from_target)
    sizes = _sizes_for(recipe, best_width)
    why += f" about {brief(target_weights)} parameters, besides the embedding"
    recipe.choose("model.emb_dim", sizes["emb_dim"], why)
    recipe.choose("model.n_layers", sizes["n_layers"], "depth grows with the width")
    recipe.choose("model.n_heads", sizes["n_heads"])


def _best_weights(
    recipe: Recipe, flops: float, text_bytes: float, text_tokens: float
) -> tuple[float, str]:
    """Return how many weights the network should have, and what decides that.

    The words begin the reason that is printed beside `model.emb_dim`.
    """
    keys_of_length = ("trainer.max_steps", "data.context_length", "data.batch_size")
    if all(recipe.stated.get(key) for key in keys_of_length):  # only the size is left to fit
        tokens = math.prod(recipe.stated[key] for key in keys_of_length)
        return flops / FLOPS_PER_WEIGHT / tokens, "this compute trains best"
    # Compute that would only add epochs goes into a larger model.
    for_usual_epochs = flops / (FLOPS_PER_WEIGHT * 0.85 * USUAL_EPOCHS * text_tokens)
    by_compute = max(along(PARAMETERS, flops), for_usual_epochs)
    by_text = along(MOST_PARAMETERS, text_bytes)
    if by_text < by_compute:
        return by_text, "this text supports"
    return by_compute, "this compute trains best"


def _sizes_for(recipe: Recipe, width: int) -> dict[str, int]:
    """Return the layers and the heads that go with this width, or the stated ones."""
    extra_layers = 1.05 if width < 512 else 0  # a narrow network does better with one more
    layers = recipe.stated.get("model.n_layers") or round(width / 64 + extra_layers)
    heads = recipe.stated.get("model.n_heads") or _heads_for(recipe, width)
    return {"emb_dim": width, "n_layers": max(1, layers), "n_heads": heads}


def _heads_for(recipe: Recipe, width: int) -> int:
    """Return the number of heads whose size comes nearest to the usual one for this width."""
    if recipe["model.head_dim"]:
        head_dim = recipe["model.head_dim"]
    elif width < 128:
        head_dim = 32
    elif width < 768:
        head_dim = 64
    else:
        head_dim = 128
    # The number must be a multiple of the key and value heads, and give heads of an even size.
    kv_heads = recipe.stated.get("model.n_kv_heads") or 1
    counts = [count for count in range(kv_heads, width + 1, kv_heads) if width % (2 * count) == 0]
    return min(counts, key=lambda count: abs(width / count - head_dim), default=kv_heads)


def _choose_windows(recipe: Recipe, tokens: float, text_tokens: int, processes: int) -> None:
    """Choose the context, and the sequences in a step, for a run of about this many tokens."""
    # However short the text is, it should hold about eight windows.
    context: Any = min(power_of_two(along(CONTEXT, tokens)), power_of_two(text_tokens / 8))
    context = min(max(context, 16), recipe["model.max_context_length"] or math.inf)
    why = "a longer context would pay off only in a longer run"
    context = recipe.choose("data.context_length", context, why)

    stated_steps = recipe.stated.get("trainer.max_steps")
    stated_batch_size = recipe.stated.get("data.batch_size")
    if stated_batch_size:
        windows = stated_batch_size * processes
        why = "follows from data.batch_size"
    else:
        usual_tokens = max(512, along(BATCH_TOKENS, tokens))
        # With the steps stated, only a step's size is left to use up the tokens.
        step_tokens = tokens / stated_steps if stated_steps else usual_tokens
        windows_per_process = max(1, round(step_tokens / context / processes))
        if windows_per_process >= 32 and not stated_steps:
            windows_per_process = power_of_two(windows_per_process)
        windows = processes * windows_per_process
        why = f"{windows * context:,} tokens a step, since longer runs gain from larger steps"
    recipe.choose("data.global_batch_size", windows * recipe.accumulation, why)


def choose_length(
    recipe: Recipe, flops: float, flops_per_step: float, text_tokens: int, most_epochs: float
) -> int:
    """Choose as many steps as the FLOPs pay for, up to `most_epochs`. Return the run's steps.

    The steps of `most_epochs` are also noted in `recipe.most_steps`, so that a run which is
    lengthened to use its time stays within them.
    """
    recipe.most_steps = max(FEWEST_STEPS, round(most_epochs * text_tokens / recipe.tokens_per_step))
    steps = max(1, round(flops / flops_per_step))
    why = "as many as fit"
    stated_epochs = recipe.stated.get("trainer.max_epochs")
    if stated_epochs:
        steps = math.ceil(stated_epochs * text_tokens / recipe.tokens_per_step)
        why = "trainer.max_epochs"
    elif steps > recipe.most_steps:
        steps = recipe.most_steps
        why = f"{most_epochs} epochs, the most that the rules allow"
    return recipe.choose("trainer.max_steps", steps, why)


def _choose_rates(recipe: Recipe, tokens: float, epochs: float) -> float:
    """Choose the learning rates and Muon's momentum, for a run on this many tokens.

    Return the peak learning rate.
    """
    if recipe["model.optimizer"] == "muon":
        is_long = tokens / recipe.tokens_per_step > 400  # steps
        recipe.choose("model.muon_momentum", 0.95 if is_long else 0.85)
        recipe.choose("model.muon_momentum_warmup", 0.3 if is_long else 0)
        head_lr = along(HEAD_LR, max(tokens, 1e5)) * along(HEAD_LR_BY_EPOCHS, max(1.0, epochs))
        recipe.choose("model.head_lr", rounded(head_lr), "lower for longer runs and repeated text")
        recipe.choose("model.embedding_lr", 0.1 if epochs < 2 and tokens < 1e8 else 0.05)
        peak_lr = along(MUON_LR, max(tokens, 1e5))
    else:
        peak_lr = 0.4 / recipe["model.emb_dim"]  # AdamW's best rate falls with the width
    return recipe.choose("model.peak_lr", rounded(peak_lr), "a shorter run can take a higher one")


def choose_schedule(recipe: Recipe, peak_lr: float, warmup: float, floor: float) -> None:
    """Choose the schedule. `warmup` is a share of the steps, and `floor` of the peak rate."""
    schedule = recipe.choose("model.schedule", "wsd")
    if schedule == "wsd":
        recipe.choose("model.cooldown_fraction", 0.8)
    if schedule in ("wsd", "cosine"):
        recipe.choose("model.min_lr", rounded(floor * peak_lr))
    if isinstance(schedule, str):  # a scheduler's class does its own warmup
        # The warmup's share may come to less than a step. The int 1 then means one step.
        is_under_a_step = 2 < recipe["trainer.max_steps"] < 1 / warmup
        recipe.choose("model.warmup", 1 if is_under_a_step else warmup)
    recipe.choose("early_stopping.patience", None)  # the decay is to reach its end


def _choose_regularization(recipe: Recipe, tokens: float, epochs: float) -> None:
    """Choose BPE dropout, weight decay and dropout, which all grow with the epochs."""
    stale_epochs = epochs  # what the repeats count as, towards the weight decay
    if recipe.has_own_bpe and epochs > 0.8:
        share = rounded(along(BPE_DROPOUT, epochs))
        is_on = recipe.choose("data.bpe_dropout", share, "repeated text is cut into other tokens")
        if is_on:  # the user may have stated 0
            stale_epochs *= FRESH_BY_BPE_DROPOUT

    if isinstance(recipe["model.optimizer"], str):  # an optimizer's class has its own arguments
        recipe.choose("model.betas", (0.8, 0.95))
        decay = along(WEIGHT_DECAY, stale_epochs)
        if recipe["model.optimizer"] == "muon":
            # The decay at which the weights remember one epoch, phased in over the first epochs.
            forgetting = epochs / (recipe["model.peak_lr"] * tokens / recipe.tokens_per_step)
            forgetting *= min(1, epochs / FORGETTING_FROM_EPOCHS) ** 2
            decay = max(decay, min(forgetting, max(WEIGHT_DECAY.values())))
        if epochs > 1:
            why = f"the text is read {epochs:,.1f} times, and each repeat calls for more"
        else:
            why = "little, since no text is read twice"
        recipe.choose("model.weight_decay", rounded(decay), why)

    why = f"weight decay alone does better, up to about {USUAL_EPOCHS} epochs"
    recipe.choose("model.dropout", 0.1 if epochs > 1.2 * USUAL_EPOCHS else 0.0, why)
