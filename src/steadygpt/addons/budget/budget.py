"""`--budget`: filling in the settings that the user has not stated."""

import math
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from steadygpt import seams
from steadygpt.addons.budget import recipe as rules
from steadygpt.addons.budget.budget_text import HeldOut, measure_text
from steadygpt.addons.budget.machine import USUAL_UTILIZATION, Machine
from steadygpt.addons.budget.recipe import Recipe
from steadygpt.addons.review.memory import estimate
from steadygpt.addons.review.plan import Engine, Plan
from steadygpt.addons.review.step_timing import time_step
from steadygpt.errors import UserError
from steadygpt.model.architecture import Architecture
from steadygpt.module import GPTModule
from steadygpt.support import display
from steadygpt.support.timing import stopwatch
from steadygpt.training.devices.fast_paths import MAX_CPU_WIDTH, obstacle, should_compile
from steadygpt.training.devices.hardware import BF16_CPU_WIDTH, compute_dtype
from steadygpt.training.resume.seeding import keeping_random_state
from steadygpt.training.text.on_disk import TextOnDisk

_WORDS = {"sec": 1, "second": 1, "min": 60, "minute": 60, "hr": 3600, "hour": 3600, "day": 86400}
_UNITS = _WORDS | {f"{word}s": seconds for word, seconds in _WORDS.items()}
_UNITS |= {"s": 1, "m": 60, "h": 3600, "d": 86400}  # with no plural, since 5ms is no five minutes
_TIME = re.compile(rf"(\d+\.?\d*|\.\d+)({'|'.join(sorted(_UNITS, key=len, reverse=True))})")
_PREFIXES = {"": 1, "g": 1e9, "t": 1e12, "p": 1e15, "e": 1e18}
FLOPS_RANGE, MOST_SECONDS = (1e9, 1e26), 366 * 86400

ENDING_SECONDS = 1.0  # the summary and Python's exit
# Seconds for each weight: to write a sample on a CPU, and to save it with its optimizer's state.
WRITING, SAVING = 2.2e-8, 2.6e-8
MOST_SAVING_SHARE = 0.05  # of the time between two saves
COMPILING = {"cpu": (25, 400), "cuda": (60, 300)}  # its seconds, and the budget that repays them
VALIDATING_SHARE, MOST_VALIDATIONS = 0.04, 10
# A fine-tune is scored before and after. Where one validation would take over this share of the
# budget, it scores a fixed start of the held-out text. The speeds that decide this are nominal, so
# that two fine-tunes score the same tokens however busy the machine is.
LONGEST_VALIDATION = 0.08
SHORT_VALIDATION_TOKENS = 2048
NOMINAL_FLOPS_PER_SECOND = {"cpu": 1e11, "gpu": 1e13}
SCORING_IN_FP32 = 2.0  # how much slower that is, on a CPU that trains in bf16
SOFTMAX_FLOPS = 60  # what a logit's softmax is worth on a CPU
UNSAVED_SHARE, SAVING_SECONDS = 1 / 8, (10.0, 600.0)  # what a kill may cost, within these bounds
LONGEST_TIMED_BATCH = 1.0  # seconds, with an update. Timing takes about ten of them
_FIXING_THE_LENGTH = ("trainer.max_steps", "trainer.max_epochs", "model.decay_steps")
SHARE_OF_MEMORY = 0.6
WIDE_FROM_FLOPS = 2.5e12  # in fp32. With bf16's gain, the rules then give BF16_CPU_WIDTH or more


@dataclass(frozen=True)
class Budget:
    seconds: float | None = None
    flops: float | None = None

    @classmethod
    def parse(cls, typed: str) -> "Budget":
        text = re.sub(r"\s", "", str(typed).lower())
        if text and not _TIME.sub("", text):
            seconds = sum(float(count) * _UNITS[unit] for count, unit in _TIME.findall(text))
            if 1 <= seconds <= MOST_SECONDS:
                return cls(seconds=seconds)
        elif match := re.fullmatch(r"(\d[\d_]*\.?\d*(?:e\+?\d{1,2})?)(?:([gtpe]?)flops?)?", text):
            flops = float(match[1].replace("_", "")) * _PREFIXES[match[2] or ""]
            if FLOPS_RANGE[0] <= flops <= FLOPS_RANGE[1]:
                return cls(flops=flops)
        raise UserError(
            f"--budget is {str(typed)[:40]}. Give a time with its unit, like 90s, 5m or 1h30m, "
            f"from a second to a year, or from {FLOPS_RANGE[0]:g} to {FLOPS_RANGE[1]:g} FLOPs, "
            "like 2e15."
        )

    def __str__(self) -> str:
        return display.seconds(self.seconds) if self.seconds else f"{self.flops:.3g} FLOPs"


@dataclass
class BudgetPlan:
    budget: Budget
    recipe: Recipe
    validation_seconds: float = 0.0  # as expected, for one
    deadline: float | None = None  # by the stopwatch, if the run's length follows the clock

    def describe(self) -> str:
        recipe = self.recipe
        rows = [[key, display.as_typed(recipe[key]), why] for key, why in recipe.reasons.items()]
        remarks = map(display.wrapped, recipe.remarks)
        return "\n".join([f"{self.budget}, spent like this:", display.table([], rows), *remarks])


def plan_budget(
    budget: Budget,
    stated: dict[str, Any],
    make_data: Callable[[dict[str, Any]], TextOnDisk],
    machine: Machine,
    base: Architecture | None,
    is_stock: bool = True,
) -> BudgetPlan:
    """`make_data` builds the data module with further settings. `base` is that of `init_from`.

    Classes of the user's own get no setting that needs our head or our loader.
    """
    if budget.seconds and machine.can_be_timed and budget.seconds <= stopwatch.elapsed():
        raise UserError(
            f"--budget is {budget}, and starting has taken {display.seconds(stopwatch.elapsed())}, "
            "so nothing is left for training. Raise it."
        )
    rate = _expected_rate(machine, budget.seconds, base) if budget.seconds else 0.0
    may_sample = bool(budget.seconds) and machine.is_cpu and is_stock and not base
    recipe = Recipe(stated, may_sample=may_sample, has_small_text=seams.has_addon("small_text"))

    def flops_left(reserved: float = 0.0) -> float:
        if not budget.seconds:
            return budget.flops or 0.0
        spent = stopwatch.elapsed() if machine.can_be_timed else min(10, budget.seconds / 2)
        return rate * max(budget.seconds / 20, budget.seconds - spent - reserved - ENDING_SECONDS)

    seconds = flops_left() / rate if rate else math.inf
    text, held_out = measure_text(recipe, seconds, flops_left(), make_data, machine, base)
    recipe.has_own_bpe &= is_stock
    of_the_text = recipe.chosen, recipe.reasons

    def fill_in() -> tuple[Architecture, float]:
        """The network, and the FLOPs of one validation."""
        reserved = 0.0
        for _ in range(2):  # the second time, less what the first says will be spent otherwise
            recipe.chosen, recipe.reasons = map(dict, of_the_text)
            flops, how = flops_left(reserved), (machine.processes, bool(budget.seconds))
            if base:
                shape = rules.fine_tuning(recipe, flops, base, text[1], *how)
            else:
                shape = rules.pretraining(recipe, flops, text, *how)
            windows = _short_validation(recipe, shape, budget, held_out, machine) if base else None
            compiling = _choose_hardware(recipe, shape, flops, budget, machine, windows)
            scoring = _choose_scored_text(recipe, shape, flops, held_out, machine, windows)
            pause = rate * _pause_seconds(recipe, shape, machine)
            validation = scoring + max(pause, 200 * rules.weights_of(shape))
            _choose_validations(recipe, flops, validation)
            count = recipe["trainer.max_steps"] / _steps_between_validations(recipe)
            measuring = math.ceil(count) * validation + _reciting_flops(recipe, shape, machine)
            if base:  # its score before tuning
                measuring += scoring
            reserved = compiling + measuring / rate if rate else 0.0
            reserved += _saving_seconds(recipe, shape)
        return shape, validation

    shape, validation = fill_in()
    if budget.seconds and machine.can_be_timed:
        work = rules.step_flops(recipe, shape, with_overhead=True)
        tokens = recipe.tokens_per_step - recipe["data.batch_size"] * recipe["data.context_length"]
        untimed = tokens * shape.training_flops_per_token(recipe["data.context_length"])
        is_quick = (work - untimed) / rate < LONGEST_TIMED_BATCH
        if is_quick and work / rate < budget.seconds / 50:  # else the first real steps will tell
            rate = work / _time_a_step(recipe, shape, machine, min(3.0, budget.seconds / 100))
            shape, validation = fill_in()
    if budget.seconds:
        least, most = SAVING_SECONDS
        least = max(least, round(_saving_seconds(recipe, shape) / MOST_SAVING_SHARE))
        every = min(max(least, UNSAVED_SHARE * budget.seconds), most)
        recipe.choose("checkpoint.every_n_seconds", every, "so that a kill costs little of the run")
    plan = BudgetPlan(budget, recipe, validation / rate if rate else 0.0)
    _finish(plan, shape, flops_left(), machine, is_fine_tuning=base is not None)
    if plan.deadline:  # the check has large batches, whatever a step's size
        speed = machine.flops_per_second(shape.emb_dim)
        plan.deadline -= _reciting_flops(recipe, shape, machine) / speed
    return plan


def _saving_seconds(recipe: Recipe, shape: Architecture) -> float:
    """For one checkpoint. With LoRA, it holds next to no weights."""
    return 0.0 if recipe["model.lora_rank"] else SAVING * rules.weights_of(shape)


def _pause_seconds(recipe: Recipe, shape: Architecture, machine: Machine) -> float:
    """After each validation, for a sample and a save."""
    return WRITING * rules.weights_of(shape) * machine.is_cpu + _saving_seconds(recipe, shape)


def _expected_rate(machine: Machine, seconds: float, base: Architecture | None) -> float:
    """FLOPs a second. The precision depends on the width, which depends on them."""
    if base:
        return machine.flops_per_second(base.emb_dim)
    rate = machine.flops_per_second(0)
    return machine.flops_per_second(BF16_CPU_WIDTH) if rate * seconds > WIDE_FROM_FLOPS else rate


def _steps_between_validations(recipe: Recipe) -> float:
    interval = recipe["trainer.val_check_interval"]
    accumulation = recipe.stated.get("trainer.accumulate_grad_batches", 1)
    return interval / accumulation if isinstance(interval, int) else math.inf


def _scoring_flops(recipe: Recipe, shape: Architecture, machine: Machine) -> float:
    """Return what scoring one token costs, in FLOPs at the speed of training."""
    flops = shape.training_flops_per_token(recipe["data.context_length"]) / 3
    flops += shape.vocab_size * SOFTMAX_FLOPS * recipe.may_sample
    trains_in_bf16 = machine.is_cpu and machine.precision(shape.emb_dim) == "bf16-mixed"
    return flops * SCORING_IN_FP32 if trains_in_bf16 else flops


def _reciting_flops(recipe: Recipe, shape: Architecture, machine: Machine) -> float:
    """Return what the verdict's check for reciting costs."""
    if not seams.has_addon("verdict"):
        return 0.0
    from steadygpt.addons.verdict.recitation import tokens_to_check

    trained_tokens = recipe["trainer.max_steps"] * recipe.tokens_per_step
    tokens = tokens_to_check(2 * rules.weights_of(shape), trained_tokens)
    return tokens * _scoring_flops(recipe, shape, machine)


def _tokens_per_window(recipe: Recipe, held_out: HeldOut) -> float:
    return held_out.tokens / held_out.chats if held_out.chats else recipe["data.context_length"]


def _short_validation(
    recipe: Recipe, shape: Architecture, budget: Budget, held_out: HeldOut, machine: Machine
) -> int | None:
    """Return the windows that a fine-tune scores, if its budget is too short for all of them."""
    speed = NOMINAL_FLOPS_PER_SECOND["cpu" if machine.is_cpu else "gpu"]
    flops = budget.flops or (budget.seconds or 0) * speed * machine.processes
    tokens = held_out.tokens * min(1, rules.VALIDATION_BYTES / max(1, held_out.bytes))
    cost = tokens * shape.training_flops_per_token(recipe["data.context_length"]) / 3
    if tokens <= 2 * SHORT_VALIDATION_TOKENS or cost <= LONGEST_VALIDATION * flops:
        return None
    windows = SHORT_VALIDATION_TOKENS / _tokens_per_window(recipe, held_out)
    return rules.power_of_two(max(1, windows))


def _choose_scored_text(
    recipe: Recipe,
    shape: Architecture,
    flops: float,
    held_out: HeldOut,
    machine: Machine,
    short_windows: int | None,
) -> float:
    """Limit what a validation scores, if all would take too long. Returns the FLOPs of scoring."""
    cost = held_out.tokens * _scoring_flops(recipe, shape, machine)
    windows_per_batch = recipe["data.batch_size"] * machine.processes
    batch_share = windows_per_batch * _tokens_per_window(recipe, held_out) / max(1, held_out.tokens)
    # Whatever the budget, the same text is scored, so that the scores of a sweep compare.
    share = rules.rounded(rules.VALIDATION_BYTES / max(1, held_out.bytes))
    limit: float
    if short_windows:
        limit = math.ceil(short_windows / windows_per_batch)
        share = limit * batch_share
    elif recipe["data.val_path"] and share < 0.5 and cost > 2 * VALIDATING_SHARE * flops:
        share = max(share, min(1.0, rules.rounded(2 * recipe.tokens_per_step / held_out.tokens)))
        limit = share
    else:
        return cost
    size = display.size(share * held_out.bytes)
    why = f"all the held-out text would take too long, so about {size}"
    limit = recipe.choose("trainer.limit_val_batches", limit, why)  # unless it is stated
    return cost * min(1, limit if isinstance(limit, float) else limit * batch_share)


def _choose_validations(recipe: Recipe, flops: float, cost: float) -> None:
    """Choose how often to validate, where one validation with its pause costs that many FLOPs."""
    count = min(max(1, int(VALIDATING_SHARE * flops / (cost + 1e10))), MOST_VALIDATIONS)
    # The last interval is the shorter, so a run that turns out a little longer has no more of them.
    steps = math.ceil(recipe["trainer.max_steps"] / (count - 0.5))
    if "trainer.check_val_every_n_epoch" not in recipe.stated:
        batches = steps * recipe.stated.get("trainer.accumulate_grad_batches", 1)
        why = f"{count} validations, so that they take little of the time"
        why = why if count > 1 else "longer than the run, so it validates only at its end"
        recipe.choose("trainer.val_check_interval", batches, why)
    recipe.choose("trainer.log_every_n_steps", min(10, max(1, recipe["trainer.max_steps"] // 50)))


def _choose_hardware(
    recipe: Recipe,
    shape: Architecture,
    flops: float,
    budget: Budget,
    machine: Machine,
    scored_windows: int | None,
) -> float:
    """Returns the seconds that compiling will take. `scored_windows` are to fill whole batches."""
    kind = machine.device.type if machine.device else "cuda"
    seconds, repaid = COMPILING.get(kind, (0, math.inf))
    if budget.seconds:
        helps = budget.seconds >= repaid and (kind != "cpu" or shape.emb_dim <= MAX_CPU_WIDTH)
        compiles = helps and not (machine.device and obstacle(machine.device))
    else:
        compiles = not machine.device or should_compile(
            "auto", machine.device, flops, shape.emb_dim
        )
    why = (
        "the run is long enough to repay it"
        if compiles
        else "the run is too short, or cannot be compiled"
    )
    compiles = recipe.choose("model.compile", compiles, why)

    accumulation = recipe.stated.get("trainer.accumulate_grad_batches", 1)
    share = max(1, recipe["data.global_batch_size"] // machine.processes // accumulation)
    largest = math.gcd(share, scored_windows or share)
    sizes = (n for n in range(largest, 0, -1) if largest % n == 0)
    size = next((n for n in sizes if _fits(recipe, shape, machine, n)), 1)
    why = "as many as fit in memory at once" if size < largest else ""
    recipe.choose("data.batch_size", size, why)
    return seconds if compiles is True else 0


def _fits(recipe: Recipe, shape: Architecture, machine: Machine, batch_size: int) -> bool:
    """By the review's estimate, with room to spare."""
    is_fp32 = compute_dtype(machine.precision(shape.emb_dim)).itemsize > 2
    has_muon = recipe["model.optimizer"] == "muon"
    on_mps = bool(machine.device and machine.device.type == "mps")
    plan = Plan(
        parameters=rules.weights_of(shape) + shape.vocab_size * shape.emb_dim,
        context_length=recipe["data.context_length"],
        batch_size=batch_size,
        precision="fp32" if is_fp32 else "bf16",
        master_weights=True,
        engine=Engine(shape, machine.is_cpu, True, has_muon, 1, False, on_mps=on_mps),
    )
    return estimate(plan, stage=0).total <= SHARE_OF_MEMORY * machine.memory()


def _time_a_step(recipe: Recipe, shape: Architecture, machine: Machine, seconds: float) -> float:
    assert machine.device
    settings = asdict(shape) | {"context_length": recipe["data.context_length"]}
    settings["dropout"] = recipe["model.dropout"] or 0.0
    for name in ("lora_rank", "sampled_softmax"):
        if recipe[f"model.{name}"] is not None:
            settings[name] = recipe[f"model.{name}"]
    if recipe["model.optimizer"] == "muon":
        settings["optimizer"] = "muon"
    batches = max(1, recipe["data.global_batch_size"] // recipe["data.batch_size"])
    sizes = recipe["data.batch_size"], batches
    precision = machine.precision(shape.emb_dim)
    with keeping_random_state(machine.device):  # so the run starts as one without a budget would
        module = GPTModule(**settings)
        return time_step(module, machine.device, precision, *sizes, seconds).median


def _finish(
    plan: BudgetPlan, shape: Architecture, flops: float, machine: Machine, is_fine_tuning: bool
) -> None:
    recipe, budget, steps = plan.recipe, plan.budget, plan.recipe["trainer.max_steps"]
    used = steps * rules.step_flops(recipe, shape, bool(budget.seconds)) / flops
    fixed = [key for key in _FIXING_THE_LENGTH if key in recipe.stated]
    has_our_schedule = isinstance(recipe["model.schedule"], str)
    if budget.seconds and has_our_schedule and not fixed:
        # The last checkpoint is written twice, as the best and as the last.
        plan.deadline = budget.seconds - ENDING_SECONDS - _saving_seconds(recipe, shape)
        recipe.choose("model.decay_steps", steps)
    if fixed and not 0.8 < used < 1.1:
        recipe.remarks.append(
            f"With {fixed[0]} as stated, the run takes about {used:.0%} of the budget. "
            "Leave that out to use all of it, and no more."
        )
    elif steps == recipe.most_steps and used < 0.8:
        recipe.remarks.append(
            f"The rules read a text only so often, so the run ends early, after about {used:.0%} "
            "of the budget. To read it more often, state trainer.max_epochs."
        )
    elif steps < rules.FEWEST_STEPS or (
        budget.seconds and budget.seconds < 1.3 * stopwatch.elapsed()
    ):
        recipe.remarks.append("The budget leaves next to nothing for training. Raise it.")
    if is_fine_tuning:
        recipe.remarks.append("These values for fine-tuning rest on a few trials and on custom.")
    elif (own := steps * rules.step_flops(recipe, shape, False)) > rules.MEASURED_UP_TO_FLOPS:
        recipe.remarks.append(
            f"The rules were measured up to {rules.MEASURED_UP_TO_FLOPS:g} FLOPs. This run has "
            f"{own:.2g}, so the plan is extrapolating, towards published recipes."
        )
    if not machine.device:
        recipe.choose("plan.utilization", USUAL_UTILIZATION)
    is_ours = not {"model.emb_dim", "data.bpe_vocab_size", *fixed} & recipe.stated.keys()
    for check in ("tokens_per_parameter", "tokenizer") if is_ours else ():
        recipe.choose(
            f"plan.{check}", "The budget chose the sizes, for this text and this compute."
        )
    if recipe.stated.get("trainer.accumulate_grad_batches", 1) != 1:  # which then says the same
        recipe.reasons.pop("data.global_batch_size")
        recipe.chosen.pop("data.global_batch_size", None)
