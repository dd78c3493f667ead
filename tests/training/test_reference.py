"""Against the recipe of "Build a Large Language Model (From Scratch)" and its own code."""

import hashlib
from unittest import mock

import pytest
import torch
import yaml

from steadygpt import GPTModule
from tests.helpers import ROOT, STORY, built, peer
from tests.support.run_state import curves

CONFIG = ROOT / "configs" / "the_verdict.yaml"


@pytest.mark.needs_addon("review", "pretrained")
def test_the_verdict_has_the_references_tokens_steps_parameters_and_rates(
    verdict, gpt2_tokenizer, serve
):
    from steadygpt.addons.review.of_run import plan_of

    pin = yaml.safe_load(CONFIG.read_text())["data"]["path"].partition("#")[2]
    assert pin == "sha256=" + hashlib.sha256(verdict.read_bytes()).hexdigest()
    url, _ = serve(lambda handler: handler.reply(verdict.read_bytes()))
    run = built("review", "--config", CONFIG, "--data.path", f"{url}/a.txt#{pin}")
    data, plan = run.data, plan_of(run)
    assert (len(data.corpus.tokens("train")), len(data.corpus.tokens("val"))) == (4612, 534)
    assert sum(parameter.numel() for parameter in run.module.parameters()) == 162_419_712
    assert (plan.steps, plan.validate_every) == (135, 5)
    rates = [run.module.plan_schedule(135).rate(step) for step in (0, 1, 26, 27, 81, 134)]
    assert rates == pytest.approx(
        [1e-5, 4.66667e-5, 9.63333e-4, 1e-3, 5.05e-4, 1.02094e-5], rel=1e-5
    )


def in_the_books_names(ours):
    renames = {
        "token_embedding": "tok_emb", "position_embedding": "pos_emb", "blocks": "trf_blocks",
        "attention_norm": "norm1", "mlp_norm": "norm2", "attention.output": "att.out_proj",
        "mlp.up": "ff.layers.0", "mlp.output": "ff.layers.2", "head": "out_head",
    }  # fmt: skip
    theirs = {}
    for name, weight in ours.items():
        for old, new in renames.items():
            name = name.replace(old, new)
        if "norm" in name:
            name = name.replace("weight", "scale").replace("bias", "shift")
        if "qkv" in name:
            for part, rows in zip(("query", "key", "value"), weight.chunk(3), strict=True):
                theirs[name.replace("attention.qkv", f"att.W_{part}")] = rows
        else:
            theirs[name] = weight
    return theirs


def test_thirty_steps_match_the_books_train_model(steady, tmp_path, record_property):
    book, networks = peer("llms_from_scratch.appendix_d"), peer("llms_from_scratch.ch04")
    batches, initial, stock = [], {}, GPTModule.training_step

    def spy(self, batch):
        if not batches:
            initial.update({k: v.clone() for k, v in self.network.state_dict().items()})
        batches.append(batch)
        return stock(self, batch)

    small = (
        f"--data.path {STORY} --data.tokenizer bytes --data.context_length 32 --model.dropout 0 "
        "--model.n_layers 2 --model.n_heads 4 --model.emb_dim 64 --model.peak_lr 0.01 "
        "--trainer.max_steps 30 --trainer.val_check_interval 30 --trainer.accelerator cpu"
    )
    with mock.patch.object(GPTModule, "training_step", spy):
        steady("fit", "--config", CONFIG, *small.split()).ok()
    ours = curves(tmp_path / "lightning_logs" / "version_0")
    assert max(norm for _, norm in ours["grad_norm"][6:]) > 1  # so clipping is compared too

    sizes = {"vocab_size": 257, "context_length": 32, "emb_dim": 64, "n_heads": 4, "n_layers": 2}
    model = networks.GPTModel(sizes | {"drop_rate": 0.0, "qkv_bias": False})
    missing, unexpected = model.load_state_dict(in_the_books_names(initial), strict=False)
    assert all(name.endswith("mask") for name in missing) and not unexpected
    losses, stock_loss = [], book.calc_loss_batch

    def recording(*arguments):
        losses.append(stock_loss(*arguments))
        return losses[-1]

    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)
    with mock.patch.multiple(
        book, calc_loss_batch=recording, generate_and_print_sample=mock.DEFAULT
    ):
        *_, rates = book.train_model(
            model, batches, batches, optimizer, "cpu", n_epochs=1, eval_freq=100, eval_iter=1,
            start_context="", tokenizer=None, warmup_steps=6, initial_lr=1e-5, min_lr=1e-5,
        )  # fmt: skip
    gaps = [abs(a - b.item()) for (_, a), b in zip(ours["train_loss"], losses, strict=True)]
    record_property("largest_gap", max(gaps))
    assert len(gaps) == 30 and max(gaps) < 1e-3
    assert [rate for _, rate in ours["lr"]] == pytest.approx(rates)
