"""Keeping a run of a few steps from fetching a dataset that it could never get through."""

import logging
from typing import TYPE_CHECKING

import torch

from steadygpt.addons.datasets.dataset import HubDataset
from steadygpt.data.settings import TextSettings
from steadygpt.seams.datasets import is_dataset
from steadygpt.support import display
from steadygpt.training.text.on_disk import LONGEST_FITTED
from steadygpt.training.trainer import as_list

if TYPE_CHECKING:
    from steadygpt.cli.request import Request

BYTES_PER_TOKEN = 8  # twice the usual, so that no text is repeated whatever the tokenizer
FEWEST_BYTES = 10**8  # less is quickly fetched, and leaves room to make the run longer

log = logging.getLogger(__name__)


def limit_text(request: "Request") -> None:
    """Set `data.max_train_bytes` for a new run, if a dataset holds more than its steps can read.

    The run stores the setting, so it keeps its text when it is resumed or made longer.
    """
    config = request.config
    key = "data.max_train_bytes"
    if key in request.stated or any(request.criteria.values()):
        return  # the user has set the limit, or an option like --budget chooses the settings
    if request.checkpoint:
        return  # a resumed run keeps its text
    if not request.takes(key):
        return  # the user's own data class lacks this setting
    if config.trainer.max_steps < 1:
        return  # the run's length is not known

    most_bytes = max(FEWEST_BYTES, BYTES_PER_TOKEN * _most_tokens(request))
    paths = tuple(map(str, as_list(config.data.path)))
    for url in filter(is_dataset, paths):
        # The () says that no revision is pinned yet, and `part=None` that the URL is in data.path.
        sizes = HubDataset(url, ()).file_sizes(TextSettings(paths), part=None)
        if sum(sizes.values()) > most_bytes:
            config[key] = most_bytes
            log.info(
                "%s holds more than %s can read, so data.max_train_bytes is %s. For all of it, "
                "add --data.max_train_bytes null.",
                url,
                display.counted(config.trainer.max_steps, "step"),
                display.size(most_bytes),
            )
            return


def _most_tokens(request: "Request") -> int:
    """Return an upper bound on the tokens that the run's steps train on."""
    data = request.config.data
    trainer = request.config.trainer
    devices = trainer.devices
    if not isinstance(devices, int) or devices < 1:  # a list, or all that there are
        devices = max(1, torch.cuda.device_count())
    micro_batches_per_step = trainer.accumulate_grad_batches * devices * trainer.num_nodes
    sequences_per_step = data.global_batch_size or data.batch_size * micro_batches_per_step
    # An unset context length is chosen later to suit the text, so assume the usual maximum.
    tokens_per_sequence = data.context_length or LONGEST_FITTED
    return int(trainer.max_steps * sequences_per_step * tokens_per_sequence)
