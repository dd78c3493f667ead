"""The default recipe in plain Lightning. Of steadygpt it takes only a network and batches."""

import math

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric


class PlainModule(pl.LightningModule):
    """`recipe` is the `model` section of a config."""

    def __init__(self, network, recipe):
        super().__init__()
        self.network = network
        self.recipe = recipe
        self.val_loss = MeanMetric()
        self.train_losses = []
        self.val_losses = []

    def loss(self, batch):
        inputs, targets = batch
        return F.cross_entropy(self.network(inputs).flatten(0, 1), targets.flatten())

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train_loss", loss)
        self.train_losses.append(loss.item())
        return loss

    def validation_step(self, batch, batch_idx):
        self.val_loss.update(self.loss(batch), weight=(batch[1] >= 0).sum())
        self.log("val_loss", self.val_loss)

    def on_validation_epoch_end(self):
        self.val_losses.append(self.val_loss.compute().item())

    def configure_optimizers(self):
        # The tied matrix comes last, so that the gradient's norm is summed in the same order.
        matrices = [each for each in self.network.blocks.parameters() if each.ndim > 1]
        matrices.append(self.network.head.weight)
        vectors = [each for each in self.parameters() if each.ndim == 1]
        optimizer = torch.optim.AdamW(
            [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}],
            lr=self.recipe["peak_lr"],
            betas=(0.9, 0.95),
            weight_decay=self.recipe["weight_decay"],
            fused=True,
        )
        scheduler = LambdaLR(optimizer, lambda step: self.rate(step) / self.recipe["peak_lr"])
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    def rate(self, step):
        initial, peak, floor = (self.recipe[key] for key in ("initial_lr", "peak_lr", "min_lr"))
        steps = self.trainer.max_steps
        warmup = int(self.recipe["warmup"] * steps)
        if step < warmup:
            return initial + (peak - initial) * step / warmup
        progress = (step - warmup) / (steps - warmup)
        return floor + (peak - floor) * 0.5 * (1 + math.cos(math.pi * progress))


class PlainData(pl.LightningDataModule):
    """Serves lists of (inputs, targets) as they are."""

    def __init__(self, training_batches, validation_batches):
        super().__init__()
        self.training_batches = training_batches
        self.validation_batches = validation_batches

    def train_dataloader(self):
        return DataLoader(self.training_batches, batch_size=None)

    def val_dataloader(self):
        return DataLoader(self.validation_batches, batch_size=None)


def train(network, data, config):
    """Train as the config says, and return the module with its losses."""
    module = PlainModule(network, config["model"])
    trainer = pl.Trainer(
        **config["trainer"],
        accelerator="cpu",
        callbacks=[
            ModelCheckpoint(
                monitor="val_loss", save_top_k=config["checkpoint"]["save_top_k"], save_last=True
            ),
            EarlyStopping("val_loss", patience=config["early_stopping"]["patience"]),
        ],
        num_sanity_val_steps=0,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, data)
    return module
