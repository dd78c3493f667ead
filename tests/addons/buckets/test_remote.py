"""Runs, models and text in remote storage: s3fs against moto's server, and fsspec's memory."""

import functools
import json
import secrets
import shutil
import signal
import time
from pathlib import Path

import pytest

import steadygpt
from steadygpt.addons.buckets import uploads
from steadygpt.support import locks
from tests.extending.test_own_trainer import parts, trainer
from tests.helpers import during_step, posix_only
from tests.runs.test_real_processes import at_step_six, start, wait_for_go
from tests.support.run_state import differences

RUN = "runs/lightning_logs/version_0"


def root_in(s3):
    return f"--trainer.default_root_dir={s3.url}/runs"


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def on_machine(host):
    import socket

    socket.gethostname, locks.LEASE_SECONDS = lambda: host, 3
    if host == "first":
        at_step_six(wait_for_go)


@posix_only
@pytest.mark.slow
def test_a_killed_run_goes_on_from_a_machine_with_an_empty_disk(
    project, unbroken, s3, own_cache, monkeypatch
):
    s3.files.put(str(project.text), f"{s3.bucket}/text.txt")
    fit = functools.partial(
        start, project, root_in(s3), f"--data.path={s3.url}/text.txt", "--auto_resume"
    )
    first = fit(setup=functools.partial(on_machine, "first"))
    assert first.wait_until(lambda: "waiting" in first.output)
    until(lambda: s3.files.exists(f"{s3.bucket}/{RUN}/checkpoints/last.ckpt"))
    monkeypatch.setenv("STEADYGPT_CACHE", str(own_cache.with_name("second")))
    second = fit(setup=functools.partial(on_machine, "second"))
    assert second.wait() == 2 and "Another process is writing" in second.output
    first.send(signal.SIGKILL)
    first.wait()
    shutil.rmtree(own_cache)
    second = fit(setup=functools.partial(on_machine, "second"))
    assert second.wait() == 0 and "from step 4" in second.output, second.output
    assert f"generate {s3.url}/{RUN} " in second.output
    assert differences(s3.download(RUN, Path("copy")), unbroken.run()) == []
    assert not list(Path("copy").rglob("*.partial")) and not Path("s3:").exists()
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert not [path for path in files if b"dummy-" in path.read_bytes()]


@pytest.mark.slow
def test_training_goes_on_while_the_server_is_away(project, unbroken, s3, caplog):
    def come_back(module):
        until(lambda: "will try again" in caplog.text)
        s3.start()

    with during_step(6, lambda module: s3.stop()), during_step(22, come_back):
        assert "Uploading works again" in project.fit(root_in(s3)).ok().err
    assert differences(s3.download(RUN, Path("copy")), unbroken.run()) == []


@pytest.mark.slow
def test_a_failed_upload_replaces_nothing_and_the_run_is_kept(
    project, unbroken, s3, monkeypatch, own_cache
):
    project.interrupt(6, root_in(s3))
    last = f"{s3.bucket}/{RUN}/checkpoints/last.ckpt"
    good, stock = s3.files.cat(last), type(s3.files)._put_file

    async def cut_short(self, source, target, **options):
        if not source.endswith(".ckpt"):
            return await stock(self, source, target, **options)
        await self._pipe_file(target, Path(source).read_bytes()[:99])
        raise ConnectionResetError

    with monkeypatch.context() as failing:
        failing.setattr(uploads, "SECONDS_TO_FINISH", 0.1)
        failing.setattr(type(s3.files), "_put_file", cut_short)
        type(s3.files).clear_instance_cache()
        result = project.fit(root_in(s3), "--auto_resume")
    assert result.status == 1 and "Resume it on this machine" in result.err
    assert s3.files.cat(last) == good
    type(s3.files).clear_instance_cache()
    for near_miss in (s3.url, f"{s3.url}/{RUN}/checkpoints"):
        project.steady("report", near_miss).refused("not a run folder")  # and it must undo nothing
    project.steady("report", f"{s3.url}/runs").ok()  # nor must this, which stands for its runs
    assert "has not been uploaded" in project.steady("cache", "--clear").ok().err
    assert "already finished" in project.fit(root_in(s3), "--auto_resume").ok().out
    assert differences(s3.download(RUN, Path("copy")), unbroken.run()) == []
    project.steady("cache", "--clear").ok()
    assert not list(own_cache.rglob("*.ckpt"))


@pytest.mark.slow
def test_every_command_takes_a_url(project, steady, unbroken, s3, own_cache):
    s3.files.put(f"{unbroken.run()}/", f"{s3.bucket}/{RUN}", recursive=True)
    run, sample = f"{s3.url}/{RUN}", ("--seed=1", "--max_new_tokens=9")
    assert steady("generate", run, *sample).ok() == steady("generate", unbroken.run(), *sample)
    assert len(list(own_cache.rglob("*.ckpt"))) == 1
    last = f"{run}/checkpoints/last.ckpt"
    assert steady("validate", "--ckpt_path", last, "--json").json()
    assert steady("compare", run, unbroken.run(), "--json").json()["differences"] == []
    assert run in steady("report", run).ok().out and Path("version_0_report/report.html").exists()
    steady("export", run, "--format=hf", f"--output={s3.url}/hf").refused("local path")
    steady("export", run, "--format=hf", "--output=hf").ok()
    s3.files.put("hf/", f"{s3.bucket}/hf", recursive=True)
    steady("evaluate", f"{s3.url}/hf", last, "--text", project.text).ok()
    project.fit(f"--model.init_from={run}", "--trainer.max_steps=4").ok()
    steady("fit", "--ckpt_path", last, "--branch", "--trainer.max_steps=26").ok()
    assert project.record(1)["parent"]["checkpoint"] == last
    steady("fit", f"--config={run}/config.yaml", "--ckpt_path", last, "--trainer.max_steps=26").ok()
    assert json.loads(s3.files.cat(f"{s3.bucket}/{RUN}/run.json"))["step"] == 26


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", ["texts", "texts/", "texts/**/*.txt"])
def test_remote_text_gives_the_same_tokens_and_follows_changes(project, s3, story, name):
    Path("texts/more").mkdir(parents=True)
    for number, file in enumerate(("b.txt", "é a.txt", "more/c.txt")):
        Path("texts", file).write_text(story[500 * number :][:500])

    def tokens(path):
        arguments = "--config", project.config, "--data.path", path, "--json"
        return project.steady("prepare", *arguments).json()["tokens_sha256"]

    for _ in range(2):
        s3.files.put("texts/", f"{s3.bucket}/texts", recursive=True)
        assert tokens(f"{s3.url}/{name}") == tokens("texts")
        Path("texts/b.txt").write_text(story[:500].upper())


def test_mistakes_with_urls(project, s3):
    root = "--trainer.default_root_dir"
    project.fit(root, "s3://no-such-bucket/runs").refused("s3://no-such-bucket/runs")
    project.fit(root, "nonsense://a/b").refused("nonsense")
    project.fit(f"--data.path={s3.url}/none.txt").refused("No file matches")
    project.steady("generate", f"{s3.url}/none").refused("no model at")
    for setting in (root, "--data.path", "--ckpt_path"):
        refusal = project.fit(setting, "ftp://me:hunter2@127.0.0.1/a").refused("password")
        assert "hunter2" not in refusal.err
    assert not s3.files.exists("no-such-bucket") and not project.run().exists()


@pytest.mark.slow
def test_other_storages_and_a_trainer_of_ones_own(project, unbroken, own_cache):
    root = f"memory://{secrets.token_hex(4)}"
    project.interrupt(6, f"--trainer.default_root_dir={root}")
    shutil.rmtree(own_cache)
    result = steadygpt.run(["fit", "--ckpt_path", f"{root}/lightning_logs/version_0"])
    assert differences(result.folder, unbroken.run()) == []

    trainer(**steadygpt.guarantees(f"{root}/own"), max_steps=4).fit(*parts(project))
    shutil.rmtree(own_cache)
    (again := trainer(**steadygpt.guarantees(f"{root}/own"))).fit(*parts(project), ckpt_path="last")
    assert again.ckpt_path and not Path("memory:").exists()
    project.fit(f"--trainer.default_root_dir={Path('here').absolute().as_uri()}").ok()
    assert Path("here/lightning_logs/version_0/run.json").exists()
