"""Which names are sent to the Hugging Face hub. A mistyped path may be private, so it is not."""

import os
import re
from pathlib import Path

from steadygpt.runs.names import nearest_path
from steadygpt.support.files import LOGS

# The hub's models from before it had owners, by the owner that each has now.
_OLD_MODELS = {
    "openai-community": ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl", "openai-gpt"),
    "distilbert": (
        "distilgpt2",
        "distilbert-base-cased",
        "distilbert-base-uncased",
        "distilroberta-base",
    ),
    "google-bert": (
        "bert-base-cased",
        "bert-base-uncased",
        "bert-large-cased",
        "bert-large-uncased",
        "bert-base-chinese",
        "bert-base-multilingual-cased",
        "bert-base-multilingual-uncased",
    ),
    "FacebookAI": ("roberta-base", "roberta-large", "xlm-roberta-base", "xlm-roberta-large"),
    "google-t5": ("t5-small", "t5-base", "t5-large"),
}
# Like {"gpt2": "openai-community/gpt2"}. No other name without an owner is sent to the hub.
BARE_NAMES = {name: f"{owner}/{name}" for owner, names in _OLD_MODELS.items() for name in names}

_OWNER_AND_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)  # like "Qwen/Qwen2.5-0.5B"
# The last part of a path to a run or to a model's file, like "version_3" or "last.ckpt".
_LOCAL_NAME = re.compile(r"version_\d+|checkpoints|.*\.(ckpt|json|safetensors|bin|pt)")


def is_hub_name(name: str) -> bool:
    """Tell whether a name that does not exist on disk may be looked up on the hub.

    A name that looks like a mistyped local path is kept from the hub, since it may be private.
    """
    if name in BARE_NAMES:  # a well-known model that needs no owner, like "gpt2"
        return True
    if not _OWNER_AND_NAME.fullmatch(name):
        return False
    owner, model = name.split("/")
    # It is a path if it starts with the logs folder or an existing one, or ends like "last.ckpt".
    if owner == LOGS or os.path.isdir(owner) or _LOCAL_NAME.fullmatch(model):
        return False
    # The folder's name may be mistyped, as in `modls/mine` where `models/mine` exists.
    similar_path = nearest_path(Path(name))
    is_mistyped_path = similar_path is not None and similar_path.name == model
    return not is_mistyped_path
