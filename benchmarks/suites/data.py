"""The speed and the memory of preparing a text, beside the `tokenizers` library alone."""

import tempfile
import time
from argparse import Namespace
from pathlib import Path

from benchmarks.processes import Figures, caches_in, call
from benchmarks.rounds import Rounds, Row, column, in_turn, print_table, ratio

# The library is timed on 20 million characters, in batches of pieces that it encodes side by side.
LIBRARY_BATCHES = 5
PIECES_PER_BATCH = 128
PIECE_CHARACTERS = 2**15


def data(options: Namespace) -> None:
    """Prepare each of --texts with --tokenizer, and ten times as much, beside `tokenizers`."""
    rows = (_compare(text, options) for text in options.texts)
    print_table(f"Preparing text with the tokenizer {options.tokenizer}", rows)


def _compare(text: Path, options: Namespace) -> Row:
    """Prepare the text and a tenfold one, in turn with the library on the same vocabulary."""
    with tempfile.TemporaryDirectory() as folder:
        tenfold_text = Path(folder, "tenfold.txt")
        call(write_tenfold, text, tenfold_text)
        tokenizer_file = Path(folder, "tokenizer.json")

        def prepare_and_keep_tokenizer(path: Path) -> Figures:
            figures = prepare_cold(path, options.tokenizer)
            tokenizer_file.write_text(figures["tokenizer_json"], "utf-8")
            return figures

        contenders = {
            "the text": lambda _: prepare_and_keep_tokenizer(text),
            "ten times as much": lambda _: prepare_and_keep_tokenizer(tenfold_text),
            "tokenizers": lambda _: call(encode_with_library, tenfold_text, tokenizer_file),
        }
        single, tenfold, library = in_turn(contenders, options.rounds).values()
    row = {"Text": f"{text.name}, {text.stat().st_size / 1e6:.0f} MB"}
    row |= growth_cells(single, tenfold)
    row["MB/s, 10x"] = column(tenfold, "mb_per_second", 1)
    row["The library's"] = column(library, "mb_per_second", 1)
    row["Our speed / its"] = ratio(tenfold, library, "mb_per_second")
    return row


def growth_cells(single: Rounds, tenfold: Rounds) -> Row:
    """Return a table's cells for the time and the memory of an input, and of ten times as much."""
    return {
        "Seconds": column(single, "work_seconds"),
        "Seconds, 10x": column(tenfold, "work_seconds"),
        "Peak GB": column(single, "peak_gb", 3),
        "Peak GB, 10x": column(tenfold, "peak_gb", 3),
    }


def write_tenfold(text: str, target: str) -> None:
    """Write the text's words in ten random orders, since `prepare` would take out plain copies."""
    import numpy as np

    words = np.array(Path(text).read_bytes().split(b" "), object)
    with open(target, "wb") as file:
        for seed in range(10):
            file.write(b" ".join(np.random.default_rng(seed).permutation(words)))


def prepare_cold(path: Path, tokenizer: str, *val_paths: Path) -> Figures:
    """Call `prepare` in a process of its own, with an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        return call(prepare, path, tokenizer, *val_paths, **caches_in(cache))


def prepare(path: str, tokenizer: str, *val_paths: str) -> Figures:
    """Read, split and tokenize a text, without Lightning, whose 300 MB would hide any growth."""
    from steadygpt.data.preparing import prepare_corpus
    from steadygpt.data.settings import TextSettings

    began = time.perf_counter()
    corpus = prepare_corpus(TextSettings((path,), val_paths=val_paths), tokenizer)
    seconds = time.perf_counter() - began
    text_bytes = sum(part.bytes for part in corpus.card.parts.values())
    return {
        "work_seconds": seconds,
        "mb_per_second": text_bytes / seconds / 1e6,
        "tokenizer_json": corpus.tokenizer.definition,
    }


def encode_with_library(path: str, tokenizer_file: str) -> Figures:
    """Time `tokenizers` on text that is in memory and cut up already, and keep nothing."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(tokenizer_file)
    text_bytes = 0
    seconds = 0.0
    with open(path, encoding="utf-8") as file:
        for _ in range(LIBRARY_BATCHES):
            pieces = [file.read(PIECE_CHARACTERS) for _ in range(PIECES_PER_BATCH)]
            text_bytes += sum(len(piece.encode()) for piece in pieces)
            began = time.perf_counter()
            tokenizer.encode_batch_fast(pieces, add_special_tokens=False)
            seconds += time.perf_counter() - began
    return {"mb_per_second": text_bytes / seconds / 1e6}
