"""A run's verdict, as `run.json` holds it and as people read it."""

from dataclasses import dataclass, field, fields
from typing import Any

from steadygpt.support import display

RECITES_FROM = 0.1  # of the sampled text
FEWEST_BYTES = 1000  # of held-out text, for a score that is more than a hint
SHOWN_CHARACTERS = 160
_PARTS = {
    "all": "There is no verdict",
    "base": "The check of what its base was trained on is left out",
    "initial": "The score before tuning is left out",
    "baseline": "The counting baseline is left out",
    "recitation": "The check for recited text is left out",
}


@dataclass
class Verdict:
    bits_per_byte: float | None = None
    scored_share: float = 1.0  # of the held-out text, from its start
    scored_bytes: int = 0
    seen_by_base: float = 0.0  # the share of the held-out text that its base was trained on
    base_recites: bool = False
    baseline_bits_per_byte: float | None = None
    baseline_fitted_share: float = 1.0
    initial_bits_per_byte: float | None = None
    initial_margin: float = 0.0  # where it is estimated, the share by which it may be off
    recited_share: float | None = None
    longest_recited: str = ""
    sampled_bytes: int = 0
    searched_share: float = 1.0
    sampled_is_best: bool = True
    can_train_on: bool = True
    next_step: str = ""
    next_command: str = ""
    left_out: dict[str, str] = field(default_factory=dict)  # each part's reason

    @classmethod
    def of(cls, record: dict[str, Any]) -> "Verdict | None":
        stored, names = record.get("verdict"), {each.name for each in fields(cls)}
        return cls(**{name: stored[name] for name in names & stored.keys()}) if stored else None

    @property
    def change(self) -> float:
        """By tuning, as a share of the score before it. 0 where an estimate cannot tell."""
        if not (self.bits_per_byte and self.initial_bits_per_byte):
            return 0
        change = self.bits_per_byte / self.initial_bits_per_byte - 1
        return change if abs(change) > self.initial_margin else 0

    @property
    def is_worse(self) -> bool:
        return self.change > 0

    @property
    def recites(self) -> bool:
        return (self.recited_share or 0) >= RECITES_FROM

    def lines(self) -> list[str]:
        """Without the next step's command, which must not be wrapped."""
        lines = [self._score(), self._baseline(), self.doubt(), self._recitation()]
        if self.base_recites:
            lines.append("Its base recites its own training text, and this model may do so too.")
        for reason in dict.fromkeys(self.left_out.values()):
            parts = [_PARTS.get(part, part) for part, why in self.left_out.items() if why == reason]
            if len(parts) > 1:
                parts = ["The counting baseline and the check for recited text are left out"]
            lines.append(f"{parts[0]}, since {reason}.")
        return [line for line in (*lines, self.next_step) if line]

    def _score(self) -> str:
        bits, before = self.bits_per_byte, self.initial_bits_per_byte
        if bits is None:
            return ""
        part = "" if self.scored_share == 1 else f"the first {100 * self.scored_share:.2g}% of "
        score = f"{bits:.3f} bits per byte of {part}the held-out text"
        if before is None:
            return f"The model needs {score}. Fewer is better."
        effect = "the model worse" if self.is_worse else "the model better"
        return (
            f"Tuning made {effect if self.change else 'no clear change'}: it needs {score}, and "
            f"needed {'about ' if self.initial_margin else ''}{before:.3f} before."
        )

    def _baseline(self) -> str:
        bits, counted = self.bits_per_byte, self.baseline_bits_per_byte
        if bits is None or not counted:
            return ""
        share = self.baseline_fitted_share
        text = "the training text" if share == 1 else f"{100 * share:.2g}% of the training text"
        gap = f"{abs(1 - bits / counted):.0%} {'better' if bits < counted else 'worse'} than"
        gap = "as good as" if gap.startswith("0%") else gap
        return f"That is {gap} counting n-grams in {text}, which needs {counted:.3f}."

    def doubt(self) -> str:
        if self.seen_by_base:
            share = f"{self.seen_by_base:.0%}"
            return f"Its base was trained on {share} of the held-out text, which flatters it."
        if 0 < self.scored_bytes < FEWEST_BYTES:
            return f"Only {display.size(self.scored_bytes)} were scored, so that is a rough figure."
        return ""

    def _recitation(self) -> str:
        if (share := self.recited_share) is None:
            return ""
        who = "It" if self.sampled_is_best else "The last checkpoint"
        samples, where = f"{display.size(self.sampled_bytes)} of samples", "the training text"
        if self.searched_share < 1:
            where = f"the first {100 * self.searched_share:.2g}% of {where}"
        if not share:
            return f"{who} copied no long passage from {where}, in {samples}."
        habit = "recites" if self.recites else "seldom copies"
        found = f"{who} {habit}: {share:.0%} of {samples} is in long passages from {where}."
        if not (passage := " ".join(self.longest_recited.split())):
            return found
        passage = passage[:SHOWN_CHARACTERS] + "..." if passage[SHOWN_CHARACTERS:] else passage
        return f'{found} The longest has {len(self.longest_recited):,} characters: "{passage}"'

    def describe(self) -> str:
        return "\n".join(filter(None, [*map(display.wrapped, self.lines()), self.next_command]))
