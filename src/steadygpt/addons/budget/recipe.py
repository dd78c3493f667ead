"""The rules that turn an amount of compute and an amount of text into a recipe.

Each curve passes through a few points, and is a straight line between them on log scales. The small
points are fitted to `python -m benchmarks rules`. The large ones are nanochat's at depth 12 and
beyond, and for repeated text those of qlabs-eng/slowrun.
"""

import math
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from itertools import accumulate
from typing import Any

from steadygpt.model.architecture import Architecture
from steadygpt.support.display import brief, size

Curve = dict[float, float]

MEASURED_UP_TO_FLOPS = 1e13
# By the run's FLOPs. The last two points are 12 tokens for each parameter.
PARAMETERS: Curve = {6e11: 1.9e5, 9e12: 6.5e5, 8.7e17: 1.1e8, 8.7e19: 1.1e9}
VOCABULARY: Curve = {1e10: 1500, 6e11: 2700, 9e12: 4500, 8.7e17: 32768, 8.7e19: 32768}
# With a sampled softmax, the vocabulary is this many times the curve's, up to a limit.
SAMPLED_GROWTH, MOST_SAMPLED_VOCABULARY = 3, 12288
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
# Beyond the first, a larger model gains more, until it is as large as the text can bear.
USUAL_EPOCHS, MOST_EPOCHS = 13, 26

BYTES_PER_TOKEN = 3  # a guess, until the text has been tokenized
VALIDATION_BYTES = 200_000
FEWEST_SAMPLED_BYTES = 1.5e6
FEWEST_STEPS = 10


def along(curve: Curve, x: float) -> float:
    """Beyond its ends, a curve keeps its slope."""
    xs = sorted(curve)
    place = min(max(bisect(xs, x), 1), len(xs) - 1)
    low, high = xs[place - 1], xs[place]
    return curve[low] * (curve[high] / curve[low]) ** (math.log(x / low) / math.log(high / low))


def power_of_two(x: float) -> int:
    return 2 ** max(0, round(math.log2(x)))


def rounded(x: float) -> float:
    return float(f"{x:.2g}")


@dataclass
class Recipe:
    """What the user has stated is kept, and each later choice is fitted around it."""

    stated: dict[str, Any]
    chosen: dict[str, Any] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)  # for the choices that are printed
    remarks: list[str] = field(default_factory=list)
    was_cached: bool = True  # the text, before the planner measured it
    may_sample: bool = False  # use a sampled softmax: on a CPU, where the budget is a time
    has_small_text: bool = True  # the add-on, which brings that and BPE dropout
    has_own_bpe: bool = False
    most_steps: int = 0  # beyond which the text has nothing more to give

    def choose(self, key: str, value: Any, reason: str = "") -> Any:
        if key in self.chosen:  # the text has settled it
            return self[key]
        if key not in self.stated:
            self.chosen[key] = value
        if reason:
            self.reasons[key] = "as stated" if key in self.stated else reason
        return self[key]

    def __getitem__(self, key: str) -> Any:
        return self.stated[key] if key in self.stated else self.chosen.get(key)

    def shape(self, vocab_size: int, **changes: Any) -> Architecture:
        values = {each.name: self[f"model.{each.name}"] for each in fields(Architecture)}
        values |= {"vocab_size": vocab_size, "context_length": 1} | changes
        return Architecture(**{name: value for name, value in values.items() if value is not None})

    @property
    def tokens_per_step(self) -> int:
        return self["data.global_batch_size"] * self["data.context_length"]


def weights_of(shape: Architecture) -> int:
    """Those that compute: the blocks and the head."""
    return shape.n_layers * shape.block_weights + shape.vocab_size * shape.emb_dim


def step_flops(recipe: Recipe, shape: Architecture, with_overhead: bool) -> float:
    """The overhead is the optimizer's and the loop's time, as the FLOPs that it would buy."""
    tokens = recipe.tokens_per_step
    flops = tokens * shape.training_flops_per_token(recipe["data.context_length"])
    if not with_overhead:
        return flops
    if share := recipe["model.sampled_softmax"]:
        others = max(0, shape.vocab_size - 3 * tokens**0.73)  # Heaps' law, for the step's targets
        flops -= 6 * tokens * shape.emb_dim * others * (1 - share)
    muon = 240 * shape.n_layers * shape.emb_dim**3 * (recipe["model.optimizer"] == "muon")
    # On a CPU, updating the embedding and the head takes time too.
    tables = 1000 * shape.vocab_size * shape.emb_dim * recipe.may_sample
    return flops + muon + tables + 1.5e8 * (1 + shape.n_layers / 2)


def choose_text(
    recipe: Recipe,
    flops: float,
    text_bytes: float,
    is_bpe: bool,
    weights: float | None,
    sizes: Sequence[float] = (),
    affordable: float = math.inf,
) -> None:
    """What must be settled before the text is tokenized. Without `weights`, all of it is.

    `sizes` are the bytes of each source of a mixture, and `affordable` those that there is time
    to tokenize.
    """
    if not recipe["data.val_path"]:
        share = rounded(min(0.1, max(0.002, VALIDATION_BYTES / text_bytes)))
        why = f"about {size(share * text_bytes)} is enough to validate on" if share < 0.1 else ""
        recipe.choose("data.val_fraction", share, why)
    read = BYTES_PER_TOKEN * flops / (6 * weights) if weights else math.inf
    recipe.has_own_bpe = is_bpe and recipe.has_small_text
    if is_bpe:
        by_compute, by_text = along(VOCABULARY, flops), along(MOST_VOCABULARY, text_bytes)
        if recipe.may_sample and recipe.has_small_text:
            by_compute = max(by_compute, min(SAMPLED_GROWTH * by_compute, MOST_SAMPLED_VOCABULARY))
        why = "a larger one would have rare tokens in this text"
        why = why if by_text < by_compute else "a larger one would take too much of the compute"
        # In small steps, or the loss would jump between two budgets that are nearly the same.
        tokens = min(by_compute, by_text)
        unit = power_of_two(tokens / 8)
        recipe.choose("data.bpe_vocab_size", max(512, round(tokens / unit) * unit), why)
    # More than the model can read, since the text may be denser or the machine quicker.
    readable = max(1.4 * read, FEWEST_SAMPLED_BYTES)
    sizes = sizes or [text_bytes]
    # The limit is the same for each source, so it is what the one that is read the most needs.
    phases = [recipe["data.weights"] or sizes, *(recipe["data.weight_changes"] or {}).values()]
    readable *= max(max(phase) / sum(phase) for phase in phases)
    # Short sources are taken whole, and the others share what is left.
    short = accumulate([0.0, *sorted(sizes)[:-1]])
    readable = min(readable, max((affordable - s) / (len(sizes) - n) for n, s in enumerate(short)))
    if weights and max(sizes) > 1.5 * readable:
        why = "an even sample, since the run cannot read more, and tokenizing takes time"
        recipe.choose("data.max_train_bytes", int(rounded(readable)), why)


def choose_sampling(recipe: Recipe, flops: float, vocab_size: int) -> int:
    """Returns the size of a vocabulary that would cost as much without sampling."""
    usual = along(VOCABULARY, flops)
    share = rounded(SAMPLED_SHARE * usual / vocab_size)
    if recipe.may_sample and recipe.has_own_bpe and share < 0.6:
        why = "the head scores a sample of the tokens, which saves time"
        if recipe.choose("model.sampled_softmax", share, why):
            return min(vocab_size, round(usual))
    return vocab_size


def choose_network(
    recipe: Recipe, flops: float, text_bytes: float, text_tokens: float, vocab_size: int
) -> Architecture:
    is_modern = recipe.choose("model.architecture", "modern") == "modern"
    recipe.choose("model.qk_norm", is_modern)
    recipe.choose("model.zero_init_outputs", True)
    by_compute, by_text = along(PARAMETERS, flops), along(MOST_PARAMETERS, text_bytes)
    # Compute that would only add epochs goes into a larger model.
    by_compute = max(by_compute, flops / (7 * 0.85 * USUAL_EPOCHS * text_tokens))
    target = min(by_compute, by_text)
    sizes_of_run = [recipe.stated.get(f"data.{name}") for name in ("context_length", "batch_size")]
    if all(lengths := [recipe.stated.get("trainer.max_steps"), *sizes_of_run]):
        target = by_compute = by_text = (
            flops / 7 / math.prod(filter(None, lengths))
        )  # all that is left to fit

    def sizes(width: int) -> dict[str, int]:
        layers = recipe.stated.get("model.n_layers") or round(width / 64 + 1.05 * (width < 512))
        head = recipe["model.head_dim"] or (32 if width < 128 else 64 if width < 768 else 128)
        group = recipe.stated.get("model.n_kv_heads") or 1
        counts = [n for n in range(group, width + 1, group) if width % (2 * n) == 0] or [group]
        heads = recipe.stated.get("model.n_heads") or min(
            counts, key=lambda n: abs(width / n - head)
        )
        return {"emb_dim": width, "n_layers": max(1, layers), "n_heads": heads}

    def distance(width: int) -> float:
        return abs(math.log(weights_of(recipe.shape(vocab_size, **sizes(width))) / target))

    unit = 2 * (recipe.stated.get("model.n_heads") or recipe.stated.get("model.n_kv_heads") or 1)
    usual = [32, 48, 64, 80, 96, 112, 128, 160, *range(192, 768, 64), *range(768, 8193, 128)]
    widths = [-(-width // unit) * unit for width in usual]
    best = sizes(recipe.stated.get("model.emb_dim") or min(widths, key=distance))
    why = "this text supports" if by_text < by_compute else "this compute trains best"
    why += f" about {brief(target)} parameters, besides the embedding"
    recipe.choose("model.emb_dim", best["emb_dim"], why)
    recipe.choose("model.n_layers", best["n_layers"], "depth grows with the width")
    recipe.choose("model.n_heads", best["n_heads"])
    return recipe.shape(vocab_size)


def choose_windows(recipe: Recipe, tokens: float, text_tokens: int, processes: int) -> None:
    """For a run that will train on about `tokens`."""
    context: Any = min(power_of_two(along(CONTEXT, tokens)), power_of_two(text_tokens / 8))
    context = min(max(context, 16), recipe["model.max_context_length"] or math.inf)
    why = "a longer context would pay off only in a longer run"
    context = recipe.choose("data.context_length", context, why)
    wanted = max(512, along(BATCH_TOKENS, tokens))
    if steps := recipe.stated.get("trainer.max_steps"):
        wanted = tokens / steps
    if per_process := recipe.stated.get("data.batch_size"):
        windows, why = per_process * processes, "follows from data.batch_size"
    else:
        windows = max(1, round(wanted / context / processes))
        windows = processes * (windows if windows < 32 or steps else power_of_two(windows))
        why = f"{windows * context:,} tokens a step, since longer runs gain from larger steps"
    accumulation = recipe.stated.get("trainer.accumulate_grad_batches", 1)
    recipe.choose("data.global_batch_size", windows * accumulation, why)


def choose_optimizer(recipe: Recipe, tokens: float, epochs: float) -> None:
    is_muon = recipe.choose("model.optimizer", "muon") == "muon"
    if is_muon:
        is_long = tokens / recipe.tokens_per_step > 400
        recipe.choose("model.muon_momentum", 0.95 if is_long else 0.85)
        recipe.choose("model.muon_momentum_warmup", 0.3 if is_long else 0)
        head_lr = along(HEAD_LR, max(tokens, 1e5)) * along(HEAD_LR_BY_EPOCHS, max(1.0, epochs))
        recipe.choose("model.head_lr", rounded(head_lr), "lower for longer runs and repeated text")
        recipe.choose("model.embedding_lr", 0.1 if epochs < 2 and tokens < 1e8 else 0.05)
    rate = along(MUON_LR, max(tokens, 1e5)) if is_muon else 0.4 / recipe["model.emb_dim"]
    rate = recipe.choose("model.peak_lr", rounded(rate), "a shorter run can take a higher one")
    choose_schedule(recipe, rate, warmup=0.03, floor=0.1)
    recipe.choose("averaging.last", 0.2)
    stale = epochs
    if recipe.has_own_bpe and epochs > 0.8:
        share = rounded(along(BPE_DROPOUT, epochs))
        if recipe.choose("data.bpe_dropout", share, "repeated text is cut into other tokens"):
            stale *= FRESH_BY_BPE_DROPOUT
    if isinstance(recipe["model.optimizer"], str):
        recipe.choose("model.betas", (0.8, 0.95))
        why = f"the text is read {epochs:,.1f} times, and each repeat calls for more"
        why = why if epochs > 1 else "little, since no text is read twice"
        decay = along(WEIGHT_DECAY, stale)
        if is_muon:
            forgetting = epochs / (rate * tokens / recipe.tokens_per_step)
            forgetting *= min(1, epochs / FORGETTING_FROM_EPOCHS) ** 2
            decay = max(decay, min(forgetting, max(WEIGHT_DECAY.values())))
        recipe.choose("model.weight_decay", rounded(decay), why)
    why = f"weight decay alone does better, up to about {USUAL_EPOCHS} epochs"
    recipe.choose("model.dropout", 0.1 if epochs > 1.2 * USUAL_EPOCHS else 0.0, why)


def choose_schedule(recipe: Recipe, rate: float, warmup: float, floor: float) -> None:
    if (schedule := recipe.choose("model.schedule", "wsd")) == "wsd":
        recipe.choose("model.cooldown_fraction", 0.8)
    if schedule in ("wsd", "cosine"):
        recipe.choose("model.min_lr", rounded(floor * rate))
    if isinstance(schedule, str):
        steps = recipe["trainer.max_steps"]
        recipe.choose("model.warmup", 1 if 2 < steps < 1 / warmup else warmup)  # at least a step
    recipe.choose("early_stopping.patience", None)


def choose_length(
    recipe: Recipe, flops: float, per_step: float, text_tokens: int, most_epochs: float
) -> int:
    recipe.most_steps = max(FEWEST_STEPS, round(most_epochs * text_tokens / recipe.tokens_per_step))
    steps = max(1, round(flops / per_step))
    why = "as many as fit"
    if epochs := recipe.stated.get("trainer.max_epochs"):
        steps = math.ceil(epochs * text_tokens / recipe.tokens_per_step)
        why = "trainer.max_epochs"
    elif steps > recipe.most_steps:
        steps = recipe.most_steps
        why = f"{most_epochs} epochs, the most that the rules allow"
    return recipe.choose("trainer.max_steps", steps, why)


def pretraining(
    recipe: Recipe,
    flops: float,
    text: tuple[int, int, int],
    processes: int = 1,
    with_overhead: bool = False,
) -> Architecture:
    """`text` is the training set's bytes and tokens, and the vocabulary's size."""
    text_bytes, text_tokens, vocab_size = text
    is_sampled = recipe["data.max_train_bytes"] and "data.max_train_bytes" not in recipe.stated
    scored = choose_sampling(recipe, flops, vocab_size)
    shape = choose_network(recipe, flops, 1e30 if is_sampled else text_bytes, text_tokens, scored)
    epochs = recipe.stated.get("trainer.max_epochs") or MOST_EPOCHS
    tokens = min(flops / shape.training_flops_per_token(64), epochs * text_tokens)
    shape = recipe.shape(vocab_size)
    choose_windows(recipe, tokens, text_tokens, processes)
    recipe.choose("model.optimizer", "muon")
    per_step = step_flops(recipe, shape, with_overhead)
    tokens = (
        choose_length(recipe, flops, per_step, text_tokens, MOST_EPOCHS) * recipe.tokens_per_step
    )
    choose_optimizer(recipe, tokens, tokens / text_tokens)
    return shape


# From trials of SmolLM2-135M on English, German and Russian: a third epoch overfits, a shorter
# context scores far worse, and at 512 tokens a step twice this rate undoes the gain.
FINE_TUNING_EPOCHS, FINE_TUNING_STEPS, FINE_TUNING_CONTEXT = 2, 50, 512
RATE_TIMES_WIDTH, MOST_RATE_TIMES_WIDTH = 0.035, 0.08  # it grows with the root of a step's tokens
LORA_EPOCHS, LORA_RATE_TIMES_WIDTH = 3, 0.8  # by custom


def fine_tuning(
    recipe: Recipe,
    flops: float,
    shape: Architecture,
    text_tokens: int,
    processes: int = 1,
    with_overhead: bool = False,
) -> Architecture:
    """AdamW at a low rate, for a few epochs."""
    epochs = LORA_EPOCHS if recipe["model.lora_rank"] else FINE_TUNING_EPOCHS
    tokens = min(flops / shape.training_flops_per_token(256), epochs * text_tokens)
    per_step = max(tokens / FINE_TUNING_STEPS, min(FINE_TUNING_CONTEXT, tokens / FEWEST_STEPS))
    if steps := recipe.stated.get("trainer.max_steps"):
        per_step = tokens / steps
    per_step = min(max(per_step, 64), 2**16)
    # Not by the budget, so that all fine-tunes of a model on a text are scored in the same windows.
    by_text = max(64, FINE_TUNING_EPOCHS * text_tokens / FEWEST_STEPS)
    by_text = power_of_two(min(by_text, text_tokens / 4))
    context = min(shape.context_length, FINE_TUNING_CONTEXT, by_text)
    why = "as long as the model and the text allow"
    context = recipe.choose("data.context_length", context, why)
    windows = recipe.stated.get("data.batch_size") or max(1, round(per_step / context / processes))
    windows *= processes * recipe.stated.get("trainer.accumulate_grad_batches", 1)
    recipe.choose("data.global_batch_size", windows, f"{windows * context:,} tokens a step")
    recipe.choose("model.optimizer", "adamw")
    why = "low, so that the model keeps what it knows"
    growth = math.sqrt(recipe.tokens_per_step / FINE_TUNING_CONTEXT)
    rate = min(RATE_TIMES_WIDTH * growth, MOST_RATE_TIMES_WIDTH)
    if recipe["model.lora_rank"]:
        rate, why = LORA_RATE_TIMES_WIDTH, "LoRA takes about ten times the rate of whole weights"
    rate = recipe.choose("model.peak_lr", rounded(rate / shape.emb_dim), why)
    recipe.choose("model.weight_decay", 0.01, "little, so that the model keeps what it knows")
    per_step = step_flops(recipe, shape, with_overhead)
    choose_length(recipe, flops, per_step, text_tokens, epochs)
    choose_schedule(recipe, rate, warmup=0.1, floor=0.05)
    return shape
