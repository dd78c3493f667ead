"""What each contender does in its own process: `python -m benchmarks.contenders NAME ARGUMENTS`."""

import copy
import json
import re
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from unittest import mock

from steadygpt.support import startup

STEPS, UNTIMED_STEPS = 6, 2  # the first steps allocate the optimizer's state
VOCAB, CONTEXT, BATCH = 50257, 256, 2
PROMPT, NEW_TOKENS = "Every effort moves you", 64


def _step_seconds(ends: list[float]) -> dict:
    return {"step": statistics.median(b - a for a, b in pairwise(ends[UNTIMED_STEPS - 1 :]))}


def book_step() -> dict:
    import torch
    from llms_from_scratch import appendix_d, ch04

    shape = {"vocab_size": VOCAB, "context_length": CONTEXT, "emb_dim": 768, "n_heads": 12}
    model = ch04.GPTModel(shape | {"n_layers": 12, "drop_rate": 0.1, "qkv_bias": False})
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.1)
    ends = []
    optimizer.register_step_post_hook(lambda *_: ends.append(time.perf_counter()))
    batches = [(x[:, :-1], x[:, 1:]) for x in torch.randint(VOCAB, (STEPS, BATCH, CONTEXT + 1))]
    with mock.patch.object(appendix_d, "generate_and_print_sample"):
        appendix_d.train_model(model, batches, batches, optimizer, "cpu", 1, 100, 1, "", None, 1)
    return _step_seconds(ends)


def trl_epoch(name: str, rank: str, batch: str, path: str) -> dict:
    """One epoch of TRL's trainer, in fp32 and without recomputing, as ours is."""
    import datasets
    import peft
    import torch
    import transformers
    import trl

    rows = [json.loads(line) for line in Path(path).read_text().splitlines()]
    trainer, config = (
        (trl.DPOTrainer, trl.DPOConfig) if "chosen" in rows[0] else (trl.SFTTrainer, trl.SFTConfig)
    )
    times = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *arguments, **options):
            times.append(time.perf_counter())

    options = {"per_device_train_batch_size": int(batch), "num_train_epochs": 1, "use_cpu": True}
    options |= {"bf16": False, "gradient_checkpointing": False, "save_strategy": "no"}
    with tempfile.TemporaryDirectory() as folder:
        trainer(
            transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
            args=config(folder, report_to=[], disable_tqdm=True, **options),
            train_dataset=datasets.Dataset.from_list(rows),
            peft_config=peft.LoraConfig(
                r=int(rank), lora_alpha=2 * int(rank), target_modules="all-linear"
            ),
            callbacks=[Clock()],
        ).train()
    return {"step": (times[-1] - times[0]) / (len(times) - 1)}


def time_trainer(config: dict, windows, batch: int, accumulation: int = 1, **options) -> dict:
    """transformers' Trainer and GPT-2, once through windows (count, time)."""
    import torch
    import transformers

    ends = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *arguments, **options):
            if not on_cpu:
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

    on_cpu = options.get("use_cpu")
    rows = [{"input_ids": x, "labels": x} for x in windows]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=batch,
            gradient_accumulation_steps=accumulation,
            max_steps=len(windows) // batch // accumulation,
            weight_decay=0.1,
            save_strategy="no",
            disable_tqdm=True,
            report_to=[],
            **options,
        )
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**config, use_cache=False))
        transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Clock()]).train()
    return _step_seconds(ends)


def trainer_step() -> dict:
    import torch

    config = {"n_positions": CONTEXT, "tie_word_embeddings": False}
    return time_trainer(config, torch.randint(VOCAB, (STEPS * BATCH, CONTEXT)), BATCH, use_cpu=True)


def recording_cost() -> dict:
    """What one step's marks and hooks cost, through Lightning's own dispatch."""
    startup.import_lightning()
    from lightning.pytorch.trainer.call import _call_callback_hooks

    from steadygpt.cli.commands.fit import fit
    from steadygpt.support.timing import measure, stopwatch
    from steadygpt.training.logs.timekeeper import Timekeeper, write_timing

    with tempfile.TemporaryDirectory() as folder:
        short = ["--config=configs/gpt_small.yaml", "--trainer.max_steps=2"]
        trainer = fit([*short, f"--trainer.default_root_dir={folder}"]).trainer
        trainer.callbacks = [each for each in trainer.callbacks if isinstance(each, Timekeeper)]
        stopwatch.start()

        def hundred_steps() -> None:  # and the one write that `gpt_small.yaml` makes in as many
            for _ in range(100):
                with stopwatch.during("data"):
                    pass
                for hook in (
                    "train_batch_start",
                    "before_backward",
                    "after_backward",
                    "train_batch_end",
                ):
                    _call_callback_hooks(trainer, f"on_{hook}")
            write_timing(trainer)

        return {"step": measure(hundred_steps, repeats=21).median / 100}


def matmul_ceiling() -> dict:
    import torch

    a, product, seconds = torch.randn(2048, 2048), torch.empty(2048, 2048), []
    for _ in range(15):
        began = time.perf_counter()
        torch.mm(a, a, out=product)
        seconds.append(time.perf_counter() - began)
    return {"gflops": 2 * 2048**3 / statistics.median(seconds) / 1e9}


def _tokens_per_second(generate) -> dict:
    generate(4)
    began = time.perf_counter()
    text = generate(NEW_TOKENS)
    return {"tokens_per_second": NEW_TOKENS / (time.perf_counter() - began), "text": text}


def our_generation() -> dict:
    import steadygpt

    model = steadygpt.load("openai-community/gpt2", "cpu")
    return _tokens_per_second(lambda count: PROMPT + model.generate(PROMPT, count, temperature=0))


def transformers_generation() -> dict:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    prompt = tokenizer(PROMPT, return_tensors="pt")
    return _tokens_per_second(
        lambda count: tokenizer.decode(
            model.generate(**prompt, max_new_tokens=count, do_sample=False)[0]
        )
    )


def loop_overhead(trainer: str) -> dict:
    """Blocks of a trainer's steps and of a bare loop's, taking turns in one process."""
    startup.keep_freed_memory()
    with startup.long_lived_imports():
        import torch
        from lightning.pytorch import LightningModule

        from steadygpt.cli.commands.fit import fit
    block, steps, fit_seconds, bare_seconds, twin = 10, 250, [], [], {}

    def take_turns(module, batch, batch_idx):
        if batch_idx % block == 0:
            if not twin:
                twin["network"] = copy.deepcopy(module.network)
                twin["optimizer"] = torch.optim.AdamW(twin["network"].parameters(), fused=True)
            else:
                fit_seconds.append(time.perf_counter() - twin["handed_back"])
            began = time.perf_counter()
            for _ in range(block):
                (twin["network"].loss(*batch) / batch[1].numel()).backward()
                torch.nn.utils.clip_grad_norm_(twin["network"].parameters(), 1.0)
                twin["optimizer"].step()
                twin["optimizer"].zero_grad()
            twin["handed_back"] = time.perf_counter()
            bare_seconds.append(twin["handed_back"] - began)

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(LightningModule, "on_train_batch_start", take_turns),
    ):
        if trainer == "fit":
            settings = f"--config configs/gpt_small.yaml --trainer.max_steps {steps}"
            settings += f" --trainer.val_check_interval {steps} --trainer.accelerator cpu"
            fit([*settings.split(), f"--trainer.default_root_dir={folder}"])
        else:
            _plain_lightning(folder, steps)
    pairs = list(zip(fit_seconds[1:], bare_seconds[1:], strict=False))
    return {
        "fit_ms": 1000 * statistics.median(fit_seconds) / block,
        "bare_ms": 1000 * statistics.median(bare_seconds) / block,
        "ratio": statistics.median(a / b for a, b in pairs),
    }


def _plain_lightning(folder: str, steps: int) -> None:
    """The network of `gpt_small.yaml`, in a module that has nothing of ours."""
    import lightning.pytorch as pl
    import torch
    import yaml
    from torch.utils.data import DataLoader, TensorDataset

    from steadygpt import GPTModule

    config = yaml.safe_load(Path("configs/gpt_small.yaml").read_text())
    vocab, context = config["data"]["bpe_vocab_size"], config["data"]["context_length"]

    class Plain(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = GPTModule(vocab, context, **config["model"]).network

        def training_step(self, batch, batch_idx):
            self.log("train_loss", loss := self.network.loss(*batch) / batch[1].numel())
            return loss

        def configure_gradient_clipping(self, *args, **options):  # Lightning's refuses fused AdamW
            torch.nn.utils.clip_grad_norm_(self.parameters(), 1.0)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), fused=True)
            scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    size = config["data"]["batch_size"]
    rows = torch.randint(vocab, (steps * size, context))
    options = {"accelerator": "cpu", "log_every_n_steps": 10, "enable_progress_bar": False}
    trainer = pl.Trainer(max_steps=steps, default_root_dir=folder, **options)
    trainer.fit(Plain(), DataLoader(TensorDataset(rows, rows), size, shuffle=True))


def head_losses() -> dict:
    startup.keep_freed_memory()
    import torch
    import torch.nn.functional as F

    from steadygpt.model.kernels.head_loss import head_loss

    chunked = torch.nn.LinearCrossEntropyOptions()  # torch 2.13 and later
    ways = {
        "ours": head_loss,
        "plain": lambda x, w, y: F.cross_entropy(x @ w.T, y, reduction="sum"),
        "torch": lambda x, w, y: F.linear_cross_entropy(x, w, y, reduction="sum", options=chunked),
    }
    seconds: dict[str, list[float]] = {}
    for tokens, width, vocab, repeats in ((1024, 64, 1024, 30), (512, 768, VOCAB, 2)):
        x, w = torch.randn(tokens, width), 0.02 * torch.randn(vocab, width)
        x.requires_grad_(), w.requires_grad_()
        y = torch.randint(vocab, (tokens,))
        for name, way in repeats * list(ways.items()):
            began = time.perf_counter()
            torch.autograd.grad(way(x, w, y), (x, w))
            key = f"{tokens} x {width} x {vocab}/{name}"
            seconds.setdefault(key, []).append(time.perf_counter() - began)
    return {key: 1000 * statistics.median(values) for key, values in seconds.items()}


def preparing(path: str, tokenizer: str, *val_paths: str) -> dict:
    """The data step without Lightning's 300 MB, which would hide any growth."""
    from steadygpt.data.preparing import prepare_corpus
    from steadygpt.data.settings import TextSettings

    began = time.perf_counter()
    corpus = prepare_corpus(TextSettings((path,), val_paths=val_paths), tokenizer)
    seconds = time.perf_counter() - began
    size = sum(part.bytes for part in corpus.card.parts.values())
    (corpus.folder.parents[2] / "tokenizer.json").write_text(corpus.tokenizer.definition, "utf-8")
    status = Path("/proc/self/status")  # getrusage would count the parent's memory at the fork
    peak = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    own = {"peak_gb": int(peak[1]) * 1024 / 1e9} if peak else {}
    return {"work_seconds": seconds, "mb_per_second": size / seconds / 1e6} | own


def library_encoding(path: str, tokenizer_file: str) -> dict:
    """`tokenizers` alone, on text that is in memory and cut up already, keeping nothing."""
    import tokenizers

    library = tokenizers.Tokenizer.from_file(tokenizer_file)
    with open(path, encoding="utf-8") as file:
        batches = [[file.read(1 << 15) for _ in range(128)] for _ in range(5)]
    began = time.perf_counter()
    for batch in batches:
        library.encode_batch_fast(batch, add_special_tokens=False)
    size = sum(len(text.encode()) for batch in batches for text in batch)
    return {"mb_per_second": size / (time.perf_counter() - began) / 1e6}


if __name__ == "__main__":
    print("\n" + json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
