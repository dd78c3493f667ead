"""What a launch begins with, besides its settings."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from steadygpt.data.tokens.tokenizer import Conventions
from steadygpt.runs.settings import Change

if TYPE_CHECKING:
    from steadygpt.model.family import Shape
    from steadygpt.runs.checkpoint import Checkpoint


@dataclass
class Start:
    """What the command line has found out for one launch. It is `Settings.start`."""

    command: str
    stored: dict[str, Any]  # the settings, as `config.yaml` has them
    device: torch.device | None  # None in a plan for hardware that is not here
    precision: str
    saves_checkpoints: bool
    checkpoint: "Checkpoint | None" = None  # the one that is resumed or scored
    changes: list[Change] = field(default_factory=list)  # to the settings, since that checkpoint
    is_branch: bool = False
    request: dict[str, Any] = field(default_factory=dict)  # by which `--auto_resume` knows the run
    choices: dict[str, Any] = field(default_factory=dict)  # of the add-ons that chose settings
    max_seconds: float | None = None  # `trainer.max_time`
    conventions: Conventions = field(default_factory=Conventions)  # of the model of `init_from`
    base_shape: "Shape | None" = None  # that model's shape
    scores_other_text: bool = False  # it scores a stated text, with no context stated for that
    is_field_typed: bool = False  # whether the user chose `data.text_field`
    may_lack_text: bool = False  # a command that only plans can do without the text
    overridden: dict[str, Any] = field(default_factory=dict)  # `trainer.*` that `fit.py` has set

    @property
    def keeps_a_run(self) -> bool:
        """Whether this launch trains in a run's folder, unlike `validate` or a `fast_dev_run`."""
        return self.command == "fit" and not self.stored["trainer"]["fast_dev_run"]

    @property
    def may_scale_loss(self) -> bool:
        """Whether fp16's loss scaling may skip steps in this launch, or did in an earlier one.

        Only such a launch needs the callback that counts the skipped steps.
        """
        is_fp16 = str(self.precision) in ("16", "16-mixed")
        has_skipped = self.checkpoint and self.checkpoint.callback_state("SkippedSteps")
        has_plugin = self.stored["trainer"].get("plugins")  # which may bring a scaler of its own
        return bool(is_fp16 or has_plugin or has_skipped)
