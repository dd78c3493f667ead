"""The one store of checkpoints. It writes each atomically, and a run's own in the background."""

import os
import secrets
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
from steadygpt.runs import shard_index, shards
from steadygpt.runs.checkpoint import OUR_KEY, read_checkpoint, remove_unused_shards
from steadygpt.runs.layout import SHARDS
from steadygpt.seams.networks import AddsAdapters
from steadygpt.settings import Switch
from steadygpt.support import display
from steadygpt.support.devices import memory_bytes, peak_host_bytes
from steadygpt.support.files import atomic_copy, atomic_write, make_folder, remove
from steadygpt.support.held_folders import require_in_place
from steadygpt.support.timing import stopwatch
from steadygpt.training import distributed, loop
from steadygpt.training.network.parameters import frozen_parameters

SMALLEST_IN_BACKGROUND = 20_000_000  # bytes; a smaller file is written in no time
LARGEST_SHARE_OF_MEMORY = 0.5  # for the machine's processes, with their copies


class AtomicCheckpointIO(CheckpointIO):
    """Streams to a sibling file and renames it. Lightning's own stages it in RAM and /tmp.

    Saves, links and removals happen in the order in which they were asked for, so a file is never
    pruned, or named by a record, before the save that came first is whole.
    """

    def __init__(self, background: Switch = False, sharded: bool = False) -> None:
        super().__init__()
        self.background, self.sharded = background, sharded
        self.is_runs_own = False  # a user's own save is one file, and is there when it returns
        self.is_ending, self.processes_here, self._largest_copy = False, 1, 0
        self.frozen: set[str] = set()  # the weights that never change
        self._worker: ThreadPoolExecutor | None = None
        self._latest: Future[None] | None = None
        self._failure: BaseException | None = None
        self._group: Any = None

    # The queue

    def then(self, job: Callable[[], object]) -> None:
        """Once all that came before it is done. After a failure, nothing more is."""
        if self._latest and not self._latest.done():
            self._queue(job)
        else:
            self.check()
            job()

    def _queue(self, job: Callable[[], object]) -> None:
        def unless_failed() -> None:
            try:
                if not self._failure:
                    job()
            except BaseException as error:
                self._failure = error

        self._worker = self._worker or ThreadPoolExecutor(1, "saving")
        self._latest = self._worker.submit(unless_failed)

    def check(self) -> None:
        if self._failure:
            self.wait()

    def wait(self) -> None:
        """Until every checkpoint is whole. Raises if one could not be written."""
        if self._worker:
            with stopwatch.during("saving"):
                self._worker.shutdown()
        failure, self._failure, self._worker, self._latest = self._failure, None, None, None
        if failure:
            raise failure

    # Saving

    def _takes_background(self, tensors: Any) -> bool:
        if not self.is_runs_own or self.background != "auto":
            return self.is_runs_own and bool(self.background)
        size = sum(distributed.local_shard(tensor).nbytes for tensor in _tensors_in(tensors))
        memory = memory_bytes(torch.device("cpu"))
        if self.is_ending or size < SMALLEST_IN_BACKGROUND or not memory:
            return False
        peak = peak_host_bytes() + max(0, size - self._largest_copy)
        if fits := peak * self.processes_here <= LARGEST_SHARE_OF_MEMORY * memory:
            self._largest_copy = max(size, self._largest_copy)
        return fits

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        self.wait()  # so that there is never more than one copy
        if self.frozen and self.is_runs_own:
            (addon,) = seams.addons_with(AddsAdapters)
            try:
                weights, index = addon.without_frozen(
                    checkpoint["state_dict"], self.frozen, Path(path).parent
                )
            except OSError as error:
                raise _not_saved(Path(path), error.strerror) from None
            checkpoint = checkpoint | {
                "state_dict": weights,
                OUR_KEY: checkpoint[OUR_KEY] | {"shards": index},
            }
        if self._takes_background(checkpoint):
            self._queue(partial(_write, _on_host(checkpoint), Path(path)))
        else:
            _write(checkpoint, Path(path))

    def save_shards(self, checkpoint: dict[str, Any], path: str | Path) -> None:
        """Every rank calls it. The checkpoint counts once the first has written its index."""
        import torch.distributed.checkpoint as dcp  # a slow import

        self.wait()
        path, (marked, tensors) = Path(path), shard_index.take_tensors(checkpoint)
        folder = path.parent / SHARDS / distributed.from_first(lambda: _new_shard_folder(path))
        writer = dcp.FileSystemWriter(folder)
        # Or each process would make the folder again at its old path, if the run's had moved.
        writer.fs.mkdir = lambda path: None  # type: ignore[method-assign]
        # A group of its own, since its messages would mix with those of the next step.
        self._group = self._group or torch.distributed.new_group(backend="gloo")
        options = {"storage_writer": writer, "process_group": self._group}
        is_first, marked = distributed.rank() == 0, _on_host(marked)

        def write_index(write_shards: Callable[[], Any]) -> None:
            try:
                metadata = write_shards()
            except dcp.CheckpointException as error:
                cause = next(iter(error.failures.values()))[0]
                raise _not_saved(path, getattr(cause, "strerror", None) or cause) from None
            if is_first:
                marked[OUR_KEY]["shards"] = shard_index.index_of(metadata, folder)
                _write(marked, path)

        if distributed.in_any(not self._takes_background(tensors)):
            write_index(partial(dcp.save, tensors, **options))
        else:
            writing: Any = dcp.async_save(tensors, **options)
            self._queue(partial(write_index, writing.result))

    def copy_checkpoint(self, source: str | Path, path: Path) -> None:

        def copy() -> None:
            try:
                atomic_copy(Path(source), path)
            except OSError as error:
                raise _not_saved(path, error.strerror) from None
            _prune_shards(path.parent)

        self.then(copy)

    def remove_checkpoint(self, path: str | Path) -> None:
        def remove_with_shards() -> None:
            remove(Path(path))
            _prune_shards(Path(path).parent)

        self.then(remove_with_shards)

    def load_checkpoint(
        self, path: str | Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        self.wait()
        if Path(path).name != loop.HANDED_BACK:
            checkpoint = read_checkpoint(Path(path))
            if checkpoint.shard_folder:
                return shards.whole(deepcopy(checkpoint.contents))
        # Not mapped: the optimizer adopts these tensors, and the file will be replaced.
        return torch.load(path, map_location="cpu", weights_only=True)


def store_of(strategy: Strategy) -> AtomicCheckpointIO:
    """Under a user's own CheckpointIO, a store that has nothing to wait for."""
    own = strategy.checkpoint_io
    return own if isinstance(own, AtomicCheckpointIO) else AtomicCheckpointIO()


@contextmanager
def runs_own_save(trainer: Trainer) -> Iterator[None]:
    store = store_of(trainer.strategy)
    store.is_runs_own, store.is_ending = True, trainer.should_stop
    store.processes_here, module = trainer.num_devices, trainer.lightning_module
    store.frozen = set(frozen_parameters(module))
    try:
        with stopwatch.during("saving"):
            yield
    finally:
        store.is_runs_own = False


class CanWriteShards:
    """For a strategy that, if `writes_shards`, leaves each rank's tensors where they are."""

    def save_checkpoint(
        self: Any, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        if writes_shards(self):
            store_of(self).save_shards(checkpoint, filepath)
        else:
            Strategy.save_checkpoint(self, checkpoint, filepath, storage_options)


def writes_shards(strategy: Strategy) -> bool:
    store = store_of(strategy)
    return store.sharded and store.is_runs_own and isinstance(strategy, CanWriteShards)


def _tensors_in(collection: Any) -> list[Tensor]:
    found: list[Tensor] = []
    apply_to_collection(collection, Tensor, found.append)
    return found


def _on_host(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A copy that the next step cannot change. Tied weights stay one tensor."""
    copies: dict[Any, Tensor] = {}
    memo = {}
    for tensor in _tensors_in(checkpoint):
        key = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        if key not in copies:
            copies[key] = (
                tensor if distributed.is_host_copy(tensor) else distributed.host_copy(tensor)
            )
        memo[id(tensor)] = copies[key]
    return deepcopy(checkpoint, memo)


def _write(checkpoint: dict[str, Any], path: Path) -> None:
    try:
        make_folder(path.parent)
        with atomic_write(path) as file:
            torch.save(checkpoint, file)
            file.flush()
            _require_plain(file.name)
    except (OSError, RuntimeError) as error:
        # torch reports a failed write as "unexpected pos", while it handles the real error.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise _not_saved(path, cause.strerror) from None
    _prune_shards(path.parent)


def _new_shard_folder(checkpoint: Path) -> str:
    """Make the folder for a checkpoint's shards, and return its name."""
    name = secrets.token_hex(6)
    try:
        make_folder(checkpoint.parent / SHARDS / name)
    except OSError as error:
        raise _not_saved(checkpoint, error.strerror) from None
    return name


def _prune_shards(checkpoints: Path) -> None:
    require_in_place(checkpoints)
    remove_unused_shards(checkpoints)


def _not_saved(path: Path, cause: object) -> RunError:
    require_in_place(path)  # which would be the real cause
    return RunError(
        f"Could not save {display.short(path)}: {cause}. "
        "Free some room, or make the folder writable. Earlier checkpoints are whole."
    )


def _require_plain(file: str) -> None:
    if classes := torch.serialization.get_unsafe_globals_in_checkpoint(file):
        raise UserError(
            f"The checkpoint would hold {', '.join(sorted(classes))}, and could not be loaded, "
            "since a load runs no code. Keep to tensors and plain values in each state_dict."
        )


def free_bytes(folder: Path) -> int:
    """On the disk that holds the folder, or that will."""
    places = (folder.absolute(), *folder.absolute().parents)
    return shutil.disk_usage(next(path for path in places if os.path.exists(path))).free


def require_room(folder: Path, checkpoint_bytes: int, files: int, already_held: int = 0) -> None:
    """Refuse a run whose `files` checkpoints, and the one being written, would not fit."""
    free = free_bytes(folder)
    needed = max(checkpoint_bytes, checkpoint_bytes * (files + 1) - already_held)
    if free < needed:
        raise UserError(
            f"The run needs {display.size(needed)} for checkpoints of "
            f"{display.size(checkpoint_bytes)} each, and the disk under "
            f"{display.short(folder)} has {display.size(free)} free. "
            "Free some room, lower checkpoint.save_top_k, "
            "or choose another disk with --trainer.default_root_dir."
        )
