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

MAX_BYTES = 200 * 10**9
TIMEOUT_SECONDS = 30.0
RETRY_PAUSES = (0.5, 2.0)
LONGEST_PAUSE = 60.0  # that a server may ask for
HTML = re.compile(r"[\s\ufeff]*(<[?!][^>]*>\s*)*<(!doctype html|html|head|body)\b", re.IGNORECASE)

log = logging.getLogger(__name__)


def is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


def without_secrets(name: str) -> str:
    """A source's name for messages and records: no password, query or fragment from a URL."""
    if "://" not in name:
        return name
    scheme, _, rest = name.partition("://")
    host, slash, path = re.split("[?#]", rest)[0].partition("/")
    has_password = ":" in host.rpartition("@")[0]
    if not (is_url(name) or has_password or re.search(r"\?[^#]*\w=", rest)):
        return name  # in a storage's URL, a user or a question mark belongs to the address
    return f"{scheme.lower()}://{host.rpartition('@')[2]}{slash}{path}"


def download(url: str) -> Path:
    address, _, fragment = url.partition("#")
    pin = re.fullmatch("sha256=([0-9a-f]{64})", fragment.lower())
    if fragment and not pin:
        raise UserError(
            f"{without_secrets(url)} ends in #{fragment}. "
            "To pin the content, end it in #sha256= and 64 hex digits."
        )
    # The suffixes tell the format. The rest of the name need not be legal on this system.
    suffixes = re.search(
        r"(\.\w{1,8}){0,2}$", without_secrets(address).partition("://")[2].partition("/")[2]
    )
    name = (pin[1] if pin else cache.key(address)) + (suffixes[0] if suffixes else "")
    target, record = cache.entry("downloads", name), cache.entry("downloads", f"{name}.size")

    def is_whole() -> bool:
        has_text = target.exists() and target.stat().st_size > 0
        return has_text and record.exists() and record.read_text(errors="replace") == _stamp(target)

    if is_whole():
        return target
    with cache.building(name) as scratch:
        if is_whole():
            return target
        # A copied cache has new times, and a pin can vouch for the file without the network.
        if not (pin and target.exists() and cache.file_sha256(target) == pin[1]):
            log.info("Downloading %s", without_secrets(url))
            _fetch_with_retries(address, scratch / name)
            if pin and (found := cache.file_sha256(scratch / name)) != pin[1]:
                raise UserError(
                    f"{without_secrets(url)} has SHA-256 {found}, not {pin[1]} as data.path says. "
                    "If the file was meant to change, put the new hash in data.path."
                )
            (scratch / name).replace(target)
        record.write_text(_stamp(target))
    return target


def _stamp(path: Path) -> str:
    return f"{path.stat().st_size} {path.stat().st_mtime_ns}"


def _fetch_with_retries(url: str, target: Path) -> None:
    import httpx  # slow to import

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
                    return _save(response, without_secrets(url), target)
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
                f"Could not download {without_secrets(url)}: {reason}. Check the address and "
                "your connection, or fetch it yourself and name the local file."
            )
        time.sleep(pause)
    return None


def _asked_pause(retry_after: str) -> float:
    with suppress(ValueError, TypeError):
        if retry_after.strip().isdecimal():
            return min(float(retry_after), 1e9)
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    return 0.0


def _save(response: Any, name: str, target: Path) -> None:
    kind = response.headers.get("Content-Type", "").lower()
    page = UserError(
        f"{name} is a web page, not a text file. Use the link to the raw file, "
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
    raise UserError(
        f"{name} is over the limit of {display.size(MAX_BYTES)} for a download. "
        "Fetch it yourself and pass the file as --data.path."
    )


class NoSuchFile(UserError):
    """The repository or folder exists and has no such file."""


def is_fetched(name: str, filename: str) -> bool:
    from huggingface_hub import try_to_load_from_cache  # slow to import

    return isinstance(try_to_load_from_cache(name, filename), str)


def fetch(name: str, filename: str, remedy: str, retries: bool = True) -> Path:
    """One file of the repository `name`. What the hub has answered before is not asked again."""
    import huggingface_hub as hub  # slow to import
    from huggingface_hub import errors

    missing = NoSuchFile(f"{name} on the Hugging Face hub has no {filename}. {remedy}")
    try:
        if isinstance(cached := hub.try_to_load_from_cache(name, filename), str):
            return Path(cached)
        if cached is not None:
            raise missing
        if not retries:  # offline, the download itself would go on trying for 20 seconds
            with suppress(errors.RemoteEntryNotFoundError):
                hub.get_hf_file_metadata(hub.hf_hub_url(name, filename))
        return Path(hub.hf_hub_download(name, filename))
    except errors.HFValidationError:
        raise UserError(f"{name} is neither a path here nor a hub name. {remedy}") from None
    except (errors.RemoteEntryNotFoundError, NoSuchFile):
        raise missing from None
    except errors.GatedRepoError:
        reason = "it is gated, so accept its terms and set HF_TOKEN"
    except errors.RepositoryNotFoundError:
        reason = "there is no such public repository"
    except Exception:  # each version of the hub's HTTP client has its own errors
        reason = "you are offline, or the hub does not serve it"
    raise UserError(
        f"{name} is not a path here, and its {filename} could not be fetched from the "
        f"Hugging Face hub: {reason}. {remedy}"
    )
