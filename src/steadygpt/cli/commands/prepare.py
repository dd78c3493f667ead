"""`prepare`: the data step of `fit`, alone."""

import json
import logging
from dataclasses import asdict

from steadygpt.cli.request import read_request
from steadygpt.cli.resolve import resolve
from steadygpt.errors import UserError, require_at_least
from steadygpt.support.display import printable, row
from steadygpt.training.building import build_data

log = logging.getLogger(__name__)


def prepare(arguments: list[str]) -> None:
    """Turn the text into cached tokens, and print its data card.

    Example: steadygpt prepare --config configs/gpt_small.yaml --data.path my_folder
    """
    request = read_request("prepare", arguments, prepare.__doc__ or "")
    require_at_least(0, "--", show=request.config.show)
    data = build_data(resolve(request)).text  # the data alone: the network may not even fit here
    data.check_text("val")
    windows = sum(data.window_order().windows)
    card, corpus = data.card, data.corpus
    then = (data.resumed.get("data") or {}).get("tokens_sha256", card.tokens_sha256)
    if then != card.tokens_sha256:
        raise UserError(
            "The text or its split is not that of this run. Restore its files and settings, name "
            "a true copy with --data.path, or leave --ckpt_path out to prepare another text."
        )
    for warning in card.warnings():
        log.warning(warning)
    examples = data.examples(request.config.show)
    if request.config.json:
        counts = {f"{part}_tokens": amount.tokens for part, amount in card.parts.items()}
        more = {"train_windows": windows, "bytes_per_token": card.bytes_per_token}
        cached = {"cache": str(corpus.folder), "from_cache": corpus.from_cache}
        print(json.dumps(counts | more | asdict(card) | cached | {"examples": examples}))
        return
    print(card.describe())
    print(row("Sequences", f"{windows:,} of {data.context_length} tokens in an epoch"))
    print(row("Cache", f"{corpus.folder} ({'reused' if corpus.from_cache else 'written'})"))
    for number, example in enumerate(examples, 1):
        print(f"\nExample {number}\n{printable(example)}")
