"""Which readers may have made the tokens of a stored run."""

from dataclasses import replace
from itertools import product
from typing import Any

from steadygpt.addons.legacy.first_releases import UNRECORDED, FirstReleases
from steadygpt.addons.legacy.third_release import ThirdRelease
from steadygpt.data.reader import Reader


def old_readers(stored: dict[str, Any], listed_ns: int | None) -> list[Reader]:
    """Return those to try for a checkpoint's `reader`. The last is also for a changed text."""
    if stored["version"] == 3:
        return [ThirdRelease()]
    plain = FirstReleases(**stored)
    times = dict.fromkeys([listed_ns, None])
    variants = [
        replace(plain, listed_ns=time, **each)
        for time, each in product(times, UNRECORDED[stored["version"]])
    ]
    return [*variants, plain]
