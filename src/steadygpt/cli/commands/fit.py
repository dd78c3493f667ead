"""`fit`: train a model, or resume a run."""

from steadygpt import fit as core
from steadygpt.cli.request import read_request
from steadygpt.cli.resolve import resolve
from steadygpt.errors import Interrupted
from steadygpt.support.cores import sharing_cores
from steadygpt.support.terminal import lossy_output
from steadygpt.support.timing import stopwatch
from steadygpt.training.devices.hardware import restoring_determinism
from steadygpt.training.failures import explaining_failures
from steadygpt.training.run import Run


def fit(arguments: list[str], may_launch: bool = True) -> Run:
    """Train a model, or resume a run.

    Example: steadygpt fit --config configs/gpt_small.yaml --data.path my.txt
    """
    stopwatch.start()
    try:
        # For the run's duration: torch's deterministic mode is put back afterwards, a failure to
        # print is ignored, and torch's threads yield when the machine is busy.
        with restoring_determinism(), lossy_output(), sharing_cores():
            with explaining_failures(None):  # None, since the run has no folder yet
                request = read_request("fit", arguments, fit.__doc__ or "")
                # Without `may_launch`, a multi-process job raises instead of starting processes.
                run = core.build(resolve(request, may_launch))
            try:
                core.fit(run)
            except Interrupted as interruption:
                interruption.result = run.result  # for `steadygpt.run` to return
                raise
    finally:
        stopwatch.stop()
    return run
