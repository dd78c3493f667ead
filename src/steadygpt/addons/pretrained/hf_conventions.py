"""A model's tokenizer, special tokens and sampling settings, in the files of transformers."""

import json
from typing import Any

from steadygpt.data.tokens.tokenizer import Tokenizer
from steadygpt.inference.language_model import LanguageModel
from steadygpt.inference.prompts import end_tokens
from steadygpt.seams.stored_model import StoredModel

# transformers' pipeline writes 256 tokens unless the model has a limit, whatever its context.
SHORT_CONTEXT = 512


def generation_config(
    model: StoredModel | LanguageModel, logit_count: int, context_length: int
) -> dict[str, Any]:
    """Return `generation_config.json`: the model's sampling settings, with its special tokens.

    `logit_count` is the number of rows in the model's head, which may exceed the tokenizer's size.
    """
    tokenizer = model.tokenizer
    end_ids = end_tokens(tokenizer)
    generation: dict[str, Any] = {"pad_token_id": end_ids[0], **tokenizer.conventions.generation}
    generation["bos_token_id"] = model.start_token
    generation["eos_token_id"] = end_ids if len(end_ids) > 1 else end_ids[0]
    if context_length < SHORT_CONTEXT:  # transformers' default of 256 new tokens might overrun it
        generation.setdefault("max_length", context_length)

    # The head's rows beyond the tokenizer are padding, so forbid transformers to sample those ids.
    # From the model's own list keep only the real tokens, and then add all the padding ids.
    stated_ids = generation.pop("suppress_tokens", None) or ()
    suppressed = [token for token in stated_ids if token < tokenizer.vocab_size]
    suppressed += range(tokenizer.vocab_size, logit_count)
    if suppressed:
        generation["suppress_tokens"] = suppressed
    return generation


def tokenizer_files(
    tokenizer: Tokenizer, context_length: int, reads_as_we_do: bool
) -> dict[str, dict[str, Any]]:
    """Return the content of `tokenizer.json` and `tokenizer_config.json`, by those names.

    A tokenizer's post-processor may append tokens to each text, which steadygpt never does.
    `reads_as_we_do` removes it, so that transformers encodes a text to the same ids as we do.
    """
    definition = json.loads(tokenizer.definition)
    definition["truncation"] = None
    definition["padding"] = None
    definition["decoder"] = tokenizer.decoder_definition
    # Keep the post-processor if it has to put `opening` tokens before each text, like Llama's BOS.
    if reads_as_we_do and not tokenizer.opening:
        definition["post_processor"] = None

    conventions = tokenizer.conventions  # the model's special tokens and chat template
    end_text = tokenizer.decode(end_tokens(tokenizer)[:1])
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # which takes tokenizer.json as it is
        "eos_token": end_text,
        "pad_token": end_text,
        **conventions.special_tokens,
        "model_max_length": context_length,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    if conventions.chat_template:
        config["chat_template"] = conventions.chat_template
    return {"tokenizer.json": definition, "tokenizer_config.json": config}
