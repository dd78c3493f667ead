"""The seam of earlier readers: an add-on reads text by the rules that a stored run began with.

A resumed run must get the same tokens as before, even if the rules for reading have changed since.
"""

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from steadygpt.data.reader import Reader
    from steadygpt.runs.extras import Extras


class HasEarlierReaders(Protocol):
    """For resuming an earlier release's run. Only such a checkpoint has the entry `reader`."""

    def earlier_readers(self, stored: "Extras") -> "list[Reader]":
        """Return the old files-to-tokens pipelines that a run may have used, to try in turn.

        `stored` is its checkpoint's metadata. If the run's text has changed, the last one reads it.
        """

    def had_shuffled_windows(self, stored: "Extras") -> bool:
        """Tell whether the run's dataset shuffled its windows itself, and not only its sampler."""
