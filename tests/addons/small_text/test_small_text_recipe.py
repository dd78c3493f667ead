"""BPE dropout, the sampled softmax and related tokens."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from torch.testing import assert_close

from steadygpt import GPTModule, TextDataModule
from steadygpt.addons.small_text.bpe_dropout import BpeDropout
from steadygpt.addons.small_text.related_tokens import SIZE_EXPONENT, STRENGTH, Relatives
from steadygpt.addons.small_text.sampled_softmax import sampled_loss
from tests.distributed.job import OVERLAYS, Job, largest_gap
from tests.helpers import HINDI, ROOT, STORY, TUNED, corpus_of, posix_only
from tests.support.run_state import curves, differences

BPE = [*TUNED, f"--data.path={STORY}", "--data.tokenizer=bpe", "--data.bpe_vocab_size=600"]
ALL = [*BPE, "--data.bpe_dropout=0.2", "--model.sampled_softmax=0.3"]


class Watching(Callback):
    steps = {}  # noqa: RUF012

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.steps.setdefault(trainer.global_step, []).append(batch[0].tolist())


class Bigram(torch.nn.Embedding):
    def __init__(self, vocab_size: int, context_length: int):
        super().__init__(vocab_size, vocab_size)


def batches_of(project, *flags):
    Watching.steps.clear()
    project.fit(*flags, f"--trainer.callbacks+={__name__}.Watching").ok()
    return dict(Watching.steps)


@pytest.mark.parametrize("seed", range(3))
def test_dropout_keeps_the_text_and_splits_at_its_rate(tmp_path, seed):
    (path := tmp_path / "a.txt").write_text(STORY.read_text() + HINDI * 20, "utf-8")
    corpus = corpus_of(path, tokenizer="bpe", split="cut")
    tokenizer, tokens = corpus.tokenizer, corpus.tokens("train").astype(np.int64)
    tokens = np.append(tokens, tokenizer.end_of_text)
    dropout = BpeDropout(tokenizer, 0.1)
    split = dropout(tokens, (seed, 5))
    assert tokenizer.decode(split) == tokenizer.decode(tokens) and split[-1] == tokens[-1]
    merged = (dropout.parts[tokens, 0] >= 0).sum()
    assert 0.08 < (len(split) - len(tokens)) / merged < 0.14
    assert (
        split.tolist() == dropout(tokens, (seed, 5)).tolist() != dropout(tokens, (seed, 6)).tolist()
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("more", "first_plain"),
    [
        ([], 17),
        (["--model.decay_steps=100"], 17),
        (["--model.decay_steps=12", "--model.decay_changes={4: 24}"], 15),
    ],
)
def test_the_last_steps_and_the_validation_read_plain_tokens(project, more, first_plain):
    plain, split = (batches_of(project, *BPE, *more, f"--data.bpe_dropout={p}") for p in (0, 0.3))
    assert [step for step in plain if plain[step] != split[step]] == list(range(first_plain))
    scores = project.steady(
        "validate", "--ckpt_path", project.run(1), "--data.bpe_dropout=0", "--json"
    )
    assert scores.json()["val_loss"] == pytest.approx(project.record(1)["best_val_loss"], abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("step", [5, 17])
def test_it_resumes_exactly_and_with_any_number_of_workers(project, step):
    project.fit(*ALL).ok()
    project.interrupt(step, *ALL)
    project.steady("fit", "--ckpt_path", project.run(1), "--data.num_workers=2").ok()
    assert differences(project.run(0), project.run(1)) == []


def test_the_sampled_softmax_is_exact_with_all_tokens_and_right_on_average():
    torch.manual_seed(0)
    features, weight = torch.randn(20, 8), (0.3 * torch.randn(400, 8)).requires_grad_()
    targets = torch.randint(400, (20,)).index_fill(0, torch.tensor([3, 7]), -100)

    def with_gradient(loss):
        return loss.detach(), *torch.autograd.grad(loss, weight)

    exact = with_gradient(F.cross_entropy(features @ weight.T, targets, reduction="sum"))
    assert_close(with_gradient(sampled_loss(features, weight, targets, 1.0)), exact)
    draws = [with_gradient(sampled_loss(features, weight, targets, 0.25)) for _ in range(300)]
    loss, gradient = (torch.stack(each).mean(0) for each in zip(*draws, strict=True))
    assert draws[0][0] != draws[1][0] and float(loss) == pytest.approx(float(exact[0]), rel=5e-3)
    assert (gradient - exact[1]).norm() < 0.02 * exact[1].norm()


def test_relatives_share_as_a_plain_loop_says():
    spellings = [["a", "x"], ["a", "y"], ["b", "x"], ["a", "a"]]
    gradient, expected = torch.randn(6, 3), torch.zeros(6, 3)
    for token, keys in enumerate(spellings):
        for kind, key in enumerate(keys):
            group = [other for other, theirs in enumerate(spellings) if theirs[kind] == key]
            expected[token] += STRENGTH / 2 * gradient[group].sum(0) / len(group) ** SIZE_EXPONENT
    assert_close(Relatives(spellings, torch.device("cpu")).share(gradient), expected)


@pytest.mark.slow
def test_related_tokens_are_muons_default_and_leave_the_logged_norm(project):
    for flags in ([], ["--model.related_tokens=true"], ["--model.related_tokens=false"]):
        project.fit(*BPE, "--data.batch_size=16", *flags).ok()
    assert differences(project.run(0), project.run(1)) == []
    assert "weights" in differences(project.run(0), project.run(2))
    assert curves(project.run(0))["grad_norm"][0] == curves(project.run(2))["grad_norm"][0]


@posix_only
@pytest.mark.slow
@pytest.mark.parametrize("overlay", ["ddp", "fsdp"])
def test_two_processes_match_one(project, overlay):
    flags = [*BPE, "--data.bpe_dropout=0.2", "--model.sampled_softmax=1", "--model.dropout=0"]
    flags += ["--trainer.max_steps=6", "--trainer.accumulate_grad_batches=1"]
    flags += ["--data.global_batch_size=6"]
    project.fit(*flags).ok()
    Job.fit(project, *OVERLAYS[overlay], *flags).ok()
    assert largest_gap(project.run(0), project.run(1), "train_loss") < 1e-4


class Smoothed(GPTModule):
    def loss(self, batch):
        return F.cross_entropy(self(batch[0]).mT, batch[1], label_smoothing=0.1)


CHATS = f"--data.path={ROOT / 'configs/texts/ferry_chats.jsonl'}", "--data.context_length=512"


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("flags", "setting"),
    [
        ([], "data.bpe_dropout"),
        ([*BPE, *CHATS], "data.bpe_dropout"),
        ([f"--model.network={__name__}.Bigram"], "model.sampled_softmax"),
        ([f"--model={__name__}.Smoothed"], "model.sampled_softmax"),
    ],
)
def test_what_cannot_apply_is_named_once_and_changes_nothing(project, flags, setting):
    flags = [*flags, "--trainer.max_steps=4"]
    assert project.fit(*flags, f"--{setting}=0.5").ok().err.count(f": {setting}.") == 1
    project.fit(*flags).ok()
    assert_close(project.weights(0), project.weights(1), atol=0, rtol=0)


def test_what_applies_gets_no_notice(project):
    said = project.fit(*ALL, "--trainer.max_steps=4").ok().err
    assert "bpe_dropout" not in said and "sampled_softmax" not in said


def test_related_tokens_are_refused_for_another_network(project):
    own = f"--model.network={__name__}.Bigram"
    project.fit(own, "--model.related_tokens=true").refused("a GPT")


def test_a_loader_outside_a_run_gives_plain_tokens():
    plain, split = (TextDataModule(STORY, bpe_dropout=rate).train_dataloader() for rate in (0, 0.5))
    assert next(iter(plain))[0].equal(next(iter(split))[0])
