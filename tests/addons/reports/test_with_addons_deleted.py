"""Reports read the runs of add-ons that have since been deleted."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import steadygpt

DELETED = ("buckets", "budget", "recovery", "review", "verdict")


@pytest.mark.needs_addon("verdict")
@pytest.mark.slow
def test_a_run_with_a_verdict_and_recovery_is_still_reported(steady, unbroken, tmp_path):
    package = shutil.copytree(Path(steadygpt.__file__).parent, tmp_path / "src/steadygpt")
    for name in DELETED:
        shutil.rmtree(package / "addons" / name, ignore_errors=True)

    def output_without_them(*arguments):
        command = [sys.executable, "-m", "steadygpt", *map(str, arguments)]
        env = os.environ | {"PYTHONPATH": str(package.parent)}
        ended = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
        assert ended.returncode == 0, ended.stderr
        return " ".join(ended.stdout.split())

    run = shutil.copytree(unbroken.run(), tmp_path / "run")
    record = json.loads((run / "run.json").read_text())
    record["verdict"] = {"bits_per_byte": 3.0, "checked_bytes": 0}
    record["events"] = [{"step": 3, "action": "skipped", "reason": "the loss jumped"}]
    (run / "run.json").write_text(json.dumps(record))

    report = output_without_them("report", run)
    assert "needs the add-on verdict" in report and "skipped 1 update" in report
    assert "Nothing that they depend on" in output_without_them("compare", run, unbroken.run())
    assert "finished" in output_without_them("runs", run)
    as_json = json.loads(output_without_them("report", run, "--json"))["runs"][0]
    with_them = steady("report", run, "--json").json()["runs"][0]
    assert (as_json["verdict"], as_json["seconds"]) == (record["verdict"], with_them["seconds"])
