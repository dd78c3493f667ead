"""Skipping spikes, and going back to the last good checkpoint after a blow-up."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from steadygpt.seams.addon import Addon
from steadygpt.seams.callbacks import AddsCallbacks, Closing, Row, SeesEnding, SeesPlan
from steadygpt.support.declaring import Unless, check_values, free_setting

if TYPE_CHECKING:
    from lightning.pytorch import Callback

    from steadygpt.addons.recovery.callback import Recovery
    from steadygpt.runs.folder import RunFolder
    from steadygpt.settings import Settings
    from steadygpt.training.run import Run
    from steadygpt.training.start import Start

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


class Recovering(Addon, AddsCallbacks, SeesPlan, SeesEnding):
    settings = {"recovery": RecoverySettings}
    hints = {"diverged": "With recovery.enabled, a run goes back by itself."}

    def callbacks(self, settings: "Settings") -> "list[Callback]":
        """Add the `Recovery` callback if recovery is on, or was on earlier in the resumed run."""
        if not _needs_callback(settings.start, settings.addon_groups["recovery"].enabled):
            return []
        from steadygpt.addons.recovery.callback import Recovery

        return [Recovery(settings.addon_groups["recovery"])]

    def on_planned(self, run: "Run") -> list[Row]:
        """Refuse a run that saves nothing to go back to, and say what recovery has done so far."""
        recovery = _callback_of(run)
        if recovery is None:
            return []
        recovery.join(run)
        return recovery.summary_rows()

    def on_ended(self, run: "Run", folder: "RunFolder", closing: Closing) -> None:
        """Add what recovery has done to the summary that is printed at the run's end."""
        recovery = _callback_of(run)
        if recovery:
            closing.events += recovery.summary_rows()


def _needs_callback(start: "Start", is_enabled: bool) -> bool:
    """Tell whether this `fit` needs the `Recovery` callback.

    A resumed run that has used it needs it even with recovery off: a lowered rate must stay so.
    """
    was_enabled_earlier = start.checkpoint is not None and "recovery" in start.checkpoint.extras
    return start.keeps_a_run and (is_enabled or was_enabled_earlier)


def _callback_of(run: "Run") -> "Recovery | None":
    """Return the run's `Recovery` callback. If it has none, skip the import and return None."""
    if not _needs_callback(run.start, run.settings["recovery"]["enabled"]):
        return None
    from steadygpt.addons.recovery.callback import Recovery

    return run.callback(Recovery)


ADDON = Recovering()
