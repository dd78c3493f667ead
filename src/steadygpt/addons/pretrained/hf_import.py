"""A GPT-2, Llama or Qwen model from a Hugging Face folder or the hub, without transformers."""

from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from steadygpt.addons.pretrained import hub, reference
from steadygpt.addons.pretrained.hf_config import GENERATION_KEYS, from_config, to_config
from steadygpt.addons.pretrained.hf_format import Weights, from_transformers, to_transformers
from steadygpt.addons.pretrained.tokenizer_files import (
    Settings,
    named_tokens,
    read_settings,
    tokenizer_of,
)
from steadygpt.data.tokens.tokenizer import Conventions, Tokenizer
from steadygpt.errors import UserError
from steadygpt.model.gpt import GPT
from steadygpt.model.probe import Probe

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = f"{WEIGHTS}.index.json"  # lists the files of a model that has several
PROBE_TOKENS = 16
# The keys of a generation_config.json that we keep elsewhere, or that only say who wrote it.
_NOT_GENERATION_SETTINGS = ("bos_token_id", "eos_token_id", "transformers_version")
# What transformers' LlamaTokenizer takes where its settings state nothing.
_LLAMA_DEFAULT_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


class HuggingFaceModel:
    """A `StoredModel` in Hugging Face's layout, which our GPT computes exactly.

    The config is read and checked at once. The weights are fetched only when they are used.
    """

    has_tokenizer = True

    def __init__(self, name: str) -> None:
        self.name = name
        self.path = Path(name)
        self.files = hub.Repository(name, "Check the name, or name a local folder or run.")
        if (self.path / "adapter_config.json").exists():
            raise UserError(
                f"{name} holds both a model and a PEFT adapter, which transformers would apply "
                "to it. Move adapter_config.json out, or export the model again with --overwrite."
            )
        self.config = self.files.read_json(self.files.file("config.json"))
        self.architecture = from_config(self.config, name)
        self.base_architecture = self.architecture
        self.context_length = self.architecture.context_length

    def build_network(self) -> GPT:
        return GPT.from_weights(self.architecture, self.weights)

    # The tokenizer

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer, with its special tokens and its chat template."""
        settings = read_settings(self.files, must_know=True)
        tokenizer = tokenizer_of(self.name)
        if tokenizer.vocab_size > self.architecture.vocab_size:
            raise UserError(
                f"The tokenizer of {self.name} has {tokenizer.vocab_size:,} tokens with its "
                f"end-of-text, and the model only {self.architecture.vocab_size:,}. "
                "Put the model's own tokenizer.json beside it."
            )
        return tokenizer.with_conventions(self._conventions(tokenizer, settings))

    @property
    def start_token(self) -> int:
        return self.tokenizer.conventions.start_token or 0

    def _conventions(self, tokenizer: Tokenizer, settings: Settings) -> Conventions:
        """Gather from the model's files what it expects around its text."""
        chat_template = self._chat_template(settings)
        generation_config = self._generation_config()
        special_tokens = _special_tokens(tokenizer, settings)

        def ids_of(name: str) -> list[int]:
            """List the ids that any file gives a token like "eos_token", the tokenizer's first."""
            stated = [tokenizer.id_of(special_tokens.get(name))]
            for config in (generation_config, self.config):
                value = config.get(f"{name}_id")
                stated += value if isinstance(value, list) else [value]
            valid = [i for i in stated if isinstance(i, int) and 0 <= i < tokenizer.vocab_size]
            return list(dict.fromkeys(valid))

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
        """The weights in our GPT's names and layout, checked against the config."""
        stored: Weights = {}
        for file in self._weight_files():
            try:
                stored |= load_file(file)
            except SafetensorError as error:
                raise UserError(f"{file} is damaged ({error}). Fetch it again.") from None
        if self.config["model_type"] == "llama" and self.architecture.qkv_bias:
            self._drop_output_biases(stored)
        try:
            weights = from_transformers(stored, self.architecture)
        except RuntimeError:  # Q, K or V cannot be cut into the heads that the config states
            raise self._mismatch("attention") from None
        self._check_against_config(weights)
        return weights

    def _weight_files(self) -> list[Path]:
        """Return the one file of weights, or else the shards that the index lists."""
        # If the index is in the hub's cache, the hub is not asked for a single file.
        if self.path.is_dir() or not hub.is_fetched(self.name, WEIGHTS_INDEX):
            with suppress(hub.NoSuchFile):
                return [self.files.file(WEIGHTS)]
        try:
            index = self.files.read_json(self.files.file(WEIGHTS_INDEX))
        except hub.NoSuchFile:
            raise UserError(
                f"{self.name} has no {WEIGHTS}. Pickled weights can run code and are not read: "
                "save the model again with transformers' save_pretrained."
            ) from None
        shards = sorted(set(index.get("weight_map", {}).values()))
        # Only a shard's last name is used, so that no index leads out of the model's folder.
        return [self.files.file(Path(shard).name) for shard in shards]

    def _drop_output_biases(self, stored: Weights) -> None:
        """Remove the bias of each attention's output, which our GPT lacks, if all are zero.

        A Llama with `attention_bias` has one there too, besides those of Q, K and V.
        """
        biases = [stored.pop(name) for name in list(stored) if name.endswith("o_proj.bias")]
        if not biases or any(bias.any() for bias in biases):
            raise UserError(
                f"{self.name} has attention_bias, which steadygpt can express only where the "
                "output's bias is zero. Name a model without it."
            )

    def _check_against_config(self, weights: Weights) -> None:
        """Refuse weights whose names or shapes are not those of the network that it states."""
        with torch.device("meta"):
            expected = GPT(self.architecture).state_dict()
        for name in sorted(weights.keys() | expected.keys()):
            is_in_both = name in weights and name in expected
            if not is_in_both or weights[name].shape != expected[name].shape:
                raise self._mismatch(name)
        head = weights["head.weight"]
        embedding = weights["token_embedding.weight"]
        if self.architecture.tie_weights and head is not embedding and not head.equal(embedding):
            raise self._mismatch("a head that is said to be tied")

    def _mismatch(self, where: str) -> UserError:
        """Return the refusal of weights that contradict the config, at the part `where`."""
        return UserError(
            f"The weights of {self.name} do not fit its config.json, at {where}. "
            "Name a whole causal language model, with its own config."
        )

    @cached_property
    def probe(self) -> Probe:
        """The logits that these weights give by transformers' rules, and not by `model/gpt.py`.

        So a GPT whose source has been edited cannot pass for this model.
        """
        shape = self.architecture
        weights = to_transformers(self.weights, shape)
        forward = partial(reference.logits, to_config(shape), weights.__getitem__)
        return Probe.take(forward, shape.vocab_size, min(PROBE_TOKENS, shape.context_length))


def _special_tokens(tokenizer: Tokenizer, settings: Settings) -> dict[str, Any]:
    """Return the special tokens by name, with a Llama's usual ones where none is stated."""
    special_tokens = named_tokens(settings)
    if str(settings.get("tokenizer_class")).startswith("LlamaTokenizer"):
        for name, text in _LLAMA_DEFAULT_TOKENS.items():
            if name not in settings and tokenizer.id_of(text) is not None:
                special_tokens[name] = text
    return special_tokens
