import re
import shlex
from pathlib import Path

import pytest
import yaml
from tensorboard.plugins.hparams import metadata

from tests.helpers import ROOT, STORY
from tests.support.run_state import curves, differences, events


def test_the_run_folder_holds_what_the_manual_says(unbroken):
    record, logged = unbroken.record(), curves(unbroken.run())
    best_step, best_loss = min(logged["val_loss"], key=lambda point: point[1])
    assert (record["format_version"], record["status"], record["step"]) == (1, "finished", 24)
    assert record["best_val_loss"] == pytest.approx(best_loss)
    assert record["best_val_bits_per_byte"] == pytest.approx(
        dict(logged["val_bits_per_byte"])[best_step]
    )
    assert (
        record["best_checkpoint"] == f"checkpoints/step={best_step}-val_loss={best_loss:.4f}.ckpt"
    )
    assert record["data"]["parts"]["train"]["tokens"] == 909
    assert len(unbroken.top_k()) == 2
    scores = {"val_loss", "val_perplexity", "val_bits_per_byte", "best_val_loss"}
    assert set(logged) == {"train_loss", "lr", "grad_norm", "tokens_per_second"} | scores


def test_tensorboard_gets_the_settings_and_the_samples_as_plain_text(unbroken):
    logged = events(unbroken.run())
    content = logged.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    assert (
        metadata.parse_session_start_info_plugin_data(content).hparams["model.peak_lr"].number_value
        == 0.02
    )
    assert (
        logged.Tensors("sample/text_summary")[0]
        .tensor_proto.string_val[0]
        .startswith(b"    The Ferry")
    )


def test_the_saved_config_repeats_the_run(steady, unbroken, tmp_path):
    steady(
        "fit", "--config", unbroken.run() / "config.yaml", "--trainer.default_root_dir", "."
    ).ok()
    assert differences(tmp_path / "lightning_logs" / "version_0", unbroken.run()) == []


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "stopping", ["", "--early_stopping.min_delta 100 --early_stopping.patience 1"]
)
def test_the_summarys_commands_work(project, stopping):
    result = project.fit(*stopping.split()).ok()
    assert result.err == ""
    assert re.search(r"Device +cpu .* precision 32-true", result.out)
    step = project.record()["step"]
    for label in ("Generate", "Train on"):
        program, *arguments = shlex.split(re.search(f"^{label} +(.*)", result.out, re.M)[1])
        assert program == "steadygpt"
        project.steady(*arguments).ok()
    assert project.record()["step"] > step


def test_a_second_config_keeps_the_checkpoints_and_may_add_a_logger(project, unbroken):
    logger = {"class_path": "CSVLogger", "init_args": {"save_dir": "csv"}}
    Path("more.yaml").write_text(yaml.safe_dump({"trainer": {"callbacks": [], "logger": logger}}))
    project.interrupt(6, "--config", "more.yaml")
    project.resume().ok()
    assert differences(project.run(), unbroken.run()) == []
    assert "val_loss" in next(Path("csv").rglob("metrics.csv")).read_text()


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("switch", "has_last", "has_curves"),
    [
        ("--trainer.enable_checkpointing false", False, True),
        ("--trainer.logger false", True, False),
        ("--trainer.limit_val_batches 0", True, True),
        ("--checkpoint.save_top_k 0", True, True),
        ("--trainer.enable_progress_bar false", True, True),
        ("--trainer.callbacks+ TQDMProgressBar --trainer.profiler simple", True, True),
    ],
)
def test_lightnings_switches_apply(project, switch, has_last, has_curves):
    project.fit(*switch.split()).ok()
    assert (project.record()["status"], project.record()["step"]) == ("finished", 24)
    assert (project.last.exists(), bool(curves(project.run()))) == (has_last, has_curves)


def test_a_trial_run_leaves_nothing(project):
    assert "trial run passed" in project.fit("--trainer.fast_dev_run", "true").ok().out
    assert not project.run().exists()


def test_a_setting_without_effect_is_named(project):
    err = project.fit("--model.muon_momentum", 0.5, "--trainer.max_steps", 4).ok().err
    assert "No effect, since model.optimizer is not muon: model.muon_momentum" in err


def test_a_resume_names_only_its_own_changes_that_have_no_effect(project):
    project.interrupt(6, "--model.cooldown_fraction", 0.5)
    err = project.resume("--model.muon_momentum", 0.5, "--trainer.max_steps", 8).ok().err
    assert "No effect, since model.optimizer is not muon: model.muon_momentum" in err
    assert "cooldown_fraction" not in err


def test_a_class_that_lacks_an_argument_is_refused_with_its_name(project):
    project.fit("--trainer.logger", "CSVLogger").refused("CSVLogger", "required: save_dir")


def test_only_test_reads_the_test_part(project, unbroken):
    project.steady("test", "--ckpt_path", unbroken.last).refused("--data.test_fraction")
    project.fit("--data.test_fraction", 0.2).ok()
    assert [part["tokens"] for part in project.record()["data"]["parts"].values()] == [
        707,
        101,
        202,
    ]
    assert not any(tag.startswith("test") for tag in curves(project.run()))
    Path("end.txt").write_text(project.text.read_text()[808:])
    expected = project.steady("evaluate", project.run(), "--text", "end.txt", "--json").json()
    scores = project.steady("test", "--ckpt_path", "best", "--json").json()
    assert scores["test_loss"] == pytest.approx(expected["loss"], rel=1e-5)
    assert not project.run(1).exists()


def test_prepare_prints_the_counts_that_fit_uses(steady, unbroken):
    counts = steady("prepare", "--config", unbroken.config, "--json").json()
    assert (counts["train_tokens"], counts["val_tokens"], counts["vocab_size"]) == (909, 101, 257)
    assert counts["tokens_sha256"] == unbroken.record()["data"]["tokens_sha256"]
    mix = ["--data.path+", STORY, "--data.weights", "[3, 1]"]
    card = steady("prepare", "--config", unbroken.config, *mix).ok().out
    assert "75% of training" in card and "1.00 bytes per token" in card


@pytest.mark.parametrize("config", sorted(path.name for path in (ROOT / "configs").glob("*.yaml")))
def test_each_shipped_config_parses_from_any_folder(steady, config):
    printed = yaml.safe_load(
        steady("fit", "--config", f"configs/{config}", "--print_config").ok().out
    )
    own = yaml.safe_load((ROOT / "configs" / config).read_text())
    group = "model" if "model" in own else "trainer"  # an overlay has only the latter
    assert own[group].items() <= printed[group].items()


def test_the_default_config_learns_the_story(steady, tmp_path):
    assert 8000 <= len(STORY.read_text().split()) <= 12_000
    out = steady("fit", "--config", "configs/gpt_small.yaml", "--trainer.max_steps", 60).ok().out
    assert float(re.search(r"([\d.]+) bits per byte", out)[1]) < 3.2  # 4.2 when untrained


def test_the_best_recipe_is_the_default_and_the_book_keeps_its_own(steady):
    usual = yaml.safe_load(steady("fit", "--print_config").ok().out)
    assert usual["data"]["shift_windows"] is True and usual["trainer"]["gradient_clip_val"] == 1.0
    assert usual["model"]["muon_neuron_norm"] and usual["model"]["muon_split_qkv"]
    book = yaml.safe_load(
        steady("fit", "--config=configs/the_verdict.yaml", "--print_config").ok().out
    )
    assert book["data"]["shift_windows"] is False


def test_a_run_of_one_step_ends_in_the_singular(project):
    result = project.fit("--trainer.max_steps=1", "--model.warmup=0").ok()
    assert "Finished: its one step is done." in result.out
