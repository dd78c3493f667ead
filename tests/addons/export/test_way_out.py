"""From a run's last lines to the hub: the command, the card's header and `hf upload`."""

import hashlib
import re
import shlex
import shutil
from pathlib import Path

import gguf
import pytest
import torch
from huggingface_hub import ModelCard
from huggingface_hub.utils import filter_repo_objects, validate_repo_id

from tests.extending.test_research import mine  # noqa: F401
from tests.helpers import peer

CARD = "---\nlicense: other\nlicense_name: ferry\nlicense_link: LICENSE\nbase_model: a/b\n---\n"
NOT_KNOWN = "licence of its base is not known"


def header(folder):
    """The card's header as the hub's own library reads it, without what every card has."""
    stated = ModelCard.load(Path(folder, "README.md")).data.to_dict()
    assert (stated.pop("pipeline_tag"), stated.pop("tags")) == ("text-generation", ["steadygpt"])
    return stated


def tune(project, base, *more):
    project.fit("--model.init_from", base, "--trainer.max_steps=4", *more).ok()


@pytest.fixture
def on_the_hub(bases, serve_hub, own_cache):
    """The files of `ferry/tiny`, on a loopback server."""
    files = {file.name: file.read_bytes() for file in bases["gpt2"].iterdir()}
    files["README.md"] = CARD.encode()

    def answer(request):
        name = request.path.rpartition("/")[2]
        headers = {"X-Repo-Commit": "a" * 40, "ETag": hashlib.sha1(name.encode()).hexdigest()}
        if name not in files:
            request.reply(b"", 404, **{"X-Error-Code": "EntryNotFound"})
        elif request.command == "HEAD":
            request.reply(b"", length=len(files[name]), **headers)
        else:
            request.reply(files[name], **headers)

    serve_hub(answer)
    return files


@pytest.mark.slow_after_first
@pytest.mark.parametrize("flags", [[], ["--model.network=mine.ParallelGPT"]])
def test_the_closing_lines_have_an_export_command_that_works(project, mine, flags):  # noqa: F811
    said = project.fit("--trainer.max_steps=4", *flags).ok().out
    _, *arguments = shlex.split(re.search("^Export +(.*)", said, re.M)[1])
    assert NOT_KNOWN not in project.steady(*arguments).ok().out
    assert header("version_0_hf") == {"library_name": "transformers"}


@pytest.mark.slow
@pytest.mark.needs_addon("lora")
def test_the_header_has_the_hubs_model_and_its_licence_through_later_runs(project, on_the_hub):
    licence = {"license": "other", "license_name": "ferry"}
    licence["license_link"] = "https://huggingface.co/ferry/tiny/blob/main/LICENSE"
    whole = {"library_name": "transformers", "base_model": "ferry/tiny"} | licence

    def exported(model, format, output):
        said = project.steady("export", model, "--format", format, "--output", output).ok().out
        assert NOT_KNOWN not in said
        return output

    tune(project, "ferry/tiny", "--model.lora_rank=2")
    assert header(exported("ferry/tiny", "hf", "converted")) == whole
    assert header(exported(project.run(), "peft", "adapter")) == whole | {"library_name": "peft"}
    fields = gguf.GGUFReader(exported(project.run(), "gguf", "a.gguf")).fields
    assert fields[gguf.Keys.General.LICENSE_NAME].contents() == "ferry"
    assert fields["general.base_model.0.repo_url"].contents().endswith("/ferry/tiny")

    shutil.rmtree("hub")
    on_the_hub.clear()
    assert header(exported(project.run(), "hf", "first")) == whole
    for number, base in enumerate([project.run(), "first"], start=1):
        tune(project, base, "--model.lora_rank=2")
        assert header(exported(project.run(number), "hf", f"hf{number}")) == whole
        adapter = exported(project.run(number), "peft", f"peft{number}")
        assert header(adapter) == {"library_name": "peft"} | licence  # it does not fit ferry/tiny


@pytest.mark.slow
def test_a_run_without_a_note_names_only_a_base_that_is_in_the_hubs_cache(project, on_the_hub):
    tune(project, "ferry/tiny")
    saved = torch.load(project.last, weights_only=True)
    del saved["steadygpt"]["request"]["origin"]
    torch.save(saved, "a.ckpt")
    project.steady("export", "a.ckpt", "--format=hf", "--output=cached").ok()
    assert header("cached")["base_model"] == "ferry/tiny"
    shutil.rmtree("hub")
    assert NOT_KNOWN in project.steady("export", "a.ckpt", "--format=hf", "--output=gone").ok().out
    assert header("gone") == {"library_name": "transformers"}


@pytest.mark.slow
def test_a_local_base_gives_its_licence_and_not_its_name_once_it_is_gone(project, bases):
    Path(shutil.copytree(bases["gpt2"], "models/tiny"), "README.md").write_text(CARD)
    tune(project, "models/tiny")
    shutil.rmtree("models")
    project.steady("export", project.run(), "--format=hf", "--output=out").ok()
    expected = {"library_name": "transformers", "license": "other", "license_name": "ferry"}
    assert header("out") == expected


@pytest.mark.parametrize(
    ("card", "licence"),
    [
        ("\ufeff\r\n---\r\nlicense: mit\r\n---\r\n", {"license": "mit"}),
        ("---\nlicense:\n- mit\n- gemma\n---", {"license": ["mit", "gemma"]}),
        (
            "---\nlicense: other\nlicense_link: https://me:pw@host.test/l?token=pw\n---",
            {"license": "other", "license_link": "https://host.test/l"},
        ),
        ("---\nlicense: other\nlicense_link: /home/me/LICENSE\n---", {"license": "other"}),
        ("---\nlicense: /home/me/LICENSE\n---", {}),
        ("---\nlicense: [\n---", {}),
        ("It is under the\nlicense: mit", {}),
    ],
)
def test_a_licence_is_copied_without_paths_and_secrets_and_never_guessed(
    steady, bases, card, licence
):
    Path(shutil.copytree(bases["gpt2"], "base"), "README.md").write_bytes(card.encode())
    said = steady("export", "base", "--format=hf", "--output=out").ok().out
    assert header("out") == {"library_name": "transformers"} | licence
    assert (NOT_KNOWN in said) == (not licence)


def upload_options(said):
    """The printed command, as the program `hf` parses it. It is not run."""
    program, name, *arguments = shlex.split(re.search("run: (hf upload .*)", said)[1])
    assert program == "hf"
    app = peer("huggingface_hub.cli.hf").app
    _, command, _ = app.resolve_command(app.context_class(app), [name])
    return command.make_context(name, arguments).params


@pytest.mark.parametrize(
    ("format", "output"),
    [("hf", "my_model"), ("hf", "-my módel -- [2]."), ("hf", "模型"), ("gguf", "in/a b.gguf")],
)
def test_the_upload_is_private_and_hf_takes_its_arguments(steady, trained, format, output):
    said = steady("export", trained("llama"), "--format", format, f"--output={output}").ok().out
    options = upload_options(said)
    assert options["private"] is True
    assert Path(options["local_path"]).samefile(output)
    validate_repo_id(options["repo_id"])


def test_the_upload_leaves_out_the_users_other_files(steady, trained):
    export = "export", trained("llama"), "--format=hf", "--output=out", "--overwrite"
    steady(*export).ok()
    exported = {file.name for file in Path("out").iterdir()}
    Path("out/notes.txt").write_text("Not for the hub.")
    patterns = list(upload_options(steady(*export).ok().out)["include"])
    assert set(filter_repo_objects([*exported, "notes.txt"], allow_patterns=patterns)) == exported
