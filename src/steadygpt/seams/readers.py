"""The seam of earlier readers: an add-on reads text by the rules that a stored run began with.

A *reader* is one release's rules for turning files into text. A resumed run must get the same
tokens as before, even if those rules have changed since. `stored` is what steadygpt has added to
the run's checkpoint.
"""

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from steadygpt.data.reader import Reader
    from steadygpt.runs.extras import Extras


class HasEarlierReaders(Protocol):
    """It is asked only about a checkpoint that names a `reader`. Today's runs name none."""

    def earlier_readers(self, stored: "Extras") -> "list[Reader]":
        """Return the readers that may have made the run's tokens.

        If the run's text has changed since, the last reader in the list reads it.
        """

    def had_shuffled_windows(self, stored: "Extras") -> bool:
        """Tell whether the run's dataset shuffled its windows itself, and not only its sampler."""
