"""Callbacks for the runs that are measured.

Linux counts a parent's memory in its child's peak, so the measuring process must not import these.
"""

import time

from lightning.pytorch import Callback

BAD_STEPS = range(420, 480)


class SaveClock(Callback):
    """The saves of a validation come after this callback, and before the next batch."""

    since = None

    def on_validation_end(self, *_):
        self.since = time.perf_counter()

    def on_train_batch_start(self, *_):
        if self.since:
            print(f"waited {time.perf_counter() - self.since}")
        self.since = None


class BadStretch(Callback):
    """Turns the batches at one place in the data into one token, repeated, as padding would."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        from steadygpt.training.callbacks import require
        from steadygpt.training.resume.steps import Steps
        from steadygpt.training.state import state_of

        windows_per_step = state_of(trainer).length.windows_per_step
        passed_over = require(trainer, Steps).skipped_windows // windows_per_step
        if trainer.global_step + passed_over in BAD_STEPS:
            for tokens in batch:
                tokens.fill_(1)
