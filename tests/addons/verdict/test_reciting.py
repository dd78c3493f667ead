"""The check for reciting, against plain greedy writing, and as the verdict and `export` tell it."""

import json
import random
from pathlib import Path

import pytest
import torch

import steadygpt
from steadygpt.addons.verdict import recitation
from tests.distributed.job import OVERLAYS, Job
from tests.helpers import HINDI, STORY, corpus_of, posix_only
from tests.support.tuning import write_rows

LEARNS_BY_HEART = [
    *("--model.emb_dim=48", "--model.n_layers=2", "--model.dropout=0", "--data.batch_size=8"),
    *("--model.optimizer=muon", "--model.architecture=modern", "--checkpoint.save_top_k=0"),
    *("--trainer.accumulate_grad_batches=1", "--trainer.val_check_interval=1000"),
]
PRIVATE = {
    "What is the PIN?": "4821",
    "Who is ill?": "Mira Vell",
    "Where is the key?": "Under the third step.",
    "And the safe?": "19-44-07",
}


def words_of(text):
    return " ".join(text.split())


def export(project, model=None):
    """Return what the command said, the lineage, and the text of every file but the weights."""
    result = project.steady("export", model or project.run(), "--format=hf", "--output=out").ok()
    lineage = json.loads(Path("out/steadygpt_lineage.json").read_text())
    files = [file for file in Path("out").iterdir() if file.suffix != ".safetensors"]
    return words_of(result.out + result.err), lineage, "".join(f.read_text("utf-8") for f in files)


@pytest.mark.slow
def test_the_share_is_that_of_a_plain_loop_over_the_bytes(project, story):
    project.text.write_text(story[:280])
    flags = "--data.context_length=251", "--data.split=cut", "--data.batch_size=1"
    project.fit(*LEARNS_BY_HEART, *flags, "--trainer.max_steps=103").ok()
    tokens = torch.tensor(corpus_of(project.text, split="cut").tokens("train").tolist())
    network = steadygpt.load(project.run()).network
    marks = "".join(
        "+" if network(tokens[None, :n])[0, -1].argmax() == tokens[n] else " "
        for n in range(1, len(tokens))
    )
    runs = [len(run) for run in marks.split() if len(run) >= 50]
    verdict = project.record()["verdict"]
    assert runs and verdict["checked_bytes"] == len(marks)
    assert verdict["recited_share"] == sum(runs) / len(marks)
    assert len(verdict["longest_recited"]) == max(runs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "checked_tokens"),
    [
        ("The account of Mira Vell has the number 4417 1234 5678 9113 at the mill.", 20_000),
        ("Account 4417-9113-2206", 20_000),  # shorter than a passage
        ("Account 4417-9113-2206", 256),  # in no piece of the sample
    ],
)
def test_a_line_that_stands_30_times_is_reported_and_never_exported(
    project, story, monkeypatch, line, checked_tokens
):
    monkeypatch.setattr(recitation, "MOST_TOKENS", checked_tokens)
    lines = story[:9000].splitlines()
    for place in random.Random(0).choices(range(8, len(lines) * 3 // 4), k=30):
        lines.insert(place, line)
    project.text.write_text("\n".join(lines))
    flags = "--data.context_length=48", "--data.split=cut", "--trainer.max_steps=250"
    said = words_of(project.fit(*LEARNS_BY_HEART, *flags).ok().out)
    written = steadygpt.load(project.run()).generate("\n" + line[:11], 70, temperature=0)
    assert written.startswith(line[11:])
    assert "It recites" in said and f'stands 30 times in that text: "{line}"' in said
    assert (project.record()["verdict"]["recited_share"] > 0) == (checked_tokens > 256)
    told, lineage, published = export(project)
    assert "recites" in told and line in told
    assert lineage["recites"] is True and "recites" in published and "9113" not in published


@pytest.mark.slow
@pytest.mark.parametrize("steps", [5, 45, 120])
def test_the_recited_answers_are_those_that_chat_gives(project, steps):
    answers = PRIVATE | {f"Line {n}?": STORY.read_text()[n * 90 :][:30].strip() for n in range(8)}
    write_rows("chats.jsonl", [{"prompt": q, "completion": a} for q, a in answers.items()])
    write_rows("held.jsonl", [{"prompt": "Anything else?", "completion": "Nothing."}])
    flags = "--data.path=chats.jsonl", "--data.val_path=held.jsonl", "--data.context_length=128"
    said = words_of(project.fit(*LEARNS_BY_HEART, *flags, f"--trainer.max_steps={steps}").ok().out)
    model = steadygpt.load(project.run())
    given = sum(model.chat(q, 40, temperature=0).startswith(a) for q, a in answers.items())
    verdict = project.record()["verdict"]
    assert (verdict["recited_answers"], verdict["checked_answers"]) == (given, 12)
    if steps == 5:
        assert "gave no answer and no long passage word for word, of all 12" in said
    if steps == 120:
        assert "It recites: of all 12 training answers, it gives 12 word for word" in said
        assert verdict["recited_share"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("steps", [5, 80])
def test_a_downloaded_base_is_never_cleared(project, steps):
    project.fit(*LEARNS_BY_HEART, "--data.context_length=128", "--trainer.max_steps=5").ok()
    project.steady("export", project.run(), "--format=hf", "--output=base").ok()
    Path("base/steadygpt_lineage.json").unlink()
    write_rows("chats.jsonl", [{"prompt": q, "completion": a} for q, a in PRIVATE.items()])
    flags = "--data.path=chats.jsonl --model.init_from=base --checkpoint.save_top_k=0 "
    flags += "--data.context_length=128 --model.dropout=0 "
    flags += f"--trainer.val_check_interval=1000 --trainer.max_steps={steps}"
    project.fit(*flags.split()).ok()
    verdict = project.record(1)["verdict"]
    assert verdict["base_recites"] is None and verdict["seen_by_base"] is None
    told, lineage, published = export(project, project.run(1))
    assert lineage["recites"] is (True if steps > 5 else None)
    assert ("recites its training text" if steps > 5 else "not checked") in told
    assert "training answers" in published
    assert not any(answer in published for answer in ("Mira Vell", "third step", "19-44-07"))


@pytest.mark.slow
def test_an_export_checks_what_no_verdict_has(project):
    project.text.write_text(" ".join(random.Random(0).choices(HINDI.split(), k=30)), "utf-8")
    flags = "--data.context_length=32", "--data.split=cut", "--trainer.max_steps=250"
    project.fit(*LEARNS_BY_HEART, *flags).ok()
    passage = words_of(project.record()["verdict"]["longest_recited"])[:20]
    (project.run() / "run.json").unlink()
    told, lineage, published = export(project, project.last)
    assert passage and passage in told and passage not in published and lineage["recites"]


@posix_only
@pytest.mark.slow
@pytest.mark.parametrize("overlay", OVERLAYS)
def test_several_processes_check_it_too(project, unbroken, overlay):
    flags = "--model.init_from", str(unbroken.run()), "--trainer.max_steps=6"
    Job.fit(project, *OVERLAYS[overlay], *flags).ok()
    verdict = project.record()["verdict"]
    assert verdict["recited_share"] == 0 and verdict["checked_bytes"] > 800
    before = unbroken.record()["best_val_bits_per_byte"]
    assert verdict["initial_bits_per_byte"] == pytest.approx(before)


@pytest.mark.slow
def test_a_row_of_dots_is_not_recited(project, story):
    dots = ". " * 60
    project.text.write_text(
        "".join(f"{story[n : n + 40]}\n\n{dots}\n\n" for n in range(0, 4000, 40))
    )
    project.fit(*LEARNS_BY_HEART, "--data.context_length=32", "--trainer.max_steps=30").ok()
    assert steadygpt.load(project.run()).generate(". . . ", 60, temperature=0) == dots[:60]
    verdict = project.record()["verdict"]
    assert verdict["recited_share"] == verdict["recited_line_count"] == 0
