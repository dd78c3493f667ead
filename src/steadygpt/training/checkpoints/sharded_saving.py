"""Saving a checkpoint in shards: each process writes its own tensors, and the first an index."""

import secrets
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from steadygpt.runs import shard_index
from steadygpt.runs.checkpoint_file import OUR_KEY
from steadygpt.runs.layout import SHARDS
from steadygpt.support.files import make_folder
from steadygpt.training import distributed
from steadygpt.training.checkpoints.saving import (
    AtomicCheckpointIO,
    copy_to_host,
    not_saved,
    write_checkpoint,
)


def save_shards(store: AtomicCheckpointIO, checkpoint: dict[str, Any], path: Path) -> None:
    """Write this process's shards, now or in the background. Every process must call it.

    The large tensors go into shard files. Everything else goes into the file at `path`, with an
    index of the shards. The first process writes that file last, which completes the checkpoint.
    """
    store.wait()  # for any earlier save that is still being written
    without_tensors, tensors = shard_index.take_tensors(checkpoint)
    folder_name = distributed.from_first(lambda: _new_shard_folder(path))  # made by one process
    folder = path.parent / SHARDS / folder_name
    writer = dcp.FileSystemWriter(folder)
    # Keep the writer from making folders. If the run has been moved, it would remake the old path.
    writer.fs.mkdir = lambda path: None  # type: ignore[method-assign]
    if not store.shard_group:
        # Saving gets its own process group, so its messages cannot mix with the next step's.
        store.shard_group = torch.distributed.new_group(backend="gloo")
    options = {"storage_writer": writer, "process_group": store.shard_group}
    is_first = distributed.rank() == 0
    without_tensors = copy_to_host(without_tensors)  # so that the next step cannot change it

    def write_index_after(finish_shards: Callable[[], Any]) -> None:
        """Write the `.ckpt` file, with its index, once the shards are on the disk.

        `finish_shards` writes the shards or waits for them, and returns torch's record of them.
        """
        try:
            metadata = finish_shards()
        except dcp.CheckpointException as error:
            cause, _traceback = next(iter(error.failures.values()))  # of one process that failed
            raise not_saved(path, getattr(cause, "strerror", None) or cause) from None
        if is_first:
            without_tensors[OUR_KEY]["shards"] = shard_index.index_of(metadata, folder)
            write_checkpoint(without_tensors, path)

    # The processes write together, so they do so in the background only if all of them can.
    if distributed.in_any(not store.saves_in_background(tensors)):
        write_index_after(partial(dcp.save, tensors, **options))
    else:
        writing: Any = dcp.async_save(tensors, **options)
        store.queue(partial(write_index_after, writing.result))


def _new_shard_folder(checkpoint: Path) -> str:
    """Make the folder for a checkpoint's shards, and return its name.

    The name is random, so the shards of the file that is being replaced stay whole meanwhile.
    """
    name = secrets.token_hex(6)
    try:
        make_folder(checkpoint.parent / SHARDS / name)
    except OSError as error:
        raise not_saved(checkpoint, error.strerror) from None
    return name
