"""Weighing batches that have different numbers of scored tokens, as padded chats do."""

from typing import Any

from lightning.pytorch import Trainer
from lightning_utilities import apply_to_collection
from torch import Tensor

from steadygpt.model.protocol import scored_count
from steadygpt.training import distributed
from steadygpt.training.state import state_of


class BatchWeights:
    """Counts the tokens that a run's batches have, from its start or resume on."""

    def __init__(self) -> None:
        self._tokens_read = 0
        self._windows_read = 0

    def of_step(self, trainer: Trainer, batches: list[Any]) -> list[float]:
        """Weigh a step's batches, so that the mean of their mean losses is the mean over tokens.

        This also updates the run's `tokens_per_window`, if the dataset is the user's own.
        """
        scored_by_batch = [int(scored_count(batch)) for batch in batches]
        input_tokens = sum(_count_input_tokens(batch) for batch in batches)

        # The whole step's counts, over all processes.
        step_scored, step_inputs = distributed.total(sum(scored_by_batch), input_tokens)
        step_batches = len(batches) * distributed.world_size()

        # In a dataset of the user's own, only counting tells the tokens in a window (a sequence).
        state = state_of(trainer)
        self._tokens_read += step_inputs
        self._windows_read += step_batches * state.length.batch_size
        if not (state.stream and state.stream.gives_our_windows):
            state.tokens_per_window = self._tokens_read / self._windows_read

        # weight = scored / (step_scored / step_batches), so a batch of average size gets 1.
        return [scored * step_batches / max(1, step_scored) for scored in scored_by_batch]


def _count_input_tokens(batch: Any) -> int:
    """Count the elements of a batch's first tensor, which is taken for its inputs."""
    sizes: list[int] = []
    # This visits each tensor in the batch, however it is nested in lists and dicts.
    apply_to_collection(batch, Tensor, lambda tensor: sizes.append(tensor.numel()))
    return sizes[0] if sizes else 0
