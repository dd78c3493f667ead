"""Models that transformers computes: tuning, resuming and generating, held against transformers."""

import json
import shutil
from itertools import islice
from pathlib import Path

import pytest
import tokenizers
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from steadygpt import GPTModule, TextDataModule, load
from steadygpt.inference.generation import Sampling, continue_tokens
from tests.distributed.job import OVERLAYS, Job, largest_gap
from tests.helpers import STORY, peer, posix_only
from tests.support.families import TINY, VOCABULARY, tiny_model
from tests.support.run_state import curves, differences
from tests.support.tuning import CHATS, write_rows

IDS = torch.randint(VOCABULARY, (2, 40), generator=torch.Generator().manual_seed(0))
SHORT = "--trainer.max_steps=4", "--trainer.val_check_interval=2", "--model.warmup=1"
LORA = pytest.param("--model.lora_rank=2", marks=pytest.mark.needs_addon("lora"))


@pytest.fixture
def theirs(transformers):
    """Opens a folder as a user of transformers would."""
    open_model = transformers.AutoModelForCausalLM.from_pretrained
    return lambda folder: open_model(folder, dtype=torch.float32)


def tuning(family, *more, **changes):
    """Save the family's tiny model as `base`, and return the flags for a short run from it."""
    tiny_model(family, Path("base"), **changes)
    return ["--model.init_from", Path("base").absolute(), "--model.dropout=0", *SHORT, *more]


def change_config(**keys):
    path = Path("base/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


@pytest.mark.parametrize("family", TINY)
@pytest.mark.slow_after_first
def test_its_loss_is_transformers_and_a_killed_run_ends_on_the_same_bits(project, theirs, family):
    flags = tuning(family)
    data = TextDataModule(str(project.text), tokenizer="base", context_length=16)
    data.setup("validate")
    inputs, targets = map(torch.cat, zip(*data.val_dataloader(), strict=True))
    with torch.no_grad():
        logits = theirs("base")(inputs.long()).logits
    expected = F.cross_entropy(logits.flatten(0, 1), targets.long().flatten())
    scores = project.steady("validate", "--config", project.config, *flags, "--json").json()
    assert scores["val_loss"] == pytest.approx(float(expected), abs=1e-4)

    project.fit(*flags).ok()
    project.interrupt(3, *flags)
    shutil.rmtree("base")
    project.steady("fit", "--ckpt_path", project.run(1)).ok()
    assert differences(project.run(0), project.run(1)) == []
    assert not torch.allclose(load(project.run(1), "cpu").network(inputs.long()), logits)


@pytest.mark.parametrize("family", TINY)
def test_its_gradients_and_its_cached_text_are_transformers(theirs, family):
    tiny_model(family, Path("base"))
    network = load("base", "cpu").network
    expected = theirs("base")
    if family == "mixtral":  # whose experts add their loss in training
        network.train()
    loss = network.loss(IDS, F.pad(IDS[:, 1:], (0, 1), value=-100)) / IDS[:, 1:].numel()
    is_text = torch.ones_like(IDS)
    is_text[:, -1] = 0
    expected_loss = expected(IDS, labels=IDS, attention_mask=is_text).loss
    assert_close(loss, expected_loss)
    (loss + expected_loss).backward()
    gradients = {name: weight.grad for name, weight in network.model.named_parameters()}
    expected_gradients = {name: weight.grad for name, weight in expected.named_parameters()}
    assert_close(gradients, expected_gradients, atol=1e-5, rtol=1e-4)

    lengths = []
    network.eval().token_embedding.register_forward_pre_hook(
        lambda layer, inputs: lengths.append(inputs[0].size(1))
    )
    prompt = IDS[0, :12].tolist()
    written = continue_tokens(network, prompt, 128, VOCABULARY, Sampling(temperature=0))
    text = torch.tensor([prompt + [token for (token,) in islice(written, 12)]])
    assert text[0, 12:].equal(expected(text).logits[0, 11:-1].argmax(1))
    assert lengths[-11:] == [1] * 11


@pytest.mark.parametrize("family", ["gemma3", "gemma2", "granite", "phi"])
def test_the_loss_keeps_no_logits_for_the_backward_pass(family):
    network = load(tiny_model(family, Path("base")), "cpu").network
    kept_shapes = []

    def keep(tensor):
        kept_shapes.append(tensor.shape)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        network.loss(IDS, IDS)
    assert kept_shapes and not any(shape[-1:] == (VOCABULARY,) for shape in kept_shapes)


@pytest.mark.parametrize("family", TINY)
@pytest.mark.needs_addon("lora")
@pytest.mark.needs_addon("chat")
@pytest.mark.slow
def test_lora_on_chats_trains_every_adapter_resumes_and_merges(project, theirs, family):
    from steadygpt import adapters_off

    chats = f"--data.path={CHATS}", "--data.context_length=128", "--model.lora_rank=2"
    flags = tuning(family, *chats)
    assert "2 tokens" in project.fit(*flags).ok().out
    project.interrupt(3, *flags)
    base_logits = theirs("base")(IDS).logits
    shutil.rmtree("base")
    project.steady("fit", "--ckpt_path", project.run(1)).ok()
    assert differences(project.run(0), project.run(1)) == []
    assert len(list(project.run().rglob("frozen_weights"))) == 1

    trained = GPTModule.load_from_checkpoint(project.last, map_location="cpu").eval()
    assert all(weight.any() for name, weight in trained.named_parameters() if "lora_" in name)
    merged = load(project.last, "cpu").network
    ids = torch.cat([IDS, torch.full((2, 1), merged.shape.vocab_size - 1)], 1)
    assert_close(trained(ids), merged(ids), atol=1e-4, rtol=0)
    with adapters_off(trained.network):
        assert_close(trained(IDS)[..., :VOCABULARY], base_logits, atol=1e-5, rtol=0)
    project.steady("chat", project.run(), "--prompt=Hello", "--max_new_tokens=3").ok()


@pytest.mark.parametrize("more", ["--model.activation_checkpointing=true", LORA])
@pytest.mark.needs_addon("chat")
@pytest.mark.slow
def test_it_is_tuned_on_preferences(project, more):
    rows = [{"prompt": f"Is {n} odd?", "chosen": "Yes.", "rejected": "No!"} for n in range(40)]
    pairs = "--data.path", write_rows("pairs.jsonl", rows), "--data.context_length=64"
    flags = tuning("gemma2", *pairs, "--model=steadygpt.PreferenceModule", more)
    project.fit(*flags).ok()
    project.fit(*flags, "--ckpt_path", min(project.top_k()), "--branch").ok()
    assert_close(project.weights(1), project.weights(0), atol=0, rtol=0)
    project.steady("chat", project.run(), "--prompt=Hello", "--max_new_tokens=3").ok()


@pytest.mark.parametrize("family", ["mixtral", "mamba", "qwen3_5", "gemma3_vision"])
@pytest.mark.slow
def test_it_trains_in_mixed_precision_with_muon_and_is_a_base_in_turn(project, family):
    project.fit(*tuning(family, "--trainer.precision=bf16-mixed", "--model.optimizer=muon")).ok()
    shutil.rmtree("base")
    project.fit("--model.init_from", project.run(), *SHORT).ok()
    project.steady("evaluate", project.run(1), "--text", project.text).ok()


@posix_only
@pytest.mark.parametrize("overlay", OVERLAYS)
@pytest.mark.slow
def test_two_processes_match_one(project, overlay):
    flags = tuning("gemma3_vision", "--data.batch_size=1", "--data.global_batch_size=2")
    flags.append("--trainer.accumulate_grad_batches=1")
    project.fit(*flags).ok()
    Job.fit(project, *OVERLAYS[overlay], *flags).ok()
    assert largest_gap(project.run(0), project.run(1), "train_loss") < 2e-5


@posix_only
@pytest.mark.needs_addon("chat")
@pytest.mark.parametrize("overlay", OVERLAYS)
@pytest.mark.slow
def test_experts_are_balanced_on_preferences_in_two_processes(project, overlay):
    rows = [{"prompt": f"Say {n}.", "chosen": f"{n}", "rejected": "No"} for n in range(20)]
    pairs = "--data.path", write_rows("pairs.jsonl", rows), "--data.context_length=64"
    more = "--model=steadygpt.PreferenceModule", "--model.activation_checkpointing=true"
    flags = tuning("mixtral", *pairs, *more, output_router_logits=False, router_aux_loss_coef=0.5)
    Job.fit(project, *OVERLAYS[overlay], *flags).ok()
    logged = curves(project.run())
    assert logged["train_loss"][0][1] > 1.5 > logged["val_loss"][0][1]


@pytest.mark.needs_addon("budget")
@pytest.mark.slow
def test_a_budget_times_the_real_network(steady, monkeypatch):
    from steadygpt.addons.budget import device_rules

    timed = []
    time_step = device_rules.time_step

    def watching(module, *arguments):
        timed.append(module.network.shape.name)
        return time_step(module, *arguments)

    monkeypatch.setattr(device_rules, "time_step", watching)
    tiny_model("mamba", Path("base"))
    Path("a.txt").write_text(STORY.read_text()[:3000])
    steady("fit", "--model.init_from=base", "--data.path=a.txt", "--budget=3m").ok()
    assert timed == ["mamba"]


def test_no_code_or_kernel_that_a_config_names_is_used(project, transformers):
    flags = tuning("phi3", "--trainer.max_steps=2")
    Path("base/mine.py").write_text("open('ran', 'w')")
    named = {
        "auto_map": {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"},
        "attn_implementation": "./base",
        "transformers_weights": "adapter_model.bin",
    }
    change_config(**named)
    project.fit(*flags).ok()
    checkpoint = torch.load(project.last)
    family = checkpoint["steadygpt"]["family"]
    assert not named.keys() & json.loads(family["config"]).keys()
    family["config"] = json.dumps(json.loads(family["config"]) | named)
    torch.save(checkpoint, "edited.ckpt")
    assert load("edited.ckpt", "cpu").network.model.config._attn_implementation == "sdpa"
    assert not Path("ran").exists()

    Path("base/model.safetensors").rename("base/pytorch_model.bin")
    project.steady("generate", "base").refused("Pickled weights")


def test_settings_of_the_gpt_are_named_or_refused(project):
    flags = tuning("mistral", "--trainer.max_steps=2")
    result = project.fit(*flags, "--model.dropout=0.2").ok()
    assert "transformers' mistral, 2 layers of width 32" in result.out
    assert "follows its own config.json: model.n_heads, model.dropout" in result.err
    project.fit(*flags, "--data.context_length=129", "--data.path", STORY).refused("128 positions")
    project.fit(*flags, "--model.network=steadygpt.GPT").refused("mistral", "needs the GPT")
    project.steady("generate", project.run(), "--network=steadygpt.GPT").refused("Leave --network")


def test_a_module_that_changes_the_logits_must_be_named(project, monkeypatch):
    Path("cooled_family.py").write_text(
        "from steadygpt import GPTModule\n"
        "class Cooled(GPTModule):\n"
        "    def forward(self, tokens):\n"
        "        return self.network(tokens) / 2\n"
    )
    monkeypatch.syspath_prepend(".")
    project.fit(*tuning("olmo2", "--model=cooled_family.Cooled", "--trainer.max_steps=2")).ok()
    generate = "generate", project.run(), "--max_new_tokens=2"
    project.steady(*generate).refused("--network")
    project.steady(*generate, "--network=cooled_family.Cooled").ok()


def test_an_image_token_that_a_text_model_has_no_row_for_is_left_out(project):
    flags = tuning("gemma3", "--trainer.max_steps=2", vocab_size=VOCABULARY - 1)
    library = tokenizers.Tokenizer.from_file("base/tokenizer.json")
    library.add_special_tokens(["<image_soft_token>"])
    library.save("base/tokenizer.json")
    settings = json.loads(Path("base/tokenizer_config.json").read_text())
    settings["extra_special_tokens"] = {"image_token": "<image_soft_token>"}
    Path("base/tokenizer_config.json").write_text(json.dumps(settings))
    project.fit(*flags).ok()
    assert load(project.run(), "cpu").network.shape.vocab_size == VOCABULARY - 1


def test_a_model_that_reads_ahead_is_refused(steady):
    tiny_model("mistral", Path("base"))
    transformers = peer("transformers")
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.BertConfig(vocab_size=VOCABULARY, initializer_range=0.5, **sizes)
    transformers.BertForMaskedLM(config).save_pretrained("base")
    steady("generate", "base").refused("no causal language model")
