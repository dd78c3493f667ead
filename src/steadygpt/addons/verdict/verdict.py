"""A run's verdict, as `run.json` holds it and as people read it. What was not measured is None."""

from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from steadygpt.data.card import DataCard
from steadygpt.support import display

if TYPE_CHECKING:
    from steadygpt.addons.verdict.recitation import Recitation

RECITES_OFTEN_FROM = 0.1  # of the checked text
FLATTERS_FROM = 0.02  # of the held-out text
FEWEST_BYTES = 1000  # of held-out text, for a score that is more than a hint
# DPO may lower the odds of both answers a little. This rise of the chosen ones' loss is harm.
HARMFUL_RISE = 0.25
QUOTED_LINES = 3
_LEFT_OUT = {
    "all": "The score in bits per byte is left out",
    "base": "What its base was trained on is not checked",
    "initial": "The score before tuning is left out",
    "baseline": "The counting baseline is left out",
    "recitation": "Whether it recites is not checked",
}


@dataclass
class Verdict:
    """All that was measured of a run's model. Its fields are the keys in `run.json`."""

    # The score
    bits_per_byte: float | None = None
    initial_bits_per_byte: float | None = None  # of a fine-tune, on the same tokens
    scored_share: float = 1.0  # of the held-out text, from its start
    scored_bytes: int = 0
    baseline_bits_per_byte: float | None = None
    baseline_fitted_share: float = 1.0
    chosen_loss: float | None = None  # of a preference run, in nats for each token
    initial_chosen_loss: float | None = None

    # Shares of the held-out text that were trained on
    seen_in_training: float | None = None
    answers_in_training: float | None = None  # of the held-out answers
    questions_in_training: float | None = None  # of the held-out chats
    seen_by_base: float | None = None

    # Reciting
    recited_share: float | None = None  # of the checked bytes
    checked_bytes: int = 0  # of the training text
    checked_whole_text: bool = False
    checked_best: bool = True  # the best checkpoint, and otherwise the last
    longest_recited: str = ""
    checked_answers: int = 0
    recited_answers: int = 0
    recited_line_count: int = 0  # of the text's most repeated lines
    recited_lines: dict[str, int] = field(default_factory=dict)  # the first few, with their copies
    sampled_bytes: int = 0  # of its own writing, which an earlier release searched instead
    base_recites: bool | None = None

    can_train_on: bool = False
    next_step: str = ""
    left_out: dict[str, str] = field(default_factory=dict)  # each part's reason

    @classmethod
    def of(cls, record: dict[str, Any]) -> "Verdict | None":
        """Read the verdict of a `run.json`, if it has one."""
        from steadygpt.addons.verdict.older_verdicts import in_current_form

        if not record.get("verdict"):
            return None
        stored = in_current_form(record["verdict"])  # an earlier release may have written it
        names = {attribute.name for attribute in fields(cls)}
        return cls(**{name: value for name, value in stored.items() if name in names})

    def add_recitation(self, recitation: "Recitation", may_quote: bool) -> None:
        """Copy in the measurements of how much training text the model writes word for word.

        The recited text itself may be private, so it is copied only with `may_quote`.
        """
        self.recited_share = recitation.recited_bytes / max(1, recitation.checked_bytes)
        self.checked_bytes = recitation.checked_bytes
        self.checked_whole_text = recitation.is_whole_text
        self.checked_answers = recitation.checked_answers
        self.recited_answers = recitation.recited_answers
        self.recited_line_count = len(recitation.lines)
        if may_quote:
            self.longest_recited = recitation.longest
            self.recited_lines = dict(list(recitation.lines.items())[:QUOTED_LINES])

    def add_overlap(self, card: DataCard) -> None:
        """Copy from the data card the shares of the held-out text that are also in training."""
        self.seen_in_training = card.val_overlap
        self.answers_in_training = card.val_answer_overlap
        self.questions_in_training = card.val_question_overlap

    @property
    def is_worse(self) -> bool:
        """Whether tuning has made the model worse. DPO is judged by its chosen answers' loss."""
        if self.chosen_loss and self.initial_chosen_loss:
            highest_harmless_loss = (1 + HARMFUL_RISE) * self.initial_chosen_loss
            return self.chosen_loss > highest_harmless_loss
        if self.bits_per_byte and self.initial_bits_per_byte:
            return self.bits_per_byte > self.initial_bits_per_byte
        return False

    @property
    def recites(self) -> bool | None:
        """Whether the model wrote any training text word for word. None if it was not checked."""
        if self.recited_share is None:
            return None
        return bool(self.recited_share or self.recited_line_count)

    @property
    def recites_often(self) -> bool:
        return (self.recited_share or 0) >= RECITES_OFTEN_FROM

    @property
    def is_flattered_by_base(self) -> bool:
        """Whether the base model was trained on enough held-out text to improve the score."""
        return (self.seen_by_base or 0) >= FLATTERS_FROM

    def describe(self) -> str:
        """Return its sentences, wrapped for the terminal."""
        return "\n".join(map(display.wrapped, self.lines()))

    def lines(self) -> list[str]:
        """Return a sentence for each thing that was measured or left out, and then the advice."""
        lines = [self._score(), self._chosen_loss(), self._baseline(), *self.doubts()]
        lines += [self.recitation(), *self.quotations()]
        if self.base_recites:
            lines.append("Its base recites its own training text, and this model may do so too.")
        for part, reason in self.left_out.items():
            lines.append(f"{_LEFT_OUT.get(part, part)}, since {reason}.")
        lines.append(self.next_step)
        return [line for line in lines if line]

    def _scored_part_of(self, whole: str) -> str:
        """Name what was scored: `whole` itself, or like "the first 20% of the held-out text"."""
        if self.scored_share == 1:
            return whole
        return f"the first {percent(self.scored_share)} of {whole}"

    def _score(self) -> str:
        """State the score in bits per byte, and for a fine-tune how it has changed."""
        if self.bits_per_byte is None:
            return ""
        after = f"{self.bits_per_byte:.3f}"
        score = f"{after} bits per byte of {self._scored_part_of('the held-out text')}"
        if self.initial_bits_per_byte is None:
            return f"The model needs {score}. Fewer is better."
        before = f"{self.initial_bits_per_byte:.3f}"
        effect = "the model worse" if self.is_worse else "the model better"
        if before == after:
            effect = "next to no change"
        return f"Tuning made {effect}: it needs {score}, and needed {before} before."

    def _chosen_loss(self) -> str:
        """State how tuning on preferences has changed the loss on the chosen answers."""
        if self.chosen_loss is None or self.initial_chosen_loss is None:
            return ""
        losses = (
            f"loss on the chosen answers of {self._scored_part_of('the held-out pairs')} is "
            f"{self.chosen_loss:.3f}, and was {self.initial_chosen_loss:.3f} before."
        )
        return f"Tuning made the model worse: its {losses}" if self.is_worse else f"Its {losses}"

    def _baseline(self) -> str:
        """Return a sentence that compares the score with that of a simple n-gram model."""
        baseline = self.baseline_bits_per_byte
        if self.bits_per_byte is None or not baseline:
            return ""
        text = "the training text"
        if self.baseline_fitted_share < 1:  # the n-gram model was fitted to only a part of it
            text = f"{percent(self.baseline_fitted_share)} of {text}"
        relative_gap = abs(1 - self.bits_per_byte / baseline)
        gap = f"{relative_gap:.0%}"
        direction = "better" if self.bits_per_byte < baseline else "worse"
        comparison = "as good as" if gap == "0%" else f"{gap} {direction} than"
        return f"That is {comparison} counting n-grams in {text}, which needs {baseline:.3f}."

    def doubts(self) -> list[str]:
        """Return a sentence on each reason to distrust the score: overlap, or too little text."""
        overlaps = {
            "{} of the held-out text is also in the training text": self.seen_in_training,
            "{} of the held-out answers are also in the training set": self.answers_in_training,
            "{} of the held-out chats ask what a training chat asks": self.questions_in_training,
            "Its base was trained on {} of the held-out text": self.seen_by_base,
        }
        doubts = [overlap_sentence(form, share) for form, share in overlaps.items() if share]
        if 0 < self.scored_bytes < FEWEST_BYTES:
            size = display.size(self.scored_bytes)
            doubts.append(f"Only {size} were scored, so that is a rough figure.")
        return doubts

    def recitation(self) -> str:
        """Say how much training text the model wrote word for word, and how much was checked.

        The sentence quotes none of the text, so it may be published.
        """
        if self.recited_share is None:
            return ""
        subject = "It" if self.checked_best else "The last checkpoint"
        extent = "all" if self.checked_whole_text else "a sample of"
        if self.checked_answers:  # it was trained on chats
            checked = f"{extent} {display.counted(self.checked_answers, 'training answer')}"
        else:
            checked = f"{extent} {display.size(self.checked_bytes)} of the training text"

        is_from_earlier_release = bool(self.sampled_bytes)  # which measured in another way
        if self.recites or is_from_earlier_release:
            from steadygpt.addons.verdict.recited_text import what_it_recites

            return f"{subject} {what_it_recites(self, checked)}."
        if self.checked_answers:
            return f"{subject} gave no answer and no long passage word for word, of {checked}."
        return f"{subject} wrote no long passage word for word, of {checked}."

    def quotations(self) -> list[str]:
        """Quote what it recited. This may be private, so it belongs in no export."""
        if not (self.recited_lines or self.longest_recited):
            return []
        from steadygpt.addons.verdict.recited_text import quote_recited

        return quote_recited(self)


def overlap_sentence(form: str, share: float) -> str:
    """Return a sentence on how much of the held-out text was trained on."""
    effect = ", which flatters it." if share >= FLATTERS_FROM else "."
    sentence = form.format(percent(share)) + effect
    return sentence[0].upper() + sentence[1:]


def percent(share: float) -> str:
    """Format a share, so that only none reads as 0% and only all as 100%."""
    if 0 < share < 0.001:
        return "under 0.1%"
    if 0.99 < share < 1:
        return "over 99%"
    return f"{share:.1%}" if 0 < share < 0.1 else f"{share:.0%}"
