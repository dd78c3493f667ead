"""Runs of `fit --budget` on a text that is split once, so that all contenders get the same sets."""

import tempfile
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import ROOT
from benchmarks.journal import fingerprint, remembered
from benchmarks.processes import Figures, caches_in, call, fit, record_of
from benchmarks.rounds import Row, print_progress, spread

VALIDATION_BYTES = 200_000
TUNING_VALIDATION_BYTES = 8000  # so short that a large model can score all of it
TOY_FLOPS_PER_SECOND = 2e8  # a toy run's budget is in FLOPs, so a busy machine cannot fail it


@dataclass
class BudgetRuns:
    """The runs on one text. Its sets are `train.txt` and `val.txt` in `folder`."""

    options: Namespace
    text: Path
    validation_bytes: int
    folder: Path
    our_runs: list[Figures] = field(default_factory=list)  # those of this checkout

    @property
    def key(self) -> list:
        """What stands for the two sets in the journal."""
        return [self.text.name, fingerprint(self.text), self.validation_bytes, self.options.toy]

    def run(self, budget_seconds: float, seed: int, *flags: str, checkout: Path = ROOT) -> Figures:
        """Run a checkout's `fit --budget` with cold caches, unless the journal has that run."""
        budget = f"{budget_seconds:g}s"
        if self.options.toy:
            budget = f"{budget_seconds * TOY_FLOPS_PER_SECOND:g}"
        settings = [f"--budget={budget}", f"--seed_everything={seed}", *flags]
        # Stating the limit keeps a plan from scoring only a part of the validation set.
        settings += ["--trainer.limit_val_batches=1.0", *self.options.flags]
        sets = [f"--data.path={self.folder}/train.txt", f"--data.val_path={self.folder}/val.txt"]

        def measure() -> Figures:
            return fit(None, *sets, *settings, checkout=checkout, read=_outcome)

        key = [fingerprint(checkout / "src"), *self.key, *settings]
        figures = remembered(self.options.journal, key, measure)
        figures["budget_seconds"] = budget_seconds
        if checkout == ROOT:
            self.our_runs.append(figures)
        return figures

    def run_aloud(self, budget_seconds: float, seed: int) -> Figures:
        """Run our `fit --budget`, and print its figures, as `in_turn` does for its contenders."""
        figures = self.run(budget_seconds, seed)
        print_progress(f"round {seed}, steadygpt", figures)
        return figures


def runs_on_each_text(
    options: Namespace, validation_bytes: int = VALIDATION_BYTES
) -> Iterator[BudgetRuns]:
    """Split each of `--texts` in turn, and remove its sets when the next is asked for."""
    for text in options.texts:
        with tempfile.TemporaryDirectory() as folder:
            call(write_sets, text, validation_bytes, folder, **caches_in(folder))
            yield BudgetRuns(options, text, validation_bytes, Path(folder))


def write_sets(text: str, validation_bytes: int, folder: str) -> None:
    """Hold out the text's end, up to a tenth of it, and take its copies out of the rest."""
    from steadygpt.data.preparing import prepare_corpus
    from steadygpt.data.settings import TextSettings

    share = min(0.1, validation_bytes / Path(text).stat().st_size)
    corpus = prepare_corpus(TextSettings((text,), val_fraction=share, split="cut"), "bytes")
    for part in ("train", "val"):
        tokens = corpus.tokens(part)
        text_bytes = tokens[tokens < 256].astype("uint8")  # a higher token ends a document
        Path(folder, f"{part}.txt").write_bytes(text_bytes.tobytes())


def _outcome(run_folder: Path) -> Figures:
    """Read what a run chose, how many steps it planned and made, and what it left on the disk."""
    record = record_of(run_folder)
    # A run that changes its length to end on time keeps its first plan in `decay_steps`.
    planned_steps = record["config"]["model"]["decay_steps"] or record["planned_steps"]
    files = [path.lstat() for path in run_folder.rglob("*") if path.is_file()]
    bytes_by_inode = {file.st_ino: file.st_size for file in files}  # hard links count once
    return {
        "steps": record["step"],
        "made_over_planned": record["step"] / planned_steps,
        "parameters": record["parameters"],
        "disk_gb": sum(bytes_by_inode.values()) / 1e9,
        "config": record["config"],
    }


def plan_cells(runs: list[Figures]) -> Row:
    """Return a table's cells on how well these runs kept to their plans."""
    time_shares = [run["seconds"] / run["budget_seconds"] for run in runs]
    return {
        "Steps made / planned": spread(run["made_over_planned"] for run in runs),
        "Took / budget": spread(time_shares),
    }
