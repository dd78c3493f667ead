"""Sharded checkpoints: a small `.ckpt` file, which names the shards that each rank has written.

torch.distributed.checkpoint writes the shards. Its own index is a pickle, which could run code, so
the `.ckpt` file holds a plain copy of it, and we read by that.
"""

import io
import math
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from steadygpt.data.reading.decoding import zstd
from steadygpt.runs.layout import SET_ASIDE, SHARDS

_PLACEHOLDER = "in_shards"  # a dict with this one key stands for a tensor
_PARTS = (("state_dict",), ("optimizer_states",), ("callbacks", "averaging"))


class StoredTensor:
    """Read only when it is asked for, and only as far as it is needed."""

    def __init__(self, folder: Path, entry: dict[str, Any]) -> None:
        self.folder, self.shape, self.chunks = folder, tuple(entry["shape"]), entry["chunks"]
        self.ndim = len(self.shape)

    def _bytes(self, chunk: dict[str, Any]) -> io.BytesIO:
        with (self.folder / Path(chunk["file"]).name).open("rb") as file:
            file.seek(chunk["offset"])
            return io.BytesIO(file.read(chunk["length"]))

    def _load(self, chunk: dict[str, Any]) -> Tensor:
        stored = torch.load(self._bytes(chunk), map_location="cpu", weights_only=True)
        return stored if isinstance(stored, Tensor) else _unpacked(stored, self.shape)

    def verify(self) -> None:
        for chunk in self.chunks:
            if zipfile.ZipFile(self._bytes(chunk)).testzip() is not None:
                raise zipfile.BadZipFile

    def read(self, rows: range | None = None) -> Tensor:
        """Shards are cut along the first dimension."""
        if not self.ndim:
            return self._load(self.chunks[0])
        start, stop = (0, self.shape[0]) if rows is None else (rows.start, rows.stop)
        pieces = [
            self._load(chunk)[max(0, start - chunk["row"]) : stop - chunk["row"]]
            for chunk in self.chunks
            if chunk["row"] < stop and start < chunk["row"] + chunk["rows"]
        ]
        if len(pieces) == 1:
            return pieces[0]
        return torch.cat(pieces or [self._load(self.chunks[0])[:0]])


def packed(weight: Tensor) -> dict[str, Any]:
    """Without loss. Most base models came in 16 bits, and the bytes of the exponents repeat."""
    weight = weight.detach().cpu()
    narrow = (weight.to(kind) for kind in (torch.bfloat16, torch.float16))
    kept = next((each for each in narrow if torch.equal(each.to(weight.dtype), weight)), weight)
    planes = kept.flatten().view(torch.uint8).view(-1, kept.element_size()).T.contiguous()
    compressed = bytearray(zstd.compress(planes.numpy().tobytes(), level=1))
    return {
        "planes": torch.frombuffer(compressed, dtype=torch.uint8),
        "as": kept.dtype,
        "dtype": weight.dtype,
    }


def _unpacked(stored: dict[str, Any], shape: tuple[int, ...]) -> Tensor:
    kind = stored["as"]
    size = math.prod(shape) * kind.itemsize
    raw = bytearray(zstd.ZstdDecompressor().decompress(stored["planes"].numpy().tobytes(), size))
    planes = torch.frombuffer(raw, dtype=torch.uint8).view(kind.itemsize, -1)
    return torch.stack(planes.unbind(), 1).view(kind).view(shape).to(stored["dtype"])


def placeholder(key: str) -> dict[str, str]:
    return {_PLACEHOLDER: key}


def whole(value: Any) -> Any:
    """With every stored tensor in it read."""
    return apply_to_collection(value, StoredTensor, StoredTensor.read)


def _map_tensors(value: Any, path: tuple[Any, ...], replace: Callable[[Any, str], Any]) -> Any:
    if not any(path[: len(part)] == part[: len(path)] for part in _PARTS):
        return value
    if isinstance(value, Tensor) or (isinstance(value, dict) and _PLACEHOLDER in value):
        return replace(value, ".".join(map(str, path)))
    if isinstance(value, dict):
        return {key: _map_tensors(item, (*path, key), replace) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_tensors(item, (*path, n), replace) for n, item in enumerate(value)]
    return value


def take_tensors(checkpoint: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The checkpoint with placeholders, and this rank's tensors. Another rank's are on `meta`."""
    tensors = {}

    def take(tensor: Tensor, key: str) -> dict[str, str]:
        if not tensor.is_meta:
            tensors[key] = tensor.detach()
        return placeholder(key)

    return _map_tensors(checkpoint, (), take), tensors


def index_of(metadata: Any, folder: Path) -> dict[str, Any]:
    """From what `torch.distributed.checkpoint.save` returns."""
    tensors = {}
    places = {(key.fqn, tuple(key.offset)): at for key, at in metadata.storage_data.items()}
    for key, stored in metadata.state_dict_metadata.items():
        chunks = []
        for chunk in sorted(stored.chunks, key=lambda chunk: tuple(chunk.offsets)):
            at = places[key, tuple(chunk.offsets)]
            row, rows = (chunk.offsets[0], chunk.sizes[0]) if chunk.sizes else (0, 1)  # a scalar
            position = {"file": at.relative_path, "offset": at.offset, "length": at.length}
            chunks.append({"row": row, "rows": rows} | position)
        tensors[key] = {"shape": list(stored.size), "chunks": chunks}
    return {"folder": folder.name, "tensors": tensors}


def folder_of(file: Path, index: dict[str, Any]) -> Path:
    """A checkpoint that was set aside has left its shards where they were."""
    beside = file.parent.parent if file.parent.name.startswith(SET_ASIDE) else file.parent
    return beside / SHARDS / Path(index["folder"]).name


def with_stored_tensors(
    contents: dict[str, Any], folder: Path, index: dict[str, Any], verify: bool
) -> dict[str, Any]:
    def stored(value: Any, _: str) -> StoredTensor | Tensor:
        if isinstance(value, Tensor):  # beside frozen weights, the others are in the file itself
            return value
        tensor = StoredTensor(folder, index["tensors"][value[_PLACEHOLDER]])
        if verify:
            tensor.verify()
        return tensor

    return _map_tensors(contents, (), stored)
