"""Lightning's private state, as `engine/loop.py` uses it. An upgrade that moves it fails here."""

import inspect
import re
from operator import attrgetter

import lightning
import pytest
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.logger_connector import result
from lightning.pytorch.tuner import batch_size_scaling, lr_finder

from steadygpt.engine import loop
from tests.helpers import ROOT

MOVED = f"Lightning {lightning.__version__} has moved {{}}. Mend src/steadygpt/engine/loop.py."
OF_THE_TRAINER = """
    _results _checkpoint_connector._ckpt_path
    _logger_connector.log_metrics _logger_connector.epoch_end_reached
    _logger_connector.on_epoch_end _logger_connector.update_train_epoch_metrics
    fit_loop._data_source.dataloader fit_loop._combined_loader fit_loop.restarting
    fit_loop.epoch_progress.load_state_dict fit_loop.epoch_loop.max_steps
    fit_loop.epoch_loop._batches_that_stepped fit_loop.epoch_loop.update_lr_schedulers
    _signal_connector.register_signal_handlers _signal_connector.received_sigterm
    fit_loop.epoch_loop.val_loop._combined_loader fit_loop._data_fetcher fit_loop.max_batches
    fit_loop.epoch_loop.batch_progress.load_state_dict strategy.on_train_batch_start
"""


def owners():
    trainer = Trainer(accelerator="cpu", logger=False)
    yield from ((trainer, name) for name in OF_THE_TRAINER.split())
    yield from ((call, name) for name in ("_call_callback_hooks", "_call_lightning_module_hook"))
    yield from ((LearningRateFinder(), name) for name in ("_attr_name", "_update_attr"))
    yield BatchSizeFinder(), "_batch_arg_name"
    yield result._Metadata, "forked"
    yield lightning.LightningModule(), "_trainer"


def test_each_name_is_still_there():
    for owner, name in owners():
        try:
            attrgetter(name)(owner)
        except AttributeError:
            pytest.fail(MOVED.format(name))
    files = {batch_size_scaling: ".scale_batch_size_", lr_finder: ".lr_find_"}
    for module, prefix in files.items():
        assert prefix in inspect.getsource(module), MOVED.format(f"the file {prefix}")


def test_the_saved_counters_keep_their_form():
    stock = Trainer(accelerator="cpu", logger=False).fit_loop.state_dict()
    checkpoint = {"loops": {"fit_loop": stock}, "global_step": 0}
    loop.restate_progress(checkpoint, accumulation=1, epoch=0)
    for key, ours in checkpoint["loops"]["fit_loop"].items():
        assert ours.keys() <= stock.get(key, {}).keys() | {"_batches_that_stepped"}, MOVED.format(
            key
        )


def test_the_list_is_whole_and_no_other_file_reaches_into_the_trainer():
    guarded = {part for _, name in owners() for part in name.split(".")}
    assert set(re.findall(r"\w\.(_[a-z]\w+)", inspect.getsource(loop))) <= guarded
    for file in (ROOT / "src").rglob("*.py"):
        reaches = re.search(
            r"trainer\.(_\w|fit_loop)|\._trainer\b(?<!self\._trainer)", file.read_text("utf-8")
        )
        assert file.name == "loop.py" or not reaches, file
