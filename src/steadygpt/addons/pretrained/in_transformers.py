"""Our GPT's weights in transformers' own model, which shares no code with `model/`.

A user may edit `model/`, so this is how to tell whether the two still agree.
"""

from typing import Any

from torch import Tensor

from steadygpt.addons.pretrained import hf_models
from steadygpt.addons.pretrained.hf_format import Weights
from steadygpt.model.probe import Forward, evaluating


def build(config: dict[str, Any], weights: Weights) -> hf_models.Model:
    """Build the model of a `config.json` to compute in fp32. The weights have transformers' names.

    A `UserError` means that a weight is missing, is left over, or has another shape.
    """
    name = "the model"
    model = hf_models.loaded_model(hf_models.read_config(config, name), weights, name)
    return hf_models.computing_in_fp32(model)


def forward_of_model(model: hf_models.Model) -> Forward:
    """Return the function from tokens to a model's logits, at full precision."""

    def forward(tokens: Tensor) -> Tensor:
        with evaluating(model) as device, hf_models.quiet_and_offline():
            return model(tokens.to(device), use_cache=False).logits

    return forward
