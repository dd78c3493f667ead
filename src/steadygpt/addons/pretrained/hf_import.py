"""A GPT-2, Llama or Qwen model from a Hugging Face folder or the hub, without transformers."""

from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from steadygpt.addons.pretrained import hub, reference
from steadygpt.addons.pretrained.hf_config import GENERATION_KEYS, from_config, to_config
from steadygpt.addons.pretrained.hf_format import Weights, from_transformers, to_transformers
from steadygpt.data.tokens.tokenizer import Conventions, Tokenizer
from steadygpt.data.tokens.tokenizer_files import Settings, named_tokens, read_settings
from steadygpt.data.tokens.vocabularies import named_tokenizer
from steadygpt.errors import UserError
from steadygpt.model.gpt import GPT
from steadygpt.model.probe import Probe

WEIGHTS = "model.safetensors"
PROBE_TOKENS = 16
_NOT_SETTINGS = ("bos_token_id", "eos_token_id", "transformers_version")


class HuggingFaceModel:
    """The config is read and checked at once. The weights are fetched only when they are used."""

    has_tokenizer = True

    def __init__(self, name: str) -> None:
        self.name, self.path = name, Path(name)
        self.files = hub.Repository(name, "Check the name, or name a local folder or run.")
        if (self.path / "adapter_config.json").exists():
            raise UserError(
                f"{name} holds both a model and a PEFT adapter, which transformers would apply "
                "to it. Move adapter_config.json out, or export the model again with --overwrite."
            )
        self.config = self.files.read_json(self.files.file("config.json"))
        self.architecture = self.base_architecture = from_config(self.config, name)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        settings = read_settings(self.files, must_know=True)
        tokenizer = named_tokenizer(self.name)
        if tokenizer.vocab_size > self.architecture.vocab_size:
            raise UserError(
                f"The tokenizer of {self.name} has {tokenizer.vocab_size:,} tokens with its "
                f"end-of-text, and the model only {self.architecture.vocab_size:,}. "
                "Put the model's own tokenizer.json beside it."
            )
        return tokenizer.with_conventions(self._conventions(tokenizer, settings))

    def _conventions(self, tokenizer: Tokenizer, stated: Settings) -> Conventions:
        template = stated.get("chat_template")
        if isinstance(template, list):  # of several, by their names
            template = {each["name"]: each["template"] for each in template}.get("default")
        if file := self.files.find("chat_template.jinja", must_know=not template):
            template = file.read_text("utf-8-sig", "replace")
        generation = self.files.read_json(self.files.find("generation_config.json")) or {
            key: self.config[key] for key in GENERATION_KEYS if self.config.get(key) is not None
        }
        named = named_tokens(stated)
        if str(stated.get("tokenizer_class")).startswith("LlamaTokenizer"):
            usual = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
            for name in sorted(usual.keys() - stated.keys()):
                if tokenizer.id_of(usual[name]) is not None:
                    named[name] = usual[name]

        def ids(name: str) -> list[int]:
            found = [tokenizer.id_of(named.get(name))]
            for each in (generation.get(f"{name}_id"), self.config.get(f"{name}_id")):
                found += each if isinstance(each, list) else [each]
            known = (i for i in found if isinstance(i, int) and 0 <= i < tokenizer.vocab_size)
            return list(dict.fromkeys(known))

        settings = {k: v for k, v in generation.items() if k not in _NOT_SETTINGS and k[:1] != "_"}
        if padding := ids("pad_token"):
            settings.setdefault("pad_token_id", padding[0])
        return Conventions(
            start_token=next(iter(ids("bos_token")), tokenizer.end_of_text),
            opening_tokens=tokenizer.added_before_text(),
            end_tokens=ids("eos_token"),
            special_tokens=named,
            chat_template=template,
            generation=settings,
        )

    @property
    def start_token(self) -> int:
        return self.tokenizer.conventions.start_token or 0

    def _weight_files(self) -> list[Path]:
        index = f"{WEIGHTS}.index.json"
        if self.path.is_dir() or not hub.is_fetched(self.name, index):
            with suppress(hub.NoSuchFile):
                return [self.files.file(WEIGHTS)]
        try:
            shards = self.files.read_json(self.files.file(index)).get("weight_map", {}).values()
        except hub.NoSuchFile:
            raise UserError(
                f"{self.name} has no {WEIGHTS}. Pickled weights can run code and are not read: "
                "save the model again with transformers' save_pretrained."
            ) from None
        return [self.files.file(Path(shard).name) for shard in sorted(set(shards))]

    @cached_property
    def weights(self) -> Weights:
        stored: Weights = {}
        for file in self._weight_files():
            try:
                stored |= load_file(file)
            except SafetensorError as error:
                raise UserError(f"{file} is damaged ({error}). Fetch it again.") from None
        if self.config["model_type"] == "llama" and self.architecture.qkv_bias:
            biases = [name for name in stored if name.endswith("o_proj.bias")]
            if not biases or any(stored.pop(name).any() for name in biases):
                raise UserError(
                    f"{self.name} has attention_bias, which steadygpt can express only where the "
                    "output's bias is zero. Name a model without it."
                )
        try:
            weights = from_transformers(stored, self.architecture)
        except RuntimeError:
            raise self._mismatch("attention") from None
        with torch.device("meta"):
            expected = GPT(self.architecture).state_dict()
        for name in sorted(weights.keys() | expected.keys()):
            is_in_both = name in weights and name in expected
            if not is_in_both or weights[name].shape != expected[name].shape:
                raise self._mismatch(name)
        head, embedding = weights["head.weight"], weights["token_embedding.weight"]
        if self.architecture.tie_weights and head is not embedding and not head.equal(embedding):
            raise self._mismatch("a head that is said to be tied")
        return weights

    @cached_property
    def probe(self) -> Probe:
        """What the format says that these weights compute, whatever `model/gpt.py` says."""
        shape = self.architecture
        weights = to_transformers(self.weights, shape)
        forward = partial(reference.logits, to_config(shape), weights.__getitem__)
        return Probe.take(forward, shape.vocab_size, min(PROBE_TOKENS, shape.context_length))

    def _mismatch(self, where: str) -> UserError:
        return UserError(
            f"The weights of {self.name} do not fit its config.json, at {where}. "
            "Name a whole causal language model, with its own config."
        )
