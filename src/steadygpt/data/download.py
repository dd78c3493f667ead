"""Fetching a file once, from a URL or the Hugging Face hub. `URL#sha256=HEX` pins its content."""

import logging
import re
import ssl
import time
import urllib.parse
from contextlib import suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any

from steadygpt.data import cache
from steadygpt.errors import UserError
from steadygpt.support import display
from steadygpt.support.display import progress
from steadygpt.support.files import link_or_copy
from steadygpt.support.places import Place

MAX_BYTES = 200 * 10**9
TIMEOUT_SECONDS = 30.0
RETRY_PAUSES = (0.5, 2.0)
LONGEST_PAUSE = 60.0  # that a server may ask for
HTML = re.compile(r"[\s\ufeff]*(<[?!][^>]*>\s*)*<(!doctype html|html|head|body)\b", re.IGNORECASE)

_GIVE_AGAIN = "A run saves no password or query, so if the address had one, give it again in full."

log = logging.getLogger(__name__)


def download(place: Place) -> Path:
    address, _, fragment = place.typed.partition("#")
    if fragment and not place.pin:
        raise UserError(
            f"The address of {place} has a # that pins nothing. To pin the content, end it in "
            "#sha256= and 64 hex digits. In a password, write # as %23."
        )
    target = _entry(place)
    record = target.with_name(f"{target.name}.size")

    def is_whole() -> bool:
        has_text = target.exists() and target.stat().st_size > 0
        return has_text and record.exists() and record.read_text(errors="replace") == _stamp(target)

    if is_whole():
        return target
    with cache.building(target.name) as scratch:
        if is_whole():
            return target
        # A copied cache has new times, and a pin can vouch for the file without the network.
        if not (target.exists() and cache.file_sha256(target) == place.pin):
            log.info("Downloading %s", place)
            file = scratch / target.name
            encoding = _fetch_with_retries(Place(address), file)
            if encoding and cache.file_sha256(file) != place.pin:  # a server may call a .gz encoded
                file = _decoded(file, encoding, place)
            if place.pin and (found := cache.file_sha256(file)) != place.pin:
                raise UserError(
                    f"{place} has SHA-256 {found}, not {place.pin} as its address says. "
                    f"If the file was meant to change, put in the new hash. {_GIVE_AGAIN}"
                )
            file.replace(target)
        record.write_text(_stamp(target))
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


def _decoded(file: Path, encoding: str, place: Place) -> Path:
    """Some servers compress what they send, though they are asked not to."""
    import httpx

    with file.open("rb") as sent, (target := file.with_name("decoded")).open("wb") as decoded:
        blocks = iter(lambda: sent.read(1 << 16), b"")
        body = httpx.Response(200, headers={"Content-Encoding": encoding}, content=blocks)
        try:
            for block in body.iter_bytes():
                if decoded.write(block) and decoded.tell() > MAX_BYTES:
                    raise _too_large(place)
        except httpx.DecodingError as error:
            raise UserError(f"{place} arrived damaged ({error}). Try again.") from None
    return target


def _stamp(path: Path) -> str:
    return f"{path.stat().st_size} {path.stat().st_mtime_ns}"


def _fetch_with_retries(place: Place, target: Path) -> str | None:
    """Returns how the server has encoded the file, if it has."""
    import httpx  # slow to import

    url = place.typed
    for pause in (*RETRY_PAUSES, None):
        try:
            urllib.parse.urlsplit(url)  # httpx would take a stray [ for part of the host's name
            # With the system's certificates, which may hold a company's own.
            with httpx.stream(
                "GET",
                url,
                headers={"User-Agent": "steadygpt", "Accept-Encoding": "identity"},
                verify=ssl.create_default_context(),
                follow_redirects=True,
                timeout=TIMEOUT_SECONDS,
            ) as response:
                if (code := response.status_code) in (200, 203):
                    _save(response, place, target)
                    return response.headers.get("Content-Encoding")
            reason, may_pass = (
                f"HTTP {code} {response.reason_phrase}",
                code >= 500 or code in (408, 429),
            )
            if may_pass and pause is not None:
                pause = max(pause, _asked_pause(response.headers.get("Retry-After", "0")))
                if pause > LONGEST_PAUSE:
                    reason += f", and the server asks for a wait of {display.seconds(pause)}"
                    may_pass = False
        except UserError:
            raise
        except (httpx.InvalidURL, ValueError):
            reason, may_pass = "it is not a valid URL", False
        except httpx.RemoteProtocolError:
            reason, may_pass = "the connection closed before the end", True
        except (httpx.RequestError, ssl.SSLError, EOFError) as error:
            reason, may_pass = str(error) or type(error).__name__, True
        if pause is None or not may_pass:
            raise UserError(
                f"Could not download {place}: {reason}. Check the address and your "
                f"connection, or fetch it yourself and name the local file. {_GIVE_AGAIN}"
            )
        time.sleep(pause)
    return None


def _asked_pause(retry_after: str) -> float:
    with suppress(ValueError, TypeError):
        if retry_after.strip().isdecimal():
            return min(float(retry_after), 1e9)
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    return 0.0


def _save(response: Any, place: Place, target: Path) -> None:
    kind = response.headers.get("Content-Type", "").lower()
    page = UserError(
        f"{place} is a web page, not a text file. Use the link to the raw file, "
        "or save the page and pass that if you do want to train on HTML."
    )
    if kind.startswith(("text/html", "application/xhtml")):
        raise page
    announced, blocks = int(response.headers.get("Content-Length", 0)), response.iter_raw()
    with target.open("w+b") as file, progress("Downloading", announced or None) as bar:
        while max(announced, file.tell()) <= MAX_BYTES:
            if not (block := next(blocks, b"")):
                if not file.tell():
                    raise EOFError("the answer is empty")
                file.seek(0)
                if not kind.startswith("text/") and HTML.match(
                    file.read(999).decode(errors="ignore")
                ):
                    raise page
                return
            bar.update(file.write(block))
    raise _too_large(place)


def _too_large(place: Place) -> UserError:
    return UserError(
        f"{place} is over the limit of {display.size(MAX_BYTES)} for a download. "
        "Fetch it yourself and pass the file as --data.path."
    )
