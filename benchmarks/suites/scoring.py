"""The speed of scoring a text in fp32, beside transformers, with the loss that each gets."""

import time
from argparse import Namespace

from benchmarks import STORY
from benchmarks.processes import Figures, call
from benchmarks.rounds import column, in_turn, print_table, ratio

CONTEXT = 512
TEXT_CHARACTERS = 24_000  # about 6,000 tokens
TOY_CONTEXT = 32
TOY_CHARACTERS = 500
WARM_UP_SHARE = 0.2  # of the text, which is scored once before the clock starts


def scoring(options: Namespace) -> None:
    """Time scoring with --model, beside transformers and any checkout in --against_dir."""
    text = STORY.read_text("utf-8")[: TOY_CHARACTERS if options.toy else TEXT_CHARACTERS]
    job = (options.model, text, TOY_CONTEXT if options.toy else CONTEXT)
    contenders = {
        "steadygpt": lambda _: call(score_with_steadygpt, *job),
        "transformers": lambda _: call(score_with_transformers, *job),
    }
    if options.against_dir:
        other_checkout = options.against_dir
        contenders["other"] = lambda _: call(score_with_steadygpt, *job, checkout=other_checkout)
    results = in_turn(contenders, options.rounds)
    rows = [
        {
            "Program": name,
            "Tokens": str(rounds[0]["tokens"]),
            "Loss": f"{rounds[0]['loss']:.6f}",
            "Tokens a second": column(rounds, "tokens_per_second", 0),
            "Our speed / its": ratio(results["steadygpt"], rounds, "tokens_per_second"),
        }
        for name, rounds in results.items()
    ]
    print_table(f"Scoring with {options.model}", rows)


def _opening_of(text: str) -> str:
    return text[: int(WARM_UP_SHARE * len(text))]


def score_with_steadygpt(name: str, text: str, context_length: int) -> Figures:
    """Time `LanguageModel.score`, with its tokenizing."""
    import steadygpt

    model = steadygpt.load(name, "cpu")
    model.score(_opening_of(text), context_length=context_length)
    began = time.perf_counter()
    score = model.score(text, context_length=context_length)
    speed = score.tokens / (time.perf_counter() - began)
    return {"loss": score.loss, "tokens": score.tokens, "tokens_per_second": speed}


def score_with_transformers(name: str, text: str, context_length: int) -> Figures:
    """Time transformers on the same windows, one at a time, as its guide to perplexity does."""
    import torch
    import transformers
    from torch.nn.functional import cross_entropy

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    @torch.inference_mode()
    def score(text: str) -> Figures:
        """Return the mean loss of the text's tokens after the first, and their count."""
        tokens = torch.tensor(tokenizer.encode(text))
        all_inputs = tokens[:-1].split(context_length)
        all_targets = tokens[1:].split(context_length)
        nats = 0.0
        for inputs, targets in zip(all_inputs, all_targets, strict=True):
            logits = model(inputs[None], use_cache=False).logits[0]  # (time, vocab_size)
            nats += float(cross_entropy(logits, targets, reduction="sum"))
        scored_count = len(tokens) - 1
        return {"loss": nats / scored_count, "tokens": scored_count}

    score(_opening_of(text))
    began = time.perf_counter()
    figures = score(text)
    return figures | {"tokens_per_second": figures["tokens"] / (time.perf_counter() - began)}
