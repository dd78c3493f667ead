"""The sweeps behind `addons/budget/recipe.py`: each rule against half and double its value.

Every trial gets the same compute, counted as the planner counts it, so no clock is involved.
"""

import contextlib
import io
import json
import tempfile
from argparse import Namespace
from pathlib import Path

from benchmarks.measuring import print_table

FACTORS = {
    "data.bpe_vocab_size": 2,
    "model.emb_dim": 1.4,
    "model.n_layers": 1.5,
    "data.context_length": 2,
    "data.global_batch_size": 2,
    "model.peak_lr": 1.7,
    "model.head_lr": 2,
    "model.weight_decay": 2.5,
    "model.sampled_softmax": 2,
    "data.bpe_dropout": 2,
}


def trial(text: Path, flops: float, stated: dict, seed: int) -> tuple[float, dict]:
    """Bits per byte, and the settings."""
    import steadygpt
    from steadygpt.addons.budget import recipe as rules

    recipe = rules.Recipe(stated | {"data.path": str(text)}, counts_cpu_time=True)
    rules.choose_text(
        recipe, flops, text.stat().st_size, True, rules.along(rules.PARAMETERS, flops)
    )
    data = {k[5:]: v for k, v in (recipe.chosen | recipe.stated).items() if k.startswith("data.")}
    card = steadygpt.TextDataModule(**data).text.card
    train = card.parts["train"]
    rules.pretraining(recipe, flops, (train.bytes, train.tokens, card.vocab_size), 1, True)
    settings = recipe.chosen | recipe.stated
    settings["data.batch_size"] = settings["data.global_batch_size"]
    flags = [f"--{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in settings.items()]
    flags += ["--trainer.val_check_interval=1000000", "--sample.max_new_tokens=0"]
    with tempfile.TemporaryDirectory() as root, contextlib.redirect_stdout(io.StringIO()):
        more = [f"--trainer.default_root_dir={root}", f"--seed_everything={seed}"]
        result = steadygpt.run(["fit", *flags, *more, "--model.compile=false"])
    return result.best_val_bits_per_byte, settings


def changed(key: str, value: float, factor: float) -> float:
    unit = 16 if key == "model.emb_dim" else 1
    if isinstance(value, int):
        return max(320 if key.endswith("vocab_size") else unit, round(value * factor / unit) * unit)
    return float(f"{value * factor:.2g}")


def rules(options: Namespace) -> None:
    if not options.texts:
        raise SystemExit("The rules suite needs --texts, like one of 100 kB, 1 MB and 40 MB.")
    for text in options.texts:
        for flops in options.flops:
            seeds = range(options.rounds)
            runs = [trial(text, flops, {}, seed) for seed in seeds]
            base, settings, rows = sum(bits for bits, _ in runs) / len(runs), runs[0][1], []
            for key, factor in FACTORS.items():
                if key not in settings:
                    continue
                rows.append([key, str(settings[key])])
                for each in (1 / factor, factor):
                    stated = {key: changed(key, settings[key], each)}
                    bits = sum(trial(text, flops, stated, seed)[0] for seed in seeds) / len(seeds)
                    rows[-1].append(f"{stated[key]}: {bits / base - 1:+.1%}")
            title = f"{text.name}, {flops:.2g} FLOPs: {base:.3f} bits per byte"
            print_table(title, ["Setting", "By the rule", "Lower", "Higher"], rows)
