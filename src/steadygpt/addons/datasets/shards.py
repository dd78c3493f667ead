"""Choosing the shards that hold as much text as `data.max_train_bytes` asks for.

A *shard* is one of the many files that a dataset's training split is stored in.
"""

import math
from contextlib import suppress
from pathlib import Path

from steadygpt.addons.datasets.hub import Snapshot
from steadygpt.data import cache
from steadygpt.data.reading.decoding import NotText
from steadygpt.data.reading.documents import inspect_file
from steadygpt.data.settings import Format, TextSettings
from steadygpt.support.files import write_text

SAFETY_MARGIN = 1.1  # the other shards may hold less text for their size than the first does


def shards_for(
    snapshot: Snapshot,
    paths: list[str],
    wanted_bytes: float,
    settings: TextSettings,
    data_format: Format,
) -> list[str]:
    """Return the fewest evenly spread shards that are likely to hold this much text.

    A file's size says little of its text, since it may be compressed or have other columns. So the
    first shard is fetched, and its ratio of text to file size is assumed for the others.
    """
    wanted_text_bytes = wanted_bytes * SAFETY_MARGIN
    first_text_bytes = _text_bytes(
        snapshot, paths[0], math.ceil(wanted_text_bytes), settings, data_format
    )
    if not first_text_bytes:  # it gives no measure for the others, so all are fetched
        return paths
    first_file_bytes = snapshot.sizes[paths[0]]
    wanted_file_bytes = first_file_bytes * wanted_text_bytes / first_text_bytes

    # Start at the count that the largest shards would need, and add one until they suffice.
    largest_file_bytes = max(snapshot.sizes[path] for path in paths)
    fewest_shards = math.ceil(wanted_file_bytes / largest_file_bytes)
    for count in range(fewest_shards, len(paths)):
        evenly_spread = [paths[index * len(paths) // count] for index in range(count)]
        if sum(snapshot.sizes[path] for path in evenly_spread) >= wanted_file_bytes:
            return evenly_spread
    return paths


def _text_bytes(
    snapshot: Snapshot, path: str, enough_bytes: int, settings: TextSettings, data_format: Format
) -> int:
    """Count a shard's bytes of text, up to about `enough_bytes`.

    The count is kept in the cache, since each start and each resumption of the run needs it.
    """
    key = cache.key(snapshot.commit, path, enough_bytes, settings.for_cache_key(), data_format)
    remembered = cache.entry("downloads", f"{key}.bytes")
    with suppress(OSError, ValueError):  # if the cached count is missing or damaged, count again
        return int(remembered.read_text())
    label = snapshot.url_of(path)
    text_bytes = _count_text(snapshot.fetch(path), label, enough_bytes, settings, data_format)
    write_text(remembered, str(text_bytes))
    return text_bytes


def _count_text(
    file: Path, label: str, enough_bytes: int, settings: TextSettings, data_format: Format
) -> int:
    """Count a file's bytes of text, up to about `enough_bytes`. A file of token ids gives 0."""
    if data_format == "tokens":
        return 0
    text_bytes = 0
    with suppress(NotText):  # raised for a file that is not text, like an archive
        file_format = inspect_file(file, label, settings, data_format, _ignore_note)
        pieces = file_format.documents(file, label, _ignore_note, None)  # None selects all rows
        for piece in filter(None, pieces):  # skips the marker between documents
            text_bytes += len(piece.encode())
            if text_bytes >= enough_bytes:
                break
    return text_bytes


def _ignore_note(note: str) -> None:
    """Drop a note on the file. The same note is made again when the file is read for training."""
