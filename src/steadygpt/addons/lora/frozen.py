"""The weights that LoRA has frozen. A run stores them once, in a shard for all its checkpoints.

The shard is a file in a folder beside the checkpoints. Each checkpoint holds placeholders for those
weights, and an index that says where each lies in the shard.
"""

import hashlib
import io
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from steadygpt.runs import packing, shard_index
from steadygpt.runs.layout import SHARDS
from steadygpt.support.files import atomic_write, make_folder, write_text

_WEIGHTS_FILE = "frozen_weights"
_INDEX_FILE = "frozen_weights.json"
_INTEGER_OF_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # by an element's bytes


def without_frozen(
    weights: Mapping[str, Tensor], frozen_names: Collection[str], checkpoints: Path
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Store the frozen weights once for all checkpoints, in one file (a shard) in `checkpoints`.

    Return the weights with a placeholder for each frozen one, and an index to find them again.
    """
    frozen = {name: weight for name, weight in weights.items() if name in frozen_names}
    folder = checkpoints / SHARDS / _content_digest(frozen)
    places_in_shard = _stored_index(folder) or _write_shard(frozen, folder)
    index = {
        "folder": folder.name,
        "tensors": places_in_shard,
        "frozen_in": str(folder.absolute()),  # for a loader without the checkpoint's path
    }
    remaining = {
        name: shard_index.placeholder(name) if name in frozen else weight
        for name, weight in weights.items()
    }
    return remaining, index


def _content_digest(frozen: Mapping[str, Tensor]) -> str:
    """Return the name of the shard's folder, which is a digest of its weights.

    So the same weights are stored once, and are stored again if one of them has changed.
    """
    sums = [
        (name, weight.shape, weight.dtype, _checksum(weight)) for name, weight in frozen.items()
    ]
    return hashlib.sha256(repr(sums).encode()).hexdigest()[:12]


def _checksum(weight: Tensor) -> int:
    """Add up a weight's bits as integers, which is far quicker than a hash.

    The sum may wrap around, but unlike a sum of floats it is the same in any order of adding.
    """
    integer_dtype = _INTEGER_OF_SIZE[weight.element_size()]
    as_integers = weight.detach().contiguous().view(integer_dtype)
    return int(as_integers.sum(dtype=integer_dtype))


def _stored_index(folder: Path) -> dict[str, Any] | None:
    """Return where each tensor lies in the saved weights file. None if it is absent or partial."""
    try:
        index = json.loads((folder / _INDEX_FILE).read_bytes())
        is_whole = (folder / _WEIGHTS_FILE).stat().st_size == index["size"]
        return index["tensors"] if is_whole else None
    except (OSError, ValueError, KeyError):  # a file is missing, or the index is damaged
        return None  # the caller then writes the shard


def _write_shard(frozen: Mapping[str, Tensor], folder: Path) -> dict[str, Any]:
    """Write the weights one after another into one file, and return where each lies."""
    make_folder(folder)
    entries = {}
    by_address: dict[int, dict[str, Any]] = {}  # so that tied weights are stored once
    with atomic_write(folder / _WEIGHTS_FILE) as file:
        for name, weight in frozen.items():
            if weight.data_ptr() not in by_address:
                by_address[weight.data_ptr()] = _append(weight, file)
            entries[name] = by_address[weight.data_ptr()]
        size_bytes = file.tell()
    write_text(folder / _INDEX_FILE, json.dumps({"size": size_bytes, "tensors": entries}))
    return entries


def _append(weight: Tensor, file: IO[bytes]) -> dict[str, Any]:
    """Compress a weight, append it to the file as one chunk, and return its entry of the index.

    The entry has the form of a sharded checkpoint's, where a tensor is several chunks of rows.
    """
    buffer = io.BytesIO()
    torch.save(packing.packed(weight), buffer)
    offset = file.tell()
    length = file.write(buffer.getbuffer())
    rows = len(weight) if weight.ndim else 1
    chunk = {"row": 0, "rows": rows, "file": _WEIGHTS_FILE, "offset": offset, "length": length}
    return {"shape": list(weight.shape), "chunks": [chunk]}
