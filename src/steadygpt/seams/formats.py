"""The seam of older formats: an add-on states what an earlier release stored in today's terms."""

from collections.abc import Mapping
from typing import Any, Protocol


class MigratesFormats(Protocol):
    removed_settings: Mapping[str, str]
    """Keys that an old `config.yaml` may hold, each with the reason why it has no effect."""
    renamed_values: Mapping[tuple[str, str], str]
    """Today's value, by a key and its old value."""

    def migrate_checkpoint(self, extras: Any, hyperparameters: dict[str, Any]) -> None:
        """Bring a checkpoint of an older format up to date, in memory. It must be idempotent."""

    def migrate_record(self, record: dict[str, Any]) -> None:
        """Bring an older `run.json` up to date, in memory."""
