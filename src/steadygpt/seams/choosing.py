"""The seam of choosing: an add-on's options, and its part in filling in a command's settings."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from steadygpt import seams

if TYPE_CHECKING:
    import torch

    from steadygpt.cli.request import Request
    from steadygpt.data.tokens.tokenizer import Conventions
    from steadygpt.model.family import Shape


class Option(NamedTuple):
    """A flag that takes text, and is null unless given. It is no setting, so no run stores it."""

    commands: tuple[str, ...]  # those that take it, among the commands that read a run's settings
    help: str


class AddsOptions(Protocol):
    def options(self) -> Mapping[str, Option]:
        """Return its options by their names. A command's values are in `request.config`."""


class ChoosesSettings(Protocol):
    def criteria(self, request: "Request") -> dict[str, str | None]:
        """Return what the add-on is asked to choose by, like `{"budget": "10m"}`.

        The value is None if the option was not given. The run records its criteria, and
        `--auto_resume` resumes only a run whose criteria are the same.
        """

    def choose_settings(
        self,
        request: "Request",
        device: "torch.device | None",
        base_shape: "Shape | None",
        conventions: "Conventions",
    ) -> dict[str, Any]:
        """Fill in `request.config`, which is then checked, stored and frozen.

        `device` is None when planning for hardware that this machine lacks. `base_shape` and
        `conventions` are the sizes, special tokens and chat template of the model to fine-tune.
        The returned dict is kept in `Start.choices`, for the add-on to read later.
        """


class ChoosesBaseModel(Protocol):
    def choose_base_model(self, request: "Request", device: "torch.device | None") -> str | None:
        """Name the model to fine-tune for `model.init_from auto`, or None to train from scratch."""


def options_of_addons() -> dict[str, Option]:
    """Return every add-on's options, by their names."""
    options: dict[str, Option] = {}
    for addon in seams.addons_with(AddsOptions):
        options.update(addon.options())
    return options
