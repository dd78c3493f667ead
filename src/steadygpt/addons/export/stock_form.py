"""Telling whether a user's changed GPT is one that transformers has, so that it needs no code.

A stock network is our GPT with no part changed, but perhaps for an activation that a config of
transformers can name. Its shape is its sizes and options. A probe is a sample of a network's logits
for some fixed tokens.
"""

from dataclasses import asdict
from typing import NamedTuple

from steadygpt.addons.pretrained import in_transformers
from steadygpt.addons.pretrained.hf_config import to_config
from steadygpt.addons.pretrained.hf_format import to_transformers
from steadygpt.errors import UserError
from steadygpt.inference.loading import Network, require_own
from steadygpt.inference.own_network import build_own
from steadygpt.model.probe import Probe, forward_of
from steadygpt.runs.checkpoint import Checkpoint
from steadygpt.runs.checkpoint_file import OUR_KEY
from steadygpt.seams.stored_model import StoredModel

# By transformers' names.
_ACTIVATIONS = ("gelu_new", "silu", "gelu", "relu", "relu2", "leaky_relu", "mish", "tanh")
_LOGIT_TOLERANCE = 1e-5  # the most that two computations of the same logits differ on one machine


class StockForm(NamedTuple):
    """A changed GPT as the stock network that gives the same logits."""

    checkpoint: Checkpoint
    activation: str | None  # transformers' name for it, if it is not the family's usual one


def as_stock(stored: StoredModel, network: Network) -> StockForm | None:
    """Restate a user's own network as the built-in GPT, or return None if their logits differ.

    `network` is the user's class, from `--network`. It may differ from the built-in ("stock") GPT
    in its activation, which transformers' config can name. The export then needs no custom code.
    """
    checkpoint = require_own(stored)  # refuses a model that was not trained with a user's class
    if not checkpoint.has_shape:  # the network is no subclass of the GPT
        return None
    activation = _matching_activation(checkpoint, network)
    if activation is None:
        return None

    # Add `architecture` to a copy of the checkpoint, which makes it load as the built-in GPT.
    shape = checkpoint.base_architecture
    our_entries = checkpoint.extras | {"architecture": asdict(shape)}
    stock = Checkpoint(checkpoint.path, checkpoint.contents | {OUR_KEY: our_entries})
    # `to_config` defaults to the family's usual activation, so equal configs mean it is that one.
    is_usual = to_config(shape, activation=activation) == to_config(shape)
    return StockForm(stock, None if is_usual else activation)


def _matching_activation(checkpoint: Checkpoint, network: Network) -> str | None:
    """Name the activation with which transformers' model gives the user's network's logits.

    Return None if there is none, which means that the network differs in more than that.
    """
    shape = checkpoint.base_architecture
    built = build_own(checkpoint, network)
    if any(getattr(layer, "window", None) for layer in built.modules()):
        return None  # attention has a sliding window, which a short test input would not show
    end_of_text = checkpoint.tokenizer.end_of_text
    # The probe records the user's network's logits for a few fixed tokens.
    probe = Probe.take(
        forward_of(built), shape.vocab_size, shape.context_length, end_of_text=end_of_text
    )

    try:
        weights = to_transformers(checkpoint.weights, shape)
    except RuntimeError:  # Q or K cannot be cut into the shape's heads
        return None
    logit_gaps = {}  # by activation: how far transformers' logits are from the user's network's
    for name in _ACTIVATIONS:
        try:
            model = in_transformers.build(to_config(shape, activation=name), weights)
        except UserError:  # a weight is missing, is left over, or has another shape
            return None
        logit_gaps[name] = probe.gap(in_transformers.forward_of_model(model))
    closest = min(logit_gaps, key=logit_gaps.__getitem__)
    return closest if logit_gaps[closest] < _LOGIT_TOLERANCE else None
