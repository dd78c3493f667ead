"""How earlier releases read text, so that their runs resume on their own tokens.

Each step that has changed since is here whole, as it was, also where it was wrong. Improve nothing
here. Before you change a step that these readers share with today's, copy it here.
"""

from steadygpt.seams.addon import Addon
from steadygpt.seams.addon import Command as Command


class Legacy(Addon):
    pass


ADDON = Legacy()
