"""Which readers may have made the tokens of a stored run.

A reader is one release's whole way from files to tokens. An old checkpoint does not record all that
decided its tokens, so several readers may have to be tried.
"""

from dataclasses import replace
from itertools import product
from typing import Any

from steadygpt.addons.legacy.first_releases import UNRECORDED, FirstReleases
from steadygpt.addons.legacy.third_release import ThirdRelease
from steadygpt.data.reader import Reader


def old_readers(rules: dict[str, Any], listed_ns: int | None) -> list[Reader]:
    """Return the old ways of reading text to try in turn, until one reproduces a run's tokens.

    The last one reads by the recorded rules alone, and is also used where the text has changed.

    Args:
        rules: The checkpoint's `reader`, with the `version` of the rules.
        listed_ns: When 0.2 listed the run's files, if that is known.
    """
    if rules["version"] == 3:  # release 0.3, which needs no guesses
        return [ThirdRelease()]
    as_recorded = FirstReleases(**rules)
    # `UNRECORDED` has guesses at the options that this version left out of its checkpoints. They
    # are tried first on the files that existed at `listed_ns`, and then on all files (None).
    listing_times = [None] if listed_ns is None else [listed_ns, None]
    variants = [
        replace(as_recorded, listed_ns=listing_time, **guess)
        for listing_time, guess in product(listing_times, UNRECORDED[rules["version"]])
    ]
    return [*variants, as_recorded]
