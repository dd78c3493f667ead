"""The seam that opens a dataset of the hub, which says for itself what its files and sets are."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Protocol

from steadygpt import seams

if TYPE_CHECKING:
    from steadygpt.data.reading.sources import Source
    from steadygpt.data.settings import Part, TextSettings

DATASETS_URL = "hf://datasets/"


class Dataset(Protocol):
    """One revision of a dataset. Opening it fetches none of its text.

    `part` is "val" in `data.val_path`, "test" in `data.test_path`, and None in `data.path`.
    """

    @property
    def revision(self) -> str:
        """An id of the dataset and its content, which a run stores to resume on the same text."""

    def file_sizes(self, settings: "TextSettings", part: "Part | None") -> dict[str, int]:
        """Return the bytes of each file that could be read, by its name."""

    def fetch(self, settings: "TextSettings", part: "Part | None") -> "Source":
        """Fetch the files that will be read with these settings."""


class OpensDatasets(Protocol):
    def open_dataset(self, name: str, revisions: Collection[str]) -> Dataset:
        """Open the dataset at the URL `name`.

        If `revisions` lists a revision of this dataset, open that revision.
        """

    def dataset_like(self, path: str) -> str | None:
        """Return the dataset's URL that a missing path may have meant, without any network call."""


def is_dataset(name: str) -> bool:
    return name.lower().startswith(DATASETS_URL)


def dataset_named(name: str, revisions: Collection[str] = ()) -> Dataset | None:
    """Open the dataset that a source's name stands for, or return None for any other source.

    A resumed run passes the `revisions` that it has recorded, to read the same text again.
    """
    if not is_dataset(name):
        return None
    addons = seams.addons_with(OpensDatasets)
    if not addons:
        raise seams.refusal("datasets", name)
    return addons[0].open_dataset(name, revisions)


def dataset_like(path: str) -> str | None:
    """Return the URL of the dataset that a missing path may have meant, for an error's hint."""
    urls = (addon.dataset_like(path) for addon in seams.addons_with(OpensDatasets))
    return next(filter(None, urls), None)  # the first add-on's guess, if any has a guess
