"""Each trick of a recipe turned off in turn, over several seeds."""

import contextlib
import io
import json
import os
import statistics
import sys
import tempfile
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.measuring import fit, print_table, spread
from steadygpt.support import startup

_ADAMW = (
    "--model.optimizer adamw --model.muon_neuron_norm false --model.muon_split_qkv false "
    "--model.peak_lr"
)
VARIANTS = {
    "The recipe": "",
    "AdamW at 0.004 for Muon": f"{_ADAMW} 0.004",
    "AdamW at 0.012 for Muon": f"{_ADAMW} 0.012",
    "GPT-2 blocks": "--model.architecture gpt2 --model.qk_norm false --model.n_kv_heads null",
    "No QK-norm": "--model.qk_norm false",
    "No zero outputs": "--model.zero_init_outputs false",
    "Cosine for WSD": "--model.schedule cosine --model.cooldown_fraction 0.2",
    "One AdamW rate": "--model.embedding_lr 0.01 --model.head_lr 0.01",
    "Tied head": "--model.tie_weights true --model.embedding_lr null",
    "BPE tokens": "--data.tokenizer bpe",
    "No grouped queries": "--model.n_kv_heads null",
}
# These hardly change the time of a step.
TRICKS = {
    "The recipe": "",
    "No NorMuon": "--model.muon_neuron_norm false",
    "No momentum warmup": "--model.muon_momentum_warmup 0",
    "Q, K and V as one matrix": "--model.muon_split_qkv false",
    "No average, and a decay to zero": "--averaging.last 0 --model.min_lr 1e-4",
}
TRIAL_STEPS = 24


def _fit(options: Namespace, variant: str, steps: int, seed: int) -> tuple[float, float]:
    """Bits per byte, and the seconds that a step took."""
    from steadygpt.cli.commands.fit import fit as fit_here
    from tests.support.run_state import curves

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        settings = (
            f"--config configs/{options.recipe}.yaml {variant} --seed_everything {seed} "
            f"--trainer.max_steps {steps} --trainer.val_check_interval {steps} "
            f"--trainer.log_every_n_steps 4 --sample.max_new_tokens 0 --trainer.accelerator cpu "
            f"--trainer.limit_val_batches {1.0 if seed else 1}"
        )
        text = [f"--data.path={options.text}"] if options.text else []
        arguments = [*settings.split(), *text, f"--trainer.default_root_dir={folder}"]
        data = fit_here(arguments).data
        run = Path(folder, "lightning_logs", "version_0")
        rate = statistics.median(value for _, value in curves(run)["tokens_per_second"])
        bits = json.loads((run / "run.json").read_text())["best_val_bits_per_byte"]
    return bits, data.batch_size * data.context_length / rate


def ablation(options: Namespace) -> None:
    """At equal training time."""
    startup.keep_freed_memory()
    startup.import_lightning()
    # A trial, with seed 0, finds how many steps of each variant fit into the time.
    pace = {name: [_fit(options, v, TRIAL_STEPS, 0)[1]] for name, v in VARIANTS.items()}
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in VARIANTS}
    for seed in range(1, options.rounds + 1):
        for name, variant in VARIANTS.items():
            steps = round(options.seconds / statistics.median(pace[name]))
            bits, seconds = _fit(options, variant, steps, seed)
            pace[name].append(seconds)
            results[name].append((bits, steps * seconds))
    rows = [
        [name, spread((bits for bits, _ in runs), 3), spread((time for _, time in runs), 1)]
        for name, runs in results.items()
    ]
    print_table(f"{options.recipe} with one change", ["Change", "Bits per byte", "Seconds"], rows)


def tricks(options: Namespace) -> None:
    """At equal steps. Nothing is timed, so the runs go side by side, with one thread each."""
    os.environ["OMP_NUM_THREADS"] = "1"
    text = [f"--data.path={options.text.absolute()}"] if options.text else []

    def bits(variant: str, seed: int) -> float:
        flags = f"{options.flags} {variant}".split()
        found = fit(options.recipe, *flags, *text, "--seed_everything", seed)
        print(f"  seed {seed} {variant}: {found['bits_per_byte']:.4f}", file=sys.stderr, flush=True)
        return found["bits_per_byte"]

    seeds = range(1, options.rounds + 1)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        runs = {name: [pool.submit(bits, v, seed) for seed in seeds] for name, v in TRICKS.items()}
    results = {name: [run.result() for run in each] for name, each in runs.items()}
    rows = []
    for name, each in results.items():
        losses = [a - b for a, b in zip(each, results["The recipe"], strict=True)]
        by_seed = ", ".join(f"{loss:+.4f}" for loss in losses) if TRICKS[name] else ""
        rows.append([name, f"{statistics.mean(each):.4f}", by_seed])
    headings = ["Change", "Bits per byte, the mean", "Above the recipe, by seed"]
    print_table(f"{options.recipe} with one trick off", headings, rows)
