"""A name has one meaning or is refused, and only the hub's names go to the hub."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

import steadygpt
from steadygpt import UserError

SHORT = "--trainer.max_steps=4"
TWO = "has 2 meanings"


@pytest.fixture
def asked(serve_hub):
    """The requests that reach the hub, which here is a server that has nothing."""
    return serve_hub(lambda handler: handler.reply(b"", 404))


@pytest.fixture
def base(project):
    project.fit("--name=base", SHORT).ok()
    return project


def ways_to_say_it(refusal):
    return [shlex.split(line)[0] for line in refusal.err.splitlines() if line.startswith("  ")]


def taking_a_model(project, name):
    config = "--config", project.config
    yield "generate", name
    yield "chat", name, "--prompt=a"
    yield "evaluate", name, f"--text={project.text}"
    yield "export", name, "--format=hf", "--output=out"
    for command in ("fit", "prepare", "review", "sweep"):
        yield command, *config, f"--model.init_from={name}"
        yield command, *config, f"--data.tokenizer={name}"


def test_a_run_beside_its_export_is_refused_and_each_can_be_said(base, steady):
    steady("export", "base", "--format=hf", "--output=base").ok()
    steady("fit", "--ckpt_path=base", "--trainer.max_steps=8").ok()  # an export cannot be resumed
    for command in taking_a_model(base, "base"):
        refusal = steady(*command).refused(TWO)
    run, export = ways_to_say_it(refusal)
    assert Path(run).samefile(base.run()) and Path(export).samefile("base")
    scores = [steadygpt.load(each).score("The ferry") for each in (run, export, Path("base"))]
    assert scores[0] != scores[1] == scores[2]


@pytest.mark.parametrize("copy", ["base", "lightning_logs/backup", "lightning_logs/version_7"])
def test_a_run_beside_its_copy_is_refused(base, steady, copy):
    shutil.copytree(base.run(), copy)
    before = base.last.read_bytes()
    for command in (
        ("fit", "--ckpt_path=base", "--trainer.max_steps=8"),
        ("fit", "--ckpt_path=base", "--trainer.max_steps=8", "--auto_resume"),
        ("validate", "--ckpt_path=base"),
        ("generate", "base"),
        ("compare", "base", base.run()),
        ("report", "base"),
        ("runs", "base"),
    ):
        refusal = steady(*command).refused(TWO)
    assert {Path(way).resolve() for way in ways_to_say_it(refusal)} == {
        base.run(),
        Path(copy).resolve(),
    }
    assert Path(copy, "checkpoints/last.ckpt").read_bytes() == base.last.read_bytes() == before


def test_repeating_a_named_command_beside_a_copy_needs_the_folder(base):
    shutil.copytree(base.run(), base.run(1))
    again = "--name=base", "--auto_resume", "--trainer.max_steps=8"
    base.fit(*again).refused(TWO)
    base.fit(*again, "--ckpt_path", base.run()).ok()
    assert (base.record(0)["step"], base.record(1)["step"]) == (8, 4)


@pytest.mark.parametrize("name", ["best", "version_0"])
def test_the_names_that_every_run_has_can_have_two_meanings_too(base, steady, name):
    steady("export", name, "--format=hf", "--output", name).ok()
    steady("generate", name).refused(TWO, f"./{name}")


@pytest.mark.needs_addon("pretrained")
def test_a_run_that_has_a_bare_name_of_the_hub_is_refused(project, steady, asked):
    project.fit("--name=gpt2", SHORT).ok()
    steady("generate", "gpt2").refused(TWO, "openai-community/gpt2", "version_0")
    assert not asked


def test_a_folder_of_texts_or_a_link_is_no_second_meaning(base, steady):
    Path("base").mkdir()
    Path("base/a.txt").write_text("The ferry left at dawn.")
    Path("lightning_logs/latest").symlink_to("version_0")
    steady("generate", "base", "--max_new_tokens=1").ok()


def test_a_run_resumes_though_the_name_of_its_base_has_gained_a_meaning(base, steady):
    steady("export", "base", "--format=hf", "--output=start").ok()
    base.fit("--model.init_from=start", "--name=start", SHORT).ok()
    for start in ("start", "./start"):
        base.fit(f"--model.init_from={start}", "--name=start", "--auto_resume", SHORT).ok()
    assert not base.run(2).exists()


def test_each_name_in_the_list_finds_its_run(project, steady, asked):
    project.fit(SHORT).ok()
    project.fit("--name=second", "--trainer.max_steps=8").ok()
    for row in steady("runs", "--json").json():
        expected = steadygpt.load(row["folder"]).score("The ferry")
        for name in (row["name"], Path(row["folder"]).name):
            assert steadygpt.load(name).score("The ferry") == expected
    steady("generate", "version_0", "--max_new_tokens=1").ok()
    steady("compare", "version_0", "version_1").ok()
    project.fit("--ckpt_path=version_0", "--auto_resume", "--trainer.max_steps=6").ok()
    assert project.record(0)["step"] == 6 and not asked


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "typed, meant",
    [
        ("bsae", "base"),
        ("version0", "version_0"),
        ("lightning_log/version_0", "lightning_logs/version_0"),
        ("lightning_logs/verison_0", "lightning_logs/version_0"),
        ("modls/mine", "models/mine"),
        ("models/mien-", None),
        ("elsewhere/version_3", None),
        ("elsewhere/last.ckpt", None),
        ("secret-project", None),
    ],
)
def test_a_mistyped_name_gets_the_nearest_and_stays_here(base, steady, asked, typed, meant):
    shutil.copytree(base.run(), "models/mine")
    commands = list(taking_a_model(base, typed))
    commands += [("validate", "--ckpt_path", typed), ("compare", typed, "base"), ("runs", typed)]
    for command in commands:
        refusal = steady(*command).refused()
        assert not meant or re.search(f"Did you mean '?{meant}", refusal.err.replace("\\", "/"))
    with pytest.raises(UserError):
        _ = steadygpt.TextDataModule(base.text, tokenizer=typed, context_length=16).vocab_size
    assert not asked


@pytest.mark.parametrize("name", ["gpt2", "someone/some-model.v2"])
def test_a_name_of_the_hub_is_asked_for_there(steady, asked, name):
    steady("generate", name).refused("Hugging Face hub")
    assert any(name in request.path for request in asked)


def test_a_hub_that_refuses_access_is_not_called_offline(steady, serve_hub):
    serve_hub(lambda handler: handler.reply(b"", 403))
    refusal = steady("generate", "someone/some-model").refused("refuses access", "HF_TOKEN")
    assert "offline" not in refusal.err
