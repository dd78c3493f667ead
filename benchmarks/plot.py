"""The picture of loss against wall time."""

import statistics
from pathlib import Path

import matplotlib.pyplot as plt

QUICK_START_BITS, A100_BITS = 2.712, 2.12  # nanoGPT's published 1.88 and 1.4697 nats a character


def plot_loss_against_time(results: dict[str, list[dict]], path: Path) -> None:
    figure, axes = plt.subplots(figsize=(7, 3.8), layout="constrained")
    for index, (name, rounds) in enumerate(results.items()):
        if "curve" not in rounds[0]:
            seconds = statistics.median(figures["seconds"] for figures in rounds)
            axes.plot(
                seconds, QUICK_START_BITS, "ks", label="nanoGPT's CPU quick start, at its end"
            )
            continue
        for number, figures in enumerate(rounds):
            times = [when - figures["began"] for when, _ in figures["curve"]]
            bits = [value for _, value in figures["curve"]]
            label = None if number else f"{name}.yaml"
            axes.plot(times, bits, "o-", color=f"C{index}", markersize=4, linewidth=1, label=label)
    for level, label in ((QUICK_START_BITS, "nanoGPT on a CPU"), (A100_BITS, "nanoGPT on an A100")):
        axes.axhline(level, color="gray", linestyle=":", linewidth=1)
        axes.text(45, level + 0.01, label, color="gray", ha="center", va="bottom")
    axes.set(xlabel="seconds since the process started", ylabel="validation bits per byte")
    axes.set(xlim=(0, None), ylim=(1.95, 2.85), title="Tiny Shakespeare, one line for each seed")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="center right")
    figure.savefig(path, dpi=110)
