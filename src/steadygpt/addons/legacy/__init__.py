"""How earlier releases read text, so that their runs resume on their own tokens.

Each step that has changed since is here whole, as it was, also where it was wrong. Improve nothing
here. Before you change a step that these readers share with today's, copy it here.
"""

from typing import Any

from steadygpt.seams.addon import Addon
from steadygpt.seams.addon import Command as Command
from steadygpt.seams.formats import MigratesFormats

REMOVED_SETTINGS = {"data.reading_version": "a run resumes by the rules that it began with"}
RENAMED_VALUES = {("trainer.strategy", "ddp_notebook"): "ddp"}


class Legacy(Addon, MigratesFormats):
    uses = ("chat",)  # for a stored run on chats
    removed_settings = REMOVED_SETTINGS
    renamed_values = RENAMED_VALUES

    def migrate_checkpoint(self, extras: Any, hyperparameters: dict[str, Any]) -> None:
        from steadygpt.addons.legacy.migrate import migrate_checkpoint

        migrate_checkpoint(extras, hyperparameters)

    def migrate_record(self, record: dict[str, Any]) -> None:
        from steadygpt.addons.legacy.migrate import migrate_record

        migrate_record(record)


ADDON = Legacy()
