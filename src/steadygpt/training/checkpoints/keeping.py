"""Keeping the best checkpoints and the last, each written atomically.

A top-k file is one of the k checkpoints with the best scores. The store (`store_of`) does the
writing, in order, and perhaps in the background.
"""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint

from steadygpt.errors import RunError, UserError
from steadygpt.runs.checkpoint import read_checkpoint
from steadygpt.runs.checkpoint_file import OUR_KEY, TOP_K_STATE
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
        self.weights_only = weights_only
        self.sign = 1 if mode == "min" else -1  # in either mode, the lowest `sign * score` is best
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
        # The file that the latest validation saved, if a run can resume from it. `LastCheckpoint`
        # copies that file instead of saving again.
        self.just_saved: str | None = None
        self._surplus: set[str] = set()  # files that a resume with a lower k has yet to remove
        self._files_before_save: set[str] = set()
        self._is_saving = False  # whether the checkpoint that is being made is a top-k file

    @property
    def state_key(self) -> str:
        return TOP_K_STATE

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Choose the folder: the stated one, else the run's, else Lightning's default."""
        folder = state_of(trainer).folder
        if self.dirpath is None and folder:
            self.dirpath = str(folder.checkpoints.resolve())
        # Call Lightning's `setup` only to get its default folder. If the folder is known, that call
        # would do nothing but import every storage library and list the folder.
        if self.dirpath is None:
            super().setup(trainer, pl_module, stage)

    def state_dict(self) -> dict[str, Any]:
        """Give each file's score by its bare name, so that the folder can be moved."""
        scores = {Path(path).name: float(score) for path, score in self.best_k_models.items()}
        return {"scores": scores, "monitor": self.monitor, "mode": self.mode}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Rebuild Lightning's list from the best k of the stored files that are in the folder."""
        folder = Path(str(self.dirpath))
        scores = {}  # by each file's path in today's folder, since the run may have been moved
        for name, score in state_dict["scores"].items():
            scores[str(folder / Path(name).name)] = score
        present = [path for path in scores if Path(path).is_file()]
        ranked = sorted(present, key=lambda path: self.sign * scores[path])  # the best first
        top_k = ranked if self.save_top_k < 0 else ranked[: self.save_top_k]  # -1 keeps all
        self._surplus = set(ranked) - set(top_k)  # if k was lowered. A validation removes them

        # Fill in the fields by which ModelCheckpoint knows its best and its worst file.
        self.best_k_models = {path: torch.tensor(scores[path]) for path in scores if path in top_k}
        if not top_k:
            self.best_model_path = ""
            self.best_model_score = None
            self.kth_best_model_path = ""
            return
        self.best_model_path = top_k[0]
        self.best_model_score = self.best_k_models[top_k[0]]
        self.kth_best_model_path = top_k[-1]
        self.kth_value = self.best_k_models[top_k[-1]]

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Save the step if its score is among the best k, and remove what that displaces."""
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        if self.save_top_k:
            require_logged(trainer.callback_metrics, "checkpoint.monitor", str(self.monitor))
        self._files_before_save = set(self.best_k_models) | self._surplus
        self._is_saving = True  # tells `on_save_checkpoint` that this save is a top-k file
        try:
            with runs_own_save(trainer):  # lets the file be written in the background
                super().on_validation_end(trainer, pl_module)
        finally:
            self._is_saving = False
        new_files = set(self.best_k_models) - self._files_before_save
        can_copy_to_last = new_files and not self.weights_only  # `last.ckpt` needs the full state
        self.just_saved = new_files.pop() if can_copy_to_last else None

        # Lightning removes most displaced files itself. It misses the file that the run resumed
        # from, and the files that became surplus when a resume lowered `save_top_k`.
        for path in self._displaced_files():
            trainer.strategy.remove_checkpoint(path)
        self._surplus = set()

    def _displaced_files(self) -> set[str]:
        """Return the files that this validation has pushed off the list."""
        return self._files_before_save - set(self.best_k_models)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Note in a top-k file which files it displaces, and slim it for `weights_only`."""
        if not self._is_saving:
            return
        # If the process is killed before it removes these files, a resume removes them by name.
        retired = sorted(Path(path).name for path in self._displaced_files())
        checkpoint.setdefault(OUR_KEY, {})["retired"] = retired
        if self.weights_only:  # Lightning's own way would leave out the settings and the tokenizer
            del checkpoint["optimizer_states"]
            del checkpoint["lr_schedulers"]
            checkpoint["callbacks"] = {TOP_K_STATE: self.state_dict()}

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Load the best checkpoint's weights back into the model."""
        best_path = distributed.from_first(lambda: self.best_model_path)  # rank 0's, for all
        if not best_path:
            return
        # `verify=False` skips the checksums, which would read every byte of the file.
        weights = read_checkpoint(Path(best_path), verify=False).contents["state_dict"]
        is_sharded = hasattr(trainer.strategy, "shard")  # then the strategy reads each rank's rows
        if not is_sharded:
            # `whole` reads any tensors that are stored in files beside the checkpoint. The model's
            # own frozen weights replace the stored ones first, so that those are not read again.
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
        """Save to `path`, or without one to `last.ckpt` in the run's folder."""
        self.path = Path(path) if path else None
        self.every_n_train_steps = every_n_train_steps
        self.every_n_seconds = every_n_seconds
        self._saved_step: int | None = None
        self._saved_epoch: int | None = None
        self._saved_at = time.monotonic()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Take the run's `last.ckpt` as the path, unless one was given."""
        folder = state_of(trainer).folder
        if not self.path and folder:
            self.path = folder.last
        if not self.path:
            raise UserError("LastCheckpoint needs a path under a Trainer of your own. Give it one.")

    def save(self, trainer: Trainer, same_as: str | None = None) -> None:
        """Write `last.ckpt`, unless it has been written at this very step.

        `same_as` is a checkpoint that was just saved at this step. It is copied instead of saving
        again.
        """
        path = self.path
        assert path is not None
        if self._has_saved(trainer.global_step, trainer.current_epoch):
            return
        store = store_of(trainer.strategy)  # our CheckpointIO, or a dummy if the user has their own
        # A copy would bypass the user's CheckpointIO, so copy only if ours is in use.
        may_copy = store is trainer.strategy.checkpoint_io
        with runs_own_save(trainer):  # lets the file be written in the background
            if same_as and may_copy:
                if trainer.is_global_zero:
                    store.copy_checkpoint(same_as, path)
            else:
                trainer.save_checkpoint(path, weights_only=False)
            # Queue the upload of a remote run behind the write. `path` is RUN/checkpoints/FILE.
            store.then(RunFolder(path.parent.parent).send_if_remote)
        self._saved_step = trainer.global_step
        self._saved_epoch = trainer.current_epoch
        self._saved_at = time.monotonic()

    def _has_saved(self, step: int, epoch: int) -> bool:
        """Tell whether the latest save was made at this step of this epoch."""
        return self._saved_step == step and self._saved_epoch == epoch

    def save_at_the_end(self, trainer: Trainer) -> None:
        """Save the last step, and wait until it is on the disk."""
        # Only the step is compared, since Lightning has by now counted one more epoch.
        if self._saved_step != trainer.global_step:
            self.save(trainer)
        store_of(trainer.strategy).wait()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Look up the other callbacks, reset the save intervals, and make any first save."""
        self._steps = require(trainer, Steps)
        self._top_k = find(trainer, TopK)
        self._store = store_of(trainer.strategy)
        self._saved_step = None
        self._saved_epoch = None
        self._saved_at = time.monotonic()
        hook_owners = (pl_module, *callbacks_of(trainer))
        self._has_epoch_hook = any(has_hook(owner, "on_train_epoch_end") for owner in hook_owners)

        # Save before the first step in two cases. A resumed run may have new settings to record.
        # And if the top-k files hold only weights, the run needs a file that it can resume from.
        top_k_cannot_resume = self._top_k and self._top_k.weights_only
        if loop.is_resuming(trainer) or top_k_cannot_resume:
            self.save(trainer)

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        """Save between two steps, if a save is due."""
        self._store.check()  # raises if a save in the background has failed
        # Never save at step 0, or between the batches that one step accumulates.
        if trainer.global_step and self._steps.begins_step and self._is_due(trainer):
            self.save(trainer)

    def _is_due(self, trainer: Trainer) -> bool:
        """Tell whether the step interval, a new epoch or the time interval calls for a save."""
        step = trainer.global_step
        if self.every_n_train_steps and step % self.every_n_train_steps == 0:
            return True
        # Resuming from the very end of an epoch would call the user's `on_train_epoch_end` before
        # any batch has run. So replace such a checkpoint with one from the start of the new epoch.
        saved_at_end_of_previous_epoch = self._has_saved(step, trainer.current_epoch - 1)
        if self._has_epoch_hook and saved_at_end_of_previous_epoch:
            return True
        if not self.every_n_seconds:
            return False
        age_seconds = time.monotonic() - self._saved_at
        return distributed.in_any(age_seconds >= self.every_n_seconds)  # all must save together

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Save after each validation during training, by copying its top-k file if it has one."""
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self.save(trainer, same_as=self._top_k.just_saved if self._top_k else None)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.save_at_the_end(trainer)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        """Let a save that is under way reach the disk."""
        with suppress(RunError):  # a failed save must not hide the exception that ended the run
            store_of(trainer.strategy).wait()
