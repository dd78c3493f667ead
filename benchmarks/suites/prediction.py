"""How true the memory and the time of a step are that `review --measure` predicts."""

import json
from argparse import Namespace

from benchmarks import STORY
from benchmarks.processes import STEADYGPT, Figures, fit, run
from benchmarks.rounds import Row, column, in_turn, print_table, ratio

# A short run of each config.
FLAGS = {
    "gpt_small": ["--trainer.max_steps=100"],
    "shakespeare": ["--trainer.max_steps=40"],
    # Its only save is the last, which is never in the background, so `review` must not expect that.
    "the_verdict": [
        "--trainer.max_steps=5",
        "--checkpoint.save_top_k=0",
        "--checkpoint.background=false",
    ],
}
TOY_FLAGS = {"gpt_small": ["--trainer.max_steps=4"]}


def prediction(options: Namespace) -> None:
    """Compare what `review --measure` predicts with what a short `fit` measures."""
    flags = TOY_FLAGS if options.toy else FLAGS
    rows = (_compare(config, flags[config], options) for config in flags)
    print_table("review --measure against fit", rows)


def _compare(config: str, config_flags: list[str], options: Namespace) -> Row:
    """Review a run, in turn with making it."""
    flags = [f"--data.path={STORY}", *config_flags, *options.flags]
    clock = "--trainer.callbacks=benchmarks.callbacks.StepClock"
    contenders = {
        "review": lambda _: _review(config, flags),
        "fit": lambda _: fit(config, *flags, clock),
    }
    predicted, measured = in_turn(contenders, options.rounds).values()
    return {
        "Config": f"{config}.yaml",
        "Peak GB": column(measured, "peak_gb"),
        "Predicted / measured memory": ratio(predicted, measured, "peak_gb"),
        "Seconds a step": column(measured, "step_seconds", 3),
        "Predicted / measured time": ratio(predicted, measured, "step_seconds"),
    }


def _review(config: str, flags: list[str]) -> Figures:
    """Return the seconds of a step and the peak memory that `review` predicts."""
    command = [*STEADYGPT, "review", f"--config=configs/{config}.yaml", *flags]
    printed = run([*command, "--trainer.accelerator=cpu", "--measure", "--json"])["printed"]
    budget = json.loads(printed.splitlines()[-1])["budget"]
    return {"step_seconds": budget["step_seconds"], "peak_gb": budget["memory_bytes"] / 1e9}
