"""Tuning a chat model: LoRA beside TRL, and what a tuned model must show in every program."""

import json
import random
import re
import shutil
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

from benchmarks import ROOT
from benchmarks.measuring import column, contender, fit, in_turn, print_table, ratio, run
from tests.support.llama_server import answers_of, replies_of

BASE, RANK, BATCH, ROWS = "HuggingFaceTB/SmolLM2-135M-Instruct", 8, 4, 48
# None of these is among the training chats.
QUESTIONS = (
    *("What is the capital of Egypt?", "How many legs does a dog have?", "Why is grass green?"),
    *("What is a telescope?", "I cannot sleep.", "Who wrote Oliver Twist?", "Name a vegetable."),
    *("What is six plus one?", "How do I wash a shirt?", "Where do camels live?"),
)
MOST_TOKENS = 60


def _epoch(run_folder: Path) -> dict:
    """The mean of the steps after the first, as for TRL."""
    (launch,) = json.loads((run_folder / "timing.json").read_text())["launches"]
    parts = "data", "forward", "backward", "optimizer"
    seconds = sum(each["seconds"].get(part, 0) for each in launch["epochs"] for part in parts)
    record = json.loads((run_folder / "run.json").read_text())
    train = record["data"]["parts"]["train"]
    scored = (train["tokens"] - train["unscored_tokens"]) / record["step"]
    step = seconds / (record["step"] - 1)
    return {"step": step, "scored_per_second": scored / step}


def _rows(are_pairs: bool) -> list[dict]:
    """Answers of one to six sentences of the story, as real ones differ in length."""
    sentences = (ROOT / "configs/texts/the_ferry.txt").read_text().replace("\n", " ").split(". ")
    draw, rows = random.Random(0), []

    def said(role: str, most: int) -> list[dict]:
        text = ". ".join(draw.sample(sentences, draw.randint(1, most))) + "."
        return [{"role": role, "content": text}]

    for _ in range(ROWS + BATCH):
        sides = ("chosen", "rejected") if are_pairs else ("completion",)
        rows.append({"prompt": said("user", 2)} | {side: said("assistant", 6) for side in sides})
    return rows


def _beside_trl(base: str, title: str, rounds: int, with_pairs: bool = True) -> None:
    """Both take one epoch of the same rows, so they score the same tokens."""
    table = []
    cases = [("Chats", "finetune_chat", BATCH)]
    if with_pairs:
        cases.append(("Pairs", "preference", BATCH // 2))
    for label, config, batch in cases:
        with tempfile.TemporaryDirectory() as folder:
            lines = [json.dumps(row) + "\n" for row in _rows(label == "Pairs")]
            train, val = Path(folder, "rows.jsonl"), Path(folder, "held_out.jsonl")
            train.write_text("".join(lines[: 12 * batch]))
            val.write_text("".join(lines[-batch:]))
            flags = f"--data.path={train} --data.val_path={val} --data.batch_size={batch} "
            flags += f"--model.lora_rank={RANK} --trainer.max_epochs=1 --sample.max_new_tokens=0"
            flags += f" --trainer.precision=32-true --model.init_from={base}"
            theirs = "trl_epoch", base, RANK, batch, train
            field = {
                "ours": lambda _, c=config, f=flags: fit(c, *f.split(), read=_epoch),
                "TRL": lambda _, arguments=theirs: contender(*arguments),
            }
            ours, trl = in_turn(field, rounds).values()
        table.append([label, column(ours, "scored_per_second", 0), ratio(trl, ours, "step")])
        table[-1] += [column(ours, "peak_gb"), ratio(ours, trl, "peak_gb")]
    headings = ["Data", "Scored tokens a second", "Ours / TRL's", "Peak GB", "Our memory / TRL's"]
    print_table(title, headings, table)


def lora(options: Namespace) -> None:
    """A Llama, which our GPT computes."""
    _beside_trl(BASE, "An epoch with LoRA", options.rounds)


def lora_family(options: Namespace) -> None:
    """A SmolLM3, which transformers computes, with SmolLM2's sizes, weights and tokenizer."""
    from huggingface_hub import hf_hub_download

    with tempfile.TemporaryDirectory() as folder:
        for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
            shutil.copy(hf_hub_download(BASE, name), folder)
        config = Path(folder, "config.json")
        family = {"model_type": "smollm3", "architectures": ["SmolLM3ForCausalLM"]}
        config.write_text(json.dumps(json.loads(config.read_text()) | family))
        _beside_trl(folder, "An epoch of a SmolLM3 with LoRA", options.rounds, with_pairs=False)


def _tuned(root: str, config: str, *flags: str) -> tuple[Path, str]:
    command = [sys.executable, "-m", "src.cli", "fit", "--config", f"configs/{config}.yaml", *flags]
    figures, _ = run([*command, "--trainer.default_root_dir", root])
    cost = f"after {figures['seconds']:.0f} s in {figures['peak_gb']:.1f} GB"
    return Path(root, "lightning_logs/version_0"), cost


def preference(options: Namespace) -> None:
    """`preference.yaml` as it is shipped. Its pairs prefer an answer of one sentence."""
    import steadygpt

    with tempfile.TemporaryDirectory() as root:
        (tuned, cost), rows = _tuned(root, "preference"), []
        for name, source in (("before", BASE), ("after", tuned)):
            model = steadygpt.load(source)
            answers = [model.chat(each, MOST_TOKENS, temperature=0) for each in QUESTIONS]
            brief = [a for a in answers if a.endswith(".") and not re.search(r"[.!?:]\s", a)]
            rows.append(
                [
                    name,
                    str(len(brief)),
                    f"{sum(len(a.split()) for a in answers) / len(answers):.0f}",
                ]
            )
        print(*answers, sep="\n")
    print_table(
        f"{len(QUESTIONS)} unseen questions, {cost}", ["Model", "One sentence", "Mean words"], rows
    )


def tools(options: Namespace) -> None:
    """Tuned on calls of one tool, and asked for others through `llama-server`."""
    import steadygpt

    kinds = {"plant": {"type": "string"}, "litres": {"type": "integer"}}
    parameters = {"type": "object", "properties": kinds, "required": list(kinds)}
    listed = [{"type": "function", "function": {"name": "water_bed", "parameters": parameters}}]

    def asked(plant: str, litres: int) -> list[dict]:
        forms = "Give the {} {} litres.", "The {} needs {} litres.", "Water the {} with {} litres."
        return [{"role": "user", "content": forms[litres % 3].format(plant, litres)}]

    def row(plant: str, litres: int) -> str:
        call = {"name": "water_bed", "arguments": {"plant": plant, "litres": litres}}
        answer = {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]}
        return json.dumps({"tools": listed, "messages": [*asked(plant, litres), answer]}) + "\n"

    plants = ["basil", "mint", "thyme", "sage", "dill", "leek", "kale", "corn"]
    unseen = {"garlic": 12, "roses": 3, "carrots": 7, "lavender": 20, "beans": 5}
    with tempfile.TemporaryDirectory() as root:
        (path := Path(root, "calls.jsonl")).write_text(
            "".join(row(p, n) for p in plants for n in range(2, 8))
        )
        tuned, cost = _tuned(
            root, "finetune_chat", f"--data.path={path}", "--data.chat_template=plain"
        )
        steadygpt.run(
            ["export", tuned, "--format", "gguf", "--output", gguf := Path(root, "a.gguf")]
        )
        chats = [asked(*each) for each in unseen.items()]
        replies = replies_of(gguf, chats, MOST_TOKENS, tools=listed)
    calls = [call["function"] for reply in replies for call in reply.get("tool_calls", [])[:1]]
    print(*replies, sep="\n")
    made = [(call["name"], json.loads(call["arguments"])) for call in calls]
    right = [("water_bed", {"plant": plant, "litres": n}) for plant, n in unseen.items()]
    counts = [str(len(made)), str(sum(each in right for each in made))]
    print_table(
        f"{len(unseen)} unseen requests, {cost}", ["Well-formed calls", "Right ones"], [counts]
    )


def habit(options: Namespace) -> None:
    """`finetune_chat.yaml` as it is shipped, asked greedily in four programs."""
    import peft
    import torch
    import transformers
    from huggingface_hub import hf_hub_download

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
        tuned, cost = _tuned(root, "finetune_chat", "--checkpoint.save_top_k=2")
        files, out = [file for file in tuned.rglob("*") if file.is_file()], Path(root)
        size, count = sum(file.stat().st_size for file in files), len([*tuned.rglob("*.ckpt")])
        base = Path(hf_hub_download(BASE, "model.safetensors")).stat().st_size
        print(f"{count} checkpoints take {size / 1e6:.0f} MB, {size / base:.2f} times the base.")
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
    title = f"{len(chats)} unseen questions, {cost}"
    print_table(title, ["Program", "Have the habit, and stop", "Equal to chat's"], rows)
