"""Sharded checkpoints: a small `.ckpt` file, which names the shards that each rank has written.

torch.distributed.checkpoint writes the shards. Its own index is a pickle, which could run code, so
the `.ckpt` file holds a plain copy of it, and we read by that.

A chunk is some rows of a tensor, in one shard file. LoRA's frozen weights are stored beside a
checkpoint in the same way, so that the run's checkpoints can share them.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from steadygpt.runs.checkpoint import Checkpoint
from steadygpt.runs.checkpoint_file import DamagedCheckpoint
from steadygpt.runs.layout import SHARDS
from steadygpt.runs.shards import StoredTensor
from steadygpt.seams.storage import storage_for
from steadygpt.support import display

_PLACEHOLDER = "in_shards"  # a dict with this one key stands for a tensor
# The keys that lead to those parts of a checkpoint whose tensors go into shards.
_SHARDED_PARTS = (("state_dict",), ("optimizer_states",), ("callbacks", "averaging"))


def _map_tensors(value: Any, keys: tuple[Any, ...], replace: Callable[[Any, str], Any]) -> Any:
    """Copy a nested checkpoint, and call `replace` on each tensor that belongs in the shards.

    Saving uses this to swap tensors for placeholders, and reading to swap the placeholders back.
    `keys` is the path from the top of the checkpoint to `value`, like ("optimizer_states", 0).
    `replace` gets the tensor or placeholder, and its path joined by dots.
    """
    # Go on only if one path is a prefix of the other: `value` lies in a sharded part, or holds one.
    may_hold_shards = any(keys[: len(part)] == part[: len(keys)] for part in _SHARDED_PARTS)
    if not may_hold_shards:
        return value
    is_placeholder = isinstance(value, dict) and _PLACEHOLDER in value
    if isinstance(value, Tensor) or is_placeholder:
        return replace(value, ".".join(map(str, keys)))
    if isinstance(value, dict):
        return {key: _map_tensors(item, (*keys, key), replace) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_tensors(item, (*keys, index), replace) for index, item in enumerate(value)]
    return value


# Saving


def placeholder(key: str) -> dict[str, str]:
    """Return what stands in a `.ckpt` file for the tensor that has this key in the index."""
    return {_PLACEHOLDER: key}


def take_tensors(checkpoint: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Split a checkpoint into a copy with placeholders, and this rank's tensors by their keys."""
    tensors = {}

    def take(tensor: Tensor, key: str) -> dict[str, str]:
        if not tensor.is_meta:  # a meta tensor has no data here, and another rank writes it
            tensors[key] = tensor.detach()
        return placeholder(key)

    return _map_tensors(checkpoint, (), take), tensors


def index_of(metadata: Any, folder: Path) -> dict[str, Any]:
    """Turn what `torch.distributed.checkpoint.save` returns into an index of plain values.

    `StoredTensor` reads by this index. It lists each tensor's shape and chunks. A chunk is `rows`
    rows from `row` on, and is stored as `length` bytes at `offset` in `file`.
    """
    # Where each chunk's bytes lie, by its tensor's key and its offsets within that tensor.
    locations = {
        (chunk_id.fqn, tuple(chunk_id.offset)): location
        for chunk_id, location in metadata.storage_data.items()
    }
    tensors = {}
    for key, tensor in metadata.state_dict_metadata.items():
        chunks = []
        for chunk in sorted(tensor.chunks, key=lambda chunk: tuple(chunk.offsets)):
            location = locations[key, tuple(chunk.offsets)]
            is_scalar = not chunk.sizes
            chunks.append(
                {
                    "row": 0 if is_scalar else chunk.offsets[0],
                    "rows": 1 if is_scalar else chunk.sizes[0],
                    "file": location.relative_path,
                    "offset": location.offset,
                    "length": location.length,
                }
            )
        tensors[key] = {"shape": list(tensor.size), "chunks": chunks}
    return {"folder": folder.name, "tensors": tensors}


# Reading


def with_shards(checkpoint: Checkpoint, folder: Path, verify: bool) -> Checkpoint:
    """Connect a checkpoint to its shards in `folder`, or refuse it if they cannot be used.

    The result holds a `StoredTensor`, which is read on demand, for each tensor in the shards.
    `verify` checks their bytes now.
    """
    index = checkpoint.extras["shards"]
    storage = storage_for(folder)
    # A remote run's shards are fetched only if some are missing here.
    if storage and not _has_all_files(folder, index):
        storage.fetch_folder(folder)
    has_frozen_weights = "frozen_in" in index
    try:
        # A user who copies a LoRA checkpoint easily forgets the folder of its frozen weights. So
        # check for those files even without `verify`. The `except` below words the error.
        if has_frozen_weights and not _has_all_files(folder, index):
            raise FileNotFoundError
        contents = with_stored_tensors(checkpoint.contents, folder, index, verify)
    except Exception:  # damage surfaces as almost any error
        if has_frozen_weights:
            raise DamagedCheckpoint(
                f"{checkpoint.name} holds LoRA's adapters, and lacks the frozen "
                f"weights: {display.short(folder)} is missing or damaged. Copy the folder "
                f"{SHARDS} from beside the run's checkpoints too, or pass on an export."
            ) from None
        raise DamagedCheckpoint(
            f"{checkpoint.name} is sharded, and its shards in "
            f"{display.short(folder)} are damaged or missing."
        ) from None
    return Checkpoint(checkpoint.path, contents)


def _has_all_files(folder: Path, index: dict[str, Any]) -> bool:
    """Tell whether each file that the index names is in the folder."""
    names: set[str] = set()
    for tensor in index["tensors"].values():
        names.update(chunk["file"] for chunk in tensor["chunks"])
    return all((folder / name).exists() for name in names)


def with_stored_tensors(
    contents: dict[str, Any], folder: Path, index: dict[str, Any], verify: bool
) -> dict[str, Any]:
    """Copy a checkpoint's contents, with a `StoredTensor` in place of each placeholder."""

    def connect(value: Any, _key: str) -> StoredTensor | Tensor:
        """Return the stored tensor that a placeholder stands for."""
        if isinstance(value, Tensor):  # with LoRA, all but the frozen weights are in the file
            return value
        tensor = StoredTensor(folder, index["tensors"][value[_PLACEHOLDER]])
        if verify:
            tensor.verify()
        return tensor

    return _map_tensors(contents, (), connect)
