"""The Tiny Shakespeare recipes as whole processes with cold caches, beside any other command."""

from argparse import Namespace
from functools import partial
from pathlib import Path

import yaml

from benchmarks import ROOT
from benchmarks.processes import Figures, call, fit, run
from benchmarks.rounds import column, in_turn, print_table, ratio

CONFIGS = ("shakespeare_fast", "shakespeare_char", "shakespeare")
OUTSIDE = "outside command"


def loss(options: Namespace) -> None:
    """Time and score the Shakespeare recipes on --text, beside any --against COMMAND."""
    text = options.text or call(download_shakespeare)["path"]  # now, so that it is not timed
    flags = [f"--data.path={text}", *options.flags]
    if options.toy:
        flags += ["--trainer.max_steps=4", "--trainer.val_check_interval=2"]

    def run_recipe(config: str, seed: int) -> Figures:
        return fit(config, *flags, f"--seed_everything={seed}", read=_validation_curve)

    contenders = {config: partial(run_recipe, config) for config in CONFIGS}
    if options.against:
        contenders[OUTSIDE] = lambda _: run(options.against, options.against_dir or Path())
    results = in_turn(contenders, options.rounds)

    rows = []
    for name, rounds in results.items():
        row = {"Run": name, "Seconds": column(rounds, "seconds", 1), "Bits per byte": ""}
        if name != OUTSIDE:
            row["Bits per byte"] = column(rounds, "bits_per_byte", 3)
        if options.against:
            row["Times sooner"] = ratio(results[OUTSIDE], rounds, "seconds")
        rows.append(row)
    print_table("Time to a loss", rows)
    if options.plot:
        from benchmarks.suites.plot import plot_loss_against_time

        plot_loss_against_time(results, options.plot)


def download_shakespeare() -> Figures:
    """Fetch the text that the recipes name, and return its `path` in the cache."""
    from steadygpt.data.reading.download import download
    from steadygpt.support.places import Place

    config = yaml.safe_load((ROOT / "configs/shakespeare.yaml").read_text())
    return {"path": str(download(Place(config["data"]["path"])))}


def _validation_curve(run_folder: Path) -> Figures:
    """Read the time of day and the bits per byte of each validation."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run_folder)).Reload()
    points = events.Scalars("val_bits_per_byte")
    return {"curve": [(point.wall_time, point.value) for point in points]}
