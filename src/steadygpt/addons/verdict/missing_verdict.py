"""Judging a run afterwards, if it was killed between its last save and its verdict."""

from typing import TYPE_CHECKING

from steadygpt.addons.verdict.judging import Outcome, judge, record_verdict
from steadygpt.runs.checkpoint import read_best
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.launches import read_launches
from steadygpt.runs.record import ENDED, read_record
from steadygpt.support import display

if TYPE_CHECKING:
    from steadygpt.training.run import Run


def add_missing_verdict(run: "Run", folder: RunFolder, step: int) -> None:
    """Judge a run that was killed after its final save, and record and print the verdict.

    Nothing happens unless its `run.json` says that it ended at `step`, and has no verdict.
    """
    record = read_record(folder)
    has_ended_at_step = record.get("status") in ENDED and record["step"] == step
    if not has_ended_at_step or not run.checkpoint or record.get("verdict"):
        return
    stored = run.checkpoint.extras  # our description of the run, with its scores
    outcome = Outcome(
        step,
        best=stored["best"],
        latest=stored["scores"],
        initial=stored.get("initial", {}),
        has_best_checkpoint=bool(record["best_checkpoint"]),
        launches=read_launches(folder),
        checkpoint=read_best(folder.path),
    )
    verdict = judge(run, outcome)
    record_verdict(folder, verdict)
    print("\n" + display.row("Verdict", verdict.describe()))
