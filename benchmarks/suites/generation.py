"""The speed of greedy generation in fp32, beside llama.cpp and transformers."""

import json
import shutil
import statistics
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

from benchmarks.processes import STEADYGPT, Figures, call, run
from benchmarks.rounds import column, in_turn, print_table, ratio

PROMPT = "Once upon a time, in a village by a river,"
PROMPT_TOKENS = 12  # a token for each word and comma
NEW_TOKENS = 64
TOY_NEW_TOKENS = 4
REPEATS = 3  # in each round, after one that warms up


def generation(options: Namespace) -> None:
    """Time generating with --model, beside llama.cpp, transformers and any --against_dir."""
    token_count = TOY_NEW_TOKENS if options.toy else NEW_TOKENS
    job = (options.model, token_count)
    contenders = {"steadygpt": lambda _: call(generate_with_steadygpt, *job)}
    with tempfile.TemporaryDirectory() as folder:
        if shutil.which("llama-bench"):
            gguf = Path(folder, "model.gguf")
            export = [*STEADYGPT, "export", options.model, "--format=gguf", "--dtype=f32"]
            run([*export, "--output", gguf])
            contenders["llama.cpp"] = lambda _: _llama_bench(gguf, token_count, options.threads)
        else:
            print("llama.cpp is left out, since llama-bench is not on the PATH.", file=sys.stderr)
        contenders["transformers"] = lambda _: call(generate_with_transformers, *job)
        if options.against_dir:
            other = options.against_dir
            contenders["other"] = lambda _: call(generate_with_steadygpt, *job, checkout=other)
        results = in_turn(contenders, options.rounds)

    our_rounds = results["steadygpt"]
    rows = [
        {
            "Program": name,
            "Tokens a second": column(rounds, "tokens_per_second", 1),
            "Our speed / its": ratio(our_rounds, rounds, "tokens_per_second"),
            "Same text as ours": _is_same_text(our_rounds[0], rounds[0]),
        }
        for name, rounds in results.items()
    ]
    print_table(f"Generating {token_count} tokens with {options.model}", rows)


def _is_same_text(our_figures: Figures, figures: Figures) -> str:
    if "text" not in figures:
        return "not checked"
    return "yes" if figures["text"] == our_figures["text"] else "NO"


def generate_with_steadygpt(name: str, token_count: int) -> Figures:
    """Time `LanguageModel.generate`."""
    import steadygpt

    model = steadygpt.load(name, "cpu")
    text, seconds = _timed(lambda: model.generate(PROMPT, token_count, temperature=0))
    # The model may have ended its text early.
    written_count = min(token_count, len(model.tokenizer.encode(text)))
    return {"text": text, "tokens": written_count, "tokens_per_second": written_count / seconds}


def generate_with_transformers(name: str, token_count: int) -> Figures:
    """Time transformers' `generate`."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    tokens, seconds = _timed(
        lambda: model.generate(**prompt, max_new_tokens=token_count, do_sample=False)
    )
    written = tokens[0, prompt.input_ids.size(1) :]
    text = tokenizer.decode(written, skip_special_tokens=True)
    return {"text": text, "tokens": len(written), "tokens_per_second": len(written) / seconds}


def _timed(generate: Callable[[], object]) -> tuple:
    """Return what a call gives, and its median seconds once it has warmed up."""
    result = generate()
    timings = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        generate()
        timings.append(time.perf_counter() - began)
    return result, statistics.median(timings)


def _llama_bench(gguf: Path, token_count: int, threads: int) -> Figures:
    """Run llama.cpp's own benchmark. Its time holds a prompt, as ours does, but no sampling."""
    command = ["llama-bench", "--model", gguf, "-pg", f"{PROMPT_TOKENS},{token_count}"]
    command += ["--n-prompt", 0, "--n-gen", 0]  # which leaves out its two default tests
    command += ["--threads", threads, "--repetitions", REPEATS, "--n-gpu-layers", 0]
    printed = run([*command, "--output", "jsonl"])["printed"]
    (result,) = (json.loads(line) for line in printed.splitlines() if line.startswith("{"))
    seconds = statistics.median(result["samples_ns"]) / 1e9
    return {"tokens_per_second": token_count / seconds}
