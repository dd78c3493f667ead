"""How true the tool's own figures are: the time that a run records, and what `review` predicts."""

import json
import sys
from argparse import Namespace
from pathlib import Path

from benchmarks.measuring import column, contender, fit, in_turn, print_table, ratio, run, spread
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.launches import read_launches

STORY = "--data.path configs/texts/the_ferry.txt"
LAST_SAVE_ALONE = "--checkpoint.background false"  # which is never in the background
PLANS = {
    "gpt_small": "--trainer.max_steps 100",
    "shakespeare": f"{STORY} --trainer.max_steps 40",
    "the_verdict": f"{STORY} --trainer.max_steps 5 --checkpoint.save_top_k 0 {LAST_SAVE_ALONE}",
}


def _recorded(run_folder: Path) -> dict:
    (launch,) = read_launches(RunFolder(run_folder))
    total = sum(sum(epoch.seconds.values()) for epoch in launch.epochs)
    return {"recorded": total, "step": launch.step_seconds.median}


def recording(options: Namespace) -> None:
    field = {
        "fit": lambda _: fit("gpt_small", read=_recorded),
        "cost": lambda _: contender("recording_cost"),
    }
    runs, costs = in_turn(field, options.rounds).values()
    share = spread((100 * each["recorded"] / each["seconds"] for each in runs), 1)
    cost = spread(100 * c["step"] / r["step"] for c, r in zip(costs, runs, strict=True))
    headings = ["Seconds", "Bits per byte", "% of them recorded", "Recording, % of a step"]
    row = [column(runs, "seconds", 1), column(runs, "bits_per_byte", 3), share, cost]
    print_table("gpt_small.yaml, with a cold cache", headings, [row])


def prediction(options: Namespace) -> None:
    def predicted(config: str) -> dict:
        command = [sys.executable, "-m", "src.cli", "review", f"--config=configs/{config}.yaml"]
        printed = run([*command, *PLANS[config].split(), "--measure", "--json"])[1]
        budget = json.loads(printed.splitlines()[-1])["budget"]
        return {"step": budget["step_seconds"], "peak_gb": budget["memory_bytes"] / 1e9}

    def row(config: str) -> list[str]:
        field = {
            "review": lambda _: predicted(config),
            "fit": lambda _: fit(config, *PLANS[config].split(), read=_recorded),
        }
        said, found = in_turn(field, options.rounds).values()
        memory = (
            f"{said[0]['peak_gb']:.2f}",
            column(found, "peak_gb"),
            ratio(said, found, "peak_gb"),
        )
        return [config, *memory, column(found, "step", 3), ratio(said, found, "step")]

    headings = ["Config", "Predicted GB", "Peak GB", "Ratio", "Seconds a step", "Predicted / that"]
    print_table("review --measure against fit", headings, [row(config) for config in PLANS])
