"""Classes that a Lightning user might write."""

import os
import random
import signal

import lightning.pytorch as pl
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler

from steadygpt import GPT, GPTModule, TextDataModule


class OwnLossAndOptimizer(GPTModule):
    def __init__(self, z_loss: float = 0.01, **settings):
        super().__init__(**settings)

    def training_step(self, batch, batch_idx):
        inputs, targets = batch
        logits = self(inputs)
        penalty = self.hparams.z_loss * (1 + random.random()) * logits.logsumexp(-1).square().mean()
        self.log("penalty", penalty)
        return {"loss": F.cross_entropy(logits.mT, targets) + penalty}

    def configure_optimizers(self):
        optimizer = torch.optim.RMSprop(self.parameters(), self.hparams.peak_lr / 5, momentum=0.5)
        scheduler = lr_scheduler.CosineAnnealingLR(
            optimizer, self.trainer.estimated_stepping_batches
        )
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class StopsAt(pl.Callback):
    """`STOP_AT` is a step and a signal's name."""

    def on_after_backward(self, trainer, module):
        step, _, name = os.environ.get("STOP_AT", "").partition(" ")
        if str(trainer.global_step + 1) == step and trainer.global_rank == trainer.world_size - 1:
            signal.raise_signal(signal.Signals[name])


class HalvedRates(GPTModule):
    def configure_optimizers(self):
        configured = super().configure_optimizers()
        scheduler = configured["lr_scheduler"]["scheduler"]
        scheduler.base_lrs = [rate / 2 for rate in scheduler.base_lrs]
        return configured


class ByEpoch(GPTModule):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.8)
        return [optimizer], [lr_scheduler.StepLR(optimizer, 1, gamma=0.5)]

    def on_train_epoch_end(self):
        self.log("ended_epoch", self.current_epoch)


class SetsUpEachEpoch(GPTModule):
    def on_train_epoch_start(self):
        self.network.blocks[0].dropout, self.losses = 0.2 * self.current_epoch, []

    def training_step(self, batch, batch_idx):
        self.losses.append(self.loss(batch))
        return self.losses[-1]

    def on_train_epoch_end(self):
        assert torch.stack(self.losses).isfinite().all()


class TrainsWhatIsNotFrozen(GPTModule):
    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], 0.01)


class Unfreezes(pl.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.network.blocks)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.network.blocks, optimizer)


class LogsItsOwn(GPTModule):
    def training_step(self, batch, batch_idx):
        self.log("train_loss", 7.0)
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.log("val/peak", -abs(self.global_step - 12.0))


class ReturnsItsValidationLoss(GPTModule):
    def validation_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]).mT, batch[1])


class ScalesGradients(GPTModule):
    def on_before_optimizer_step(self, optimizer):
        for parameter in self.parameters():
            parameter.grad *= 100


class WithPenalty(GPTModule):
    """It has no gradient, so the run is the stock one. It differs from batch to batch."""

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + 1 + batch_idx % 2


class NamesItsMainLoss(GPTModule):
    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch[0]).mT, batch[1])
        self.train_loss.update(loss.detach())
        return {"loss": loss + 1.5}


class WithTeacher(GPTModule):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.teacher = nn.Linear(1000, 1000).requires_grad_(False)


class Manual(GPTModule):
    automatic_optimization = False


class Plain(pl.LightningModule):
    def __init__(self, vocab_size: int, width: int = 8):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(vocab_size, width), nn.Linear(width, vocab_size))

    def forward(self, tokens):
        return self.layers(tokens)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(F.dropout(self(batch[0]), 0.1).mT, batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self(batch[0]).mT, batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


class KeepsAnObject(pl.Callback):
    def state_dict(self):
        return {"generator": random.Random(0)}


# Networks


class ReluGPT(GPT):
    def make_block(self, index):
        block = super().make_block(index)
        block.mlp.activation = nn.ReLU()
        return block


class ReluModule(GPTModule):
    def __init__(self, **settings):
        super().__init__(**settings)
        for block in self.network.blocks:
            block.mlp.activation = nn.ReLU()


class Shifted(nn.Module):
    """It looks one token back, which no KV cache keeps."""

    def __init__(self, mlp, share):
        super().__init__()
        self.mlp, self.share = mlp, nn.Parameter(torch.tensor([share]))

    def forward(self, x):
        return self.mlp(x + self.share * F.pad(x, (0, 0, 1, -1)))


class ShiftedGPT(GPT):
    def __init__(self, shape, share: float = 0.5):
        self.share = share
        super().__init__(shape)

    def make_block(self, index):
        block = super().make_block(index)
        block.mlp = Shifted(block.mlp, self.share)
        return block


class Convolved(nn.Module):
    """It starts as the identity, and only training makes it look back."""

    def __init__(self, width):
        super().__init__()
        self.convolution = nn.Conv1d(width, width, 3, bias=False)
        nn.init.zeros_(self.convolution.weight)

    def forward(self, x):
        return x + self.convolution(F.pad(x.mT, (2, 0))).mT


class ConvolvedGPT(GPT):
    def make_block(self, index):
        block = super().make_block(index)
        block.mlp = nn.Sequential(Convolved(self.shape.emb_dim), block.mlp)
        return block


class InitializedGPT(GPT):
    def make_block(self, index):
        block = super().make_block(index)
        nn.init.constant_(block.mlp.up.weight, 0.25)
        block.attention.qkv.weight.data.mul_(2)
        block.mlp.output = nn.Linear(self.shape.hidden_dim, self.shape.emb_dim)
        nn.init.eye_(block.mlp.output.weight)
        return block


class CappedGPT(GPT):
    def forward(self, tokens):
        return 0.1 * super().forward(tokens).tanh()


class CappedModule(GPTModule):
    def forward(self, tokens):
        return 0.1 * self.network(tokens).tanh()


class SizedGPT(ReluGPT):
    def __init__(self, vocab_size: int, context_length: int, depth: int = 1):
        from steadygpt.model.architecture import Architecture

        super().__init__(Architecture(vocab_size, context_length, n_layers=depth, emb_dim=16))


# Data


def window(start):
    tokens = (start + torch.arange(17)) % 50
    targets = tokens[1:].clone()
    targets[: start % 13] = -100
    return tokens[:-1], targets


class Cropped(Dataset):
    def __init__(self, size, jitter):
        self.size, self.jitter = size, jitter

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return window(index + self.jitter * (random.randrange(3) + np.random.randint(3)))


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            yield window(int(torch.randint(50, ())))


class Counted(IterableDataset):
    """Twenty windows in a pass, from a count that only its state knows."""

    position = 0

    def __iter__(self):
        while self.position % 21 < 20:
            self.position += 1
            yield window(self.position * 7)
        self.position += 1

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Data(pl.LightningDataModule):
    vocab_size, context_length = 257, 16

    def __init__(
        self, kind: str = "indexed", batch_size: int = 3, size: int = 20, workers: int = 0
    ):
        super().__init__()
        self.kind, self.batch_size, self.size, self.workers = kind, batch_size, size, workers

    def train_dataloader(self):
        options = {"batch_size": self.batch_size, "num_workers": self.workers}
        if self.kind in ("indexed", "ordered"):
            options["shuffle"] = self.kind == "indexed"
        elif self.kind == "weighted":
            options["sampler"] = WeightedRandomSampler(range(1, self.size + 1), self.size)
        streams = {"endless": Endless(), "stateful": Counted()}
        indexed = Cropped(self.size, jitter=self.kind != "ordered")
        return DataLoader(streams.get(self.kind, indexed), **options)

    def val_dataloader(self):
        return DataLoader(Cropped(8, jitter=False), 3)


class WithTokenizer(Data):
    tokenizer = "bytes"


class Bare(pl.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(Cropped(20, jitter=False), 4)


class Masked(TextDataModule):
    def train_dataloader(self):
        def collate(rows):
            inputs, targets = torch.utils.data.default_collate(rows)
            return inputs, targets.masked_fill(targets == ord(" "), -100)

        windows = super().train_dataloader().dataset
        return DataLoader(windows, self.batch_size, shuffle=True, collate_fn=collate)


class Grows(pl.Callback):
    """Asks once for steps of four batches."""

    def __init__(self, hook: str):
        setattr(self, hook, self.ask)

    def ask(self, trainer, *arguments):
        if trainer.global_step == 10:
            trainer.accumulate_grad_batches = 4


class LogsByEpoch(GPTModule):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        for reduction in ("mean", "max", "sum"):
            self.log(reduction, loss, on_step=False, on_epoch=True, reduce_fx=reduction)
        return loss
