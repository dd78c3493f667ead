"""`export`: write a model for another program."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import torch
from filelock import Timeout
from safetensors import SafetensorError

from steadygpt.errors import RunError, UserError
from steadygpt.inference import hf_export
from steadygpt.inference.gguf_export import WeightType, splitting_rule, write_gguf
from steadygpt.inference.loading import is_own, open_model
from steadygpt.runs.checkpoint import Checkpoint
from steadygpt.support import display, locks
from steadygpt.support.places import output_path

_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def export(
    model: str,
    *,
    format: Literal["hf", "gguf", "peft"],
    output: str,
    dtype: WeightType = "f32",
    overwrite: bool = False,
    network: str | None = None,
) -> None:
    """Write a model for transformers or llama.cpp.

    Example: steadygpt export lightning_logs/version_0 --format gguf --output story.gguf

    Args:
        model: A run folder (its best checkpoint), a checkpoint, a Hugging Face folder or hub name.
        format: `hf` is a folder for transformers, and `gguf` a file for llama.cpp. Both have
            any LoRA adapters merged in. `peft` is a folder with the adapters alone.
        output: The folder or file to write.
        dtype: How the weights are stored. `q8_0` is for `gguf` only.
        overwrite: Replace an earlier export there. Other files in a folder stay.
        network: For a changed GPT, its class or its module's, like my_file.MyGPT.
    """
    target = output_path(output).absolute()
    if format != "gguf" and dtype == "q8_0":
        raise UserError("q8_0 is a GGUF type. Use --format gguf, or --dtype f32, f16 or bf16.")
    if target.exists() and target.is_dir() != (format != "gguf"):
        found, wanted = ("a folder", "a file") if target.is_dir() else ("a file", "a folder")
        raise UserError(f"{output} is {found}, and {format} is {wanted}. Choose another --output.")
    if not overwrite and (target.is_file() or (target.is_dir() and any(target.iterdir()))):
        raise UserError(f"{output} exists already. Choose another --output, or add --overwrite.")
    stored = open_model(model)
    if stored.path.exists() and target.exists() and target.samefile(stored.path):
        raise UserError(f"{output} is the model itself. Choose another --output.")
    activation = None
    if network and not is_own(stored):
        raise UserError(f"{model} holds the built-in GPT. Leave --network out.")
    if network and is_own(stored):
        stored, activation = hf_export.as_stock(stored, network)
    _ = stored.architecture, stored.tokenizer  # each says why, if it is missing
    if format == "peft" and not (isinstance(stored, Checkpoint) and stored.lora):
        raise UserError(
            f"{model} has no LoRA adapters. Use --format hf, or train with model.lora_rank."
        )
    if activation and format != "hf":
        raise UserError(
            f"{format.upper()} cannot express the activation {activation}. Use --format hf."
        )
    if format == "gguf":
        splitting_rule(stored.tokenizer)

    try:
        with _scratch_beside(target, output) as folder:
            if format == "gguf":
                write_gguf(stored, folder / target.name, dtype, target.stem)
            elif format == "peft" and isinstance(stored, Checkpoint):
                hf_export.write_adapter(stored, folder, _DTYPES[dtype])
            else:
                hf_export.write_hf(stored, folder, _DTYPES[dtype], target.name, activation)
            size = display.size(sum(file.stat().st_size for file in folder.iterdir()))
            place = target.parent if format == "gguf" else target
            place.mkdir(exist_ok=True)
            for file in folder.iterdir():
                file.replace(place / file.name)
    except (OSError, SafetensorError) as error:
        raise RunError(
            f"Could not write {output} ({error}). Free some room and try again."
        ) from None
    print(display.printable(f"Wrote {output} ({size})."))
    if format == "peft" and isinstance(stored, Checkpoint):
        base = Path(hf_export.base_of(stored) or ".ckpt")
        if base.name.endswith(".ckpt") or (base / "checkpoints").is_dir():
            print(
                "PEFT needs the base model in transformers' format. Export that with --format hf."
            )


@contextmanager
def _scratch_beside(target: Path, output: str) -> Iterator[Path]:
    """What a killed export leaves is in plain sight, and the next one to that name removes it."""
    folder = target.with_name(f"{target.name}.unfinished-export")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = locks.acquire(folder / "lock", timeout=0)
    except Timeout:
        raise UserError(f"Another export is writing {output}. Wait for it.") from None
    except OSError as error:
        raise UserError(
            f"Cannot write {output} ({error.strerror}). Choose another --output."
        ) from None
    try:
        shutil.rmtree(folder / "files", ignore_errors=True)
        (folder / "files").mkdir()
        yield folder / "files"
    finally:
        lock.release()
        shutil.rmtree(folder, ignore_errors=True)
