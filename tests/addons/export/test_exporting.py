"""What an export may replace, what an adapter needs of its base, and what an export reveals."""

import json
import os
import shutil
from itertools import count
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from steadygpt.addons.export import destination
from tests.helpers import ROOT
from tests.support.tuning import CHATS, tuning


def contents(folder):
    files = (file for file in Path(folder).rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def write(folder, files):
    for name, content in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(content)


@pytest.fixture
def export(steady, tuned):
    def run(format, output, *more, model=None):
        return steady(
            "export", model or tuned("gpt2"), "--format", format, "--output", output, *more
        )

    return run


@pytest.mark.parametrize(("first", "then"), [("peft", "hf"), ("hf", "peft"), ("hf", "hf")])
def test_an_export_over_another_is_as_in_a_fresh_folder_and_loses_no_file(export, first, then):
    export(then, "fresh/out").ok()
    export(first, "out", "--dtype=bf16").ok()
    unrelated = {"notes.txt": b"mine", ".git/HEAD": b"main", "eval/config.json": b"{}"}
    in_the_way = {"chat_template.jinja": b"old", "tokenizer_config.json": b"edited"}
    in_the_way |= {"additional_chat_templates/tool_use.jinja": b"old", "added_tokens.json": b"{}"}
    write("out", unrelated | in_the_way)
    export(then, "out").refused("exists already", "--overwrite")
    assert "out.set_aside_1" in export(then, "out", "--overwrite").ok().err
    assert contents("out") == contents("fresh/out") | unrelated
    assert contents("out.set_aside_1") == in_the_way
    export(then, "out", "--overwrite").ok()
    assert sorted(os.listdir()) == ["fresh", "out", "out.set_aside_1"]


def test_a_model_that_we_did_not_write_is_set_aside(export, bases):
    shutil.copytree(bases["llama3"], "out")
    export("hf", "out", "--overwrite").ok()
    assert contents("out.set_aside_1") == contents(bases["llama3"])
    write(".", {"a.gguf": b"GGUF of another program"})
    export("gguf", "a.gguf").refused("exists already", "--overwrite")
    for _ in range(2):
        export("gguf", "a.gguf", "--overwrite").ok()
    assert [file.read_bytes() for file in Path().glob("a.gguf.*")] == [b"GGUF of another program"]


def test_a_gguf_file_that_was_made_from_an_export_is_set_aside(export):
    export("gguf", "a.gguf").ok()
    Path("a.gguf").write_bytes(derived := Path("a.gguf").read_bytes()[:-32] + bytes(range(32)))
    export("gguf", "a.gguf", "--overwrite").ok()
    assert Path("a.gguf.set_aside_1").read_bytes() == derived


def test_a_run_a_source_a_base_and_any_other_file_stay(project, export, bases):
    shutil.copytree(bases["gpt2"], "models/base")
    project.fit(*tuning("models/base", "--model.lora_rank=2", "--trainer.max_steps=2")).ok()
    shutil.copy(project.last, "copy")
    os.symlink("models/base", "link")
    before, run = contents("."), project.run()
    files = project.last, run / "config.yaml", "copy", project.text, "models/base/model.safetensors"
    for file in (*files, run / "checkpoints/good.ckpt"):
        export("gguf", file, "--overwrite", model=run).refused("another --output")
    for folder in (run, run / "checkpoints", "models/base", "link", "models", "."):
        export("hf", folder, "--overwrite", model=run).refused("another --output")
    export("hf", run, "--overwrite", model="models/base").refused("a run")
    export("hf", "link", "--overwrite", model="models/base").refused("the model itself")
    assert contents(".") == before


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_folder_is_replaced_whole_or_not_at_all(monkeypatch, is_killed):
    old, new = {"config.json": b"old", "a": b"old"}, {"config.json": b"new", "b": b"new"}
    mine, stock = {"notes": b"mine", "vocab.json": b"mine"}, Path.replace

    def put(files, target):
        with destination.scratch_beside(target, "out") as folder:
            write(folder, files)
            destination.put_folder(folder, target)

    for moves in range(9):
        target, calls = Path(f"{moves}/out").absolute(), count()
        put(old, target)
        write(target, mine)
        before = contents(target)

        def replace(*paths, moves=moves, calls=calls):
            if (call := next(calls)) == moves or (is_killed and call > moves):
                raise OSError
            return stock(*paths)

        with monkeypatch.context() as patch, pytest.raises(OSError):
            patch.setattr(Path, "replace", replace)
            put(new, target)
        assert contents(target) == before or (is_killed and not target.exists())
        put(new, target)
        assert contents(target).items() >= (new | {"notes": b"mine"}).items()
        assert "a" not in contents(target) and not (target / "vocab.json").exists()
        assert [file.read_bytes() for file in target.parent.rglob("vocab.json")] == [b"mine"]


@pytest.mark.slow
def test_an_adapter_needs_its_base_as_it_was(project, export, bases, monkeypatch):
    base = Path(shutil.copytree(bases["llama3"], "models/base")).absolute()
    project.fit(*tuning("models/base", "--model.lora_rank=2", "--averaging.last=0.7")).ok()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert "PeftModel" in export("peft", "good", model=project.run()).ok().out
    original, config = contents(base), json.loads((base / "config.json").read_text())

    def refused(why):
        export("peft", "out", model=project.run()).refused(why, "--format hf")
        assert os.listdir() == ["good"]
        write(base, original)

    weights = {name: each.clone() for name, each in load_file(base / "model.safetensors").items()}
    weights["model.embed_tokens.weight"][300, 0] += 1e-3
    save_file(weights, base / "model.safetensors")
    refused("has changed")
    (base / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    refused("has changed")
    shutil.rmtree(base.parent)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    refused("cannot be opened")
    export("peft", "back", model=project.run()).ok()
    shutil.rmtree(base)
    export("hf", "merged", model=project.run()).ok()


def test_a_stored_runs_adapter_is_held_against_its_base(export):
    shutil.copytree(ROOT / "tests/fixtures/v2", ".", dirs_exist_ok=True)
    assert "Export plain" in export("peft", "out", model="lora").ok().out
    saved = torch.load("plain/checkpoints/last.ckpt", weights_only=True)
    saved["state_dict"]["network.final_norm.weight"] += 0.01
    torch.save(saved, "plain/checkpoints/last.ckpt")
    export("peft", "again", model="lora").refused("has changed")


@pytest.mark.slow
def test_an_export_has_file_names_alone(project, export, bases, monkeypatch):
    shutil.copytree(bases["gpt2"], "home/nella/gpt2")
    shutil.copy(CHATS, "home/nella/chats.jsonl")
    Path("work").mkdir()
    monkeypatch.chdir("work")
    flags = "--data.path=../home/nella/chats.jsonl", "--model.lora_rank=2", "--trainer.max_steps=2"
    project.fit(*tuning("../home/nella/gpt2", *flags)).ok()
    for format in ("hf", "peft", "gguf"):
        export(format, format, model=project.run()).ok()
    export("hf", "converted", model="../home/nella/gpt2").ok()
    adapter = json.loads(Path("peft/adapter_config.json").read_text())
    assert adapter["base_model_name_or_path"] == "./gpt2"  # and not the hub's

    saved = torch.load(project.last, weights_only=True)
    settings = saved["steadygpt"]["settings"]
    settings["model"] |= {"init_from": "some-owner/a-model", "api_key": "nella"}
    settings["data"] |= {"val_path": ["nella/a.txt", "https://nella:pw@host.test/b.txt?k=nella"]}
    settings["data"] |= {"own": {"init_args": {"C:\\nella\\c": ("~/nella/d",)}}}
    torch.save(saved, "../a.ckpt")
    shutil.copytree(project.last.with_name("shards"), "../shards")
    export("hf", "nested", model="../a.ckpt").ok()
    card = Path("nested/README.md").read_text()
    for kept in ("some-owner/a-model", "chats.jsonl", "- a.txt", "https://host.test/b.txt"):
        assert kept in card
    for name, content in contents(".").items():
        assert b"nella" not in content and project.folder.name.encode() not in content, name
