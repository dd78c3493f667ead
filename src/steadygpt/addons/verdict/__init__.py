"""Whether a run's model is any good: the baseline, reciting, and what a base has seen."""

from typing import TYPE_CHECKING, Any

from steadygpt.seams.addon import Addon
from steadygpt.seams.callbacks import AddsCallbacks, Closing, SeesEndedRun, SeesEnding
from steadygpt.seams.models import NotesBase
from steadygpt.seams.scores import QualifiesScores, TextCheck

if TYPE_CHECKING:
    from lightning.pytorch import Callback

    from steadygpt.data.settings import Part
    from steadygpt.runs.folder import RunFolder
    from steadygpt.seams.stored_model import StoredModel
    from steadygpt.settings import Settings
    from steadygpt.training.run import Run


class Verdicts(Addon, AddsCallbacks, SeesEnding, SeesEndedRun, NotesBase, QualifiesScores):
    """Judges each run as it ends, and warns of scores on text that a model has seen."""

    def callbacks(self, settings: "Settings") -> "list[Callback]":
        """Have a fine-tune scored before its first step, to compare with its final score."""
        start = settings.start
        is_fine_tune = start.keeps_a_run and start.stored["model"].get("init_from")
        if not is_fine_tune:
            return []
        from steadygpt.addons.verdict.initial_score import InitialScore

        return [InitialScore()]

    def on_ended(self, run: "Run", folder: "RunFolder", closing: Closing) -> None:
        """Add the verdict to `fit`'s last lines, which suggest more steps only if they may help."""
        from steadygpt.addons.verdict.judging import judge_trained_run

        verdict = judge_trained_run(run, folder)
        closing.offers_training_on = verdict.can_train_on
        closing.conclusions.append(("Verdict", verdict.describe()))

    def on_found_ended(self, run: "Run", folder: "RunFolder", step: int) -> None:
        """Give a verdict to a finished run that was killed between its last save and that."""
        from steadygpt.addons.verdict.missing_verdict import add_missing_verdict

        add_missing_verdict(run, folder, step)

    def notes_on_base(self, base: "StoredModel") -> dict[str, Any]:
        """Return what a fine-tune stores of `base`, the model it starts from: its training sets."""
        from steadygpt.addons.verdict.lineage import lineage_of

        return {"base": lineage_of(base)}

    def doubts_on(self, run: "Run", part: "Part") -> list[str]:
        """Return warnings if the model was trained on some of the validation or test set."""
        from steadygpt.addons.verdict.flattery import doubts_on_part
        from steadygpt.training.text.on_disk import text_of

        text = text_of(run.trainer)
        return doubts_on_part(text, part, run.checkpoint) if text else []

    def text_check(self, model: "StoredModel") -> TextCheck:
        """Have `evaluate` tell how much of its text the model was trained on."""
        from steadygpt.addons.verdict.flattery import TrainedShare

        return TrainedShare(model)


ADDON = Verdicts()
