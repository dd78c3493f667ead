"""A model in a Hugging Face folder or on the hub, as our GPT or as transformers' own model.

A model is run as our GPT if that computes it exactly. Any other is a `Family`, which transformers
runs. A shape holds a network's sizes. A model's conventions are its special tokens, its chat
template and its sampling settings.
"""

import zlib
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from steadygpt.addons.pretrained import hub
from steadygpt.addons.pretrained.hf_config import to_config
from steadygpt.addons.pretrained.hf_format import (
    Weights,
    from_transformers,
    mismatch,
    to_transformers,
)
from steadygpt.addons.pretrained.remembering import remembered
from steadygpt.addons.pretrained.tokenizer_files import (
    Settings,
    named_tokens,
    read_settings,
    tokenizer_of,
)
from steadygpt.data.tokens.tokenizer import Conventions, Tokenizer
from steadygpt.errors import UserError
from steadygpt.model.architecture import Architecture
from steadygpt.model.family import Family, not_a_gpt
from steadygpt.model.gpt import GPT
from steadygpt.model.probe import Probe, evaluating

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = f"{WEIGHTS}.index.json"  # lists the files of a model that has several
PROBE_TOKENS = 16
_OUTPUT_BIAS = "o_proj.bias"
# Older configs hold these in place of a generation_config.json.
GENERATION_KEYS = (
    *("max_length", "min_length", "do_sample", "early_stopping", "num_beams", "num_beam_groups"),
    *("diversity_penalty", "temperature", "top_k", "top_p", "typical_p", "repetition_penalty"),
    *("length_penalty", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "bad_words_ids"),
    *("num_return_sequences", "output_scores", "return_dict_in_generate", "remove_invalid_values"),
    *("suppress_tokens", "begin_suppress_tokens"),
)
# The keys of a generation_config.json that we keep elsewhere, or that only say who wrote it.
_NOT_GENERATION_SETTINGS = ("bos_token_id", "eos_token_id", "transformers_version")
# What transformers' LlamaTokenizer takes where its settings state nothing.
_LLAMA_DEFAULT_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


class HuggingFaceModel:
    """A `StoredModel` in Hugging Face's layout.

    The config is read and checked at once. The weights are fetched only when they are used.
    transformers is imported only for another family, or for a question that is not in the cache.
    """

    has_tokenizer = True

    def __init__(self, name: str) -> None:
        """Read the config, and decide whether our GPT or transformers will run the model."""
        self.name = name
        self.path = Path(name)
        self.files = hub.Repository(name, "Check the name, or name a local folder or run.")
        if (self.path / "adapter_config.json").exists():
            raise UserError(
                f"{name} holds both a model and a PEFT adapter, which transformers would apply "
                "to it. Move adapter_config.json out, or export the model again with --overwrite."
            )
        self.config = self.files.read_json(self.files.file("config.json"))
        self._gpt_shape = self._exact_architecture()
        # Exactly one is set: `_gpt_shape` if our GPT runs the model, `family` if transformers does.
        self.family = None if self._gpt_shape else self._read_family()
        sizes = self.family or self.architecture
        self.context_length = sizes.context_length
        self._vocab_size = sizes.vocab_size

    def build_network(self) -> nn.Module:
        """Build the model with its weights: as transformers' own if it has a `family`."""
        if self.family:
            return self.family.build(self.weights)
        return GPT.from_weights(self.architecture, self.weights)

    # The config

    @property
    def architecture(self) -> Architecture:
        """The model's sizes as our GPT. Raises for a model that only transformers can run."""
        if not self._gpt_shape:
            raise not_a_gpt(self.name, self.config["model_type"])
        return self._gpt_shape

    @property
    def base_architecture(self) -> Architecture:
        """The same as `architecture`. They differ only in a checkpoint of a user's modified GPT."""
        return self.architecture

    def _exact_architecture(self) -> Architecture | None:
        """Return the shape of the GPT that computes this model exactly, or None if no GPT does.

        The answer is cached, since asking means importing transformers.
        """

        def ask_transformers() -> dict[str, Any] | None:
            from steadygpt.addons.pretrained.hf_models import read_config
            from steadygpt.addons.pretrained.quick_path import exact_architecture

            shape = exact_architecture(read_config(self.config, self.name))
            return asdict(shape) if shape else None

        sizes = remembered(["architecture", self.config], ask_transformers)
        if not sizes:
            return None
        shape = Architecture(**sizes)
        # A Llama with `attention_bias` has a bias on each attention's output too. Our GPT lacks
        # that bias, so it fits only if the files hold it as zeros.
        if self.config["model_type"] == "llama" and shape.qkv_bias:
            tensors = self._stored_tensors
            biases = [tensors[name] for name in tensors if name.endswith(_OUTPUT_BIAS)]
            if not biases or any(bias.any() for bias in biases):
                return None
        return shape

    def _read_family(self) -> Family:
        """Describe a model that our GPT cannot compute, so that transformers can build it."""
        from steadygpt.addons.pretrained.hf_models import family_of, read_config

        return family_of(read_config(self.config, self.name), self.name)

    # The tokenizer

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer, with its special tokens and its chat template."""
        # `must_know`: raise when offline, if a tokenizer_config.json may exist but is not cached.
        settings = read_settings(self.files, must_know=True)
        tokenizer = tokenizer_of(self.name)
        if tokenizer.vocab_size > self._vocab_size:
            raise UserError(
                f"The tokenizer of {self.name} has {tokenizer.vocab_size:,} tokens with its "
                f"end-of-text, and the model only {self._vocab_size:,}. "
                "Put the model's own tokenizer.json beside it."
            )
        return tokenizer.with_conventions(self._conventions(tokenizer, settings))

    @property
    def start_token(self) -> int:
        return self.tokenizer.conventions.start_token or 0

    def _conventions(self, tokenizer: Tokenizer, settings: Settings) -> Conventions:
        """Read the model's special tokens, chat template and sampling settings from its files.

        `settings` is the content of `tokenizer_config.json`.
        """
        chat_template = self._chat_template(settings)
        generation_config = self._generation_config()
        special_tokens = _special_tokens(tokenizer, settings)

        def ids_of(name: str) -> list[int]:
            """List the ids that the files give a token like "eos_token", without repeats.

            The tokenizer's id comes first. Ids outside the vocabulary are dropped.
            """
            stated = [tokenizer.id_of(special_tokens.get(name))]
            for config in (generation_config, self.config, self.config.get("text_config") or {}):
                value = config.get(f"{name}_id")
                stated += value if isinstance(value, list) else [value]
            ids = [value for value in stated if isinstance(value, int)]
            valid_ids = [token_id for token_id in ids if 0 <= token_id < tokenizer.vocab_size]
            return list(dict.fromkeys(valid_ids))

        # Keep the sampling settings, like `temperature`, and leave out the file's other keys.
        generation = {
            key: value
            for key, value in generation_config.items()
            if key not in _NOT_GENERATION_SETTINGS and not key.startswith("_")
        }
        pad_ids = ids_of("pad_token")
        if pad_ids:
            generation.setdefault("pad_token_id", pad_ids[0])
        start_ids = ids_of("bos_token")
        return Conventions(
            # Generation starts from this token when the prompt is empty.
            start_token=start_ids[0] if start_ids else tokenizer.end_of_text,
            opening_tokens=tokenizer.added_before_text(),
            end_tokens=ids_of("eos_token"),
            special_tokens=special_tokens,
            chat_template=chat_template,
            generation=generation,
        )

    def _chat_template(self, settings: Settings) -> str | None:
        """Read `chat_template.jinja`, or else take the template in the tokenizer's settings."""
        template = settings.get("chat_template")
        if isinstance(template, list):  # there are several, each with a name
            by_name = {entry["name"]: entry["template"] for entry in template}
            template = by_name.get("default")
        # Offline, we may not know if the file exists. Raise for that only if there is no fallback.
        file = self.files.optional_file("chat_template.jinja", must_know=not template)
        return file.read_text("utf-8-sig", "replace") if file else template

    def _generation_config(self) -> dict[str, Any]:
        """Read `generation_config.json`, or else take its keys from an older `config.json`."""
        stated = self.files.read_json(self.files.optional_file("generation_config.json"))
        if stated:
            return stated
        config = self.config
        return {key: config[key] for key in GENERATION_KEYS if config.get(key) is not None}

    # The weights

    @cached_property
    def weights(self) -> Weights:
        """The weights in the network's names and layout, checked against the config."""
        return self._family_weights(self.family) if self.family else self._gpt_weights()

    def _family_weights(self, family: Family) -> Weights:
        """Return the state dict of a model that transformers runs, and check that it is causal.

        The tensors are loaded into transformers' model first, since that may rename them.
        """
        from steadygpt.addons.pretrained import hf_models

        config = hf_models.config_of(family)
        is_multimodal = "text_config" in self.config
        model = hf_models.loaded_model(config, self._stored_tensors, self.name, is_multimodal)
        del self._stored_tensors  # clear this cached property, so that no weight is held twice
        hf_models.require_causal(model, self.name)
        return model.state_dict(prefix="model.")  # our network holds it as `model`

    def _gpt_weights(self) -> Weights:
        """Convert the files' weights to our GPT's names and layout."""
        stored = self._stored_tensors
        # Our GPT has no `o_proj.bias`. `_exact_architecture` has checked that a Llama's are zero.
        if self.architecture.qkv_bias:
            stored = {name: stored[name] for name in stored if not name.endswith(_OUTPUT_BIAS)}
        try:
            weights = from_transformers(stored, self.architecture)
        except RuntimeError:  # Q, K or V cannot be cut into the heads that the config states
            raise mismatch(self.name, "attention") from None
        self._check_against_config(weights)
        return weights

    @cached_property
    def _stored_tensors(self) -> Weights:
        """The tensors as the files have them, mapped into memory."""
        stored: Weights = {}
        for file in self._weight_files():
            try:
                stored |= load_file(file)
            except SafetensorError as error:
                raise UserError(f"{file} is damaged ({error}). Fetch it again.") from None
        return stored

    def _weight_files(self) -> list[Path]:
        """Return the one file of weights, or else the shards that the index lists."""
        # Try the single file first, unless an index in the hub's cache shows that there are shards.
        if self.path.is_dir() or not hub.is_fetched(self.name, WEIGHTS_INDEX):
            with suppress(hub.NoSuchFile):  # then the model may have shards, which are tried next
                return [self.files.file(WEIGHTS)]
        try:
            index = self.files.read_json(self.files.file(WEIGHTS_INDEX))
        except hub.NoSuchFile:
            raise UserError(
                f"{self.name} has no {WEIGHTS}. Pickled weights can run code and are not read: "
                "save the model again with transformers' save_pretrained."
            ) from None
        shards = sorted(set(index.get("weight_map", {}).values()))
        # Drop any folders from a shard's path, so that an index cannot point outside the model.
        return [self.files.file(Path(shard).name) for shard in shards]

    def _check_against_config(self, weights: Weights) -> None:
        """Refuse weights that contradict the config: in names, shapes, or the tying of the head."""
        with torch.device("meta"):
            expected = GPT(self.architecture).state_dict()
        for name in sorted(weights.keys() | expected.keys()):
            is_in_both = name in weights and name in expected
            if not is_in_both or weights[name].shape != expected[name].shape:
                raise mismatch(self.name, name)
        head = weights["head.weight"]
        embedding = weights["token_embedding.weight"]
        if self.architecture.tie_weights:
            are_equal = head is embedding or head.equal(embedding)
            if not are_equal:
                raise mismatch(self.name, "a head that is said to be tied")

    @cached_property
    def probe(self) -> Probe | None:
        """Reference logits that transformers computes for these weights, on a few tokens.

        Our GPT must reproduce them once loaded, which catches a user's edit to its source code.
        None for a model that transformers runs itself (a `family`), which needs no such check.
        """
        if self.family:
            return None
        shape = self.architecture
        weights = self.weights

        def ask_transformers() -> dict[str, Any]:
            from steadygpt.addons.pretrained import hf_models

            config = hf_models.read_config(to_config(shape), self.name)
            model = hf_models.loaded_model(config, to_transformers(weights, shape), self.name)
            hf_models.computing_in_fp32(model)
            length = min(PROBE_TOKENS, shape.context_length)
            with torch.device("cpu"), evaluating(model):
                probe = Probe.take(lambda tokens: model(tokens).logits, shape.vocab_size, length)
            return asdict(probe)

        # The probe is cached, with the config and the weights' checksums as its key.
        checksums = {name: _checksum(tensor) for name, tensor in self._stored_tensors.items()}
        return Probe(**remembered(["probe", self.config, checksums], ask_transformers))


def _checksum(tensor: torch.Tensor) -> int:
    """Return the CRC-32 of a tensor's bytes, for a cache key that changes with the weights."""
    return zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data)


def _special_tokens(tokenizer: Tokenizer, settings: Settings) -> dict[str, Any]:
    """Return the special tokens by name, with a Llama's usual ones where none is stated."""
    special_tokens = named_tokens(settings)
    if str(settings.get("tokenizer_class")).startswith("LlamaTokenizer"):
        for name, text in _LLAMA_DEFAULT_TOKENS.items():
            if name not in settings and tokenizer.id_of(text) is not None:
                special_tokens[name] = text
    return special_tokens
