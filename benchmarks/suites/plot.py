"""The picture of loss against wall time."""

import statistics
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.rounds import Rounds

# nanoGPT's published 1.88 and 1.4697 nats a character, in bits per byte.
QUICK_START_BITS = 2.712
A100_BITS = 2.12


def plot_loss_against_time(results: dict[str, Rounds], path: Path) -> None:
    """Draw a line for each of our runs, and nanoGPT's published losses."""
    figure, axes = plt.subplots(figsize=(7, 3.8), layout="constrained")
    for index, (name, rounds) in enumerate(results.items()):
        if "curve" not in rounds[0]:  # the outside command
            seconds = statistics.median(figures["seconds"] for figures in rounds)
            label = "nanoGPT's CPU quick start, at its end"
            axes.plot(seconds, QUICK_START_BITS, "ks", label=label)
            continue
        for figures in rounds:
            times = [when - figures["began"] for when, _ in figures["curve"]]
            bits = [value for _, value in figures["curve"]]
            (line,) = axes.plot(times, bits, "o-", color=f"C{index}", markersize=4, linewidth=1)
        line.set_label(f"{name}.yaml")  # once for all its seeds
    for level, label in ((QUICK_START_BITS, "nanoGPT on a CPU"), (A100_BITS, "nanoGPT on an A100")):
        axes.axhline(level, color="gray", linestyle=":", linewidth=1)
        axes.text(45, level + 0.01, label, color="gray", ha="center", va="bottom")
    axes.set(xlabel="seconds since the process started", ylabel="validation bits per byte")
    axes.set(xlim=(0, None), ylim=(1.9, 2.85), title="Tiny Shakespeare, one line for each seed")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="center right")
    figure.savefig(path, dpi=110)
