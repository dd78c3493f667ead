import contextlib
import functools
import gc
import http.server
import io
import os
import sys
import threading
from pathlib import Path

import pytest
from hypothesis import settings

from steadygpt.support import startup

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models, and one test process for each core
startup.import_lightning()

import torch  # noqa: E402

from steadygpt import UserError, cli, seams  # noqa: E402
from steadygpt.training.devices.fast_paths import obstacle  # noqa: E402
from tests.helpers import ROOT, STORY, Project, Result, tokenizer_named, unavailable  # noqa: E402
from tests.skipping import FAILED_IMPORT, count_as_skipped, deleted_addons_in, skip_without  # noqa: E402

pytest_plugins = ["tests.support.trained", "tests.support.tuning"]  # their fixtures
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_ignore_collect(collection_path):
    """Leave out the tests of an add-on that has been deleted."""
    is_of_an_addon = (
        collection_path.parent == ROOT / "tests" / "addons" and collection_path.is_dir()
    )
    return True if is_of_an_addon and not seams.has_addon(collection_path.name) else None


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """Skip a file of one add-on's tests that imports from another add-on, which is gone."""
    report = yield
    if report.failed and collector.path.is_relative_to(ROOT / "tests" / "addons"):
        count_as_skipped(report, deleted_addons_in(report.longreprtext, FAILED_IMPORT))
    return report


def pytest_runtest_setup(item):
    for marker in item.iter_markers("needs_addon"):
        skip_without(*marker.args)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Count a test as skipped if it failed on the refusal for an add-on that is really gone.

    `steady` skips by itself. This is for calls from Python, and for commands in other processes.
    """
    report = yield
    if report.failed and call.excinfo:
        count_as_skipped(report, deleted_addons_in(str(call.excinfo.value)))
    return report


def pytest_itemcollected(item):
    """In a quick run, DDP stands for the other overlays, and a first case for its costly others."""
    if not hasattr(item, "callspec"):
        return
    is_later = item.get_closest_marker("slow_after_first") and any(item.callspec.indices.values())
    if is_later or item.callspec.params.get("overlay") in ("zero", "fsdp"):
        item.add_marker("slow")


def pytest_collection_finish():
    """Most of a tiny run's time would go on collecting garbage among the libraries' objects."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory):
    os.environ["STEADYGPT_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["STEADYGPT_CODE"] = str(tmp_path_factory.mktemp("code"))


@pytest.fixture(scope="session", autouse=True)
def no_time_for_the_verdict():
    """A tiny run in this process has no start-up for a verdict to hide in."""
    if seams.has_addon("verdict"):
        from steadygpt.addons.verdict import judging

        judging.SHORTEST_RUN = 0


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
    sys.modules.pop("mine", None)  # several tests write a file of that name


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STEADYGPT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def steady():
    """Run a command in this process. Skip the test if it needs an add-on that is gone."""

    def run(*arguments):
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            try:
                status = cli.run([str(argument) for argument in arguments])
            except SystemExit as ending:  # --help and --print_config
                status = ending.code
        if status:
            skip_without(*deleted_addons_in(err.getvalue()))
        return Result(status, out.getvalue(), err.getvalue())

    return run


@pytest.fixture
def project(tmp_path, steady):
    return Project(tmp_path, steady)


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory, steady, session_cache):
    """A finished run of the tiny config. Tests only read it."""
    project = Project(tmp_path_factory.mktemp("unbroken"), steady)
    project.fit().ok()
    return project


@pytest.fixture(scope="session")
def story():
    return STORY.read_text(encoding="utf-8")


@pytest.fixture(scope="session")
def verdict():
    folder = Path(os.environ.get("STEADYGPT_REFERENCE_TEXTS", ROOT.parent / "shared" / "data"))
    if not (folder / "the-verdict.txt").is_file():
        unavailable("the-verdict.txt is not in the folder that STEADYGPT_REFERENCE_TEXTS names")
    return folder / "the-verdict.txt"


@pytest.fixture(scope="session")
def gpt2_tokenizer():
    skip_without("pretrained")
    try:
        return tokenizer_named("openai-community/gpt2")
    except UserError:
        unavailable("the Hugging Face hub cannot be reached")


@pytest.fixture
def time_for_the_verdict(monkeypatch):
    """Let the verdict measure all its parts, however short the run is."""
    if seams.has_addon("verdict"):
        monkeypatch.setattr("steadygpt.addons.verdict.judging.SHORTEST_RUN", 1e4)


@pytest.fixture
def compiler():
    if reason := obstacle(torch.device("cpu")):
        unavailable(reason)


@pytest.fixture
def serve(monkeypatch):
    """Start a loopback server that calls `answer(handler)`. Returns its URL and the requests."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    servers = []

    def start(answer):
        requests = []

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                requests.append(self)
                answer(self)

            def reply(self, body, status=200, length=None, kind="text/plain", **headers):
                self.send_response(status)
                for name, value in (headers | ({"Content-Type": kind} if kind else {})).items():
                    self.send_header(name, value)
                self.send_header("Content-Length", str(length or len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *arguments):
                pass

        servers.append(server := http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=functools.partial(server.serve_forever, 0.01), daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}", requests

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def serve_hub(serve, monkeypatch):
    """Like `serve`, with the server in the hub's place. Returns the requests alone."""
    from huggingface_hub import constants

    def start(answer):
        url, requests = serve(answer)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setenv("HF_ENDPOINT", url)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("hub").absolute()))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(
            http.server.BaseHTTPRequestHandler, "do_HEAD", lambda h: h.do_GET(), raising=False
        )
        return requests

    return start


@pytest.fixture
def s3(monkeypatch, own_cache):
    from tests.support.s3 import S3Server

    server = S3Server()
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    server.connect()
    yield server
    server.stop()
