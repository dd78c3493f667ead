"""Datasets of the Hugging Face hub as sources of text: hf://datasets/OWNER/NAME."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from steadygpt.seams.addon import Addon
from steadygpt.seams.choosing import ChoosesSettings
from steadygpt.seams.datasets import DATASETS_URL, Dataset, OpensDatasets

if TYPE_CHECKING:
    from steadygpt.cli.request import Request


class Datasets(Addon, OpensDatasets, ChoosesSettings):
    def open_dataset(self, name: str, revisions: Collection[str]) -> Dataset:
        from steadygpt.addons.datasets.dataset import HubDataset

        return HubDataset(name, revisions)

    def dataset_like(self, path: str) -> str | None:
        from steadygpt.addons.datasets.address import url_for_path

        return url_for_path(path)

    def criteria(self, request: "Request") -> dict[str, str | None]:
        """Return no criteria: this add-on has no option, like a budget, to choose settings by."""
        return {}

    def choose_settings(self, request: "Request", *base_model: Any) -> dict[str, Any]:
        """Limit, in `request.config`, how much of a dataset a short run fetches."""
        if DATASETS_URL in str(request.config.get("data.path")):
            from steadygpt.addons.datasets.short_runs import limit_text

            limit_text(request)
        return {}


ADDON = Datasets()
