"""A path or a URL, as one value that prints and saves without its secrets."""

import re
import urllib.parse
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

from steadygpt.errors import UserError
from steadygpt.support.files import REMOTE, REMOTE_FOR_READING, cache_section

REMOVED = "(removed)"  # stands for a secret among saved settings

_SCHEME = r"[a-z][a-z0-9+.-]+://"
_URL = re.compile(rf"((?:[a-z0-9]+::)*{_SCHEME})(.*)", re.IGNORECASE | re.DOTALL)
# Up to a space, or to the next URL of a list, and without the punctuation that follows it.
_URL_IN_TEXT = re.compile(
    rf"(?<![a-z0-9+.-]){_SCHEME}((?![\"',]+{_SCHEME})\S)*(?<![\"'.,:;)\]}}])", re.IGNORECASE
)
_HOST_WITH_PORT = re.compile(r"([^/@:]*\.[^/@:]*|localhost|\[[^]]*\]):\d{1,5}(?![^/?#])")
_PASSWORD = re.compile(r"[^/?#:]*:[^@]*@([^/?#]*@)*")  # typed as it is, so it may hold a slash
_USER = re.compile(r"[^/?#]*@")
_QUERY_OF_STORAGE = re.compile(r"\?[\w.%-]+=")  # there a lone question mark is a wildcard
_PIN = re.compile(r"#sha256=([0-9a-f]{64})$", re.IGNORECASE)
_SECRET_NAME = re.compile(
    r"(.*_)?((api|access|secret|private|auth)_?key|token|secret|pass(word|wd|phrase)|pwd"
    r"|auth(orization)?|credentials?|cookie)|key"
)
_NAME_OF_A_FIELD = re.compile(r"[a-z_/. ]{1,24}")  # as the value of `text_key` or `sort_key` is
_SPECIAL_TOKEN = re.compile(r"(bos|eos|unk|sep|pad|cls|mask|start|end|stop)_token")


@dataclass(frozen=True)
class Place:
    typed: str = field(repr=False)  # with any secrets, so only for the code that opens it

    @property
    def scheme(self) -> str:
        """Empty for a path."""
        return match[1].lower().removesuffix("://") if (match := _URL.match(self.typed)) else ""

    @property
    def is_http(self) -> bool:
        return self.scheme in ("http", "https")

    @property
    def is_storage(self) -> bool:
        """Whether fsspec opens it, like a bucket."""
        return self.scheme not in ("", "file", "http", "https")

    @property
    def is_local(self) -> bool:
        return not (self.is_http or self.is_storage)

    @property
    def pin(self) -> str | None:
        """The SHA-256 that the content of an http URL must have."""
        return match[1].lower() if self.is_http and (match := _PIN.search(self.typed)) else None

    def __str__(self) -> str:
        if not (match := _URL.match(self.typed)):
            return self.typed
        rest, chain, inner = match[2].partition("::")
        if not _URL.match(inner):
            rest, chain, inner = match[2], "", ""
        password = None if _HOST_WITH_PORT.match(rest) else _PASSWORD.match(rest)
        if credentials := password or (self.is_http and _USER.match(rest)):
            rest = rest[credentials.end() :]
        rest = re.split("[?#]" if self.is_http else _QUERY_OF_STORAGE, rest)[0]
        return f"{match[1].lower()}{rest}{chain}{Place(inner)}"

    def __repr__(self) -> str:
        return f"Place({str(self)!r})"

    @property
    def saved(self) -> str:
        """As a run's settings have it."""
        return f"{self}#sha256={self.pin}" if self.pin else str(self)

    @property
    def has_secrets(self) -> bool:
        return self.saved.lower() != self.typed.lower()

    @property
    def published(self) -> str:
        """For files that other people get: a local path keeps only its last name."""
        return str(self) if not self.is_local else PureWindowsPath(self.typed).name or "."

    def path(self, section: str = REMOTE) -> Path:
        """The local path, or for a storage's URL that of its copy. Nothing is fetched."""
        if self.scheme == "file":
            from fsspec.core import strip_protocol

            return Path(strip_protocol(self.typed))
        if not self.scheme:
            return Path(self.typed).expanduser()
        if self.is_http:
            raise UserError(
                "A run cannot be kept at an http URL. Name a folder, or one like s3://…"
            )
        if self.has_secrets:
            raise UserError(
                f"The URL of {self} holds a password or a query. Leave that out, and give "
                "credentials through the environment."
            )
        prefix, _, rest = self.typed.partition("://")
        bucket, _, inside = rest.partition("/")
        if "://" in inside or ".." in inside.split("/"):
            raise UserError(f"{self} holds .. or a second URL. Name the place directly.")
        folder = urllib.parse.quote(f"{prefix}://{bucket}", safe="")
        return cache_section(section).absolute() / folder / inside.strip("/")

    @classmethod
    def of(cls, path: Path) -> "Place":
        """The reverse of `path`: a copy in the cache stands for its URL."""
        for section in (REMOTE, REMOTE_FOR_READING):
            if (copies := cache_section(section).absolute()) in path.absolute().parents:
                folder, *inside = path.absolute().relative_to(copies).parts
                return cls("/".join([urllib.parse.unquote(folder), *inside]))
        return cls(str(path))


def is_copy(path: Path) -> bool:
    """Whether it is the cache's copy of something in a storage."""
    return Place.of(path).is_storage


def output_path(name: str) -> Path:
    if not Place(name).is_local:
        raise UserError("--output takes a local path. Write it here, and then upload it.")
    return Place(name).path()


def redacted(message: str) -> str:
    """For text that another library has written, or that quotes what the user typed."""
    return _URL_IN_TEXT.sub(lambda url: Place(url[0]).saved, message)


def is_secret(name: str, value: object) -> bool:
    words = re.sub("-|(?<=[a-z])(?=[A-Z])", "_", name).lower()
    if not value or not isinstance(value, str) or _SPECIAL_TOKEN.fullmatch(words):
        return False
    is_a_key = words.endswith("_key") and not _NAME_OF_A_FIELD.fullmatch(value)
    return is_a_key or bool(_SECRET_NAME.fullmatch(words))


def scrubbed(settings: Any) -> Any:
    """As they are saved: each URL without its secrets, and each key or password removed."""
    if isinstance(settings, dict):
        return {
            name: REMOVED if is_secret(str(name).rpartition(".")[2], value) else scrubbed(value)
            for name, value in settings.items()
        }
    if isinstance(settings, list):
        return [scrubbed(item) for item in settings]
    return Place(settings).saved if isinstance(settings, str) else settings
