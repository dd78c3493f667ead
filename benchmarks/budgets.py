"""`--budget` beside the shipped configs at equal wall time, and how close to its time it ends."""

import json
import math
from argparse import Namespace
from pathlib import Path

from benchmarks.measuring import column, fit, in_turn, print_table, spread

PROBE_STEPS = 30


def _times(run: Path) -> dict:
    (launch,) = json.loads((run / "timing.json").read_text())["launches"]
    record = json.loads((run / "run.json").read_text())
    return {"step": launch["step_seconds"]["median"], "steps": record["step"]}


def _rivals(configs: list[str], flags: list[str], seconds: float, lengths: list[float]) -> dict:
    """Each config with the steps that a short probe says will fit."""
    field = {}
    for config in configs:
        once = "--trainer.val_check_interval=1000000", "--model.compile=false"
        probe = fit(config, *flags, *once, f"--trainer.max_steps={PROBE_STEPS}", read=_times)
        fitting = PROBE_STEPS + (seconds - probe["seconds"]) / probe["step"]
        for steps in (math.floor(share * fitting) for share in lengths):
            if steps >= PROBE_STEPS:
                length = [*flags, *once, f"--trainer.max_steps={steps}"]
                field[f"{config}, {steps} steps"] = lambda seed, config=config, length=length: fit(
                    config, *length, f"--seed_everything={seed}"
                )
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

            def ours(seed: int, flags: list[str] = flags, seconds: float = seconds) -> dict:
                return fit(None, *flags, f"--budget={seconds}s", f"--seed_everything={seed}")

            # Only the best of the rivals' first round is run with the other seeds.
            first = in_turn(_rivals(options.rivals, flags, seconds, options.lengths), 1)
            name = min(first, key=lambda name: first[name][0]["bits_per_byte"], default=None)
            results = in_turn({"budget": ours}, options.rounds)["budget"]
            row = [text.name, f"{seconds:g}", spread(r["seconds"] / seconds for r in results)]
            row.append(column(results, "bits_per_byte", 3))
            if name:
                config, steps = name.removesuffix(" steps").split(", ")
                length = (
                    *flags,
                    "--trainer.val_check_interval=1000000",
                    "--model.compile=false",
                    f"--trainer.max_steps={steps}",
                )
                more = [
                    fit(config, *length, f"--seed_everything={n}") for n in range(1, options.rounds)
                ]
                theirs = first[name] + more
                row += [name, column(theirs, "seconds", 1), column(theirs, "bits_per_byte", 3)]
            rows.append(row + [""] * (7 - len(row)))
    headings = ["Text", "Budget, s", "Took / budget", "Bits per byte"]
    print_table("Budgets", [*headings, "The best config", "Its seconds", "Its bits per byte"], rows)
