"""A LoRA run's weights as PEFT names and lays them out, for our GPT and for any other family.

The base is the model that the run was tuned from, and `frozen` holds its unchanged weights. A
`Layout` hides how the two kinds of network differ, so that `peft_export` writes both in one way.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor
from transformers.pytorch_utils import Conv1D

from steadygpt.addons.export.export_score import LossesWith
from steadygpt.addons.export.family_export import auto_class_name, family_losses
from steadygpt.addons.export.hf_export import stock_losses
from steadygpt.addons.export.read_back import check_logits
from steadygpt.addons.lora.adapters import adapters_in
from steadygpt.addons.pretrained.hf_config import to_config
from steadygpt.addons.pretrained.hf_format import (
    Weights,
    from_transformers,
    permute,
    to_transformers,
    transformers_names,
)
from steadygpt.errors import UserError
from steadygpt.inference.loading import require_recorded_logits
from steadygpt.model.architecture import Architecture
from steadygpt.model.family import Family, FamilyNetwork
from steadygpt.runs.checkpoint import Checkpoint

_NETWORK_PREFIX = "model."  # of transformers' names, in the network of another family


class Layout(NamedTuple):
    """The base and its adapters under transformers' names, and the way back to the network."""

    base: Weights  # a tied head is left out
    matrices: dict[str, tuple[Tensor, Tensor]]  # by layer: A (rank, inputs) and B (outputs, rank)
    name_in_config: Callable[[str], str]  # the ending by which PEFT's config lists a layer
    is_transposed: bool  # whether the adapted layers store their matrices as (inputs, outputs)
    token_layers: dict[str, str]  # the embedding and any untied head: our name to transformers'
    has_other_token_rows: bool  # whether another weight has a row a token, like the head's bias
    auto_class: str  # the class of transformers that loads the base
    as_network_has: Callable[[Weights], Weights]  # converts weights like `base` back
    check_logits: Callable[[Weights], None]  # refuses such weights unless they are the run's model
    losses_with: LossesWith  # scores weights that have the network's own names


def layout_of_gpt(checkpoint: Checkpoint, frozen: Weights) -> Layout:
    """Convert a LoRA run of our GPT to transformers' names and layout, for export to PEFT.

    `frozen` has the weights of the model that the run was tuned from, without the adapters.
    """
    shape = checkpoint.architecture
    hf_names = transformers_names(shape)
    matrices = _gpt_matrices(checkpoint.stored_weights, shape)
    token_layers = ["token_embedding"] if shape.tie_weights else ["token_embedding", "head"]
    return Layout(
        base=to_transformers(frozen, shape),
        matrices=matrices,
        name_in_config=lambda layer: layer.rpartition(".")[2],  # like "q_proj"
        is_transposed=not shape.modern,  # GPT-2's are, and a Llama's (`modern`) are not
        token_layers={
            layer: hf_names[f"{layer}.weight"].removesuffix(".weight") for layer in token_layers
        },
        has_other_token_rows=False,
        auto_class="AutoModelForCausalLM",
        as_network_has=partial(from_transformers, shape=shape),
        check_logits=partial(check_logits, checkpoint, to_config(shape)),
        losses_with=stock_losses(shape),
    )


def _gpt_matrices(stored: Weights, shape: Architecture) -> dict[str, tuple[Tensor, Tensor]]:
    """Return each adapter's A and B, by transformers' name for its layer."""
    hf_names = transformers_names(shape)
    matrices = {}
    for layer, adapters in adapters_in(stored, shape):
        # Where transformers keeps Q, K and V apart, our fused layer "...qkv" has three adapters.
        # They go to the layers "...q", "...k" and "...v".
        parts = [layer]
        if len(adapters) > 1:
            parts = [layer.removesuffix("qkv") + letter for letter in "qkv"]
        for part, (a, b) in zip(parts, adapters, strict=True):
            name = f"{part}.weight"
            if name not in hf_names:
                raise UserError(f"PEFT knows no layer like {part}. Use --format hf.")
            # With RoPE, transformers orders the rows of Q and K in another way. B's must follow.
            if shape.modern:  # like a Llama. `permute` leaves the other layers as they are
                b = permute(name, b, shape, to_theirs=True)
            matrices[hf_names[name].removesuffix(".weight")] = (a, b)
    return matrices


def layout_of_family(checkpoint: Checkpoint, family: Family, frozen: Weights) -> Layout:
    """Convert a LoRA run of a model that is not our GPT, like a Gemma, for export to PEFT.

    `frozen` has the weights of the model that the run was tuned from. The network wraps
    transformers' own model, so the weights' names only lose a prefix.
    """
    network = family.build()  # without adapters. Its weights are zero until some are loaded
    stored = checkpoint.stored_weights
    adapted_layers = [name.removesuffix(".lora_a") for name in stored if name.endswith(".lora_a")]
    matrices = {
        _hf_name(layer): (stored[f"{layer}.lora_a"], stored[f"{layer}.lora_b"])
        for layer in adapted_layers
    }
    # The embedding and the head have `lora_rows` if the rows of some tokens were trained too.
    token_layers = [
        name.removesuffix(".lora_rows") for name in stored if name.endswith(".lora_rows")
    ]

    # A tied weight has several names, and `Layout.base` holds it only under its first name.
    tensors = network.state_dict(keep_vars=True)
    first_name_by_id: dict[int, str] = {}
    for name, tensor in tensors.items():
        first_name_by_id.setdefault(id(tensor), name)
    first_names = {name: first_name_by_id[id(tensor)] for name, tensor in tensors.items()}

    def as_network_has(weights: Weights) -> Weights:
        """Return the network's `state_dict`, with a tied weight under each of its names."""
        return {name: weights[_hf_name(first)] for name, first in first_names.items()}

    def check(weights: Weights) -> None:
        """Refuse weights that do not give the logits that the checkpoint recorded."""
        network.load_state_dict(as_network_has(weights))
        require_recorded_logits(checkpoint, network)

    return Layout(
        base={_hf_name(name): frozen[name] for name in first_names.values()},
        matrices=matrices,
        name_in_config=lambda layer: layer,  # in full: "q_proj" would match vision layers too
        is_transposed=any(
            isinstance(network.get_submodule(layer), Conv1D) for layer in adapted_layers
        ),
        token_layers={layer: _hf_name(layer) for layer in token_layers},
        has_other_token_rows=_has_other_token_rows(network),
        auto_class=auto_class_name(family),
        as_network_has=as_network_has,
        check_logits=check,
        losses_with=partial(family_losses, network),
    )


def _has_other_token_rows(network: FamilyNetwork) -> bool:
    """Tell whether a weight other than the embedding and the head has a row for each token.

    PEFT cannot add rows to such a weight, so a run with new tokens cannot be exported for it.
    """
    usual_ids = {id(network.token_embedding.weight), id(network.head_layer.weight)}
    others = [weight for weight in network.parameters() if id(weight) not in usual_ids]
    return any(weight.shape[:1] == (network.shape.vocab_size,) for weight in others)


def _hf_name(name_in_network: str) -> str:
    return name_in_network.removeprefix(_NETWORK_PREFIX)
