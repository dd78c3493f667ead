"""`--budget` beside that of another version, and `init_from auto` beside each start by hand."""

import json
import re
import tempfile
from argparse import Namespace
from itertools import product
from pathlib import Path

from benchmarks import ROOT
from benchmarks.measuring import column, fit, in_turn, print_table, spread


def split_into(folder: Path, text: Path, most_bytes: int = 200_000) -> list[str]:
    """Up to the last tenth, with its copies out of the rest. Every contender gets these."""
    from steadygpt import TextDataModule

    share = min(0.1, most_bytes / text.stat().st_size)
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


def starts(options: Namespace) -> None:
    """The held-out text is short, so that every run can score all of it."""
    from steadygpt.addons.budget.start import CANDIDATES

    if not options.texts:
        raise SystemExit("The starts suite needs --texts.")
    names, rows = ["null", *(each.name for each in CANDIDATES)], []

    def chosen(run_folder: Path) -> dict:
        start = json.loads((run_folder / "run.json").read_text())["config"]["model"]["init_from"]
        return {"start": start or "null"}

    for text, seconds in product(options.texts, options.budgets):
        with tempfile.TemporaryDirectory() as folder:
            flags = [*split_into(Path(folder), text, 8000), f"--budget={seconds}s"]
            flags.append("--trainer.limit_val_batches=1.0")

            def contender(name: str, flags: list[str] = flags):
                asked = [*flags, f"--model.init_from={name}", "--seed_everything"]
                return lambda seed: fit(None, *asked, seed + 1, read=chosen)

            auto = in_turn({"auto": contender("auto")}, options.rounds)["auto"]
            weighed = [n for n in names[1:] if re.search(rf"{n} +\d", auto[0]["printed"])]
            by_hand = in_turn({n: contender(n) for n in ("null", *weighed)}, options.rounds)
        best = [
            min(r["bits_per_byte"] for r in each) for each in zip(*by_hand.values(), strict=True)
        ]
        behind = (100 * (a["bits_per_byte"] / b - 1) for a, b in zip(auto, best, strict=True))
        row = [
            column(by_hand[name], "bits_per_byte", 3) if name in by_hand else "" for name in names
        ]
        choice = ", ".join(dict.fromkeys(each["start"] for each in auto))
        row += [choice, column(auto, "bits_per_byte", 3), spread(behind, 1)]
        rows.append([text.name, f"{seconds:g}", *row])
    headings = ["Text", "Budget, s", *names, "auto chose", "It reached", "% behind the best"]
    print_table("Starts, in bits per byte", headings, rows)
