"""Tuning a chat model: a LoRA step beside PEFT's, and a habit that every program must show."""

import json
import sys
import tempfile
from argparse import Namespace
from itertools import islice
from pathlib import Path

from benchmarks import ROOT, contenders
from benchmarks.llama_server import answers_of
from benchmarks.measuring import column, contender, fit, in_turn, print_table, ratio, run

BASE, RANK, CONTEXT, BATCH = "HuggingFaceTB/SmolLM2-135M-Instruct", 8, 256, 2
TEXTS = {"Chats": "ferry_chats.jsonl", "Plain text": "the_ferry.txt"}
# None of these is among the training chats.
QUESTIONS = (
    *("What is the capital of Egypt?", "How many legs does a dog have?", "Why is grass green?"),
    *("What is a telescope?", "I cannot sleep.", "Who wrote Oliver Twist?", "Name a vegetable."),
    *("What is six plus one?", "How do I wash a shirt?", "Where do camels live?"),
)
MOST_TOKENS = 60


def _step(run_folder: Path) -> dict:
    (launch,) = json.loads((run_folder / "timing.json").read_text())["launches"]
    return {"step": launch["step_seconds"]["median"]}


def lora(options: Namespace) -> None:
    import torch

    from steadygpt import TextDataModule, load

    rows, conventions = [], load(BASE).tokenizer.conventions
    for label, name in TEXTS.items():
        path = str(ROOT / "configs/texts" / name)
        data = TextDataModule(path, tokenizer=BASE, context_length=CONTEXT, batch_size=BATCH)
        data.inherit(conventions)
        flags = f"--data.path={path} --data.batch_size={BATCH} --data.context_length={CONTEXT} "
        flags += f"--model.lora_rank={RANK} --trainer.max_steps={contenders.STEPS} "
        flags += "--trainer.limit_val_batches=1 --sample.max_new_tokens=0 --data.chats=null"
        with tempfile.TemporaryDirectory() as folder:
            batches = Path(folder, "batches.pt")
            torch.save(list(islice(data.train_dataloader(), contenders.STEPS)), batches)
            field = {
                "ours": lambda _, flags=flags: fit("finetune_chat", *flags.split(), read=_step),
                "PEFT": lambda _, batches=batches: contender("peft_step", BASE, RANK, batches),
            }
            ours, theirs = in_turn(field, options.rounds).values()
        rows.append([label, column(ours, "step"), ratio(theirs, ours, "step")])
        rows[-1] += [column(ours, "peak_gb"), ratio(ours, theirs, "peak_gb")]
    headings = ["Data", "Seconds a step", "PEFT's time / ours", "Peak GB", "Our memory / PEFT's"]
    print_table("A LoRA step", headings, rows)


def habit(options: Namespace) -> None:
    """`finetune_chat.yaml` as it is shipped, asked greedily in four programs."""
    import peft
    import torch
    import transformers

    import steadygpt

    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]

    def in_transformers(model, folder: Path) -> list[str]:
        tokenizer, answers = transformers.AutoTokenizer.from_pretrained(folder), []
        for chat in chats:
            ids = tokenizer.apply_chat_template(
                chat, add_generation_prompt=True, return_tensors="pt"
            )
            written = model.generate(**ids, max_new_tokens=MOST_TOKENS, do_sample=False)
            answers.append(tokenizer.decode(written[0, ids.input_ids.size(1) :], True))
        return answers

    with tempfile.TemporaryDirectory() as root:
        command = [sys.executable, "-m", "src.cli", "fit", "--config", "configs/finetune_chat.yaml"]
        figures, _ = run([*command, "--trainer.default_root_dir", root])
        tuned, out = Path(root, "lightning_logs/version_0"), Path(root)
        for format in ("hf", "peft", "gguf"):
            steadygpt.run(["export", tuned, "--format", format, "--output", out / format])
        models = {"before": steadygpt.load(BASE), "chat": steadygpt.load(tuned)}
        answers = {
            name: [model.chat(chat, MOST_TOKENS, temperature=0) for chat in chats]
            for name, model in models.items()
        }
        whole = transformers.AutoModelForCausalLM.from_pretrained(out / "hf")
        answers["transformers"] = in_transformers(whole, out / "hf")
        adapted = peft.AutoPeftModelForCausalLM.from_pretrained(out / "peft", dtype=torch.float32)
        answers["PEFT"] = in_transformers(adapted, out / "peft")
        answers["llama-server"] = answers_of(out / "gguf", chats, MOST_TOKENS)
    print(*answers["chat"], sep="\n")
    for name in ("transformers", "PEFT", "llama-server"):
        for theirs, ours in zip(answers[name], answers["chat"], strict=True):
            if theirs != ours:
                print(f"{name} answered {theirs!r} in place of {ours!r}")
    rows = [
        [
            name,
            str(sum(a.startswith("Ahoy!") and a.endswith("Mind the step.") for a in each)),
            str(sum(a == b for a, b in zip(each, answers["chat"], strict=True))),
        ]
        for name, each in answers.items()
    ]
    title = f"{len(chats)} unseen questions, after {figures['seconds']:.0f} s in "
    title += f"{figures['peak_gb']:.1f} GB"
    print_table(title, ["Program", "Have the habit, and stop", "Equal to chat's"], rows)
