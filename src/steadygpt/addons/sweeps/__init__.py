"""`sweep`: the same run with other settings and seeds, ranked with error bars."""

from steadygpt.seams.addon import Addon, Command


class Sweeps(Addon):
    needs = ("reports",)
    uses = ("budget",)
    commands = {
        "sweep": Command(
            "command",
            "Compare settings over several seeds",
            parses_itself=True,
            uses_lightning=True,
            parsers="parsers",
        )
    }


ADDON = Sweeps()
