"""Opening the tokenizer that `data.tokenizer` names: `bytes`, a file, or an add-on's."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tokenizers import models

from steadygpt import seams
from steadygpt.data.tokens.tokenizer import Tokenizer
from steadygpt.data.tokens.tokenizer_spec import byte_symbols
from steadygpt.data.tokens.vocabularies import byte_level_tokenizer
from steadygpt.errors import UserError
from steadygpt.seams.models import OpensModels

OFFLINE_CHOICES = "These work offline: bytes, char, bpe, or the path of a tokenizer.json."


def named_tokenizer(name: str) -> Tokenizer:
    """Open a tokenizer by name: `bytes`, a `tokenizer.json`, or what an add-on can open."""
    if name == "bytes":
        vocab = {symbol: byte for byte, symbol in enumerate(byte_symbols())}
        # A BPE with an empty list of merges gives one token for each byte.
        return Tokenizer(byte_level_tokenizer(models.BPE(vocab, [])).to_str())
    path = Path(name).expanduser()
    if not path.is_dir() and (path.exists() or path.suffix == ".json"):
        return _read_tokenizer_json(path)
    for addon in seams.addons_with(OpensModels):
        tokenizer = addon.open_tokenizer(name)
        if tokenizer:
            return tokenizer
    # No add-on has opened the name. If the add-on for Hugging Face's files is missing, say so.
    # Reading just a folder's tokenizer.json would be unsafe: its other files may change the ids.
    seams.require_addon("pretrained", f"{name}, as a Hugging Face folder or a name of the hub,")
    raise UserError(f"{name} is neither a path here nor a hub name. {OFFLINE_CHOICES}")


def _read_tokenizer_json(path: Path) -> Tokenizer:
    """Read one `tokenizer.json` as it is, without any file beside it."""
    require_tokenizer_file(path)
    with reading_tokenizer(path):
        definition = path.read_bytes().decode("utf-8-sig")
        # Our code needs this key, which the library takes as optional. The `with` above turns
        # the KeyError into a refusal of the file.
        if "added_tokens" not in json.loads(definition):
            raise KeyError("added_tokens")
        return Tokenizer(definition)


def require_tokenizer_file(path: Path) -> None:
    if not path.is_file():
        raise UserError(f"There is no tokenizer at {path}. {OFFLINE_CHOICES}")


@contextmanager
def reading_tokenizer(path: Path) -> Iterator[None]:
    """Turn any failure inside into the refusal of the file at `path`."""
    try:
        yield
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"{path} is not a tokenizer.json ({error}). {OFFLINE_CHOICES}") from None
