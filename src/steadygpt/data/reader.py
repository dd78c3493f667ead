"""What is found out about the files before they are read: their sets, formats and encodings."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from steadygpt.data import decoding, formats, records
from steadygpt.data.chat_examples import Encoded, encode_chats
from steadygpt.data.chats import Chat
from steadygpt.data.decoding import Note, NotText
from steadygpt.data.documents import FileFormat
from steadygpt.data.named_parts import Division, divide
from steadygpt.data.pretokenized import holds_tokens, is_tokens, token_files
from steadygpt.data.settings import Format, TextSettings
from steadygpt.data.sources import Source, find_files, id_of
from steadygpt.data.tokenizer import Tokenizer


@dataclass(frozen=True)
class Reader:
    """No setting chooses one. A checkpoint may state another, so that its run keeps its tokens."""

    listed: str | None = field(default=None, repr=False)  # ids of the files that a run began with
    skips_runs: bool = True  # whose folders lie among the text
    skips_by_products: bool = field(default=True, repr=False)
    guards_split: bool = True  # takes copies out of training, and replaces a cut at an unlike end
    counts_lost_text: bool = True  # that the tokens do not decode to
    cuts_answers: bool = False  # that do not fit a window

    def encode_chats(
        self, settings: TextSettings, tokenizer: Tokenizer, chats: list[Chat]
    ) -> list[list[Encoded]]:
        return encode_chats(tokenizer, chats, settings.special_tokens)

    def find(self, name: str, also_from: Path | None) -> Source:
        source = find_files(name, also_from, self.skips_runs)
        source = source.without_by_products() if self.skips_by_products else source
        ids = set((self.listed or "").split())
        return source.with_only(lambda file: id_of(file) in ids) if ids else source

    def divide(self, sources: list[Source], settings: TextSettings) -> list[Division]:
        count = len(settings.paths)
        divisions = divide(sources[:count], sources[count:])
        for number, source in enumerate(sources):
            if holds_tokens(source, settings.format_of(number)):
                divisions[number] = replace(divisions[number], token_files=token_files(source))
        return divisions

    def inspect(
        self, path: Path, label: str, settings: TextSettings, kind: Format, note: Note
    ) -> FileFormat:
        if kind == "auto" and is_tokens(path):
            raise NotText(label, "a file of tokens, which data.format tokens would read")
        if kind == "parquet" or (kind == "auto" and records.is_parquet(path)):
            return FileFormat("parquet", "", settings)
        encoding = decoding.find_encoding(path, label, settings.encoding, note)
        if kind == "auto":
            with decoding.open_text(path, label, encoding) as file:
                kind = formats.recognize(file, path, label, settings, note)
        return FileFormat(kind, encoding, settings, is_one_text=kind == "text")
