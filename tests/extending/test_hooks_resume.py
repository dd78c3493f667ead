"""Lightning's usual hooks and callbacks resume exactly too."""

import pytest
import torch

from steadygpt import GPTModule, TextDataModule
from tests.support.run_state import differences


def own(kind, group="model"):
    return f"--{group}={__name__}.{kind.__name__}"


def with_noise(batch):
    inputs, targets = batch
    return inputs.where(torch.rand(inputs.shape) > 0.2, 0), targets


class NoiseBeforeTransfer(TextDataModule):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return with_noise(batch) if self.trainer.training else batch


class NoiseAfterTransfer(GPTModule):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return with_noise(batch)


@pytest.mark.parametrize("noise", [own(NoiseBeforeTransfer, "data"), own(NoiseAfterTransfer)])
def test_random_draws_in_a_hook_of_the_batchs_transfer(project, noise):
    project.fit(noise).ok()
    project.interrupt(6, noise)
    project.fit(noise, "--ckpt_path=last").ok()
    assert differences(project.run(0), project.run(1)) == []


def test_a_model_checkpoint_of_the_users_keeps_its_list_of_the_best(project):
    saving = "--trainer.callbacks+=ModelCheckpoint", "--trainer.callbacks.filename=own-{step}"
    saving += "--trainer.callbacks.monitor=val_loss", "--trainer.callbacks.mode=max"
    saving += "--trainer.callbacks.save_on_train_epoch_end=false", "--trainer.default_root_dir=."
    project.interrupt(6, *saving)
    project.fit(*saving, "--ckpt_path=last").ok()
    # The loss falls, so the first validation has the highest.
    assert [path.name for path in project.run().rglob("own-*")] == ["own-step=4.ckpt"]
