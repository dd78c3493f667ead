"""`--budget` and `--model.init_from auto`: a plan for the time that you have."""

from steadygpt.seams.addon import Addon
from steadygpt.seams.addon import Command as Command


class Budgets(Addon):
    pass


ADDON = Budgets()
