"""Tensors that lie in files beside a checkpoint, and are read only when they are needed."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

# A run of a tensor's rows: the first `row`, their number `rows`, and the `file`, `offset` and
# `length` of their bytes, which `torch.save` wrote.
Chunk = dict[str, Any]


class StoredTensor:
    """A tensor on the disk, cut along its first dimension into chunks."""

    def __init__(self, folder: Path, entry: dict[str, Any]) -> None:
        """`entry` is this tensor's record in the checkpoint's index: its shape and its chunks."""
        self.folder = folder
        self.shape = tuple(entry["shape"])
        self.ndim = len(self.shape)
        self.chunks: list[Chunk] = entry["chunks"]

    def read(self, rows: range | None = None) -> Tensor:
        """Read the whole tensor, or only these rows from the chunks that hold them."""
        if not self.ndim:  # a scalar has no rows
            return self._load(self.chunks[0])
        if rows is None:
            rows = range(self.shape[0])
        pieces = []
        for chunk in self.chunks:
            chunk_rows = range(chunk["row"], chunk["row"] + chunk["rows"])  # in the whole tensor
            has_wanted_rows = chunk_rows.start < rows.stop and rows.start < chunk_rows.stop
            if has_wanted_rows:
                start_in_chunk = max(0, rows.start - chunk_rows.start)
                stop_in_chunk = rows.stop - chunk_rows.start  # may lie past the chunk's end
                pieces.append(self._load(chunk)[start_in_chunk:stop_in_chunk])
        if len(pieces) == 1:
            return pieces[0]
        if not pieces:  # a process that holds no rows gets an empty tensor of the right kind
            pieces.append(self._load(self.chunks[0])[:0])
        return torch.cat(pieces)

    def verify(self) -> None:
        """Check each chunk, which is a zip archive, against its own CRCs."""
        for chunk in self.chunks:
            if zipfile.ZipFile(self._bytes(chunk)).testzip() is not None:
                raise zipfile.BadZipFile

    def _load(self, chunk: Chunk) -> Tensor:
        """Load one chunk without running any code, and decompress it if it was packed."""
        stored = torch.load(self._bytes(chunk), map_location="cpu", weights_only=True)
        if isinstance(stored, Tensor):
            return stored
        # Only LoRA's frozen weights are packed. Each is one chunk, and so has the whole shape.
        from steadygpt.runs.packing import unpacked

        return unpacked(stored, self.shape)

    def _bytes(self, chunk: Chunk) -> io.BytesIO:
        """Read one chunk's bytes.

        Any folders in the chunk's file name are ignored, so that a checkpoint cannot name a file
        elsewhere.
        """
        with (self.folder / Path(chunk["file"]).name).open("rb") as file:
            file.seek(chunk["offset"])
            return io.BytesIO(file.read(chunk["length"]))


def whole(value: Any) -> Any:
    """Copy nested dicts and lists, with each `StoredTensor` replaced by its tensor from disk."""
    return apply_to_collection(value, StoredTensor, StoredTensor.read)
