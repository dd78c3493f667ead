"""The ways a command ends early. `steadygpt.cli` prints the message and exits with the status."""


class SteadyError(Exception):
    """An ending that a few lines explain, so no traceback is shown."""

    exit_status = 1
    agreed = False  # whether all processes of the job raise it at the same point


class UserError(SteadyError, ValueError):
    """A mistake that the user can mend. The message names the cause and the remedy."""

    exit_status = 2


class RunError(SteadyError, RuntimeError):
    """A run that began and could not go on: divergence, a full disk, too little memory."""


class PeerLost(RunError):
    """Another process of the job has ended, or cannot be reached."""


class Diverged(RunError):
    """Training has blown up. Without a `reason`, that is a value which is not finite."""

    agreed = True

    def __init__(self, what: str, step: int, reason: str = "") -> None:
        self.what = what  # like the loss, or the weights
        self.step = step
        self.is_non_finite = not reason
        self.reason = reason or f"non-finite {what} (NaN or infinity)"
        super().__init__(f"Training diverged at step {step}: {self.reason}.")


class Interrupted(SystemExit):
    """A signal or a time limit ended the run. A script that does not catch it exits quietly."""

    result: object = None  # how the run stands, if it had begun

    def __init__(self, signal_number: int, agreed: bool = False) -> None:
        self.signal_number = signal_number  # 0 for a time limit
        self.agreed = agreed  # whether all processes of the job raise it at the same point
        self.exit_status = 128 + signal_number if signal_number else 0  # as a shell reports it
        super().__init__(self.exit_status)


class NeedsOwnProcess(Exception):
    """A command would start a job of several processes, where its caller does not allow that.

    Lightning starts the other processes by running this program again from its start. So the caller
    catches this, and runs the command in a new process.
    """


def agreed(error: SteadyError) -> SteadyError:
    """Mark an error as one that all processes raise, so that only one on each machine prints it."""
    error.agreed = True
    return error


def require_at_least(minimum: float, group: str, **settings: float | None) -> None:
    """Refuse any of the named settings that is below `minimum`. None passes.

    `group`, like "model." or "--", goes before the setting's name in the message.
    """
    for name, value in settings.items():
        if value is not None and not value >= minimum:  # written so that NaN is refused too
            raise UserError(f"{group}{name} is {value}. Set it to {minimum} or more.")


def describe_failure(error: Exception) -> str:
    """Describe an exception in a few words, like "raised KeyError: 'loss'".

    The caller puts a subject before them, as in a message on why a check could not be made.
    """
    first_line = str(error).strip().partition("\n")[0]
    shortened = first_line[:120].rstrip(".")
    return f"raised {type(error).__name__}: {shortened}"
