"""`sweep`, and the statistics of its results."""

import json
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from steadygpt import UserError
from steadygpt.addons.sweeps import command as sweep
from steadygpt.addons.sweeps.groups import Group, is_within_noise, verdict
from steadygpt.addons.sweeps.planning import plan_sweep
from steadygpt.addons.sweeps.scaling import HIGH_END_PER_DECADE, LOW_END_PER_DECADE, fit_scaling
from steadygpt.addons.sweeps.trials import Trial, slots
from steadygpt.addons.sweeps.varying import display_names, parse_varied
from tests.addons.reports.test_report import Page
from tests.helpers import STORY, posix_only, without_plots
from tests.support.forked import Command
from tests.support.run_state import differences


def group(*scores, flops=1, **settings):
    sizes = {"status": "finished", "flops_per_token": flops, "tokens_per_step": 1, "step": 1}
    return Group(
        settings, [SimpleNamespace(record=sizes | {"loss": each}) for each in scores], "loss"
    )


@posix_only
@pytest.mark.slow
def test_a_sweep_survives_a_kill_and_a_trial_that_diverges_is_a_result(project, unbroken):
    flags = [
        "--config",
        project.config,
        "--vary",
        "model.peak_lr=0.02,1e30",
        "--seeds=2",
        "--jobs=2",
    ]
    killed = Command(["sweep", *flags], Path("log"))
    assert killed.wait_until(
        lambda: list(Path().glob("lightning_logs/*/*/*/*/*/checkpoints/last.ckpt"))
    )
    killed.send(signal.SIGKILL)
    killed.wait()
    best, wild = (result := project.steady("sweep", *flags, "--json").json())["groups"]
    assert best["settings"] == {"model.peak_lr": 0.02} and (wild["diverged"], wild["mean"]) == (
        2,
        None,
    )
    scores = [
        json.loads(Path(run, "run.json").read_text())["best_val_bits_per_byte"]
        for run in best["runs"]
    ]
    assert (best["mean"], best["std"]) == pytest.approx((np.mean(scores), np.std(scores, ddof=1)))
    assert differences(Path(best["runs"][0]), unbroken.run()) == []
    of_trials = project.steady("report", Path(result["report"]).parent, "--json").json()
    reported = {Path(each["run"]).resolve() for each in of_trials["runs"]}
    assert reported >= {Path(run).resolve() for run in best["runs"] + wild["runs"]}
    assert "2 diverged" in Page(Path(result["report"])).text
    assert "4 of them have ended" in project.steady("sweep", *flags).ok().err


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--vary model.peak_lr", "names no values"),
        ("--vary model.peak_rl=1,2", "model.peak_lr"),
        ("--vary model.n_heads=2,3", "does not divide"),
        ("--vary model.peak_lr=0.1,0.1", "twice"),
        ("--vary seed_everything=1,2", "--seeds"),
        ("--vary budget=5m,5", "--budget is 5"),
        ("--vary model.optimizer=adamw,muon --model.optimizer.momentum 0.9", "No group"),
        ("--seeds 99999", "limit"),
        ("--vary budget=20s,30s --jobs 2", "in FLOPs"),
        ("--vary data.path=http://me:pass,word@127.0.0.1/a.txt", "%2C"),
        ("--ckpt_path last", "run its command again"),
    ],
)
def test_a_mistake_shows_before_any_trial(project, flags, named):
    project.steady("sweep", "--config", project.config, *flags.split()).refused(named)
    assert not Path("lightning_logs").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "given", ["--model.optimizer.momentum ", "--vary model.optimizer.momentum="]
)
def test_a_class_gets_its_arguments_in_the_groups_that_have_it(project, given):
    flags = f"{given}0.5 --vary model.optimizer=adamw,torch.optim.SGD --trainer.max_steps 4 --json"
    groups = project.steady("sweep", "--config", project.config, *flags.split()).json()["groups"]
    configs = {
        each["settings"]["model.optimizer"]: Path(each["runs"][0], "config.yaml").read_text()
        for each in groups
    }
    assert " momentum: 0.5" in configs["torch.optim.SGD"]
    assert " momentum: 0.5" not in configs["adamw"]


def test_a_difference_is_within_the_noise_as_often_as_it_should_be():
    chance = np.random.default_rng(0)

    def share_within(gap):
        pairs = (
            (group(*chance.normal(2, 0.01, 3)), group(*chance.normal(2 + gap, 0.01, 3)))
            for _ in range(400)
        )
        return np.mean([is_within_noise(*pair) for pair in pairs])

    assert 0.93 < share_within(0) < 0.99 and share_within(0.08) < 0.02
    lucky_seeds = group(2.25, 2.27, 2.29), group(2.269, 2.293, 2.316)
    assert is_within_noise(*lucky_seeds) is False
    assert "--seeds" in verdict([group(1.0, a="1"), group(2.0, a="2")])


def test_a_scaling_curve_predicts_a_larger_run_within_its_interval():
    def law(flops):
        return 1.5 + 60 * flops**-0.16

    groups = [
        group(law(c) - 0.004, law(c) + 0.004, flops=c, budget=str(c))
        for c in (1e10, 3e10, 1e11, 3e11)
    ]
    scaling = fit_scaling(groups, 3e12)
    # One decade on, the interval of the curves themselves has been widened once.
    low, high = scaling.low / LOW_END_PER_DECADE, scaling.high / HIGH_END_PER_DECADE
    assert low < law(3e12) < high < 1.1 * low
    assert 0.7 < scaling.low / law(3e12) < 0.93
    assert scaling.predicted == pytest.approx(law(3e12), rel=0.02)
    assert fit_scaling(groups[:2], None) is None


def test_each_trial_gets_its_own_gpus(monkeypatch):
    monkeypatch.setattr("steadygpt.addons.sweeps.trials.gpu_count", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    found = slots(torch.device("cuda"), processes=2, trials=9, jobs=None)
    assert [place["CUDA_VISIBLE_DEVICES"] for place in found] == ["4,5", "6,7"]


def test_a_trial_with_a_time_budget_has_the_cores_that_fit_has(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    cpu = torch.device("cpu")
    assert len(slots(cpu, processes=1, trials=4, jobs=None)) == 4
    assert slots(cpu, 1, 4, None, is_timed=True) == [{"OMP_NUM_THREADS": "8"}]
    with pytest.raises(UserError, match="Leave --jobs out"):
        slots(cpu, 1, 4, 2, is_timed=True)


OWN_NETWORK = """
from steadygpt import GPT


class Net(GPT):
    def __init__(self, shape, table: str = ""):
        from parts import sizes

        super().__init__(shape)
"""


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("flags", "changed"),
    [
        ("--data.val_path val.txt", "val.txt"),
        ("--data.tokenizer tokenizer.json", "tokenizer.json"),
        pytest.param(
            "--data.chat_template chat.jinja", "chat.jinja", marks=pytest.mark.needs_addon("chat")
        ),
        ("--model.init_from base", "base"),
        ("--model.network swept.Net", "swept.py"),
        ("--model.network swept.Net", "parts/sizes.py"),
        ("--model.network swept.Net --model.network.table val.txt", "val.txt"),
    ],
)
def test_a_changed_input_gives_new_trials(project, monkeypatch, flags, changed):
    def folder():
        arguments = ["--config", str(project.config), *flags.split()]
        return plan_sweep(arguments, varied={}, seeds=1).trials[0].root

    def train_base(steps):
        project.fit("--trainer.max_steps", steps, "--auto_resume").ok()

    Path("parts").mkdir()
    for name, text in {"val.txt": "Some text.", "swept.py": OWN_NETWORK}.items():
        Path(name).write_text(text)
    Path("parts/sizes.py").touch()
    Path("tokenizer.json").write_text("{}")
    Path("chat.jinja").write_text("{{ messages }}")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "swept", raising=False)
    if changed == "base":
        train_base(5)
        flags = f"--model.init_from {project.run()}"
    before = folder()
    Path("notes.txt").touch()
    assert folder() == before
    if changed == "base":
        train_base(12)
    else:
        Path(changed).write_text(Path(changed).read_text() + "\n")
    assert folder() != before


@pytest.mark.slow_after_first
@pytest.mark.parametrize(("name", "undone"), [("text", 0), ("config", 0), ("config", 1)])
def test_an_edit_while_it_runs_spoils_no_trial(project, monkeypatch, name, undone):
    def start(trial, slot):
        (file := getattr(project, name)).write_text(file.read_text() + edit)
        project.fit(*trial.arguments, f"--trainer.default_root_dir={trial.root}").ok()
        if undone:
            file.write_text(file.read_text().removesuffix(edit))
        return SimpleNamespace(poll=lambda: 0, wait=int, send_signal=int, returncode=0)

    edit = "model.weight_decay: 0.5\n"
    monkeypatch.setattr(Trial, "start", start)
    project.steady("sweep", "--config", project.config).refused("has changed while")
    assert [each.name for each in Path().glob("lightning_logs/sweep_*/*/*")] == ["set_aside_1"]


@pytest.mark.slow
def test_a_trial_that_was_trained_on_by_hand_runs_anew(project, monkeypatch):
    def start(trial, slot):
        project.fit(*trial.arguments, f"--trainer.default_root_dir={trial.root}").ok()
        return SimpleNamespace(poll=lambda: 0, wait=int, send_signal=int, returncode=0)

    monkeypatch.setattr(Trial, "start", start)
    command = "sweep", "--config", project.config, "--json"
    (before,) = project.steady(*command).json()["groups"]
    last = Path(before["runs"][0], "checkpoints/last.ckpt")
    project.steady("fit", "--ckpt_path", last, "--trainer.max_steps=48").ok()
    again = project.steady(*command)
    assert again.json()["groups"] == [before] and "so it runs again" in again.err
    (kept,) = Path().glob("lightning_logs/sweep_*/*/set_aside_1/*/*/run.json")
    assert json.loads(kept.read_text())["changed_settings"] == ["trainer.max_steps"]


@pytest.fixture
def in_this_process(monkeypatch, steady):
    def run_trials(trials, free):
        for trial in (trial for trial in trials if not trial.is_done):
            steady("fit", *trial.arguments, f"--trainer.default_root_dir={trial.root}").ok()

    monkeypatch.setattr(sweep, "run_trials", run_trials)


@pytest.mark.slow
def test_a_sweep_shows_no_secret_and_keeps_its_groups_apart(project, serve, in_this_process):
    url, _ = serve(lambda request: request.reply(project.text.read_bytes()))
    urls = [f"{url}/a.txt?sig=HUSH1", f"{url}/a.txt?sig=HUSH2", f"{url}/b.txt"]
    urls[2] = urls[2].replace("//", "//me:HUSH3@")
    flags = "--config", project.config, "--trainer.max_steps=5", "--vary"
    with without_plots():
        result = project.steady("sweep", *flags, "data.path=" + ",".join(urls), "--json")
        table = project.steady("sweep", *flags, "data.path=" + ",".join(urls)).ok()
    groups, page = result.json()["groups"], Path(result.json()["report"]).read_text()
    names = {group["settings"]["data.path"].removeprefix(url) for group in groups}
    assert names == {"/a.txt #1", "/a.txt #2", "/b.txt"}
    assert len({group["runs"][0] for group in groups}) == 3
    assert "HUSH" not in repr([result, table, page, *Path().rglob("*")])


@pytest.mark.parametrize(
    "typed",
    [
        "trainer.logger.api_key=HUSH1,HUSH2",
        'trainer.logger={"init_args":{"api_key":"HUSH1"},"a":1},{"init_args":{"token":"HUSH2"}}',
        "trainer.logger={class_path: A, init_args: {api_key: HUSH1}},false",
        'data.path=["a","https://h/x?HUSH1"],["a","s3://b/x?X-Amz-Signature=HUSH2"]',
        "model.init_from=s3://key:HUSH/1@b/run,s3://key:HUSH/2@b/run",
    ],
)
def test_a_varied_value_is_named_without_its_secret(typed):
    ((key, values),) = parse_varied([typed]).items()
    names = set(display_names(key, values).values())
    assert len(names) == 2 and "HUSH" not in repr(names)


@pytest.mark.slow
def test_scores_on_different_texts_get_no_rank(project, in_this_process):
    Path("other.txt").write_text(STORY.read_text()[2000:3000])
    Path("val.txt").write_text(STORY.read_text()[4000:4100])
    flags = "--config", project.config, "--trainer.max_steps=5", "--json"
    flags += "--vary", f"data.path={project.text},other.txt"
    with without_plots():
        assert "not ranked" in project.steady("sweep", *flags).json()["verdict"]
        one_text = project.steady("sweep", *flags, "--data.val_path=val.txt").json()
    assert "The best is" in one_text["verdict"]
