"""Fetching a file from an http URL, once. `URL#sha256=HEX` pins its content."""

import logging
import re
import ssl
import time
import urllib.parse
from pathlib import Path
from typing import Any

from steadygpt.data import cache
from steadygpt.errors import UserError
from steadygpt.support import display
from steadygpt.support.display import progress
from steadygpt.support.files import link_or_copy, stamp
from steadygpt.support.places import Place

MAX_BYTES = 200 * 10**9
TIMEOUT_SECONDS = 30.0
RETRY_PAUSES = (0.5, 2.0)
LONGEST_PAUSE = 60.0  # that a server may ask for
HTML = re.compile(r"[\s\ufeff]*(<[?!][^>]*>\s*)*<(!doctype html|html|head|body)\b", re.IGNORECASE)

_WEB_PAGE = (
    "is a web page, not a text file. Use the link to the raw file, "
    "or save the page and pass that if you do want to train on HTML."
)
_GIVE_AGAIN = "A run saves no password or query, so if the address had one, give it again in full."

log = logging.getLogger(__name__)


def download(place: Place) -> Path:
    if place.typed.partition("#")[2] and not place.pin:
        raise UserError(
            f"The address of {place} has a # that pins nothing. To pin the content, end it in "
            "#sha256= and 64 hex digits. In a password, write # as %23."
        )
    target = _entry(place)
    record = target.with_name(f"{target.name}.size")

    def is_whole() -> bool:
        if not (target.exists() and target.stat().st_size and record.exists()):
            return False
        return record.read_text(errors="replace") == stamp(target)

    if is_whole():
        return target
    with cache.building(target.name) as scratch:
        if is_whole():
            return target
        # A copied cache has new times, and a pin can vouch for the file without the network.
        if not (target.exists() and cache.file_sha256(target) == place.pin):
            _fetch_and_verify(place, scratch / "file")
            (scratch / "file").replace(target)
        record.write_text(stamp(target))
    return target


def pinned(place: Place) -> str:
    """An address that has lost its secrets is pinned, so that it still finds its download."""
    if not (place.is_http and place.has_secrets and (file := _entry(place)).exists()):
        return place.saved
    public = Place(f"{place}#sha256={place.pin or cache.file_sha256(file)}")
    with cache.building(_entry(public).name):
        if not _entry(public).exists():
            link_or_copy(file, _entry(public))
    return public.typed


def _entry(place: Place) -> Path:
    """The suffixes tell the format. The rest of the name need not be legal on this system."""
    suffixes = re.search(r"(\.\w{1,8}){0,2}$", str(place).partition("://")[2].partition("/")[2])
    name = place.pin or cache.key(place.typed.partition("#")[0])
    return cache.entry("downloads", name + (suffixes[0] if suffixes else ""))


def _fetch_and_verify(place: Place, file: Path) -> None:
    log.info("Downloading %s", place)
    was_encoded = _fetch(place, file, decode=True)
    if not place.pin:
        return
    found = cache.file_sha256(file)
    if found != place.pin and was_encoded:  # some servers state a .gz file's gzip as an encoding
        _fetch(place, file, decode=False)
        if cache.file_sha256(file) == place.pin:
            return
    if found != place.pin:
        raise UserError(
            f"{place} has SHA-256 {found}, not {place.pin} as its address says. "
            f"If the file was meant to change, put in the new hash. {_GIVE_AGAIN}"
        )


def _fetch(place: Place, file: Path, decode: bool) -> bool:
    """With retries. Returns whether the server stated a content encoding."""
    import httpx  # slow to import

    pauses = list(RETRY_PAUSES)
    while True:
        is_transient, retry_after = True, 0.0
        try:
            urllib.parse.urlsplit(place.typed)  # httpx would take a stray [ for part of the host
            with httpx.stream(
                "GET",
                place.typed,
                headers={"User-Agent": "steadygpt", "Accept-Encoding": "identity"},
                follow_redirects=True,
                timeout=TIMEOUT_SECONDS,
            ) as response:
                if response.status_code in (200, 203):
                    _save(response, place, file, decode)
                    return "Content-Encoding" in response.headers
            reason = f"HTTP {response.status_code} {response.reason_phrase}"
            is_transient = response.is_server_error or response.status_code in (408, 429)
            if (seconds := response.headers.get("Retry-After", "")).isdecimal():
                retry_after = min(float(seconds), 1e9)
                reason += f", and the server asks for a wait of {display.seconds(retry_after)}"
        except UserError:
            raise
        except (httpx.InvalidURL, ValueError):
            reason, is_transient = "it is not a valid URL", False
        except httpx.RemoteProtocolError:
            reason = "the connection closed before the end"
        except (httpx.RequestError, ssl.SSLError, EOFError) as error:
            reason = str(error) or type(error).__name__
        if not (is_transient and pauses) or retry_after > LONGEST_PAUSE:
            raise UserError(
                f"Could not download {place}: {reason}. Check the address and your "
                f"connection, or fetch it yourself and name the local file. {_GIVE_AGAIN}"
            )
        time.sleep(max(pauses.pop(0), retry_after))


def _save(response: Any, place: Place, target: Path, decode: bool) -> None:
    media_type = response.headers.get("Content-Type", "").lower()
    if media_type.startswith(("text/html", "application/xhtml")):
        raise UserError(f"{place} {_WEB_PAGE}")
    size = int(response.headers.get("Content-Length", 0))
    with target.open("w+b") as file, progress("Downloading", size or None) as bar:
        for block in response.iter_bytes() if decode else response.iter_raw():
            bar.update(file.write(block))
            if max(size, file.tell()) > MAX_BYTES:
                raise UserError(
                    f"{place} is over the limit of {display.size(MAX_BYTES)} for a download. "
                    "Fetch it yourself and pass the file as --data.path."
                )
        file.seek(0)
        head = file.read(999)
    if not head:
        raise EOFError("the answer is empty")
    if not media_type.startswith("text/") and HTML.match(head.decode(errors="ignore")):
        raise UserError(f"{place} {_WEB_PAGE}")
