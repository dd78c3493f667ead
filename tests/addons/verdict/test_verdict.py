"""The verdict that ends a run, and what `evaluate` says of text that was trained on."""

import json
import math
import random
import re
import shlex
import shutil
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest

import steadygpt
from steadygpt.addons.verdict import baseline, judging
from steadygpt.addons.verdict.ngram import DISCOUNT, ORDER, kneser_ney_bits
from steadygpt.addons.verdict.passages import Passages
from steadygpt.addons.verdict.recitation import Recitation
from tests.helpers import HINDI, ROOT, STORY, corpus_of, text_of, without_plots
from tests.machines.simulated import SimulatedDevice
from tests.support.run_state import curves
from tests.support.tuning import write_rows

pytestmark = pytest.mark.usefixtures("time_for_the_verdict")


def plain_kneser_ney(training, held_out):
    def grams(text):
        return [(bytes(ORDER - 1) + text)[n : n + ORDER] for n in range(len(text))]

    tables, counts = [], Counter(grams(training))
    for _ in range(ORDER):
        tables.insert(0, defaultdict(dict))
        for gram, count in counts.items():
            tables[0][gram[:-1]][gram[-1]] = count
        counts = Counter(gram[1:] for gram in counts)
    bits = 0
    for gram in grams(held_out):
        chance = 1 / 256
        for length, table in enumerate(tables, 1):
            if seen := table.get(gram[-length:-1]):
                own = max(seen.get(gram[-1], 0) - DISCOUNT, 0)
                chance = (own + DISCOUNT * len(seen) * chance) / sum(seen.values())
        bits -= math.log2(chance)
    return bits


@pytest.mark.slow_after_first
@pytest.mark.parametrize("tokenizer", ["bytes", "bpe", "char"])
def test_the_baseline_is_a_plain_kneser_ney_on_the_runs_own_split(project, story, tokenizer):
    project.text.write_text(HINDI + story[:9000], "utf-8")
    flags = f"--data.tokenizer={tokenizer}", "--data.bpe_vocab_size=300", "--trainer.max_steps=6"
    assert "counting n-grams" in project.fit(*flags).ok().out
    corpus = corpus_of(project.text)
    training, held_out = (text_of(corpus, part).encode() for part in ("train", "val"))
    expected = plain_kneser_ney(training, held_out) / len(held_out)
    assert kneser_ney_bits(training, held_out) / len(held_out) == pytest.approx(expected)
    found = project.record()["verdict"]
    assert found["baseline_bits_per_byte"] == pytest.approx(expected, rel=0.01)
    assert found["initial_bits_per_byte"] is None and found["recited_share"] == 0


def test_the_baseline_on_tiny_shakespeare(verdict):
    text = verdict.with_name("tinyshakespeare.txt").read_bytes()
    cut = len(text) * 9 // 10
    assert kneser_ney_bits(text[:cut], text[cut:]) / (len(text) - cut) < 1.03 * 2.197


@pytest.mark.parametrize("seed", range(5))
def test_passages_are_those_that_a_plain_search_finds(tmp_path, seed):
    draws = random.Random(seed)
    (tmp_path / "a.txt").write_text("".join(draws.choices("ab", k=300)))
    corpus = corpus_of(tmp_path / "a.txt")
    text, rows = text_of(corpus, "train"), ["".join(draws.choices("ab", k=40)) for _ in range(3)]
    passages = Passages(np.array([corpus.tokenizer.encode(row) for row in rows]), 10)
    list(passages.search(corpus.token_chains["train"]))
    expected = [
        [
            any(row[s : s + 10] in text for s in range(max(0, n - 9), min(n, 30) + 1))
            for n in range(40)
        ]
        for row in rows
    ]
    assert passages.covered().tolist() == expected


def test_boilerplate_around_a_rare_word_is_not_counted_as_copied(tmp_path):
    line = "<<the same long opening>>{}<<and the same long end>>"
    (tmp_path / "a.txt").write_text("".join(line.format(f"{n:03}") for n in range(100)))
    corpus = corpus_of(tmp_path / "a.txt")
    passages = Passages(np.array([corpus.tokenizer.encode(line.format("042"))]), 12)
    list(passages.search(corpus.token_chains["train"]))
    assert passages.covered().all() and 0 < passages.covered(10).sum() <= 3


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["prose", "code", "hindi"])
def test_a_model_that_knows_its_text_by_heart_recites(project, kind):
    words = random.Random(0).choices(HINDI.split(), k=60)
    code = (ROOT / "src/steadygpt/data/splitting/hashing.py").read_text()
    text = {"prose": STORY.read_text()[:500], "code": code[:500], "hindi": " ".join(words)}[kind]
    project.text.write_text(text, "utf-8")
    flags = "--model.emb_dim=48 --model.dropout=0 --model.n_layers=2 --data.batch_size=16 "
    flags += "--model.optimizer=muon --model.architecture=modern "
    flags += "--data.context_length=32 --data.split=cut "
    flags += "--trainer.accumulate_grad_batches=1 --early_stopping.patience=null "
    flags += "--trainer.val_check_interval=100 --trainer.max_steps"
    result = project.fit(*flags.split(), 300).ok()
    found = project.record()["verdict"]
    assert found["recited_share"] > 0.5 and found["longest_recited"] in text
    assert "recites" in result.out and "\nTrain on " not in result.out
    assert "recites" not in project.fit(*flags.split(), 10).ok().out
    for number in (0, 1):
        export = "export", project.run(number), "--format=hf", f"--output=model_{number}"
        assert ("recites" in project.steady(*export).ok().out) == (number == 0)
    # Where no verdict has checked the weights, the export does.
    for number in (0, 1):
        shutil.copy(project.run(number) / "checkpoints/last.ckpt", "lone.ckpt")
        project.steady("export", "lone.ckpt", "--format=hf", f"--output=lone_{number}").ok()
        lineage = json.loads(Path(f"lone_{number}/steadygpt_lineage.json").read_text())
        assert lineage["recites"] is (number == 0)
    assert "Its base recites" in project.fit("--model.init_from", project.run()).ok().out
    assert "recites" in project.steady("export", "last", "--format=hf", "--output=tuned").ok().out


@pytest.mark.slow
def test_a_fine_tune_is_held_against_its_start_also_after_a_resume(project, steady, unbroken):
    tuning = "--model.init_from", unbroken.run()
    project.interrupt(2, *tuning, "--model.peak_lr=0.005")
    assert "Verdict     Tuning made the model better" in project.resume().ok().out
    before = unbroken.record()["best_val_bits_per_byte"]
    assert project.record()["verdict"]["initial_bits_per_byte"] == pytest.approx(before)
    result = project.fit(*tuning, "--model.peak_lr=3", "--model.min_lr=3").ok()
    assert (
        "Verdict     Tuning made the model worse" in result.out and "\nTrain on" not in result.out
    )


@pytest.mark.slow
def test_held_out_text_that_the_base_was_trained_on_is_told(project, story):
    project.text.write_text(story[:3000])
    project.fit("--trainer.max_steps=8").ok()
    tuning = "--model.init_from", project.run(), "--trainer.max_steps=8"
    project.text.write_text(story[5000:8000] + story[:3000])  # so the cut moves 300 bytes back
    assert "Its base was trained on" in project.fit(*tuning).ok().out
    verdict = project.record(1)["verdict"]
    assert verdict["seen_by_base"] == pytest.approx(0.5, abs=0.05)
    assert verdict["baseline_bits_per_byte"] is None and "data.val_path" in verdict["next_step"]
    assert "trained on 5" in project.steady("validate", "--ckpt_path", project.run(1)).ok().err
    project.text.write_text(story[5000:8000])
    assert "Only 300" in project.fit(*tuning, "--data.split=cut").ok().out
    for again in ([], ["--data.path", project.text]):
        project.steady("prepare", "--ckpt_path", project.run(), *again).refused("not that of")


@pytest.mark.slow
def test_what_a_model_has_read_is_handed_on_through_exports_and_fine_tunes(project, story):
    project.text.write_text(story[:3000])
    project.fit("--trainer.max_steps=8").ok()
    record, file = project.record(), project.run() / "run.json"
    record["verdict"]["recited_share"] = 0.9
    file.write_text(json.dumps(record))
    project.steady("export", project.run(), "--format=hf", "--output=first").ok()
    project.text.write_text(story[5000:8000])
    project.fit("--model.init_from=first", "--trainer.max_steps=8").ok()
    Path("seen.txt").write_text(story[500:2500])
    tuning = "--model.init_from", project.run(1), "--data.val_path=seen.txt"
    project.fit(*tuning, "--trainer.max_steps=8").ok()
    verdict = project.record(2)["verdict"]
    assert verdict["base_recites"] and verdict["seen_by_base"] > 0.95
    told = project.steady("export", project.run(2), "--format=hf", "--output=third").ok().out
    for text in (told, Path("third/README.md").read_text()):
        assert "recites its training text" in text and "which flatters it" in text


@pytest.mark.slow
def test_a_verdict_clears_only_the_checkpoint_that_it_checked(project, steady, own_cache):
    project.fit("--model.warmup=0.9", "--model.peak_lr=3", "--model.min_lr=3").ok()
    assert project.record()["best_step"] < project.record()["step"]
    steady("cache", "--clear").ok()
    for name in ("best", "last"):
        said = project.steady("export", name, "--format=hf", f"--output=model_{name}").ok().out
        assert ("could not be checked" in said) == (name == "last")
    steady(*shlex.split(said.partition("export again: ")[2].splitlines()[0])[1:]).ok()
    assert "checked" not in project.steady("export", "last", "--format=hf", "--output=b").ok().out


@pytest.mark.slow
@pytest.mark.parametrize(("system", "size"), [(200, 150), (0, 12)])
def test_held_out_chats_that_the_base_was_trained_on_are_told(project, story, system, size):
    rows = [
        {"system": story[:system], "prompt": f"Part {n}?", "completion": story[n : n + size]}
        for n in range(200, 6200, 150)
    ]
    for name, some in {"a": rows[:30], "seen": rows[10:20], "new": rows[30:]}.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in some))
    flags = "--data.path=a.jsonl", "--data.context_length=512", "--trainer.max_steps=6"
    project.fit(*flags, "--data.val_path=new.jsonl").ok()
    tuning = *flags, "--model.init_from", project.run()
    project.fit(*tuning, "--data.val_path=seen.jsonl").ok()
    project.fit(*tuning, "--data.path=seen.jsonl", "--data.val_path=new.jsonl").ok()
    seen, unseen = (project.record(n)["verdict"] for n in (1, 2))
    assert seen["seen_by_base"] > 0.95
    assert unseen["seen_by_base"] == 0 and "base" not in unseen["left_out"]


def test_a_baseline_that_does_not_fit_the_time_is_left_out_with_a_word(project, monkeypatch):
    monkeypatch.setattr(judging, "MOST_SECONDS", 0)
    assert "baseline is left out, since it would take" in " ".join(project.fit().ok().out.split())
    verdict = project.record()["verdict"]
    assert verdict["baseline_bits_per_byte"] is None and verdict["recited_share"] == 0


def test_chats_get_a_verdict(project):
    chats = f"--data.path={ROOT / 'configs/texts/ferry_chats.jsonl'}", "--data.context_length=512"
    project.fit(*chats, "--trainer.max_steps=6").ok()
    found = project.record()["verdict"]
    assert 0 < found["baseline_bits_per_byte"] < found["bits_per_byte"] and not found["left_out"]


@pytest.mark.slow
def test_evaluate_scores_apart_what_was_not_trained_on(project, steady, story, own_cache):
    project.text.write_text(story[:5000])
    project.fit().ok()
    evaluate = "evaluate", project.run(), "--text"
    whole = steady(*evaluate, project.text, "--json").json()
    assert whole["trained_share"] == pytest.approx(0.9, abs=0.005)
    best = project.record()["best_val_bits_per_byte"]
    assert whole["unseen"]["bits_per_byte"] == pytest.approx(best, rel=0.01)
    assert "trained on 90% of this text" in " ".join(
        steady(*evaluate, project.text).ok().err.split()
    )
    (other := project.folder / "other.txt").write_text(story[6000:8000])
    assert steady(*evaluate, other, "--json").json()["trained_share"] == 0
    steady("cache", "--clear").ok()
    remedy = re.search("run: steadygpt (.*)", steady(*evaluate, other).ok().err)[1]
    steady(*shlex.split(remedy)).ok()
    assert "none of this text" in steady(*evaluate, other).ok().err


@pytest.mark.slow_after_first
@pytest.mark.parametrize("block", [64, 1 << 18])
def test_evaluate_knows_short_documents_in_any_order(
    project, steady, own_cache, monkeypatch, block
):
    monkeypatch.setattr("steadygpt.addons.verdict.passages._BLOCK", block + 100)
    draw = random.Random(0)
    names = ["".join(draw.choices("abcdefghij", k=6)) for _ in range(600)]
    project.text.write_text("\n".join(names[:400]))
    (held_out := project.folder / "held_out.txt").write_text("\n".join(names[400:500]))
    project.fit("--data.format=lines", "--data.tokenizer=bytes", f"--data.val_path={held_out}").ok()
    mixed = draw.sample(names[:300] + names[500:], 400)
    (other := project.folder / "other.txt").write_text("\n".join(mixed))
    evaluate = "evaluate", project.run(), "--format=lines", "--json", "--text", other
    found = steady(*evaluate).json()
    assert found["trained_share"] == pytest.approx(0.75)
    other.write_text("\n".join(name for name in mixed if name in names[500:]))
    assert found["unseen"]["loss"] == pytest.approx(steady(*evaluate).json()["loss"])


@pytest.mark.slow
def test_evaluate_searches_what_the_base_of_a_fine_tune_has_read(project, steady, story, own_cache):
    project.text.write_text(story[:3000])
    project.fit().ok()
    (other := project.folder / "other.txt").write_text(story[6000:9000])
    project.fit(f"--model.init_from={project.run()}", f"--data.path={other}").ok()
    steady("export", project.run(1), "--format=hf", "--output", project.folder / "model").ok()
    for model in (project.run(1), project.folder / "model"):
        found = steady("evaluate", model, "--text", project.text, "--json").json()
        assert found["trained_share"] == pytest.approx(0.9, abs=0.01)
    other.write_text(story[10000:12000])
    assert "its base may" in steady("evaluate", project.run(1), "--text", other).ok().err


@pytest.mark.needs_addon("reports")
def test_noise_in_a_fine_tune_that_helped_is_no_fault(project, unbroken):
    from steadygpt.addons.reports.history import read_history
    from steadygpt.addons.reports.learning import faults

    project.fit("--model.init_from", unbroken.run(), "--model.peak_lr=0.005").ok()
    run = read_history(str(project.run()))
    run.logged.curves["train_loss"] = {step: 2.0 + (step > 8) for step in range(1, 25)}
    assert "rate_too_high" not in [fault.kind for fault in faults(run)]
    run.record["verdict"]["initial_bits_per_byte"] = 0.1
    assert "rate_too_high" in [fault.kind for fault in faults(run)]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("kept", [0, 1])
def test_the_verdict_names_the_weights_that_it_checked(project, monkeypatch, kept):
    sampled = []

    def measure(model, *args):
        sampled.append(model.network.head.weight.detach().clone())
        return Recitation(checked_bytes=1000, recited_bytes=500, longest="a private passage")

    monkeypatch.setattr(judging, "measure_recitation", measure)
    worsening = "--model.warmup=0.9", "--model.peak_lr=3", "--model.min_lr=3"
    flags = f"--checkpoint.save_top_k={kept}", f"--sample.max_new_tokens={kept}"
    said = project.fit(*worsening, *flags).ok().out
    record = project.record()
    assert record["best_step"] < record["step"]
    last = steadygpt.load(project.run() / "checkpoints/last.ckpt").network.head.weight
    assert ("The last checkpoint recites" in said) == sampled[0].equal(last) == (not kept)
    assert ("private" in record["verdict"]["longest_recited"]) == bool(kept)


def test_a_part_that_fails_costs_the_run_nothing(project, monkeypatch):
    monkeypatch.setattr(baseline, "kneser_ney_bits", None)
    assert "measuring it failed" in " ".join(project.fit().ok().out.split())
    assert project.record()["verdict"]["recited_share"] == 0


def test_the_verdict_says_what_was_only_sampled(project, story):
    project.text.write_text(story)
    result = project.fit("--trainer.limit_val_batches=0.5", "--data.max_train_bytes=8000").ok()
    said = " ".join(result.out.split())
    assert re.search(r"of the first (49|50)% of the held-out", said) and "It read a sample" in said


def test_any_overlap_of_the_held_out_text_is_in_the_verdict_and_the_card(project):
    rows = [{"prompt": f"What follows {n}?", "completion": f"Answer {n % 5}."} for n in range(50)]
    write_rows("chats.jsonl", rows)
    flags = "--data.path=chats.jsonl", "--data.context_length=96", "--trainer.max_steps=6"
    said = project.fit(*flags).ok().out
    assert project.record()["verdict"]["answers_in_training"] == 1
    project.steady("export", project.run(), "--format=hf", "--output=model").ok()
    for text in (said, Path("model/README.md").read_text()):
        assert "100% of the held-out answers are also in the training" in " ".join(text.split())


@pytest.mark.slow
def test_a_small_overlap_is_told_too(project, story):
    project.text.write_text(story)
    said = " ".join(project.fit("--trainer.max_steps=6").ok().out.split())
    overlap = project.record()["data"]["val_overlap"]
    assert 0 < overlap < 0.05
    assert f"{overlap:.1%} of the held-out text is also in the training text" in said


# Advice


def advice_of(project, said):
    """All that the closing lines, the verdict and the report recommend."""
    with without_plots():
        report = project.steady("report", project.run()).ok().out
    return " ".join((said.partition("\nFinished")[2] + report).split())


@pytest.mark.slow
def test_a_single_validation_of_an_overfitted_model_gives_no_advice(project):
    flags = "--model.emb_dim=64 --model.dropout=0 --data.batch_size=16 --trainer.max_steps=250 "
    flags += "--trainer.accumulate_grad_batches=1 --trainer.val_check_interval=1000"
    said = advice_of(project, project.fit(*flags.split(), "--model.peak_lr=0.01").ok().out)
    verdict = project.record()["verdict"]
    assert verdict["bits_per_byte"] > 1.3 * verdict["baseline_bits_per_byte"]
    for advice in ("Train on", "longer", "more steps", "Add text", "init_from", "peak_lr"):
        assert advice not in said


def test_training_on_is_advised_where_the_validation_loss_was_falling(project):
    said = project.fit("--trainer.max_steps=8").ok().out
    earlier, last = (loss for _, loss in sorted(read_validation_losses(project).items()))
    assert f"still falling at the end, from {earlier:.3f} to {last:.3f}" in " ".join(said.split())
    assert "\nTrain on " in said


def test_training_on_is_not_advised_where_the_validation_loss_rose(project):
    said = project.fit("--model.warmup=0.9", "--model.peak_lr=3", "--model.min_lr=3").ok().out
    losses = read_validation_losses(project)
    best, last = min(losses.values()), losses[max(losses)]
    assert f"rose from {best:.3f} to {last:.3f}" in " ".join(said.split())
    assert "\nTrain on " not in said


def read_validation_losses(project):
    return dict(curves(project.run())["val_loss"])


# Where and when it is measured


@pytest.mark.slow
def test_the_verdict_and_the_closing_sample_use_the_runs_device(project, monkeypatch):
    devices = []
    language_model = steadygpt.GPTModule.language_model

    def noting_its_device(module):
        devices.append(next(module.parameters()).device.type)
        return language_model(module)

    monkeypatch.setattr(steadygpt.GPTModule, "language_model", noting_its_device)
    flags = "--trainer.accelerator=cuda --model.fast_gpu=false --trainer.logger=false"
    with SimulatedDevice("cuda"):
        said = project.fit(*flags.split(), "--trainer.max_steps=6").ok().out
    assert "\nSample " in said and project.record()["verdict"]["recited_share"] == 0
    assert devices == ["cuda", "cuda"]


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "flags",
    [
        "--trainer.limit_val_batches=0.7",
        "--early_stopping.min_delta=100 --early_stopping.patience=1 --checkpoint.save_top_k=0",
        "--model.warmup=0.9 --model.peak_lr=3 --model.min_lr=3 --model.lora_rank=2",
    ],
)
@pytest.mark.parametrize("status", [None, "running"])
def test_resuming_adds_the_verdict_of_a_run_that_was_killed_before_it(
    project, unbroken, flags, status
):
    project.fit("--model.init_from", unbroken.run(), *flags.split()).ok()
    record = project.record()
    verdict = record.pop("verdict")
    record["status"] = status or record["status"]
    (project.run() / "run.json").write_text(json.dumps(record))
    assert "\nVerdict " in project.resume().ok().out
    assert project.record()["verdict"] == verdict and verdict["initial_bits_per_byte"]
    assert "Verdict" not in project.resume().ok().out


@pytest.mark.slow
def test_a_resume_that_scores_other_tokens_compares_nothing(project, unbroken):
    project.interrupt(2, "--model.init_from", unbroken.run())
    said = project.resume("--trainer.limit_val_batches=1").ok().out
    assert "did not score it on the same tokens" in " ".join(said.split())
    assert project.record()["verdict"]["initial_bits_per_byte"] is None


# What the last release stored

RELEASED_VERDICT = {
    "bits_per_byte": 1.274,
    "scored_share": 1,
    "scored_bytes": 7500,
    "seen_by_base": 0,
    "base_recites": False,
    "baseline_bits_per_byte": 2.412,
    "baseline_fitted_share": 1.0,
    "initial_bits_per_byte": 1.477,
    "initial_margin": 0.012,
    "recited_share": 0.0,
    "longest_recited": "",
    "sampled_bytes": 900,
    "searched_share": 1.0,
    "sampled_is_best": True,
    "can_train_on": True,
    "next_step": "Nothing shows that the text is used up, so train for longer.",
    "next_command": "",
    "left_out": {},
}


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.0, 0.4])
def test_a_released_verdict_shows_what_it_measured_and_clears_nothing(project, own_cache, share):
    project.fit("--trainer.max_steps=6").ok()
    record = project.record() | {"verdict": RELEASED_VERDICT | {"recited_share": share}}
    (project.run() / "run.json").write_text(json.dumps(record))
    said = advice_of(project, "")
    assert "needs 1.274 bits per byte" in said and "which needs 2.412" in said
    assert "1.477" not in said and "train for longer" not in said
    assert ("It recites: 40% of 900" if share else "recites is not checked") in said
    assert "version_0" in project.steady("runs", project.run().parent).ok().out
    project.steady("cache", "--clear").ok()
    project.steady("export", project.run(), "--format=hf", "--output=model").ok()
    lineage = json.loads(Path("model/steadygpt_lineage.json").read_text())
    assert lineage["recites"] is (True if share else None)


@pytest.mark.slow
def test_a_released_export_vouches_for_nothing(project, unbroken):
    project.steady("export", unbroken.run(), "--format=hf", "--output=base").ok()
    file = Path("base/steadygpt_lineage.json")
    lineage = json.loads(file.read_text())
    assert lineage["recites"] is False
    file.write_text(json.dumps({"training_sets": lineage["training_sets"], "recites": False}))
    project.fit("--model.init_from=base", "--trainer.max_steps=6").ok()
    assert project.record()["verdict"]["base_recites"] is None
    project.steady("export", project.run(), "--format=hf", "--output=tuned").ok()
    assert json.loads(Path("tuned/steadygpt_lineage.json").read_text())["recites"] is None


@pytest.mark.slow
def test_a_damaged_lineage_is_refused(project, unbroken):
    project.steady("export", unbroken.run(), "--format=hf", "--output=base").ok()
    Path("base/steadygpt_lineage.json").write_text("{")
    project.fit("--model.init_from=base").refused("steadygpt_lineage.json of base is not valid")
