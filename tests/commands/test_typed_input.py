"""Sizes, names and plans as people type them."""

import errno
import io
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import yaml

from tests.helpers import ROOT, posix_only

SIZES = [
    *("model.n_layers=100000", "model.emb_dim=3000000000", "model.max_context_length=1000000000"),
    *("data.bpe_vocab_size=100000000", "data.batch_size=99999999", "data.num_workers=99999"),
    *(f"{key}={'9' * 22}" for key in ("trainer.max_steps", "data.stride", "recovery.window")),
    *(
        f"trainer.max_steps={'9' * 5000}",
        "trainer.devices=99999",
        "sample.max_new_tokens=9999999999",
    ),
]


@pytest.mark.parametrize("setting", SIZES, ids=lambda setting: setting[:40])
def test_a_size_over_its_limit_is_refused_before_any_work(project, own_cache, setting):
    key, _, value = setting.partition("=")
    project.fit(f"--{setting}").refused(key, "limit of")
    Path("more.yaml").write_text(f"{key}: {value}")
    project.fit("--config", "more.yaml").refused("limit of")
    assert not own_cache.exists()


def test_generate_has_limits_too(steady):
    steady("generate", "no/model", "--num_samples", 10**9).refused("limit of 10,000")


def test_positions_that_are_never_read_cost_nothing(project):
    project.fit("--model.architecture=modern", "--model.max_context_length=16000000").ok()


BOMB = (
    "parameters: [&a0 [x, x]"
    + "".join(f", &a{n + 1} [*a{n}, *a{n}, *a{n}]" for n in range(25))
    + "]"
)


@pytest.mark.parametrize(
    ("plan", "named"),
    [
        (BOMB, "limit of 100,000 values"),
        ("sources: &a [*a]", "limit of 30 levels"),
        ("gpu: 2024-13-45", "not a valid date"),
        (f"tokens: {'9' * 5000}", "limit of 300 digits"),
        ("sources:\n  web: 0.5\n  web: 0.3", "sources.web is given twice"),
        ("dedup: perhaps", "true or false"),
        ("dedup: minhash is planned", "true or false"),
        ("gpu: !!python/name:os.system x", "not plain YAML"),
        ("? [a]\n: b", "plain name"),
    ],
    ids=lambda value: value[:20],
)
def test_an_unclear_plan_is_refused(steady, plan, named):
    Path("plan.yaml").write_text(plan)
    steady("review", "--plan", "plan.yaml").refused(named)


def test_a_plan_says_no_in_many_ways_and_its_numbers_are_decimal(steady):
    plan = "dedup: not yet\nquality_filter: disabled\nprecision: fp16\nloss_scaling: n\n"
    Path("plan.yaml").write_text(plan + "nodes: 010\ndevices_per_node: 1")
    text = " ".join(steady("review", "--plan", "plan.yaml").ok().out.split())
    for words in ("are not removed", "Nothing is filtered", "without loss scaling", "10 devices"):
        assert words in text


def test_a_second_source_flag_is_pointed_to_the_list_form(project, unbroken):
    Path("b.txt").write_text(project.text.read_text().upper())
    for command, flag in (
        (("prepare", "--config", project.config), "--data.path"),
        (("evaluate", unbroken.run()), "--text"),
    ):
        twice = project.steady(*command, "--json", flag, "text.txt", f"{flag}=b.txt")
        (listed,) = re.findall(rf"Only the last {flag} counts.* {flag} '(.*)'", twice.err)
        both = project.steady(*command, "--json", flag, listed).json()
        count = "tokens" if flag == "--text" else "train_tokens"
        assert both[count] > 1.9 * twice.json()[count]


@pytest.mark.slow
@posix_only
def test_a_name_is_shown_as_text(project):
    name = "<b>_u_ @name \x1b[31m"
    Path(name).mkdir()
    Path(name, "\x1b[2J.pdf").write_bytes(b"%PDF-1.7\n")
    project.text.rename(Path(name, "a.txt"))
    data, run = (
        ("--config", project.config, "--data.path", name),
        f"{name}/lightning_logs/version_0",
    )
    for command in (
        ("prepare", *data),
        ("fit", *data, "--trainer.default_root_dir", name),
        ("evaluate", run, "--text", name),
        ("report", run),
        ("compare", run, run),
        ("export", run, "--format", "hf", "--output", f"{name}!"),
        ("review", *data, "--markdown"),
    ):
        result = project.steady(*command).ok()
        assert "\x1b" not in result.out + result.err
    for text in (result.out, Path(f"{name}!/README.md").read_text().partition("A language")[0]):
        assert r"\<b\>\_u\_ @<!-- -->name" in text and "\x1b" not in text


def test_a_cache_disk_that_is_full_already_is_named(project, own_cache):
    with mock.patch.object(Path, "write_bytes", side_effect=OSError(errno.ENOSPC, "No space")):
        project.fit().refused(str(own_cache), "No space", "Free some room")


@pytest.mark.slow
@posix_only
def test_a_config_with_accents_is_read_under_an_ascii_locale():
    Path("a.yaml").write_text("sample:\n  prompt: Grüße 🙂\n", "utf-8")
    narrow = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "steadygpt", "fit", "--config=a.yaml", "--print_config"]
    printed = subprocess.check_output(command, env=os.environ | narrow)
    assert yaml.safe_load(printed)["sample"]["prompt"] == "Grüße 🙂"


def test_input_that_is_not_utf8_gets_a_message(steady, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"caf\xe9\n"), "utf-8"))
    steady("chat", ROOT / "tests/fixtures/v2/lora").refused("not valid utf-8")
