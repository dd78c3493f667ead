"""Tuning a chat model with LoRA, beside TRL. Both take one epoch of the same rows, in fp32."""

import json
import random
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import NamedTuple

from benchmarks import STORY
from benchmarks.processes import Figures, call, fit, record_of
from benchmarks.rounds import Row, column, in_turn, print_table, ratio
from benchmarks.suites.trainers import trainer_clock

RANK = 8
STEPS = 12
TOY_STEPS = 3


class Kind(NamedTuple):
    """A kind of example, with our config for it and the fields that hold a row's answers."""

    name: str
    config: str
    batch_size: int
    answer_fields: tuple[str, ...]


KINDS = (
    Kind("Chats", "finetune_chat", 4, ("completion",)),
    Kind("Pairs", "preference", 2, ("chosen", "rejected")),
)


def lora(options: Namespace) -> None:
    """Time an epoch of --model with LoRA, on chats and on preference pairs, beside TRL."""
    print_table("An epoch with LoRA", (_compare(kind, options) for kind in KINDS))


def _compare(kind: Kind, options: Namespace) -> Row:
    """Tune on rows of one kind, in turn with TRL."""
    step_count = TOY_STEPS if options.toy else STEPS
    most_sentences = 1 if options.toy else 6
    lines = _json_lines(kind, (step_count + 1) * kind.batch_size, most_sentences)
    with tempfile.TemporaryDirectory() as folder:
        train_file = Path(folder, "train.jsonl")
        train_file.write_text("".join(lines[: -kind.batch_size]))
        val_file = Path(folder, "val.jsonl")
        val_file.write_text("".join(lines[-kind.batch_size :]))
        flags = [f"--data.path={train_file}", f"--data.val_path={val_file}"]
        flags += [f"--model.init_from={options.model}", f"--model.lora_rank={RANK}"]
        flags += [f"--data.batch_size={kind.batch_size}", "--trainer.max_epochs=1"]
        flags += ["--trainer.precision=32-true", "--sample.max_new_tokens=0", *options.flags]
        contenders = {
            "steadygpt": lambda _: fit(kind.config, *flags, read=_mean_step),
            "TRL": lambda _: call(tune_with_trl, options.model, train_file, kind.batch_size),
        }
        our_rounds, trl_rounds = in_turn(contenders, options.rounds).values()
    return {
        "Data": kind.name,
        "Seconds a step": column(our_rounds, "step_seconds"),
        "Our speed / TRL's": ratio(trl_rounds, our_rounds, "step_seconds"),
        "Peak GB": column(our_rounds, "peak_gb"),
        "Our memory / TRL's": ratio(our_rounds, trl_rounds, "peak_gb"),
    }


def _json_lines(kind: Kind, row_count: int, most_sentences: int) -> list[str]:
    """Make rows from the story's sentences. The answers differ in length, as real ones do."""
    sentences = STORY.read_text("utf-8").replace("\n", " ").split(". ")
    generator = random.Random(0)

    def turn(role: str, most: int) -> list[dict]:
        drawn = generator.sample(sentences, generator.randint(1, most))
        return [{"role": role, "content": ". ".join(drawn) + "."}]

    lines = []
    for _ in range(row_count):
        row = {"prompt": turn("user", min(2, most_sentences))}
        row |= {field: turn("assistant", most_sentences) for field in kind.answer_fields}
        lines.append(json.dumps(row) + "\n")
    return lines


def _mean_step(run_folder: Path) -> Figures:
    """Read the mean seconds of the steps after the first."""
    (launch,) = json.loads((run_folder / "timing.json").read_text())["launches"]
    seconds = 0.0
    for epoch in launch["epochs"]:
        for category in ("data", "forward", "backward", "optimizer"):
            seconds += epoch["seconds"].get(category, 0)
    return {"step_seconds": seconds / (record_of(run_folder)["step"] - 1)}


def tune_with_trl(name: str, path: str, batch_size: int) -> Figures:
    """Time the steps after the first in TRL, which here recomputes nothing, as we do not."""
    import datasets
    import peft
    import torch
    import transformers
    import trl

    rows = [json.loads(line) for line in Path(path).read_text().splitlines()]
    are_pairs = "chosen" in rows[0]
    trainer_class = trl.DPOTrainer if are_pairs else trl.SFTTrainer
    config_class = trl.DPOConfig if are_pairs else trl.SFTConfig
    clock = trainer_clock()
    with tempfile.TemporaryDirectory() as folder:
        config = config_class(
            folder,
            per_device_train_batch_size=batch_size,
            num_train_epochs=1,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = trainer_class(
            transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
            args=config,
            train_dataset=datasets.Dataset.from_list(rows),
            peft_config=peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"),
            callbacks=[clock],
        )
        trainer.train()
    step_ends = clock.step_ends
    return {"step_seconds": (step_ends[-1] - step_ends[0]) / (len(step_ends) - 1)}
