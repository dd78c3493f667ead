"""A GPT-2, Llama or Qwen model from a Hugging Face folder or the hub, without transformers."""

import json
import logging
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from steadygpt.data import download
from steadygpt.data.tokenizer import Conventions, Tokenizer
from steadygpt.data.vocabularies import named_tokenizer
from steadygpt.errors import UserError
from steadygpt.inference.hf_format import Weights, from_config, from_transformers
from steadygpt.model.gpt import GPT

WEIGHTS = "model.safetensors"
TEMPLATE = "chat_template.jinja"
NAMED_TOKENS = (
    *(f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")),
    *("additional_special_tokens", "extra_special_tokens"),
)
_NOT_SETTINGS = ("bos_token_id", "eos_token_id", "transformers_version", "_from_model_config")
_REMEDY = "Check the name, or name a local folder or run."

log = logging.getLogger(__name__)


class HuggingFaceModel:
    """The config is read and checked at once. The weights are fetched only when they are used."""

    has_tokenizer = True
    probe = None

    def __init__(self, name: str) -> None:
        self.name, self.path, self._is_offline = name, Path(name), False
        self.config = self._json("config.json")
        self.architecture = self.base_architecture = from_config(self.config, name)

    def _file(self, filename: str, retries: bool = True) -> Path:
        if not self.path.is_dir():
            return download.fetch(self.name, filename, _REMEDY, retries)
        if not (self.path / filename).is_file():
            raise download.NoSuchFile(f"{self.name} has no {filename}. Fetch or export it again.")
        return self.path / filename

    def _has(self, filename: str) -> bool:
        """For a file that a model may lack. A hub that cannot be reached is asked only once."""
        if self._is_offline:
            return download.is_fetched(self.name, filename)
        try:
            return bool(self._file(filename, retries=False))
        except download.NoSuchFile:
            return False
        except UserError:
            log.warning(
                "The hub cannot be reached, so %s opens without any %s.", self.name, filename
            )
            self._is_offline = True
            return False

    def _json(self, filename: str) -> dict[str, Any]:
        content = self._file(filename).read_bytes()
        try:
            return dict(json.loads(content))
        except (ValueError, TypeError) as error:
            raise UserError(f"The {filename} of {self.name} is not valid JSON ({error}).") from None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = named_tokenizer(self.name)
        if tokenizer.vocab_size > self.architecture.vocab_size:
            raise UserError(
                f"The tokenizer of {self.name} has {tokenizer.vocab_size:,} tokens with its "
                f"end-of-text, and the model only {self.architecture.vocab_size:,}. "
                "Put the model's own tokenizer.json beside it."
            )
        return tokenizer.with_conventions(self._conventions(tokenizer))

    def _conventions(self, tokenizer: Tokenizer) -> Conventions:
        stated, generation = (
            self._json(name) if self._has(name) else {}
            for name in ("tokenizer_config.json", "generation_config.json")
        )
        template = stated.get("chat_template")
        if isinstance(template, list):  # of several, by their names
            template = {each["name"]: each["template"] for each in template}.get("default")
        if (self.path.is_dir() or not template) and self._has(TEMPLATE):
            template = self._file(TEMPLATE).read_text("utf-8-sig", "replace")
        named = {name: _content(stated[name]) for name in NAMED_TOKENS if stated.get(name)}

        def ids(name: str) -> list[int]:
            found = [tokenizer.id_of(named.get(name))]
            for each in (generation.get(f"{name}_id"), self.config.get(f"{name}_id")):
                found += each if isinstance(each, list) else [each]
            known = (i for i in found if isinstance(i, int) and 0 <= i < tokenizer.vocab_size)
            return list(dict.fromkeys(known))

        settings = {key: value for key, value in generation.items() if key not in _NOT_SETTINGS}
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
        if self.path.is_dir() or not download.is_fetched(self.name, index):
            with suppress(download.NoSuchFile):
                return [self._file(WEIGHTS)]
        try:
            shards = self._json(index).get("weight_map", {}).values()
        except download.NoSuchFile:
            raise UserError(
                f"{self.name} has no {WEIGHTS}. Pickled weights can run code and are not read: "
                "save the model again with transformers' save_pretrained."
            ) from None
        return [self._file(Path(shard).name) for shard in sorted(set(shards))]

    @cached_property
    def weights(self) -> Weights:
        stored: Weights = {}
        for file in self._weight_files():
            try:
                stored |= load_file(file)
            except SafetensorError as error:
                raise UserError(f"{file} is damaged ({error}). Fetch it again.") from None
        try:
            weights = from_transformers(stored, self.architecture)
        except RuntimeError:
            raise self._misfit("attention") from None
        with torch.device("meta"):
            expected = GPT(self.architecture).state_dict()
        for name in sorted(weights.keys() | expected.keys()):
            if (
                name not in weights
                or name not in expected
                or weights[name].shape != expected[name].shape
            ):
                raise self._misfit(name)
        head, embedding = weights["head.weight"], weights["token_embedding.weight"]
        if self.architecture.tie_weights and head is not embedding and not head.equal(embedding):
            raise self._misfit("a head that is said to be tied")
        return weights

    def _misfit(self, where: str) -> UserError:
        return UserError(
            f"The weights of {self.name} do not fit its config.json, at {where}. "
            "Name a whole causal language model, with its own config."
        )


def _content(token: Any) -> Any:
    """A token may be stated with its options, as {"content": "<s>", ...}."""
    if isinstance(token, list):
        return [_content(each) for each in token]
    return token.get("content", token) if isinstance(token, dict) else token
