"""`report`, `compare` and `runs`: what the folders of runs tell."""

from typing import TYPE_CHECKING

from steadygpt.seams.addon import Addon, Command
from steadygpt.seams.callbacks import Closing, SeesEnding

if TYPE_CHECKING:
    from steadygpt.runs.folder import RunFolder
    from steadygpt.training.run import Run


class Reports(Addon, SeesEnding):
    uses = ("verdict",)
    commands = {
        "runs": Command("runs_command", "List runs, or prune their checkpoints"),
        "report": Command("report_command", "Plot a run, and say where its time went"),
        "compare": Command("compare_command", "Say why two runs differ"),
    }

    def on_ended(self, run: "Run", folder: "RunFolder", closing: Closing) -> None:
        """Offer the command that writes this run's report."""
        from steadygpt.support import display

        closing.commands.append(("Report", display.command("report", folder.path)))


ADDON = Reports()
