"""How long training waits for its checkpoints."""

from argparse import Namespace

from benchmarks import STORY
from benchmarks.processes import fit
from benchmarks.rounds import column, in_turn, print_table

# Steps that are short, but leave time for a write between two validations.
SHORT_STEPS = (
    f"--data.path={STORY}",
    "--data.split=cut",
    "--data.val_fraction=0.01",
    "--data.test_fraction=0",
    "--data.context_length=128",
    "--data.batch_size=1",
    "--data.global_batch_size=1",
    "--model.warmup=0",
    "--model.compile=false",
    "--trainer.max_steps=25",
    "--trainer.val_check_interval=8",
    "--trainer.callbacks=benchmarks.callbacks.SaveClock",
    "--checkpoint.save_top_k=-1",
    "--sample.max_new_tokens=0",
)
TOY_SIZE = ("--data.tokenizer=bytes", "--model.n_layers=1", "--model.emb_dim=24")


def saving(options: Namespace) -> None:
    """Time the wait for two checkpoints of gpt2_124m.yaml, in the background and not."""
    flags = [*SHORT_STEPS, *options.flags]
    if options.toy:
        flags += TOY_SIZE
    contenders = {
        "In the background": lambda _: fit("gpt2_124m", *flags),
        "In the foreground": lambda _: fit("gpt2_124m", *flags, "--checkpoint.background=false"),
    }
    rows = [
        {
            "A top-k file and last.ckpt": name,
            "Seconds waited": column(rounds, "wait_seconds"),
            "Peak GB": column(rounds, "peak_gb"),
        }
        for name, rounds in in_turn(contenders, options.rounds).items()
    ]
    print_table("Saving 124M parameters", rows)
