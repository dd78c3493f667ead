"""The memory that each of two processes needs under DDP, ZeRO and FSDP."""

import tempfile
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks import STORY
from benchmarks.processes import STEADYGPT, Figures, record_of, run
from benchmarks.rounds import Row, in_turn, print_table, spread

# 100M parameters, with so few tokens that the activations hardly count.
LARGE_RUN = (
    f"--data.path={STORY}",
    "--data.bpe_vocab_size=512",
    "--data.batch_size=2",
    "--model.n_layers=14",
    "--model.emb_dim=768",
    "--model.n_heads=12",
    "--model.warmup=0",
    "--trainer.max_steps=3",
    "--trainer.limit_val_batches=0",
    "--trainer.accelerator=cpu",
    "--sample.max_new_tokens=0",
)
TINY_MODEL = ("--model.n_layers=1", "--model.emb_dim=24")
NO_SAVING = "--trainer.enable_checkpointing=false"
# On two processes with fp32 weights, as the ZeRO paper counts: 16, 8 + 8/2 and 16/2.
BYTES_PER_PARAMETER = {"ddp": 16, "zero": 12, "fsdp": 8}
WAYS_TO_SAVE = {
    "Training": [NO_SAVING],
    "Saving one file": [],
    "Saving shards": ["--checkpoint.sharded=true", "--checkpoint.background=false"],
    "The same in the background": ["--checkpoint.sharded=true", "--checkpoint.background=true"],
}


def memory(options: Namespace) -> None:
    """Measure a process's peak memory under DDP, ZeRO and FSDP, also when it saves."""
    libraries_gb = _train(*TINY_MODEL, NO_SAVING, process_count=1)["peak_gb"]
    overlays = ["ddp"] if options.toy else BYTES_PER_PARAMETER
    rows = (_row(overlay, libraries_gb, options) for overlay in overlays)
    print_table(f"Peak GB of one of two processes, beyond the libraries' {libraries_gb:.2f}", rows)


def _row(overlay: str, libraries_gb: float, options: Namespace) -> Row:
    """Train under one overlay, with each way to save that it has."""
    flags = [f"--config=configs/{overlay}.yaml", *options.flags]
    if options.toy:
        flags += TINY_MODEL

    def train(way: str, seed: int) -> Figures:
        return _train(*flags, *WAYS_TO_SAVE[way], f"--seed_everything={seed}")

    ways = list(WAYS_TO_SAVE)
    if overlay == "ddp":  # which has no shards
        ways = ["Training", "Saving one file"]
    results = in_turn({way: partial(train, way) for way in ways}, options.rounds)
    formula_bytes = BYTES_PER_PARAMETER[overlay] * results["Training"][0]["parameters"]
    row = {"Config": f"{overlay}.yaml", "Formula": f"{formula_bytes / 1e9:.2f}"}
    row |= dict.fromkeys(WAYS_TO_SAVE, "")
    for way, rounds in results.items():
        row[way] = spread(figures["peak_gb"] - libraries_gb for figures in rounds)
    return row


def _train(*flags: str, process_count: int = 2) -> Figures:
    """Start each process from here, so that it is measured apart. Return the highest peak."""
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(process_count) as pool:
        command = [*STEADYGPT, "fit", *LARGE_RUN, *flags]
        command += [f"--trainer.default_root_dir={folder}", f"--trainer.devices={process_count}"]

        def run_rank(rank: int) -> Figures:
            return run(command, LOCAL_RANK=rank, STEADYGPT_MEETING_FILE=Path(folder, "meeting"))

        peak_gb = max(figures["peak_gb"] for figures in pool.map(run_rank, range(process_count)))
        record = record_of(Path(folder, "lightning_logs", "version_0"))
    return {"peak_gb": peak_gb, "parameters": record["parameters"]}
