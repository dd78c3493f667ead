"""`prepare`: the data step of `fit`, alone.

A *data card* describes a prepared text: its sources, its sizes and the hash of its tokens.
"""

import json
import logging
from dataclasses import asdict

from steadygpt.cli.request import read_request
from steadygpt.cli.resolve import resolve
from steadygpt.data.card import DataCard
from steadygpt.data.card_text import describe_card
from steadygpt.data.library_versions import upgrades_since
from steadygpt.errors import UserError, require_at_least
from steadygpt.support.display import printable, row
from steadygpt.training.building import build_data
from steadygpt.training.text.on_disk import TextOnDisk

log = logging.getLogger(__name__)


def prepare(arguments: list[str]) -> None:
    """Turn the text into cached tokens, and print its data card.

    Example: steadygpt prepare --config configs/gpt_small.yaml --data.path my_folder
    """
    request = read_request("prepare", arguments, prepare.__doc__ or "")
    require_at_least(0, "--", show=request.config.show)
    text = build_data(resolve(request)).text  # no model is built: it may not fit in memory here
    text.check_text("val")  # refuses a text whose validation set is missing
    window_count = sum(text.window_order().windows)  # training sequences in an epoch
    _require_tokens_of_run(text)
    for warning in text.card.warnings():
        log.warning(warning)
    examples = text.examples(request.config.show)
    if request.config.json:
        _print_as_json(text, window_count, examples)
    else:
        _print_for_reading(text, window_count, examples)


def _require_tokens_of_run(text: TextOnDisk) -> None:
    """With `--ckpt_path`, refuse a text whose tokens differ from those that the run trained on."""
    stored_card = text.resumed.get("data") or {}  # the checkpoint's data card, if there is one
    if "tokens_sha256" not in stored_card:
        return
    if stored_card["tokens_sha256"] == text.card.tokens_sha256:
        return
    # Blame an upgraded library, like a PDF reader, if there is one.
    remedy = upgrades_since(text.card, DataCard.from_dict(stored_card)) or (
        "Restore its files and settings, name a true copy with --data.path, or leave --ckpt_path "
        "out to prepare another text."
    )
    raise UserError(f"The text or its split is not that of this run. {remedy}")


def _print_as_json(text: TextOnDisk, window_count: int, examples: list[str]) -> None:
    """Print one object: the main counts, the whole data card, the cache and the examples."""
    card = text.card
    token_counts = {f"{part}_tokens": amount.tokens for part, amount in card.parts.items()}
    report = {
        **token_counts,
        "train_windows": window_count,
        "bytes_per_token": card.bytes_per_token,
        **asdict(card),
        "cache": str(text.corpus.folder),
        "from_cache": text.corpus.from_cache,
        "examples": examples,
    }
    print(json.dumps(report))


def _print_for_reading(text: TextOnDisk, window_count: int, examples: list[str]) -> None:
    """Print the data card, the size of an epoch, the cache's folder and the examples."""
    print(describe_card(text.card))
    print(row("Sequences", f"{window_count:,} of {text.context_length} tokens in an epoch"))
    cache_use = "reused" if text.corpus.from_cache else "written"
    print(row("Cache", f"{text.corpus.folder} ({cache_use})"))
    for number, example in enumerate(examples, 1):
        print(f"\nExample {number}\n{printable(example)}")
