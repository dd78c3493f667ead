"""Why a run failed and the way back, in place of a traceback."""

import errno
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from steadygpt import seams
from steadygpt.errors import Diverged, PeerLost, RunError, UserError
from steadygpt.inference.loading import is_misfit, other_network
from steadygpt.runs.checkpoint import Checkpoint, newest_good
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.kept_code import OTHER_WEIGHTS, another_model
from steadygpt.runs.record import read_record
from steadygpt.runs.saved_settings import resume_command
from steadygpt.support import display
from steadygpt.support.held_folders import FolderMoved, require_in_place

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS)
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


def _is_out_of_memory(error: BaseException) -> bool:
    signs = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )


def _is_lost_peer(error: BaseException) -> bool:
    signs = ("by peer", "by remote peer", "Broken pipe", "Timed out waiting", "remote process")
    from_backend = isinstance(error, torch.distributed.DistError) or "gloo" in str(error)
    return from_backend and any(sign in str(error) for sign in signs)


def _is_disk_error(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in _DISK_ERRORS


@contextmanager
def explaining_failures(run: RunFolder | None, loaded: Checkpoint | None = None) -> Iterator[None]:
    """Turn failures into messages. `loaded` is the checkpoint that the Trainer will load."""
    stock_hook = threading.excepthook

    def thread_hook(failure: threading.ExceptHookArgs) -> None:
        # TensorBoard's writer raises it again in the training thread.
        if not _is_disk_error(failure.exc_value):
            stock_hook(failure)

    threading.excepthook = thread_hook
    try:
        yield
        if run:  # its last writes, of the verdict and the timings, fail quietly
            require_in_place(run.path)
    except FolderMoved:
        raise  # with no way back, since the old path may hold another run
    except MisconfigurationException as error:
        raise UserError(f"Lightning refuses this: {error}") from error
    except Exception as error:
        if run:
            require_in_place(run.path)
        if is_misfit(error) and loaded:
            raise other_network(loaded, OTHER_WEIGHTS) from None
        if is_misfit(error):
            raise another_model("the checkpoint", {}, sign=OTHER_WEIGHTS) from None
        if isinstance(error, Diverged):
            message = f"{error}\n{_divergence_remedy(error, run)}"
        elif isinstance(error, RunError):
            if run is None:
                raise
            message = str(error)
        elif _is_lost_peer(error):
            message = "Another process of this job has ended or cannot be reached. See its output."
        elif _is_out_of_memory(error):
            message = _MEMORY_MESSAGE
        elif run and isinstance(error, OSError) and _is_disk_error(error):
            message = (
                f"Could not write to {display.short(run.path)}: {error.strerror}. "
                "Free some room, or make the folder writable. Earlier checkpoints are whole."
            )
        else:
            raise
        kind = PeerLost if _is_lost_peer(error) else RunError
        failure = kind(f"{message}\n{_way_back(run)}" if run else message)
        failure.agreed = isinstance(error, RunError) and error.agreed
        raise failure from error
    finally:
        threading.excepthook = stock_hook


def _divergence_remedy(error: Diverged, run: RunFolder | None) -> str:
    remedy = " ".join([_DIVERGENCE_REMEDY, *seams.hints_on("diverged")])
    precision = read_record(run).get("precision") if run else None
    if error.is_non_finite and precision in ("16-mixed", "16-true"):
        return f"{_FP16_REMEDY}\n{remedy}"
    return remedy


def _way_back(run: RunFolder) -> str:
    good = newest_good(run)
    if good is None:
        return "No checkpoint had been saved yet."
    resume = resume_command(good.path, good.ours.get("settings", {}))
    return f"The last good checkpoint is from step {good.step}. Resume with: {resume}"
