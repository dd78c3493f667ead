"""What `training/loop.py` relies on in Lightning's private state, tried on a plain module.

An upgrade of Lightning that changes one of these behaviours fails here, by its name.
"""

import ast
import inspect
import re
import signal
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import BatchSizeFinder, LambdaCallback, LearningRateFinder
from lightning.pytorch.loggers import CSVLogger, Logger
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

from steadygpt.training import loop
from tests.helpers import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:.*(many workers|logging interval|resuming from)")


class Module(pl.LightningModule):
    """Its batches are the numbers from 0, and it notes those that it trains on."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.batch_size = 1
        self.peak_lr = 0.1
        self.seen = []

    def train_dataloader(self):
        return DataLoader(torch.arange(100.0), self.batch_size)

    def val_dataloader(self):
        return DataLoader(torch.arange(2.0))

    def training_step(self, batch, batch_idx):
        self.seen.append((batch_idx, batch[0].item()))
        self.log("number", batch[0])
        self.log("mean", batch[0], on_step=False, on_epoch=True)
        return self.weight.square()

    def validation_step(self, batch, batch_idx):
        self.log("held_out", batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.peak_lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)]


class Notes(Logger):
    name = version = ""

    def __init__(self):
        super().__init__()
        self.logged = []

    def log_hyperparams(self, *arguments):
        pass

    def log_metrics(self, metrics, step):
        self.logged += [(name, step, value) for name, value in metrics.items() if name != "epoch"]


def fit(*callbacks, ckpt_path=None, options=(), **hooks):
    """Train for four steps. Each hook gets the Trainer alone."""
    with_trainer = {name: lambda t, *_, hook=hook, **__: hook(t) for name, hook in hooks.items()}
    usual = {"max_steps": 4, "log_every_n_steps": 1, "num_sanity_val_steps": 0}
    trainer = pl.Trainer(
        **usual | dict(options),
        accelerator="cpu",
        logger=Notes(),
        callbacks=[*callbacks, LambdaCallback(**with_trainer)],
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Module(), ckpt_path=ckpt_path)
    return trainer


def logged(trainer, name):
    return [(step, value) for tag, step, value in trainer.logger.logged if tag == name]


def at_step(step, action):
    return lambda trainer: action(trainer) if trainer.global_step == step else None


def test_imposed_limits_hold_and_the_stated_ones_come_back():
    def impose(trainer):
        stated = loop.stated_limits(trainer)
        loop.impose_limits(trainer, replace(stated, max_steps=3, accumulate_grad_batches=2))

    trainer = fit(setup=impose, on_train_start=lambda trainer: loop.show_epochs(trainer, 7))
    assert (trainer.global_step, len(trainer.lightning_module.seen)) == (3, 6)
    assert (trainer.max_epochs, loop.stated_epochs(trainer)) == (7, -1)
    loop.restore(trainer)
    assert (trainer.max_steps, trainer.accumulate_grad_batches, trainer.max_epochs) == (4, 1, -1)


def test_a_run_can_be_made_longer_on_the_way():
    trainer = fit(on_train_batch_end=at_step(2, lambda each: loop.restate_max_steps(each, 6)))
    assert trainer.global_step == 6


def test_the_training_loader_can_be_replaced_and_still_be_asked_for():
    def replace_loader(trainer):
        loop.replace_train_loader(trainer, lambda: DataLoader(torch.arange(50.0, 60.0)))

    trainer = fit(setup=replace_loader)
    assert [number for _, number in trainer.lightning_module.seen] == [50, 51, 52, 53]
    assert len(loop.given_train_loader(trainer)) == 100
    assert loop.trainer_of(trainer.lightning_module) is trainer and not loop.trainer_of(Module())


def test_restated_counters_resume_between_two_steps_under_another_accumulation():
    fit(on_train_batch_end=at_step(2, lambda trainer: trainer.save_checkpoint("a.ckpt")))
    checkpoint = torch.load("a.ckpt")
    loop.restate_progress(checkpoint, accumulation=3, epoch=5)
    torch.save(checkpoint, "a.ckpt")
    noted = []
    trainer = fit(
        ckpt_path="a.ckpt",
        options={"accumulate_grad_batches": 3},
        on_train_start=lambda each: noted.append((loop.is_resuming(each), each.current_epoch)),
        on_train_batch_start=loop.count_logged_steps,
    )
    assert noted == [(True, 5)]
    assert [index for index, _ in trainer.lightning_module.seen] == [6, 7, 8, 9, 10, 11]
    assert [step for step, _ in logged(trainer, "number")] == [2, 3]


def test_steps_can_be_resized_and_validated_at_will():
    validated = []

    def resize(trainer):
        if len(trainer.lightning_module.seen) == 2:
            loop.resize_steps(trainer, accumulation=3, steps=4)

    def plan_validation(trainer):
        loop.validate_after_this_step(trainer, is_due=trainer.global_step == 2)

    class Loader:
        """As in a run, the size changes while Lightning waits for the next batch."""

        def __len__(self):
            return 4

        def __iter__(self):
            while True:
                resize(self.trainer)
                yield torch.zeros(1)

    def replace_loader(trainer):
        Loader.trainer = trainer
        loop.replace_train_loader(trainer, Loader)

    trainer = fit(
        setup=replace_loader,
        on_train_batch_start=plan_validation,
        on_validation_end=lambda each: validated.append(each.global_step),
    )
    assert (trainer.global_step, len(trainer.lightning_module.seen), validated) == (4, 8, [3])


def test_a_hook_comes_after_every_callbacks_batch_start():
    order = []
    fit(
        on_train_start=lambda trainer: loop.before_each_batch(trainer, lambda: order.append("b")),
        on_train_batch_start=lambda trainer: order.append("a"),
    )
    assert "".join(order) == "ab" * 4


def test_an_epoch_can_end_and_begin_inside_lightnings_own():
    class LogsAtStart(pl.Callback):
        def on_train_epoch_start(self, trainer, module):
            module.log("begun", float(trainer.current_epoch))

    def next_epoch(trainer):
        loop.end_epoch(trainer)
        loop.start_epoch(trainer, 1, [LogsAtStart()])

    def batches(trainer):
        for number in range(4):
            at_step(2, next_epoch)(trainer)
            yield torch.tensor([float(number)])

    class Loader(list):
        def __iter__(self):
            return batches(self[0])

    trainer = fit(setup=lambda each: loop.replace_train_loader(each, lambda: Loader([each] * 9)))
    assert [value for _, value in logged(trainer, "mean")] == [0.5, 2.5]
    assert [value for _, value in logged(trainer, "begun")] == [1]
    assert trainer.optimizers[0].param_groups[0]["lr"] <= 0.05


def test_a_callbacks_empty_hooks_can_be_skipped():
    callback = pl.Callback()
    loop.skip_empty_hooks(callback)
    assert callback.on_train_batch_start is None and fit(callback).global_step == 4


def test_our_handler_of_sigterm_comes_after_lightnings():
    received = []

    def take():
        signal.signal(signal.SIGTERM, lambda *_: received.append(True))

    before = signal.getsignal(signal.SIGTERM)
    trainer = fit(
        on_fit_start=lambda trainer: loop.take_over_sigterm(trainer, take),
        on_train_batch_end=at_step(2, lambda trainer: signal.raise_signal(signal.SIGTERM)),
    )
    assert received == [True] and trainer.global_step == 4
    assert signal.getsignal(signal.SIGTERM) == before


def test_the_first_update_is_logged_as_step_one():
    assert logged(fit(), "number")[0] == (0, 0)
    assert logged(fit(setup=loop.log_by_optimizer_step), "number")[0] == (1, 0)


def test_a_held_out_batch_can_be_given_its_weight():
    weights = iter([1, 3])
    trainer = fit(
        options={"val_check_interval": 4},
        on_validation_batch_start=lambda each: loop.weigh_logged_means(each, next(weights)),
    )
    assert logged(trainer, "held_out")[0][1] == 0.75


def test_what_is_logged_by_epoch_can_be_read_and_added_to():
    noted = []

    def note_and_add(trainer):
        noted.extend([loop.names_logged(trainer), loop.epoch_sums(trainer)])
        loop.add_epoch_sums(trainer, {"training_step.mean": (14.0, 1)})

    trainer = fit(on_train_batch_end=at_step(3, note_and_add))
    assert noted == [{"number", "mean"}, {"training_step.mean": (3, 3)}]
    assert logged(trainer, "mean")[0][1] == (0 + 1 + 2 + 3 + 14) / 5


def test_the_metrics_that_are_logged_by_epoch_are_named():
    noted = []

    def log_metric(trainer):
        module = trainer.lightning_module
        module.total = SumMetric()
        module.total.update(1)
        module.log("total", module.total, on_epoch=True, metric_attribute="total")
        noted.extend(loop.epoch_metrics(trainer))

    fit(on_train_batch_end=at_step(3, log_metric))
    assert noted == ["total"]


def test_a_fused_optimizer_can_be_clipped_in_mixed_precision():
    weight = torch.nn.Parameter(torch.ones(()))
    weight.grad = torch.tensor(5.0)
    optimizer = torch.optim.AdamW([weight], fused=True)
    precision = pl.plugins.MixedPrecision("bf16-mixed", "cpu")
    with pytest.raises(RuntimeError, match="fused"):
        precision.clip_gradients(optimizer, 1.0)
    loop.allow_clipping(optimizer)
    precision.clip_gradients(optimizer, 1.0)
    assert weight.grad == pytest.approx(1)


def test_a_loss_can_stand_in_for_the_step_and_logs_nothing():
    def try_step(trainer):
        module = trainer.lightning_module
        assert loop.as_step(trainer, lambda: module.training_step.__name__) == "<lambda>"
        loop.as_step(trainer, lambda: module.log("tried", 1.0))

    trainer = fit(on_train_start=try_step)
    assert len(logged(trainer, "number")) == 4 and not logged(trainer, "tried")


def test_a_loggers_folder_can_be_named_and_a_strategy_tells_its_timeout():
    loggers = CSVLogger("logs", ""), CSVLogger("logs", "", "mine")
    for logger in loggers:
        loop.name_version(logger, "ours")
    assert [Path(logger.log_dir).name for logger in loggers] == ["ours", "mine"]
    assert loop.timeout_of(DDPStrategy(timeout=timedelta(seconds=7))).seconds == 7


@pytest.mark.parametrize(
    ("finder", "name"),
    [
        (lambda: BatchSizeFinder(max_trials=2), "batch_size"),
        (lambda: LearningRateFinder(num_training_steps=15, early_stop_threshold=None), "peak_lr"),
    ],
)
def test_a_finder_names_its_setting_and_its_trials_can_be_forgotten(finder, name):
    names, resumes = [], []

    def forget(trainer):
        resumes.append(loop.is_resuming(trainer))
        loop.forget_trials(trainer)
        trainer.lightning_module.seen.clear()

    trainer = fit(
        finder(),
        setup=lambda each: names.append(loop.tuned_setting(each, each.callbacks[0])),
        on_fit_start=forget,
    )
    module = trainer.lightning_module
    assert (names, resumes) == ([name], [False])
    assert getattr(module, name) != getattr(Module(), name)
    assert module.seen == [(index, index * module.batch_size) for index in range(4)]
    assert trainer.optimizers[0].defaults["lr"] == module.peak_lr


def test_each_function_is_tried_here():
    functions = [name for name, each in vars(loop).items() if inspect.isfunction(each)]
    ours = [name for name in functions if getattr(loop, name).__module__ == loop.__name__]
    tests = Path(__file__).read_text()
    untried = {name for name in ours if name[0] != "_" and f"loop.{name}" not in tests}
    assert untried == {"without_logging"}  # which `as_step` calls


def test_no_other_file_uses_a_private_name_of_lightning():
    private = set()
    for file in Path(pl.__file__).parent.rglob("*.py"):
        if file.parent.name in ("pytorch", "core", "trainer", "connectors", "loops", "strategies"):
            private |= set(re.findall(r"(?:self\.|def )(_[a-z]\w+)", file.read_text("utf-8")))
    for file in (ROOT / "src").rglob("*.py"):
        source = file.read_text("utf-8")
        own = set(re.findall(r"(?:def |self\.)(_\w+)(?:\(|:| =)", source))
        nodes = list(ast.walk(ast.parse(source)))
        used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        used |= {node.value for node in nodes if isinstance(node, ast.Constant)}
        for node in nodes:
            if isinstance(node, ast.ImportFrom) and node.module.startswith("lightning."):
                assert not any(each.name.startswith("_") for each in node.names), file
        assert file.name == "loop.py" or not used & (private - own | {"fit_loop"}), file
