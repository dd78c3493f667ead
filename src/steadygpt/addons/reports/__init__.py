"""`report`, `compare` and `runs`: what the folders of runs tell."""

from steadygpt.seams.addon import Addon, Command


class Reports(Addon):
    commands = {
        "runs": Command("runs_command", "List runs, or prune their checkpoints"),
        "report": Command("report_command", "Plot a run, and say where its time went"),
        "compare": Command("compare_command", "Say why two runs differ"),
    }


ADDON = Reports()
