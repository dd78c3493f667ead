"""The weights that LoRA has frozen. A run stores them once, in a shard for all its checkpoints."""

import hashlib
import io
import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from steadygpt.runs import shards
from steadygpt.runs.layout import SHARDS
from steadygpt.support.files import atomic_write, make_folder, write_text

_WEIGHTS, _INDEX = "frozen_weights", "frozen_weights.json"


def without_frozen(
    weights: Mapping[str, Tensor], names: Collection[str], checkpoints: Path
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The weights with placeholders, and the index of the shard, which is written if need be."""
    frozen = {name: weight for name, weight in weights.items() if name in names}
    # By their content, so that a weight which something has changed is stored again.
    sums = [(name, each.shape, each.dtype, _checksum(each)) for name, each in frozen.items()]
    folder = checkpoints / SHARDS / hashlib.sha256(repr(sums).encode()).hexdigest()[:12]
    index = {"folder": folder.name, "tensors": _stored(folder) or _write(frozen, folder)}
    index["frozen_in"] = str(folder.absolute())  # for a loader that is not told the file's place
    return {
        name: shards.placeholder(name) if name in frozen else weights[name] for name in weights
    }, index


def _checksum(weight: Tensor) -> int:
    kind = {2: torch.int16, 4: torch.int32, 8: torch.int64}[weight.element_size()]
    return int(weight.detach().contiguous().view(kind).sum(dtype=kind))


def _stored(folder: Path) -> Any:
    with suppress(OSError, ValueError, KeyError):
        stored = json.loads((folder / _INDEX).read_bytes())
        if (folder / _WEIGHTS).stat().st_size == stored["size"]:
            return stored["tensors"]
    return None


def _write(frozen: Mapping[str, Tensor], folder: Path) -> dict[str, Any]:
    make_folder(folder)
    tensors, by_address = {}, {}  # tied weights are stored once
    with atomic_write(folder / _WEIGHTS) as file:
        for name, weight in frozen.items():
            if (address := weight.data_ptr()) not in by_address:
                torch.save(shards.packed(weight), buffer := io.BytesIO())
                place = {
                    "file": _WEIGHTS,
                    "offset": file.tell(),
                    "length": file.write(buffer.getbuffer()),
                }
                chunk = {"row": 0, "rows": len(weight) if weight.ndim else 1} | place
                by_address[address] = {"shape": list(weight.shape), "chunks": [chunk]}
            tensors[name] = by_address[address]
        size = file.tell()
    write_text(folder / _INDEX, json.dumps({"size": size, "tensors": tensors}))
    return tensors
