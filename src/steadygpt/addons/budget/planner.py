"""Planning a run for a budget: what is left for training, once all else has been paid for.

The recipe holds the run's settings: those that the user has stated, and those that the rules
choose. A draft is one pass over the rules. A shape holds a network's sizes, and a family is a model
that transformers computes in place of our GPT.
"""

import math
from typing import Any, NamedTuple

from steadygpt import seams
from steadygpt.addons.budget import device_rules, overheads, rules
from steadygpt.addons.budget.budget import Budget, BudgetPlan
from steadygpt.addons.budget.budget_text import MakeData, MeasuredText, measure_text
from steadygpt.addons.budget.fine_tuning import choose_lora, fine_tuning, similar_gpt, slice_of
from steadygpt.addons.budget.machine import USUAL_UTILIZATION, Machine
from steadygpt.addons.budget.recipe import Recipe
from steadygpt.errors import UserError
from steadygpt.model.architecture import Architecture
from steadygpt.model.family import Family, Shape
from steadygpt.support import display
from steadygpt.support.timing import stopwatch
from steadygpt.training.devices.hardware import BF16_CPU_WIDTH

ENDING_SECONDS = 1.0  # the summary and Python's exit
LONGEST_TIMED_BATCH_SECONDS = 1.0  # with an update. Timing takes about ten of them
# A timed speed that is off by more than this factor calls for another network, which is timed too.
RESIZED_FROM_FACTOR = 1.25
# The settings that decide how long a step takes.
_KEYS_OF_A_STEP = (
    "model.emb_dim",
    "model.n_layers",
    "model.n_heads",
    "model.sampled_softmax",
    "model.dropout",
    "model.lora_rank",
    "data.context_length",
    "data.global_batch_size",
)
_KEYS_FIXING_THE_LENGTH = ("trainer.max_steps", "trainer.max_epochs", "model.decay_steps")


class _Draft(NamedTuple):
    """What follows from one pass over the rules, besides the settings in the recipe."""

    shape: Architecture
    validation_flops: float  # for one, with the pause after it
    overhead_seconds: float  # for all that the run does besides training


class Planner:
    """Chooses the settings that the user has not stated, for one budget on one machine.

    `base` is the shape of the model of `init_from`, or None from scratch. `is_stock` says that the
    user has changed neither the module, the network nor the data module. Only then may the plan
    choose settings that need our head or our loader.
    """

    def __init__(
        self,
        budget: Budget,
        stated: dict[str, Any],
        machine: Machine,
        base: Shape | None,
        is_stock: bool,
    ) -> None:
        self.budget = budget
        self.machine = machine
        # A `Family` is a model of transformers. The rules count with a GPT of similar size instead.
        self.family = base if isinstance(base, Family) else None
        self.base = similar_gpt(base) if isinstance(base, Family) else base
        self.is_stock = is_stock
        self.recipe = Recipe(
            stated,
            # Pretraining our own GPT on a CPU against the clock has extra costs that FLOPs miss.
            counts_cpu_time=bool(budget.seconds) and machine.is_cpu and is_stock and not base,
            has_small_text=seams.has_addon("small_text"),
        )
        self.flops_per_second = 0.0  # of training. It stays 0 for a budget in FLOPs

    def plan(self, make_data: MakeData) -> BudgetPlan:
        """Prepare the text, and choose the run's settings.

        `make_data` builds the command's text with further settings.
        """
        recipe = self.recipe
        budget_seconds = self.budget.seconds
        seconds_left = math.inf
        if budget_seconds:
            self._refuse_if_used_up(budget_seconds)
            # The width selects the precision. From scratch it is still open, so take the quickest.
            width = self.base.emb_dim if self.base else BF16_CPU_WIDTH
            self.flops_per_second = self.machine.flops_per_second(width)
            seconds_left = self._flops_left() / self.flops_per_second
        text = measure_text(
            recipe, seconds_left, self._flops_left(), make_data, self.machine, self.base
        )
        # This flag allows BPE dropout and the sampled softmax, which a user's classes may break.
        recipe.has_own_bpe &= self.is_stock

        draft = self._choose_for(text)
        plan = BudgetPlan(self.budget, recipe)
        if budget_seconds:
            plan.validation_seconds = draft.validation_flops / self.flops_per_second
            plan.deadline = self._choose_deadline(draft.shape, budget_seconds)
        self._remark_on_length(draft)
        self._remark_on_evidence(draft.shape)
        self._inform_review()
        # A run refuses `data.global_batch_size` together with the user's own gradient accumulation.
        # The rules needed it only for their arithmetic.
        if recipe.accumulation != 1:
            recipe.reasons.pop("data.global_batch_size")
            recipe.chosen.pop("data.global_batch_size", None)
        return plan

    def _refuse_if_used_up(self, budget_seconds: float) -> None:
        """Refuse a time that starting the command has already taken."""
        # Only a single process on this machine goes by the clock. Several must all decide alike.
        if self.machine.can_be_timed and budget_seconds <= stopwatch.elapsed():
            raise UserError(
                f"--budget is {self.budget}, and starting has taken "
                f"{display.seconds(stopwatch.elapsed())}, so nothing is left for training. "
                "Raise it."
            )

    def _flops_left(self, overhead_seconds: float = 0.0) -> float:
        """Return the FLOPs that are left for training, after the time so far and this overhead.

        A twentieth of the budget is always left, so that even a budget that is used up gets a plan.
        """
        budget_seconds = self.budget.seconds
        if not budget_seconds:
            return self.budget.flops or 0.0
        if self.machine.can_be_timed:
            spent_seconds = stopwatch.elapsed()
        else:  # several processes, or a plan for another machine
            spent_seconds = min(10, budget_seconds / 2)  # what starting usually takes
        seconds_left = budget_seconds - spent_seconds - overhead_seconds - ENDING_SECONDS
        return self.flops_per_second * max(budget_seconds / 20, seconds_left)

    def _choose_for(self, text: MeasuredText) -> _Draft:
        """Choose the settings for the expected speed, and then for that of a timed step.

        Where steps can be timed, the network that runs is the one that was timed last. Another
        width, or the precision that comes with it, may have another speed.
        """
        recipe = self.recipe
        chosen_for_text = recipe.chosen
        reasons_for_text = recipe.reasons

        def draft_twice() -> _Draft:
            """Draft a run, and then another one with the first one's overhead set aside.

            The overhead depends on the network, which depends on the FLOPs that the overhead
            leaves. Each draft starts over from the data settings alone.
            """
            overhead_seconds = 0.0
            for _ in range(2):
                recipe.chosen = dict(chosen_for_text)
                recipe.reasons = dict(reasons_for_text)
                draft = self._draft(text, self._flops_left(overhead_seconds))
                overhead_seconds = draft.overhead_seconds
            return draft

        draft = draft_twice()
        speed = self._measured_speed(draft.shape)
        if not speed:  # no step was timed, so the expected speed stands
            return draft
        error_factor = max(speed / self.flops_per_second, self.flops_per_second / speed)
        if error_factor > RESIZED_FROM_FACTOR:
            timed_step = self._step_settings()
            self.flops_per_second = speed
            draft = draft_twice()
            if self._step_settings() != timed_step:
                speed = self._measured_speed(draft.shape) or speed
        # Keep the step as it was timed, and fit the length and the rest to its speed.
        recipe.kept = self._step_settings()
        self.flops_per_second = speed
        return draft_twice()

    def _step_settings(self) -> dict[str, Any]:
        """Return the settings of the current draft that decide how long a step takes."""
        return {key: self.recipe[key] for key in _KEYS_OF_A_STEP}

    def _draft(self, text: MeasuredText, flops: float) -> _Draft:
        """Put all settings for `flops` of training into the recipe, and estimate the overhead."""
        recipe = self.recipe
        machine = self.machine
        budget_seconds = self.budget.seconds
        has_time_budget = bool(budget_seconds)
        scored_windows = None
        if self.base:  # the model that is fine-tuned
            shape = self.base
            # LoRA would freeze a user's own layers, and was weighed only for our GPT on plain text.
            if self.is_stock and not self.family and not text.held_out.chats:
                choose_lora(recipe, flops, shape, text.training.tokens)
            fine_tuning(
                recipe, flops, shape, text.training.tokens, machine.processes, has_time_budget
            )
            overheads.choose_kept_checkpoints(recipe, shape)
            scored_windows = overheads.short_validation(
                recipe, shape, self.budget, text.held_out, machine
            )
        else:
            shape = rules.pretraining(
                recipe, flops, text.training, machine.processes, has_time_budget
            )
        if self.family:  # a model of transformers, and not our GPT
            recipe.choose("model.compile", False, "its gain on this family is not known")
            compiling_seconds = 0.0
        else:
            compiling_seconds = device_rules.choose_compiling(
                recipe, shape, flops, self.budget, machine
            )
        device_rules.choose_batch_size(recipe, shape, machine, scored_windows)

        # A validation scores the held-out text, and then pauses for a sample and a save.
        scoring_flops = overheads.choose_scored_text(
            recipe, shape, flops, text.held_out, machine, scored_windows
        )
        pause_flops = self.flops_per_second * overheads.pause_seconds(recipe, shape, machine)
        sample_flops = 200 * rules.weights_of(shape)  # 100 tokens, at 2 FLOPs for each weight
        # `pause_flops` is 0 for a budget of FLOPs, so the sample's own FLOPs are the least cost.
        validation_flops = scoring_flops + max(pause_flops, sample_flops)
        validations = overheads.choose_validations(recipe, flops, validation_flops)

        measuring_flops = validations * validation_flops
        # The verdict, a report after training, checks for memorized (recited) text.
        measuring_flops += overheads.reciting_flops(recipe, shape, machine)
        if self.base and seams.has_addon("verdict"):  # the verdict also scores the untuned model
            measuring_flops += scoring_flops
        overhead_seconds = 0.0
        if budget_seconds:
            overhead_seconds = compiling_seconds + measuring_flops / self.flops_per_second
            overhead_seconds += overheads.verdict_seconds(budget_seconds)
            overhead_seconds += overheads.choose_saving(recipe, shape, budget_seconds)
        overhead_seconds += overheads.saving_seconds(recipe, shape)
        if self.base:
            overhead_seconds += overheads.loading_seconds(recipe, shape)
        return _Draft(shape, validation_flops, overhead_seconds)

    def _measured_speed(self, shape: Architecture) -> float | None:
        """Time a step of the drafted run, and return its FLOPs a second.

        Return None for a budget of FLOPs, or if timing is not possible or would take too much of
        the budget. The `Pace` callback then corrects the length of a timed run from its first
        steps.
        """
        recipe = self.recipe
        budget_seconds = self.budget.seconds
        if not (budget_seconds and self.machine.can_be_timed):
            return None
        if self.base and not self.family:  # building and timing all of it would take seconds
            shape = slice_of(shape)
        step_flops = rules.step_flops(recipe, shape, with_overhead=True)
        # Only one micro-batch is timed, with the update.
        context = recipe["data.context_length"]
        untimed_tokens = recipe.tokens_per_step - recipe["data.batch_size"] * context
        timed_flops = step_flops - untimed_tokens * shape.training_flops_per_token(context)
        is_batch_quick = timed_flops / self.flops_per_second < LONGEST_TIMED_BATCH_SECONDS
        is_step_quick = step_flops / self.flops_per_second < budget_seconds / 50
        if not (is_batch_quick and is_step_quick):
            return None
        timing_seconds = min(3.0, budget_seconds / 100)
        # For a model of another family, `shape` is only a similar GPT. Time the model itself.
        real_shape = self.family or shape
        step_seconds = device_rules.time_a_step(recipe, real_shape, self.machine, timing_seconds)
        return step_flops / step_seconds

    @property
    def _stated_lengths(self) -> list[str]:
        """The keys by which the user has fixed the run's length."""
        return [key for key in _KEYS_FIXING_THE_LENGTH if key in self.recipe.stated]

    def _choose_deadline(self, shape: Architecture, budget_seconds: float) -> float | None:
        """Return when training must end, in seconds from the command's start.

        The `Pace` callback adjusts `max_steps` to meet it. Return None if the length cannot change.
        """
        recipe = self.recipe
        has_our_schedule = isinstance(recipe["model.schedule"], str)  # only ours can be stretched
        if self._stated_lengths or not has_our_schedule:
            return None
        # `Pace` will change `trainer.max_steps`, so record where the schedule ended at first.
        recipe.choose("model.decay_steps", recipe["trainer.max_steps"])
        # The final model is saved twice, as the best and as the last checkpoint. The last
        # validation's time covers only one save.
        extra_save_seconds = overheads.saving_seconds(recipe, shape)
        # The check for memorized text after training has large batches, so it runs at full speed.
        full_speed = self.machine.flops_per_second(shape.emb_dim)
        reciting_seconds = overheads.reciting_flops(recipe, shape, self.machine) / full_speed
        return budget_seconds - ENDING_SECONDS - extra_save_seconds - reciting_seconds

    def _used_share(self, draft: _Draft) -> float:
        """Return the share of the budget that the whole command will take."""
        budget_seconds = self.budget.seconds
        step_flops = rules.step_flops(self.recipe, draft.shape, with_overhead=bool(budget_seconds))
        run_flops = self.recipe["trainer.max_steps"] * step_flops
        if not budget_seconds:
            return run_flops / self._flops_left()
        spare_flops = self._flops_left(draft.overhead_seconds) - run_flops
        return 1 - spare_flops / self.flops_per_second / budget_seconds

    def _remark_on_length(self, draft: _Draft) -> None:
        """Say so if the run will miss its budget by much, or can hardly train within it."""
        recipe = self.recipe
        budget_seconds = self.budget.seconds
        steps = recipe["trainer.max_steps"]
        used_share = self._used_share(draft)
        is_near_budget = 0.8 < used_share < 1.1
        # Starting and planning may have taken over three quarters of the time.
        is_nearly_used_up = budget_seconds and budget_seconds < 1.3 * stopwatch.elapsed()
        if self._stated_lengths and not is_near_budget:
            recipe.remarks.append(
                f"With {self._stated_lengths[0]} as stated, the run takes about {used_share:.0%} "
                "of the budget. Leave that out to use all of it, and no more."
            )
        elif steps == recipe.most_steps and used_share < 0.8:
            recipe.remarks.append(
                "The rules read a text only so often, so the run ends early, after about "
                f"{used_share:.0%} of the budget. To read it more often, state trainer.max_epochs."
            )
        elif steps < rules.FEWEST_STEPS or is_nearly_used_up:
            recipe.remarks.append("The budget leaves next to nothing for training. Raise it.")

    def _remark_on_evidence(self, shape: Architecture) -> None:
        """Say so if the plan lies outside what the rules were measured on."""
        recipe = self.recipe
        run_flops = recipe["trainer.max_steps"] * rules.step_flops(
            recipe, shape, with_overhead=False
        )
        if self.base:
            recipe.remarks.append(
                "These values for fine-tuning rest on a few trials and on custom."
            )
        elif run_flops > rules.MEASURED_UP_TO_FLOPS:
            recipe.remarks.append(
                f"The rules were measured up to {rules.MEASURED_UP_TO_FLOPS:g} FLOPs. This run has "
                f"{run_flops:.2g}, so the plan is extrapolating, towards published recipes."
            )

    def _inform_review(self) -> None:
        """Keep the review add-on, which checks a run's settings, from contradicting the planner."""
        recipe = self.recipe
        if not self.machine.device:  # the GPU is elsewhere, so both must assume the same speed
            recipe.choose("plan.utilization", USUAL_UTILIZATION)
        keys_of_sizes = ("model.emb_dim", "data.bpe_vocab_size", *_KEYS_FIXING_THE_LENGTH)
        if not any(key in recipe.stated for key in keys_of_sizes):
            # The user chose no size, so silence the warnings on model and vocabulary size. Setting
            # `plan.<name of a check>` to a sentence waives that check, with the sentence as reason.
            reason = "The budget chose the sizes, for this text and this compute."
            recipe.choose("plan.tokens_per_parameter", reason)
            recipe.choose("plan.tokenizer", reason)
