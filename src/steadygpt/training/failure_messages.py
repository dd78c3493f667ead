"""What the user is told of a failed run: why it failed, what to change, and how to resume."""

import torch

from steadygpt import seams
from steadygpt.errors import Diverged, PeerLost, RunError
from steadygpt.inference.loading import is_misfit, other_network
from steadygpt.runs.checkpoint import Checkpoint, newest_good
from steadygpt.runs.finding_code import OTHER_WEIGHTS, another_model
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.record import read_record
from steadygpt.runs.saved_settings import resume_command
from steadygpt.support import display
from steadygpt.training.failures import is_disk_error

_DIVERGENCE_REMEDY = (
    "Lower model.peak_lr (try a third of it), lengthen model.warmup, "
    "or set trainer.gradient_clip_val to 1.0."
)
_FP16_REMEDY = (
    "This run computes in fp16, where any value above 65,504 is infinite, even in a sound network. "
    "Try --trainer.precision 32-true first, or bf16-mixed on a GPU that has it. If it fails too:"
)
_MEMORY_MESSAGE = (
    "Out of memory. Lower data.batch_size and raise trainer.accumulate_grad_batches by the same "
    "factor, which trains the same. If that is not enough, set model.activation_checkpointing to "
    "true, or lower data.context_length, model.emb_dim or model.n_layers."
)


def raise_explained(error: Exception, run: RunFolder | None, loaded: Checkpoint | None) -> None:
    """Raise an error that explains `error` to the user, or return if there is no explanation.

    `run` is the run's folder, if one is open. `loaded` is the checkpoint that the Trainer was to
    load.
    """
    if is_misfit(error):  # a checkpoint's weights do not fit the network
        # Both calls build the same error. The first also names the checkpoint and its saved code.
        if loaded:
            raise other_network(loaded, OTHER_WEIGHTS) from None
        raise another_model("the checkpoint", {}, sign=OTHER_WEIGHTS) from None

    message = _cause_and_remedy(error, run)
    if message is None:
        return
    if run:
        message += f"\n{_how_to_resume(run)}"
    failure = PeerLost(message) if _is_lost_peer(error) else RunError(message)
    # An agreed error is raised in every process, which lets the processes leave the job together.
    failure.agreed = isinstance(error, RunError) and error.agreed
    raise failure from error


def _cause_and_remedy(error: Exception, run: RunFolder | None) -> str | None:
    """Say what went wrong and what to do about it, or return None if we have nothing to add."""
    if isinstance(error, Diverged):
        return f"{error}\n{_divergence_remedy(error, run)}"
    if isinstance(error, RunError):  # it explains itself, and lacks only the way to resume
        return str(error) if run else None
    if _is_lost_peer(error):
        return "Another process of this job has ended or cannot be reached. See its output."
    if _is_out_of_memory(error):
        return _MEMORY_MESSAGE
    if run and isinstance(error, OSError) and is_disk_error(error):
        return (
            f"Could not write to {display.short(run.path)}: {error.strerror}. "
            "Free some room, or make the folder writable. Earlier checkpoints are whole."
        )
    return None


def _is_out_of_memory(error: BaseException) -> bool:
    """Tell whether memory has run out. On a CPU, only the text of torch's error shows that."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    signs = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


def _is_lost_peer(error: BaseException) -> bool:
    """Tell whether torch's backend has lost its connection to another process of the job."""
    signs = ("by peer", "by remote peer", "Broken pipe", "Timed out waiting", "remote process")
    is_from_backend = isinstance(error, torch.distributed.DistError) or "gloo" in str(error)
    return is_from_backend and any(sign in str(error) for sign in signs)


def _divergence_remedy(error: Diverged, run: RunFolder | None) -> str:
    """Say what to change after a blow-up. Under fp16, an overflow is the first suspect."""
    remedy = " ".join([_DIVERGENCE_REMEDY, *seams.hints_on("diverged")])
    precision = read_record(run).get("precision") if run else None
    if error.is_non_finite and precision in ("16-mixed", "16-true"):
        return f"{_FP16_REMEDY}\n{remedy}"
    return remedy


def _how_to_resume(run: RunFolder) -> str:
    """Name the run's last good checkpoint, and the command that resumes from it."""
    good = newest_good(run)
    if good is None:
        return "No checkpoint had been saved yet."
    saved_settings = good.extras.get("settings", {})
    command = resume_command(good.path, saved_settings)
    return f"The last good checkpoint is from step {good.step}. Resume with: {command}"
