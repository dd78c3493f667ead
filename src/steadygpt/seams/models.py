"""The seams of models: opening one that is no run of ours, and scoring one on tasks."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from steadygpt.data.tokens.tokenizer import Tokenizer
    from steadygpt.inference.language_model import LanguageModel
    from steadygpt.model.family import Family, FamilyNetwork
    from steadygpt.seams.stored_model import StoredModel


class Meaning(NamedTuple):
    """One thing that a name may stand for."""

    typed: str  # how to name that thing alone, like "openai-community/gpt2"
    description: str  # like "the model of the Hugging Face hub"


class OpensModels(Protocol):
    """For an add-on that opens models or tokenizers from elsewhere than our runs."""

    def knows_model(self, name: str) -> bool:
        """Tell whether the add-on can open this path or hub name. Nothing is fetched."""

    def open_model(self, name: str) -> "StoredModel":
        """Open a model that it knows, or refuse it with a `UserError`."""

    def open_tokenizer(self, name: str) -> "Tokenizer | None":
        """Open the tokenizer of a folder or a name, or return None if it knows no such one."""

    def short_names(self) -> Mapping[str, Meaning]:
        """List model names like `gpt2`, so that a run of the same name is refused as ambiguous."""


class NotesBase(Protocol):
    """For an add-on that needs to know something of a fine-tune's base, which may be gone later."""

    def notes_on_base(self, base: "StoredModel") -> dict[str, Any]:
        """Return facts like the base's licence, which a checkpoint keeps under `request`."""


class BuildsFamilies(Protocol):
    """For the add-on that computes the models of other families than our GPT's."""

    def build_family(self, family: "Family") -> "FamilyNetwork":
        """Build the network on the CPU in fp32, with weights of zero."""


class ScoresTasks(Protocol):
    """For the add-on behind `evaluate --tasks`. `options` are that command's flags for tasks."""

    def check_for_tasks(self, model: "StoredModel", name: str, options: Mapping[str, Any]) -> None:
        """Refuse a model that the options do not suit, before any model is scored."""

    def score_tasks(
        self, models: "Iterator[LanguageModel]", tasks: list[str], options: Mapping[str, Any]
    ) -> list[dict[str, Any]]:
        """Return each model's scores, as `--json` prints them. Hold one model at a time."""

    def task_table(self, rows: list[dict[str, Any]]) -> str:
        """Lay those scores out for the terminal. Each row also has its name, under `model`."""
