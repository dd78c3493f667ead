"""Whether a run's model is any good: the baseline, reciting, and what a base has seen."""

from steadygpt.seams.addon import Addon
from steadygpt.seams.addon import Command as Command


class Verdicts(Addon):
    pass


ADDON = Verdicts()
