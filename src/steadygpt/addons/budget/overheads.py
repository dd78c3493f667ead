"""What a run does besides training: validating, saving and the verdict, and how much of each.

The verdict judges the model once training has ended. The recipe holds the run's settings, stated or
chosen, and a shape holds the network's sizes. A window is one sequence, and `flops` are those that
the run has for training.
"""

import math

from steadygpt import seams
from steadygpt.addons.budget import rules, text_rules
from steadygpt.addons.budget.budget import Budget
from steadygpt.addons.budget.budget_text import HeldOut
from steadygpt.addons.budget.fine_tuning import is_large
from steadygpt.addons.budget.machine import Machine
from steadygpt.addons.budget.recipe import Recipe
from steadygpt.model.architecture import Architecture
from steadygpt.support import display

WRITING_SECONDS_PER_WEIGHT = 2.2e-8  # to write a sample on a CPU
SAVING_SECONDS_PER_WEIGHT = 2.6e-8  # with its optimizer's state
LORA_SAVING_SECONDS_PER_WEIGHT = 5e-9  # most of it for the checkpoint's probe of the logits
FROZEN_SAVING_SECONDS_PER_WEIGHT = 1.5e-8  # for the one copy of the base that LoRA's run keeps
LOADING_SECONDS_PER_WEIGHT = 2e-8  # to read and check a base model, and for its slow first step
MOST_SAVING_SHARE = 0.05  # of the time between two saves
# The share of the budget that a kill may cost, and the bounds of that time.
UNSAVED_SHARE = 1 / 8
FEWEST_UNSAVED_SECONDS = 10.0
MOST_UNSAVED_SECONDS = 600.0

VALIDATING_SHARE = 0.04  # of the budget
MOST_VALIDATIONS = 10
FIXED_VALIDATION_FLOPS = 1e10  # what one is taken to cost on top, however small the network
# A fine-tune is scored before and after. Where one validation would take over this share of the
# budget, it scores a fixed start of the held-out text. The speeds that decide this are nominal, so
# that two fine-tunes score the same tokens however busy the machine is.
LONGEST_VALIDATION_SHARE = 0.08
SHORT_VALIDATION_TOKENS = 2048
NOMINAL_FLOPS_PER_SECOND = {"cpu": 1e11, "gpu": 1e13}
SCORING_IN_FP32 = 2.0  # how much slower that is, on a CPU that trains in bf16
SOFTMAX_FLOPS = 60  # what a logit's softmax is worth on a CPU


def saving_seconds(recipe: Recipe, shape: Architecture) -> float:
    """Return the time that one checkpoint takes. With LoRA, it holds next to no weights."""
    if recipe["model.lora_rank"]:
        return LORA_SAVING_SECONDS_PER_WEIGHT * rules.weights_of(shape)
    return SAVING_SECONDS_PER_WEIGHT * rules.weights_of(shape)


def loading_seconds(recipe: Recipe, shape: Architecture) -> float:
    """Return the time that a fine-tune needs once: to load its base, and with LoRA to store it."""
    seconds_per_weight = LOADING_SECONDS_PER_WEIGHT
    if recipe["model.lora_rank"]:
        seconds_per_weight += FROZEN_SAVING_SECONDS_PER_WEIGHT
    return seconds_per_weight * rules.weights_of(shape)


def choose_kept_checkpoints(recipe: Recipe, shape: Architecture) -> None:
    """Keep only the best weights beside `last.ckpt`, where a fine-tune's checkpoints are large."""
    if recipe["model.lora_rank"] or not is_large(shape) or "checkpoint.save_top_k" in recipe.stated:
        return
    recipe.choose("checkpoint.save_top_k", 1)
    why = "the best checkpoint takes a third of the disk, and last.ckpt resumes the run"
    recipe.choose("checkpoint.weights_only", True, why)


def pause_seconds(recipe: Recipe, shape: Architecture, machine: Machine) -> float:
    """Return the time after each validation to save, and on a CPU to generate a text sample."""
    writing_seconds = WRITING_SECONDS_PER_WEIGHT * rules.weights_of(shape) if machine.is_cpu else 0
    return writing_seconds + saving_seconds(recipe, shape)


def choose_saving(recipe: Recipe, shape: Architecture, budget_seconds: float) -> float:
    """Choose how often `last.ckpt` is saved. Return the seconds of those saves before the end.

    Saving seldom loses more work if the process is killed, and saving often takes time itself.
    """
    interval_for_cheap_saves = round(saving_seconds(recipe, shape) / MOST_SAVING_SHARE)
    tolerable_loss_seconds = UNSAVED_SHARE * budget_seconds
    interval = max(FEWEST_UNSAVED_SECONDS, interval_for_cheap_saves, tolerable_loss_seconds)
    # The run's end is saved anyway. If the interval divides the budget, no save just precedes it.
    interval_count = max(1, math.floor(budget_seconds / interval))
    interval = round(budget_seconds / interval_count, 1)
    why = "so that a kill costs little of the run"
    interval = recipe.choose("checkpoint.every_n_seconds", min(interval, MOST_UNSAVED_SECONDS), why)
    save_count = math.ceil(budget_seconds / interval) - 1 if interval else 0
    # A stated interval may be shorter than a step, and each step saves at most once.
    return min(save_count, recipe["trainer.max_steps"]) * saving_seconds(recipe, shape)


def _scoring_flops(recipe: Recipe, shape: Architecture, machine: Machine) -> float:
    """Return what scoring one token costs, as the FLOPs that training would do in that time."""
    flops = _forward_flops(recipe, shape)
    if recipe.counts_cpu_time:  # pretraining on a CPU against the clock, where the softmax is slow
        flops += shape.vocab_size * SOFTMAX_FLOPS
    trains_in_bf16 = machine.is_cpu and machine.precision(shape.emb_dim) == "bf16-mixed"
    # A CPU scores in fp32 even if it trains in bf16, and fp32 is slower there.
    return flops * SCORING_IN_FP32 if trains_in_bf16 else flops


def _forward_flops(recipe: Recipe, shape: Architecture) -> float:
    """Return the FLOPs of one token's forward pass, which is a third of training on it."""
    return shape.training_flops_per_token(recipe["data.context_length"]) / 3


def _tokens_per_window(recipe: Recipe, held_out: HeldOut) -> float:
    """Return the tokens in one held-out sequence. A chat is a sequence of its own length."""
    return held_out.tokens / held_out.chats if held_out.chats else recipe["data.context_length"]


def short_validation(
    recipe: Recipe, shape: Architecture, budget: Budget, held_out: HeldOut, machine: Machine
) -> int | None:
    """Return how many sequences a fine-tune validates on, or None if it needs no such limit.

    The speed is a fixed guess, so that the answer does not depend on how busy the machine is.
    """
    speed = NOMINAL_FLOPS_PER_SECOND["cpu" if machine.is_cpu else "gpu"]
    budget_flops = budget.flops or (budget.seconds or 0) * speed * machine.processes
    # Even a usual validation scores only about `VALIDATION_BYTES` of the text.
    usual_share = min(1, text_rules.VALIDATION_BYTES / max(1, held_out.bytes))
    scored_tokens = held_out.tokens * usual_share
    validation_flops = scored_tokens * _forward_flops(recipe, shape)
    is_short_already = scored_tokens <= 2 * SHORT_VALIDATION_TOKENS
    is_affordable = validation_flops <= LONGEST_VALIDATION_SHARE * budget_flops
    if is_short_already or is_affordable:
        return None
    windows = SHORT_VALIDATION_TOKENS / _tokens_per_window(recipe, held_out)
    return rules.power_of_two(max(1, windows))


def choose_scored_text(
    recipe: Recipe,
    shape: Architecture,
    flops: float,
    held_out: HeldOut,
    machine: Machine,
    short_windows: int | None,
) -> float:
    """Limit what a validation scores, if all would take too long. Return the FLOPs of scoring.

    `flops` are those of all training. `short_windows` is how many sequences a fine-tune with a
    short budget scores, or None for any other run. Each share is a fraction of the held-out text.
    """
    whole_flops = held_out.tokens * _scoring_flops(recipe, shape, machine)
    windows_per_batch = recipe["data.batch_size"] * machine.processes
    tokens_per_batch = windows_per_batch * _tokens_per_window(recipe, held_out)
    share_per_batch = tokens_per_batch / max(1, held_out.tokens)
    # Whatever the budget, the same text is scored, so that the scores of a sweep compare.
    usual_share = rules.rounded(text_rules.VALIDATION_BYTES / max(1, held_out.bytes))
    is_far_larger_than_usual = usual_share < 0.5
    is_far_over_allowance = whole_flops > 2 * VALIDATING_SHARE * flops
    is_too_long = is_far_larger_than_usual and is_far_over_allowance

    limit: float  # as Lightning reads it: an int counts batches, and a float is a share
    if short_windows:
        limit = math.ceil(short_windows / windows_per_batch)
        share = limit * share_per_batch
    elif recipe["data.val_path"] and is_too_long:  # a split of `data.path` is small already
        share_of_two_steps = min(1.0, rules.rounded(2 * recipe.tokens_per_step / held_out.tokens))
        share = max(usual_share, share_of_two_steps)  # at least two steps' worth of tokens
        limit = share
    else:
        return whole_flops
    size = display.size(share * held_out.bytes)
    why = f"all the held-out text would take too long, so about {size}"
    limit = recipe.choose("trainer.limit_val_batches", limit, why)  # unless it is stated
    scored_share = limit if isinstance(limit, float) else limit * share_per_batch
    return whole_flops * min(1, scored_share)


def choose_validations(recipe: Recipe, flops: float, validation_flops: float) -> int:
    """Choose how often to validate and to log. Return how many validations fall in the run.

    `flops` are those of all training, and `validation_flops` those of scoring and pausing once.
    """
    steps = recipe["trainer.max_steps"]
    flops_per_validation = validation_flops + FIXED_VALIDATION_FLOPS
    affordable_count = int(VALIDATING_SHARE * flops / flops_per_validation)
    count = min(max(1, affordable_count), MOST_VALIDATIONS)
    if "trainer.check_val_every_n_epoch" not in recipe.stated:
        # The run ends halfway through its last interval. So it can grow a little, to use its time,
        # without needing one more validation.
        intervals_in_run = count - 0.5
        interval_steps = math.ceil(steps / intervals_in_run)
        if count > 1:
            why = f"{count} validations, so that they take little of the time"
        else:
            why = "longer than the run, so it validates only at its end"
        # Lightning counts this interval in micro-batches, and not in optimizer steps.
        recipe.choose("trainer.val_check_interval", interval_steps * recipe.accumulation, why)
    interval_for_fifty_logs = max(1, steps // 50)
    recipe.choose("trainer.log_every_n_steps", min(10, interval_for_fifty_logs))

    interval_batches = recipe["trainer.val_check_interval"]
    if not isinstance(interval_batches, int):  # the user validates by epochs, which go uncounted
        return 0
    steps_per_validation = interval_batches / recipe.accumulation
    return math.ceil(steps / steps_per_validation)


def reciting_flops(recipe: Recipe, shape: Architecture, machine: Machine) -> float:
    """Return the FLOPs of the check, after training, for text that the model has memorized."""
    if not seams.has_addon("verdict"):
        return 0.0
    from steadygpt.addons.verdict.recitation import tokens_to_check

    trained_tokens = recipe["trainer.max_steps"] * recipe.tokens_per_step
    forward_flops_per_token = 2 * rules.weights_of(shape)
    checked_tokens = tokens_to_check(forward_flops_per_token, trained_tokens)
    return checked_tokens * _scoring_flops(recipe, shape, machine)


def verdict_seconds(run_seconds: float) -> float:
    """Return the seconds to reserve for the verdict, the report that judges the trained model.

    This covers its work that has a time limit, like its n-gram baseline. Its check for memorized
    text has none, and is counted by `reciting_flops`.
    """
    if not seams.has_addon("verdict"):
        return 0.0
    from steadygpt.addons.verdict.judging import allowance

    return allowance(run_seconds)
