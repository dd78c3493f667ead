"""Exact resume: a step's batches and random draws follow from the seed and the step's number."""

import logging
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.parsing import (
    lightning_getattr,
    lightning_hasattr,
    lightning_setattr,
)
from lightning_utilities import apply_to_collection
from torch import Tensor

from steadygpt.datamodule import text_of
from steadygpt.engine import distributed, loop
from steadygpt.engine.callbacks import Order, callbacks_of, find, overrides
from steadygpt.engine.length import RunLength, plan_length
from steadygpt.engine.seeding import reseed, run_seed
from steadygpt.engine.streams import Stream, TextStream, stream_of
from steadygpt.errors import UserError
from steadygpt.model.protocol import is_pair
from steadygpt.runs.checkpoint import OUR_KEY, Checkpoint, Extras
from steadygpt.runs.settings import cannot_resume

log = logging.getLogger(__name__)


class Steps(Callback):
    """Plans the run in optimizer steps, and feeds it to Lightning as one long epoch."""

    order = Order.PLAN
    stream: Stream
    length: RunLength

    def __init__(self) -> None:
        self.resumed: Extras = {}  # of the checkpoint that this fit goes on from
        self.horizon = self.epoch = 0
        self.passed_over = 0  # steps whose batches recovery has left out
        self.may_grow_to = 0  # steps, if the run's length follows the clock
        self.loss_weight = 1.0  # of the current batch
        self._tuned: dict[str, Any] = {}  # what finders have set
        self.restated: set[str] = set()  # settings that the user has changed since
        self.fingerprint: str | None = None
        self._states: dict[int, Any] = {}  # the stream's, after each of the latest steps
        self._tokens = self._counted_steps = 0

    # Planning

    def plan(self, trainer: Trainer, loader: Any, module: LightningModule) -> RunLength:
        if not module.automatic_optimization:
            raise UserError(
                "Manual optimization hides where a step ends, so the run could not be resumed. "
                "Leave automatic_optimization on, and give one optimizer several parameter groups."
            )
        stream = self.stream = stream_of(loader, trainer)
        per_step = stream.global_batch_size
        if per_step and loop.stated_limits(trainer).accumulate_grad_batches != 1:
            raise UserError(
                "data.global_batch_size decides the accumulation. "
                "Set trainer.accumulate_grad_batches to 1, or data.global_batch_size to null."
            )
        if not per_step and self._share(trainer) == self.resumed.get("windows_per_process"):
            # Only the number of processes can differ, and the accumulation makes up for that.
            unit = trainer.world_size * (1 if isinstance(stream, TextStream) else stream.batch_size)
            before = self.resumed["windows_per_step"]
            per_step = None if before % unit else before
        self.length = plan_length(trainer, stream.windows, stream.batch_size, per_step)
        self.horizon = (self.resumed.get("schedule") or {}).get("horizon") or self.length.steps
        return self.length

    def _share(self, trainer: Trainer) -> int:
        """One process's windows in a step, as the settings state it."""
        return self.stream.batch_size * loop.stated_limits(trainer).accumulate_grad_batches

    def take_up(self, trainer: Trainer, module: LightningModule, checkpoint: Checkpoint) -> None:
        """Before planning a resumed run. It keeps what its finders found, and runs none again."""
        if not checkpoint.can_resume:
            raise cannot_resume("the checkpoint holds only weights.", checkpoint.path)
        self.resumed, tuned = checkpoint.ours, checkpoint.ours.get("tuned", {})
        self._tuned = {name: value for name, value in tuned.items() if name not in self.restated}
        finders = [each for each in callbacks_of(trainer) if isinstance(each, loop.FINDERS)]
        trainer.callbacks = [each for each in callbacks_of(trainer) if each not in finders]  # type: ignore[attr-defined]
        for name, value in self._tuned.items():
            if isinstance(value, int | float) and lightning_hasattr(module, name):
                lightning_setattr(module, name, value)

    def refuse_other_data(self, trainer: Trainer, path: Path) -> None:
        saved, text = self.resumed.get("data"), text_of(trainer)
        if saved and text and saved["tokens_sha256"] != text.card.tokens_sha256:
            was = ", ".join(source["name"] for source in saved["sources"])
            now = ", ".join(source.name for source in text.card.sources)
            raise cannot_resume(
                "the text or its split is not the run's own:\n"
                f"  data.path: {was} ({saved['parts']['train']['tokens']:,} training tokens) -> "
                f"{now} ({text.card.parts['train'].tokens:,})",
                path,
                first="undo any change to its text and ",
            )
        before, found = self.resumed.get("dataset"), self.stream.fingerprint()
        if before != found or bool(saved) != bool(text):
            change = f"{before or 'other data'} -> {found or 'other data'}"
            raise cannot_resume(f"the dataset is not the run's own: {change}.", path)
        if (windows := self.resumed["windows_per_step"]) != self.length.windows_per_step:
            raise cannot_resume(
                "a step must keep its number of sequences, however you divide them:\n"
                f"  data.batch_size x trainer.accumulate_grad_batches x processes: "
                f"{windows} -> {self.length.windows_per_step}",
                path,
            )
        if len(self.resumed.get("loader_states", [])) not in (0, trainer.world_size):
            raise cannot_resume("its loader's state is for another number of processes.", path)

    def _impose_plan(self, trainer: Trainer) -> None:
        length = self.plan(trainer, loop.given_train_loader(trainer), trainer.lightning_module)
        loop.impose_limits(trainer, length.as_limits(trainer.enable_validation))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        loop.log_by_optimizer_step(trainer)
        if stage != "fit":
            return
        self._impose_plan(trainer)
        self.epoch = self.length.epoch_after(trainer.global_step)
        self._states, self.loss_weight = {}, 1.0
        self.passed_over = self.passed_over if trainer.global_step else 0
        loop.replace_train_loader(trainer, lambda: _RunLoader(self, trainer))
        names = (loop.tuned_setting(trainer, callback) for callback in callbacks_of(trainer))
        self._to_tune = [name for name in names if name]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if any(isinstance(callback, loop.FINDERS) for callback in callbacks_of(trainer)):
            self._tuned = {name: lightning_getattr(pl_module, name) for name in self._to_tune}
            self._impose_plan(trainer)
            loop.forget_trials(trainer)
        self.fingerprint = self.stream.fingerprint()
        if self.stream.caveat and trainer.is_global_zero:
            log.warning(self.stream.caveat)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        is_ddp = isinstance(trainer.strategy, DDPStrategy) and trainer.world_size > 2
        if is_ddp and overrides(pl_module, "training_step"):  # which must see real batches alone
            weights = [weight for weight in pl_module.parameters() if weight.requires_grad]
            dry_run(trainer, lambda: sum(weight.sum() for weight in weights))

    def teardown(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        loop.restore(trainer)
        self.resumed = {}

    on_exception = teardown

    # Training

    def batches(self, trainer: Trainer, stream: Stream, length: RunLength) -> Iterator[Any]:
        """A generator, since Lightning may call `iter` before it has restored the step."""
        saved = self.resumed.get("loader_states")
        done = (trainer.global_step + self.passed_over) * trainer.accumulate_grad_batches
        batches = stream.batches(trainer, length, done, saved and saved[trainer.global_rank])
        self._tokens = self._counted_steps = 0
        if self.resumed:  # what the hook set up is gone, unless its owner has saved that
            unsaved = [each for each in callbacks_of(trainer) if not _saves_state(each)]
            self._start_epoch(trainer, unsaved)
        while True:
            step = trainer.global_step
            if find(trainer, Steps) and not self._enter_epoch(trainer, length.epoch_after(step)):
                return
            its_batches = islice(batches, trainer.accumulate_grad_batches)
            if stream.scores_every_token:
                yield from its_batches
                continue
            self._states, listed = {step: stream.state()}, list(its_batches)
            self._states[step + 1] = stream.state()
            for batch, weight in zip(listed, self._weigh(listed), strict=True):
                self.loss_weight = weight
                yield batch

    def _enter_epoch(self, trainer: Trainer, epoch: int) -> bool:
        """False if a callback stops the run at the end of the epoch before."""
        while self.epoch < epoch:
            reseed(trainer.strategy.root_device, -3, self.epoch)
            loop.end_epoch(trainer)
            self.epoch += 1
            if trainer.should_stop:
                return False
            self._start_epoch(trainer, callbacks_of(trainer))
        return True

    def _start_epoch(self, trainer: Trainer, callbacks: list[Callback]) -> None:
        reseed(trainer.strategy.root_device, -4, self.epoch)
        loop.start_epoch(trainer, self.epoch, callbacks)

    def _weigh(self, batches: list[Any]) -> list[float]:
        """Factors for the batches' mean losses, which make their mean the mean over all tokens."""
        scored = [int((batch[1] >= 0).sum()) if is_pair(batch) else 1 for batch in batches]
        total, tokens = distributed.total(sum(scored), sum(map(_count_tokens, batches)))
        self._tokens, self._counted_steps = self._tokens + tokens, self._counted_steps + 1
        return [count * len(batches) * distributed.world_size() / max(1, total) for count in scored]

    def tokens_per_step(self, trainer: Trainer) -> int:
        """The mean so far, if the batches are not our text's."""
        if self._counted_steps:
            return self._tokens // self._counted_steps
        owner = text_of(trainer) or trainer.lightning_module.hparams
        return self.length.windows_per_step * getattr(owner, "context_length", 1)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        loop.count_logged_steps(trainer)
        in_step = batch_idx % trainer.accumulate_grad_batches
        place = in_step * trainer.world_size + trainer.global_rank
        reseed(trainer.strategy.root_device, trainer.global_step, place)

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        if (weight := self.loss_weight) != 1:
            loss.register_hook(lambda gradient: gradient * weight)

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        if trainer.global_step >= self.length.steps:
            trainer.should_stop = True  # which also makes Lightning validate this step

    # Checkpoints

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if not hasattr(self, "length"):  # it has only validated
            return
        ours: Extras = checkpoint.setdefault(OUR_KEY, {})
        ours["windows_per_step"] = self.length.windows_per_step
        ours["windows_per_process"] = self._share(trainer)
        ours["epoch"], ours["seed"], ours["tuned"] = self.epoch, run_seed(), self._tuned
        ours["dataset"], ours["passed_over"] = self.fingerprint, self.passed_over
        if (state := self._states.get(trainer.global_step)) is not None:
            ours["loader_states"] = distributed.gather(state)
        elif "loader_states" in self.resumed:  # no batch has been read since
            ours["loader_states"] = self.resumed["loader_states"]

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        path, text = Path(str(trainer.ckpt_path)), text_of(trainer)
        if text and trainer.state.fn != "fit" and OUR_KEY in checkpoint:
            text.take_up(Checkpoint(path, checkpoint).ours)  # so it scores the run's own split
        if not loop.is_resuming(trainer):
            return
        self.take_up(trainer, pl_module, Checkpoint(path, checkpoint))
        if (seed := self.resumed.get("seed", run_seed())) != run_seed():
            log.info("The run goes on with its own seed, %d.", seed)
            seed_everything(seed, verbose=False)
        if text:
            text.take_up(self.resumed)
        self._impose_plan(trainer)
        self.refuse_other_data(trainer, path)
        self.passed_over = self.resumed.get("passed_over", 0)
        self.epoch = self.resumed.get("epoch", self.length.epoch_after(checkpoint["global_step"]))
        loop.restate_progress(checkpoint, self.length.accumulation, self.epoch)


class _RunLoader:
    """Every batch of the run, from the Trainer's current step on."""

    def __init__(self, steps: Steps, trainer: Trainer) -> None:
        if not find(trainer, Steps):  # a finder has put the callbacks aside, and tries a size
            steps.plan(trainer, loop.given_train_loader(trainer), trainer.lightning_module)
        self.steps, self.trainer = steps, trainer
        self.dataset = range(steps.length.windows_per_epoch)  # BatchSizeFinder stops at its length

    def __len__(self) -> int:
        steps = max(self.steps.length.steps, self.trainer.max_steps, self.steps.may_grow_to)
        return steps * self.trainer.accumulate_grad_batches

    def __iter__(self) -> Iterator[Any]:
        return self.steps.batches(self.trainer, self.steps.stream, self.steps.length)

    # Lightning warns about resuming a loader that lacks these two.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


def dry_run(trainer: Trainer, loss: Callable[[], Any]) -> None:
    """A forward and backward pass that leaves no trace in the weights, buffers or gradients.

    DDP regroups the gradients once, after its first pass, which changes the order in which three or
    more processes add them up. A resumed run's first step would round unlike an unbroken run's.
    """
    module = trainer.lightning_module
    buffers = [buffer.clone() for buffer in module.buffers()]
    vars(module)["training_step"] = loss
    try:
        result: Any = trainer.strategy.training_step()
    finally:
        del vars(module)["training_step"]
    result.backward()
    module.zero_grad()
    for buffer, before in zip(module.buffers(), buffers, strict=True):
        buffer.copy_(before)


def planned_steps(trainer: Trainer) -> tuple[int, int]:
    """The run's length, and the length that it was first planned with."""
    if steps := find(trainer, Steps):
        return steps.length.steps, steps.horizon
    return (int(trainer.estimated_stepping_batches),) * 2


def _saves_state(callback: Callback) -> bool:
    return type(callback).state_dict is not Callback.state_dict


def _count_tokens(batch: Any) -> int:
    """The batch's first tensor is taken for its inputs."""
    sizes: list[int] = []
    apply_to_collection(batch, Tensor, lambda tensor: sizes.append(tensor.numel()))
    return next(iter(sizes), 0)
