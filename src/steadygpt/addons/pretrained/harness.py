"""Running the tasks of lm-evaluation-harness on our models."""

import difflib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lm_eval
from lm_eval.tasks import TaskManager

from steadygpt.addons.pretrained.harness_model import HarnessModel
from steadygpt.addons.pretrained.hf_models import quiet_and_offline
from steadygpt.errors import UserError
from steadygpt.inference.language_model import LanguageModel

Scores = dict[str, dict[str, Any]]  # by task, and then by names like "acc,none"

_MOST_CAUSE_CHARS = 300


class Tasks:
    """The harness's own tasks by name, and YAML files of tasks.

    Each is loaded at once, so that a fault in one shows before any model is scored.
    """

    def __init__(self, names: list[str]) -> None:
        """Load the tasks of `--tasks`. Each is a YAML file, or a built-in name or pattern."""
        files = [name for name in names if name.endswith((".yaml", ".yml"))]
        built_in = [name for name in names if name not in files]
        for name in files:
            if not Path(name).expanduser().is_file():
                raise UserError(f"There is no task file at {name}. Check --tasks.")
        logging.getLogger("lm_eval").setLevel(logging.ERROR)
        # Listing the harness's own tasks takes seconds, so that is done only if one is wanted.
        self._manager = TaskManager(include_defaults=bool(built_in))
        self._names = [str(Path(name).expanduser()) for name in files]
        for name in built_in:
            self._names += self._matching(name)
        for name in self._names:
            remedy = "The harness's own tasks fetch their data from the Hugging Face hub."
            with _explaining(f"The task {name} could not be loaded", remedy):
                self._manager.load(name)

    def _matching(self, pattern: str) -> list[str]:
        """List the harness's tasks that a name or a pattern matches, or refuse it with a hint."""
        matches = self._manager.match_tasks([pattern])
        if matches:
            return list(matches)
        similar = difflib.get_close_matches(pattern, self._manager.all_tasks, n=3)
        hint = f"Did you mean {' or '.join(similar)}?" if similar else "Run: lm-eval ls tasks"
        raise UserError(f"lm-evaluation-harness has no task {pattern}. {hint}")

    def score(
        self, model: LanguageModel, model_options: dict[str, Any], task_options: dict[str, Any]
    ) -> Scores:
        """Run all the tasks on a model, and return each task's scores.

        `model_options` go to lm-eval's model class, like `batch_size`. `task_options` go to its
        `simple_evaluate`, like `limit`.
        """
        options = {"tasks": self._names, "task_manager": self._manager, "log_samples": False}
        with (
            _explaining("lm-evaluation-harness failed", "It may not suit this model."),
            quiet_and_offline(),
        ):
            harness_model = HarnessModel(model, **model_options)
            report = lm_eval.simple_evaluate(harness_model, **options, **task_options)
        return dict(report["results"])


@contextmanager
def _explaining(what_failed: str, remedy: str) -> Iterator[None]:
    """Turn any exception inside the block into a short `UserError`, without a traceback."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # a task's own code and its data can raise anything
        on_one_line = " ".join(f"{type(error).__name__}: {error}".split())
        cause = on_one_line[:_MOST_CAUSE_CHARS]
        raise UserError(f"{what_failed} ({cause}). Check the task and its data. {remedy}") from None
