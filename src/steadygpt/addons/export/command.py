"""`export`: write a model for another program."""

from pathlib import Path
from typing import Any, Literal

from safetensors import SafetensorError

from steadygpt.addons.export import destination, hf_export, peft_export
from steadygpt.addons.export.code_export import write_with_code
from steadygpt.addons.export.export_score import HeldOut, Scorer
from steadygpt.addons.export.gguf_export import write_gguf
from steadygpt.addons.export.modelfile import modelfile
from steadygpt.addons.export.read_back import WeightType
from steadygpt.addons.verdict.lineage import LINEAGE, cautions, checked_lineage
from steadygpt.addons.verdict.passages import cached_corpus
from steadygpt.addons.verdict.unseen import is_from_text
from steadygpt.errors import RunError, UserError
from steadygpt.inference.base_model import base_paths
from steadygpt.inference.loading import StoredModel, context_length_of, open_model, require_own
from steadygpt.runs.checkpoint import Checkpoint
from steadygpt.support import display
from steadygpt.support.places import output_path
from steadygpt.training.text.datasets import ScoringWindows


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
        format: `hf` is a folder for transformers, and `gguf` a file for llama.cpp, with a
            Modelfile for Ollama. Both have any LoRA adapters merged in. `peft` is a folder
            with the adapters alone.
        output: The folder or file to write.
        dtype: How the weights are stored. `q8_0` is for `gguf` only. The export is scored in this
            type, and refused if that loses most of a fine-tune.
        overwrite: Replace an earlier export there. Other files in a folder stay, or are set aside
            if they would be loaded with the model.
        network: For a network of your own, its class, like my_file.MyGPT. Where transformers has
            no such network, the folder brings its code.
    """
    target = output_path(output).resolve()
    if format != "gguf" and dtype == "q8_0":
        raise UserError("q8_0 is a GGUF type. Use --format gguf, or --dtype f32, f16 or bf16.")
    destination.check_target(target, output, format != "gguf", overwrite)
    stored = open_model(model)
    needs_base = isinstance(stored, Checkpoint) and stored.has_adapters
    for source in (stored.path, *(base_paths(stored) if needs_base else ())):
        if source.exists() and source.resolve().is_relative_to(target):
            raise UserError(
                f"{output} holds the model itself, or its base. Choose another --output."
            )
    stock = hf_export.as_stock(stored, network) if network else None
    plain, activation = stock or (stored, None)
    if network and not stock and format != "hf":
        raise UserError(f"{network} cannot be exported as {format.upper()}. Use --format hf.")
    if activation and format != "hf":
        raise UserError(
            f"{format.upper()} cannot express the activation {activation}. Use --format hf."
        )
    scorer = Scorer(stored, dtype, _held_out(stored, network))
    try:
        with destination.scratch_beside(target, output) as folder:
            if format == "gguf":
                said = write_gguf(plain, folder / target.name, scorer, target.stem)
            elif format == "peft":
                said = peft_export.write_adapter(plain, folder, scorer, target.name)
            elif network and not stock:
                said = write_with_code(require_own(stored), network, folder, scorer, target.name)
            else:
                said = hf_export.write_hf(plain, folder, scorer, target.name, activation)
            told = cautions(stored, lineage := checked_lineage(stored, network))
            if format != "gguf":
                _add_lineage(folder, lineage, told)
            size = display.size(sum(file.stat().st_size for file in folder.iterdir()))
            if format == "gguf":
                destination.put_file(folder / target.name, target)
                said.append(_write_modelfile(plain, folder, target))
            else:
                destination.put_folder(folder, target)
    except (OSError, SafetensorError) as error:
        raise RunError(
            f"Could not write {output} ({error}). Free some room, or choose another --output."
        ) from None
    print(display.printable(f"Wrote {output} ({size})."))
    for line in (*said, *told):
        print(display.printable(line))
    card = stored.ours.get("data") if isinstance(stored, Checkpoint) else None
    if card and is_from_text(card) and not cached_corpus(card["tokens_sha256"], stored.tokenizer):
        restore = display.command("prepare", "--ckpt_path", model)
        print(f"To check it, put its text into the cache, and export again: {restore}")


def _held_out(stored: StoredModel, network: str | None) -> HeldOut | None:
    """Returns the validation set of the model's run, if the cache has it."""
    if not isinstance(stored, Checkpoint):
        return None
    card = stored.ours.get("data")
    corpus = cached_corpus(card["tokens_sha256"], stored.tokenizer) if card else None
    if not corpus:
        return None
    # A fine-tune's windows may be shorter than the model's context.
    trained_at = stored.contents.get("hyper_parameters", {}).get("context_length")
    windows = ScoringWindows(corpus, "val", trained_at or context_length_of(stored, network))
    return HeldOut(corpus, windows) if len(windows) > 0 else None


def _add_lineage(folder: Path, lineage: dict[str, Any], told: list[str]) -> None:
    if lineage["training_sets"]:
        hf_export.write_json(folder / LINEAGE, lineage)
    if told:
        with (folder / "README.md").open("a", encoding="utf-8") as card:
            card.write("\n## Cautions\n" + "".join(f"\n{line}\n" for line in told))


def _write_modelfile(stored: StoredModel, scratch: Path, gguf: Path) -> str:
    try:
        text = modelfile(stored.tokenizer, gguf.name, stored.architecture.context_length)
    except UserError as error:
        return f"There is no Modelfile. {error}"
    file = destination.put_text(text, scratch, gguf.with_name(f"{gguf.stem}.Modelfile"))
    return f"For Ollama, run: ollama create NAME -f {display.quoted(display.short(file))}"
