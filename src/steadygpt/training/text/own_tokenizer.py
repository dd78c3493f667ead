"""The tokenizer of a module that has the user's own DataModule, or none."""

from typing import Any

from lightning.pytorch import LightningModule

from steadygpt.data.tokens.named import named_tokenizer
from steadygpt.data.tokens.tokenizer import Tokenizer
from steadygpt.data.tokens.vocabularies import LEARNED
from steadygpt.training.loop import trainer_of

FIRST_TOKEN = 0  # the one id that every network has an embedding for


def tokenizer_without_corpus(module: LightningModule) -> tuple[Tokenizer | None, int]:
    """Find the tokenizer of a module that has no corpus of `TextDataModule`'s to take it from.

    Return it, or None, and the token that generation starts from when there is no prompt.
    """
    tokenizer = _tokenizer_in(getattr(trainer_of(module), "datamodule", None))
    # Without one from the data, a model keeps the tokenizer of its `init_from` or its checkpoint.
    weights_source = getattr(module, "weights_source", None)
    if tokenizer is None and weights_source and weights_source.tokenizer:
        tokenizer = Tokenizer(weights_source.tokenizer)
    if tokenizer is None:
        return None, FIRST_TOKEN
    conventions = weights_source and weights_source.conventions  # its special tokens and template
    if conventions:
        return tokenizer.with_conventions(conventions), conventions.start_token

    # Start from the end-of-text token, if the network has an embedding for it. It has none if
    # `Tokenizer` had to add that token to the user's vocabulary.
    network_vocab_size = module.hparams.get("vocab_size", tokenizer.vocab_size)
    has_embedding = tokenizer.end_of_text < network_vocab_size
    return tokenizer, tokenizer.end_of_text if has_embedding else FIRST_TOKEN


def _tokenizer_in(data: object) -> Tokenizer | None:
    """Convert the attribute `tokenizer` of a user's own data module, if it has one.

    That may be a name like `bytes`, or an object of the library tokenizers or of transformers.
    """
    given: Any = getattr(data, "tokenizer", None)
    given = getattr(given, "backend_tokenizer", given)  # unwrap a `transformers` tokenizer
    if isinstance(given, str) and given not in LEARNED:
        return named_tokenizer(given)
    if hasattr(given, "to_str"):  # a `tokenizers.Tokenizer`, which this turns into JSON
        return Tokenizer(given.to_str())
    return None
