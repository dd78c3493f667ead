"""`--budget` beside the shipped configs at equal wall time, and how close to its time it ends."""

import json
import math
from argparse import Namespace
from collections.abc import Callable
from functools import cache
from pathlib import Path

from benchmarks.measuring import Figures, column, fit, in_turn, print_table, spread

PROBE_STEPS, PROBE_SECONDS = 30, 8


def _times(run: Path) -> dict:
    (launch,) = json.loads((run / "timing.json").read_text())["launches"]
    record = json.loads((run / "run.json").read_text())
    return {"step": launch["step_seconds"]["median"], "steps": record["step"]}


def _seeded(config: str | None, *flags: str) -> Callable[[int], Figures]:
    """Each seed is run once, so that the round which picks the best rival counts as its first."""
    return cache(lambda seed: fit(config, *flags, f"--seed_everything={seed}"))


def _steps_that_fit(config: str, flags: list[str], seconds: float) -> float:
    """The first steps are slow, so a short probe sizes a longer one."""
    steps = PROBE_STEPS
    while True:
        probe = fit(config, *flags, f"--trainer.max_steps={steps}", read=_times)
        fitting = steps + (seconds - probe["seconds"]) / probe["step"]
        longer = math.floor(min(fitting, PROBE_SECONDS / probe["step"]))
        if steps > PROBE_STEPS or longer <= PROBE_STEPS:
            return fitting
        steps = longer


def _rivals(configs: list[str], flags: list[str], seconds: float, lengths: list[float]) -> dict:
    """Each config, at these shares of the steps that fit."""
    field = {}
    flags = [*flags, "--trainer.val_check_interval=1000000", "--model.compile=false"]
    for config in configs:
        fitting = _steps_that_fit(config, flags, seconds)
        for steps in (math.floor(share * fitting) for share in lengths):
            if steps >= PROBE_STEPS:
                name = f"{config}, {steps} steps"
                field[name] = _seeded(config, *flags, f"--trainer.max_steps={steps}")
    return field


def budget(options: Namespace) -> None:
    if not options.texts:
        raise SystemExit("The budget suite needs --texts.")
    rows = []
    for text in options.texts:
        # All validate on the same text: a tenth, or the last 200 kB of a large one.
        held_out = min(0.1, round(200_000 / text.stat().st_size, 3))
        flags = [f"--data.path={text.absolute()}", f"--data.val_fraction={held_out}"]
        for seconds in options.budgets:
            rivals = _rivals(options.rivals, flags, seconds, options.lengths)
            first = in_turn(rivals, 1)
            best = min(first, key=lambda name: first[name][0]["bits_per_byte"], default=None)
            field = {best: rivals[best]} if best else {}
            field["budget"] = _seeded(None, *flags, f"--budget={seconds}s")
            results = in_turn(field, options.rounds)
            ours = results["budget"]
            row = [text.name, f"{seconds:g}", spread(r["seconds"] / seconds for r in ours)]
            row.append(column(ours, "bits_per_byte", 3))
            if best:
                theirs = results[best]
                row += [best, column(theirs, "seconds", 1), column(theirs, "bits_per_byte", 3)]
            rows.append(row + [""] * (7 - len(row)))
    headings = ["Text", "Budget, s", "Took / budget", "Bits per byte"]
    print_table("Budgets", [*headings, "The best config", "Its seconds", "Its bits per byte"], rows)
