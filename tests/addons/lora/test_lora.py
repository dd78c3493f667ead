import json
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Trainer
from torch.testing import assert_close

from steadygpt import GPTModule, TextDataModule, UserError, load
from steadygpt.addons.lora.frozen import without_frozen
from steadygpt.addons.review.memory import estimate
from steadygpt.addons.review.of_run import plan_of
from steadygpt.runs import shard_index, shards
from tests.distributed.job import ANY_WIDTH, OVERLAYS, Job, largest_gap
from tests.helpers import best_checkpoint, built, peer, posix_only
from tests.support.run_state import differences, whole_checkpoint
from tests.support.tuning import CHATS, FAMILIES, tuning

IDS = torch.cat([torch.arange(40), torch.arange(360, 400)])[None]


def test_only_the_adapters_move_and_have_optimizer_state(bases, tuned):
    checkpoint = whole_checkpoint(best_checkpoint(tuned("llama3")))
    stored = checkpoint["state_dict"]
    base = load(bases["llama3"], "cpu").network.state_dict(prefix="network.")
    adapters = [weight for name, weight in stored.items() if "lora_" in name]
    assert_close({name: stored[name] for name in base}, base, atol=0, rtol=0)
    assert len(adapters) == 2 * 5 * 2 and all(weight.any() for weight in adapters)
    states = checkpoint["optimizer_states"][0]["state"].values()
    assert [state["exp_avg"].shape for state in states] == [each.shape for each in adapters]


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
@pytest.mark.slow_after_first
def test_trained_merged_and_peft_give_the_same_logits(steady, bases, tuned, transformers, family):
    with torch.enable_grad():
        run = tuned(family)
    merged = load(run, "cpu").network
    ids = torch.cat([IDS, torch.tensor([[merged.shape.vocab_size - 1]])], 1)
    trained = GPTModule.load_from_checkpoint(best_checkpoint(run), map_location="cpu").eval()
    assert_close(trained(ids), merged(ids), atol=1e-4, rtol=0)
    for format in ("hf", "peft"):
        steady("export", run, "--format", format, "--output", format).ok()
    whole = transformers.AutoModelForCausalLM.from_pretrained("hf")
    shutil.copytree(bases[family], bases[family].name)  # the adapter names it without its path
    adapted = peer("peft").AutoPeftModelForCausalLM.from_pretrained("peft").eval()
    for theirs in (whole, adapted):
        assert_close(theirs(ids).logits, merged(ids), atol=1e-4, rtol=0)
    tokens = json.loads(Path("peft/adapter_config.json").read_text()).get("trainable_token_indices")
    expected = {"gpt2": {"wte": [400, 401]}, "qwen2": {"embed_tokens": [1, 2], "lm_head": [1, 2]}}
    assert tokens == expected.get(family)


@pytest.mark.parametrize("more", ["--averaging.last=0.7", "--model.optimizer=muon"])
@pytest.mark.slow
def test_it_resumes_exactly_without_its_base(project, bases, more):
    shutil.copytree(bases["gpt2"], "base")
    flags = tuning("base", "--model.lora_rank=4", "--model.dropout=0.1", more)
    flags.append("--checkpoint.background=true")
    assert "rank 4 and 2 tokens" in project.fit(*flags).ok().out
    project.interrupt(5, *flags)
    shutil.rmtree("base")
    project.resume("--model.lora_rank=2").refused("model.lora_rank: 4 -> 2")
    project.fit(*flags, "--auto_resume").ok()
    assert differences(project.run(0), project.run(1)) == []


@posix_only
@pytest.mark.parametrize("overlay", OVERLAYS)
@pytest.mark.slow
def test_two_processes_match_one_and_resume_exactly(project, bases, overlay):
    flags = [*tuning(bases["gpt2"], "--model.lora_rank=4"), *ANY_WIDTH, "--trainer.max_steps=8"]
    project.fit(*flags).ok()
    Job.fit(project, *OVERLAYS[overlay], *flags).ok()
    assert largest_gap(project.run(0), project.run(1), "train_loss") < 2e-5
    branch = "--ckpt_path", project.top_k(1)[0], "--branch"
    Job.fit(project, *OVERLAYS[overlay], *flags, *branch).ok()
    assert_close(project.weights(1), project.weights(2), atol=0, rtol=0)


def test_the_memory_estimate_counts_only_the_adapters_states(project, bases, steady):
    def gradients(*more):
        run = built("review", "--config", project.config, *tuning(*more))
        return estimate(plan_of(run), 0).gradients

    assert gradients(bases["llama3"], "--model.lora_rank=1") < 0.03 * gradients(bases["llama3"])


def test_mistakes(project, steady, unbroken):
    project.fit("--model.lora_rank=4").refused("--model.init_from")
    steady("export", unbroken.run(), "--format=peft", "--output=a").refused("no LoRA adapters")
    tune = "--model.init_from", unbroken.run(), "--model.lora_rank=2"
    project.fit(*tune, "--model.lora_tokens=[999]").refused("999")
    project.fit(*tune, "--model.lora_alpha=0").refused("model.lora_alpha")
    assert "No effect" in project.fit("--model.lora_alpha=2", "--trainer.max_steps=4").ok().err


@pytest.mark.filterwarnings("ignore:.*(many workers|smaller than the logging interval)")
def test_under_a_users_own_trainer(bases, steady):
    data = TextDataModule(str(CHATS), tokenizer=str(bases["gpt2"]), context_length=160)
    settings = {"init_from": str(bases["gpt2"]), "lora_rank": 2}
    options = {"max_steps": 2, "logger": False, "enable_checkpointing": False, "devices": 1}
    with pytest.raises(UserError, match=r"lora_tokens=\[400, 401\]"):
        Trainer(**options).fit(GPTModule(data.vocab_size, 160, **settings), data)
    trainer = Trainer(**options)
    trainer.fit(GPTModule(data.vocab_size, 160, **settings, lora_tokens=[400, 401]), data)
    trainer.save_checkpoint("a.ckpt")
    assert load("a.ckpt").tokenizer.conventions.end_tokens == [401, 0]
    flags = f"--ckpt_path a.ckpt --data.path {CHATS} --data.context_length 160 --json"
    loss = steady("validate", *flags.split()).json()["val_loss"]
    assert loss == pytest.approx(float(trainer.callback_metrics["val_loss"]), rel=1e-5)


@pytest.mark.slow
def test_the_frozen_weights_are_stored_once_and_a_lone_checkpoint_says_so(project, bases, steady):
    flags = tuning(bases["llama3"], "--model.lora_rank=1", "--trainer.max_steps=12")
    project.fit(*flags).ok()
    (frozen,) = project.run().rglob("frozen_weights")
    base = (bases["llama3"] / "model.safetensors").stat().st_size
    assert frozen.stat().st_size < base and len(project.top_k()) == 2
    assert project.last.stat().st_size < base / 3
    whole = GPTModule.load_from_checkpoint(project.last).state_dict()
    assert_close(whole, project.weights(), atol=0, rtol=0)
    shutil.copy(project.last, "alone.ckpt")
    steady("chat", "alone.ckpt", "--prompt=a").refused("lacks the frozen weights", "shards")
    shutil.copytree(frozen.parent.parent, "shards")
    steady("chat", "alone.ckpt", "--prompt=a", "--max_new_tokens=1").ok()
    project.resume("--branch", "--trainer.max_steps=13").ok()
    shutil.rmtree(project.run(0))
    steady("chat", project.run(1), "--prompt=a", "--max_new_tokens=1").ok()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_frozen_weights_lose_nothing_and_take_no_more_room_than_they_came_in(tmp_path, dtype):
    weights = {"a": (0.05 * torch.randn(300, 200)).to(dtype).float()}
    marked, index = without_frozen(weights, ["a"], tmp_path)
    folder = tmp_path / "shards" / index["folder"]
    stored = shard_index.with_stored_tensors({"state_dict": marked}, folder, index, verify=True)
    assert_close(shards.whole(stored["state_dict"]), weights, atol=0, rtol=0)
    assert (folder / "frozen_weights").stat().st_size < 300 * 200 * dtype.itemsize
