"""The tokenizer of a Hugging Face folder or a hub name.

The files beside a `tokenizer.json` add to it. They are applied in transformers' order of
precedence, so that a text gets the ids that it gets there.

A definition is the text of a `tokenizer.json`, and a spec is that text parsed. The settings are
those of `tokenizer_config.json`.
"""

import json
from pathlib import Path
from typing import Any

import tokenizers

from steadygpt.addons.pretrained.hub import Repository
from steadygpt.addons.pretrained.hub_names import is_hub_name
from steadygpt.data.tokens.named import OFFLINE_CHOICES, reading_tokenizer, require_tokenizer_file
from steadygpt.data.tokens.tokenizer import Tokenizer
from steadygpt.data.tokens.tokenizer_spec import END_OF_TEXT, Spec
from steadygpt.data.tokens.vocabularies import byte_level_tokenizer
from steadygpt.errors import UserError

Settings = dict[str, Any]  # as in tokenizer_config.json

# The settings that hold a list of special tokens.
_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
# transformers' classes that take a byte-level tokenizer.json as it is.
_CLASSES_TAKING_IT_AS_SAVED = ("LlamaTokenizer", "PreTrainedTokenizer", "TokenizersBackend")
# The arguments of `tokenizers.AddedToken`.
_TOKEN_OPTIONS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


def open_tokenizer(name: str) -> Tokenizer | None:
    """Open the tokenizer of a folder or a hub name. Return None for any other name."""
    if Path(name).expanduser().is_dir() or is_hub_name(name):
        return tokenizer_of(name)
    return None


def tokenizer_of(name: str) -> Tokenizer:
    """Load the tokenizer of a folder or hub name, and apply its `tokenizer_config.json` to it."""
    files = Repository(name, remedy=OFFLINE_CHOICES)
    path = _main_file(files)
    require_tokenizer_file(path)
    settings = read_settings(files, must_know=False)
    with reading_tokenizer(path):
        # `definition` becomes the text of a tokenizer.json.
        if path.name == "merges.txt":  # GPT-2's older form
            model = tokenizers.models.BPE.from_file(str(path.with_name("vocab.json")), str(path))
            definition = byte_level_tokenizer(model).to_str()
            # transformers' GPT-2 has this default too. It makes end-of-text a special token.
            settings = {"unk_token": END_OF_TEXT} | settings
        else:
            definition = path.read_bytes().decode("utf-8-sig")
        definition = _with_settings(definition, settings)
        if "image_token" in named_tokens(settings):  # a text-only model may lack its embedding
            definition = _without_tokens_past_model(definition, files)
        return Tokenizer(definition)


def _without_tokens_past_model(definition: str, files: Repository) -> str:
    """Drop the added tokens whose ids lie beyond the model's embedding.

    Gemma 3's text models come with the tokenizer of its image models, which has one more token.
    """
    vocab_size = files.read_json(files.optional_file("config.json")).get("vocab_size")
    if not isinstance(vocab_size, int):  # a multimodal model states it only for its text model
        return definition
    spec = json.loads(definition)
    known_tokens = [token for token in spec["added_tokens"] if token["id"] < vocab_size]
    if known_tokens == spec["added_tokens"]:  # return the same text, as cache keys depend on it
        return definition
    return json.dumps(spec | {"added_tokens": known_tokens})


def _main_file(files: Repository) -> Path:
    """Return the `tokenizer.json`, or the `merges.txt` of a folder in GPT-2's older form."""
    if not files.folder.is_dir():  # it is a name of the hub
        return files.file("tokenizer.json")
    whole = files.folder / "tokenizer.json"
    merges = files.folder / "merges.txt"
    return merges if merges.is_file() and not whole.exists() else whole


def read_settings(files: Repository, must_know: bool) -> Settings:
    """Read `tokenizer_config.json`. If it is in the older format, merge in its two companion files.

    With `must_know`, raise when offline if one of the files may exist but is not cached.
    """
    settings = files.read_json(files.optional_file("tokenizer_config.json", must_know))
    is_older_form = "added_tokens_decoder" not in settings
    if is_older_form:
        # If the end token is known already, go on even if the two other files cannot be fetched.
        must_know = must_know and "eos_token" not in settings
        settings |= files.read_json(files.optional_file("special_tokens_map.json", must_know))
        added_ids = files.read_json(files.optional_file("added_tokens.json", must_know))
        special_texts = [_text_of(token) for token in _special_tokens(settings)]
        # added_tokens.json maps text to id. Turn it into the newer form, from id to options.
        settings["added_tokens"] = {
            token_id: {"content": text, "special": text in special_texts}
            for text, token_id in added_ids.items()
        }
    if settings.get("split_special_tokens"):
        raise UserError(
            f"The tokenizer of {files.name} has split_special_tokens, which steadygpt does not "
            "do. Take it out of tokenizer_config.json in a copy of the model."
        )
    return settings


def named_tokens(settings: Settings) -> dict[str, Any]:
    """Return the special tokens by the names that a chat template may use, like "eos_token"."""
    return {name: _text_of(token) for name, token in _token_settings(settings).items()}


def _token_settings(settings: Settings) -> dict[str, Any]:
    """Pick out the settings that state a special token, or a list of them."""
    extra_tokens = settings.get("extra_special_tokens")
    if isinstance(extra_tokens, dict):  # like {"image_token": ...}, so move them to the top level
        settings = settings | extra_tokens | {"extra_special_tokens": None}
    token_settings = {}
    for name, value in settings.items():
        is_one_token = name.endswith("_token") and isinstance(value, str | dict)
        if value and (is_one_token or name in _TOKEN_LISTS):
            token_settings[name] = value
    return token_settings


def _special_tokens(settings: Settings) -> list[Any]:
    """List every special token that the settings state, each as its text or with its options."""
    tokens = []
    for value in _token_settings(settings).values():
        tokens += value if isinstance(value, list) else [value]
    return tokens


def _text_of(token: Any) -> Any:
    """Return the text of a token, or the texts of a list of tokens.

    A token is stated as its text, or as a dict like {"content": "<s>", "lstrip": false}.
    """
    if isinstance(token, list):
        return [_text_of(item) for item in token]
    return token["content"] if isinstance(token, dict) else token


def _with_settings(definition: str, settings: Settings) -> str:
    """Apply `tokenizer_config.json` to `definition`, the text of a `tokenizer.json`.

    If they change nothing, the very same text is returned, since cache keys are made from it.
    """
    spec = json.loads(definition)
    class_name = str(settings.get("tokenizer_class")).removesuffix("Fast")
    byte_level_step = _byte_level_step(spec)
    wants_prefix_space = settings.get("add_prefix_space")

    # transformers' LlamaTokenizer replaces the file's steps by SentencePiece's. A Llama 3 may state
    # that class too, but is byte-level and keeps its own.
    if class_name == "LlamaTokenizer" and not byte_level_step:
        has_prefix_space = wants_prefix_space is not False  # unstated means yes
        spec |= _sentencepiece_steps(has_prefix_space, is_legacy=bool(settings.get("legacy")))
        spec["model"] |= {"byte_fallback": True, "fuse_unk": True}
        definition = json.dumps(spec)
    elif byte_level_step and class_name not in _CLASSES_TAKING_IT_AS_SAVED:
        # With the other classes, the settings' `add_prefix_space` overrides tokenizer.json's.
        # If the settings omit it, it is None, which equals neither True nor False.
        opposite_of_saved = not byte_level_step["add_prefix_space"]
        if wants_prefix_space == opposite_of_saved:
            byte_level_step["add_prefix_space"] = wants_prefix_space  # a part of `spec`
            definition = json.dumps(spec)

    new_tokens = _tokens_to_add(spec, settings)
    if new_tokens:
        library = tokenizers.Tokenizer.from_str(definition)
        library.add_tokens([tokenizers.AddedToken(**token) for token in new_tokens])
        definition = library.to_str()
    return definition


def _byte_level_step(spec: Spec) -> dict[str, Any] | None:
    """Find the pre-tokenizer's ByteLevel step, which stands alone or in a sequence of steps."""
    pre_tokenizer = spec.get("pre_tokenizer") or {}
    steps = pre_tokenizer.get("pretokenizers", [pre_tokenizer])
    return next((step for step in steps if step.get("type") == "ByteLevel"), None)


def _sentencepiece_steps(has_prefix_space: bool, is_legacy: bool) -> dict[str, Any]:
    """Return the parts of a `tokenizer.json` that transformers' LlamaTokenizer replaces.

    They encode a space as ▁. With `has_prefix_space`, encoding also puts one before the text, and
    decoding strips it again. `is_legacy` is the `legacy` flag of `tokenizer_config.json`.
    """
    if not has_prefix_space:
        prepend_scheme = "never"
    elif is_legacy:
        prepend_scheme = "always"  # also before the text that follows a special token
    else:
        prepend_scheme = "first"
    decoders: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if has_prefix_space:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": None,
        "pre_tokenizer": {
            "type": "Metaspace",
            "replacement": "▁",
            "split": False,
            "prepend_scheme": prepend_scheme,
        },
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _tokens_to_add(spec: Spec, settings: Settings) -> list[dict[str, Any]]:
    """List the settings' tokens that `spec`, a parsed tokenizer.json, lacks or defines differently.

    They come in the order of their ids, since each new one gets the next free id. Each is a dict of
    arguments for `tokenizers.AddedToken`, like {"content": "<s>", "special": True}.
    """
    in_spec = {token["content"]: token for token in spec["added_tokens"]}

    # First come the tokens with a stated id: from `added_tokens.json`, or from its newer form.
    from_older_file = settings.get("added_tokens", {})
    by_id = {
        token_id: token
        for token_id, token in from_older_file.items()
        if token["content"] not in in_spec
    }
    by_id |= settings.get("added_tokens_decoder", {})  # its ids are strings, as JSON's keys are
    in_id_order = [by_id[token_id] for token_id in sorted(by_id, key=int)]
    wanted = {token["content"]: token for token in in_id_order}

    # Then come the special tokens that the settings name without an id.
    for token in _special_tokens(settings):
        stated = token if isinstance(token, dict) else {"content": token}
        if stated["content"] not in in_spec:
            wanted.setdefault(stated["content"], stated | {"special": True})

    to_add = []
    for text, token in wanted.items():
        options = {key: token[key] for key in _TOKEN_OPTIONS if key in token}
        options_in_spec = in_spec.get(text, {})
        is_alike_in_spec = options.items() <= options_in_spec.items()  # a subset test
        if not is_alike_in_spec:
            to_add.append(options)
    return to_add
