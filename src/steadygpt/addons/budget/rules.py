"""The rules that turn an amount of compute and an amount of text into a recipe.

Each curve passes through a few points, and is a straight line between them on log scales. The small
points are fitted to `python -m benchmarks rules`. The large ones are nanochat's at depth 12 and
beyond, and for repeated text those of qlabs-eng/slowrun.

A recipe is a run's settings. A setting is stated if the user gave it, and chosen if a rule did. A
shape is a network's `Architecture`, a window is one training sequence. A sample is the part of a
large text that gets tokenized. `text_rules.py` chooses it, and all else that precedes tokenizing.
"""

import math
from bisect import bisect
from typing import Any, NamedTuple

from steadygpt.addons.budget.recipe import Recipe
from steadygpt.model.architecture import Architecture
from steadygpt.support.display import brief

Curve = dict[float, float]

MEASURED_UP_TO_FLOPS = 1e13
# By the run's FLOPs. The last two points are 12 tokens for each parameter.
PARAMETERS: Curve = {6e11: 1.9e5, 9e12: 6.5e5, 8.7e17: 1.1e8, 8.7e19: 1.1e9}
VOCABULARY: Curve = {1e10: 1500, 6e11: 2700, 9e12: 4500, 8.7e17: 32768, 8.7e19: 32768}
# With a sampled softmax, the vocabulary is this many times the curve's, up to the largest for which
# `model.related_tokens` is on by itself.
SAMPLED_GROWTH = 4
MOST_SAMPLED_VOCABULARY = 16384
SAMPLED_SHARE = 0.27  # the tokens that a step samples, as a share of the curve's vocabulary
# By the text's bytes: the most that it can bear.
MOST_VOCABULARY: Curve = {1e5: 2048, 1e6: 8192, 1e9: 65536}
MOST_PARAMETERS: Curve = {1e5: 7e5, 4e8: 1e9}
# By the tokens that the run trains on.
CONTEXT: Curve = {1e5: 16, 4e5: 56, 1.6e6: 128, 1.3e9: 2048, 1e10: 2048}
BATCH_TOKENS: Curve = {1e5: 768, 1.5e6: 2200, 1.3e9: 2**19, 1.3e10: 2**19 * 10**0.383}
MUON_LR: Curve = {1e5: 0.035, 1.6e6: 0.023, 1.3e9: 0.02, 1e10: 0.02}
HEAD_LR: Curve = {1e5: 0.026, 1.6e6: 0.011, 1.3e9: 0.006, 1e10: 0.006}
# By the epochs. BPE dropout cuts the text into other tokens each time that the text is read.
WEIGHT_DECAY: Curve = {0.5: 0.025, 1: 0.025, 4: 0.1, 7: 0.3, 10: 1.1, 13: 1.7, 21: 2.5, 42: 2.5}
BPE_DROPOUT: Curve = {1: 0.05, 3.6: 0.1, 9: 0.25, 13: 0.3, 26: 0.3}
HEAD_LR_BY_EPOCHS: Curve = {1: 1, 13: 0.41, 26: 0.22, 52: 0.2}  # a factor
# Beyond the usual epochs, a larger model gains more, until it is as large as the text can bear.
USUAL_EPOCHS = 13
MOST_EPOCHS = 26

BYTES_PER_TOKEN = 3  # a guess, until the text has been tokenized
FEWEST_STEPS = 10
_ENDLESS_BYTES = 1e30  # a text too large to limit anything
# To train a weight on a token. It is 6 for the weight itself, and about 1 more for attention.
FLOPS_PER_WEIGHT = 7
WIDTHS = (32, 48, 64, 80, 96, 112, 128, 160, *range(192, 768, 64), *range(768, 8193, 128))


def along(curve: Curve, x: float) -> float:
    """Return the curve's value at `x`. Beyond its ends, a curve keeps its slope."""
    points = sorted(curve)
    # Take the two points around `x`. For an `x` beyond either end, take the two at that end.
    upper_index = bisect(points, x)
    upper_index = min(max(upper_index, 1), len(points) - 1)
    lower_x = points[upper_index - 1]
    upper_x = points[upper_index]
    # Interpolate between the two on log scales.
    share_of_the_way = math.log(x / lower_x) / math.log(upper_x / lower_x)
    value_ratio = curve[upper_x] / curve[lower_x]
    return curve[lower_x] * value_ratio**share_of_the_way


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
    # A sampled softmax scores the step's target tokens, and only a share of the other tokens.
    sampled_share = recipe["model.sampled_softmax"]
    if sampled_share:
        distinct_targets = 3 * tokens**0.73  # Heaps' law, for the distinct tokens in a text
        other_tokens = max(0, shape.vocab_size - distinct_targets)
        flops_per_head_row = 6 * tokens * shape.emb_dim  # 6 FLOPs for each weight and token
        saved_flops = flops_per_head_row * other_tokens * (1 - sampled_share)
        flops -= saved_flops
    if recipe["model.optimizer"] == "muon":
        orthogonalizing_flops = 240 * shape.n_layers * shape.emb_dim**3
        flops += orthogonalizing_flops
    # Where our GPT trains from scratch on a CPU, updating the two large tables takes time too.
    if recipe.counts_cpu_time:
        embedding_and_head_update_flops = 1000 * shape.vocab_size * shape.emb_dim
        flops += embedding_and_head_update_flops
    training_loop_flops = 1.5e8 * (1 + shape.n_layers / 2)
    return flops + training_loop_flops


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
    # With a sampled softmax, the head costs only as much as one of this smaller vocabulary.
    effective_vocab_size = _choose_sampled_softmax(recipe, flops, vocab_size)
    # A rule caps the text only if it is more than the run can use. Its size is then no limit.
    rule_capped_text = (
        recipe["data.max_train_bytes"] and "data.max_train_bytes" not in recipe.stated
    )
    limiting_bytes = _ENDLESS_BYTES if rule_capped_text else text_bytes
    _choose_network(recipe, flops, limiting_bytes, text_tokens, effective_vocab_size)

    # The context and the batch follow from a first estimate of the tokens that the run trains on.
    placeholder_context = 64
    flops_per_token = recipe.shape(effective_vocab_size).training_flops_per_token(
        placeholder_context
    )
    affordable_tokens = flops / flops_per_token
    most_epochs = recipe.stated.get("trainer.max_epochs") or MOST_EPOCHS
    estimated_tokens = min(affordable_tokens, most_epochs * text_tokens)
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
    has_bpe_dropout = _choose_bpe_dropout(recipe, epochs, is_sample=bool(rule_capped_text))
    if isinstance(recipe["model.optimizer"], str):  # an optimizer's class has its own arguments
        recipe.choose("model.betas", (0.8, 0.95))
        _choose_weight_decay(recipe, trained_tokens, epochs, has_bpe_dropout)
    _choose_dropout(recipe, epochs)
    return shape


def _choose_sampled_softmax(recipe: Recipe, flops: float, vocab_size: int) -> int:
    """Turn the sampled softmax on where it saves time.

    Return the vocabulary size by which to size the network. A sampled head costs only as much as a
    plain head of the usual size.
    """
    usual_size = along(VOCABULARY, flops)  # for a run of this compute with a plain softmax
    sampled_tokens = SAMPLED_SHARE * usual_size
    share = rounded(sampled_tokens / vocab_size)
    saves_enough = share < 0.6
    # It pays only for a time budget on a CPU, and needs a BPE that the run learns itself.
    if recipe.counts_cpu_time and recipe.has_own_bpe and saves_enough:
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
    # `why` is the start of the printed reason, like "this text supports".
    target_weights, why = _best_weights(recipe, flops, text_bytes, text_tokens)

    def distance_from_target(width: int) -> float:
        shape = recipe.shape(vocab_size, **_sizes_for(recipe, width))
        return abs(math.log(weights_of(shape) / target_weights))

    # A head's size must be even, so the width is rounded up to a multiple of twice the heads.
    stated_heads = recipe.stated.get("model.n_heads") or recipe.stated.get("model.n_kv_heads")
    width_unit = 2 * (stated_heads or 1)
    widths = [math.ceil(width / width_unit) * width_unit for width in WIDTHS]
    best_width = recipe.stated.get("model.emb_dim") or min(widths, key=distance_from_target)
    sizes = _sizes_for(recipe, best_width)
    why += f" about {brief(target_weights)} parameters, besides the embedding"
    recipe.choose("model.emb_dim", sizes["emb_dim"], why)
    recipe.choose("model.n_layers", sizes["n_layers"], "depth grows with the width")
    recipe.choose("model.n_heads", sizes["n_heads"])


def _best_weights(
    recipe: Recipe, flops: float, text_bytes: float, text_tokens: float
) -> tuple[float, str]:
    """Return how many weights the network should have, and a phrase that says what decides that.

    The phrase, like "this text supports", begins the reason printed beside `model.emb_dim`.
    """
    keys_of_length = ("trainer.max_steps", "data.context_length", "data.batch_size")
    if all(recipe.stated.get(key) for key in keys_of_length):
        # The run's tokens are fixed, so the size follows from flops = k * weights * tokens.
        trained_tokens = math.prod(recipe.stated[key] for key in keys_of_length)
        return flops / FLOPS_PER_WEIGHT / trained_tokens, "this compute trains best"

    # On a short text, the curve's network would train for many epochs. The network is then made
    # large enough to use up the compute in a little under the usual epochs.
    usual_run_flops_per_weight = FLOPS_PER_WEIGHT * 0.85 * USUAL_EPOCHS * text_tokens
    weights_for_usual_epochs = flops / usual_run_flops_per_weight
    weights_by_compute = max(along(PARAMETERS, flops), weights_for_usual_epochs)
    weights_by_text = along(MOST_PARAMETERS, text_bytes)
    if weights_by_text < weights_by_compute:
        return weights_by_text, "this text supports"
    return weights_by_compute, "this compute trains best"


def _sizes_for(recipe: Recipe, width: int) -> dict[str, int]:
    """Return the layers and the heads that go with this width, or the stated ones."""
    width_per_layer = 64
    extra_layers = 1.05 if width < 512 else 0  # a narrow network does better with one more
    layers = recipe.stated.get("model.n_layers") or round(width / width_per_layer + extra_layers)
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
    """Choose the context and the batch size in windows (sequences), for a run of `tokens`."""
    context_by_run = power_of_two(along(CONTEXT, tokens))
    context_by_text = power_of_two(text_tokens / 8)  # a short text should still hold eight windows
    shortest_context = 16
    longest_context = recipe["model.max_context_length"] or math.inf
    context: Any = min(context_by_run, context_by_text)
    context = min(max(context, shortest_context), longest_context)
    why = "a longer context would pay off only in a longer run"
    context = recipe.choose("data.context_length", context, why)

    stated_steps = recipe.stated.get("trainer.max_steps")
    stated_batch_size = recipe.stated.get("data.batch_size")
    if stated_batch_size:
        windows = stated_batch_size * processes
        why = "follows from data.batch_size"
    else:
        usual_step_tokens = max(512, along(BATCH_TOKENS, tokens))
        # With the steps stated, only a step's size is left to use up the tokens.
        step_tokens = tokens / stated_steps if stated_steps else usual_step_tokens
        windows_per_process = max(1, round(step_tokens / context / processes))
        # Round a large batch, unless its exact size is needed to fill the stated steps.
        if windows_per_process >= 32 and not stated_steps:
            windows_per_process = power_of_two(windows_per_process)
        windows = processes * windows_per_process
        why = "longer runs gain from larger steps"
    recipe.choose("data.global_batch_size", windows * recipe.accumulation, why)


def choose_length(
    recipe: Recipe, flops: float, flops_per_step: float, text_tokens: int, most_epochs: float
) -> int:
    """Choose as many steps as the FLOPs pay for, up to `most_epochs`. Return the run's steps.

    The steps of `most_epochs` are also noted in `recipe.most_steps`, so that a run which is
    lengthened to use its time stays within them.
    """
    most_tokens = most_epochs * text_tokens
    recipe.most_steps = max(FEWEST_STEPS, round(most_tokens / recipe.tokens_per_step))
    steps = max(1, round(flops / flops_per_step))
    why = "as many as fit"
    stated_epochs = recipe.stated.get("trainer.max_epochs")
    if stated_epochs:
        stated_tokens = stated_epochs * text_tokens
        steps = math.ceil(stated_tokens / recipe.tokens_per_step)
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
        steps = tokens / recipe.tokens_per_step
        is_long = steps > 400
        recipe.choose("model.muon_momentum", 0.95 if is_long else 0.85)
        recipe.choose("model.muon_momentum_warmup", 0.3 if is_long else 0)
        # A run that is shorter than a curve's first point gets that point's rate.
        curve_tokens = max(tokens, 1e5)
        curve_epochs = max(1.0, epochs)
        head_lr = along(HEAD_LR, curve_tokens) * along(HEAD_LR_BY_EPOCHS, curve_epochs)
        recipe.choose("model.head_lr", rounded(head_lr), "lower for longer runs and repeated text")
        is_small_with_few_repeats = epochs < 2 and tokens < 1e8
        recipe.choose("model.embedding_lr", 0.1 if is_small_with_few_repeats else 0.05)
        peak_lr = along(MUON_LR, curve_tokens)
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
        # `model.warmup` takes a float as a share of the run, and an int as a number of steps. A run
        # so short that the share is under one step gets one step, if it has over two in all.
        run_steps_for_one_warmup_step = 1 / warmup
        is_under_a_step = 2 < recipe["trainer.max_steps"] < run_steps_for_one_warmup_step
        recipe.choose("model.warmup", 1 if is_under_a_step else warmup)
    recipe.choose("early_stopping.patience", None)  # so that the rate's decay is completed


def _choose_bpe_dropout(recipe: Recipe, epochs: float, is_sample: bool) -> bool:
    """Choose BPE dropout for a run that repeats its text. Return whether it is then on.

    BPE dropout cuts the text into other tokens each time, so the model overfits less on repeats.
    """
    # A large text's sample is sized for about one epoch, where BPE dropout adds 2% to the loss.
    fewest_epochs = 2 if is_sample else 0.8
    # It is available only for a BPE that the run learns itself.
    if not (recipe.has_own_bpe and epochs > fewest_epochs):
        return False
    rate = rounded(along(BPE_DROPOUT, epochs))
    rate = recipe.choose("data.bpe_dropout", rate, "repeated text is cut into other tokens")
    return bool(rate)  # the user may have stated 0


def _choose_weight_decay(
    recipe: Recipe, trained_tokens: float, epochs: float, has_bpe_dropout: bool
) -> None:
    """Choose the weight decay. The more often the run reads its text, the more decay it needs."""
    # With BPE dropout no epoch repeats the tokens exactly, so each counts as 0.8 of an epoch.
    effective_epochs = epochs * 0.8 if has_bpe_dropout else epochs
    decay = along(WEIGHT_DECAY, effective_epochs)
    if recipe["model.optimizer"] == "muon":
        decay = max(decay, _least_muon_decay(recipe, trained_tokens, epochs))
    if epochs > 1:
        why = f"the text is read {epochs:,.1f} times, and each repeat calls for more"
    else:
        why = "little, since no text is read twice"
    recipe.choose("model.weight_decay", rounded(decay), why)


def _least_muon_decay(recipe: Recipe, trained_tokens: float, epochs: float) -> float:
    """Return the weight decay at which an update fades from the weights in about one epoch.

    Each step shrinks the weights by lr * decay, so an update lasts about 1 / (lr * decay) steps.
    An epoch has steps / epochs steps. The two are equal at decay = epochs / (lr * steps).

    Where an epoch has few steps, this is more than the `WEIGHT_DECAY` curve gives.
    """
    lr_times_steps = recipe["model.peak_lr"] * trained_tokens / recipe.tokens_per_step
    one_epoch_decay = epochs / lr_times_steps
    # A run of few epochs overfits less, and gets only a share of that decay.
    full_from_epochs = 6
    share = min(1, epochs / full_from_epochs) ** 2
    highest_on_curve = max(WEIGHT_DECAY.values())
    return min(one_epoch_decay * share, highest_on_curve)


def _choose_dropout(recipe: Recipe, epochs: float) -> None:
    """Turn the network's dropout on only for a run that goes well past the usual epochs."""
    has_many_epochs = epochs > 1.2 * USUAL_EPOCHS
    why = f"weight decay alone does better, up to about {USUAL_EPOCHS} epochs"
    recipe.choose("model.dropout", 0.1 if has_many_epochs else 0.0, why)
