import gzip
import hashlib
import json
import ssl
import time
import zlib
from unittest import mock

import pytest

from steadygpt import UserError
from steadygpt.data.reading import download
from tests.helpers import corpus_of, text_of

BODY = b"The rope was good and the boat was dry.\n" * 20
PIN = "#sha256=" + hashlib.sha256(BODY).hexdigest()


def fetch(url):
    """The bytes that a run on this URL reads."""
    corpus = corpus_of(url)
    return (text_of(corpus, "train") + text_of(corpus, "val")).encode()


@pytest.fixture(autouse=True)
def quick(own_cache, monkeypatch):
    monkeypatch.setattr(download, "RETRY_PAUSES", (0, 0))


def test_a_pinned_url_is_fetched_once_and_again_only_if_damaged(serve, own_cache):
    url, requests = serve(lambda handler: handler.reply(BODY))
    for _ in range(2):
        assert BODY.decode().startswith(text_of(corpus_of(f"{url}/a.txt{PIN}"), "train"))
    assert len(requests) == 1
    (file,) = own_cache.glob("v1/downloads/*.txt")
    file.write_bytes(b"cut")
    assert fetch(f"{url}/a.txt{PIN}") == file.read_bytes() == BODY


def test_the_format_comes_from_the_url_and_its_secrets_stay_out_of_the_card(serve):
    body = gzip.compress(json.dumps({"text": BODY.decode()}).encode())
    url, requests = serve(lambda handler: handler.reply(body))
    corpus = corpus_of(url.replace("//", "//me:secret@") + "/my data.jsonl.gz?token=secret")
    assert text_of(corpus, "train").startswith("The rope")
    assert requests[0].headers["Authorization"] == "Basic bWU6c2VjcmV0"
    assert corpus.card.sources[0].name == f"{url}/my data.jsonl.gz"


def test_a_passing_failure_is_tried_again(serve):
    url, requests = serve(lambda handler: handler.reply(BODY, 503 if len(requests) < 3 else 200))
    assert fetch(f"{url}/a.txt") == BODY


@pytest.mark.parametrize(
    ("answer", "named", "tries"),
    [
        (lambda handler: handler.reply(b"other"), "has SHA-256", 1),
        (lambda handler: handler.reply(b"", 404), "404", 1),
        (lambda handler: handler.reply(BODY[:9], length=999), "closed before the end", 3),
        (lambda handler: handler.reply(BODY, length=10**15), "over the limit of 200.0 GB", 1),
        (lambda handler: handler.reply(BODY, kind="text/html"), "is a web page", 1),
        (lambda handler: time.sleep(1.5), "timed out", 3),
    ],
)
def test_a_failed_download_says_why_and_leaves_nothing(
    serve, own_cache, monkeypatch, answer, named, tries
):
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.3 if named == "timed out" else 30)
    url, requests = serve(answer)
    with pytest.raises(UserError, match=named):
        fetch(f"{url}/a.txt{PIN}")
    assert len(requests) == tries
    assert not [path for path in own_cache.rglob("*") if path.is_file() and path.stat().st_size]


@pytest.mark.parametrize(
    ("answer", "named"),
    [
        (lambda handler: handler.reply(BODY, 206), "206"),
        (lambda handler: handler.reply(b"\n<!DOCTYPE html><p>Log in", kind=""), "is a web page"),
        (lambda handler: handler.reply(b""), "is empty"),
        (lambda handler: handler.reply(b"", 429, **{"Retry-After": "3600"}), "wait of 60 min"),
    ],
)
def test_an_answer_that_is_not_the_file_is_refused_and_not_kept(serve, answer, named):
    is_mended = []
    url, _ = serve(lambda handler: handler.reply(BODY) if is_mended else answer(handler))
    with pytest.raises(UserError, match=named):
        fetch(f"{url}/a.txt")
    is_mended.append(True)
    assert fetch(f"{url}/a.txt") == BODY


def test_it_waits_as_long_as_the_server_asks(serve, monkeypatch):
    monkeypatch.setattr(download, "time", mock.Mock(wraps=time, sleep=(sleep := mock.Mock())))
    busy = {"Retry-After": "7"}
    url, requests = serve(
        lambda handler: handler.reply(BODY, 503 if len(requests) == 1 else 200, **busy)
    )
    fetch(f"{url}/a.txt")
    sleep.assert_called_once_with(7)


def test_a_tls_error_in_the_body_is_tried_again(serve):
    url, _ = serve(lambda handler: handler.reply(BODY))
    bodies = [ssl.SSLError("bad record"), iter([BODY])]
    with mock.patch("httpx.Response.iter_raw", side_effect=bodies):
        assert fetch(f"{url}/a.txt") == BODY


def test_odd_urls_and_a_login_across_a_redirect(serve):
    def answer(handler):
        if "moved" in handler.path:
            handler.reply(b"", 302, Location="/a.txt")
        else:
            handler.reply(BODY, 200 if handler.headers["Authorization"] else 401)

    url = serve(answer)[0].replace("//", "//me:secret@")
    for path in ("/moved", "/café.txt", "/a[.txt"):
        assert fetch(url + path) == BODY
    with pytest.raises(UserError, match="not a valid URL"):
        corpus_of("http://[127.0.0.1:1/a.txt")


@pytest.mark.parametrize("encoding, pack", [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_a_pin_is_of_the_file_however_the_server_sends_it(
    project, serve, own_cache, encoding, pack
):
    text = project.text.read_bytes()
    sent = pack(text)
    url, _ = serve(lambda request: request.reply(sent, **{"Content-Encoding": encoding}))
    pins = {"a.txt": text} | ({"a.txt.gz": sent} if encoding == "gzip" else {})
    cards = [
        project.steady("prepare", "--config", project.config, "--json", *more).json()[
            "tokens_sha256"
        ]
        for more in [
            (),
            *(
                (f"--data.path={url}/{k}#sha256={hashlib.sha256(v).hexdigest()}",)
                for k, v in pins.items()
            ),
        ]
    ]
    assert len(set(cards)) == 1
