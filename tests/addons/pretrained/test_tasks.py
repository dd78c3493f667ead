import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml

from steadygpt import UserError, load
from tests.helpers import peer
from tests.support.tuning import write_rows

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
@pytest.mark.slow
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


def both_models(folder):
    peer("lm_eval")
    from steadygpt.addons.pretrained.harness import HarnessModel

    theirs = peer("lm_eval.models.huggingface").HFLM(str(folder), device="cpu")
    return HarnessModel(load(folder, "cpu")), theirs


def written(model, options, prompts=("The old man", "Nine steps")):
    return model.generate_until([SimpleNamespace(args=(each, options)) for each in prompts])


@pytest.mark.parametrize("family", ["llama3", "qwen2"])  # the first trims a message
def test_an_assistant_prefix_is_continued_as_by_the_hf_model(bases, family):
    ours, theirs = both_models(bases[family])
    for prefix in ("It is", "It is ", "", " ", "Why?\n", "<|"):
        chat = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": prefix}]
        assert ours.apply_chat_template(chat, False) == theirs.apply_chat_template(chat, False)


@pytest.mark.parametrize("own", [{}, {"repetition_penalty": 1.5, "max_new_tokens": 3}])
def test_generation_options_act_as_in_the_hf_model(bases, own):
    file = Path(shutil.copytree(bases["llama3"], "model"), "generation_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | own))
    ours, theirs = both_models("model")
    for options in (
        {"num_beams": 1, "min_p": 0.5},
        {"repetition_penalty": 3.0, "until": "e"},
        {"max_length": 12},
        {"do_sample": True, "temperature": 5.0, "top_k": 1},
        {"temperature": 5.0, "top_p": 1e-6},
    ):
        options = {"max_gen_toks": 20} | options
        assert written(ours, options) == written(theirs, options), options


def test_sampling_keeps_to_the_50_likeliest_and_other_options_are_refused(bases):
    ours, _ = both_models(bases["gpt2"])
    sampled = {"do_sample": True, "temperature": 100.0, "max_gen_toks": 1}
    torch.manual_seed(0)
    assert 25 < len({*written(ours, sampled, ["The"] * 200)}) <= 50
    assert len({*written(ours, sampled | {"top_k": 0}, ["The"] * 200)}) > 50
    for name, value in {"num_beams": 2, "min_p": 0.1, "min_new_tokens": 1, "mine": "a"}.items():
        with pytest.raises(UserError, match=f"{name} is {value} in the task"):
            written(ours, sampled | {name: value})
    with pytest.raises(UserError, match="no temperature"):
        written(ours, {"do_sample": True})
    ours.model.tokenizer.conventions.generation["no_repeat_ngram_size"] = 2
    with pytest.raises(UserError, match="no_repeat_ngram_size is 2 in the model's"):
        written(ours, {})


def test_a_special_token_can_be_a_stop(bases, monkeypatch):
    ours, _ = both_models(bases["qwen2"])
    tokens = [[token] for token in ours.tok_encode("The<|im_start|> old<|im_end|> man")]
    monkeypatch.setattr(
        "steadygpt.addons.pretrained.harness.continue_tokens", lambda *_: iter(tokens)
    )
    assert written(ours, {"until": ["<|im_end|>"]}, ["a"]) == ["The old"]
