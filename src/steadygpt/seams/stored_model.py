"""What the base asks of a model that is stored, whether a run or an add-on has opened it."""

from pathlib import Path
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor, nn

    from steadygpt.data.tokens.tokenizer import Tokenizer
    from steadygpt.model.architecture import Architecture
    from steadygpt.model.family import Family
    from steadygpt.model.probe import Probe


class StoredModel(Protocol):
    """A model that is opened and not yet built: a run's checkpoint, or one from an add-on.

    Opening is cheap. The weights and the tokenizer may be read, or fetched, at their first use.
    """

    @property
    def name(self) -> str:
        """What a message calls it."""

    @property
    def path(self) -> Path:
        """Its file or folder. For a model that is known by a name alone, nothing is there."""

    @property
    def has_tokenizer(self) -> bool:
        """Whether `tokenizer` can be asked for."""

    @property
    def tokenizer(self) -> "Tokenizer":
        """Its tokenizer, with the special tokens and the chat template that it expects."""

    @property
    def start_token(self) -> int:
        """The token that an empty prompt stands for."""

    @property
    def probe(self) -> "Probe | None":
        """The logits that a network must give to be this model, if any are known."""

    @property
    def context_length(self) -> int:
        """The most tokens that it reads at once."""

    def build_network(self) -> "nn.Module":
        """Build it on the CPU, as any module from tokens (batch, time) to their logits."""

    # Generating and scoring need only the members above. These are for fine-tuning and exporting.

    @property
    def family(self) -> "Family | None":
        """The type and sizes of a model like Gemma, which our GPT cannot compute. Otherwise None.

        For such a model, `architecture` and `base_architecture` raise a `UserError`.
        """

    @property
    def architecture(self) -> "Architecture":
        """The shape of the built-in GPT that computes it."""

    @property
    def base_architecture(self) -> "Architecture":
        """The shape that its GPT was built with. Unlike `architecture`, a subclass has one too."""

    @property
    def weights(self) -> "dict[str, Tensor]":
        """Its weights, by the names of the network's `state_dict`."""
