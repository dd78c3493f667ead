"""`evaluate`: score one model or several, on any text or on tasks."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from itertools import cycle
from json import dumps
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import yaml

from steadygpt import seams
from steadygpt.data.idle_settings import idle_settings
from steadygpt.data.reader import Reader
from steadygpt.data.reading.documents import Pieces
from steadygpt.data.reading.pretokenized import holds_tokens
from steadygpt.data.reading.spool import Cleaner, Spool
from steadygpt.data.settings import DEFAULT_FIELD, Format, TextSettings
from steadygpt.errors import UserError, require_at_least
from steadygpt.inference.language_model import LanguageModel
from steadygpt.inference.loading import build, context_length_of, is_own, open_model
from steadygpt.inference.scoring import scoring_window
from steadygpt.seams.models import ScoresTasks
from steadygpt.seams.scores import QualifiesScores, TextCheck
from steadygpt.seams.stored_model import StoredModel
from steadygpt.support.devices import choose_device
from steadygpt.support.display import counted, table
from steadygpt.support.places import Place

Row = dict[str, Any]  # one model's scores, as --json prints them

# A setting of `fit` in a message, like "--data.encoding" or "data.format".
_SETTING_OF_FIT = re.compile(r"(--)?\bdata\.(text_field|encoding|format)\b")

log = logging.getLogger(__name__)


def evaluate(
    models: list[str],
    *,
    text: str | None = None,
    tasks: list[str] | None = None,
    stride: int | None = None,
    context_length: int | None = None,
    text_field: str | None = None,
    format: Format = "auto",
    encoding: str | None = None,
    limit: int | None = None,
    num_fewshot: int | None = None,
    apply_chat_template: bool = False,
    system_instruction: str | None = None,
    gen_kwargs: str | None = None,
    model_args: str | None = None,
    device: str = "auto",
    network: list[str] | None = None,
    json: bool = False,
) -> None:
    """Score one model or several, on any text or on tasks.

    Example: steadygpt evaluate lightning_logs/version_0 openai-community/gpt2 --text other.txt

    Args:
        models: Run folders (the best of each), checkpoints, Hugging Face folders or hub names.
        text: A file, folder, glob or URL, or a list like `[a, b]`, read as `fit` reads it.
        tasks: In place of a text: tasks of lm-evaluation-harness, or YAML files of your own tasks,
            with commas between them.
        stride: Slide the window by this many tokens, so that each token has more text before it.
        context_length: Use a shorter window than the model's own.
        text_field: The field or column of records that holds the text, if not `text`.
        format: What the text is, as in `data.format`.
        encoding: The encoding of the files that need one stated.
        limit: Take only this many examples of each task.
        num_fewshot: Put this many solved examples before each of a task's questions.
        apply_chat_template: Ask a task's questions through the model's chat template.
        system_instruction: Put this text before a task's questions.
        gen_kwargs: Options of generating for all tasks, like `num_beams=4,max_gen_toks=32`.
        model_args: Options of lm-eval's `hf` model, like `batch_size=8,add_bos_token=True`.
        device: `auto`, `cpu`, `cuda` or `mps`.
        network: For a run that trained a network of your own, its class, like my_file.MyNet.
            Give it once for all such runs, or once for each, in their order.
        json: Print one JSON object: the first model's scores, and all of them under `models`.
    """
    if (text is None) == (tasks is None):
        raise UserError("evaluate scores a text or tasks. Give one of --text and --tasks.")
    require_at_least(1, "--", limit=limit)
    require_at_least(0, "--", num_fewshot=num_fewshot)
    stated_format = None if format == "auto" else format
    text_flags = _given(
        stride=stride, text_field=text_field, encoding=encoding, format=stated_format
    )
    task_flags = _given(
        limit=limit,
        num_fewshot=num_fewshot,
        # False is this switch's default, so it counts as not given.
        apply_chat_template=apply_chat_template or None,
        system_instruction=system_instruction,
        gen_kwargs=gen_kwargs,
        model_args=model_args,
    )
    if tasks:
        _refuse_flags(text_flags, meant_for="--text")
    else:
        _refuse_flags(task_flags, meant_for="--tasks")

    if text is None:
        scorer = _task_scorer()
        opened = _OpenedModels(models, choose_device(device), network or [], context_length)
        _evaluate_tasks(scorer, opened, tasks or [], task_flags, json)
        return
    opened = _OpenedModels(models, choose_device(device), network or [], context_length, stride)
    settings = TextSettings(
        _sources_in(text),
        text_field=text_field or DEFAULT_FIELD,
        is_field_typed=bool(text_field),  # whether the user gave the flag
        encoding=encoding,
        formats=(format,),
    )
    _evaluate_text(opened, settings, json)


def _given(**flags: Any) -> dict[str, Any]:
    """Return the flags that the user has given. None stands for one that was left out."""
    return {name: value for name, value in flags.items() if value is not None}


def _refuse_flags(flags: dict[str, Any], meant_for: str) -> None:
    """Refuse any flag that was given for the other kind of scoring, where it would do nothing.

    `meant_for` is the flag that chooses that other kind: `--text` or `--tasks`.
    """
    if flags:
        raise UserError(f"--{next(iter(flags))} is for {meant_for}. Leave it out.")


class _OpenedModels:
    """The models to score. All are opened and checked first, since scoring one may take long."""

    def __init__(
        self,
        names: list[str],
        device: torch.device,
        own_networks: list[str],
        context_length: int | None,
        stride: int | None = None,
    ) -> None:
        """Open each model's files without building it. `own_networks` are `--network` classes."""
        self.names = [str(Place(name)) for name in names]  # without any secret of a URL
        self.stored = [open_model(name) for name in names]
        self.context_length = context_length
        self.stride = stride
        self._device = device
        self._networks = _network_of_each(self.stored, own_networks)
        for stored, network in zip(self.stored, self._networks, strict=True):
            # Called only for its check: it refuses a context length above the model's.
            scoring_window(context_length_of(stored, network), context_length, stride)

    def build_each(self) -> Iterator[LanguageModel]:
        """Yield the models one at a time, building each only when the caller asks for it.

        This empties `self.stored` as it goes, so that a model's weights are freed once the model
        is scored. Call it only once.
        """
        for network in self._networks:
            yield build(self.stored.pop(0), self._device, network)

    def with_names(self, scores: list[Row]) -> list[Row]:
        """Put each model's name before its scores."""
        return [{"model": name} | row for name, row in zip(self.names, scores, strict=True)]


def _network_of_each(models: list[StoredModel], given: list[str]) -> list[str | None]:
    """Match the classes `given` as `--network` to the models, and return one entry for each model.

    Only a run that trained a network of the user's own gets a class. Any other model gets None.
    The user gives either a single class for all such runs, or one for each, in their order.
    """
    own_run_count = sum(1 for model in models if is_own(model))
    if given and not own_run_count:
        raise UserError("None of the models has a network of your own. Leave --network out.")
    if len(given) not in (0, 1, own_run_count):
        raise UserError(
            f"--network is given {len(given)} times, for {counted(own_run_count, 'run')} with a "
            "network of your own. Give it once for all, or once for each."
        )
    classes = cycle(given)  # repeats a single class, and yields nothing if none is given
    return [next(classes, None) if is_own(model) else None for model in models]


def _print_json(rows: list[Row]) -> None:
    """Print one JSON object: the first model's scores, and all models' scores under `models`."""
    print(dumps(rows[0] | {"models": rows}, default=float))


# Tasks


def _task_scorer() -> ScoresTasks:
    """Return the add-on that scores tasks, or refuse `--tasks`."""
    scorers = seams.addons_with(ScoresTasks)
    if not scorers:
        raise seams.refusal("pretrained", "--tasks")
    return scorers[0]


def _evaluate_tasks(
    scorer: ScoresTasks,
    models: _OpenedModels,
    tasks: list[str],
    options: dict[str, Any],
    as_json: bool,
) -> None:
    """Score each model on the tasks, which may have commas between them, and print the scores."""
    # Refuse a model that the options do not suit before any is scored.
    for index, name in enumerate(models.names):
        scorer.check_for_tasks(models.stored[index], name, options)

    def with_stated_window(model: LanguageModel) -> LanguageModel:
        """Apply any `--context_length`, since the tasks take their window from the model."""
        model.context_length = models.context_length or model.context_length
        return model

    task_names = [name.strip() for name in ",".join(tasks).split(",") if name.strip()]
    # Unlike a generator's loop, `map` keeps no reference to a model that it has handed out.
    built = map(with_stated_window, models.build_each())
    rows = models.with_names(scorer.score_tasks(built, task_names, options))
    if as_json:
        _print_json(rows)
    else:
        print(scorer.task_table(rows), flush=True)


# Text


def _evaluate_text(models: _OpenedModels, settings: TextSettings, as_json: bool) -> None:
    """Score each model on the text, and print the scores with what the add-ons note about them."""
    checks_by_model = [_text_checks(stored) for stored in models.stored]
    try:
        with _spooled(settings) as spools:  # each source's cleaned text, in a temporary file
            built = models.build_each()
            # No variable holds a model, so each model is freed before the next one is built.
            scores = [
                _score_text(next(built), spools, checks, models.stride, models.context_length)
                for checks in checks_by_model
            ]
    except UserError as error:
        raise UserError(_with_evaluate_flags(str(error))) from None

    rows = models.with_names(scores)
    if as_json:
        _print_json(rows)
        return
    print(_text_table(rows), flush=True)
    for row, checks in zip(rows, checks_by_model, strict=True):
        for check in checks:
            note = check.note(row)
            if note:
                log.info(note)


def _text_checks(stored: StoredModel) -> list[TextCheck]:
    """Return the add-ons' checks for this model. Each adds its own figures to the score."""
    return [addon.text_check(stored) for addon in seams.addons_with(QualifiesScores)]


def _score_text(
    model: LanguageModel,
    spools: list[Spool],
    checks: list[TextCheck],
    stride: int | None,
    context_length: int | None,
) -> Row:
    """Return one model's scores on the text, which `spools` hold in temporary files.

    Each of the add-ons' `checks` adds figures, like the share of the text that was trained on.
    """
    size_bytes = sum(spool.bytes for spool in spools)
    row = asdict(model.score_pieces(_whole_text(spools), size_bytes, stride, context_length))
    for check in checks:
        row |= check.measure(model, _whole_text(spools), row, stride, context_length)
    return row


def _whole_text(spools: list[Spool]) -> Pieces:
    """Yield the text of every document of every source, in pieces. Each call starts anew."""
    for spool in spools:
        ranges_by_document = ([(document.start, document.end)] for document in spool.index())
        yield from spool.read(ranges_by_document)


def _text_table(rows: list[Row]) -> str:
    """Return a table with a line for each model, and a caution if their tokens differ."""
    lines = [
        [
            row["model"],
            f"{row['loss']:.4f}",
            f"{row['perplexity']:.5g}",
            f"{row['bits_per_byte']:.4f}",
            f"{row['tokens']:,}",
        ]
        for row in rows
    ]
    text = table(["model", "loss", "perplexity", "bits/byte", "tokens"], lines)
    if len({row["tokens"] for row in rows}) > 1:
        text += "\nTheir tokenizers differ, so compare them by bits per byte."
    return text


def _sources_in(text: str) -> tuple[str, ...]:
    """Read `--text` as a list if it is written like `[a, b]`, and otherwise as one source.

    A file whose name really has that form is one source, and so is a glob that is no valid YAML.
    """
    if text.startswith("[") and text.endswith("]") and not os.path.exists(text):
        with suppress(yaml.YAMLError):  # `BaseLoader` leaves each item a string, even `1.10`
            return tuple(map(str, yaml.load(text, yaml.BaseLoader)))
    return (text,)


@contextmanager
def _spooled(settings: TextSettings) -> Iterator[list[Spool]]:
    """Clean each source of `--text` into a temporary file (a spool), and yield the spools.

    Each model can then read the text again. Token files, and examples like chats, are refused:
    `validate` scores those.
    """
    text_format = settings.format_of(0)  # `--format` is the same for every source
    # Paths are relative to the current folder only. Of a dataset with splits, take the test split.
    sources = [Reader().find(name, settings, None, "test") for name in settings.paths]
    if any(holds_tokens(source, text_format) for source in sources):
        raise UserError("evaluate reads text. To score tokens, use validate with --data.val_path.")
    with TemporaryDirectory() as folder, closing(Cleaner(settings, Path(folder))) as cleaner:
        spools = [
            Spool(source, settings, text_format, cleaner, Path(folder, str(number)))
            for number, source in enumerate(sources)
        ]
        for spool in spools:
            spool.require_text()
        for spool in spools:
            if spool.has_examples:
                raise UserError(
                    f"evaluate reads text, and these are {spool.kind}. To score their answers, "
                    "use validate with --data.val_path."
                )
        _log_what_was_left_out(spools, settings)
        yield spools


def _log_what_was_left_out(spools: list[Spool], settings: TextSettings) -> None:
    """Log the notices from reading the text, any flag that had no effect, and the skipped files."""
    notices = []
    skipped_files = 0
    for spool in spools:
        notices += spool.notices() + spool.source.notices()
        # Files are `skipped` while being read, or `left_out` already when the source is listed.
        skipped_files += spool.skipped.total() + sum(spool.source.left_out.values())
    # "--" is the prefix by which these notices name a flag.
    notices += idle_settings(settings, {spool.kind for spool in spools}, "--")
    for notice in notices:
        log.warning(_with_evaluate_flags(notice))
    if skipped_files:
        log.info("Skipped %d file(s) that are hidden or are not text.", skipped_files)


def _with_evaluate_flags(message: str) -> str:
    """Reword a message from the code that reads text, so that it names this command's flags.

    That code names the settings of `fit`. So `data.encoding` becomes `--encoding`.
    """
    message = _SETTING_OF_FIT.sub(r"--\2", message)
    return message.replace("Check data.path", "Check --text")
