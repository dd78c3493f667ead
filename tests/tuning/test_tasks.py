from pathlib import Path

import pytest
import torch
import yaml

from steadygpt import load
from tests.helpers import peer
from tests.tuning.conftest import write_rows

KINDS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "last": {"output_type": "loglikelihood", "metric_list": [{"metric": "perplexity"}]},
    "whole": {
        "output_type": "loglikelihood_rolling",
        "doc_to_target": "long",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "written": {
        "output_type": "generate_until",
        "generation_kwargs": {"until": ["e."], "max_gen_toks": 6, "do_sample": False},
        "metric_list": [{"metric": "chrf"}],
    },
}


@pytest.fixture
def tasks(story, monkeypatch):
    peer("lm_eval")
    monkeypatch.setattr(peer("datasets.config"), "HF_DATASETS_CACHE", Path("data").absolute())
    monkeypatch.setattr(peer("datasets.config"), "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(peer("huggingface_hub.constants"), "HF_HUB_OFFLINE", True)
    lines = [line for line in story.splitlines() if len(line) > 60][:8]
    rows = [
        {"start": line[:30], "rest": line[30:38], "long": line * 9, "label": n % 2}
        | {"choices": [line[30:40], line[45:]]}
        for n, line in enumerate(lines)
    ]
    shared = {"dataset_path": "json", "test_split": "test", "doc_to_text": "start"}
    shared["dataset_kwargs"] = {"data_files": {"test": write_rows("rows.jsonl", rows)}}
    for name, kind in KINDS.items():
        task = {"task": name, "doc_to_target": "rest"} | shared | kind
        Path(f"{name}.yaml").write_text(yaml.safe_dump(task))
    return [f"{name}.yaml" for name in KINDS]


@pytest.mark.parametrize(("family", "as_chat"), [("llama3", False), ("gpt2", True)])
@pytest.mark.slow_after_first
def test_the_scores_are_those_of_the_hf_model_on_the_export(steady, tuned, tasks, family, as_chat):
    run, more = tuned(family), ["--apply_chat_template"] * as_chat
    ours = steady("evaluate", run, "--tasks", ",".join(tasks), "--json", *more).json()["results"]
    steady("export", run, "--format=hf", "--output=out").ok()
    theirs = peer("lm_eval").simple_evaluate(
        "hf",
        {"pretrained": "out"},
        tasks,
        device="cpu",
        bootstrap_iters=0,
        apply_chat_template=as_chat,
        task_manager=peer("lm_eval.tasks").TaskManager(include_defaults=False),
    )["results"]
    metrics = [(t, key) for t in KINDS for key in theirs[t] if "," in key and "stderr" not in key]
    assert len(metrics) == 5
    for task, key in metrics:
        assert ours[task][key] == pytest.approx(theirs[task][key], rel=1e-4), key


def test_the_table_and_the_mistakes(steady, unbroken, tasks):
    evaluate = "evaluate", unbroken.run()
    table = steady(*evaluate, "--tasks=choice.yaml", "--limit=4", "--num_fewshot=1").ok().out
    assert [line.split()[-3] for line in table.splitlines()[1:]] == ["acc", "acc_norm"]
    steady(*evaluate).refused("--text and --tasks")
    steady(*evaluate, "--tasks=none.yaml").refused("no task file")
    steady(*evaluate, "--tasks=choice.yaml", "--stride=2").refused("--stride is for --text")
    steady(*evaluate, "--tasks=choice.yaml", "--apply_chat_template").refused("no chat template")
    Path("rows.jsonl").unlink()
    steady(*evaluate, "--tasks=choice.yaml").refused("could not be loaded", "rows.jsonl")


@torch.no_grad()
def test_batched_log_likelihoods_are_those_of_each_pair_alone(bases, story):
    model = load(bases["llama3"], "cpu")
    pairs = [("", "The"), ("The old", " man went down."), ("The old ", "man"), ("The", "")]
    expected = []
    for context, rest in pairs:
        ids = torch.tensor([0, *model.tokenizer.encode(context + rest)])
        each = model.network(ids[None])[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        expected.append(float(each[len(model.tokenizer.encode(context.rstrip())) :].sum()))
    assert model.log_likelihoods(pairs) == pytest.approx(expected, abs=1e-4)
    score = model.score(story[:2000])
    assert model.log_likelihoods([("", story[:2000])])[0] == pytest.approx(
        -score.loss * score.tokens, rel=0.01
    )
