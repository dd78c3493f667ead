"""A recipe: the settings of a run that is being planned, with the reason for each choice."""

from dataclasses import dataclass, field, fields
from typing import Any

from steadygpt.model.architecture import Architecture


@dataclass
class Recipe:
    """A run's settings by dotted key. What the user has stated is kept, and the rest is chosen.

    Each choice is fitted around what is stated, and around the choices before it.
    """

    stated: dict[str, Any]
    chosen: dict[str, Any] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)  # for the choices that are printed
    kept: dict[str, Any] = field(default_factory=dict)  # earlier choices, which overrule the rules
    remarks: list[str] = field(default_factory=list)
    was_cached: bool = True  # the text's tokens, before the planner measured it
    # Whether our own GPT trains from scratch on a CPU, and the budget is a time. A large vocabulary
    # then costs more than its FLOPs say, and a sampled softmax pays.
    counts_cpu_time: bool = False
    has_small_text: bool = True  # the `small_text` add-on: sampled softmax and BPE dropout
    has_own_bpe: bool = False  # whether the run learns a vocabulary that those two can work on
    most_steps: int = 0  # beyond which the text has nothing more to give

    def choose(self, key: str, value: Any, reason: str = "") -> Any:
        """Give a setting this value, unless it is stated or chosen. Return the value that holds.

        A `reason` puts the setting into the plan's printed table.
        """
        if key in self.chosen:  # an earlier rule has set it, and the first choice holds
            return self[key]
        if key not in self.stated:
            self.chosen[key] = self.kept.get(key, value)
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
        # A setting that is still open is None, and is left to `Architecture`'s default.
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
