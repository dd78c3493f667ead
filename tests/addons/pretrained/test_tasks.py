import json
import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from tokenizers import Tokenizer

from steadygpt import load
from steadygpt.model.gpt import GPT
from tests.extending.test_research import mine  # noqa: F401
from tests.helpers import peer
from tests.support.families import tiny_model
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


def harness_model(model, **options):
    peer("lm_eval")
    from steadygpt.addons.pretrained.harness_model import HarnessModel

    return HarnessModel(model, **options)


def both_models(folder):
    theirs = peer("lm_eval.models.huggingface").HFLM(str(folder), device="cpu")
    return harness_model(load(folder, "cpu")), theirs


def written(model, options, prompts=("The old man", "Nine steps")):
    torch.manual_seed(0)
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
        {"num_beams": 3, "no_repeat_ngram_size": 2},
        {"min_new_tokens": 2, "bad_words_ids": [[65]]},
        {"do_sample": True, "temperature": 2.0, "min_p": 0.1},
        {"do_sample": True, "temperature": 5.0, "top_k": 1},
        {"temperature": 5.0, "top_p": 1e-6},
    ):
        options = {"max_gen_toks": 20} | options
        assert written(ours, options) == written(theirs, options), options


def test_the_ids_are_those_of_tokenizer_json_whatever_the_family(bases):
    """transformers would read the text of any Qwen2 as Qwen does, one digit at a time."""
    shutil.copytree(bases["qwen2"], "model")
    definition = json.loads(Path("model/tokenizer.json").read_text())
    definition["pre_tokenizer"]["pretokenizers"][0]["pattern"] = {"Regex": "."}
    Path("model/tokenizer.json").write_text(json.dumps(definition))
    ours, theirs = both_models("model")
    text = "The old man"
    assert ours.tok_encode(text) == Tokenizer.from_file("model/tokenizer.json").encode(text).ids
    assert ours.tok_encode(text) != theirs.tok_encode(text)
    assert type(ours.model) is type(theirs.model)


@pytest.mark.parametrize("change", ["of the source", "in a module around it"])
def test_a_network_that_transformers_lacks_is_scored_as_itself(bases, monkeypatch, change):
    """Doubled logits are those of a model whose last norm has twice the weights."""
    _, theirs = both_models(bases["llama3"])
    theirs.model.model.norm.weight.data *= 2
    model = load(bases["llama3"], "cpu")
    if change == "of the source":
        features = GPT.features
        monkeypatch.setattr(GPT, "features", lambda *given: 2 * features(*given))
    else:
        model.network = torch.nn.Sequential(model.network)
        model.network.register_forward_hook(lambda _module, _inputs, logits: 2 * logits)
    ours = harness_model(model, batch_size=2)

    requests = [SimpleNamespace(args=pair) for pair in [("The old", " man"), ("", "Nine steps")]]
    scores = [score for score, _ in ours.loglikelihood(requests)]
    assert scores == pytest.approx([score for score, _ in theirs.loglikelihood(requests)], abs=1e-4)
    for options in ({"max_gen_toks": 8}, {"max_gen_toks": 8, "num_beams": 3}):
        prompts = ("The", "The old man went down")
        assert written(ours, options, prompts) == written(theirs, options, prompts)


def test_answers_longer_than_the_context_are_scored_and_written(bases, story):
    model = load(bases["gpt2"], "cpu")
    model.context_length = 16
    ours = harness_model(model)
    pairs = [("The", " old"), ("The", " " + story[:300]), ("Nine", " steps")]
    scores = ours.loglikelihood([SimpleNamespace(args=pair) for pair in pairs])
    assert [score for score, _ in scores] == pytest.approx(model.log_likelihoods(pairs), abs=1e-3)

    ids = model.tokenizer.encode("The old man")
    for _ in range(30):
        ids.append(int(model.network(torch.tensor([ids[-16:]]))[0, -1].argmax()))
    requests = [SimpleNamespace(args=("The old man", {"max_gen_toks": n})) for n in (30, 2)]
    long, short = ours.generate_until(requests)
    assert "The old man" + long == model.tokenizer.decode(ids)
    assert short and long.startswith(short.rstrip("\ufffd")) and long != short


@pytest.mark.slow
def test_the_options_of_the_model_and_of_generating_are_passed_on(steady, bases, tasks):
    model_args = "batch_size=3,add_bos_token=False"
    options = {"gen_kwargs": "num_beams=2,max_gen_toks=9", "system_instruction": "Go on."}
    flags = [f"--{name}={value}" for name, value in options.items()]
    evaluate = "evaluate", bases["llama3"], "--tasks=last.yaml,written.yaml", "--json"
    ours = steady(*evaluate, f"--model_args={model_args}", *flags).json()["results"]
    theirs = peer("lm_eval").simple_evaluate(
        "hf",
        f"pretrained={bases['llama3']},{model_args}",
        ["last.yaml", "written.yaml"],
        device="cpu",
        bootstrap_iters=0,
        task_manager=peer("lm_eval.tasks").TaskManager(include_defaults=False),
        **options,
    )["results"]
    for task, key in [("last", "perplexity,none"), ("written", "chrf,none")]:
        assert ours[task][key] == pytest.approx(theirs[task][key], rel=1e-4)
    steady(*evaluate, "--model_args=peft=adapter").refused("--model_args has peft")
    unknown = steady(*evaluate, "--gen_kwargs=mine=1")
    assert unknown.status == 2 and "mine" in unknown.err.splitlines()[-1]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("family", ["gemma3", "mamba", "mixtral", "qwen3_5"])
def test_another_family_is_asked_as_by_the_hf_model(family):
    folder = tiny_model(family, Path("base"))
    ours = harness_model(load(folder, "cpu"))
    theirs = peer("lm_eval.models.huggingface").HFLM(str(folder), device="cpu", dtype="float32")
    assert type(ours.model) is type(theirs.model)
    requests = [SimpleNamespace(args=pair) for pair in [("The old", " man"), ("", "Nine steps")]]
    scores = [score for score, _ in ours.loglikelihood(requests)]
    assert scores == pytest.approx([score for score, _ in theirs.loglikelihood(requests)], abs=1e-4)
    assert written(ours, {"max_gen_toks": 4}) == written(theirs, {"max_gen_toks": 4})


@pytest.mark.slow
def test_a_run_of_a_network_of_ones_own_is_scored(project, mine, tasks):  # noqa: F811
    project.fit("--model.network=mine.ParallelGPT", "--trainer.max_steps=4").ok()
    flags = "--network=mine.ParallelGPT", "--tasks", ",".join(tasks), "--limit=2", "--json"
    results = project.steady("evaluate", project.run(), *flags).json()["results"]
    assert results.keys() == KINDS.keys()
    rows = [json.loads(line) for line in Path("rows.jsonl").read_text().splitlines()[:2]]
    model = load(project.run(), "cpu", "mine.ParallelGPT")
    likelihoods = model.log_likelihoods([(row["start"], row["rest"]) for row in rows])
    expected = math.exp(-sum(likelihoods) / 2)
    assert results["last"]["perplexity,none"] == pytest.approx(expected, rel=1e-3)
