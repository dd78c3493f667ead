"""The rules for tuning a trained model: AdamW at a low rate, for a few epochs.

The recipe holds the run's settings. Its `choose` sets one unless the user has stated it, and
returns the value that holds.
"""

import math
from dataclasses import replace

from steadygpt import seams
from steadygpt.addons.budget.recipe import Recipe
from steadygpt.addons.budget.rules import (
    FEWEST_STEPS,
    choose_length,
    choose_schedule,
    power_of_two,
    rounded,
    step_flops,
    weights_of,
)
from steadygpt.model.architecture import Architecture
from steadygpt.model.family import Family

# From trials of SmolLM2-135M on English, German and Russian: a third epoch overfits, a shorter
# context scores far worse, and at 512 tokens a step twice this rate undoes the gain.
FINE_TUNING_EPOCHS = 2
USUAL_STEPS = 50
USUAL_CONTEXT = 512
RATE_TIMES_WIDTH = 0.035  # at 512 tokens a step. It grows with the root of a step's tokens
MOST_RATE_TIMES_WIDTH = 0.08
# By custom.
LORA_EPOCHS = 3
LORA_RATE_TIMES_WIDTH = 0.8
LORA_RANK = 16
# From this size on, a model's checkpoints take seconds and gigabytes, and its steps are slow.
LARGE_MODEL_WEIGHTS = 5e7
# On a long run, adapters learn less than whole weights (Biderman et al., arXiv 2405.09673).
MOST_LORA_TOKENS = 250_000
# A user who states one of these means it for whole weights, and it would not suit adapters.
_KEYS_FOR_WHOLE_WEIGHTS = (
    "model.peak_lr",
    "model.embedding_lr",
    "model.head_lr",
    "model.optimizer",
)

TIMED_LAYERS = 2
FEWEST_STEP_TOKENS = 64
MOST_STEP_TOKENS = 2**16
USUAL_HEAD_SIZE = 64
WIDEST_MLP = 2**20  # the limit of `model.mlp_dim`


def similar_gpt(family: Family) -> Architecture:
    """Return a GPT with the sizes of a model of another family, like Gemma or Mamba.

    The rules can count FLOPs and memory only for a GPT. This one is never built: its MLP is just
    made wide enough for a block to have as many weights as the model's.
    """
    width = family.emb_dim
    heads = max(1, width // (2 * USUAL_HEAD_SIZE))  # half the usual, to leave weights for the MLP
    attention_weights = 4 * width * heads * USUAL_HEAD_SIZE  # query, key, value and output
    mlp_weights = family.block_weights - attention_weights
    mlp_dim = mlp_weights // (3 * width)  # a gated MLP has three matrices of width x mlp_dim
    return Architecture(
        architecture="modern",
        vocab_size=family.vocab_size,
        context_length=family.context_length,
        n_heads=heads,
        head_dim=USUAL_HEAD_SIZE,
        qk_norm=True,  # with it, heads * head_dim need not equal the width
        mlp_dim=min(max(1, mlp_dim), WIDEST_MLP),
        **family.as_settings(),
    )


def is_large(shape: Architecture) -> bool:
    return weights_of(shape) >= LARGE_MODEL_WEIGHTS


def slice_of(shape: Architecture) -> Architecture:
    """Return a part of a large model, which trains at the same FLOPs a second and is quick to time.

    It has a few of the layers, and the same share of the vocabulary. A small model is left whole.
    """
    if not is_large(shape) or shape.n_layers <= TIMED_LAYERS:
        return shape
    share = TIMED_LAYERS / shape.n_layers
    return replace(shape, n_layers=TIMED_LAYERS, vocab_size=math.ceil(share * shape.vocab_size))


def choose_lora(recipe: Recipe, flops: float, shape: Architecture, text_tokens: int) -> None:
    """Choose between LoRA and whole weights, for a large model. A small one is tuned whole."""
    if not seams.has_addon("lora") or not is_large(shape):
        return
    stated_keys = [key for key in _KEYS_FOR_WHOLE_WEIGHTS if recipe.stated.get(key)]
    if stated_keys:
        recipe.choose("model.lora_rank", None, f"whole weights, since {stated_keys[0]} is stated")
    elif _likely_tokens(recipe, flops, shape, text_tokens) > MOST_LORA_TOKENS:
        recipe.choose("model.lora_rank", None, "whole weights learn more in so long a run")
    else:
        why = "in a short run LoRA ends as well as whole weights, on far less disk"
        recipe.choose("model.lora_rank", LORA_RANK, why)


def _likely_tokens(recipe: Recipe, flops: float, shape: Architecture, text_tokens: int) -> float:
    """Estimate the tokens that the run will train on, before its steps are chosen."""
    placeholder_context = 256  # the real one is not chosen yet
    affordable_tokens = flops / shape.training_flops_per_token(placeholder_context)
    return min(affordable_tokens, most_epochs(recipe) * text_tokens)


def most_epochs(recipe: Recipe) -> float:
    """Return how often a fine-tune may read its text."""
    return LORA_EPOCHS if recipe["model.lora_rank"] else FINE_TUNING_EPOCHS


def fine_tuning(
    recipe: Recipe,
    flops: float,
    shape: Architecture,
    text_tokens: int,
    processes: int = 1,
    with_overhead: bool = False,
) -> None:
    """Choose the batches, the length and the optimizer for tuning a model of this shape.

    `with_overhead` also counts the optimizer's and the loop's time in a step's cost, as a budget of
    time must.
    """
    epochs = most_epochs(recipe)
    _choose_context(recipe, shape, text_tokens)
    _choose_step_size(recipe, _likely_tokens(recipe, flops, shape, text_tokens), processes)
    recipe.choose("model.optimizer", "adamw")
    peak_lr = _choose_rate(recipe, shape)
    recipe.choose("model.weight_decay", 0.01, "little, so that the model keeps what it knows")
    choose_length(recipe, flops, step_flops(recipe, shape, with_overhead), text_tokens, epochs)
    choose_schedule(recipe, peak_lr, warmup=0.1, floor=0.05)


def _choose_context(recipe: Recipe, shape: Architecture, text_tokens: int) -> None:
    """Choose the context length by the model and the text alone.

    The budget plays no part, so that fine-tunes with different budgets have comparable losses.
    """
    # A short text shortens the context, so that the run still has `FEWEST_STEPS` steps of one
    # sequence each (but not below 64 tokens for that), and the text holds four sequences.
    run_tokens = FINE_TUNING_EPOCHS * text_tokens
    context_for_fewest_steps = max(64, run_tokens / FEWEST_STEPS)
    context_for_four_sequences = text_tokens / 4
    context_by_text = power_of_two(min(context_for_fewest_steps, context_for_four_sequences))
    context = min(shape.context_length, USUAL_CONTEXT, context_by_text)
    recipe.choose("data.context_length", context, "as long as the model and the text allow")


def _choose_step_size(recipe: Recipe, tokens: float, processes: int) -> None:
    """Choose the sequences in a step, for a run of about this many tokens."""
    stated_steps = recipe.stated.get("trainer.max_steps")
    if stated_steps:
        step_tokens = tokens / stated_steps
    else:
        # Aim for `USUAL_STEPS` steps. If they would have under `USUAL_CONTEXT` tokens each, take
        # fewer and larger ones, but at least `FEWEST_STEPS`.
        smallest_useful_step = min(USUAL_CONTEXT, tokens / FEWEST_STEPS)
        step_tokens = max(tokens / USUAL_STEPS, smallest_useful_step)
    step_tokens = min(max(step_tokens, FEWEST_STEP_TOKENS), MOST_STEP_TOKENS)
    context = recipe["data.context_length"]
    fitted_batch_size = max(1, round(step_tokens / context / processes))
    batch_size = recipe.stated.get("data.batch_size") or fitted_batch_size
    sequences = batch_size * processes * recipe.accumulation
    recipe.choose("data.global_batch_size", sequences, "longer runs gain from larger steps")


def _choose_rate(recipe: Recipe, shape: Architecture) -> float:
    """Choose the peak learning rate, which falls with the width, and return it."""
    if recipe["model.lora_rank"]:
        rate_times_width = LORA_RATE_TIMES_WIDTH
        why = "LoRA takes about ten times the rate of whole weights"
    else:
        growth = math.sqrt(recipe.tokens_per_step / USUAL_CONTEXT)
        rate_times_width = min(RATE_TIMES_WIDTH * growth, MOST_RATE_TIMES_WIDTH)
        why = "low, so that the model keeps what it knows"
    return recipe.choose("model.peak_lr", rounded(rate_times_width / shape.emb_dim), why)
