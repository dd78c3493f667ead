"""Fetching a file from an http URL, once. `URL#sha256=HEX` pins its content."""

import logging
import re
import ssl
import time
import urllib.parse
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from steadygpt.data import cache
from steadygpt.data.reading.sources import HTML
from steadygpt.errors import UserError
from steadygpt.support import display
from steadygpt.support.display import progress
from steadygpt.support.files import link_or_copy, stamp
from steadygpt.support.places import Place

if TYPE_CHECKING:
    import httpx

MAX_BYTES = 200 * 10**9
TIMEOUT_SECONDS = 30.0
RETRY_PAUSES = (0.5, 2.0)  # the seconds before the second try, and before the third
LONGEST_PAUSE_SECONDS = 60.0  # that a server may ask for
_LONGEST_SHOWN_WAIT_SECONDS = 1e9  # a Retry-After with endless digits would else be infinity

_SUFFIXES = re.compile(r"(\.\w{1,8}){0,2}$")  # up to two, like .jsonl.gz
_HEAD_BYTES = 999  # enough to tell a web page by
_SUCCESS = (200, 203)  # a proxy may answer with the second
_TRY_LATER = (408, 429)  # a timeout, and too many requests
_WEB_PAGE = (
    "is a web page, not a text file. Use the link to the raw file, "
    "or save the page and pass that if you do want to train on its text."
)
_GIVE_AGAIN = "A run saves no password or query, so if the address had one, give it again in full."

log = logging.getLogger(__name__)


def download(place: Place) -> Path:
    """Return the cached file of an http URL, and download it first unless it is there and whole.

    `place.typed` is the URL as the user gave it, and `place.pin` is its `#sha256=` hash, if any.
    """
    fragment = place.typed.partition("#")[2]
    if fragment and not place.pin:
        raise UserError(
            f"The address of {place} has a # that pins nothing. To pin the content, end it in "
            "#sha256= and 64 hex digits. In a password, write # as %23."
        )
    target = _cached_file(place)
    stamp_file = target.with_name(f"{target.name}.size")

    def is_cached() -> bool:
        """Tell whether the file still has the size and time with which it was downloaded."""
        if not (target.exists() and target.stat().st_size and stamp_file.exists()):
            return False
        return stamp_file.read_text(errors="replace") == stamp(target)

    if is_cached():
        return target
    with cache.building(target.name) as scratch:
        if is_cached():  # another process has fetched it while this one waited for the lock
            return target
        # Copying a cache changes its files' times. If the file still has the hash that the URL
        # pins, it needs only a new stamp, and no download.
        matches_pin = target.exists() and cache.file_sha256(target) == place.pin
        if not matches_pin:
            _fetch_and_verify(place, scratch / "file")
            (scratch / "file").replace(target)
        stamp_file.write_text(stamp(target))
    return target


def pinned(place: Place) -> str:
    """Return the address for a run's saved settings, without any password or query.

    Without those secrets a resumed run may be unable to download the file. So the address gets
    `#sha256=` and the file's hash, and the file is also cached under that hash, where the resumed
    run finds it.
    """
    if not (place.is_http and place.has_secrets):
        return place.saved  # without secrets, and with any `#sha256=` that the user gave
    downloaded = _cached_file(place)
    if not downloaded.exists():
        return place.saved
    # As a string, a `Place` has no password or query.
    public = Place(f"{place}#sha256={place.pin or cache.file_sha256(downloaded)}")
    public_file = _cached_file(public)
    with cache.building(public_file.name):  # only for its lock
        if not public_file.exists():
            link_or_copy(downloaded, public_file)
    return public.typed  # the whole URL, with its hash


def _cached_file(place: Place) -> Path:
    """Return the cache's path for a URL, like `downloads/HASH.jsonl.gz`.

    HASH is the `#sha256=` pin, or else a hash of the URL. The suffixes are kept, since they tell
    the format. The rest of the file's name is dropped, since it may be illegal on this system.
    """
    host_and_path = str(place).partition("://")[2]  # `str` leaves out the password and query
    url_path = host_and_path.partition("/")[2]
    suffixes = _SUFFIXES.search(url_path)
    url_without_fragment = place.typed.partition("#")[0]  # `typed` keeps them
    stem = place.pin or cache.key(url_without_fragment)
    return cache.entry("downloads", stem + (suffixes[0] if suffixes else ""))


def _fetch_and_verify(place: Place, file: Path) -> None:
    """Download a URL into `file`, and refuse content that differs from its `#sha256=` pin."""
    log.info("Downloading %s", place)
    was_encoded = _fetch(place, file, decode=True)
    if not place.pin:
        return
    digest = cache.file_sha256(file)
    if digest == place.pin:
        return
    if was_encoded:
        # Some servers send a .gz file with `Content-Encoding: gzip`, so it was unpacked above. The
        # pin may be the hash of the packed file, so try again without unpacking.
        _fetch(place, file, decode=False)
        if cache.file_sha256(file) == place.pin:
            return
    raise UserError(
        f"{place} has SHA-256 {digest}, not {place.pin} as its address says. "
        f"If the file was meant to change, put in the new hash. {_GIVE_AGAIN}"
    )


class _Failure(NamedTuple):
    """Why one try of a download failed."""

    reason: str
    is_temporary: bool = True  # whether another try is worth making
    wait_seconds: float = 0.0  # that the server asks for


def _fetch(place: Place, file: Path, decode: bool) -> bool:
    """Download a URL into `file`, with retries. Return whether the server stated an encoding.

    With `decode`, a Content-Encoding like gzip is undone. Without it, the bytes are saved as sent.
    """
    import httpx  # slow to import

    pauses = list(RETRY_PAUSES)
    while True:
        try:
            # This only checks the URL, and raises ValueError if it is not valid.
            urllib.parse.urlsplit(place.typed)  # httpx would take a stray [ for part of the host
            with httpx.stream(
                "GET",
                place.typed,
                headers={"User-Agent": "steadygpt", "Accept-Encoding": "identity"},
                follow_redirects=True,
                timeout=TIMEOUT_SECONDS,
            ) as response:
                if response.status_code in _SUCCESS:
                    _save(response, place, file, decode)
                    return "Content-Encoding" in response.headers
            failure = _failure_of(response)
        except UserError:  # `_save` has refused the content, and a retry would not help
            raise
        except (httpx.InvalidURL, ValueError):
            failure = _Failure("it is not a valid URL", is_temporary=False)
        except httpx.RemoteProtocolError:
            failure = _Failure("the connection closed before the end")
        except (httpx.RequestError, ssl.SSLError, EOFError) as error:
            failure = _Failure(str(error) or type(error).__name__)

        tries_again = (
            failure.is_temporary and pauses and failure.wait_seconds <= LONGEST_PAUSE_SECONDS
        )
        if not tries_again:
            raise UserError(
                f"Could not download {place}: {failure.reason}. Check the address and your "
                f"connection, or fetch it yourself and name the local file. {_GIVE_AGAIN}"
            )
        time.sleep(max(pauses.pop(0), failure.wait_seconds))


def _failure_of(response: "httpx.Response") -> _Failure:
    """Describe an answer whose status is not success."""
    reason = f"HTTP {response.status_code} {response.reason_phrase}"
    is_temporary = response.is_server_error or response.status_code in _TRY_LATER
    retry_after = response.headers.get("Retry-After", "")
    if not retry_after.isdecimal():
        return _Failure(reason, is_temporary)
    wait_seconds = min(float(retry_after), _LONGEST_SHOWN_WAIT_SECONDS)
    reason += f", and the server asks for a wait of {display.seconds(wait_seconds)}"
    return _Failure(reason, is_temporary, wait_seconds)


def _save(response: "httpx.Response", place: Place, target: Path, decode: bool) -> None:
    """Write an answer's body to `target`. Refuse a web page, and a body that is too large."""
    media_type = response.headers.get("Content-Type", "").lower()
    if media_type.startswith(("text/html", "application/xhtml")):
        raise UserError(f"{place} {_WEB_PAGE}")

    stated_bytes = int(response.headers.get("Content-Length", 0))
    with target.open("w+b") as file, progress("Downloading", stated_bytes or None) as bar:
        blocks = response.iter_bytes() if decode else response.iter_raw()
        for block in blocks:
            bar.update(file.write(block))
            if max(stated_bytes, file.tell()) > MAX_BYTES:
                raise UserError(
                    f"{place} is over the limit of {display.size(MAX_BYTES)} for a download. "
                    "Fetch it yourself and pass the file as --data.path."
                )
        file.seek(0)
        head = file.read(_HEAD_BYTES)

    if not head:
        raise EOFError("the answer is empty")  # `_fetch` tries again
    # Trust a media type like text/plain. Under any other type, look for HTML in the content.
    if not media_type.startswith("text/") and HTML.match(head.decode(errors="ignore")):
        raise UserError(f"{place} {_WEB_PAGE}")
