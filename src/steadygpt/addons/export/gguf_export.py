"""Writing a GGUF file that llama.cpp runs.

The shape is the GPT's sizes and options. A "modern" shape is like a Llama's, with RoPE and RMSNorm,
and any other is like GPT-2's.
"""

import json
import logging
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import gguf
import torch
from gguf import GGMLQuantizationType as TensorType
from torch import Tensor
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaRotaryEmbedding

from steadygpt.addons.export.destination import GGUF_MARK, UNSEALED
from steadygpt.addons.export.export_score import Scorer
from steadygpt.addons.export.foreign_tokenizers import (
    check_added_tokens_for_llama_cpp,
    llama_cpp_pre_tokenizer,
)
from steadygpt.addons.export.hf_export import stock_losses
from steadygpt.addons.export.origin import HUB_URL, Origin, origin_of
from steadygpt.addons.export.read_back import check_logits, check_tensors
from steadygpt.addons.pretrained.hf_config import model_type, to_config
from steadygpt.addons.pretrained.hf_format import Weights, from_transformers, to_transformers
from steadygpt.data.tokens.tokenizer import Tokenizer
from steadygpt.data.tokens.tokenizer_spec import merge_pairs
from steadygpt.errors import UserError
from steadygpt.inference.prompts import end_tokens
from steadygpt.model.architecture import Architecture
from steadygpt.seams.stored_model import StoredModel

# By `--dtype`: the type of the matrices, and the type that the header states for the whole file.
_TYPES = {
    "f32": (TensorType.F32, gguf.LlamaFileType.ALL_F32),
    "f16": (TensorType.F16, gguf.LlamaFileType.MOSTLY_F16),
    "bf16": (TensorType.BF16, gguf.LlamaFileType.MOSTLY_BF16),
    "q8_0": (TensorType.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}
_Q8_BLOCK = 32  # in q8_0, so many numbers of a row share a scale
# GGUF's name for each sampling setting of transformers that is a float.
_SAMPLING = {"temperature": "temp", "top_p": "top_p", "repetition_penalty": "penalty_repeat"}
# llama.cpp needs one merge at least. This one joins two 0xFF bytes, which UTF-8 never has.
_DUMMY_MERGE = "ÿ ÿ"

log = logging.getLogger(__name__)


def write_gguf(stored: StoredModel, path: Path, scorer: Scorer, title: str) -> list[str]:
    """Write and verify a GGUF file, with its validation score in it. Return lines to print."""
    shape = stored.architecture
    _refuse_what_gguf_lacks(shape, stored.tokenizer)
    matrix_type, file_type = _TYPES[scorer.dtype]

    # The header starts with `UNSEALED`, a placeholder for the file's hash. `destination.put_file`
    # fills it in, so that a later export can tell whether the file was edited.
    writer = gguf.GGUFWriter(path, model_type(shape))
    writer.add_string(GGUF_MARK, UNSEALED)
    writer.add_name(title)
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_origin(writer, origin_of(stored))
    _add_shape(writer, shape)
    _add_tokenizer(writer, stored.tokenizer, stored.start_token)
    _add_conventions(writer, stored.tokenizer)

    trained = stored.weights
    gguf_names, tensors = _as_gguf_tensors(stored, trained)
    rounded = _add_tensors(writer, tensors, matrix_type)
    check_tensors(rounded.items(), tensors, scorer.dtype)

    # The score goes into the header, so score the rounded tensors before writing them. That needs
    # our weight names, so rename them from GGUF's to transformers', and from those to ours.
    by_hf_name = {hf_name: rounded[gguf_name] for hf_name, gguf_name in gguf_names.items()}
    written = from_transformers(by_hf_name, shape, keep_layout=_has_our_layout(shape))
    # GGUF drops the rows that pad the vocabulary, so cut the trained weights to match.
    unpadded = {name: weight[: len(written[name])] for name, weight in trained.items()}
    unpadded_shape = replace(shape, vocab_size=stored.tokenizer.vocab_size)
    result = scorer.describe(unpadded, written, stock_losses(unpadded_shape))
    writer.add_description(" ".join(result))

    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    check_tensors(_read_tensors(path), rounded, "f32")  # "f32" allows no further rounding
    return result


def _refuse_what_gguf_lacks(shape: Architecture, tokenizer: Tokenizer) -> None:
    """Refuse a network that a GGUF file cannot describe."""
    if shape.rope_scaling and model_type(shape) != "llama":
        raise UserError("GGUF has model.rope_scaling for a Llama alone. Use --format hf.")
    if tokenizer.vocab_size > shape.vocab_size:
        raise UserError(
            f"GGUF needs a row for each of the {tokenizer.vocab_size:,} tokens, and the network "
            f"has {shape.vocab_size:,}. Use --format hf."
        )


def _has_our_layout(shape: Architecture) -> bool:
    """Tell whether llama.cpp lays out this family's matrices as we do, and not as transformers.

    transformers transposes GPT-2's matrices, and orders the rows of Q and K in another way for
    RoPE. llama.cpp uses transformers' layout only for Qwen.
    """
    return not model_type(shape).startswith("qwen")


def _as_gguf_tensors(stored: StoredModel, trained: Weights) -> tuple[dict[str, str], Weights]:
    """Convert the trained weights to GGUF's names and layout, without rounding them.

    Return a map from transformers' names to GGUF's, and the tensors by GGUF's names. The logits are
    checked on the way, in transformers, since llama.cpp is not at hand to run the file.
    """
    shape = stored.architecture
    weights = to_transformers(trained, shape)
    check_logits(stored, to_config(shape), weights)
    if _has_our_layout(shape):  # convert again, this time changing only the names
        weights = to_transformers(trained, shape, keep_layout=True)

    tensors = {}
    if shape.rope_scaling:  # GGUF stores the scaling as one divisor per RoPE frequency
        unscaled = _rope_frequencies(replace(shape, rope_scaling=None))
        tensors["rope_freqs.weight"] = unscaled / _rope_frequencies(shape)

    family = gguf.MODEL_ARCH[model_type(shape).upper()]
    name_map = gguf.get_tensor_name_map(family, shape.n_layers)
    gguf_names = {}
    for hf_name, weight in weights.items():
        gguf_name = name_map.get_name(hf_name, try_suffixes=(".weight", ".bias"))
        assert gguf_name is not None
        if gguf_name in ("token_embd.weight", "output.weight"):
            weight = weight[: stored.tokenizer.vocab_size]  # one row for each token, and no padding
        gguf_names[hf_name] = gguf_name
        tensors[gguf_name] = weight
    return gguf_names, tensors


def _rope_frequencies(shape: Architecture) -> Tensor:
    """Return RoPE's frequencies as transformers computes them for a Llama: (head_dim / 2,)."""
    config = LlamaConfig(**to_config(shape))
    return LlamaRotaryEmbedding(config).inv_freq


def _add_tensors(writer: gguf.GGUFWriter, tensors: Weights, matrix_type: TensorType) -> Weights:
    """Round each tensor to its type, and hand it to the writer.

    Return the rounded values as floats, as llama.cpp will read them, for checking and scoring.
    """
    rounded = {}
    unquantized_count = 0
    for name, weight in tensors.items():
        # llama.cpp wants vectors and learned positions in f32.
        is_matrix = weight.ndim == 2 and name != "position_embd.weight"
        tensor_type = matrix_type if is_matrix else TensorType.F32
        if tensor_type == TensorType.Q8_0 and weight.size(1) % _Q8_BLOCK != 0:
            tensor_type = TensorType.F16  # q8_0 can store only rows of whole blocks
            unquantized_count += 1
        packed = gguf.quantize(weight.float().contiguous().numpy(), tensor_type)
        writer.add_tensor(name, packed, raw_dtype=tensor_type)
        rounded[name] = torch.from_numpy(gguf.dequantize(packed, tensor_type))
    if unquantized_count:
        message = "%d matrices are in f16: q8_0 needs a width that %d divides."
        log.info(message, unquantized_count, _Q8_BLOCK)
    return rounded


def _read_tensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    """Yield the name and the numbers of each tensor in a GGUF file."""
    for tensor in gguf.GGUFReader(path).tensors:
        yield tensor.name, torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))


def _add_origin(writer: gguf.GGUFWriter, origin: Origin) -> None:
    """Name the hub model that this one comes from, and its licence, as far as they are known."""
    if origin.hub_name:
        writer.add_base_model_count(1)
        writer.add_base_model_repo_url(0, f"{HUB_URL}/{origin.hub_name}")
    for key, value in origin.licence.items():
        text = ", ".join(value) if isinstance(value, list) else value
        writer.add_string(f"general.{key.replace('_', '.')}", text)  # like general.license.name


def _add_shape(writer: gguf.GGUFWriter, shape: Architecture) -> None:
    """Add the network's sizes to the header."""
    writer.add_context_length(shape.context_length)
    writer.add_embedding_length(shape.emb_dim)
    writer.add_block_count(shape.n_layers)
    writer.add_feed_forward_length(shape.hidden_dim)
    writer.add_head_count(shape.n_heads)
    if not shape.modern:  # like GPT-2, with no RoPE and no grouped heads
        writer.add_layer_norm_eps(shape.norm_eps)
        return
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_rope_dimension_count(shape.head_size)
    writer.add_rope_freq_base(shape.rope_theta)
    writer.add_layer_norm_rms_eps(shape.norm_eps)


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Tokenizer, start_token: int) -> None:
    """Add the vocabulary and the merges to the header. Refuse any that llama.cpp would misread.

    `start_token` is the token that an empty prompt stands for.
    """
    spec = json.loads(tokenizer.definition)
    check_added_tokens_for_llama_cpp(spec["added_tokens"])

    # Each id's text and type. An id that the vocabulary skips still needs an entry.
    texts = [f"[unused {token}]" for token in range(tokenizer.vocab_size)]
    types = [gguf.TokenType.UNUSED] * tokenizer.vocab_size
    for text, token in spec["model"]["vocab"].items():
        texts[token] = text
        types[token] = gguf.TokenType.NORMAL
    for added in spec["added_tokens"]:
        token = added["id"]
        texts[token] = added["content"]
        types[token] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED

    writer.add_tokenizer_model("gpt2")  # llama.cpp's name for any BPE over bytes
    writer.add_tokenizer_pre(llama_cpp_pre_tokenizer(spec))
    writer.add_token_list(texts)
    writer.add_token_types(types)
    writer.add_token_merges(merge_pairs(spec) or [_DUMMY_MERGE])  # llama.cpp needs at least one
    writer.add_bos_token_id(tokenizer.opening[0] if tokenizer.opening else start_token)
    writer.add_add_bos_token(bool(tokenizer.opening))


def _add_conventions(writer: gguf.GGUFWriter, tokenizer: Tokenizer) -> None:
    """Add the end tokens, the padding, any chat template and the sampling settings."""
    # The header has three fields for stop tokens, so only the first three end tokens are stored.
    end_token_setters = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add_end, token in zip(end_token_setters, end_tokens(tokenizer), strict=False):
        add_end(token)

    generation = tokenizer.conventions.generation  # entries of a generation_config.json
    pad_token = generation.get("pad_token_id")
    if isinstance(pad_token, int) and pad_token < tokenizer.vocab_size:
        writer.add_pad_token_id(pad_token)
    if tokenizer.conventions.chat_template:
        writer.add_chat_template(tokenizer.conventions.chat_template)
    if generation.get("top_k"):
        writer.add_int32("general.sampling.top_k", generation["top_k"])
    for hf_name, gguf_name in _SAMPLING.items():
        if generation.get(hf_name) is not None:
            writer.add_float32(f"general.sampling.{gguf_name}", generation[hf_name])
