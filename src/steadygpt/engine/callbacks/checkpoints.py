"""Keeping the best checkpoints and the last, each written atomically."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint

from steadygpt.engine import distributed, loop
from steadygpt.engine.callbacks import Order, callbacks_of, require_logged
from steadygpt.engine.overrides import has_hook
from steadygpt.engine.parameters import frozen_parameters
from steadygpt.engine.saving import runs_own_save, store_of
from steadygpt.engine.state import state_of
from steadygpt.errors import RunError, UserError
from steadygpt.runs import uploads
from steadygpt.runs.checkpoint import OUR_KEY, TOP_K_STATE, read_checkpoint
from steadygpt.runs.layout import top_k_template
from steadygpt.runs.shards import whole
from steadygpt.settings import CheckpointSettings, Mode


class TopK(ModelCheckpoint):
    """A ModelCheckpoint whose list survives a moved folder and a new `save_top_k`.

    It saves only after a validation, so that a file is ranked by its own loss. When `fit` ends, it
    puts the best weights back into the model.
    """

    order = Order.TOP_K

    def __init__(
        self,
        dirpath: str | Path | None = None,
        save_top_k: int = CheckpointSettings.save_top_k,
        monitor: str = CheckpointSettings.monitor,
        mode: Mode = CheckpointSettings.mode,
        weights_only: bool = CheckpointSettings.weights_only,
    ) -> None:
        self.weights_only, self._is_saving = weights_only, False
        self.sign = 1 if mode == "min" else -1  # so that the lowest product is best
        super().__init__(
            dirpath,
            filename=top_k_template(monitor),
            auto_insert_metric_name=False,
            monitor=monitor,
            mode=mode,
            save_top_k=save_top_k,
            save_last=False,
            save_on_train_epoch_end=False,
            enable_version_counter=False,
        )
        self._surplus: set[str] = set()

    @property
    def state_key(self) -> str:
        return TOP_K_STATE

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        state = state_of(trainer)
        if self.dirpath is None and state.folder:
            self.dirpath = str(state.folder.checkpoints.resolve())
        if self.dirpath is None:  # else it would only import every storage library to list it
            super().setup(trainer, pl_module, stage)
        state.monitor, state.sign = str(self.monitor), self.sign
        state.best_have_weights_only = self.weights_only

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        state_of(trainer).best_checkpoint = Path(self.best_model_path).name

    def state_dict(self) -> dict[str, Any]:
        scores = {Path(path).name: float(value) for path, value in self.best_k_models.items()}
        return {"scores": scores, "monitor": self.monitor, "mode": self.mode}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        folder = Path(str(self.dirpath))
        scores = {str(folder / Path(name).name): v for name, v in state_dict["scores"].items()}
        present = (path for path in scores if Path(path).is_file())
        ranked = sorted(present, key=lambda path: self.sign * scores[path])
        kept = ranked if self.save_top_k < 0 else ranked[: self.save_top_k]
        self._surplus = set(ranked) - set(kept)
        self.best_k_models = {path: torch.tensor(v) for path, v in scores.items() if path in kept}
        self.best_model_path, self.kth_best_model_path, self.best_model_score = "", "", None
        if kept:
            self.best_model_path, self.kth_best_model_path = kept[0], kept[-1]
            self.best_model_score = self.best_k_models[kept[0]]
            self.kth_value = self.best_k_models[kept[-1]]

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        if self.save_top_k:
            require_logged(trainer.callback_metrics, "checkpoint.monitor", str(self.monitor))
        listed = self._listed = set(self.best_k_models) | self._surplus
        self._is_saving = True
        try:
            with runs_own_save(trainer):
                super().on_validation_end(trainer, pl_module)
        finally:
            self._is_saving = False
        new = set() if self.weights_only else set(self.best_k_models) - listed
        state = state_of(trainer)
        state.just_saved = next(iter(new), None)
        state.best_checkpoint = Path(self.best_model_path).name
        # Lightning spares the file that it resumed from, and knows nothing of a lowered k.
        for path in listed - set(self.best_k_models):
            trainer.strategy.remove_checkpoint(path)
        self._surplus = set()

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if not self._is_saving:
            return
        # So that a resume can finish the pruning, if a kill comes before it.
        retired = sorted(Path(path).name for path in self._listed - set(self.best_k_models))
        checkpoint.setdefault(OUR_KEY, {})["retired"] = retired
        if self.weights_only:  # Lightning's own way would leave out the settings and the tokenizer
            del checkpoint["optimizer_states"], checkpoint["lr_schedulers"]
            checkpoint["callbacks"] = {TOP_K_STATE: self.state_dict()}

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if path := distributed.from_first(lambda: self.best_model_path):
            weights = read_checkpoint(Path(path), verify=False).contents["state_dict"]
            if not hasattr(trainer.strategy, "shard"):
                # Reading the frozen weights again would be a LoRA run's peak of memory.
                weights = whole(weights | frozen_parameters(pl_module))
            trainer.strategy.load_model_state_dict({"state_dict": weights})


def save_last(trainer: Trainer, same_as: str | None = None) -> None:
    """If the run keeps a `last.ckpt`, and that is not of this very step."""
    state, place = state_of(trainer), (trainer.global_step, trainer.current_epoch)
    if not (path := state.last_path) or state.last_saved == place:
        return
    store = store_of(trainer.strategy)
    with runs_own_save(trainer):
        if not (same_as and store is trainer.strategy.checkpoint_io):
            trainer.save_checkpoint(path, weights_only=False)
        elif trainer.is_global_zero:
            store.copy_checkpoint(same_as, path)
        store.then(lambda: uploads.changed(path.parent.parent))
    state.last_saved, state.last_saved_at = place, time.monotonic()


def save_at_the_end(trainer: Trainer) -> None:
    saved = state_of(trainer).last_saved
    if not (saved and saved[0] == trainer.global_step):  # Lightning has counted one more epoch
        save_last(trainer)
    store_of(trainer.strategy).wait()


class LastCheckpoint(Checkpoint):
    """Saves after each validation, on a step or time interval, and at the end.

    ModelCheckpoint's own `save_last` writes only when a top-k file is written. As a `Checkpoint`,
    this runs after the ordinary callbacks, so it holds their state for the same step.
    """

    order = Order.LAST

    def __init__(
        self,
        path: str | Path | None = None,
        every_n_train_steps: int | None = None,
        every_n_seconds: float | None = None,
    ) -> None:
        """Without a path, it is `last.ckpt` in the run's folder."""
        self.path = Path(path) if path else None
        self.every_n_train_steps, self.every_n_seconds = every_n_train_steps, every_n_seconds

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        state = state_of(trainer)
        state.last_path = self.path or (state.folder.last if state.folder else None)
        if not state.last_path:
            raise UserError("LastCheckpoint needs a path under a Trainer of your own. Give it one.")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        state = self._state = state_of(trainer)
        state.last_saved, state.last_saved_at = None, time.monotonic()
        self._store = store_of(trainer.strategy)
        # At once, so that it holds the new settings, or is there before a file that cannot resume.
        if loop.is_resuming(trainer) or state.best_have_weights_only:
            save_last(trainer)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._store.check()
        state, steps, seconds = self._state, self.every_n_train_steps, self.every_n_seconds
        if not (trainer.global_step and state.begins_step(trainer, batch_idx)):
            return
        by_step = steps and trainer.global_step % steps == 0
        if state.last_saved == (trainer.global_step, trainer.current_epoch - 1):
            # Or a resume would call the user's hook for an epoch of which it has seen no batch.
            hooks = (pl_module, *callbacks_of(trainer))
            by_step = by_step or any(has_hook(each, "on_train_epoch_end") for each in hooks)
        age = time.monotonic() - state.last_saved_at
        if by_step or (seconds and distributed.in_any(age >= seconds)):
            save_last(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            save_last(trainer, self._state.just_saved)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        save_at_the_end(trainer)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        with suppress(RunError):  # the first failure is the one to tell
            store_of(trainer.strategy).wait()
