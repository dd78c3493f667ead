"""The local path of a run or a file that the user names, by a path or by a URL."""

from pathlib import Path

from steadygpt.seams.storage import WhichCheckpoints, storage_for
from steadygpt.support.places import Place


def fetched(name: str | Path, checkpoints: WhichCheckpoints) -> Path:
    """Return the local path at which a run, model or file can be read. A URL is fetched first."""
    place = Place(str(name))
    if place.is_http:
        return _downloaded(place)
    path = place.path()
    storage = storage_for(path)
    return storage.fetch_to_read(path, checkpoints) if storage else path


def pulled(name: str | Path) -> Path:
    """Return the local path of a run or checkpoint to train on. A remote run is fetched whole."""
    place = Place(str(name))
    if place.is_http:
        return _downloaded(place)
    path = place.path()
    storage = storage_for(path)
    if storage:
        storage.fetch_to_train(path)
    return path


def _downloaded(place: Place) -> Path:
    from steadygpt.data.reading.download import download

    return download(place)
