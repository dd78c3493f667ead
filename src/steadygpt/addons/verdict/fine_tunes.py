"""The parts of a verdict that only a fine-tune has: what its base has seen, and what it scored.

The base is the model that the fine-tune began from. What cannot be measured goes into
`verdict.left_out`, with the reason.
"""

from typing import TYPE_CHECKING, Any

from steadygpt.addons.verdict.lineage import in_current_form
from steadygpt.addons.verdict.passages import trained_share
from steadygpt.addons.verdict.verdict import Verdict
from steadygpt.training.text.on_disk import TextOnDisk

if TYPE_CHECKING:
    from steadygpt.training.run import Run


def add_seen_by_base(verdict: Verdict, run: "Run", text: TextOnDisk, seconds: float) -> None:
    """Record how much of the validation text the base, the model before tuning, was trained on.

    The search stops after `seconds`. Even a base that was trained on the same files may have had
    another train/validation split.
    """
    # The run stored facts on its base when it began. `in_current_form` upgrades an older format.
    base = in_current_form(run.state.request.get("base", {}))
    verdict.base_recites = base["recites"]  # whether it reproduces its training text verbatim
    share = trained_share(text.corpus, "val", verdict.scored_share, base["training_sets"], seconds)
    if share is None:
        verdict.left_out["base"] = "that text is not in the cache, or is too long to search"
    elif share == 0 and base["has_unknown_text"]:  # the text may be in what could not be searched
        verdict.left_out["base"] = "not all of that text is at hand"
    else:
        verdict.seen_by_base = share


def add_initial_score(verdict: Verdict, initial: dict[str, Any], windows: int) -> None:
    """Add the score from before tuning, if it covers the same validation text as the final score.

    `initial` is the stored score from before. `windows` is how many sequences the final one covers.
    """
    has_same_windows = initial.get("windows") == windows
    # Release 0.3 stored no count, but the share of a validation's batches that it had scored
    # before tuning. So a share of 1 also means the very batches of the final score.
    has_all_batches = initial.get("scored_share") == 1
    if has_same_windows or has_all_batches:
        verdict.initial_bits_per_byte = initial["bits_per_byte"]
    else:
        verdict.left_out["initial"] = "this run did not score it on the same tokens"
