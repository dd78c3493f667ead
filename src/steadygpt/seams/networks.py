"""The seam from a network to a network: an add-on changes one once it has been built.

A layer lists any added weights in its class attribute `adapter_weights`. Only those then train, and
the network does not count as edited. See `model/adapter_layers.py`.
"""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from torch import Tensor

    from steadygpt.model.family import FamilyNetwork
    from steadygpt.model.gpt import GPT
    from steadygpt.runs.checkpoint import Checkpoint
    from steadygpt.training.text.on_disk import TextOnDisk

ModelSettings = Mapping[str, Any]  # `model.*`, by the fields' names
Weights = Mapping[str, "Tensor"]


class ChangesNetwork(Protocol):
    def change_network(self, network: "GPT | FamilyNetwork", settings: ModelSettings) -> None:
        """Change the network in place, if the settings ask. A GPT may be on the meta device."""


class AddsAdapters(Protocol):
    """For an add-on whose change freezes the network, and adds weights that train in its place."""

    def check_settings(self, settings: ModelSettings, is_gpt: bool, is_new_run: bool) -> None:
        """Refuse settings that cannot work, before the text is read."""

    def settings_from_text(self, settings: ModelSettings, text: "TextOnDisk") -> dict[str, Any]:
        """Choose the open settings that depend on the text, like which new tokens must train."""

    def first_weights(self, gpt: "GPT") -> Iterator[tuple[str, "Tensor"]]:
        """Yield each adapter weight's name and initial value, which a meta-device GPT lacks."""

    def describe(self, settings: ModelSettings) -> dict[str, Any]:
        """Return what a checkpoint must store to rebuild the adapters, like LoRA's rank."""

    def settings_of(self, checkpoint: "Checkpoint") -> dict[str, Any]:
        """Recover the adapters' `model.*` settings from the entries that `describe` stored.

        A checkpoint from a user's own Trainer stores no settings, and its network needs these.
        """

    def without_frozen(
        self, weights: Weights, frozen_names: Collection[str], checkpoints: Path
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Store the frozen weights once in the folder `checkpoints`, and not in each checkpoint.

        Return `weights` with a placeholder for each frozen weight, and an index that says where
        the frozen weights are stored.
        """

    def merged(self, weights: Weights, checkpoint: "Checkpoint") -> dict[str, "Tensor"]:
        """Fold the adapters into `weights`, so that a network without adapters can load them."""
