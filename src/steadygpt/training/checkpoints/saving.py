"""The one store of checkpoints. It writes each atomically, and a run's own in the background.

The store is the Trainer's CheckpointIO. A run's own saves are those of our callbacks, unlike a
user's `trainer.save_checkpoint`. Shards are files beside a checkpoint that hold its large tensors.
"""

import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.io import CheckpointIO
from lightning.pytorch.strategies import Strategy
from lightning_utilities import apply_to_collection
from torch import Tensor

from steadygpt import seams
from steadygpt.errors import RunError, UserError
from steadygpt.runs.checkpoint import read_checkpoint, remove_unused_shards
from steadygpt.runs.checkpoint_file import OUR_KEY
from steadygpt.seams.networks import AddsAdapters
from steadygpt.settings import Switch
from steadygpt.support import display
from steadygpt.support.devices import CPU, memory_bytes, peak_host_bytes
from steadygpt.support.files import atomic_copy, atomic_write, make_folder, remove
from steadygpt.support.held_folders import require_in_place
from steadygpt.support.timing import stopwatch
from steadygpt.training import distributed, loop
from steadygpt.training.network.parameters import frozen_parameters

SMALLEST_IN_BACKGROUND = 20_000_000  # bytes; a smaller file is written in no time
LARGEST_SHARE_OF_MEMORY = 0.5  # that the machine's processes may take, with their copies


class AtomicCheckpointIO(CheckpointIO):
    """Streams to a sibling file and renames it. Lightning's own stages it in RAM and /tmp.

    Saves, links and removals happen in the order in which they were asked for, so a file is never
    pruned, or named by a record, before the save that came first is whole.
    """

    def __init__(self, background: Switch = False, sharded: bool = False) -> None:
        super().__init__()
        self.background = background
        self.sharded = sharded
        self.shard_group: Any = None  # the process group that writes shards, once it is made

        # The context manager `runs_own_save` sets these for the save that is being made.
        self.is_runs_own = False  # whether our callbacks are saving, and not the user's code
        self.is_ending = False  # whether the run stops after this step
        self.processes_here = 1  # on this machine
        self.frozen: set[str] = set()  # the names of the weights that never change

        self._largest_copy_bytes = 0  # of those made for a save in the background
        self._worker: ThreadPoolExecutor | None = None
        self._latest_job: Future[None] | None = None
        self._failure: BaseException | None = None  # of a job in the background

    # The queue

    def then(self, job: Callable[[], object]) -> None:
        """Do the job once all earlier jobs are done, which may be at once.

        If an earlier job fails, this job is not done.
        """
        if self._latest_job and not self._latest_job.done():
            self.queue(job)
        else:
            self.check()
            job()

    def queue(self, job: Callable[[], object]) -> None:
        """Do the job in the background, after the earlier ones, unless one of those fails."""

        def run_unless_failed() -> None:
            """Run the job, and keep any error for `wait` to raise in the main thread."""
            try:
                if not self._failure:
                    job()
            except BaseException as error:
                self._failure = error

        if not self._worker:
            self._worker = ThreadPoolExecutor(max_workers=1, thread_name_prefix="saving")
        self._latest_job = self._worker.submit(run_unless_failed)

    def check(self) -> None:
        """Raise the error of a job that has failed in the background, if one has."""
        if self._failure:
            self.wait()  # which raises it

    def wait(self) -> None:
        """Wait until every checkpoint is whole, and raise if one could not be written."""
        if self._worker:
            with stopwatch.during("saving"):
                self._worker.shutdown()
        failure = self._failure
        self._failure = None
        self._worker = None
        self._latest_job = None
        if failure:
            raise failure

    # Saving

    def saves_in_background(self, contents: Any) -> bool:
        """Decide whether to copy the tensors in `contents`, and write them while training goes on.

        With `auto`, that is done if it saves time and the copy fits into memory. The copy's size is
        then remembered, for judging the next one.
        """
        if not self.is_runs_own:  # a user's `trainer.save_checkpoint` must be done when it returns
            return False
        if self.background != "auto":
            return bool(self.background)

        copy_bytes = sum(distributed.local_shard(tensor).nbytes for tensor in _tensors_in(contents))
        machine_bytes = memory_bytes(CPU)
        # After the last step, there is no training for the write to overlap with.
        saves_time = not self.is_ending and copy_bytes >= SMALLEST_IN_BACKGROUND
        if not saves_time or not machine_bytes:  # the machine's memory may be unknown
            return False
        # The process's peak so far includes the largest earlier copy. Only a larger copy raises it.
        growth_bytes = max(0, copy_bytes - self._largest_copy_bytes)
        process_peak_bytes = peak_host_bytes() + growth_bytes
        machine_peak_bytes = process_peak_bytes * self.processes_here
        if machine_peak_bytes > LARGEST_SHARE_OF_MEMORY * machine_bytes:
            return False
        self._largest_copy_bytes = max(copy_bytes, self._largest_copy_bytes)
        return True

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        """Write a checkpoint as one file, now or in the background."""
        path = Path(path)
        self.wait()  # so that there is never more than one copy in memory
        # Our callbacks' saves share one file of LoRA's frozen weights. A user's save is complete.
        if self.frozen and self.is_runs_own:
            checkpoint = _without_frozen_weights(checkpoint, self.frozen, path)
        if self.saves_in_background(checkpoint):
            self.queue(partial(write_checkpoint, copy_to_host(checkpoint), path))
        else:
            write_checkpoint(checkpoint, path)

    def copy_checkpoint(self, source: str | Path, path: Path) -> None:
        """Copy the checkpoint `source` to `path`, once the earlier saves are done."""

        def copy() -> None:
            """Copy the file, and remove any shards that only the replaced one used."""
            try:
                atomic_copy(Path(source), path)
            except OSError as error:
                raise not_saved(path, error.strerror) from None
            _prune_shards(path.parent)

        self.then(copy)

    def remove_checkpoint(self, path: str | Path) -> None:
        """Remove a checkpoint and the shards that only it uses, once earlier saves are done."""

        def remove_with_shards() -> None:
            remove(Path(path))
            _prune_shards(Path(path).parent)

        self.then(remove_with_shards)

    def load_checkpoint(
        self, path: str | Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Read a checkpoint onto the CPU, with any shards joined. This never runs stored code."""
        self.wait()
        # Skip our checks for the temporary file in which forked processes return bare weights.
        if Path(path).name != loop.HANDED_BACK:
            checkpoint = read_checkpoint(Path(path))  # which refuses a damaged or foreign file
            if checkpoint.shard_folder:  # its tensors lie in other files, which `whole` reads
                from steadygpt.runs import shards

                return shards.whole(deepcopy(checkpoint.contents))
        # Do not memory-map: the optimizer keeps these tensors, and a later save replaces the file.
        return torch.load(path, map_location="cpu", weights_only=True)


def store_of(strategy: Strategy) -> AtomicCheckpointIO:
    """Return the strategy's store of checkpoints.

    Under a user's own CheckpointIO, return a new store with an empty queue. Callers can then use
    `wait` and `then` in either case.
    """
    store = strategy.checkpoint_io
    return store if isinstance(store, AtomicCheckpointIO) else AtomicCheckpointIO()


@contextmanager
def runs_own_save(trainer: Trainer) -> Iterator[None]:
    """Mark the saves in the block as the run's own, unlike a user's `trainer.save_checkpoint`.

    Only those may be written in the background, in shards, or without their frozen weights.
    """
    store = store_of(trainer.strategy)
    store.is_runs_own = True
    store.is_ending = trainer.should_stop
    store.processes_here = trainer.num_devices
    store.frozen = set(frozen_parameters(trainer.lightning_module))
    try:
        with stopwatch.during("saving"):
            yield
    finally:
        store.is_runs_own = False


class CanWriteShards:
    """A mixin for a strategy whose processes can each save the tensors that they hold."""

    def save_checkpoint(
        self: Any, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        """Save in shards if the run asks for that, and else as one file from the first process."""
        if writes_shards(self):
            from steadygpt.training.checkpoints.sharded_saving import save_shards

            save_shards(store_of(self), checkpoint, Path(filepath))
        else:
            Strategy.save_checkpoint(self, checkpoint, filepath, storage_options)


def writes_shards(strategy: Strategy) -> bool:
    """Tell whether each process writes its own tensors in the current save, with no gathering.

    Only our callbacks' saves do (`is_runs_own`). A user's `trainer.save_checkpoint` gives one file.
    """
    store = store_of(strategy)
    return store.sharded and store.is_runs_own and isinstance(strategy, CanWriteShards)


# Writing one file


def _without_frozen_weights(
    checkpoint: dict[str, Any], frozen: set[str], path: Path
) -> dict[str, Any]:
    """Store the frozen weights once beside `path`, and return a checkpoint that names them.

    Under LoRA most weights never change, so all of a run's checkpoints share one copy of them.
    """
    (addon,) = seams.addons_with(AddsAdapters)  # only adapters freeze weights for good
    try:
        weights, index = addon.without_frozen(checkpoint["state_dict"], frozen, path.parent)
    except OSError as error:
        raise not_saved(path, error.strerror) from None
    extras = checkpoint[OUR_KEY] | {"shards": index}
    return checkpoint | {"state_dict": weights, OUR_KEY: extras}


def _tensors_in(collection: Any) -> list[Tensor]:
    """List the tensors at any depth of nested dicts and lists."""
    tensors: list[Tensor] = []
    apply_to_collection(collection, Tensor, tensors.append)
    return tensors


def copy_to_host(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Copy a checkpoint to the CPU, so that training cannot change it while it is written.

    Tensors that view the same memory, like tied weights, get one copy between them.
    """
    copy_by_view: dict[Any, Tensor] = {}
    copy_by_id = {}
    for tensor in _tensors_in(checkpoint):
        view = (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
        if view not in copy_by_view:
            is_copy_already = distributed.is_host_copy(tensor)  # like a tensor gathered from shards
            copy_by_view[view] = tensor if is_copy_already else distributed.host_copy(tensor)
        copy_by_id[id(tensor)] = copy_by_view[view]
    # `deepcopy` takes each tensor from its memo, and copies everything else itself.
    return deepcopy(checkpoint, memo=copy_by_id)


def write_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    """Write the file atomically, and remove any shards that only the replaced one used."""
    try:
        make_folder(path.parent)
        with atomic_write(path) as file:
            torch.save(checkpoint, file)
            file.flush()
            _require_loadable(file.name)
    except (OSError, RuntimeError) as error:
        # When a write fails, torch raises a RuntimeError whose context is the real OSError.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise not_saved(path, cause.strerror) from None
    _prune_shards(path.parent)


def _prune_shards(checkpoints: Path) -> None:
    """Remove the shards that no checkpoint in this folder names. Raise if the run has moved."""
    require_in_place(checkpoints)
    remove_unused_shards(checkpoints)


def not_saved(path: Path, cause: object) -> RunError:
    """Make the error for a checkpoint that could not be written."""
    require_in_place(path)  # if the run's folder has been moved, that is the real cause
    return RunError(
        f"Could not save {display.short(path)}: {cause}. "
        "Free some room, or make the folder writable. Earlier checkpoints are whole."
    )


def _require_loadable(file: str) -> None:
    """Refuse a checkpoint that holds objects which a weights-only load would not rebuild."""
    classes = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    if classes:
        raise UserError(
            f"The checkpoint would hold {', '.join(sorted(classes))}, and could not be loaded, "
            "since a load runs no code. Keep to tensors and plain values in each state_dict."
        )


# Room on the disk


def free_bytes(folder: Path) -> int:
    """Return the free space on the disk that holds the folder, or will once it is made."""
    folder = folder.absolute()
    nearest_existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    return shutil.disk_usage(nearest_existing).free


def require_room(folder: Path, checkpoint_bytes: int, files: int, already_held: int = 0) -> None:
    """Refuse a run whose `files` checkpoints, and the one being written, would not fit.

    `already_held` is the bytes of the run's present checkpoints, whose room the new ones reuse. A
    negative value asks for that much more room, as for LoRA's frozen weights.
    """
    available_bytes = free_bytes(folder)
    total_bytes = checkpoint_bytes * (files + 1)
    # Room for one checkpoint is always needed, since a new file is written before an old one goes.
    needed_bytes = max(checkpoint_bytes, total_bytes - already_held)
    if available_bytes < needed_bytes:
        raise UserError(
            f"The run needs {display.size(needed_bytes)} for checkpoints of "
            f"{display.size(checkpoint_bytes)} each, and the disk under "
            f"{display.short(folder)} has {display.size(available_bytes)} free. "
            "Free some room, lower checkpoint.save_top_k, "
            "or choose another disk with --trainer.default_root_dir."
        )
