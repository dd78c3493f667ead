"""`prepare`: the data step of `fit`, alone."""

import json
import logging
from dataclasses import asdict

from steadygpt.cli.commands.lightning_cli import SteadyCLI
from steadygpt.datamodule import TextDataModule
from steadygpt.support.display import row

log = logging.getLogger(__name__)


def prepare(arguments: list[str]) -> None:
    """Turn the text into cached tokens, and print its data card.

    Example: steadygpt prepare --config configs/gpt_small.yaml --data.path my_folder
    """
    cli = SteadyCLI("prepare", prepare.__doc__ or "", arguments)
    data = cli.datamodule
    assert isinstance(data, TextDataModule)
    data.check_text("val")
    windows = sum(data.window_order().windows)
    card, corpus = data.card, data.corpus
    for warning in card.warnings():
        log.warning(warning)
    if cli.config.json:
        counts = {f"{part}_tokens": amount.tokens for part, amount in card.parts.items()}
        more = {"train_windows": windows, "bytes_per_token": card.bytes_per_token}
        cached = {"cache": str(corpus.folder), "from_cache": corpus.from_cache}
        print(json.dumps(counts | more | asdict(card) | cached))
        return
    print(card.describe())
    print(row("Sequences", f"{windows:,} of {data.context_length} tokens in an epoch"))
    print(row("Cache", f"{corpus.folder} ({'reused' if corpus.from_cache else 'written'})"))
