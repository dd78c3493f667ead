"""`evaluate --tasks`: scoring models with lm-evaluation-harness, and showing its results."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import redirect_stdout
from numbers import Real
from typing import Any

from steadygpt.errors import UserError
from steadygpt.inference.language_model import LanguageModel
from steadygpt.support.display import table


def score_tasks(
    models: Iterator[LanguageModel], task_names: list[str], options: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """Run the tasks on each model in turn, and return the harness's results for each.

    `models` builds each model as it is asked for. `options` are the flags of `evaluate` that were
    given for tasks, like `limit` and `model_args`.
    """
    try:
        from steadygpt.addons.pretrained.harness import Tasks
        from steadygpt.addons.pretrained.harness_model import model_options
    except ImportError:
        raise UserError(
            '--tasks needs lm-evaluation-harness. Run: pip install "lm-eval[hf]"'
        ) from None
    task_options = dict(options)
    # `model_args` is for HFLM, the harness's wrapper around a model. The rest are for the tasks.
    hflm_options = model_options(task_options.pop("model_args", ""))
    rows = []
    with redirect_stdout(sys.stderr):  # the harness prints as it goes
        tasks = Tasks(task_names)
        for model in models:
            rows.append({"results": tasks.score(model, hflm_options, task_options)})
            del model  # before the next is built, so that only one is in memory
    return rows


def task_table(rows: list[dict[str, Any]]) -> str:
    """Return a table with a line for each model, task and metric."""
    lines = []
    for row in rows:
        for task, results in row["results"].items():
            lines += [[row["model"], task, *cells] for cells in _metric_cells(results)]
    return table(["model", "task", "metric", "score", "standard error"], lines)


def _metric_cells(results: dict[str, Any]) -> Iterator[list[str]]:
    """Yield the name, the score and the standard error of each metric of one task.

    The harness keys a score by its metric and its filter, like "acc,none", and keys the standard
    error as "acc_stderr,none". A key without a comma, like "alias", is no score.
    """
    for key, score in results.items():
        if "," in key and "_stderr," not in key:
            standard_error = results.get(key.replace(",", "_stderr,", 1))
            yield [key.removesuffix(",none"), _cell(score), _cell(standard_error)]


def _cell(value: object) -> str:
    """Format a number. Where the harness has none, it gives "N/A", and the cell stays empty."""
    return f"{value:.4f}" if isinstance(value, Real) else ""
