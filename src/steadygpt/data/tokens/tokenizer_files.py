"""What the files beside a `tokenizer.json` add to it, in transformers' order of precedence."""

import json
from typing import Any

import tokenizers

from steadygpt.addons.pretrained.hub import Repository
from steadygpt.errors import UserError

Settings = dict[str, Any]  # as in tokenizer_config.json

_LISTS = ("additional_special_tokens", "extra_special_tokens")
# The classes that take a byte-level tokenizer.json as it is.
_AS_SAVED = ("LlamaTokenizer", "PreTrainedTokenizer", "TokenizersBackend")
_OPTIONS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


def read_settings(files: Repository, must_know: bool) -> Settings:
    settings = files.read_json(files.find("tokenizer_config.json", must_know))
    if "added_tokens_decoder" not in settings:  # the older form has two more files
        must_know = must_know and "eos_token" not in settings
        settings |= files.read_json(files.find("special_tokens_map.json", must_know))
        added = files.read_json(files.find("added_tokens.json", must_know))
        special = [_content(token) for token in _special_tokens(settings)]
        settings["added_tokens"] = {
            index: {"content": text, "special": text in special} for text, index in added.items()
        }
    if settings.get("split_special_tokens"):
        raise UserError(
            f"The tokenizer of {files.name} has split_special_tokens, which steadygpt does not "
            "do. Take it out of tokenizer_config.json in a copy of the model."
        )
    return settings


def named_tokens(settings: Settings) -> dict[str, Any]:
    """Like {"eos_token": "</s>"}. A chat template may use these names."""
    return {name: _content(token) for name, token in _stated_tokens(settings).items()}


def _stated_tokens(settings: Settings) -> dict[str, Any]:
    if isinstance(more := settings.get("extra_special_tokens"), dict):
        settings = settings | more | {"extra_special_tokens": None}
    return {
        name: token
        for name, token in settings.items()
        if token and (name in _LISTS or (name.endswith("_token") and isinstance(token, str | dict)))
    }


def _special_tokens(settings: Settings) -> list[Any]:
    stated = _stated_tokens(settings).values()
    return [token for each in stated for token in (each if isinstance(each, list) else [each])]


def _content(token: Any) -> Any:
    """A token may be stated with its options, as {"content": "<s>", ...}."""
    if isinstance(token, list):
        return [_content(each) for each in token]
    return token["content"] if isinstance(token, dict) else token


def configured(definition: str, settings: Settings) -> str:
    """It keeps its text, and so its place in the cache, if the settings change nothing."""
    spec = json.loads(definition)
    kind = str(settings.get("tokenizer_class")).removesuffix("Fast")
    splitter = spec.get("pre_tokenizer") or {}
    steps = splitter.get("pretokenizers", [splitter])
    by_bytes = next((step for step in steps if step.get("type") == "ByteLevel"), None)
    prefix_space = settings.get("add_prefix_space")
    if kind == "LlamaTokenizer" and not by_bytes:  # a Llama 3 may state that class wrongly
        spec |= _sentencepiece(prefix_space is not False, bool(settings.get("legacy")))
        spec["model"] |= {"byte_fallback": True, "fuse_unk": True}
        definition = json.dumps(spec)
    elif by_bytes and kind not in _AS_SAVED and prefix_space == (not by_bytes["add_prefix_space"]):
        by_bytes["add_prefix_space"] = prefix_space
        definition = json.dumps(spec)
    if new := _new_tokens(spec, settings):
        library = tokenizers.Tokenizer.from_str(definition)
        library.add_tokens([tokenizers.AddedToken(**token) for token in new])
        definition = library.to_str()
    return definition


def _sentencepiece(has_prefix_space: bool, is_legacy: bool) -> dict[str, Any]:
    """Only a legacy tokenizer puts a space before the text that follows a special token."""
    scheme = "always" if is_legacy else "first"
    splitter = {"type": "Metaspace", "replacement": "▁", "split": False}
    decoders: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if has_prefix_space:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": None,
        "pre_tokenizer": splitter | {"prepend_scheme": scheme if has_prefix_space else "never"},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _new_tokens(spec: dict[str, Any], settings: Settings) -> list[dict[str, Any]]:
    """Those that `tokenizer.json` lacks, or has with other options, in the order of their ids."""
    known = {token["content"]: token for token in spec["added_tokens"]}
    listed = {
        i: t for i, t in settings.get("added_tokens", {}).items() if t["content"] not in known
    }
    listed |= settings.get("added_tokens_decoder", {})
    wanted = {listed[index]["content"]: listed[index] for index in sorted(listed, key=int)}
    for token in _special_tokens(settings):
        stated = token if isinstance(token, dict) else {"content": token}
        if stated["content"] not in known:
            wanted.setdefault(stated["content"], stated | {"special": True})
    tokens = [{key: each[key] for key in _OPTIONS if key in each} for each in wanted.values()]
    return [each for each in tokens if not each.items() <= known.get(each["content"], {}).items()]
