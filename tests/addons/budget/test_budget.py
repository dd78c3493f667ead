"""`--budget`: what it chooses, what it keeps, and that its runs repeat."""

import itertools
import re
import signal
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from steadygpt.addons.budget import budget_text, device_rules, pace, planner, rules, text_rules
from steadygpt.addons.budget.budget import Budget
from steadygpt.addons.budget.fine_tuning import fine_tuning
from steadygpt.addons.budget.recipe import Recipe
from steadygpt.model.architecture import Architecture
from steadygpt.optim import Schedule, warmup_steps
from steadygpt.support.timing import Stopwatch
from tests.distributed.job import Job
from tests.helpers import STORY, during_step, posix_only
from tests.support.run_state import curves, differences

TEXT = "--data.path", STORY, "--trainer.accelerator=cpu", "--sample.max_new_tokens=0"


def config_of(run):
    return yaml.safe_load((run / "config.yaml").read_text())


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *(("90s", Budget(90)), ("5m", Budget(300)), ("1h 30min", Budget(5400))),
        *(
            ("1.5 Hours", Budget(5400)),
            ("2e15", Budget(flops=2e15)),
            ("3 PFLOPs", Budget(flops=3e15)),
        ),
    ],
)
def test_a_budget_as_people_type_it(typed, meant):
    assert Budget.parse(typed) == meant


@pytest.mark.parametrize(
    "typed",
    ["300", "0s", "5ms", "0.005s", "2hs", "-5m", "5 miles", "1:30", "1,5h", "9999d", "1e99"],
)
def test_an_unclear_budget_is_refused(steady, typed):
    steady("fit", *TEXT, f"--budget={typed}").refused("90s")


@given(flops=st.floats(9, 22), text=st.floats(3, 12), processes=st.sampled_from([1, 3, 8]))
def test_any_compute_and_text_give_a_valid_recipe_within_the_budget(flops, text, processes):
    recipe, flops, size = Recipe({}), 10**flops, int(10**text)
    text_rules.choose_text(recipe, flops, size, True, None)
    training = rules.TrainingText(size, size // 3, recipe["data.bpe_vocab_size"])
    shape = rules.pretraining(recipe, flops, training, processes)
    steps, step = recipe["trainer.max_steps"], rules.step_flops(recipe, shape, False)
    assert steps * step <= flops + step and recipe["data.global_batch_size"] % processes == 0
    assert steps * step >= flops - step or steps == recipe.most_steps
    assert steps < 3 or warmup_steps(recipe["model.warmup"], steps) >= 1


@pytest.mark.slow
def test_a_budget_in_flops_needs_no_config_and_no_clock_and_repeats(project, monkeypatch):
    monkeypatch.setattr("steadygpt.addons.budget.machine.measure", None)
    monkeypatch.setattr(device_rules, "time_step", None)
    printed = project.steady("fit", *TEXT, "--budget=1e10").ok().out
    assert "model.emb_dim" in printed and "this compute trains best" in printed
    record = project.record()
    spent = record["flops_per_token"] * record["tokens_per_step"] * record["step"]
    assert spent == pytest.approx(1e10, rel=0.05)
    project.steady("fit", "--config", project.run() / "config.yaml").ok()
    assert differences(project.run(0), project.run(1)) == []


def test_what_is_stated_is_kept_and_the_rest_is_fitted_around_it(steady):
    def chosen(*flags):
        return steady("review", *TEXT, "--budget=1e11", "--json", *flags).json()["chosen"]

    usual, deep = chosen(), chosen("--model.n_layers=9", "--model.n_heads=3")
    assert "model.n_layers" not in deep and deep["model.emb_dim"] < usual["model.emb_dim"]
    assert deep["model.emb_dim"] % 3 == 0
    Path("mine.yaml").write_text("data:\n  batch_size: 2\n  context_length: 16")
    assert chosen("--config=mine.yaml")["data.global_batch_size"] == 2
    assert "model.muon_momentum" not in chosen("--model.optimizer=adamw")
    assert "data.bpe_vocab_size" not in chosen("--data.tokenizer=char")


def test_a_run_that_ends_early_says_so(steady):
    printed = " ".join(steady("review", *TEXT, "--budget=1e15").ok().out.split())
    assert "so the run ends early" in printed


def test_a_stated_length_that_misses_the_budget_is_named(steady):
    review = "review", "--config=configs/gpt_small.yaml", "--budget=1e11"
    assert "trainer.max_steps as stated" in steady(*review).ok().out


def test_it_plans_for_a_gpu_and_a_text_that_are_not_here(steady):
    flags = (
        "--data.path=absent",
        "--plan.unique_tokens=100B",
        "--plan.gpu=H100",
        "--trainer.devices=8",
    )
    result = steady("review", *flags, "--budget=2h", "--json").json()
    assert result["budget"]["seconds"] == pytest.approx(7200, rel=0.15)
    assert result["chosen"]["model.compile"] and "trainer.precision" not in result["chosen"]
    assert {finding["check"]: finding["status"] for finding in result["findings"]}["memory"] == "ok"
    assert "extrapolating" in steady("review", *flags, "--budget=2h").ok().out


def test_it_plans_fine_tuning(project, unbroken):
    project.steady("fit", *TEXT, "--model.init_from", unbroken.run(), "--budget=1e9").ok()
    model = config_of(project.run())["model"]
    assert (model["emb_dim"], model["optimizer"]) == (16, "adamw")


SMOL = Architecture(49152, 8192, emb_dim=576, n_layers=30, n_heads=9)


@given(flops=st.floats(5e12, 1e14), tokens=st.integers(3000, 10**7))
def test_a_short_fine_tune_keeps_a_long_context_and_a_low_rate(flops, tokens):
    fine_tuning(recipe := Recipe({}), flops, SMOL, tokens)
    assert recipe["data.context_length"] == 512 and recipe["model.peak_lr"] <= 1.4e-4
    assert recipe["trainer.max_steps"] * recipe.tokens_per_step <= 2 * tokens + 2048


@pytest.mark.needs_addon("verdict")
@pytest.mark.slow
@pytest.mark.parametrize("size", [30_000, 60_000])  # all of the held-out text, and only its start
def test_budget_fine_tunes_of_one_base_give_one_score_before_tuning(project, story, size):
    project.fit("--data.context_length=128", "--trainer.max_steps=6").ok()
    project.text.write_text((story + story[::-1])[:size])
    flags = "--data.path", project.text, "--model.init_from", project.run()
    for more in ("--budget=1e9", "--budget=1.3e9 --model.lora_rank=2"):
        project.steady("fit", *flags, *more.split()).ok()
    first, second = (project.record(n)["verdict"] for n in (1, 2))
    assert first["initial_bits_per_byte"] == pytest.approx(second["initial_bits_per_byte"])
    assert first["scored_share"] == second["scored_share"]
    assert (first["scored_share"] < 1) == (size > 30_000)
    config = "--config", project.run(1) / "config.yaml"
    before = project.steady("validate", *config, "--json").json()["val_bits_per_byte"]
    assert first["initial_bits_per_byte"] == pytest.approx(before)


def test_a_large_text_is_sampled_evenly(project):
    project.text.write_text("".join(f"é{n:06}\n" for n in range(30_000)), "utf-8")
    flags = "--config", project.config, "--data.max_train_bytes=50000", "--json"
    assert project.steady("prepare", *flags).json()["train_tokens"] == pytest.approx(
        50_000, rel=0.15
    )


@given(changes=st.lists(st.integers(1, 60), min_size=2, max_size=6))
def test_a_stretched_schedule_has_no_jump_and_ends_at_its_floor(changes):
    firsts = itertools.accumulate(changes[::2])
    pairs = [(first, first + 61 + more) for first, more in zip(firsts, changes[1::2], strict=False)]
    plain = Schedule(0, 1, 0.1, 5, 100, "wsd", 0.8)
    schedule = Schedule(0, 1, 0.1, 5, 100, "wsd", 0.8, tuple(pairs))
    rates = [schedule.factor(step) for step in range(schedule.end + 1)]
    assert rates[: pairs[0][0]] == [plain.factor(step) for step in range(pairs[0][0])]
    assert rates[-1] == pytest.approx(0.1) and rates[-2] > 0.1
    assert rates[20:] == sorted(rates[20:], reverse=True)


@pytest.fixture
def machine(monkeypatch):
    """A clock that only steps move, by `machine.seconds(step)` each."""

    class Machine:
        now, seconds = 0.0, staticmethod(lambda step: 0.1)

    stock = pace.Pace.on_train_batch_end

    def step(self, trainer, *arguments):
        Machine.now += Machine.seconds(trainer.global_step)
        stock(self, trainer, *arguments)

    monkeypatch.setattr(pace.Pace, "on_train_batch_end", step)
    monkeypatch.setattr(pace, "time", type("Time", (), {"perf_counter": lambda: Machine.now}))
    monkeypatch.setattr(Stopwatch, "elapsed", lambda self: Machine.now)
    monkeypatch.setattr(device_rules, "time_a_step", lambda *arguments: 0.1)
    monkeypatch.setattr(planner.Machine, "flops_per_second", lambda self, width: 1e10)
    return Machine


TINY = (
    *TEXT,
    "--budget=10s",
    "--model.emb_dim=16",
    "--data.batch_size=2",
    "--data.context_length=16",
)


@pytest.mark.parametrize("later", [0.05, 0.25])
@pytest.mark.slow
def test_a_run_ends_on_time_when_the_machine_drifts_and_repeats_with_no_clock(
    project, machine, later
):
    machine.seconds = staticmethod(lambda step: 0.1 if step < 12 else later)
    project.steady("fit", *TINY).ok()
    assert machine.now == pytest.approx(10, rel=0.2)  # without the ending, which this clock lacks
    config = config_of(project.run())
    assert (
        config["model"]["decay_changes"]
        and config["trainer"]["max_steps"] == project.record()["step"]
    )
    *_, (earlier, before), (step, last) = curves(project.run())["lr"]
    after_the_last = last + (last - before) / (step - earlier)
    assert after_the_last == pytest.approx(config["model"]["min_lr"], rel=0.1)
    project.steady("fit", "--config", project.run() / "config.yaml").ok()
    assert differences(project.run(0), project.run(1)) == []
    longer = project.steady(
        "fit", "--ckpt_path=last", "--trainer.max_steps=300", "--model.decay_steps=300"
    )
    assert "decay_changes" in longer.ok().out and "still ends" not in longer.out


def test_a_short_run_saves_long_before_its_end(project, machine):
    project.steady("fit", "--data.path", project.text, "--budget=2m", "--trainer.max_steps=2").ok()
    assert project.record()["config"]["checkpoint"]["every_n_seconds"] == 15


@pytest.mark.slow
def test_a_stopped_run_resumes_by_its_recorded_plan(project, machine):
    machine.seconds = staticmethod(lambda step: 0.2)
    with during_step(20, lambda module: signal.raise_signal(signal.SIGTERM)):
        assert project.steady("fit", *TINY, "--auto_resume").status == 143
    assert "has no effect" in project.steady("fit", *TINY, "--auto_resume").ok().err
    project.steady("fit", "--config", project.run() / "config.yaml").ok()
    assert config_of(project.run())["model"]["decay_changes"]
    assert differences(project.run(0), project.run(1)) == []


@pytest.mark.slow
def test_a_run_stopped_in_the_step_that_lengthens_its_average_repeats(
    project, machine, monkeypatch
):
    machine.seconds = staticmethod(lambda step: 0.1 if step < 55 else 0.04)
    stock = pace.Pace._replan

    def replan_and_stop(self, trainer, module, steps):
        is_averaging = trainer.global_step > 0.8 * trainer.max_steps
        stock(self, trainer, module, steps)
        if is_averaging:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(pace.Pace, "_replan", replan_and_stop)
    assert project.steady("fit", *TINY).status == 143
    assert "earlier weights are gone" not in project.steady("fit", "--ckpt_path=last").ok().err
    assert config_of(project.run())["averaging"]["last"] > 1  # in steps, from where it began
    project.steady("fit", "--config", project.run() / "config.yaml").ok()
    assert differences(project.run(0), project.run(1)) == []


@posix_only
@pytest.mark.slow
def test_several_processes_agree_on_a_plan(project):
    Job(project.folder, "fit", *TINY, "--config=configs/ddp.yaml", "--trainer.devices=2").ok()
    assert project.record()["status"] == "finished" and project.record()["processes"] == 2


def test_a_shipped_configs_reasons_do_not_excuse_another_text(steady, project):
    def accepted(*flags):
        config = "--config=configs/modern_124m.yaml", "--data.tokenizer=bytes"
        review = steady("review", *config, "--data.context_length=16", "--json", *flags).json()
        return {finding["check"] for finding in review["findings"] if finding["reason"]}

    assert accepted() == {"dedup", "from_scratch"}
    assert accepted("--data.path", project.text) == set()
    assert accepted("--data.path", project.text, "--plan.from_scratch=To learn.") == {
        "from_scratch"
    }


@pytest.fixture
def small_samples(monkeypatch):
    """So that a few hundred kB stand for a large text."""
    monkeypatch.setattr(text_rules, "FEWEST_SAMPLED_BYTES", 30_000)
    monkeypatch.setattr(text_rules, "VALIDATION_BYTES", 5_000)
    Path("large.txt").write_text("".join(f"{n:07} is a number.\n" for n in range(18_000)))
    Path("small.txt").write_text(STORY.read_text()[:20_000])
    return "--trainer.accelerator=cpu", "--sample.max_new_tokens=0", "--data.tokenizer=bytes"


def test_a_large_mixture_is_sampled_and_keeps_its_proportions(project, small_samples):
    flags = *small_samples, "--data.path=[large.txt,small.txt]", "--budget=1e9"
    project.steady("fit", *flags).ok()
    large, small = project.record()["data"]["sources"]
    sizes = [Path(name).stat().st_size for name in ("large.txt", "small.txt")]
    assert large["parts"]["train"]["bytes"] < sizes[0] / 5
    assert large["share"] / small["share"] == pytest.approx(sizes[0] / sizes[1], rel=0.03)
    chosen = project.steady("review", *flags, "--data.weights=[1,1]", "--json").json()["chosen"]
    assert "data.weights" not in chosen and chosen["data.max_train_bytes"]


@given(sizes=st.lists(st.integers(10**3, 10**10), min_size=1, max_size=30))
def test_the_sample_of_any_mixture_can_be_tokenized_in_time(sizes):
    recipe = Recipe({})
    text_rules.choose_text(recipe, 1e15, sum(sizes), True, 1e6, sizes, affordable=1e6)
    sampled = sum(min(size, recipe["data.max_train_bytes"] or size) for size in sizes)
    assert min(sum(sizes), 0.95e6) <= sampled <= 1.5e6


@pytest.mark.parametrize(("stated_epochs", "has_bpe_dropout"), [(1, False), (4, True)])
def test_a_sample_gets_bpe_dropout_only_if_it_is_repeated(stated_epochs, has_bpe_dropout):
    recipe = Recipe({"trainer.max_epochs": stated_epochs})
    text_rules.choose_text(recipe, 1e13, 1e9, True, 1e6)
    sample_bytes = recipe["data.max_train_bytes"]
    rules.pretraining(recipe, 1e13, rules.TrainingText(sample_bytes, sample_bytes // 4, 4096))
    assert bool(recipe["data.bpe_dropout"]) == has_bpe_dropout


def test_a_large_val_path_does_not_take_the_budget(project, small_samples, monkeypatch):
    flags = *small_samples, "--data.path=small.txt", "--data.val_path=large.txt"
    project.steady("fit", *flags, "--budget=1e9").ok()
    assert config_of(project.run())["trainer"]["limit_val_batches"] < 0.02
    monkeypatch.setattr(budget_text, "TOKENIZED_BYTES", 1)
    project.steady("review", *flags, "--budget=1m").refused("data.val_path", "raise --budget")


def test_a_budget_that_starting_has_used_up_is_refused(project, machine):
    machine.now = 3.0
    project.steady("fit", *TEXT, "--budget=2s").refused("nothing is left", "Raise it")


def test_no_long_step_is_timed(steady, machine, monkeypatch):
    monkeypatch.setattr(device_rules, "time_a_step", None)
    steady("review", *TEXT, "--budget=366d", "--model.emb_dim=1024").ok()


def test_the_share_of_the_budget_counts_the_whole_command(steady, monkeypatch):
    monkeypatch.setattr(Stopwatch, "elapsed", lambda self: 50.0)
    monkeypatch.setattr(device_rules, "time_a_step", lambda *arguments: 0.1)
    monkeypatch.setattr(planner.Machine, "flops_per_second", lambda self, width: 1e11)
    review = steady("review", *TEXT, "--budget=100s", "--trainer.max_steps=100").ok()
    percent = re.search(r"the run takes about (\d+)% of", " ".join(review.out.split()))[1]
    assert 60 <= int(percent) < 75  # 50 s are gone, and the steps take 10 s
