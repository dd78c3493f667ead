"""The files of a model, from the Hugging Face hub or from a folder that is laid out like it."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from steadygpt.addons.pretrained.hub_names import is_hub_name
from steadygpt.data import cache
from steadygpt.errors import UserError


class NoSuchFile(UserError):
    """The repository or folder has no such file."""


class Unreachable(UserError):
    """The hub has not said whether it has the file."""


class Repository:
    """A model's files: those of a local folder, or else those of that name on the hub.

    `remedy` is the last sentence of the message when a file cannot be fetched.
    """

    def __init__(self, name: str, remedy: str) -> None:
        self.name = name
        self.folder = Path(name).expanduser()
        self._remedy = remedy
        self._is_offline = False

    def file(self, filename: str, retries: bool = True) -> Path:
        """Return the local path of a file that the model must have, and fetch it if need be.

        Without `retries`, a hub that is out of reach is given up on at once.
        """
        if not self.folder.is_dir():
            return fetch(self.name, filename, self._remedy, retries)
        if not (self.folder / filename).is_file():
            raise NoSuchFile(f"{self.name} has no {filename}. Fetch or export it again.")
        return self.folder / filename

    def optional_file(self, filename: str, must_know: bool = True) -> Path | None:
        """Return the local path of a file that a model may lack, or None if this one lacks it.

        Offline, there may be no telling whether the hub has the file. With `must_know`, that raises
        `Unreachable`. Without `must_know`, the result is None.
        """
        try:
            # Once the hub has failed to answer, only a file that is already cached is tried.
            if not self._is_offline or is_fetched(self.name, filename):
                return self.file(filename, retries=False)
        except NoSuchFile:
            self._remember_absence(filename)
            return None
        except Unreachable:
            self._is_offline = True  # so that the hub is waited for only once
        # Only a hub that is out of reach leads here.
        if must_know and not self._is_known_absent(filename):
            raise Unreachable(
                f"The {filename} of {self.name} could not be fetched, since the Hugging Face hub "
                "cannot be reached, and it may change how the model reads text. Open the model "
                "once while you are online, or name a local folder that holds all of it."
            )
        return None

    def _remember_absence(self, filename: str) -> None:
        """Note in our cache that the hub has no such file, so that we still know it offline.

        huggingface_hub caches a 404 only if the response names a commit, which a mirror's does not.
        """
        if not self.folder.is_dir():
            with suppress(OSError, UserError):  # the cache may be read-only
                self._absence_mark(filename).touch()

    def _is_known_absent(self, filename: str) -> bool:
        """Tell whether an earlier request found that the hub has no such file."""
        # This is called only for a file that was never downloaded, so a cached answer is a 404.
        is_absent_in_hub_cache = bool(_cached_answer(self.name, filename))
        return is_absent_in_hub_cache or self._absence_mark(filename).exists()

    def _absence_mark(self, filename: str) -> Path:
        """Return the path of the empty file by which our cache notes that the hub lacks a file."""
        return cache.entry("downloads", f"{cache.key(self.name, filename)}.absent")

    def read_json(self, file: Path | None) -> dict[str, Any]:
        """Parse a JSON file of the model. None, for a file that it lacks, reads as empty."""
        if file is None:
            return {}
        try:
            return dict(json.loads(file.read_bytes()))
        except (ValueError, TypeError) as error:
            raise UserError(
                f"The {file.name} of {self.name} is not valid JSON ({error}). Fetch it again."
            ) from None


def _cached_answer(name: str, filename: str) -> object:
    """Look a file up in the hub's cache on this machine.

    The answer is the file's path as a string, or a mark that the hub has no such file, or None if
    the hub has not been asked.
    """
    from huggingface_hub import try_to_load_from_cache  # slow to import

    return try_to_load_from_cache(name, filename)


def is_fetched(name: str, filename: str) -> bool:
    """Tell whether this file of the repository `name` is in the hub's cache on this machine."""
    return isinstance(_cached_answer(name, filename), str)


def fetch(name: str, filename: str, remedy: str, retries: bool = True) -> Path:
    """Return the local path of one file of the repository `name`, and download it if need be.

    Raise `NoSuchFile` for a 404 and `Unreachable` for any other failure. `remedy` ends the message.
    Without `retries`, a hub that is out of reach is given up on at once.
    """
    not_a_name = UserError(f"{name} is neither a path here nor a hub name. {remedy}")
    if not is_hub_name(name):
        raise not_a_name

    from huggingface_hub import errors  # slow to import

    failure = (
        f"{name} is not a path here, and its {filename} could not be fetched from the "
        "Hugging Face hub"
    )
    try:
        path = _download(name, filename, retries)
    except errors.HFValidationError:
        raise not_a_name from None
    except Exception as error:  # each version of the hub's HTTP client has its own errors
        if isinstance(error, errors.GatedRepoError):
            reason = "it is gated, so accept its terms and set HF_TOKEN"
        elif isinstance(error, errors.RepositoryNotFoundError):
            reason = "there is no such public repository"
        elif _status_of(error) == 404:
            raise NoSuchFile(f"{failure}, which has no such file. {remedy}") from None
        elif _status_of(error) in (401, 403):
            reason = "it refuses access, so check HF_TOKEN and any proxy or mirror"
        else:
            reason = "you are offline, or the hub does not answer"
        raise Unreachable(f"{failure}: {reason}. {remedy}") from None
    if path is None:  # the hub's cache remembers an earlier 404
        raise NoSuchFile(f"{failure}, which has no such file. {remedy}")
    return path


def _download(name: str, filename: str, retries: bool) -> Path | None:
    """Return a file's path in the hub's cache, and download the file if the hub was never asked.

    None means that the cache remembers that the hub has no such file.
    """
    import huggingface_hub
    from huggingface_hub.errors import RemoteEntryNotFoundError

    answer = _cached_answer(name, filename)
    if isinstance(answer, str):
        return Path(answer)
    if answer is not None:  # the cache's mark for "no such file"
        return None
    if not retries:
        # Ask for the metadata first: offline that raises at once, while the download would retry
        # for 20 seconds. A 404 is ignored here, so that the download gets it too and caches it.
        with suppress(RemoteEntryNotFoundError):
            huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name, filename))
    return Path(huggingface_hub.hf_hub_download(name, filename))


def _status_of(error: Exception) -> int | None:
    """Return the HTTP status of an error, or of the one that caused it. None if it has none."""
    response = getattr(error, "response", getattr(error.__cause__, "response", None))
    return getattr(response, "status_code", None)
