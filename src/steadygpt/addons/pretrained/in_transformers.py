"""Our GPT's weights in transformers' own model, which shares no code with `model/`.

A user may edit `model/`, so this is how to tell whether the two still agree.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
import transformers
from torch import Tensor

from steadygpt.addons.pretrained.hf_format import Weights
from steadygpt.model.probe import Forward, evaluating

Config = dict[str, Any]  # as in a config.json


class Misfit(Exception):
    """A weight is missing, is left over, or has another shape than the config states."""


def build(config: Config, weights: Weights) -> Any:
    """Build the model that `config` states, in fp32. The weights have transformers' names."""
    with quietly():
        parsed = transformers.AutoConfig.for_model(**deepcopy(config))  # which it would change
        model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(parsed)]
        model, faults = model_class.from_pretrained(
            None,
            config=parsed,
            state_dict=dict(weights),
            dtype=torch.float32,
            ignore_mismatched_sizes=True,  # so that they are listed with the other faults
            output_loading_info=True,
        )
    if any(faults.values()):
        raise Misfit(faults)
    return model


def forward_of_model(model: Any) -> Forward:
    """Return the function from tokens to a model's logits, at full precision."""

    def forward(tokens: Tensor) -> Tensor:
        with evaluating(model) as device, quietly():
            return model(tokens.to(device), use_cache=False).logits

    return forward


@contextmanager
def quietly() -> Iterator[None]:
    """Keep transformers' advice and progress bars, which are meant for its own users, unprinted."""
    logging: Any = transformers.logging
    verbosity = logging.get_verbosity()
    had_progress_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()
