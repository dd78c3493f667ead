"""The files of a model, from the Hugging Face hub or from a folder that is laid out like it."""

import difflib
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from steadygpt.data import cache
from steadygpt.errors import UserError
from steadygpt.support.files import LOGS

# The hub's models from before it had owners. No other name without an owner is sent to it.
BARE_NAMES = {
    name: f"{owner}/{name}"
    for owner, names in {
        "openai-community": "gpt2 gpt2-medium gpt2-large gpt2-xl openai-gpt",
        "distilbert": "distilgpt2 distilbert-base-cased distilbert-base-uncased distilroberta-base",
        "google-bert": "bert-base-cased bert-base-uncased bert-large-cased bert-large-uncased "
        "bert-base-chinese bert-base-multilingual-cased bert-base-multilingual-uncased",
        "FacebookAI": "roberta-base roberta-large xlm-roberta-base xlm-roberta-large",
        "google-t5": "t5-small t5-base t5-large",
    }.items()
    for name in names.split()
}
_OWNER_AND_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
# The last part of a path to a run, or to one of a model's files.
_LOCAL_NAME = re.compile(r"version_\d+|checkpoints|.*\.(ckpt|json|safetensors|bin|pt)")
_SAME_BUT_FOR_A_SLIP = 0.8  # difflib's ratio


class NoSuchFile(UserError):
    """The repository or folder has no such file."""


class Unreachable(UserError):
    """The hub has not said whether it has the file."""


def is_hub_name(name: str) -> bool:
    """Whether a name that is no path here may be sent to the hub. A mistyped path may not."""
    if name in BARE_NAMES:
        return True
    if not _OWNER_AND_NAME.fullmatch(name):
        return False
    owner, model = name.split("/")
    if owner == LOGS or os.path.isdir(owner) or _LOCAL_NAME.fullmatch(model):
        return False
    meant = nearest_path(Path(name))  # as `models/mine` is for `modls/mine`
    return meant is None or meant.name != model


def nearest_path(path: Path) -> Path | None:
    """Return the path that exists and is like this one, but for slips in typing its parts."""
    found = Path()
    for part in path.parts:
        if os.path.exists(found / part):
            found /= part
            continue
        try:
            names = os.listdir(found)
        except OSError:
            return None
        nearest = difflib.get_close_matches(part, names, n=1, cutoff=_SAME_BUT_FOR_A_SLIP)
        if not nearest:
            return None
        found /= nearest[0]
    return found


class Repository:
    """A local folder, or else a name on the hub."""

    def __init__(self, name: str, remedy: str) -> None:
        self.name, self.folder, self._remedy = name, Path(name).expanduser(), remedy
        self._is_offline = False

    def file(self, filename: str, retries: bool = True) -> Path:
        if not self.folder.is_dir():
            return fetch(self.name, filename, self._remedy, retries)
        if not (self.folder / filename).is_file():
            raise NoSuchFile(f"{self.name} has no {filename}. Fetch or export it again.")
        return self.folder / filename

    def find(self, filename: str, must_know: bool = True) -> Path | None:
        """A file that a model may lack. Without `must_know`, the cache stands in for the hub."""
        # The hub's own cache remembers a 404 only if it names a commit, and a mirror's does not.
        absence = f"{cache.key(self.name, filename)}.absent"
        try:
            if not self._is_offline or is_fetched(self.name, filename):
                return self.file(filename, retries=False)
        except NoSuchFile:
            if not self.folder.is_dir():
                with suppress(OSError, UserError):  # the cache may be read-only
                    cache.entry("downloads", absence).touch()
            return None
        except Unreachable:
            self._is_offline = True  # so that it is waited for only once
        if must_know and not (
            _cached(self.name, filename) or cache.entry("downloads", absence).exists()
        ):
            raise Unreachable(
                f"The {filename} of {self.name} could not be fetched, since the Hugging Face hub "
                "cannot be reached, and it may change how the model reads text. Open the model "
                "once while you are online, or name a local folder that holds all of it."
            )
        return None

    def read_json(self, file: Path | None) -> dict[str, Any]:
        try:
            return dict(json.loads(file.read_bytes())) if file else {}
        except (ValueError, TypeError) as error:
            raise UserError(
                f"The {file and file.name} of {self.name} is not valid JSON ({error}). "
                "Fetch it again."
            ) from None


def _cached(name: str, filename: str) -> object:
    """Its path, a mark that the hub has no such file, or None if the hub has not been asked."""
    from huggingface_hub import try_to_load_from_cache  # slow to import

    return try_to_load_from_cache(name, filename)


def is_fetched(name: str, filename: str) -> bool:
    return isinstance(_cached(name, filename), str)


def fetch(name: str, filename: str, remedy: str, retries: bool = True) -> Path:
    """One file of the repository `name`. What the hub has answered before is not asked again."""
    not_a_name = UserError(f"{name} is neither a path here nor a hub name. {remedy}")
    if not is_hub_name(name):
        raise not_a_name

    import huggingface_hub as hub  # slow to import
    from huggingface_hub import errors

    failure = (
        f"{name} is not a path here, and its {filename} could not be fetched from the "
        "Hugging Face hub"
    )
    missing = NoSuchFile(f"{failure}, which has no such file. {remedy}")
    try:
        if isinstance(cached := _cached(name, filename), str):
            return Path(cached)
        if cached is not None:
            raise missing
        if not retries:  # offline, the download itself would go on trying for 20 seconds
            with suppress(errors.RemoteEntryNotFoundError):  # which the download remembers
                hub.get_hf_file_metadata(hub.hf_hub_url(name, filename))
        return Path(hub.hf_hub_download(name, filename))
    except errors.HFValidationError:
        raise not_a_name from None
    except errors.GatedRepoError:
        reason = "it is gated, so accept its terms and set HF_TOKEN"
    except errors.RepositoryNotFoundError:
        reason = "there is no such public repository"
    except Exception as error:  # each version of the hub's HTTP client has its own errors
        response = getattr(error, "response", getattr(error.__cause__, "response", None))
        if error is missing or getattr(response, "status_code", None) == 404:
            raise missing from None
        reason = "you are offline, or the hub does not answer"
    raise Unreachable(f"{failure}: {reason}. {remedy}")
