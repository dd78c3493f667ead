"""Stating what releases 0.1 and 0.2 stored in today's terms. No other file knows of them."""

import codecs
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate, islice, product
from pathlib import Path
from typing import Any, TextIO

from steadygpt.data import decoding, formats, gutenberg, records, tables
from steadygpt.data.chat_examples import Encoded, Example, scored
from steadygpt.data.chat_rows import parsed, text_of
from steadygpt.data.chat_template import marked_pieces, render
from steadygpt.data.chats import Chat, Message
from steadygpt.data.decoding import Note, NotText
from steadygpt.data.documents import FileFormat
from steadygpt.data.named_parts import Division, NamedParts
from steadygpt.data.pretokenized import is_tokens
from steadygpt.data.reader import Reader
from steadygpt.data.settings import Format, Part, TextSettings
from steadygpt.data.sources import Source
from steadygpt.data.tokenizer import Tokenizer
from steadygpt.errors import UserError

# What each setting was by default before format version 3. A run that is older than the setting
# ran as this value does, so it resumes with it.
OLD_DEFAULTS: dict[str, dict[str, Any]] = {
    "data": {"shift_windows": False, "strip_gutenberg": False},
    "model": {"muon_neuron_norm": False, "muon_split_qkv": False, "fast_gpu": False}
    | {"related_tokens": False},
    "trainer": {"gradient_clip_val": None},
}
# A stored run's settings and its `config.yaml` may hold these.
REMOVED_SETTINGS = {"data.reading_version": "a run resumes by the rules that it began with"}
RENAMED_VALUES = {("trainer.strategy", "ddp_notebook"): "ddp"}

# For each version of the rules, how a run may have been read without its checkpoint saying so.
_UNRECORDED: dict[int, list[dict[str, Any]]] = {
    1: [{}, {"uses_chardet": True}, {"skips_runs": False}],
    2: [{}, {"is_field_typed": True}],
}
_CHAT_FORMS = (("messages",), ("prompt", "completion"), ("instruction", "output"))
_INFERRED = re.compile(r"(.*?)(?: and \d+ more)?: read as (\S+);.*", re.DOTALL)
_CONTROL = re.compile("[\x00-\x07\x0e-\x19\x1c-\x1f]")
_NOT_TEXT = (b"%PDF-", b"{\\rtf", b"version https://git-lfs", b"GIF87a", b"GIF89a", b"\x89PNG")
_WIDE = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_VALIDATION = re.compile(r"(^|[\W_])val(id|idation)?[\W_\d]", re.IGNORECASE)
_GUTENBERG = re.compile(r"^\*{3} ?(START|END) OF TH\w+ PROJECT GUTENBERG.*", re.IGNORECASE | re.M)


def migrate_checkpoint(ours: Any, hyperparameters: dict[str, Any]) -> None:
    """In place, for its `steadygpt` and `hyper_parameters`. A second time changes nothing."""
    if ours.get("format_version", 3) >= 3 or "data_defaults" in ours:
        return
    if "muon_momentum" in hyperparameters:  # of a GPTModule
        hyperparameters.update(OLD_DEFAULTS["model"] | hyperparameters)
    data = OLD_DEFAULTS["data"]
    if settings := ours.get("settings"):
        for group, defaults in OLD_DEFAULTS.items():
            settings[group] = defaults | settings.get(group, {})
        _migrate_settings(settings)
        data = settings["data"]
        if ours["format_version"] == 1:
            accumulation = settings["trainer"]["accumulate_grad_batches"]
            ours["windows_per_process"] = data["batch_size"] * accumulation
    ours["data_defaults"] = {name: data[name] for name in OLD_DEFAULTS["data"]}
    ours.setdefault("base_architecture", ours["architecture"])
    ours.setdefault("conventions", {})
    ours["passed_over_sequences"] = ours.pop("passed_over", 0) * ours.get("windows_per_step", 0)
    ours |= {"listed_files": None, "reader": None}
    if card := ours["data"]:
        notes = (_INFERRED.match(note) for each in card["sources"] for note in each["notes"])
        ours["reader"] = {
            "version": card.pop("reading_version", 1),
            "encodings": {match[2]: match[1] for match in notes if match},
        }


def migrate_record(record: dict[str, Any]) -> None:
    """In place, for `run.json`."""
    if isinstance(record.get("data"), dict):
        record["data"].pop("reading_version", None)
    _migrate_settings(record["config"])
    record.setdefault("step_sizes", [[0, 1]])  # only their proportions are used
    # An earlier release said so only in the error's words.
    error = str(record.get("error"))
    record.setdefault("diverged", "diverged" in error or "gave up" in error)


def _migrate_settings(settings: dict[str, Any]) -> None:
    for group, values in settings.items():
        for name in list(values) if isinstance(values, dict) else ():
            if f"{group}.{name}" in REMOVED_SETTINGS:
                del values[name]
            elif renamed := RENAMED_VALUES.get((f"{group}.{name}", str(values[name]))):
                values[name] = renamed


def had_shuffled_windows(ours: Any) -> bool:
    """0.2 shuffled inside the dataset, which shows if a subclass put it in its own loader."""
    return bool(ours.get("reader") and ours.get("dataset"))


def readers_of(ours: Any) -> list[Reader]:
    """Those to try for a checkpoint's tokens. The last is also for a text that has changed."""
    plain, variants = Reader(), []
    if stored := ours.get("reader"):
        plain = _OldReader(**stored, counts_lost_text=stored["version"] > 1)
        times = dict.fromkeys([ours.get("listed_ns"), None])
        variants = [
            replace(plain, listed_ns=time, **each)
            for time, each in product(times, _UNRECORDED[stored["version"]])
        ]
    readers = [*variants, plain]
    # A folder may have gained files since, like the run's own log.
    if listed := ours.get("listed_files"):
        return [replace(each, listed=listed) for each in readers] + readers
    return readers


@dataclass(frozen=True, kw_only=True)
class _OldReader(Reader):
    """What the releases made of the files, also where they were wrong. Improve nothing here."""

    version: int  # of the rules: 1 is 0.1's, which a run of 0.2 could ask for too
    encodings: dict[str, str]  # that version 1 inferred, each with the first file that had it
    uses_chardet: bool = False  # for version 1, as 0.2 did and 0.1 did not
    is_field_typed: bool = False  # which the settings do not show, if it was typed as `text`
    listed_ns: int | None = field(default=None, repr=False)  # when 0.2 had listed the files
    skips_by_products: bool = field(default=False, repr=False)
    guards_split: bool = False
    cuts_answers: bool = True

    def encode_chats(
        self, settings: TextSettings, tokenizer: Tokenizer, chats: list[Chat]
    ) -> list[list[Encoded]]:
        examples = [_old_example(tokenizer, chat) for chat in chats]
        encoded = tokenizer.encode_with_offsets([each.text for each in examples])
        return [
            [scored(*tokens, each.spans)] for tokens, each in zip(encoded, examples, strict=True)
        ]

    def find(self, name: str, also_from: Path | None) -> Source:
        source, until = super().find(name, also_from), self.listed_ns
        return source.with_only(lambda file: file.stat().st_mtime_ns <= until) if until else source

    def divide(self, sources: list[Source], settings: TextSettings) -> list[Division]:
        """The only name that gave a set was `val`, in a token file's."""
        elsewhere: frozenset[Part] = frozenset(["val"] if settings.val_paths else [])
        divisions = []
        for number, source in enumerate(sources):
            files = self._token_files(source, settings.format_of(number))
            is_validation = number >= len(settings.paths)
            named: NamedParts = {file: "val" for file in files if _VALIDATION.search(file.name)}
            if is_validation or len(named) == len(files):
                named = {}
            divisions.append(
                Division(source, named, elsewhere, bool(elsewhere), is_validation, files)
            )
        return divisions

    def _token_files(self, source: Source, kind: Format) -> tuple[Path, ...]:
        files = tuple(file for file in source.files if file.name != "meta.pkl")
        holds_tokens = kind == "tokens" or (kind == "auto" and all(map(is_tokens, files)))
        if self.version == 1 or not holds_tokens:
            return ()
        return tuple(file for file in files if file.suffix.lower() == ".bin") or files

    def inspect(
        self, path: Path, label: str, settings: TextSettings, kind: Format, note: Note
    ) -> FileFormat:
        trim = _between_markers if settings.strip_gutenberg else None
        chats = False if self.version == 1 else settings.chats
        settings = replace(
            settings,
            strip_gutenberg=False,
            chats=chats,
            is_field_typed=self.is_field_typed,
            chat_forms=_CHAT_FORMS,
        )
        if kind == "auto" and self.version > 1 and is_tokens(path):
            raise NotText(label, "a file of tokens")
        if kind == "parquet" or (kind == "auto" and records.is_parquet(path)):
            kind, encoding = "parquet", ""
        elif self.version == 1:
            encoding = self._first_encoding(path, label, settings.encoding, note)
        else:
            encoding = _second_encoding(path, label, settings.encoding, note)
        if kind == "auto":
            with decoding.open_text(path, label, encoding) as file:
                kind = self._format(file, path, label, settings)
        is_one_text = kind == "text"
        if self.version == 1:
            is_one_text = not (formats.suffix_of(path) in formats.JSON or path.suffix == ".parquet")
        return FileFormat(
            kind, encoding, settings, is_one_text, checks_rows=False, trim=trim, read_chat=_old_chat
        )

    def _format(self, file: TextIO, path: Path, label: str, settings: TextSettings) -> Format:
        """Version 1 went by the suffix. Version 2 read records without the field as plain text."""
        suffix = formats.suffix_of(path)
        if suffix == ".json" and not self._begins_with_text(file, settings):
            raise NotText(label, "JSON without text records")
        if suffix in formats.JSON or self.version == 1:
            return "jsonl" if suffix in formats.JSON else "text"
        kind = formats.recognize(file, path, label, settings, lambda _: None)
        if kind == "csv":
            table, field = tables.find_table(decoding.head_of(file), settings)
            return kind if field in table.columns else "text"
        if kind == "jsonl" and isinstance(first := formats.first_json(file), dict):
            has_text = settings.text_field in first or settings.takes_as_chat(first)
            return kind if has_text else "text"
        return kind

    def _begins_with_text(self, file: TextIO, settings: TextSettings) -> bool:
        try:
            for place, record in islice(records.json_records(file, ""), 1):
                if not isinstance(record, dict):
                    return isinstance(record, str) and self.version > 1
                if not settings.takes_as_chat(record):
                    records.text_of(place, record, settings.text_field)
        except UserError:
            return False
        return True

    def _first_encoding(self, path: Path, label: str, stated: str | None, note: Note) -> str:
        """The detector of 0.1 is gone, so a code page is chosen among those that the run noted."""
        head = decoding.sample_of(path, label, is_legacy=False)
        if self.uses_chardet:
            found = decoding.detect(head, label) or ""
            marked = found if found.startswith((*decoding.WIDE, "utf-8-sig")) else None
        else:
            marked = _marked_or_wide(head)
        stated = stated and re.sub("^utf-(16|32)$", r"\g<0>-le", codecs.lookup(stated).name)
        if head.startswith(_NOT_TEXT) or _is_binary(
            head.decode(marked or stated or "utf-8", "replace")
        ):
            raise NotText(label, "a binary file")
        if marked or (stated and head.isascii()):
            return marked or stated or ""
        if decoding.first_bad_byte(path, label, "utf-8", zeros=False) is None:
            return "utf-8"
        if stated:
            return stated
        sample = decoding.sample_of(path, label, is_legacy=True)
        guess = decoding.detect(sample, label) or "utf-8"
        lines = b"".join(line for line in sample.splitlines(True) if not line.isascii())
        if 4 * sum(byte > 127 for byte in lines) < len(lines) and not self.uses_chardet:
            guess = "cp1252"  # the one code page that 0.1 inferred for Latin letters

        def unlikeliness(name: str) -> tuple[bool, bool]:
            differs = sample.decode(name, "replace") != sample.decode(guess, "replace")
            return self.encodings[name] != label, differs

        for name in sorted(self.encodings, key=unlikeliness):
            if decoding.first_bad_byte(path, label, name, zeros=False) is None:
                note(f"read as {name}; if that is wrong, set data.encoding")
                return name
        return decoding.find_encoding(path, label, None, note)


def _marked_or_wide(head: bytes) -> str | None:
    """By a byte order mark, or else the wide encoding that gives the most plain characters."""
    for name in (*_WIDE, "utf-8"):
        if head.startswith("\ufeff".encode(name)):
            return name
    plain: dict[str, int] = {}
    for name in _WIDE if b"\0" in head else ():
        with suppress(UnicodeDecodeError):
            text = codecs.getincrementaldecoder(name)().decode(head)
            count = sum(char.isascii() or char in "。、，" for char in text)
            if count > len(text) / 100 and not _is_binary(text):
                plain[name] = count
    return max(plain, key=plain.__getitem__, default=None)


def _is_binary(text: str) -> bool:
    return len(_CONTROL.findall(text)) > max(2, len(text) / 100)


def _second_encoding(path: Path, label: str, stated: str | None, note: Note) -> str:
    """Version 2 took some damaged UTF-8, which is refused today, for the detector's code page."""
    try:
        return decoding.find_encoding(path, label, stated, note)
    except NotText:
        raise
    except UserError:
        guess = decoding.detect(decoding.sample_of(path, label, is_legacy=True), label)
        return decoding.find_encoding(path, label, guess, note)


def _between_markers(lines: Iterable[str], head: str, note: Note) -> Iterator[str]:
    """What `strip_gutenberg` kept."""
    first = _GUTENBERG.search(head)
    is_inside = not (first and first[1].upper() == "START")
    for line in lines:
        if marker := _GUTENBERG.match(line):
            is_inside = marker[1].upper() == "START"
            note(gutenberg.DROPPED)
        elif is_inside:
            yield line


def _old_chat(place: str, record: dict[str, Any], *_: Any) -> Chat:
    """0.2 took these fields and no others. Its run has shown that they are well formed."""
    row = {name.lower(): value for name, value in record.items()}

    def listed(value: Any) -> Any:
        return parsed(value) if isinstance(value, str) and value.lstrip()[:1] == "[" else value

    def said(role: str, content: Any) -> Message:
        return {"role": role, "content": text_of(content, place)}

    def messages(name: str, role: str = "") -> list[Message]:
        value = listed(row[name])
        has_roles = isinstance(value, list) and any(
            isinstance(m, dict) and "role" in m for m in value
        )
        if role and not (has_roles or isinstance(row[name], list)):
            return [said(role, row[name])]
        stated = [{key: item for key, item in each.items() if item is not None} for each in value]
        return [
            each | said(str(each["role"]).strip().lower(), each.get("content")) for each in stated
        ]

    try:
        if row.get("messages"):
            prompt, rest = [], messages("messages")
        elif "prompt" in row and "completion" in row:
            prompt, rest = messages("prompt", "user"), messages("completion", "assistant")
        else:
            parts = (text_of(each, place) for each in (row["instruction"], row.get("input")))
            prompt = [said("user", "\n\n".join(part for part in parts if part.strip()))]
            rest = messages("output", "assistant")
    except (KeyError, TypeError, AttributeError, ValueError):
        raise UserError(f"{place} is not as it was when the run began. Put it back.") from None
    if row.get("system") and all(each["role"] != "system" for each in prompt + rest):
        prompt = [said("system", str(row["system"])), *prompt]
    return Chat(place, prompt + rest, len(prompt), listed(row.get("tools")) or None)


def _old_example(tokenizer: Tokenizer, chat: Chat) -> Example:
    more = {"tools": chat.tools, "day": tokenizer.conventions.chat_date}
    pieces = marked_pieces(tokenizer, chat.messages, add_generation_prompt=False, **more)
    text, bounds = "".join(pieces), list(accumulate(map(len, pieces)))
    if len(pieces) > 1:
        return Example(
            text, list(zip(bounds[::2], bounds[1::2], strict=False))[-len(chat.answers) :]
        )
    spans: list[tuple[int, int]] = []
    for number in chat.answers:
        before = render(tokenizer, chat.messages[:number], **more)
        through = render(tokenizer, chat.messages[: number + 1], False, **more)
        start, end = len(before), len(through)
        if not text.startswith(before):
            answer = chat.messages[number]["content"].strip()
            start = text.find(answer, spans[-1][1] if spans else 0)
        if not text.startswith(through):
            ends = [*tokenizer.conventions.end_tokens, tokenizer.end_of_text]
            names = "|".join(re.escape(tokenizer.decode([token])) for token in ends)
            found = re.compile(rf"(?:{names})\s*").search(text, max(0, start))
            end = found.end() if found else -1
        spans.append((start, end))
    return Example(text, spans)
