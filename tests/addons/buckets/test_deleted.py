"""With the add-on's folder deleted, a storage's URL is refused, and http still works."""

import functools
import http.server
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import steadygpt

REFUSAL = "needs the add-on buckets: put back the folder src/steadygpt/addons/buckets."


@pytest.fixture
def without_buckets(tmp_path):
    source = tmp_path / "copy"
    package = Path(steadygpt.__file__).parent
    shutil.copytree(package, source / "steadygpt", ignore=shutil.ignore_patterns("buckets"))

    def run(*arguments):
        command = [sys.executable, "-m", "steadygpt", *map(str, arguments)]
        environment = os.environ | {"PYTHONPATH": str(source)}
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return run


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["data.path", "trainer.default_root_dir", "model.init_from"])
def test_a_storages_url_is_refused(project, without_buckets, setting):
    result = without_buckets("fit", "--config", project.config, f"--{setting}=memory://bucket/a")
    assert result.returncode == 2 and f"memory://bucket/a {REFUSAL}" in result.stderr
    assert not project.run().exists()


@pytest.mark.slow
def test_text_is_still_downloaded(project, without_buckets):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=project.text.parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{project.text.name}"
        result = without_buckets("prepare", "--config", project.config, f"--data.path={url}")
        server.shutdown()
    assert result.returncode == 0, result.stderr
