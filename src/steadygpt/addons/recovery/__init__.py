"""Skipping spikes, and going back to the last good checkpoint after a blow-up."""

from dataclasses import dataclass

from steadygpt.seams.addon import Addon
from steadygpt.seams.addon import Command as Command
from steadygpt.support.declaring import Decides as Decides
from steadygpt.support.declaring import (
    Unless,
    check_values,
    free_setting,
)
from steadygpt.support.declaring import fixed_setting as fixed_setting
from steadygpt.support.declaring import network_setting as network_setting
from steadygpt.support.declaring import setting as setting
from steadygpt.support.declaring import text_setting as text_setting
from steadygpt.support.declaring import tokenizer_setting as tokenizer_setting

NO_RECOVERY = Unless("recovery.enabled is false", lambda s: not s["recovery.enabled"])


@dataclass(frozen=True)
class RecoverySettings:
    """Skipping spikes, and going back after a blow-up."""

    enabled: bool = free_setting(False)
    """Recover. Without it, a non-finite value stops the run."""
    deviations: float = free_setting(6.0, NO_RECOVERY, least=1)
    """Skip an update whose loss or gradient norm is this many standard deviations above the mean
    of the recent ones."""
    window: int = free_setting(128, NO_RECOVERY, least=4, limit=1_048_576)
    """How many steps count as recent. Nothing is skipped until there are half as many."""
    margin: float = free_setting(1.0, NO_RECOVERY, least=0)
    """A loss that is this much above the best so far is far above it."""
    patience: int = free_setting(20, NO_RECOVERY, least=1)
    """Go back once the loss has been far above its best for this many steps in a row."""
    lr_factor: float = free_setting(0.5, NO_RECOVERY, above=0, most=1)
    """Multiplies the learning rate each time that the same trouble comes again."""
    max_tries: int = free_setting(8, NO_RECOVERY, least=0)
    """Give up after going back this many times without getting past the trouble."""

    def __post_init__(self) -> None:
        check_values("recovery", self)


class Recovering(Addon):
    settings = {"recovery": RecoverySettings}


ADDON = Recovering()
