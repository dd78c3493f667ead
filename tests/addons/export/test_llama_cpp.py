import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import gguf
import pytest
import torch
from torch.testing import assert_close

from steadygpt import load
from tests.addons.small_text.test_small_text_recipe import ALL
from tests.helpers import HINDI, STORY, posix_only, unavailable
from tests.runs.test_real_processes import at_step_six, start
from tests.support.run_state import differences
from tests.support.trained import WITH_QWEN2

PROMPT = "The old man"


def llama(program, *arguments):
    if not shutil.which(program):
        unavailable(f"llama.cpp's {program} is not on the PATH")
    done = subprocess.run(
        [program, *map(str, arguments)], capture_output=True, stdin=subprocess.DEVNULL, timeout=120
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(errors="replace")


def greedy(file, tokens):
    # llama-completion prints through a logging thread, and may exit before that has written all.
    return llama("llama-simple", "-m", file, "-n", tokens, PROMPT)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("shape", WITH_QWEN2)
def test_llama_cpp_writes_the_same_greedy_text(steady, trained, shape):
    steady("export", trained(shape), "--format", "gguf", "--output", "a.gguf").ok()
    ours = PROMPT + load(trained(shape), "cpu").generate(PROMPT, 30, temperature=0)
    assert len(ours) > 40
    assert greedy("a.gguf", 30).rstrip("\n\ufffd") == ours.rstrip("\n")


def kill_at_step_six():
    at_step_six(lambda: os.kill(os.getpid(), signal.SIGKILL))


@posix_only
@pytest.mark.slow
def test_a_killed_run_with_bpe_dropout_ends_on_the_same_bits_and_text(project, steady):
    flags = *ALL, "--data.context_length=48", "--trainer.max_steps=60", "--model.emb_dim=32"
    assert start(project, *flags, setup=kill_at_step_six).wait() == 128 + signal.SIGKILL
    project.resume().ok()
    project.fit(*flags).ok()
    assert not differences(project.run(0), project.run(1))
    steady("export", project.run(), "--format", "gguf", "--output", "a.gguf").ok()
    ours = PROMPT + load(project.run(), "cpu").generate(PROMPT, 30, temperature=0)
    assert greedy("a.gguf", 30).rstrip("\n\ufffd") == ours.rstrip("\n")


@pytest.mark.parametrize("tokenizer", ["bpe", "bytes"])
def test_llama_cpp_reads_the_same_tokens(steady, trained, tokenizer, story):
    steady("export", trained("llama", tokenizer), "--format", "gguf", "--output", "a.gguf").ok()
    text = story[:600] + " It's 1234  é川🙂."
    Path("a.txt").write_text(text, "utf-8")
    ids = json.loads(llama("llama-tokenize", "-m", "a.gguf", "-f", "a.txt", "--ids"))
    assert ids == load(trained("llama", tokenizer)).tokenizer.encode(text)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f16", 1e-3), ("q8_0", 1e-2)])
def test_smaller_types_hold_the_same_weights_and_run(steady, trained, dtype, tolerance):
    steady(
        "export", trained("llama"), "--format", "gguf", "--output", "a.gguf", "--dtype", dtype
    ).ok()
    (stored,) = (t for t in gguf.GGUFReader("a.gguf").tensors if t.name == "blk.1.ffn_up.weight")
    assert stored.tensor_type.name == dtype.upper()
    weight = torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))
    model = load(trained("llama"), "cpu")
    assert_close(weight, model.network.blocks[1].mlp.up.weight, atol=tolerance, rtol=0)
    assert greedy("a.gguf", 2).startswith(PROMPT + model.generate(PROMPT, 1, temperature=0))


def test_a_tokenizer_that_gguf_cannot_express_is_refused(steady, trained):
    export = ["export", trained("llama", "char"), "--format", "gguf", "--output", "a.gguf"]
    steady(*export).refused("cannot express", "--format hf")
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_the_modern_recipe_cut_down_by_flags_exports_its_average(steady):
    flags = f"--data.path {STORY} --data.tokenizer bpe --data.bpe_vocab_size 300 "
    flags += "--data.context_length 48 --data.global_batch_size 8 --data.batch_size 4 "
    flags += "--data.val_fraction 0.01 --data.test_fraction 0 --model.n_layers 2 --model.n_heads 2 "
    flags += "--model.emb_dim 64 --model.fast_gpu true --trainer.max_steps 40"
    steady("fit", "--config", "configs/modern_124m.yaml", *flags.split()).ok()
    run = "lightning_logs/version_0"
    steady("export", run, "--format", "gguf", "--output", "a.gguf").ok()
    ours = load(run, "cpu").generate(PROMPT, 12, temperature=0)
    assert (PROMPT + ours).strip() in greedy("a.gguf", 12)


def test_llama_cpp_reads_the_same_tokens_in_a_script_with_combining_marks(project):
    text = (HINDI + " น้ำใสไหลเย็น கிணற்று நீர்.\r\n\n  It'S 1234 é🙂\tx ") * 20
    project.text.write_text(text, "utf-8")
    project.fit("--data.tokenizer=bpe", "--trainer.max_steps=4").ok()
    project.steady("export", project.run(), "--format", "gguf", "--output", "a.gguf").ok()
    Path("a.txt").write_bytes(text.encode())
    ids = json.loads(llama("llama-tokenize", "-m", "a.gguf", "-f", "a.txt", "--ids"))
    assert ids == load(project.run()).tokenizer.encode(text)
    assert len(ids) < 2 * len(text.split())
