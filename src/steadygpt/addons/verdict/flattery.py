"""Telling the scoring commands that a model was trained on the text that they score.

A part is the validation or the test set. A card describes a prepared corpus. A base is the model
that a fine-tune began from, and a lineage lists the training sets of a model and of its bases.
"""

from dataclasses import asdict
from typing import TYPE_CHECKING

from steadygpt.addons.verdict.lineage import lineage_of
from steadygpt.addons.verdict.passages import trained_share
from steadygpt.addons.verdict.unseen import seen_share_and_unseen_score
from steadygpt.addons.verdict.verdict import overlap_sentence
from steadygpt.data.cached_corpus import is_from_text
from steadygpt.data.card import DataCard
from steadygpt.data.reading.documents import Pieces
from steadygpt.data.settings import Part
from steadygpt.data.splitting.copies import COPY
from steadygpt.inference.language_model import LanguageModel
from steadygpt.runs.checkpoint import Checkpoint
from steadygpt.seams.scores import Scores
from steadygpt.seams.stored_model import StoredModel
from steadygpt.support import display

if TYPE_CHECKING:
    from steadygpt.training.text.on_disk import TextOnDisk

SEARCH_SECONDS = 30


def doubts_on_part(text: "TextOnDisk", part: Part, checkpoint: Checkpoint | None) -> list[str]:
    """Return a warning if the checkpoint may have been trained on `part`: the val or the test set.

    The result is empty if its training text was searched and has none of that set.
    """
    # Look for the whole set in the training text of the checkpoint and of the models it came from.
    training_sets = lineage_of(checkpoint)["training_sets"] if checkpoint else ()
    share = trained_share(
        text.corpus, part, scored_share=1, training_sets=training_sets, seconds=SEARCH_SECONDS
    )
    if share:
        return [overlap_sentence("The model was trained on {} of this text", share)]

    # Preparing a text drops each training document that is a copy of held-out text. If more
    # documents are dropped now than in the checkpoint's run, that run kept the extra documents in
    # its training text, although they are copies of this held-out text.
    stored_card = text.resumed.get("data")  # the corpus statistics of the checkpoint's run
    if stored_card:
        new_copies = _dropped_copies(text.card) - _dropped_copies(DataCard.from_dict(stored_card))
        if new_copies > 0:
            return [
                f"This text shares {display.counted(new_copies, 'document')} with data.path. "
                "If the model was trained on those, the score flatters it."
            ]
    if share is None:  # a training set was not in the cache, or the search ran out of time
        return ["What the model was trained on could not be searched for this text."]
    return []


def _dropped_copies(card: DataCard) -> int:
    """Count the training documents that the split has dropped as copies of held-out text."""
    return sum(source.dropped_documents.get(COPY, 0) for source in card.sources)


class TrainedShare:
    """For `evaluate`: how much of a text a model was trained on, and its score on the rest."""

    def __init__(self, model: StoredModel) -> None:
        """Note what the model was trained on, so that its checkpoint need not stay in memory."""
        # Only a checkpoint of ours describes its run, with its data and settings.
        stored = model.extras if isinstance(model, Checkpoint) else {}
        self._run_card = stored.get("data")  # it describes the run's training text
        self._is_tuned = bool(stored.get("settings", {}).get("model", {}).get("init_from"))
        self._training_sets = lineage_of(model)["training_sets"]

    def measure(
        self,
        model: LanguageModel,
        text: Pieces,
        scores: Scores,
        stride: int | None,
        context_length: int | None,
    ) -> Scores:
        """Return what to add to `scores`, which are those of the whole text.

        `trained_share` is the share of the text that was trained on, or None if that is unknown.
        `unseen` has the scores of the rest, or None if there are none.
        """
        share, rest = seen_share_and_unseen_score(
            model, self._training_sets, text, stride, context_length
        )
        if share == 0:  # the rest is all of the text, and that has been scored
            return {"trained_share": share, "unseen": dict(scores)}
        return {"trained_share": share, "unseen": asdict(rest) if rest else None}

    def note(self, scores: Scores) -> str:
        """Say how much of the text the model has seen, from what `measure` added to the scores.

        It is empty if nothing is known, as of a downloaded model.
        """
        name = scores["model"]
        share = scores["trained_share"]
        # `prepare` can refill the cache only for a run on text, and not on files of tokens.
        if share is None and is_from_text(self._run_card):
            prepare = display.command("prepare", "--ckpt_path", name)
            return (
                f"{name} may have been trained on this text. Its training set is not in the cache. "
                f"To put it there, run: {prepare}"
            )
        if share == 0 and self._is_tuned:
            return (
                f"{name} was tuned on none of this text, "
                "though its base may have been trained on it."
            )
        if share == 0 and self._run_card:
            return f"{name} was trained on none of this text."
        if share:
            return _flattery_note(name, share, scores["unseen"])
        return ""


def _flattery_note(name: str, share: float, unseen: Scores | None) -> str:
    """Say that a share of the text was trained on, and give the score of the rest.

    `name` is the model's. `unseen` has the scores of the rest, or is None if there are none.
    """
    remedy = "Score text that it has not seen."
    if unseen:
        amount = display.size(unseen["bytes"])
        remedy = f"On the other {amount} it needs {unseen['bits_per_byte']:.4f} bits per byte."
    # If some text is unseen, whole percents could show a misleading 0% or 100%.
    needs_a_decimal = unseen and not 0.01 < share < 0.99
    percent = f"{share:.1%}" if needs_a_decimal else f"{share:.0%}"
    return display.wrapped(
        f"{name} was trained on {percent} of this text, which flatters its score. {remedy}"
    )
