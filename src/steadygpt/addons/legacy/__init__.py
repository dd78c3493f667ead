"""How earlier releases read text, so that their runs resume on their own tokens.

Each step that has changed since is here whole, as it was, also where it was wrong. Improve nothing
"""

from typing import TYPE_CHECKING, Any

from steadygpt.seams.addon import Addon
from steadygpt.seams.formats import MigratesFormats
from steadygpt.seams.readers import HasEarlierReaders

if TYPE_CHECKING:
    from steadygpt.data.reader import Reader

# Each setting that no longer exists, with the reason that a user is given.
REMOVED_SETTINGS = {"data.reading_version": "a run resumes by the rules that it began with"}
# From a setting and its old value to the value's name today.
RENAMED_VALUES = {("trainer.strategy", "ddp_notebook"): "ddp"}


class Legacy(Addon, MigratesFormats, HasEarlierReaders):
    """The add-on. Each method imports what it needs, so that a new run loads none of it."""

    uses = ("chat",)  # for a stored run on chats
    removed_settings = REMOVED_SETTINGS
    renamed_values = RENAMED_VALUES

    def migrate_checkpoint(self, extras: Any, hyperparameters: dict[str, Any]) -> None:
        """State what an earlier release's checkpoint holds in today's terms, in place."""
        from steadygpt.addons.legacy.migrate import migrate_checkpoint

        migrate_checkpoint(extras, hyperparameters)

    def migrate_record(self, record: dict[str, Any]) -> None:
        """State what an earlier release's `run.json` holds in today's terms, in place."""
        from steadygpt.addons.legacy.migrate import migrate_record

        migrate_record(record)

    def earlier_readers(self, stored: Any) -> "list[Reader]":
        """Return the old files-to-tokens pipelines that a run may have used, to try in turn."""
        from steadygpt.addons.legacy.readers import old_readers

        return old_readers(stored["reader"], stored.get("listed_ns"))

    def had_shuffled_windows(self, stored: Any) -> bool:
        """Tell whether the run's training sequences were shuffled by the dataset itself.

        Up to 0.2 the dataset shuffled, and today only the sampler does. A run with a user's own
        loader must resume with a dataset that shuffles, to keep its order. Its checkpoint is
        recognized by `stored["dataset"]`, a fingerprint of that loader's dataset.
        """
        is_before_release_0_3 = stored["reader"]["version"] < 3
        return is_before_release_0_3 and bool(stored.get("dataset"))


ADDON = Legacy()
