"""Chats and pairs as a kind of example. `ExampleKind` says what each method is for.

An example is a row that stays whole, in a window (one training sequence) of its own. A pair is a
prompt with two sides: a chosen and a rejected answer. A part is train, val or test. The card holds
the counts and measurements of a prepared corpus.
"""

from collections.abc import Iterator
from functools import partial
from sqlite3 import Connection
from typing import TYPE_CHECKING, Any, cast

from steadygpt.addons.chat import ChatReadingSettings, showing
from steadygpt.addons.chat.chat_examples import Encoded, encode_chats
from steadygpt.addons.chat.chat_masks import encode_masked
from steadygpt.addons.chat.chat_overlap import chat_overlap
from steadygpt.addons.chat.chat_rows import read_chat, refuse_chats_beside_text
from steadygpt.addons.chat.chat_template import ready_for_chats, turn_tokens
from steadygpt.addons.chat.chat_windows import ChatWindows
from steadygpt.addons.chat.chats import Chat
from steadygpt.addons.chat.questions import Questions
from steadygpt.addons.chat.spare_fields import refuse_text_in_source
from steadygpt.addons.chat.window_layout import Cuts, examples_in
from steadygpt.data.card import Amount, DataCard, SourceCard
from steadygpt.data.corpus import Corpus
from steadygpt.data.masks import Mask
from steadygpt.data.reading.decoding import Note
from steadygpt.data.reading.documents import FileFormat, Pieces
from steadygpt.data.settings import PARTS, Part, TextSettings, ignoring
from steadygpt.data.splitting.split_source import Splits, distinct
from steadygpt.data.tokens.token_file import TokenChain
from steadygpt.data.tokens.tokenizer import Tokenizer, Tokens
from steadygpt.data.tokens.windows import Indices
from steadygpt.errors import UserError
from steadygpt.seams.example_kinds import Record

if TYPE_CHECKING:
    from steadygpt.inference.language_model import LanguageModel
    from steadygpt.training.text.on_disk import TextOnDisk

# How the summary words the scores that a run on pairs logs.
SCORE_FORMATS = {
    "val_reward_accuracy": "{:.0%} of the held-out pairs ranked right",
    "val_chosen_loss": "a loss of {:.4f} on their chosen answers",
}


class ChatKind:
    """All that the rest of the package calls to read, encode, batch and show chats."""

    # Reading

    def check_first_rows(self, file: FileFormat, label: str, rows: list[Record]) -> None:
        """Refuse a file whose first rows show that reading it would silently lose text.

        There are two cases. A field `source`, which is dropped as metadata, may hold real text,
        like a phrase to translate. Or the rows may have a chat and a different `text`, of which
        only one would be read. `label` is the file's name in errors.
        """
        settings = file.settings
        chats = [row for row in rows if settings.takes_as_example(row)]
        refuse_text_in_source(label, chats, settings.ignore_fields or ())
        user_has_chosen = settings.wants_examples is not None or settings.is_field_stated
        if not user_has_chosen:  # between reading the chats and reading the text field
            with_text = [row for row in rows if settings.text_field in row]
            refuse_chats_beside_text(label, with_text, file.kind)

    def check_plain_row(self, file: FileFormat, place: str, row: Record, note: Note) -> None:
        """Warn of, or refuse, a row that is about to be read as plain text but may be a chat.

        If `data.chats` is not true, tell the user of that setting. If it is true, refuse a row that
        is a single message, like {"role": "user", ...}.
        """
        if not file.settings.wants_examples:
            note("read as plain text; to train on its answers alone, set data.chats to true")
        elif "role" in row:
            raise UserError(
                f"{place}: this row is one message, and a chat is a whole row. Join each "
                "chat's messages under 'messages'. To train on each as plain text instead, "
                "set data.chats to false."
            )

    def read_row(self, file: FileFormat, place: str, row: Record) -> str:
        """Read a row as a chat, and return it as the string that is stored among the documents."""
        chat = read_chat(place, row, file.kind, ignored=file.settings.ignore_fields or ())
        return chat.as_document()

    def example_in(self, document: str) -> Chat:
        """Return the chat that `read_row` stored as this string."""
        return Chat.from_document(document)

    def linker(self, database: Connection) -> Questions:
        """Return an object that groups chats by question, so that no split divides a group."""
        return Questions(database)

    # Encoding

    def tokenizer_for(self, tokenizer: Tokenizer) -> Tokenizer:
        """Return the tokenizer with a chat template and the special tokens that it needs."""
        return ready_for_chats(tokenizer)

    def framing_tokens(self, tokenizer: Tokenizer) -> list[int]:
        """Return the special tokens that the template puts around the messages."""
        return turn_tokens(tokenizer)

    def encode(
        self, settings: TextSettings, tokenizer: Tokenizer, pieces: Pieces, amount: Amount
    ) -> Iterator[tuple[Tokens, Mask]]:
        """Yield each example's token ids and loss mask, and add their counts to `amount`."""
        # If true, a name like <|im_end|> in a message is encoded as that token, and not as text.
        means_special_tokens = cast(ChatReadingSettings, settings).special_tokens
        encode = partial(self.encode_chats, means_special_tokens=means_special_tokens)
        return encode_masked(tokenizer, pieces, amount, encode)

    def encode_chats(
        self, tokenizer: Tokenizer, chats: list[Chat], means_special_tokens: bool
    ) -> list[list[Encoded]]:
        """Tokenize each chat. This is a method so that the `legacy` add-on can override it."""
        return encode_chats(tokenizer, chats, means_special_tokens)

    def complete_card(self, card: DataCard, splits: Splits) -> None:
        """Record how many validation questions and answers occur in training too, as shares.

        `card` holds the corpus's statistics. Preference pairs mixed with other rows are refused.
        """
        has_pairs = card.example_sides == 2  # a chosen and a rejected sequence in each example
        if has_pairs:
            _require_only_pairs(card)
        overlap = chat_overlap(distinct(splits))
        if overlap:
            card.val_question_overlap = overlap.questions
            card.val_answer_overlap = overlap.answers

    # Batching

    def windows(self, corpus: Corpus, part: Part, length: int) -> ChatWindows:
        """Lay out the train, val or test set in sequences of `length` tokens, one for each chat."""
        stored_tokens = corpus.token_chains[part]
        token_counts = [source.parts[part].tokens for source in corpus.card.sources]
        masks = corpus.masks[part]
        return ChatWindows(stored_tokens, token_counts, masks, length, self.examples_in)

    def examples_in(self, mask: TokenChain, length: int) -> tuple[Indices, Cuts]:
        """Find a source's windows. This is a method so that the `legacy` add-on can override it."""
        return examples_in(mask, length)

    def require_windows(self, corpus: Corpus, part: Part, length: int) -> None:
        """Refuse a data source in which no chat has a whole answer within `length` tokens."""
        # A chat with no answer that fits gets no window, so a source may be left with none.
        windows_by_source = _windows_of(corpus, part, length).chats
        for source_index, source_windows in windows_by_source.items():
            if len(source_windows) == 0:
                longest = _cuts_of(corpus, source_index, length).longest
                raise UserError(
                    f"{corpus.card.sources[source_index].name}: no answer in its {part} set ends "
                    f"within a sequence of {length} tokens. "
                    f"Raise data.context_length: the longest chat has {longest}."
                )

    def refusal_of_module(self, card: DataCard, module: object) -> UserError:
        """Return the error for when only the data, or only the module, is for preference pairs."""
        has_pairs = card.example_sides == 2  # a chosen and a rejected sequence in each example
        if has_pairs:
            return UserError(
                "These rows have a chosen and a rejected answer. Train on them with --config "
                "configs/preference.yaml, or give your module the attribute takes_pairs = True. To "
                f"tune on the chosen answers as chats, add {ignoring('rejected')}"
            )
        return UserError(
            f"{type(module).__name__} needs rows with 'prompt', 'chosen' and 'rejected'. "
            "For plain chats, use --config configs/finetune_chat.yaml."
        )

    # Showing

    command = "chat"
    sample_prompt = "hello"
    score_formats = SCORE_FORMATS

    def sample(
        self, model: "LanguageModel", prompt: str, max_new_tokens: int, **options: Any
    ) -> str:
        """Return the prompt as a user's message, and the model's answer below it."""
        return f"> {prompt}\n{model.chat(prompt, max_new_tokens, **options)}"

    def note_cuts(self, corpus: Corpus, sources: list[SourceCard], length: int) -> None:
        """Add to each source's statistics the count of chats over `length` tokens, and a notice."""
        for number, source in enumerate(sources):
            cuts = _cuts_of(corpus, number, length)
            if cuts.cut:
                source.cut_chats = cuts.cut
                chat_count = sum(amount.chats for amount in source.parts.values())
                source.notes.append(f"{source.name}: {cuts.describe(chat_count, length)}")

    def join_sides(self, sides: list[str]) -> str:
        return showing.join_sides(sides)

    def describe(self, text: "TextOnDisk") -> list[str]:
        return showing.describe_chats(text)

    def preview(self, text: "TextOnDisk") -> str:
        """Return the first training example, shortened for `fit` to print before it trains."""
        first_example = text.examples(1)[0]
        return showing.shortened(first_example)


def _require_only_pairs(card: DataCard) -> None:
    """Refuse a mix of preference pairs and other documents, since they need different losses."""
    for source in card.sources:
        counts_of_nonempty_sets = [counts for counts in source.parts.values() if counts.tokens]
        if any(counts.pairs != counts.documents for counts in counts_of_nonempty_sets):
            raise UserError(
                "Some rows have 'chosen' and 'rejected', and other rows or texts do not. "
                "Train on them in two runs, with the second from the first's model."
            )


def _windows_of(corpus: Corpus, part: Part, length: int) -> ChatWindows:
    """Return a part's windows. The corpus makes them once, by `ChatKind.windows`."""
    return cast(ChatWindows, corpus.example_windows(part, length))


def _cuts_of(corpus: Corpus, source: int, length: int) -> Cuts:
    """Count one source's chats that are too long for `length` tokens, over train, val and test."""
    cuts = Cuts()
    for part in PARTS:
        by_source = _windows_of(corpus, part, length).chats
        if source in by_source:
            cuts += by_source[source].cuts
    return cuts
