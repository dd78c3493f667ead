"""A module that meets trouble at fixed places in its data, for the soak test and for tests."""

import math

from steadygpt import GPTModule
from steadygpt.training.callbacks import require
from steadygpt.training.resume.steps import Steps
from steadygpt.training.state import state_of


class Troubled(GPTModule):
    """In every `period` steps of data: a spike, a non-finite loss, and a stretch of high losses."""

    def __init__(self, *args, period: int = 100, **settings):
        super().__init__(*args, **settings)
        self.period = period

    def training_step(self, batch, batch_idx=0):
        windows_per_step = state_of(self.trainer).length.windows_per_step
        passed_over = require(self.trainer, Steps).skipped_windows // windows_per_step
        place = (self.global_step + 1 + passed_over) % self.period
        factor = {10: 9, 14: math.nan, **dict.fromkeys(range(20, 24), 9)}.get(place, 1)
        return self.loss(batch) * (factor if self.trainer.is_global_zero else 1)
