"""The tokenizer of a module whose data is the user's own, or that has no data."""

from typing import Any

from lightning.pytorch import LightningModule

from steadygpt.data.tokens.named import named_tokenizer
from steadygpt.data.tokens.tokenizer import Tokenizer
from steadygpt.data.tokens.vocabularies import LEARNED
from steadygpt.training.loop import trainer_of


def tokenizer_without_text(module: LightningModule) -> tuple[Tokenizer | None, int]:
    """Return the data module's tokenizer, or else the model's, and the token to generate from."""
    # Without one from the data, a model keeps the tokenizer of its `init_from` or its checkpoint.
    source = getattr(module, "weights_source", None)
    tokenizer = _tokenizer_in(getattr(trainer_of(module), "datamodule", None))
    if tokenizer is None and source and source.tokenizer:
        tokenizer = Tokenizer(source.tokenizer)
    if tokenizer is None:
        return None, 0
    if source and source.conventions:  # that model's special tokens and chat template
        return tokenizer.with_conventions(source.conventions), source.conventions.start_token

    # Start from the end-of-text token, if the network has an embedding for it. It has none if
    # `Tokenizer` had to add that token to the user's vocabulary.
    network_vocab_size = module.hparams.get("vocab_size", tokenizer.vocab_size)
    start_token = tokenizer.end_of_text if tokenizer.end_of_text < network_vocab_size else 0
    return tokenizer, start_token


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
