"""How long training waits for a save, and what recovery makes of bad data and of a wild rate."""

import json
import re
import statistics
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

from benchmarks.measuring import Failed, column, fit, in_turn, print_table, ratio, run, spread

# 124M parameters, with steps that are short but leave time for a write between two validations.
LARGE = (
    "--config configs/gpt2_124m.yaml --data.path configs/texts/the_ferry.txt --data.split cut "
    "--data.val_fraction 0.01 --data.test_fraction 0 --data.context_length 128 --data.batch_size 1 "
    "--data.global_batch_size 1 --model.warmup 0 --model.compile false --trainer.max_steps 25 "
    "--trainer.val_check_interval 8 --trainer.accelerator cpu --sample.max_new_tokens 0 "
    "--checkpoint.save_top_k -1 --trainer.callbacks benchmarks.callbacks.SaveClock"
)
RECOVERING = (
    "--trainer.max_steps=600 --trainer.val_check_interval=50 --sample.max_new_tokens=0 "
    "--trainer.gradient_clip_val=null --model.qk_norm=false"
)


def _wait(*arguments: str, folder: Path | None = None) -> dict:
    with tempfile.TemporaryDirectory() as root:
        command = [sys.executable, "-m", "src.cli", "fit", *LARGE.split(), *arguments]
        command += ["--trainer.default_root_dir", root]
        code = {"cwd": folder, "PYTHONPATH": f"{folder}/src"} if folder else {}
        figures, printed = run(command, **code)
    return figures | {"wait": statistics.median(map(float, re.findall(r"waited (.*)", printed)))}


def saving(options: Namespace) -> None:
    """`--against_dir` may name another checkout, with `callbacks.py` in it, to be timed as well."""
    field = {
        "In the background": lambda _: _wait(),
        "In the foreground": lambda _: _wait("--checkpoint.background=false"),
    }
    if options.against_dir != Path():
        field["The other checkout"] = lambda _: _wait(folder=options.against_dir.absolute())
    results = in_turn(field, options.rounds)
    ours = results["In the background"]
    rows = [
        [name, column(each, "wait"), ratio(ours, each, "wait"), column(each, "peak_gb")]
        for name, each in results.items()
    ]
    headings = ["A top-k file and last.ckpt", "Seconds waited", "The first row's / that", "Peak GB"]
    print_table("Saving 124M parameters", headings, rows)


def recovery(options: Namespace) -> None:
    on, bad = "--recovery.enabled=true", "--trainer.callbacks=benchmarks.callbacks.BadStretch"
    # The rate climbs for half the run, so the model has learned something when it blows up.
    wild = [
        "--model.optimizer=adamw",
        "--model.peak_lr=3",
        "--model.warmup=0.5",
        "--model.embedding_lr=null",
        "--model.head_lr=null",
    ]
    cases = {
        "Clean": (),
        "Clean, with recovery": (on,),
        "A bad stretch": (bad,),
        "A bad stretch, with recovery": (bad, on),
        "A wild rate, with recovery": (*wild, on),
    }
    recipe = [*RECOVERING.split(), "--data.max_train_bytes=null"]
    recipe += [f"--data.path={options.text}"] if options.text else []

    def outcome(run_folder: Path) -> dict:
        from steadygpt.addons.reports.history import read_logged
        from steadygpt.runs.folder import RunFolder

        record = json.loads((run_folder / "run.json").read_text())
        curve = read_logged(RunFolder(run_folder)).curves["val_loss"]
        actions = [event["action"] for event in record["events"]]
        counts = {action: actions.count(action) for action in ("skipped", "went_back")}
        return counts | {"loss": max(curve.items())[1]}

    def measure(flags: tuple[str, ...]):
        return lambda seed: fit(
            "shakespeare_fast", f"--seed_everything={seed}", *recipe, *flags, read=outcome
        )

    results = in_turn({name: measure(flags) for name, flags in cases.items()}, options.rounds)
    rows = [
        [
            *(name, column(each, "loss", 3)),
            spread((a["loss"] / b["loss"] for a, b in zip(each, results["Clean"], strict=True)), 3),
            *(column(each, action, 0) for action in ("skipped", "went_back")),
        ]
        for name, each in results.items()
    ]
    headings = ["Case", "Last validation loss", "That / clean", "Skipped", "Went back"]
    try:
        fit("shakespeare_fast", *recipe, *wild)
        print("Without recovery, the wild rate finished.")
    except Failed as failure:
        print("Without recovery:", *re.findall("Training diverged.*", str(failure)))
    print_table("Recovery, with another seed in each round", headings, rows)
