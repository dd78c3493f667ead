"""`--model.init_from auto`, with tiny local models in place of the open ones."""

import pytest

from steadygpt.addons.budget import start
from steadygpt.addons.budget.start import Candidate
from tests.helpers import HINDI, ROOT, STORY, Project

AUTO = "--model.init_from=auto", "--budget=2e9", "--sample.max_new_tokens=0"


@pytest.fixture(scope="module")
def storyteller(tmp_path_factory, steady):
    project = Project(tmp_path_factory.mktemp("base"), steady)
    flags = "--model.optimizer=muon --model.emb_dim=32 --model.dropout=0 --data.batch_size=16 "
    flags += "--model.architecture=modern --trainer.max_steps=150 --trainer.val_check_interval=300"
    project.fit(f"--data.path={STORY}", *flags.split()).ok()
    steady("export", project.run(), "--format=hf", "--output", project.folder / "model").ok()
    return str(project.folder / "model")


@pytest.fixture(autouse=True)
def candidates(monkeypatch, storyteller, project, story):
    project.text.write_text(story[:3000])

    def fetch(name, *arguments, **options):
        if name != storyteller:
            raise start.hub.Unreachable("offline")

    listed = (storyteller, 2e4), ("someone/absent", 2e4), ("someone/huge", 1e7)
    monkeypatch.setattr(start, "CANDIDATES", [Candidate(*each, 5e6) for each in listed])
    monkeypatch.setattr(start.hub, "fetch", fetch)
    monkeypatch.setattr(start.hub, "is_fetched", lambda name, file: name == storyteller)


@pytest.mark.slow
def test_it_takes_the_model_that_knows_such_text_and_says_why(project, steady, storyteller):
    command = "fit", f"--data.path={project.text}", *AUTO, "--auto_resume"
    said = steady(*command).ok().err
    assert f"Starting from {storyteller}" in said and "too slow to tune" in said
    assert "Downloading someone/absent (5.0 MB)" in said and "Downloading someone/huge" not in said
    assert project.record()["config"]["model"]["init_from"] == storyteller
    again = steady(*command).ok()
    assert "already finished" in again.out and "Downloading" not in again.err


@pytest.mark.slow
def test_it_trains_from_scratch_on_text_that_no_model_knows(project, steady):
    project.text.write_text("".join(f"{n} {HINDI}" for n in range(40)), "utf-8")
    result = steady("fit", f"--data.path={project.text}", *AUTO).ok()
    assert "Starting from scratch" in result.err and "init_from auto" not in result.out
    assert project.record()["config"]["model"]["init_from"] is None


def test_a_second_draft_does_not_flatter_training_from_scratch(story):
    def counted(text):
        sample, rest = start._hold_out(text, 4)
        return start.kneser_ney_bits(rest, b"".join(sample)) / sum(map(len, sample))

    text = story.encode()
    assert counted(text + text[500:]) > 0.85 * counted(text)


@pytest.mark.parametrize("first", ["present", "absent"])
def test_a_fallback_is_weighed_only_if_no_other_model_is(
    project, steady, monkeypatch, storyteller, first
):
    names = [storyteller, "someone/absent"][:: 1 if first == "present" else -1]
    listed = [Candidate(names[0], 2e4, 5e6), Candidate(names[1], 2e4, 5e6, is_fallback=True)]
    monkeypatch.setattr(start, "CANDIDATES", listed)
    said = steady("fit", f"--data.path={project.text}", *AUTO).ok().err
    assert f"Starting from {storyteller}" in said
    assert ("someone/absent" in said) == (first == "absent")


@pytest.mark.slow
def test_a_model_whose_loading_and_saving_fill_the_budget_is_left_out(project, steady, monkeypatch):
    monkeypatch.setattr(start.Machine, "flops_per_second", lambda self, width: 1e15)
    monkeypatch.setattr(start.Machine, "memory", lambda self: 1e12)
    monkeypatch.setattr(start, "CANDIDATES", [Candidate("someone/large", 4e8, 8e8)])
    flags = "review", f"--data.path={project.text}", "--trainer.accelerator=cpu", AUTO[0]
    assert "too slow to tune" in steady(*flags, "--budget=90s").err
    assert "Downloading someone/large" in steady(*flags, "--budget=10m").err


@pytest.mark.slow
def test_only_a_run_that_asks_for_it_downloads(project, steady):
    result = steady("fit", f"--data.path={project.text}", *AUTO[1:]).ok()
    assert "Downloading" not in result.err


@pytest.mark.slow
def test_offline_with_nothing_cached_it_claims_no_comparison(project, steady, monkeypatch):
    monkeypatch.setattr(start, "CANDIDATES", [Candidate("someone/absent", 2e4, 5e6)])
    result = steady("fit", f"--data.path={project.text}", *AUTO).ok()
    assert "from scratch, since no pretrained model could be weighed" in result.err
    assert "do best" not in result.err and "Add text" not in result.out


def test_mistakes(project, steady):
    project.fit("--model.init_from=auto").refused("--budget 5m")
    steady("fit", f"--data.path={ROOT / 'configs/texts/ferry_chats.jsonl'}", *AUTO).refused("chats")
