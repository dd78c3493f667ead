"""`evaluate`: score one model or several, on any text or on tasks."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, redirect_stdout, suppress
from dataclasses import asdict
from itertools import chain, cycle
from json import dumps
from numbers import Real
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml

from steadygpt import seams
from steadygpt.addons.chat.chat_template import require_template
from steadygpt.data.reading.documents import Pieces
from steadygpt.data.reading.pretokenized import holds_tokens
from steadygpt.data.reading.sources import find_source
from steadygpt.data.reading.spool import Cleaner, Spool, idle_settings
from steadygpt.data.settings import DEFAULT_FIELD, Format, TextSettings
from steadygpt.errors import UserError, require_at_least
from steadygpt.inference.language_model import LanguageModel
from steadygpt.inference.loading import build, choose_device, context_length_of, is_own, open_model
from steadygpt.inference.scoring import scoring_window
from steadygpt.seams.scores import QualifiesScores, TextCheck
from steadygpt.support.display import counted, table
from steadygpt.support.places import Place

Row = dict[str, Any]  # one model's scores, as --json prints them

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
        device: `auto`, `cpu`, `cuda` or `mps`.
        network: For a run that trained a network of your own, its class, like my_file.MyNet.
            Give it once for all such runs, or once for each, in their order.
        json: Print one JSON object: the first model's scores, and all of them under `models`.
    """
    if (text is None) == (tasks is None):
        raise UserError("evaluate scores a text or tasks. Give one of --text and --tasks.")
    require_at_least(1, "--", limit=limit)
    require_at_least(0, "--", num_fewshot=num_fewshot)
    for_text: dict[str, Any] = {"stride": stride, "text_field": text_field, "encoding": encoding}
    for_text["format"] = None if format == "auto" else format
    for_tasks: dict[str, Any] = {"limit": limit, "num_fewshot": num_fewshot}
    for_tasks["apply_chat_template"] = apply_chat_template or None
    for name, value in (for_text if tasks else for_tasks).items():
        if value is not None:
            raise UserError(f"--{name} is for {'--text' if tasks else '--tasks'}. Leave it out.")
    chosen = choose_device(device)
    stored = [open_model(name) for name in models]
    names = [str(Place(name)) for name in models]
    classes = _class_of_each([is_own(each) for each in stored], network or [])
    for name, each, own in zip(names, stored, classes, strict=True):  # scoring may take long
        scoring_window(context_length_of(each, own), context_length, stride)
        if apply_chat_template:
            require_template(each.tokenizer, name)
    addons = seams.addons_with(QualifiesScores)
    checks = [[addon.text_check(each) for addon in addons] for each in stored]
    # One model is in memory at a time.
    built = (build(stored.pop(0), chosen, own) for own in classes)
    if text is None:
        options = {name: value for name, value in for_tasks.items() if value is not None}
        results = _score_tasks(built, tasks or [], context_length, options)
    else:
        settings = TextSettings(
            _listed(text),
            text_field=text_field or DEFAULT_FIELD,
            is_field_typed=bool(text_field),
            encoding=encoding,
            formats=(format,),
        )
        results = _score_text(built, checks, settings, stride, context_length)
    rows = [{"model": name} | result for name, result in zip(names, results, strict=True)]
    if json:
        print(dumps(rows[0] | {"models": rows}, default=float))
    else:
        print(_task_table(rows) if text is None else _text_table(rows), flush=True)
        if text is not None:
            _log_notes(rows, checks)


def _log_notes(rows: list[Row], checks: list[list[TextCheck]]) -> None:
    """Say below the table what the add-ons have found out about each model's score."""
    for row, of_model in zip(rows, checks, strict=True):
        for check in of_model:
            note = check.note(row)
            if note:
                log.info(note)


def _score_text(
    models: Iterator[LanguageModel],
    checks: list[list[TextCheck]],
    settings: TextSettings,
    stride: int | None,
    context_length: int | None,
) -> list[Row]:
    rows: list[Row] = []
    try:
        with _spooled(settings) as spools:
            size = sum(spool.bytes for spool in spools)

            def pieces() -> Pieces:
                return chain.from_iterable(
                    spool.read([(each.start, each.end)] for each in spool.index())
                    for spool in spools
                )

            for model in models:
                row = asdict(model.score_pieces(pieces(), size, stride, context_length))
                for check in checks[len(rows)]:
                    row |= check.measure(model, pieces(), row, stride, context_length)
                rows.append(row)
                del model
    except UserError as error:
        raise UserError(_with_our_flags(str(error))) from None
    return rows


def _text_table(rows: list[Row]) -> str:
    forms = {"model": "", "loss": ".4f", "perplexity": ".5g", "bits_per_byte": ".4f", "tokens": ","}
    lines = [[format(row[key], form) for key, form in forms.items()] for row in rows]
    text = table(["model", "loss", "perplexity", "bits/byte", "tokens"], lines)
    if len({row["tokens"] for row in rows}) > 1:
        text += "\nTheir tokenizers differ, so compare them by bits per byte."
    return text


def _score_tasks(
    models: Iterator[LanguageModel],
    typed: list[str],
    context_length: int | None,
    options: dict[str, Any],
) -> list[Row]:
    try:
        from steadygpt.addons.pretrained.harness import Tasks
    except ImportError:
        raise UserError("--tasks needs lm-evaluation-harness. Run: pip install lm-eval") from None
    rows = []
    with redirect_stdout(sys.stderr):  # the harness prints as it goes
        tasks = Tasks([name.strip() for each in typed for name in each.split(",") if name.strip()])
        for model in models:
            model.context_length = context_length or model.context_length
            rows.append({"results": tasks.score(model, **options)})
            del model
    return rows


def _task_table(rows: list[Row]) -> str:
    lines = []
    for row in rows:
        for task, scores in row["results"].items():
            for key in (key for key in scores if "," in key and "_stderr," not in key):
                error = scores.get(key.replace(",", "_stderr,", 1))
                cells = [f"{x:.4f}" if isinstance(x, Real) else "" for x in (scores[key], error)]
                lines.append([row["model"], task, key.removesuffix(",none"), *cells])
    return table(["model", "task", "metric", "score", "standard error"], lines)


def _with_our_flags(message: str) -> str:
    """The readers name `fit`'s settings."""
    message = re.sub(r"(--)?\bdata\.(text_field|encoding|format)\b", r"--\2", message)
    return message.replace("Check data.path", "Check --text")


def _listed(text: str) -> tuple[str, ...]:
    if text.startswith("[") and text.endswith("]") and not os.path.exists(text):
        with suppress(yaml.YAMLError):
            return tuple(map(str, yaml.load(text, yaml.BaseLoader)))
    return (text,)


@contextmanager
def _spooled(settings: TextSettings) -> Iterator[list[Spool]]:
    """In a temporary folder, since this text is not to be cached."""
    sources = [find_source(name) for name in settings.paths]
    if any(holds_tokens(source, settings.format_of(0)) for source in sources):
        raise UserError("evaluate reads text. To score tokens, use validate with --data.val_path.")
    with TemporaryDirectory() as folder, closing(Cleaner(settings, Path(folder))) as cleaner:
        spools = [
            Spool(source, settings, settings.format_of(0), cleaner, Path(folder, str(number)))
            for number, source in enumerate(sources)
        ]
        for spool in spools:
            spool.require_text()
        if any(spool.has_chats for spool in spools):
            raise UserError(
                "evaluate reads text, and these are chats. To score their answers, use validate "
                "with --data.val_path."
            )
        notices = [each for spool in spools for each in spool.notices() + spool.source.notices()]
        for notice in notices + idle_settings(settings, {spool.kind for spool in spools}, "--"):
            log.warning(_with_our_flags(notice))
        if skipped := sum(s.skipped.total() + sum(s.source.left_out.values()) for s in spools):
            log.info("Skipped %d file(s) that are hidden or are not text.", skipped)
        yield spools


def _class_of_each(are_own: list[bool], given: list[str]) -> list[str | None]:
    if given and not any(are_own):
        raise UserError("None of the models has a network of your own. Leave --network out.")
    if len(given) not in (0, 1, sum(are_own)):
        raise UserError(
            f"--network is given {len(given)} times, for {counted(sum(are_own), 'run')} with a "
            "network of your own. Give it once for all, or once for each."
        )
    names = cycle(given)
    return [next(names, None) if own else None for own in are_own]
