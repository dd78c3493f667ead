"""The seam of augmentation: an add-on varies the training windows as they are read."""

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from steadygpt.data.tokens.tokenizer import Tokenizer
    from steadygpt.data.tokens.windows import Indices
    from steadygpt.settings import DataSettings


class Augmentation(Protocol):
    share_of_run: float  # the steps after that share read the plain tokens

    def __call__(self, tokens: "Indices", seed: tuple[int, ...]) -> "Indices":
        """Return tokens to train on in place of one training sequence, and at least as many.

        The same tokens and `seed` must always give the same result.
        """


class AugmentsText(Protocol):
    def augmentation(self, settings: "DataSettings", tokenizer: "Tokenizer") -> Augmentation | None:
        """Return what varies the windows of a plain text, if the settings ask for that."""
