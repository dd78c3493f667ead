"""A path or a URL, as one value that prints and saves without its secrets.

A storage is a remote file system that is not http, like an S3 bucket. Its files are worked on
through a local "copy" in the cache. A pin is the `#sha256=HEX` at the end of an http URL.
"""

import re
import urllib.parse
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

from steadygpt.errors import UserError
from steadygpt.support.files import REMOTE, REMOTE_FOR_READING, cache_section

REMOVED = "(removed)"  # stands for a secret among saved settings

_SCHEME = r"[a-z][a-z0-9+.-]+://"  # like s3://
# A whole URL. fsspec lets layers come before the scheme, as in simplecache::s3://bucket/a.
_URL = re.compile(rf"(?P<start>(?:[a-z0-9]+::)*{_SCHEME})(?P<rest>.*)", re.IGNORECASE | re.DOTALL)
# A URL in a sentence: up to a space or the next URL of a list, without punctuation that follows.
_URL_IN_TEXT = re.compile(
    rf"(?<![a-z0-9+.-]){_SCHEME}((?![\"',]+{_SCHEME})\S)*(?<![\"'.,:;)\]}}])", re.IGNORECASE
)
# Like example.org:8080, whose colon does not begin a password.
_HOST_WITH_PORT = re.compile(r"([^/@:]*\.[^/@:]*|localhost|\[[^]]*\]):\d{1,5}(?![^/?#])")
# Like me:hunter2@. The password is typed as it is, so it may hold a slash or an @.
_USER_AND_PASSWORD = re.compile(r"[^/?#:]*:[^@]*@([^/?#]*@)*")
_USER = re.compile(r"[^/?#]*@")  # like TOKEN@
# Like ?Signature=. In a storage's URL, a lone question mark is a wildcard.
_QUERY_OF_STORAGE = re.compile(r"\?[\w.%-]+=")
_PIN = re.compile(r"#sha256=([0-9a-f]{64})$", re.IGNORECASE)

# Like api_key, hf_token or password.
_SECRET_NAME = re.compile(
    r"(.*_)?((api|access|secret|private|auth)_?key|token|secret|pass(word|wd|phrase)|pwd"
    r"|auth(orization)?|credentials?|cookie)|key"
)
_NAME_OF_A_FIELD = re.compile(r"[a-z_/. ]{1,24}")  # as the value of `text_key` or `sort_key` is
_SPECIAL_TOKEN = re.compile(r"(bos|eos|unk|sep|pad|cls|mask|start|end|stop)_token")
_WORD_BREAK = re.compile("-|(?<=[a-z])(?=[A-Z])")  # as in api-key and apiKey


@dataclass(frozen=True)
class Place:
    """A path or a URL as the user typed it. `str` gives it without any password or query."""

    typed: str = field(repr=False)  # with any secrets, so only for the code that opens it

    @property
    def scheme(self) -> str:
        """The URL's scheme in lower case, like "s3". It is empty for a path."""
        url = _URL.match(self.typed)
        return url["start"].lower().removesuffix("://") if url else ""

    @property
    def is_http(self) -> bool:
        return self.scheme in ("http", "https")

    @property
    def is_storage(self) -> bool:
        """Whether it lies in a remote storage, like a bucket."""
        return self.scheme not in ("", "file", "http", "https")

    @property
    def is_local(self) -> bool:
        return not (self.is_http or self.is_storage)

    @property
    def pin(self) -> str | None:
        """The SHA-256 that the content must have, if an http URL ends in `#sha256=HEX`."""
        pin = _PIN.search(self.typed) if self.is_http else None
        return pin[1].lower() if pin else None

    def __str__(self) -> str:
        """Return a path as it was typed, and a URL without its secrets."""
        url = _URL.match(self.typed)
        if not url:
            return self.typed
        start = url["start"].lower()
        # fsspec chains URLs, as in zip://a.txt::s3://bucket/a.zip, and each may hold secrets.
        outer, _, inner = url["rest"].partition("::")
        if _URL.match(inner):  # formatting `Place(inner)` removes the inner URL's secrets
            return f"{start}{self._without_secrets(outer)}::{Place(inner)}"
        return start + self._without_secrets(url["rest"])

    def _without_secrets(self, address: str) -> str:
        """Cut the credentials and the query from the part of this URL that follows its scheme."""
        credentials = None
        if not _HOST_WITH_PORT.match(address):  # the colon of example.org:8080 starts no password
            credentials = _USER_AND_PASSWORD.match(address)
        if self.is_http and not credentials:
            credentials = _USER.match(address)  # over http, a user's name alone may be a token
        if credentials:
            address = address[credentials.end() :]
        # In a storage's URL a lone ? is a wildcard, so there a query must begin like ?name=.
        query_start = "[?#]" if self.is_http else _QUERY_OF_STORAGE
        return re.split(query_start, address)[0]

    def __repr__(self) -> str:
        return f"Place({str(self)!r})"

    @property
    def saved(self) -> str:
        """The form for a run's stored settings: without secrets, and with any pin."""
        return f"{self}#sha256={self.pin}" if self.pin else str(self)

    @property
    def has_secrets(self) -> bool:
        """Whether it holds credentials or a query, which the `saved` form leaves out."""
        return self.saved.lower() != self.typed.lower()

    @property
    def published(self) -> str:
        """The form for files that other people get, in which a path keeps only its last name."""
        if not self.is_local:
            return str(self)
        return PureWindowsPath(self.typed).name or "."  # a Windows path splits at both / and \

    def path(self, section: str = REMOTE) -> Path:
        """Return the local path, or for a URL like s3://… that of its copy in the cache."""
        if not self.scheme:
            return Path(self.typed).expanduser()
        if self.scheme == "file":
            from fsspec.core import strip_protocol

            return Path(strip_protocol(self.typed))
        if self.is_http:
            raise UserError(
                "A run cannot be kept at an http URL. Name a folder, or one like s3://…"
            )
        return self._path_of_copy(section)

    def _path_of_copy(self, section: str) -> Path:
        """Map a storage's URL into a section of the cache: s3://a/b to SECTION/s3%3A%2F%2Fa/b.

        `Place.of` reads the URL back from that path. So the URL must hold no secret, and must not
        lead out of its bucket's folder.
        """
        if self.has_secrets:
            raise UserError(
                f"The URL of {self} holds a password or a query. Leave that out, and give "
                "credentials through the environment."
            )
        scheme, _, rest = self.typed.partition("://")
        bucket, _, inside = rest.partition("/")
        if "://" in inside or ".." in inside.split("/"):
            raise UserError(f"{self} holds .. or a second URL. Name the place directly.")
        bucket_folder = urllib.parse.quote(f"{scheme}://{bucket}", safe="")
        return cache_section(section).absolute() / bucket_folder / inside.strip("/")

    @classmethod
    def of(cls, path: Path) -> "Place":
        """Undo `Place.path`: the copy of a remote file gives its URL, and any other path itself."""
        for section in (REMOTE, REMOTE_FOR_READING):  # the cache folders that hold such copies
            copies = cache_section(section).absolute()
            if copies in path.absolute().parents:
                # The first folder is the quoted start of the URL, like s3%3A%2F%2Fbucket.
                bucket_folder, *inside = path.absolute().relative_to(copies).parts
                return cls("/".join([urllib.parse.unquote(bucket_folder), *inside]))
        return cls(str(path))


def stands_for_url(path: Path) -> bool:
    """Tell whether a path is the copy of something in a storage, and so may not exist yet."""
    return Place.of(path).is_storage


def output_path(name: str) -> Path:
    """Return the path that `--output` names, and refuse a URL."""
    place = Place(name)
    if not place.is_local:
        raise UserError("--output takes a local path. Write it here, and then upload it.")
    return place.path()


def redacted(message: str) -> str:
    """Take the secrets out of each URL in a text, like an error that another library has raised."""
    return _URL_IN_TEXT.sub(lambda url: Place(url[0]).saved, message)


def is_secret(name: str, value: object) -> bool:
    """Guess from a setting's name whether its value is a key, a token or a password."""
    if not value or not isinstance(value, str):
        return False
    snake_case = _WORD_BREAK.sub("_", name).lower()
    if _SPECIAL_TOKEN.fullmatch(snake_case):  # a tokenizer's, like eos_token
        return False
    if _SECRET_NAME.fullmatch(snake_case):
        return True
    # Any other `..._key` is a secret unless its value reads as a field's name, like "text".
    return snake_case.endswith("_key") and not _NAME_OF_A_FIELD.fullmatch(value)


def scrubbed(settings: Any) -> Any:
    """Copy nested settings for saving, without any URL's secrets, API key or password."""
    if isinstance(settings, str):
        return Place(settings).saved  # a string that is no URL comes back unchanged
    if isinstance(settings, list):
        return [scrubbed(item) for item in settings]
    if not isinstance(settings, dict):
        return settings
    clean = {}
    for key, value in settings.items():
        last_name = str(key).rpartition(".")[2]  # a key may be dotted
        clean[key] = REMOVED if is_secret(last_name, value) else scrubbed(value)
    return clean
