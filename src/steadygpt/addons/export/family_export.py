"""Writing a model of another family than the GPT's, which transformers itself saves.

A `Family` describes such a model, like a Gemma. Its network holds transformers' own model.
"""

from functools import partial
from pathlib import Path

import transformers
from safetensors.torch import load_file

from steadygpt.addons.export import hf_export
from steadygpt.addons.export.export_score import Losses, Scorer
from steadygpt.addons.export.model_card import pipeline_usage, write_card
from steadygpt.addons.export.read_back import WeightType, check_tensors
from steadygpt.addons.pretrained import hf_models
from steadygpt.addons.pretrained.hf_conventions import generation_config
from steadygpt.addons.pretrained.hf_format import Weights
from steadygpt.addons.pretrained.hf_network import TransformersNetwork
from steadygpt.inference.loading import require_recorded_logits
from steadygpt.model.family import Family, FamilyNetwork
from steadygpt.seams.stored_model import StoredModel

# Tokenizers differ most on digits, on runs of spaces, and on what is not ASCII.
_TRICKY_TEXT = "It's 12345 o'clock,  said   Zoë.\n\n\tCafe\u0301 川 🙂 x=1;"


def write_family(
    stored: StoredModel, family: Family, folder: Path, scorer: Scorer, title: str
) -> list[str]:
    """Write a model that is not our GPT, like a Gemma, for transformers. Return lines to print."""
    trained = stored.weights
    hf_export.write_tokenizer(stored, folder, family.context_length)
    _save(family.build(trained), folder, scorer.dtype)
    generation = generation_config(stored, family.vocab_size, family.context_length)
    hf_export.write_json(folder / "generation_config.json", generation)

    # Check that transformers reads the trained tensors back from the files, up to rounding.
    config = hf_models.read_config(hf_export.read_json(folder / "config.json"), "the export")
    written = _read_weights(config, folder)
    check_tensors(written.items(), trained, scorer.dtype)

    # Rebuild the network from the written config and the unrounded weights.
    network = hf_models.family_of(config, "the export").build(trained)
    require_recorded_logits(stored, network)
    result = scorer.describe(trained, written, partial(family_losses, network))

    about = (
        f"A language model of the `{family.name}` family: {family.n_layers} layers of width "
        f"{family.emb_dim}, a vocabulary of {family.vocab_size:,} and a context of "
        f"{family.context_length:,} tokens."
    )
    notes = _notes_on_tokenizer(stored, folder)
    usage = _usage(stored, family, title)
    write_card(folder, stored, title, about=" ".join([about, *notes]), usage=usage, result=result)
    return [*result, *notes]


def _save(network: FamilyNetwork, folder: Path, dtype: WeightType) -> None:
    """Round the network's weights, but not its buffers, and have transformers save it."""
    assert isinstance(network, TransformersNetwork)
    model = network.model
    for weight in model.parameters():
        weight.data = weight.data.to(hf_export.DTYPES[dtype])
    # transformers refuses to save some sampling settings, so it is given none. `write_family` then
    # writes the real generation_config.json.
    model.generation_config = transformers.GenerationConfig()
    with hf_models.quiet_and_offline():
        model.save_pretrained(folder)
    # safetensors makes files that only their owner can read, so give them the usual permissions.
    for file in folder.glob("*.safetensors"):
        hf_export.share_like_its_neighbours(file)


def _read_weights(config: hf_models.Config, folder: Path) -> Weights:
    """Have transformers read the saved weights, and return them by the network's names.

    The names in the files may differ from those in memory, and only transformers maps them. Our
    network holds transformers' model as `model`, so its names begin with "model.".
    """
    tensors: Weights = {}
    for file in folder.glob("*.safetensors"):
        tensors |= load_file(file)
    return hf_models.loaded_model(config, tensors, "the export").state_dict(prefix="model.")


def family_losses(network: FamilyNetwork, weights: Weights) -> Losses:
    """Put these weights into the network, and return the function that scores a batch with it."""
    network.load_state_dict(weights)
    network.eval()
    return partial(hf_export.losses_in_blocks, network.features, network.head)


def auto_class_name(family: Family) -> str:
    """Name the class of transformers that loads this family, for the example in the README.

    Most are plain language models. One that also reads images, like Mistral 3, needs another class.
    """
    is_causal = type(hf_models.config_of(family)) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return "AutoModelForCausalLM" if is_causal else "AutoModelForImageTextToText"


def _usage(stored: StoredModel, family: Family, title: str) -> str:
    """Return the card's example, with `pipeline` if that can load the model for plain text."""
    auto_class = auto_class_name(family)
    if auto_class == "AutoModelForCausalLM":
        return pipeline_usage(stored, title, family.context_length)
    return (
        f"from transformers import {auto_class}, AutoTokenizer\n\n"
        f"model = {auto_class}.from_pretrained({title!r})\n"
        f"tokenizer = AutoTokenizer.from_pretrained({title!r})"
    )


def _notes_on_tokenizer(stored: StoredModel, folder: Path) -> list[str]:
    """Say how to load the tokenizer, if `AutoTokenizer` would read text as other ids.

    For some model families, `AutoTokenizer` ignores how `tokenizer.json` splits text. To find out,
    encode a tricky text with both tokenizers. Return no notes if the ids agree.
    """
    with hf_models.refusing_failure(f"the tokenizer of {stored.name}"):
        loaded = transformers.AutoTokenizer.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False
        )
        ids = loaded.encode(_TRICKY_TEXT, add_special_tokens=False)
    if ids == stored.tokenizer.encode(_TRICKY_TEXT):
        return []
    return [
        "For this family, AutoTokenizer reads text as other ids than tokenizer.json gives. "
        "Load the tokenizer with transformers.PreTrainedTokenizerFast.from_pretrained."
    ]
