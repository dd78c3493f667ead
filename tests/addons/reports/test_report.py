"""What a run records of its time, and what `report` makes of it."""

import json
import re
import shutil
import time
from html.parser import HTMLParser

import pytest

from steadygpt import GPTModule
from steadygpt.data import preparing
from steadygpt.support.timing import CATEGORIES, Clock
from steadygpt.training.text.datasets import TrainingWindows
from tests.helpers import during_step, without_plots
from tests.support.run_state import differences


@pytest.fixture
def delay(monkeypatch):
    """Make a function seem to take long, by putting the stopwatch's clock forward."""
    added = []
    monkeypatch.setattr(Clock, "mark", lambda self: time.perf_counter() + sum(added))

    def plant(owner, name, seconds, when=lambda *arguments: True):
        stock = getattr(owner, name)

        def slow(*arguments):
            added.append(seconds if when(*arguments) else 0)
            return stock(*arguments)

        monkeypatch.setattr(owner, name, slow)

    return plant


def explained(project, version=0):
    with without_plots():
        return project.steady("report", project.run(version), "--json").json()["runs"][0]


@pytest.mark.slow
def test_a_cold_cache_is_named(project, delay, own_cache):
    delay(preparing, "_encode", 100)
    project.fit().ok()
    project.fit().ok()
    cold, warm = explained(project, 0), explained(project, 1)
    assert cold["first_epoch_cause"] == "tokenizing" and "cold cache" in cold["explanation"]
    assert cold["seconds"]["tokenizing"] > 100 > warm["seconds"]["tokenizing"]


def test_a_slow_loader_is_named(project, delay):
    delay(TrainingWindows, "__getitems__", 10, lambda windows, indices: len(indices) == 3)
    project.fit().ok()
    found = explained(project)
    assert found["steady_state_cause"] == "data" and "data.num_workers" in found["explanation"]
    assert found["first_epoch_cause"] != "data"  # it is as slow in every epoch


def test_a_loader_that_is_slow_at_first_is_named(project, delay):
    delay(
        TrainingWindows,
        "__getitems__",
        20,
        lambda _, indices: 0 < getattr(indices, "position", 0) < 50,
    )
    project.fit().ok()
    assert explained(project)["first_epoch_cause"] == "data"


def test_compiling_is_named(project, delay, monkeypatch):
    """The compiler works at the first call, so that is where the stand-in takes its time."""
    calls = []
    monkeypatch.setattr("steadygpt.training.devices.fast_paths.obstacle", lambda device: None)
    monkeypatch.setattr("torch.compile", lambda function, dynamic: function)
    delay(GPTModule, "loss", 100, lambda *arguments: not calls.append(1) and len(calls) == 1)
    project.fit("--model.compile", "true").ok()
    found = explained(project)
    assert found["first_epoch_cause"] == "compiling" and found["seconds"]["first_step"] < 100


@pytest.mark.needs_addon("verdict")
def test_every_moment_is_in_one_category_and_one_epoch(project, monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr(Clock, "mark", lambda self: next(ticks))
    project.fit().ok()
    (launch,) = json.loads((project.run() / "timing.json").read_text())["launches"]
    assert [(e["number"], e["steps"]) for e in launch["epochs"]] == [(1, 10), (2, 9), (3, 5)]
    totals = explained(project)["seconds"]
    assert sum(totals.values()) == next(ticks) - 1
    assert {name for name in CATEGORIES if not totals[name]} == {"compiling"}
    assert launch["step_seconds"]["samples"] == 23  # the first is not of the steady state


@pytest.mark.slow
def test_a_live_an_interrupted_and_a_resumed_run(project):
    live = []
    with during_step(2, lambda _: live.append(project.steady("report", project.run()))):
        project.interrupt(10)
    assert "running at step 0" in live[0].ok().out
    assert "interrupted at step 10" in project.steady("report", project.run()).ok().out
    project.resume().ok()
    launches = json.loads((project.run() / "timing.json").read_text())["launches"]
    assert [launch["first_step"] for launch in launches] == [0, 10]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_runs_overlay_in_one_page_in_which_text_stays_text(project, unbroken, tmp_path):
    hostile = "<script>alert(1)</script> **$x^$**"
    project.fit("--sample.prompt", hostile).ok()
    mailed = shutil.copytree(project.run(), tmp_path / "<b>$_$", ignore=lambda *_: ["checkpoints"])
    project.steady("report", mailed, unbroken.run()).ok()
    page = Page(mailed / "report.html")
    assert hostile in page.text and "<b>$_$" in page.text and "b" not in page.tags
    assert not page.sources and "<script>alert" not in (mailed / "report.html").read_text("utf-8")
    assert all(png.read_bytes().startswith(b"\x89PNG") for png in mailed.glob("*.png"))
    assert len(list(mailed.glob("*.png"))) == 4


@pytest.mark.slow
def test_several_runs_are_ranked_with_what_sets_them_apart(project):
    for rate in (0.002, 0.02):
        project.fit("--model.peak_lr", rate).ok()
    runs = project.run(0), project.run(1)
    headings, best, worst = project.steady("report", *runs).ok().out.splitlines()[:3]
    assert headings.endswith("model.peak_lr")
    assert (best.split()[::3], worst.split()[::3]) == (["B", "0.02"], ["A", "0.002"])
    project.steady("compare", *runs, runs[0]).refused("report ranks")


@pytest.mark.slow
def test_a_ranking_over_different_validation_texts_says_so(project, unbroken):
    project.fit().ok()
    project.fit("--data.val_fraction", 0.2).ok()
    for run, warned in ((project.run(0), False), (project.run(1), True)):
        assert ("may not" in project.steady("report", run, unbroken.run()).ok().out) == warned
        assert ("may not compare" in Page(run / "report.html").text) == warned


def test_a_run_that_logged_nothing_still_has_a_report(project):
    project.fit("--trainer.logger", "false", "--trainer.max_steps", 1, "--model.warmup", 0).ok()
    assert "no step after the first" in project.steady("report", project.run()).ok().out


@pytest.mark.slow
def test_another_logger_and_a_profiler_break_neither_resume_nor_report(project, unbroken, caplog):
    logger = {"class_path": "CSVLogger", "init_args": {"save_dir": "csv"}}
    project.interrupt(10, "--trainer.logger", json.dumps(logger), "--trainer.profiler", "simple")
    project.resume().ok()
    assert differences(project.run(), unbroken.run()) == []
    assert all("val_loss" in file.read_text() for file in project.folder.glob("csv/*/*/*.csv"))
    assert len(list(project.folder.glob("csv/*/*/*.csv"))) == 2
    assert "FIT Profiler Report" in caplog.text
    assert explained(project)["seconds"]["forward"] > 0


@pytest.mark.slow
def test_a_folder_stands_for_its_runs(project, steady):
    steady("report", project.folder).refused("no run.json", "version_0")
    project.fit("--name=one").ok()
    project.fit().ok()
    for folder in (".", "lightning_logs"):
        with without_plots():
            found = steady("report", folder, "--json").json()["runs"]
        assert [run["run"] for run in found] == [
            "one",
            str(project.run(1).relative_to(project.folder)),
        ]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["report.html", "loss.png"])
def test_a_report_replaces_only_its_own_files(steady, unbroken, tmp_path, name):
    command = "report", unbroken.run(), "--output", tmp_path
    (tmp_path / name).write_text("mine")
    steady(*command).refused(name, "--output")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]
    (tmp_path / name).unlink()
    steady(*command).ok()
    (tmp_path / name).unlink()  # as if it had been killed before it wrote that
    steady(*command).ok()


def x_titles_of_loss_charts(project, *versions):
    with without_plots():
        project.steady("report", *map(project.run, versions), "--output=out").ok()
    page = (project.folder / "out/report.html").read_text("utf-8")
    charts = [json.loads(data) for data in re.findall(r"data-chart='(.*?)'", page)]
    return [chart["x_title"] for chart in charts if chart["y_title"].startswith("loss")]


@pytest.mark.slow
def test_the_loss_is_also_drawn_by_tokens_only_if_the_runs_steps_differ_in_size(project):
    for batch_size in (2, 2, 4):
        project.fit(f"--data.batch_size={batch_size}").ok()
    assert x_titles_of_loss_charts(project, 0) == ["step"]
    assert x_titles_of_loss_charts(project, 0, 1) == ["step"]
    assert x_titles_of_loss_charts(project, 0, 2) == ["step", "tokens"]
