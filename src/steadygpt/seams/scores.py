"""The seam of what a score is worth: an add-on may know that the model has seen the text."""

from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from steadygpt.data.reading.documents import Pieces
    from steadygpt.data.settings import Part
    from steadygpt.inference.language_model import LanguageModel
    from steadygpt.seams.stored_model import StoredModel
    from steadygpt.training.run import Run

Scores = dict[str, Any]  # one model's, as `evaluate --json` prints them


class TextCheck(Protocol):
    """What an add-on adds to `evaluate --text` for one model. It holds none of the weights."""

    def measure(
        self,
        model: "LanguageModel",
        text: "Pieces",
        scores: Scores,
        stride: int | None,
        context_length: int | None,
    ) -> Scores:
        """Return entries to add to `scores`, like the share of the text that was trained on."""

    def note(self, scores: Scores) -> str:
        """Explain the entries that `measure` added to `scores`, or return "" for no remark."""


class QualifiesScores(Protocol):
    def doubts_on(self, run: "Run", part: "Part") -> list[str]:
        """Say why the score that `validate` or `test` is about to give may flatter the model."""

    def text_check(self, model: "StoredModel") -> TextCheck:
        """Return the add-on's extra measurements of this model for `evaluate --text`."""
