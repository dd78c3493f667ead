"""Having transformers read a config and build a model. It runs no foreign code and fetches nothing.

transformers is never given a model's name or folder. It gets a config that we have cleaned, and
tensors that we have read from safetensors files. A `Family` is our record of such a model: its
config as text, which a checkpoint stores, and its main sizes.
"""

import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization
from transformers.initialization import no_init_weights

from steadygpt.addons.pretrained.hf_format import mismatch
from steadygpt.errors import UserError
from steadygpt.model.family import Family
from steadygpt.model.probe import rounding_of

Config = Any  # a `transformers.PreTrainedConfig`
Model = Any  # a `transformers.PreTrainedModel`

USUAL_CONTEXT = 2048  # for a model that states no limit, like a recurrent one
# The keys that name code, a kernel or a file to be fetched. They may begin with an underscore.
_KEYS_NAMING_CODE = (
    "auto_map",
    "custom_pipelines",
    "attn_implementation",
    "experts_implementation",
    "transformers_weights",
    "configuration_files",
)
_MOST_CAUSE_CHARS = 200


@contextmanager
def quiet_and_offline() -> Iterator[None]:
    """Keep transformers from logging, from fetching kernels, and from changing the random state."""
    with quiet(), patch.dict(os.environ, USE_HUB_KERNELS="NO"), torch.random.fork_rng(devices=[]):
        yield


@contextmanager
def quiet() -> Iterator[None]:
    """Keep transformers' warnings and progress bars out of the command's output."""
    logging = transformers.utils.logging
    with ExitStack() as undo:
        undo.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled():
            undo.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield


@contextmanager
def refusing_failure(name: str) -> Iterator[None]:
    """Silence transformers, and turn whatever it raises about model `name` into a `UserError`."""
    try:
        with quiet_and_offline():
            yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # each family has its own checks, with its own kinds of error
        on_one_line = " ".join(str(error).split())
        cause = on_one_line[:_MOST_CAUSE_CHARS].rstrip(".")
        raise UserError(
            f"transformers {transformers.__version__} cannot build {name} "
            f"({type(error).__name__}: {cause}). Check its config.json, or upgrade transformers."
        ) from None


# Configs


def read_config(stated: Mapping[str, Any], name: str) -> Config:
    """Turn `stated`, a parsed `config.json`, into transformers' config object.

    Refuse a model that is quantized, not causal, or not built into transformers. `name` is what the
    error messages call it.
    """
    kind = stated.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise UserError(
            f"{name} has model_type {kind}, which transformers {transformers.__version__} does not "
            "have built in. A model's own code is never run. Upgrade transformers, or name "
            "another model."
        )
    if stated.get("quantization_config"):
        raise UserError(
            f"{name} is quantized (quantization_config), and steadygpt computes with whole "
            "weights. Name the model that it was made from."
        )
    # Go through a file, since transformers decodes values like Infinity only when it reads one.
    with refusing_failure(name), tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_without_code(stated)))
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config.name_or_path = ""  # or it would name the temporary folder
    if config.is_encoder_decoder or not model_class(config):
        raise UserError(
            f"{name} has model_type {kind}, which is no causal language model. "
            "Name one that predicts the next token, like HuggingFaceTB/SmolLM2-135M."
        )
    # For some multimodal models, the causal class is only the text model and takes only its config.
    text_config = config.get_text_config()
    takes_text_config = model_class(config).config_class is type(text_config)
    return text_config if takes_text_config else config


def _without_code(value: Any) -> Any:
    """Copy a config without the keys that name code, at any depth.

    So a config cannot make transformers fetch or run anything.
    """
    if isinstance(value, list):
        return [_without_code(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    return {
        key: _without_code(item)
        for key, item in value.items()
        if not key.lstrip("_").startswith(_KEYS_NAMING_CODE)
    }


def model_class(config: Config) -> Any:
    """Return transformers' class that predicts the next token for a config, or None.

    That is usually the config's causal class. Two kinds of multimodal model get the class for
    images and text instead, which reads plain text too.
    """
    causal_classes = transformers.MODEL_FOR_CAUSAL_LM_MAPPING  # by the class of the config
    causal_class: Any = causal_classes.get(type(config), None)
    text_config_class = type(config.get_text_config())
    can_text_config_stand_alone = text_config_class in causal_classes
    if causal_class is None:
        # Like Mistral 3: it has no causal class of its own, but it holds a causal text model.
        needs_multimodal_class = can_text_config_stand_alone
    else:
        # Like Mllama: its causal class takes only the text config, which cannot stand alone.
        takes_text_config = causal_class.config_class is text_config_class
        needs_multimodal_class = takes_text_config and not can_text_config_stand_alone
    if needs_multimodal_class:
        return transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    return causal_class


def family_of(config: Config, name: str) -> Family:
    """Summarize a config as a `Family`: the config's text and the model's main sizes.

    The model is built on the meta device, which takes no memory, to count its blocks and weights.
    """
    with refusing_failure(name), torch.device("meta"):
        model = model_class(config)._from_config(config, dtype=torch.float32)
        embedding = model.get_input_embeddings().weight
        head = model.get_output_embeddings().weight
        blocks = blocks_of(model)
    weights_in_blocks = sum(weight.numel() for weight in nn.ModuleList(blocks).parameters())
    weights_per_block = weights_in_blocks // max(1, len(blocks))
    text_config = config.get_text_config()
    # The longest context. MPT calls it `max_seq_len`, and some models without a limit state -1.
    limit = getattr(text_config, "max_position_embeddings", getattr(text_config, "max_seq_len", 0))
    has_limit = bool(limit and limit > 0)
    return Family(
        name=config.model_type,
        config=config.to_json_string(),
        vocab_size=text_config.vocab_size,
        context_length=limit if has_limit else USUAL_CONTEXT,
        has_position_limit=has_limit,
        n_layers=len(blocks),
        emb_dim=getattr(text_config, "hidden_size", embedding.size(1)),
        tie_weights=head is embedding,
        block_weights=weights_per_block,
    )


def config_of(family: Family) -> Config:
    """Parse the config text in `family`, and update its vocabulary size to `family.vocab_size`.

    The vocabulary may have grown since that text was stored, as when chat tokens are added.
    """
    config = read_config(json.loads(family.config), f"The {family.name} model")
    text_config = config.get_text_config()
    stated_size = text_config.vocab_size
    for key, value in text_config.to_dict().items():
        # Gemma 4 has a second embedding table, whose `vocab_size...` key must grow as well.
        if key.startswith("vocab_size") and value == stated_size:
            setattr(text_config, key, family.vocab_size)
    return config


# Models


def blocks_of(model: Model) -> list[nn.Module]:
    """List the transformer blocks of the text model.

    Their attribute's name varies by model type. So search breadth-first, and take the members of
    each outermost `ModuleList`.
    """
    blocks: list[nn.Module] = []
    unseen = [model.base_model.get_decoder()]
    while unseen:
        layer = unseen.pop(0)
        if isinstance(layer, nn.ModuleList):
            blocks += layer  # the list's members, which are not searched further
        else:
            unseen += layer.children()
    return blocks


def blank_model(family: Family) -> Model:
    """Build transformers' model in fp32 with all-zero weights, for the caller to load real ones.

    Skipping the random initialization saves time.
    """
    config = config_of(family)
    with refusing_failure(f"The {family.name} model"):
        with no_init_weights(), torch.device("cpu"):
            model = model_class(config)._from_config(config, dtype=torch.float32)
        model.tie_weights()
    for weight in model.parameters():
        weight.data.zero_()
    return model


def loaded_model(
    config: Config, tensors: Mapping[str, Tensor], name: str, is_multimodal: bool = False
) -> Model:
    """Build a model around the tensors of its files, or refuse them if they do not fit.

    The model shares the tensors' memory and keeps their dtype. If they have several dtypes, it is
    fp32. With `is_multimodal`, ignore the tensors of a part it lacks, like a vision encoder.
    """
    dtypes = {tensor.dtype for tensor in tensors.values() if tensor.is_floating_point()}
    with refusing_failure(name):
        model, report = model_class(config).from_pretrained(
            None,  # no name or folder, so that nothing is read or fetched
            config=config,
            state_dict=dict(tensors),
            dtype=dtypes.pop() if len(dtypes) == 1 else torch.float32,
            use_kernels=False,
            ignore_mismatched_sizes=True,  # so that they are reported, and refused below
            output_loading_info=True,
        )
    unused_names = list(report["unexpected_keys"])
    if is_multimodal:
        # Ignore a weight like "vision_tower.x" if the model has no "vision_tower" at all.
        unused_names = [key for key in unused_names if hasattr(model, key.split(".")[0])]
    misshapen_names = [key for key, *_ in report["mismatched_keys"]]
    misfit_names = [*report["missing_keys"], *unused_names, *misshapen_names]
    if misfit_names:
        raise mismatch(name, min(misfit_names))

    # If the config ties two weights but the files differ on them, transformers unties them. Refuse
    # that, since a model that is later rebuilt from the config would tie them again.
    for tied, source in model.get_expanded_tied_weights_keys(all_submodels=True).items():
        if model.get_parameter_or_buffer(tied) is not model.get_parameter_or_buffer(source):
            raise mismatch(name, "a head that is said to be tied")
    return model


@torch.no_grad()
def require_causal(model: Model, name: str) -> None:
    """Refuse a model whose first logits depend on a later token, as those of a BERT do."""
    with refusing_failure(name):
        # Two rows that share their first two tokens must get the same logits there.
        tokens = torch.tensor([[3, 4, 5, 6], [3, 4, 7, 8]], device="cpu")
        logits = model(input_ids=tokens, use_cache=False, return_dict=True).logits.float()
    # Infinite logits are set to 0, or their difference would be NaN.
    shared_logits = logits[:, :2].nan_to_num(posinf=0, neginf=0)  # (2 rows, 2 tokens, vocabulary)
    first_row, second_row = shared_logits
    tolerance = rounding_of(model) * first_row.norm()  # the rounding error of its dtype
    if (first_row - second_row).norm() > tolerance:
        raise UserError(
            f"{name} is no causal language model: it reads the tokens that it is to predict. "
            "Name one that predicts the next token, like HuggingFaceTB/SmolLM2-135M."
        )


class _AsFp32(nn.Module):
    """A parametrization that casts a weight to fp32 each time that it is read."""

    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


def computing_in_fp32(model: Model) -> Model:
    """Let a model cast each weight to fp32 as it uses it, so that it needs no second copy."""
    for layer in list(model.modules()):
        for weight_name, weight in list(layer.named_parameters(recurse=False)):
            if weight.dtype != torch.float32:
                # `unsafe` lets the parametrization change the dtype.
                register_parametrization(layer, weight_name, _AsFp32(), unsafe=True)
    return model
