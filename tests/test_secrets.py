"""A secret in a setting reaches no file and no message."""

import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

import steadygpt
from steadygpt.support.places import Place, redacted, scrubbed
from tests.helpers import COMMANDS, without_plots

MARK = "hunter2"
SHORT = ("--trainer.max_steps=4", "--sample.max_new_tokens=0")


class KeyedLogger(CSVLogger):
    def __init__(self, save_dir: str = "logs", api_key: str = ""):
        super().__init__(save_dir)
        assert api_key == MARK


@pytest.fixture
def site(serve, project, unbroken, own_cache):
    """The address of a server that wants the secret, as a password or in the query."""
    served = {"text.txt": project.text, "m.ckpt": unbroken.last, "tiny.yaml": project.config}
    served["other.txt"] = Path("other.txt")
    served["other.txt"].write_text("Quite another text, for validation alone. It shares nothing.")

    def answer(request):
        name = request.path.partition("?")[0].lstrip("/")
        is_allowed = MARK in request.path or request.headers.get("Authorization")
        if name in served and is_allowed:
            request.reply(served[name].read_bytes())
        else:
            request.reply(b"no", 403)

    return serve(answer)[0]


def leaks(results):
    found = [text for result in results for text in (result.out, result.err) if MARK in text]
    for path in Path().rglob("*"):
        if MARK in str(path) or (path.is_file() and MARK.encode() in path.read_bytes()):
            found.append(path)
    return found


def commands(url, project, run):
    """Each command, with `url(name)` in each setting that takes a place."""
    config, text, model = ("--config", project.config), url("text.txt"), url("m.ckpt")
    data = (
        *config,
        f"--data.path={text}",
        f"--data.val_path=[{url('other.txt')!r}]",
        f"--data.tokenizer={model}",
    )
    yield "fit", *data, *SHORT, "--auto_resume"
    yield "fit", *data, "--trainer.max_steps=5", "--auto_resume"
    yield "fit", *data, "--print_config"
    yield "fit", *config, *SHORT, f"--model.init_from={model}"
    yield "fit", f"--config={url('tiny.yaml')}", *SHORT
    yield "fit", *config, f"--data.path={url('gone.txt')}", f"--data.path={text}#oops"
    yield "fit", *config, *SHORT, f"--trainer.default_root_dir={url('runs')}"
    yield "fit", *config, f"--model.n_layers={text}"
    yield "fit", *config, text
    yield (
        "fit",
        f"--ckpt_path={model}",
        "--branch",
        "--trainer.max_steps=25",
        "--trainer.default_root_dir=.",
    )
    for name in ("validate", "test", "predict"):
        yield name, f"--ckpt_path={model}"
    yield "predict", f"--ckpt_path={run}", f"--output={text}"
    for name in ("prepare", "review"):
        yield name, *data
        yield name, *data, "--json"
    yield "review", f"--plan={url('tiny.yaml')}"
    yield "bench", f"--config={url('tiny.yaml')}", "--json"
    yield "generate", model, "--max_new_tokens=1"
    yield "generate", run, f"--prompt_file={text}"
    yield "chat", model, "--prompt=a"
    yield "evaluate", model, f"--text={text}"
    yield "evaluate", model, run, f"--text={text}", "--json"
    yield "evaluate", run, f"--tasks={url('').partition('?')[0]}task.yaml"
    yield "export", model, "--format=hf", "--output=exported"
    yield "export", run, "--format=gguf", f"--output={text}"
    for name in ("compare", "report"):
        yield name, url("run"), run
    yield "cost", "matmul", "--size=8", f"--bench={text}"
    yield "sweep", *config, "--vary", f"model.init_from={url('gone.ckpt')},null"
    for name in ("cache", "completion", "runs"):
        yield name, text


@pytest.mark.slow
@pytest.mark.needs_addon("review")
@pytest.mark.parametrize("form", ["query", "password", "signed", "slash"])
def test_no_command_lets_a_secret_out(project, steady, unbroken, site, form):
    forms = {
        "query": f"{site}/{{}}?token={MARK}&a=b",
        "password": site.replace("//", f"//me:{MARK}@") + "/{}",
        "signed": f"memory://bucket/{{}}?X-Amz-Signature={MARK}",
        "slash": f"memory://AKIA:ab/{MARK}+c@bucket/{{}}",
    }
    listed = list(commands(forms[form].format, project, unbroken.run()))
    assert {command[0] for command in listed} == {*COMMANDS}
    with mock.patch("steadygpt.addons.review.device_bench.SIZES", (8,)):
        results = [steady(*command) for command in listed]
    if form in ("query", "password"):
        for result in results[:5]:
            result.ok()
        assert "from step 4" in results[1].out
        with without_plots():
            results.append(steady("report", project.run(0), project.run(1)).ok())
        for version in (0, 1):
            results.append(
                steady("export", project.run(version), "--format=hf", f"--output={version}").ok()
            )
    assert leaks(results) == []
    assert not [result for result in results if "Traceback" in result.err]


@pytest.mark.slow
def test_resuming_takes_the_cache_or_asks_again(project, site, own_cache):
    path = f"--data.path={site}/text.txt?token={MARK}"
    project.interrupt(3, path)
    project.resume("--trainer.max_steps=4").ok()
    shutil.rmtree(own_cache)
    project.resume("--trainer.max_steps=5").refused("403", "give it again")
    result = project.resume("--trainer.max_steps=5", f"{path}-renewed").ok()
    assert "data.path:" not in result.out and leaks([result]) == []


def test_a_loggers_key_is_asked_for_again(project):
    logger = "--trainer.logger", f"{__name__}.KeyedLogger", "--trainer.logger.api_key", MARK
    stopped = project.interrupt(3, *logger)
    config = "--config", project.run() / "config.yaml", "--trainer.max_steps=4"
    project.resume(*config).refused("--trainer.logger.init_args.api_key VALUE")
    resumed = project.resume(*config, "--trainer.logger.init_args.api_key", MARK).ok()
    assert leaks([stopped, resumed, project.fit(*logger, "--print_config").ok()]) == []


def test_a_trainer_of_ones_own_saves_no_secret(project, site):
    from lightning.pytorch import Trainer

    model = f"{site}/m.ckpt?token={MARK}"
    data = steadygpt.TextDataModule(
        f"{site}/text.txt?token={MARK}", tokenizer=model, context_length=16
    )
    module = steadygpt.GPTModule(data.vocab_size, 16, init_from=model)
    Trainer(max_steps=2, accelerator="cpu", enable_progress_bar=False).fit(module, data)
    assert list(Path().rglob("hparams.yaml")) and leaks([]) == []


def test_a_stored_runs_secret_is_used_and_not_saved_again(project, site):
    project.interrupt(3)
    saved = project.saved()
    saved["steadygpt"]["settings"]["data"]["path"] = f"{site}/text.txt?token={MARK}"
    torch.save(saved, project.last)
    assert leaks([project.resume("--trainer.max_steps=4").ok()]) == []


@pytest.mark.parametrize(
    "typed, shown",
    [
        ("https://me:p@ss@host/a.txt", "https://host/a.txt"),
        ("https://me:p#s?s@host/a.txt", "https://host/a.txt"),
        ("HTTPS://token@host/a.txt?mail=a@b&key=c#part", "https://host/a.txt"),
        ("https://host.org:8080/@scope/a.txt", "https://host.org:8080/@scope/a.txt"),
        ("s3://key:ab/cd@bucket/a", "s3://bucket/a"),
        ("s3://bucket/part-?.txt", "s3://bucket/part-?.txt"),
        ("abfs://container@account/a", "abfs://container@account/a"),
        ("zip://a.txt::https://me:pw@host/a.zip?k=v", "zip://a.txt::https://host/a.zip"),
        ("what?a=b.txt", "what?a=b.txt"),
    ],
)
def test_a_place_shows_all_but_its_secrets(typed, shown):
    assert str(Place(typed)) == shown and shown in repr(Place(typed))
    assert redacted(f"Got ['{typed}','{typed}']: no.") == f"Got ['{shown}','{shown}']: no."


def test_only_secrets_are_removed_from_settings():
    kept = {"pad_token": "<pad>", "text_key": "body", "max_new_tokens": 5, "token": None}
    assert scrubbed(kept) == kept
    names = "hf_token api_key password openaiApiKey X-API-Key wandb_key auth HF_TOKEN"
    assert MARK not in str(scrubbed([dict.fromkeys(names.split(), MARK)]))
