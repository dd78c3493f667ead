"""What `fit`, and Lightning alone, add to a step of a bare loop."""

import tempfile
from argparse import Namespace
from typing import Any

import yaml

from benchmarks import ROOT
from benchmarks.processes import call, fit
from benchmarks.rounds import column, in_turn, print_table


def overhead(options: Namespace) -> None:
    """Time a step of gpt_small.yaml in `fit` and in plain Lightning, beside a bare loop."""
    step_count = 21 if options.toy else 250
    flags = [f"--trainer.max_steps={step_count}", f"--trainer.val_check_interval={step_count}"]
    flags.append("--trainer.callbacks=benchmarks.callbacks.BareLoopTurns")
    contenders = {
        "fit": lambda _: fit("gpt_small", *flags, *options.flags),
        "Lightning": lambda _: call(train_in_plain_lightning, step_count),
    }
    rows = [
        {
            "Trainer": name,
            "ms a step": column(rounds, "trainer_ms", 1),
            "The bare loop's": column(rounds, "bare_ms", 1),
            "Ratio": column(rounds, "ratio", 3),
        }
        for name, rounds in in_turn(contenders, options.rounds).items()
    ]
    print_table("Against a bare loop", rows)


def train_in_plain_lightning(step_count: int) -> None:
    """Train the network of gpt_small.yaml on random tokens, in a module with nothing of ours."""
    from steadygpt.support import startup

    startup.keep_freed_memory()  # as in our own runs
    with startup.long_lived_imports():
        import lightning.pytorch as pl
        import torch
        from torch.utils.data import DataLoader, TensorDataset

        from benchmarks.callbacks import BareLoopTurns
        from steadygpt import GPTModule

    config = yaml.safe_load((ROOT / "configs/gpt_small.yaml").read_text())
    data = config["data"]
    network = GPTModule(data["bpe_vocab_size"], data["context_length"], **config["model"]).network
    window_count = step_count * data["batch_size"]
    windows = torch.randint(data["bpe_vocab_size"], (window_count, data["context_length"]))
    loader = DataLoader(TensorDataset(windows, windows), data["batch_size"], shuffle=True)
    with tempfile.TemporaryDirectory() as folder:
        trainer = pl.Trainer(
            max_steps=step_count,
            accelerator="cpu",
            callbacks=[BareLoopTurns()],
            default_root_dir=folder,
            log_every_n_steps=10,
            enable_progress_bar=False,
        )
        trainer.fit(_plain_module(network), loader)


def _plain_module(network: Any) -> Any:
    """Put a network into a LightningModule as anyone would write it."""
    import lightning.pytorch as pl
    import torch

    class PlainModule(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
            """Log and return the batch's mean loss."""
            inputs, targets = batch
            loss = self.network.loss(inputs, targets) / targets.numel()
            self.log("train_loss", loss)
            return loss

        def configure_gradient_clipping(self, *_: Any, **__: Any) -> None:
            # Lightning's own clipping refuses a fused optimizer.
            torch.nn.utils.clip_grad_norm_(self.parameters(), 1.0)

        def configure_optimizers(self) -> Any:
            optimizer = torch.optim.AdamW(self.parameters(), fused=True)
            scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    return PlainModule()
