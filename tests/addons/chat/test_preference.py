"""DPO, against TRL, and as a run like any other."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from steadygpt import PreferenceModule, TextDataModule, load
from steadygpt.addons.lora.adapters import Lora, merged
from steadygpt.addons.pretrained.hf_format import to_transformers
from tests.distributed.job import OVERLAYS, Job, largest_gap
from tests.helpers import ROOT, corpus_of, peer, posix_only, unavailable
from tests.support.deleting import python_without
from tests.support.families import tiny_model
from tests.support.run_state import curves, differences
from tests.support.tuning import tuning, write_rows

PAIRS = ROOT / "configs/texts/ferry_pairs.jsonl"
ROWS = [json.loads(line) for line in PAIRS.read_text().splitlines()]


def preferring(base, *more):
    return ["--model=steadygpt.PreferenceModule", *tuning(base, "--data.path", PAIRS, *more)]


def as_messages(row):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return {key: [{"role": role, "content": row[key]}] for key, role in roles.items()}


def test_trls_and_sharegpts_forms_give_the_same_pairs():
    listed = list(map(as_messages, ROWS))
    whole = [{side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in listed]
    repeated = [
        row | {"prompt": r["prompt"], "messages": row["chosen"]}
        for row, r in zip(whole, ROWS, strict=True)
    ]
    shared = [
        {"conversations": [{"from": "human", "value": row["prompt"]}]}
        | {side: {"from": "gpt", "value": row[side]} for side in ("chosen", "rejected")}
        for row in ROWS
    ]
    openai = [
        {"input": {"messages": row["prompt"]}}
        | {"preferred_output": row["chosen"], "non_preferred_output": row["rejected"]}
        for row in listed
    ]
    anthropic = [
        {side: f"\n\nHuman: {row['prompt']}\n\nAssistant: {row[side]}" for side in whole[0]}
        for row in ROWS
    ]
    printed = [{side: str(np.array(chat)) for side, chat in row.items()} for row in whole]
    twice = [row | {"prompt": r["prompt"]} for row, r in zip(whole, listed, strict=True)]
    cued = [
        [
            {"prompt": cue.format(row["prompt"])} | {side: gap + row[side] for side in whole[0]}
            for row in ROWS
        ]
        for cue, gap in (("\n\nHuman: {}\n\nAssistant:", " "), ("Human: {}\n\nAssistant:\n", ""))
    ]
    forms = listed, whole, repeated, shared, openai, anthropic, printed, twice, *cued
    hashes = {
        corpus_of(write_rows(f"{n}.jsonl", rows)).card.tokens_sha256 for n, rows in enumerate(forms)
    }
    assert hashes == {corpus_of(PAIRS).card.tokens_sha256}


def test_the_pairs_for_one_prompt_lie_on_one_side():
    rows = [row | {"rejected": f"No {n}."} for row in ROWS[:20] for n in range(4)]
    corpus = corpus_of(write_rows("a.jsonl", rows))
    train, val = (corpus.tokenizer.decode(corpus.tokens(part)) for part in ("train", "val"))
    assert all((row["prompt"] in train) != (row["prompt"] in val) for row in rows)


def test_a_named_set_takes_only_its_own_pairs_out_of_training():
    rows = [row | {"rejected": f"No {n}."} for row in ROWS[:20] for n in range(4)]
    held = write_rows("held.jsonl", [rows[0], ROWS[-1]])
    card = corpus_of(write_rows("a.jsonl", rows), val_path=held).card
    assert card.parts["train"].pairs == 79
    assert card.val_question_overlap == 0.5
    assert "50.0% of the validation chats ask what a training chat asks." in card.warnings()


@pytest.mark.parametrize("rank", [None, 4])
def test_the_loss_and_its_gradients_are_trls(bases, transformers, rank, record_property):
    trl, base, rows = peer("trl"), str(bases["llama3"]), ROWS[:6]
    data = TextDataModule(str(PAIRS), val_path=write_rows("six.jsonl", rows), tokenizer=base)
    data.text.inherit(load(base, "cpu").tokenizer.conventions)
    batch = next(iter(data.val_dataloader()))
    torch.manual_seed(0)
    ours = PreferenceModule(
        data.vocab_size, data.context_length, 0.3, init_from=base, lora_rank=rank
    )
    if not rank:
        with torch.no_grad():
            first = ours.log_likelihoods(*batch)
        ours.reference = lambda *_: first
    for weight in ours.parameters():
        weight.data += 0.01 * weight.requires_grad * torch.randn_like(weight)
    (loss := ours.training_step(batch)).backward()

    weights, shape = ours.network.state_dict(), ours.network.shape
    policy, reference = (transformers.AutoModelForCausalLM.from_pretrained(base) for _ in range(2))
    if rank:
        weights = merged(weights, shape, Lora(rank, 2 * rank))
    policy.load_state_dict(to_transformers(weights, shape), strict=False)
    options = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    trainer = trl.DPOTrainer(
        policy,
        reference,
        args=trl.DPOConfig("trl", beta=0.3, **options),
        train_dataset=peer("datasets").Dataset.from_list(list(map(as_messages, rows))),
        processing_class=transformers.AutoTokenizer.from_pretrained(base),
    )
    theirs = trainer.compute_loss(
        policy.train(), trainer.data_collator(list(trainer.train_dataset))
    )
    theirs.backward()
    record_property("loss", abs(loss.item() - theirs.item()))
    assert loss.item() == pytest.approx(theirs.item(), abs=1e-4) and abs(loss.item() - 0.693) > 0.01
    if rank:  # by the chain rule, from the gradient at the merged weight
        layer, at_merged = (
            ours.network.blocks[1].mlp.up,
            policy.model.layers[1].mlp.up_proj.weight.grad,
        )
        assert_close(layer.lora_b.grad, 2 * at_merged @ layer.lora_a.T, atol=1e-4, rtol=0)
        assert_close(layer.lora_a.grad, 2 * layer.lora_b.T @ at_merged, atol=1e-4, rtol=0)
    else:
        named = ours.network.named_parameters(remove_duplicate=False)
        gradients = to_transformers({name: each.grad for name, each in named}, shape)
        for name, weight in policy.named_parameters():
            assert_close(gradients[name], weight.grad, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("config_asks", "fuses_loss"), [(True, True), (False, True), (False, False)]
)
def test_experts_add_trls_balancing_loss_in_training(bases, transformers, config_asks, fuses_loss):
    trl, rows = peer("trl"), ROWS[:6]
    if not hasattr(trl.DPOConfig, "router_aux_loss_coef"):
        unavailable("this version of TRL has no balancing loss")
    tokenizer = transformers.AutoTokenizer.from_pretrained(bases["llama3"])
    keys = {"output_router_logits": config_asks, "router_aux_loss_coef": 0.5}
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 256}
    base = str(tiny_model("mixtral", Path("base").absolute(), **keys, **sizes))
    tokenizer.save_pretrained(base)
    data = TextDataModule(str(PAIRS), val_path=write_rows("six.jsonl", rows), tokenizer=base)
    data.text.inherit(load(base, "cpu").tokenizer.conventions)
    batch = next(iter(data.val_dataloader()))
    ours = PreferenceModule(data.vocab_size, data.context_length, init_from=base, dropout=0.0)
    ours.fuses_loss = fuses_loss
    with torch.no_grad():
        first = ours.eval().log_likelihoods(*batch)
    ours.reference = lambda *_: first
    assert ours.validation_step(batch).item() == pytest.approx(np.log(2))
    (loss := ours.train().training_step(batch)).backward()

    open_model = transformers.AutoModelForCausalLM.from_pretrained
    policy, reference = (open_model(base, dtype=torch.float32) for _ in range(2))
    options = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    trainer = trl.DPOTrainer(
        policy,
        reference,
        args=trl.DPOConfig("trl", **options),
        train_dataset=peer("datasets").Dataset.from_list(list(map(as_messages, rows))),
        processing_class=tokenizer,
    )
    their_batch = trainer.data_collator(list(trainer.train_dataset))
    (theirs := trainer.compute_loss(policy.train(), their_batch)).backward()
    assert loss.item() == pytest.approx(theirs.item(), abs=1e-5) and loss.item() > 1
    gradients = {name: weight.grad for name, weight in ours.network.model.named_parameters()}
    expected = {name: weight.grad for name, weight in policy.named_parameters()}
    assert_close(gradients, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 4])
def test_it_learns_resumes_exactly_and_exports(project, bases, steady, rank):
    flags = preferring(bases["llama3"], f"--model.lora_rank={rank}", "--model.dropout=0.05")
    stops = "--trainer.callbacks+=tests.extending.edits.StopsAt"
    project.fit(*flags, stops).ok()
    with pytest.MonkeyPatch.context() as stopping:
        stopping.setenv("STOP_AT", "3 SIGTERM")
        assert project.fit(*flags, stops).status == 143
    project.fit(*flags, stops, "--auto_resume").ok()
    assert differences(project.run(0), project.run(1)) == []
    logged = curves(project.run())
    assert logged["val_reward_accuracy"][-1][1] == 1 and logged["val_reward_margin"][-1][1] > 0
    assert len(logged["reward_margin"]) == len(logged["reward_accuracy"]) == 8
    assert not {"val_perplexity", "val_bits_per_byte"} & logged.keys()
    scores = steady(
        "validate", "--ckpt_path", project.run(), "--json", "--data.batch_size=5"
    ).json()
    assert scores["val_loss"] == pytest.approx(project.record()["best_val_loss"], abs=1e-5)
    steady("export", project.run(), "--format=gguf", "--output=a.gguf").ok()
    steady("chat", project.run(), "--prompt=Why?", "--max_new_tokens=2").ok()


@pytest.mark.slow
@posix_only
@pytest.mark.parametrize("overlay", OVERLAYS)
@pytest.mark.parametrize("rank", [0, 4])
def test_two_processes_match_one(project, bases, overlay, rank):
    flags = preferring(bases["llama3"], f"--model.lora_rank={rank}", "--data.val_fraction=0.09")
    flags += ["--data.global_batch_size=6", "--trainer.accumulate_grad_batches=1"]
    flags += ["--trainer.val_check_interval=4", "--model.peak_lr=0.002"]
    project.fit(*flags).ok()
    Job.fit(project, *OVERLAYS[overlay], *flags).ok()
    for tag in (
        "train_loss",
        "val_loss",
        "reward_margin",
        "val_reward_margin",
        "val_reward_accuracy",
    ):
        assert largest_gap(project.run(0), project.run(1), tag) < 1e-3, tag


def test_tuning_on_the_chosen_answers_holds_out_the_prompts_that_the_pairs_do():
    def held_out(corpus):
        text = corpus.tokenizer.decode(corpus.tokens("val"))
        return {row["prompt"] for row in ROWS if row["prompt"] in text}

    whole = [
        {side: row["prompt"] + row[side] for side in ("chosen", "rejected")}
        for row in map(as_messages, ROWS)
    ]
    file = write_rows("a.jsonl", [row | {"messages": row["chosen"]} for row in whole])
    for path, ignored in ((PAIRS, ()), (file, ()), (file, ("chosen",))):
        chats = corpus_of(path, ignore_fields=("rejected", *ignored))
        assert chats.card.parts["train"].chats and chats.card.example_sides == 1
        assert held_out(chats) == held_out(corpus_of(PAIRS)) != set()


@pytest.mark.slow
def test_held_out_pairs_that_the_base_was_tuned_on_are_told(project, bases):
    project.fit(
        *tuning(bases["llama3"], "--data.path", PAIRS, "--data.ignore_fields+=rejected")
    ).ok()
    assert "Its base was trained" not in project.fit(*preferring(project.run())).ok().out
    said = project.fit(*preferring(project.run(), "--data.split_seed=1")).ok().out
    assert "Its base was trained" in said and project.record(2)["verdict"]["seen_by_base"] > 0.5


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 4])
def test_the_verdict_shows_the_harm_of_too_high_a_rate(project, bases, steady, rank):
    as_chats = "--data.path", PAIRS, "--data.ignore_fields+=rejected"
    project.fit(*tuning(bases["llama3"], *as_chats, "--trainer.max_steps=40")).ok()
    flags = preferring(project.run(), f"--model.lora_rank={rank}")
    said = project.fit(*flags, "--model.peak_lr=0.5").ok().out
    assert "Tuning made the model worse" in said and "\nTrain on" not in said
    gentle = "--model.peak_lr=1e-4", "--model.min_lr=1e-5"
    assert "worse" not in project.fit(*flags, *gentle).ok().out
    # Both losses are what a chat run scores on the chosen answers.
    verdict = project.record(1)["verdict"]
    assert verdict["initial_chosen_loss"] == pytest.approx(project.record()["best_val_loss"], 1e-4)
    scoring = "validate", "--config", project.config, *tuning(project.run(1), *as_chats), "--json"
    assert verdict["chosen_loss"] == pytest.approx(steady(*scoring).json()["val_loss"], 1e-3)
    assert verdict["recited_share"] is not None


def test_pairs_and_chats_are_not_taken_for_one_another(project, bases):
    project.fit(*tuning(bases["llama3"], "--data.path", PAIRS)).refused("preference.yaml")
    project.fit("--model=steadygpt.PreferenceModule", *tuning(bases["llama3"])).refused("'chosen'")
    write_rows("a.jsonl", [*ROWS, {"prompt": "a", "completion": "b"}])
    project.fit(*preferring(bases["llama3"], "--data.path=a.jsonl")).refused("two runs")
    assert not project.run().exists()


@pytest.mark.slow
def test_all_weights_are_tuned_without_the_add_on_lora(tmp_path):
    python = python_without(["lora"], tmp_path / "source")
    flags = "--model=steadygpt.PreferenceModule", "--data.path", PAIRS, "--data.tokenizer=bytes"
    tiny = "--model.n_layers=1", "--model.n_heads=2", "--model.emb_dim=16", "--trainer.max_steps=2"
    said = python("-m", "steadygpt", "fit", *flags, *tiny)
    assert said.returncode == 0 and "pairs ranked right" in said.stdout, said.stderr
