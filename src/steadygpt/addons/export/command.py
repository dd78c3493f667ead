"""`export`: write a model for another program."""

from pathlib import Path
from typing import Literal, NamedTuple

from safetensors import SafetensorError

from steadygpt import seams
from steadygpt.addons.export import destination, hf_export
from steadygpt.addons.export.cautions import check_model
from steadygpt.addons.export.code_export import write_with_code
from steadygpt.addons.export.export_score import Scorer, held_out_of
from steadygpt.addons.export.family_export import write_family
from steadygpt.addons.export.gguf_export import write_gguf
from steadygpt.addons.export.modelfile import modelfile
from steadygpt.addons.export.origin import origin_of
from steadygpt.addons.export.read_back import WeightType
from steadygpt.addons.export.stock_form import as_stock
from steadygpt.addons.export.tuned_from import base_name, base_paths
from steadygpt.addons.export.uploading import upload_command
from steadygpt.data.cached_corpus import cached_corpus, is_from_text
from steadygpt.errors import RunError, UserError
from steadygpt.inference.loading import is_own, open_model, require_own
from steadygpt.runs.checkpoint import Checkpoint
from steadygpt.seams.stored_model import StoredModel
from steadygpt.support import display
from steadygpt.support.places import Place, output_path

Format = Literal["hf", "gguf", "peft"]


class _Form(NamedTuple):
    """The form in which a model is written."""

    model: StoredModel
    activation: str | None = None  # transformers' name for it, if it is not the family's usual one
    own_class: str | None = None  # the network whose code goes along, if transformers lacks it


def export(
    model: str,
    *,
    format: Format,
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
    if format == "peft":
        seams.require_addon("lora", "--format peft")
    destination.check_target(target, output, is_folder=format != "gguf", overwrite=overwrite)

    stored = open_model(model)
    _refuse_replacing_the_source(stored, target, output)
    # We write GGUF only for a GPT. `family` is set for any other architecture, like Gemma. One that
    # the user has modified (`is_own`) gets a different error, from `_form_for`.
    if format == "gguf" and stored.family and not is_own(stored):
        raise _use_converter_error(stored.family.name, model, target, dtype)
    form = _form_for(format, stored, network)
    scorer = Scorer(stored, dtype, held_out_of(stored, network))

    # All is written and checked in a scratch folder, and only then takes the target's name.
    try:
        with destination.scratch_beside(target, output) as scratch:
            report = _write(format, form, scratch, scorer, target)
            cautions = check_model(stored, network)  # above all, whether it memorized its text
            if format == "gguf":
                size_bytes = _size_of_files(scratch)
                exported_names = [target.name]
                destination.put_file(scratch / target.name, target)
                report.append(_write_modelfile(form.model, scratch, target))
            else:
                cautions.add_to(scratch)
                size_bytes = _size_of_files(scratch)
                exported_names = destination.put_folder(scratch, target)
    except (OSError, SafetensorError) as error:
        raise RunError(
            f"Could not write {output} ({error}). Free some room, or choose another --output."
        ) from None

    print(display.printable(f"Wrote {output} ({display.size(size_bytes)})."))
    for sentence in (*report, *cautions.sentences):
        print(display.printable(sentence))
    if _lacks_licence(stored):
        print("The licence of its base is not known. Look it up before you share the model.")
    if _text_has_left_the_cache(stored):
        refill_cache = display.command("prepare", "--ckpt_path", model)
        print(
            "To have the export scored, and checked for reciting, put its text into the cache "
            f"and export again: {refill_cache}"
        )
    upload = upload_command(target, exported_names)
    print(f"To put it on the Hugging Face hub, in a new private repository, run: {upload}")


def _refuse_replacing_the_source(stored: StoredModel, target: Path, typed_output: str) -> None:
    """Refuse a target that contains the model being exported, or a LoRA model's base.

    With `--overwrite`, the export could replace those files.
    """
    sources = [stored.path]
    if isinstance(stored, Checkpoint) and stored.has_adapters:
        sources += base_paths(stored)
    for source in sources:
        if source.exists() and source.resolve().is_relative_to(target):
            raise UserError(
                f"{typed_output} holds the model itself, or its base. Choose another --output."
            )


def _use_converter_error(
    family_name: str, typed_model: str, target: Path, dtype: WeightType
) -> UserError:
    """Return the refusal of `--format gguf` for a model that is no GPT.

    The message has the two commands that do make the file: an export as a folder, and then
    llama.cpp's converter.
    """
    folder = target.with_name(f"{target.stem}_hf")
    export_folder = display.command(
        "export", str(Place(typed_model)), "--format", "hf", "--output", folder
    )
    options = ["--outfile", display.short(target), "--outtype", dtype]
    convert = display.quoted(
        "python", "llama.cpp/convert_hf_to_gguf.py", display.short(folder), *options
    )
    return UserError(
        f"For a {family_name} model, GGUF is written by the converter in llama.cpp's source. Run:\n"
        f"  {export_folder}\n  {convert}\n"
        "If the model's base has a tokenizer.model, copy that into the folder before the second."
    )


def _form_for(format: Format, stored: StoredModel, network: str | None) -> _Form:
    """Choose how to write the model, and refuse a network that this format cannot express.

    `network` is the user's class, from `--network`. If a class of transformers gives the same
    logits, the model is written for that class. Otherwise the export includes the user's code.
    """
    # A `family` model, like Gemma, is exported only without --network, and only if the user's
    # module has not modified it (`is_own`). Either case raises an error here.
    if stored.family and (network or is_own(stored)):
        require_own(stored)  # if it is unmodified, this raises "Leave --network out"
        raise UserError(
            f"{stored.name} holds a {stored.family.name} model that your own module has changed, "
            "and transformers would not compute that. Run it with generate and --network."
        )
    if not network:
        return _Form(stored)
    stock = as_stock(stored, network)  # None if no class of transformers gives the same logits
    if stock is None:
        if format != "hf":
            raise UserError(f"{network} cannot be exported as {format.upper()}. Use --format hf.")
        return _Form(stored, own_class=network)
    if stock.activation and format != "hf":  # it is set only for a non-default activation
        raise UserError(
            f"{format.upper()} cannot express the activation {stock.activation}. Use --format hf."
        )
    return _Form(stock.checkpoint, stock.activation)


def _write(format: Format, form: _Form, scratch: Path, scorer: Scorer, target: Path) -> list[str]:
    """Write the export into the scratch folder, and return what to tell the user."""
    if format == "gguf":
        return write_gguf(form.model, scratch / target.name, scorer, target.stem)
    if format == "peft":
        from steadygpt.addons.export.peft_export import write_adapter  # it imports the add-on lora

        return write_adapter(form.model, scratch, scorer, target.name)
    if form.own_class:  # a class of the user's, whose source is exported too
        checkpoint = require_own(form.model)  # the same model, typed as a `Checkpoint`
        return write_with_code(checkpoint, form.own_class, scratch, scorer, target.name)
    if form.model.family:  # an architecture other than our GPT, like Gemma
        return write_family(form.model, form.model.family, scratch, scorer, target.name)
    return hf_export.write_hf(form.model, scratch, scorer, target.name, form.activation)


def _size_of_files(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir())


def _write_modelfile(stored: StoredModel, scratch: Path, gguf: Path) -> str:
    """Put Ollama's Modelfile beside the GGUF file. Return how to use it, or why there is none."""
    try:
        text = modelfile(stored.tokenizer, gguf.name, stored.architecture.context_length)
    except UserError as error:
        return f"There is no Modelfile. {error}"
    file = destination.put_text(text, scratch, gguf.with_name(f"{gguf.stem}.Modelfile"))
    return f"For Ollama, run: ollama create NAME -f {display.quoted(display.short(file))}"


def _lacks_licence(stored: StoredModel) -> bool:
    """Tell whether the export derives from a pretrained model whose licence is unknown."""
    is_fine_tune = bool(base_name(stored))
    is_trained_elsewhere = not isinstance(stored, Checkpoint)  # like a model from the hub
    return (is_fine_tune or is_trained_elsewhere) and not origin_of(stored).licence


def _text_has_left_the_cache(stored: StoredModel) -> bool:
    """Tell whether the cache lacks the tokens of the model's run, and `prepare` could make them.

    Without those tokens the export was neither scored nor checked for memorized text.
    """
    data_card = stored.extras.get("data") if isinstance(stored, Checkpoint) else None
    if not (data_card and is_from_text(data_card)):
        return False  # no data is recorded, or the run read token files, which are never cached
    return not cached_corpus(data_card["tokens_sha256"], stored.tokenizer)
