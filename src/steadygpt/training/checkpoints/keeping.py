"""Keeping the best checkpoints and the last, each written atomically."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint

from steadygpt.errors import RunError, UserError
from steadygpt.runs.checkpoint import OUR_KEY, TOP_K_STATE, read_checkpoint
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.layout import top_k_template
from steadygpt.runs.shards import whole
from steadygpt.settings import CheckpointSettings, Mode
from steadygpt.training import distributed, loop
from steadygpt.training.callbacks import callbacks_of, find, require, require_logged
from steadygpt.training.checkpoints.saving import runs_own_save, store_of
from steadygpt.training.network.parameters import frozen_parameters
from steadygpt.training.overrides import has_hook
from steadygpt.training.resume.steps import Steps
from steadygpt.training.state import state_of


class TopK(ModelCheckpoint):
    """A ModelCheckpoint whose list survives a moved folder and a new `save_top_k`.

    It saves only after a validation, so that a file is ranked by its own loss. When `fit` ends, it
    puts the best weights back into the model.
    """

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
        self.just_saved: str | None = None  # at this validation, with all that a resume needs

    @property
    def state_key(self) -> str:
        return TOP_K_STATE

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        state = state_of(trainer)
        if self.dirpath is None and state.folder:
            self.dirpath = str(state.folder.checkpoints.resolve())
        if self.dirpath is None:  # else it would only import every storage library to list it
            super().setup(trainer, pl_module, stage)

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
        self.just_saved = next(iter(new), None)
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


def best_checkpoint_name(trainer: Trainer) -> str | None:
    """Return the name of the best checkpoint's file, if the run has kept one."""
    top_k = find(trainer, TopK)
    return Path(top_k.best_model_path).name if top_k and top_k.best_model_path else None


class LastCheckpoint(Checkpoint):
    """Saves after each validation, on a step or time interval, and at the end.

    ModelCheckpoint's own `save_last` writes only when a top-k file is written. As a `Checkpoint`,
    this runs after the ordinary callbacks, so it holds their state for the same step.
    """

    def __init__(
        self,
        path: str | Path | None = None,
        every_n_train_steps: int | None = None,
        every_n_seconds: float | None = None,
    ) -> None:
        """Without a path, it is `last.ckpt` in the run's folder."""
        self.path = Path(path) if path else None
        self.every_n_train_steps = every_n_train_steps
        self.every_n_seconds = every_n_seconds
        self._saved_step: int | None = None
        self._saved_epoch: int | None = None
        self._saved_at = time.monotonic()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        folder = state_of(trainer).folder
        self.path = self.path or (folder.last if folder else None)
        if not self.path:
            raise UserError("LastCheckpoint needs a path under a Trainer of your own. Give it one.")

    def save(self, trainer: Trainer, same_as: str | None = None) -> None:
        """Save, unless the file is of this very step. `same_as` is a file that may be copied."""
        path = self.path
        assert path is not None
        if (self._saved_step, self._saved_epoch) == (trainer.global_step, trainer.current_epoch):
            return
        store = store_of(trainer.strategy)
        with runs_own_save(trainer):
            if not (same_as and store is trainer.strategy.checkpoint_io):
                trainer.save_checkpoint(path, weights_only=False)
            elif trainer.is_global_zero:
                store.copy_checkpoint(same_as, path)
            store.then(RunFolder(path.parent.parent).send_if_remote)
        self._saved_step = trainer.global_step
        self._saved_epoch = trainer.current_epoch
        self._saved_at = time.monotonic()

    def save_at_the_end(self, trainer: Trainer) -> None:
        """Save the last step, and wait until it is on the disk."""
        if self._saved_step != trainer.global_step:  # Lightning has counted one more epoch
            self.save(trainer)
        store_of(trainer.strategy).wait()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._feed = require(trainer, Steps)
        self._top_k = find(trainer, TopK)
        self._store = store_of(trainer.strategy)
        self._saved_step = self._saved_epoch = None
        self._saved_at = time.monotonic()
        owners = (pl_module, *callbacks_of(trainer))
        self._has_epoch_hook = any(has_hook(each, "on_train_epoch_end") for each in owners)
        # At once, so that it holds the new settings, or is there before a file that cannot resume.
        if loop.is_resuming(trainer) or (self._top_k and self._top_k.weights_only):
            self.save(trainer)

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        self._store.check()
        step = trainer.global_step
        if not (step and self._feed.begins_step):
            return
        is_due = self.every_n_train_steps and step % self.every_n_train_steps == 0
        if (self._saved_step, self._saved_epoch) == (step, trainer.current_epoch - 1):
            # Or a resume would call the user's hook for an epoch of which it has seen no batch.
            is_due = is_due or self._has_epoch_hook
        age_seconds = time.monotonic() - self._saved_at
        seconds = self.every_n_seconds
        if is_due or (seconds and distributed.in_any(age_seconds >= seconds)):
            self.save(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self.save(trainer, self._top_k.just_saved if self._top_k else None)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.save_at_the_end(trainer)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        with suppress(RunError):  # the first failure is the one to tell
            store_of(trainer.strategy).wait()
