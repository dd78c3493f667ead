"""`--budget` beside that of another version, and how close to its time it ends."""

import tempfile
from argparse import Namespace
from pathlib import Path

from benchmarks import ROOT
from benchmarks.measuring import column, fit, in_turn, print_table, spread


def split_into(folder: Path, text: Path) -> list[str]:
    """The last tenth, or 200 kB, with its copies out of the rest. Every contender gets these."""
    from steadygpt import TextDataModule

    share = min(0.1, 200_000 / text.stat().st_size)
    corpus = TextDataModule(str(text), tokenizer="bytes", val_fraction=share, split="cut").corpus
    flags = []
    for part, setting in (("train", "path"), ("val", "val_path")):
        tokens, file = corpus.tokens(part), folder / f"{setting}.txt"
        file.write_bytes(tokens[tokens < 256].astype("u1").tobytes())
        flags.append(f"--data.{setting}={file}")
    return flags


def budget(options: Namespace) -> None:
    if not options.texts:
        raise SystemExit("The budget suite needs --texts.")
    rows, checkouts = [], {"ours": ROOT, "other": options.against_dir.absolute()}
    for text in options.texts:
        with tempfile.TemporaryDirectory() as folder:
            flags = split_into(Path(folder), text)
            for seconds in options.budgets:
                asked = [*flags, f"--budget={seconds}s", "--seed_everything"]
                field = {
                    name: lambda seed, at=at, asked=asked: fit(None, *asked, seed + 1, checkout=at)
                    for name, at in checkouts.items()
                }
                ours, other = in_turn(field, options.rounds).values()
                pairs = zip(ours, other, strict=True)
                gains = [100 * (1 - a["bits_per_byte"] / b["bits_per_byte"]) for a, b in pairs]
                rows.append(
                    [text.name, f"{seconds:g}", spread(r["seconds"] / seconds for r in ours)]
                )
                rows[-1] += [column(each, "bits_per_byte", 3) for each in (ours, other)]
                rows[-1].append(spread(gains, 1))
    headings = ["Text", "Budget, s", "Took / budget", "Bits per byte", "The other's", "% better"]
    print_table("Budgets", headings, rows)
