"""Ranking runs by their best score, where their scores can be compared."""

import math
from collections.abc import Callable
from typing import NamedTuple

from steadygpt.addons.reports.differences import distinguishing_facts
from steadygpt.addons.reports.history import History, run_label
from steadygpt.support.display import as_typed


class Table(NamedTuple):
    """A table of text, for the terminal or for a page."""

    headings: list[str]
    rows: list[list[str]]


def ranking_table(runs: list[History], *, facts_in_one_cell: bool = False) -> Table:
    """Make a table of the runs, the best first, with the facts that set them apart.

    A fact is a setting, device, version or hash, and each gets a column. With `facts_in_one_cell`,
    they share one column, for an HTML page.
    """
    score_heading, scores = _best_scores(runs)
    facts = distinguishing_facts(runs)
    rows = []
    for index in best_first(runs):
        score = f"{scores[index]:.4f}" if scores[index] else "none"
        shown_facts = {key: as_typed(values[index]) for key, values in facts.items()}
        if facts_in_one_cell:
            fact_cells = [", ".join(f"{key} {value}" for key, value in shown_facts.items())]
        else:
            fact_cells = list(shown_facts.values())
        rows.append([run_label(index), runs[index].name, score, *fact_cells])
    fact_headings = ["What sets it apart"] if facts_in_one_cell else list(facts)
    return Table(["", "Run", score_heading, *fact_headings], rows)


def best_first(runs: list[History]) -> list[int]:
    """Return the runs' indices from the best to the worst, or as given if they cannot be ranked."""
    indices = list(range(len(runs)))
    if ranking_caveat(runs):
        return indices
    _, scores = _best_scores(runs)
    # A lower score is better, and a run without a score comes last.
    return sorted(indices, key=lambda index: scores[index] or math.inf)


def _best_scores(runs: list[History]) -> tuple[str, list[float | None]]:
    """Return the name of the score that ranks the runs, and each run's best value of that score.

    The score is bits per byte, which compares across tokenizers. If no run has it, as with a user's
    own data module, the score is the validation loss.
    """
    bits_per_byte = [run.record.get("best_val_bits_per_byte") for run in runs]
    if any(bits_per_byte):
        return "Best bits per byte", bits_per_byte
    return "Best validation loss", [run.record.get("best_val_loss") for run in runs]


def ranking_caveat(runs: list[History]) -> str:
    """Warn that the runs were validated on different texts, or return "" if they can be ranked."""
    # Runs share a validation text if they split one text alike, or name the same val_path.
    is_same_text = _all_agree(runs, _split_key) or _all_agree(runs, _val_path_key)
    # They must also score the same amount of that text.
    if is_same_text and _all_agree(runs, _scored_amount_key):
        return ""
    return (
        "These runs differ in their validation text, so their losses may not compare, and they are "
        "not ranked. Give them the same data.val_path and trainer.limit_val_batches 1.0, or score "
        "them on one text with evaluate."
    )


def _all_agree(runs: list[History], describe: Callable[[History], object]) -> bool:
    """Tell whether `describe` gives the same value for all runs.

    Values are compared by `repr`, to tell 1 from 1.0. For `trainer.limit_val_batches`, 1 means one
    batch and 1.0 means all batches.
    """
    return len({repr(describe(run)) for run in runs}) == 1


def _split_key(run: History) -> object:
    """Return a key that is equal for runs that split the same text in the same way.

    Such runs have the same validation text, so they can be ranked.
    """
    # For each text: the method that split it, like "cut", and the size of its validation part.
    splits = [(source["split"], source["parts"]["val"]["bytes"]) for source in run.sources]
    return run.record["hashes"].get("text"), splits


def _val_path_key(run: History) -> object:
    """Return a key that is equal for runs with the same `data.val_path`, which can be ranked.

    For a run without that setting, the key is the run's folder, which equals no other run's key.
    """
    val_sources = [source for source in run.sources if source["validation_only"]]
    if not val_sources:
        return run.run.path
    return [(source["name"], source["parts"]["val"]["bytes"]) for source in val_sources]


def _scored_amount_key(run: History) -> object:
    """Return a key that is equal for runs that score the same amount of their validation text.

    Runs with different keys were scored on different parts of the text, and cannot be ranked.
    """
    settings = run.settings
    limit = settings.get("trainer.limit_val_batches") or 1.0
    if isinstance(limit, int):  # a number of batches and not a share, so their size matters
        return limit, settings.get("data.batch_size"), settings.get("data.context_length")
    return limit
