"""The URL of a dataset: hf://datasets/OWNER/NAME[@REVISION][/PATH][#config=NAME&split=NAME]."""

import os
import re
import urllib.parse
from dataclasses import dataclass

from steadygpt.errors import UserError
from steadygpt.seams.datasets import DATASETS_URL
from steadygpt.support.display import quoted
from steadygpt.support.places import Place

_OWNER_AND_NAME = r"\w[\w.-]*/\w[\w.-]*"  # like "roneneldan/TinyStories"
# What follows hf://datasets/. A revision holds no slash, but for the hub's own, like refs/pr/3.
_ADDRESS = re.compile(
    rf"(?P<repository>{_OWNER_AND_NAME})"
    r"(@(?P<revision>refs/(convert|pr)/\w+|[^/#]+))?"
    r"(/(?P<inside>[^#]*))?"
    r"(#(?P<choices>.*))?",
    re.ASCII,
)
_CHOICE = re.compile(r"(?P<key>config|split)=(?P<value>.+)")
_FILE_SUFFIX = re.compile(r"\.[A-Za-z]\w*$")  # like .txt, and unlike the end of `dolma-v1.7`


@dataclass(frozen=True)
class Address:
    """The parts of a dataset's URL. What it does not state is empty."""

    location: str  # the URL as it was typed, up to any #
    repository: str  # OWNER/NAME
    revision: str
    inside: str  # a file, a folder or a glob in the repository
    config: str
    split: str

    @classmethod
    def of(cls, url: str) -> "Address":
        """Take a URL apart, or refuse it."""
        if Place(url).has_secrets:
            raise UserError(
                f"The URL of {Place(url)} holds a password or a query. Give a token as HF_TOKEN, "
                "and choose a config by ending the URL in #config=NAME."
            )
        parts = _ADDRESS.fullmatch(url[len(DATASETS_URL) :])
        if not parts:
            raise UserError(
                f"{url} names no dataset. Write {DATASETS_URL}OWNER/NAME, followed by any "
                "@REVISION and then any #config=NAME."
            )
        choices = _choices_in(url, parts["choices"] or "")
        inside = (parts["inside"] or "").strip("/")
        if inside and "config" in choices:
            raise UserError(f"{url} names both a config and a path in the dataset. Name only one.")
        return cls(
            location=url.partition("#")[0],
            repository=parts["repository"],
            revision=urllib.parse.unquote(parts["revision"] or ""),
            inside=inside,
            config=choices.get("config", ""),
            split=choices.get("split", ""),
        )

    def __str__(self) -> str:
        stated = {"config": self.config, "split": self.split}
        choices = "&".join(f"{key}={value}" for key, value in stated.items() if value)
        return f"{self.location}#{choices}" if choices else self.location

    @property
    def to_type(self) -> str:
        """The URL as the user would type it into a shell."""
        return quoted(str(self))


def _choices_in(url: str, fragment: str) -> dict[str, str]:
    """Parse the end of a URL, like `config=en&split=train`."""
    choices = {}
    for stated in filter(None, re.split("[&#]", fragment)):
        choice = _CHOICE.fullmatch(stated)
        if not choice or choice["key"] in choices:  # each key may be stated only once
            raise UserError(
                f"{url} ends in {stated!r}, which chooses nothing. End it in #config=NAME, "
                "#split=NAME or #config=NAME&split=NAME. A revision is written as NAME@REVISION."
            )
        choices[choice["key"]] = choice["value"]
    return choices


def url_for_path(path: str) -> str | None:
    """Return the URL for a path like OWNER/NAME, unless it is more like a mistyped local one.

    It is offered as a hint when no local file matches the path. A path with a file's suffix, or in
    a folder that exists, is taken for a local one and gives None.
    """
    # Both OWNER/NAME and datasets/OWNER/NAME are accepted.
    name = path.removeprefix("datasets/") if path.count("/") == 2 else path
    if not re.fullmatch(_OWNER_AND_NAME, name, re.ASCII):
        return None
    looks_local = _FILE_SUFFIX.search(name) or os.path.isdir(os.path.dirname(path))
    return None if looks_local else DATASETS_URL + name
