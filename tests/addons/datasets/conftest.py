"""A hub on loopback that has one dataset, with the requests that the real one answers."""

import hashlib
import json
import re
import urllib.parse

import pytest

NAME = "ann/bread"
URL = f"hf://datasets/{NAME}"
_REQUEST = re.compile(
    r"(/api)?/datasets/(?P<name>[^/]+/[^/]+)"
    r"(/(?P<kind>revision|tree|resolve)/(?P<revision>[^/]+)(/(?P<path>.*))?)?"
)


class Hub:
    def __init__(self):
        self.commits = {}  # the files of each
        self.branches = {}
        self.fetched = []
        self.requests = []
        self.failure = None  # a status and an error code, with which every request is answered

    def push(self, files, branch="main"):
        files = {path: c if isinstance(c, bytes) else c.encode() for path, c in files.items()}
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = dict(sorted(files.items()))
        self.branches[branch] = commit
        return commit

    def answer(self, handler):
        request = _REQUEST.fullmatch(handler.path.partition("?")[0])
        if self.failure or not request or request["name"] != NAME:
            status, code = self.failure or (404, "RepoNotFound")
            return self._refuse(handler, status, code)
        revision = urllib.parse.unquote(request["revision"] or "main")
        commit = self.branches.get(revision, revision)
        if commit not in self.commits:
            return self._refuse(handler, 404, "RevisionNotFound")
        files = self.commits[commit]
        path = urllib.parse.unquote(request["path"] or "")
        if request["kind"] == "tree":
            entries = [
                {"type": "file", "path": name, "size": len(content), "oid": _etag(content)}
                for name, content in files.items()
            ]
            return handler.reply(json.dumps(entries).encode())
        if request["kind"] != "resolve":
            return handler.reply(json.dumps({"id": NAME, "sha": commit}).encode())
        if path not in files:
            return self._refuse(handler, 404, "EntryNotFound")
        headers = {"X-Repo-Commit": commit, "ETag": f'"{_etag(files[path])}"'}
        if handler.command == "HEAD":
            return handler.reply(b"", length=len(files[path]), **headers)
        self.fetched.append(path)
        return handler.reply(files[path], **headers)

    def _refuse(self, handler, status, code):
        handler.reply(b"", status, **{"X-Error-Code": code})


def _etag(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub(serve_hub, own_cache, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_dummy")
    hub = Hub()
    hub.requests = serve_hub(hub.answer)
    return hub
