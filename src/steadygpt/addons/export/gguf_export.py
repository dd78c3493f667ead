"""Writing a GGUF file that llama.cpp runs."""

import json
import logging
import re
from bisect import bisect_right
from contextlib import closing
from itertools import takewhile
from operator import methodcaller
from pathlib import Path
from typing import Any

import gguf
import torch
from gguf import GGMLQuantizationType as Kind

from steadygpt.addons.export.destination import GGUF_MARK, UNSEALED
from steadygpt.addons.export.export_score import Scorer
from steadygpt.addons.export.hf_export import stock_losses
from steadygpt.addons.export.read_back import check_logits, check_tensors
from steadygpt.addons.pretrained import reference
from steadygpt.addons.pretrained.hf_config import model_type, to_config
from steadygpt.addons.pretrained.hf_format import Weights, from_transformers, to_transformers
from steadygpt.data.tokens.tokenizer import Tokenizer
from steadygpt.data.tokens.tokenizer_spec import (
    QWEN_WORDS,
    WORDS_WITH_MARKS,
    is_plain_byte_level,
    merge_pairs,
)
from steadygpt.errors import UserError
from steadygpt.inference.loading import StoredModel
from steadygpt.inference.prompts import end_tokens
from steadygpt.model.architecture import Architecture

_TYPES = {
    "f32": (Kind.F32, gguf.LlamaFileType.ALL_F32),
    "f16": (Kind.F16, gguf.LlamaFileType.MOSTLY_F16),
    "bf16": (Kind.BF16, gguf.LlamaFileType.MOSTLY_BF16),
    "q8_0": (Kind.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}
_Q8_BLOCK = 32
_SAMPLING = {"temperature": "temp", "top_p": "top_p", "repetition_penalty": "penalty_repeat"}

log = logging.getLogger(__name__)


def write_gguf(stored: StoredModel, path: Path, scorer: Scorer, title: str) -> list[str]:
    """Writes the file, with its score as the description, and returns what to tell the user."""
    shape, tokenizer = stored.architecture, stored.tokenizer
    if shape.rope_scaling and model_type(shape) != "llama":
        raise UserError("GGUF has model.rope_scaling for a Llama alone. Use --format hf.")
    if tokenizer.vocab_size > shape.vocab_size:
        raise UserError(
            f"GGUF needs a row for each of the {tokenizer.vocab_size:,} tokens, and the network "
            f"has {shape.vocab_size:,}. Use --format hf."
        )
    matrix_kind, file_type = _TYPES[scorer.dtype]
    writer = gguf.GGUFWriter(path, model_type(shape))
    writer.add_string(GGUF_MARK, UNSEALED)
    writer.add_name(title)
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, shape)
    _add_tokenizer(writer, tokenizer, stored.start_token)
    _add_conventions(writer, tokenizer)

    trained = stored.weights
    names, tensors = _tensors(stored, trained)
    rounded = _add_tensors(writer, tensors, matrix_kind)
    check_tensors(rounded.items(), tensors, scorer.dtype)
    # The score goes into the header, so it is taken from the very numbers that will follow that.
    written = {theirs: rounded[name] for theirs, name in names.items()}
    written = from_transformers(written, shape, keep_layout=_has_our_layout(shape))
    unpadded = {name: weight[: len(written[name])] for name, weight in trained.items()}
    result = scorer.describe(unpadded, written, stock_losses(shape))
    writer.add_description(" ".join(result))

    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    read_back = (
        (each.name, torch.tensor(gguf.dequantize(each.data, each.tensor_type)))
        for each in gguf.GGUFReader(path).tensors
    )
    check_tensors(read_back, rounded, "f32")
    return result


def _has_our_layout(shape: Architecture) -> bool:
    """Whether llama.cpp lays out this family's matrices as we do, and not as transformers does."""
    return not model_type(shape).startswith("qwen")


def _tensors(stored: StoredModel, trained: Weights) -> tuple[dict[str, str], Weights]:
    """Returns GGUF's names by those of transformers, and the unrounded tensors by GGUF's names."""
    shape = stored.architecture
    config = to_config(shape)
    weights = to_transformers(trained, shape)
    check_logits(stored, config, weights, weights.__getitem__)
    if _has_our_layout(shape):
        weights = to_transformers(trained, shape, keep_layout=True)
    tensors = {}
    if shape.rope_scaling:  # as what each frequency is divided by
        unscaled = reference.frequencies(config | {"rope_scaling": None})
        tensors["rope_freqs.weight"] = unscaled / reference.frequencies(config)
    known = gguf.get_tensor_name_map(gguf.MODEL_ARCH[model_type(shape).upper()], shape.n_layers)
    names = {}
    for theirs, weight in weights.items():
        name = known.get_name(theirs, try_suffixes=(".weight", ".bias"))
        assert name is not None
        if name in ("token_embd.weight", "output.weight"):
            weight = weight[: stored.tokenizer.vocab_size]  # one row for each token, and no padding
        names[theirs] = name
        tensors[name] = weight
    return names, tensors


def _add_tensors(writer: gguf.GGUFWriter, tensors: Weights, matrix_kind: Kind) -> Weights:
    """Rounds and adds each tensor. Returns the numbers that they then stand for."""
    rounded = {}
    unquantized = 0
    for name, weight in tensors.items():
        kind = matrix_kind if weight.ndim == 2 and name != "position_embd.weight" else Kind.F32
        if kind == Kind.Q8_0 and weight.size(1) % _Q8_BLOCK:
            kind = Kind.F16
            unquantized += 1
        stored = gguf.quantize(weight.float().contiguous().numpy(), kind)
        writer.add_tensor(name, stored, raw_dtype=kind)
        rounded[name] = torch.from_numpy(gguf.dequantize(stored, kind))
    if unquantized:
        log.info(
            "%d matrices are in f16: q8_0 needs a width that %d divides.", unquantized, _Q8_BLOCK
        )
    return rounded


def _add_shape(writer: gguf.GGUFWriter, shape: Architecture) -> None:
    writer.add_context_length(shape.context_length)
    writer.add_embedding_length(shape.emb_dim)
    writer.add_block_count(shape.n_layers)
    writer.add_feed_forward_length(shape.hidden_dim)
    writer.add_head_count(shape.n_heads)
    if not shape.modern:
        writer.add_layer_norm_eps(shape.norm_eps)
        return
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_rope_dimension_count(shape.head_size)
    writer.add_rope_freq_base(shape.rope_theta)
    writer.add_layer_norm_rms_eps(shape.norm_eps)


LLAMA3_WORDS = QWEN_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_PRE_TOKENIZERS = {QWEN_WORDS: "qwen2", LLAMA3_WORDS: "llama-bpe", WORDS_WITH_MARKS: "qwen35"}
# llama.cpp needs one merge at least. This one joins two 0xFF bytes, which UTF-8 never has.
_IDLE_MERGE = "ÿ ÿ"
_LATER_WORD = re.compile(r"(?<=\W)\w")  # where a word begins, other than at the start


def _pre_tokenizer(spec: dict[str, Any]) -> str:
    """llama.cpp's name for the way that this `tokenizer.json` splits text into words."""
    if is_plain_byte_level(spec):
        return "gpt-2"
    steps: list[dict[str, Any]] = (spec.get("pre_tokenizer") or {}).get("pretokenizers", [])
    if len(steps) == 2 and spec.get("normalizer") in (None, {"type": "NFC"}):
        first, then = steps
        by_bytes = spec | {"pre_tokenizer": then | {"use_regex": True}, "normalizer": None}
        if is_plain_byte_level(by_bytes):
            if first == {"type": "Digits", "individual_digits": True} and then["use_regex"]:
                return "smollm"
            words = first.get("pattern", {}).get("Regex")
            if words in _PRE_TOKENIZERS and not then["use_regex"]:
                return _PRE_TOKENIZERS[words]
    raise UserError(
        "GGUF cannot express this model's tokenizer, so llama.cpp would read text differently. "
        "It takes bpe, bytes, and those of GPT-2, SmolLM, Llama 3 and Qwen, but not char. "
        "Use --format hf, or train with --data.tokenizer bpe."
    )


def _check_added_tokens(added_tokens: list[dict[str, Any]]) -> None:
    """Refuses those that llama.cpp would find elsewhere in a text than the tokenizer does."""
    for added in added_tokens:
        options = [name for name in ("single_word", "lstrip", "rstrip") if added.get(name)]
        if options:
            raise _other_ids(f"the added token {added['content']!r} has {' and '.join(options)}")

    # Of two that overlap, the tokenizer takes the first, and llama.cpp the longer.
    texts = sorted(added["content"] for added in added_tokens)
    for first in texts:
        for word in _LATER_WORD.finditer(first):
            shared = first[word.start() :]
            later = texts[bisect_right(texts, shared) :]
            for second in takewhile(methodcaller("startswith", shared), later):
                if len(second.encode()) >= len(first.encode()) and not second.startswith(first):
                    raise _other_ids(f"the added tokens {first!r} and {second!r} can overlap")


def _other_ids(cause: str) -> UserError:
    return UserError(
        f"GGUF cannot express this model's tokenizer: {cause}, so llama.cpp would read text as "
        "other ids. Use --format hf."
    )


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Tokenizer, start: int) -> None:
    spec = json.loads(tokenizer.definition)
    _check_added_tokens(spec["added_tokens"])
    # An id that the vocabulary skips still needs an entry.
    entries = [(f"[unused {i}]", gguf.TokenType.UNUSED) for i in range(tokenizer.vocab_size)]
    for text, index in spec["model"]["vocab"].items():
        entries[index] = text, gguf.TokenType.NORMAL
    for added in spec["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        entries[added["id"]] = added["content"], kind
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_pre_tokenizer(spec))
    writer.add_token_list([text for text, _ in entries])
    writer.add_token_types([kind for _, kind in entries])
    writer.add_token_merges(merge_pairs(spec) or [_IDLE_MERGE])
    writer.add_bos_token_id(tokenizer.opening[0] if tokenizer.opening else start)
    writer.add_add_bos_token(bool(tokenizer.opening))


def _add_conventions(writer: gguf.GGUFWriter, tokenizer: Tokenizer) -> None:
    conventions, settings = tokenizer.conventions, tokenizer.conventions.generation
    # llama.cpp stops at any of these three.
    adders = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    for add, token in zip(adders, end_tokens(tokenizer), strict=False):
        add(token)
    if isinstance(padding := settings.get("pad_token_id"), int) and padding < tokenizer.vocab_size:
        writer.add_pad_token_id(padding)
    if conventions.chat_template:
        writer.add_chat_template(conventions.chat_template)
    if settings.get("top_k"):
        writer.add_int32("general.sampling.top_k", settings["top_k"])
    for ours, theirs in _SAMPLING.items():
        if settings.get(ours) is not None:
            writer.add_float32(f"general.sampling.{theirs}", settings[ours])
