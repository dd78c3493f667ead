"""What we ask the hub about a dataset. Each answer is kept, so a fetched one opens offline.

The *card* is the dataset's README, whose YAML header may list its files.
"""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
import yaml
from huggingface_hub import errors
from huggingface_hub.hf_api import RepoFile

from steadygpt.data import cache
from steadygpt.errors import RunError, UserError
from steadygpt.seams.datasets import DATASETS_URL
from steadygpt.support.files import write_text
from steadygpt.support.places import redacted

CARD = "README.md"
TIMEOUT_SECONDS = 30.0
_MOST_CAUSE_CHARS = 200  # of a library's error, as quoted in a message

log = logging.getLogger(__name__)


class Unreachable(UserError):
    """The hub has not answered."""


@dataclass(frozen=True)
class Snapshot:
    """A dataset's repository at one commit."""

    repository: str
    commit: str

    @classmethod
    def newest(cls, repository: str, revision: str) -> "Snapshot":
        """Find the commit of a branch or a tag. Offline, use the commit that was last found."""
        last_answer = cache.entry("downloads", f"{cache.key(repository, revision)}.commit")
        try:
            with _explaining_errors(repository, revision):
                info = huggingface_hub.HfApi().dataset_info(
                    repository, revision=revision or None, timeout=TIMEOUT_SECONDS
                )
        except Unreachable:
            if not last_answer.exists():
                raise
            log.warning("The hub does not answer, so %s is read as it was last seen.", repository)
            return cls(repository, last_answer.read_text())
        write_text(last_answer, str(info.sha))
        return cls(repository, str(info.sha))

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The bytes of every file, by its path in the repository, in the order of the paths."""
        listing = cache.entry("downloads", f"{cache.key(self.repository, self.commit)}.files")
        with suppress(OSError, ValueError):  # the cached listing may be missing or damaged
            return dict(json.loads(listing.read_bytes()))
        with _explaining_errors(self.repository, self.commit):
            entries = huggingface_hub.HfApi().list_repo_tree(
                self.repository, repo_type="dataset", revision=self.commit, recursive=True
            )
            files = sorted((file.path, file.size) for file in entries if isinstance(file, RepoFile))
        write_text(listing, json.dumps(files))
        return dict(files)

    def card_header(self) -> dict[str, Any]:
        """Return the YAML header of the dataset's card (its README), or {} if there is none."""
        if CARD not in self.sizes:
            return {}
        card = self.fetch(CARD)
        try:
            return dict(huggingface_hub.metadata_load(card) or {})
        except (ValueError, yaml.YAMLError):
            raise self.damaged_card() from None

    def damaged_card(self) -> UserError:
        """Return the refusal of a card whose header cannot be understood."""
        url = DATASETS_URL + self.repository
        return UserError(
            f"The header of the card of {url} is not valid, so it does not tell the dataset's "
            f"files. Name them yourself, as in '{url}/data/*'."
        )

    def url_of(self, path: str) -> str:
        return f"{DATASETS_URL}{self.repository}/{path}"

    def local_copy(self, path: str) -> Path | None:
        """Return a file from the hub's cache on this machine, or None if it has to be fetched."""
        copy = huggingface_hub.try_to_load_from_cache(
            self.repository, path, revision=self.commit, repo_type="dataset"
        )
        return Path(copy) if isinstance(copy, str) else None

    def fetch(self, path: str) -> Path:
        """Return a file's local copy, and download it first if there is none."""
        with _explaining_errors(self.repository, self.commit):
            copy = huggingface_hub.hf_hub_download(
                self.repository, path, revision=self.commit, repo_type="dataset"
            )
        return Path(copy)


@contextmanager
def _explaining_errors(repository: str, revision: str) -> Iterator[None]:
    """Turn a failed request into a short message with its remedy."""
    url = DATASETS_URL + repository
    try:
        yield
    except errors.GatedRepoError:
        raise UserError(f"{url} is gated. Accept its terms on the hub, and set HF_TOKEN.") from None
    except errors.RevisionNotFoundError:
        raise UserError(
            f"{url} has no revision {revision}. After the @, name a branch, a tag or a commit."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UserError(
            f"The hub has no public dataset {repository}. Check the name, or set HF_TOKEN if "
            "the dataset is private."
        ) from None
    except Exception as error:  # each version of the hub's HTTP client has its own errors
        # An error of the operating system has a `strerror`, like "No space left on device".
        # Unless it is about the connection, it comes from writing the download to disk.
        if isinstance(error, OSError) and error.strerror and not isinstance(error, ConnectionError):
            raise RunError(
                f"{url} cannot be saved in {huggingface_hub.constants.HF_HUB_CACHE} "
                f"({error.strerror}). Set HF_HUB_CACHE to a folder that has room for it."
            ) from None
        first_line, _, _ = str(error).strip().partition("\n")
        cause = redacted(first_line)[:_MOST_CAUSE_CHARS] or type(error).__name__
        raise Unreachable(
            f"{url} could not be fetched: you are offline, or the hub does not answer ({cause}). "
            "Try again, which keeps the files that have arrived."
        ) from None
