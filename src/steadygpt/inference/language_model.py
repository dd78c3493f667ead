"""A network together with its tokenizer: text in, and text or a score out."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from itertools import islice
from typing import Any

import numpy as np
from torch import nn

from steadygpt.data.card import MOST_LOST, lost_text
from steadygpt.data.chats import Message
from steadygpt.data.documents import Pieces, text_documents
from steadygpt.data.streaming import encode_stream
from steadygpt.data.tokenizer import StreamDecoder, Tokenizer, Tokens
from steadygpt.errors import UserError, require_at_least
from steadygpt.inference.generation import Sampling, StopStrings, continue_tokens
from steadygpt.inference.prompts import Prompt, encode_chat, encode_pair, encode_prompt
from steadygpt.inference.scoring import Score, continuation_scores, scoring_window, summed_nats
from steadygpt.limits import check_limits
from steadygpt.support.display import progress

log = logging.getLogger(__name__)


@dataclass
class LanguageModel:
    """Make one with `steadygpt.load`, or with `GPTModule.language_model`."""

    network: nn.Module
    tokenizer: Tokenizer
    context_length: int
    start_token: int  # what an empty prompt stands for
    opening_tokens: Sequence[int] = ()  # what an imported model expects before any text
    end_tokens: Sequence[int] = ()  # what ends its text, other than end-of-text

    @classmethod
    def around(
        cls, network: nn.Module, tokenizer: Tokenizer, context_length: int, start_token: int
    ) -> "LanguageModel":
        framing = tokenizer.opening, tokenizer.conventions.end_tokens
        return cls(network, tokenizer, context_length, start_token, *framing)

    def generate(self, prompt: str = "", max_new_tokens: int = 200, **options: Any) -> str:
        """What follows the prompt. The options are those of `stream`."""
        return "".join(self.stream(prompt, max_new_tokens, **options))

    def stream(
        self,
        prompt: str = "",
        max_new_tokens: int = 200,
        *,
        temperature: float = 0.8,
        top_k: int | None = None,
        top_p: float = 1.0,
        repetition_penalty: float = 1.0,
        stop: str | Sequence[str] = (),
        seed: int | None = None,
    ) -> Iterator[str]:
        """What follows the prompt, in pieces as they are made."""
        sampling = Sampling(temperature, top_k, top_p, repetition_penalty)
        stops = [stop] if isinstance(stop, str) else stop
        steps = self.stream_batch(prompt, max_new_tokens, 1, sampling, stops, seed)
        return (piece for (piece,) in steps if piece)

    def stream_batch(
        self,
        prompt: str,
        max_new_tokens: int,
        samples: int,
        sampling: Sampling,
        stop: Sequence[str],
        seed: int | None,
    ) -> Iterator[list[str]]:
        """The next piece of each sample. Mistakes are raised now, and not at the first piece."""
        start = encode_prompt(self.tokenizer, prompt, self.context_length)
        start.ids = [*self.opening_tokens, *start.ids] or [self.start_token]
        return self._continue(start, max_new_tokens, samples, sampling, stop, seed)

    def chat(
        self, messages: str | Sequence[Message], max_new_tokens: int = 512, **options: Any
    ) -> str:
        """The answer to one message of the user's, or to a list of `role` and `content`."""
        return "".join(self.stream_chat(messages, max_new_tokens, **options))

    def stream_chat(
        self,
        messages: str | Sequence[Message],
        max_new_tokens: int = 512,
        *,
        stop: str | Sequence[str] = (),
        seed: int | None = None,
        **sampling: Any,
    ) -> Iterator[str]:
        """The options are those of `stream`. By default they are the model's own, if it has any."""
        own = self.tokenizer.conventions.generation
        settings = {f.name: own[f.name] for f in fields(Sampling) if own.get(f.name)}
        settings |= {name: value for name, value in sampling.items() if value is not None}
        chat = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        room = self.context_length - min(max_new_tokens, self.context_length // 4)
        start, stops = (
            encode_chat(self.tokenizer, chat, room),
            [stop] if isinstance(stop, str) else stop,
        )
        steps = self._continue(start, max_new_tokens, 1, Sampling(**settings), stops, seed)
        return (piece for (piece,) in steps if piece)

    def _continue(
        self,
        start: Prompt,
        max_new_tokens: int,
        samples: int,
        sampling: Sampling,
        stop: Sequence[str],
        seed: int | None,
    ) -> Iterator[list[str]]:
        require_at_least(0, "--", max_new_tokens=max_new_tokens)
        require_at_least(1, "--", num_samples=samples)
        check_limits("--", {"max_new_tokens": max_new_tokens, "num_samples": samples})
        rows = [
            (StreamDecoder(self.tokenizer, start.ids, start.pending), StopStrings(stop))
            for _ in range(samples)
        ]
        sizes, opening = (self.context_length, self.tokenizer.vocab_size), [*self.opening_tokens]
        steps = continue_tokens(
            *(self.network, start.ids, *sizes, sampling, seed, samples),
            first_tokens=start.first_tokens,
            opening=opening if start.ids[: len(opening)] == opening else (),
        )
        return self._decode(islice(steps, max_new_tokens), rows)

    def _decode(
        self, steps: Iterator[list[int]], rows: list[tuple[StreamDecoder, StopStrings]]
    ) -> Iterator[list[str]]:
        def piece(decoder: StreamDecoder, stops: StopStrings, token: int | None) -> str:
            if stops.stopped:
                return ""
            if token is None or token == self.tokenizer.end_of_text or token in self.end_tokens:
                rest, stops.stopped = stops.push(decoder.finish(), is_last=True), True
                return rest
            return stops.push(decoder.push(token))

        with self._evaluating():
            for tokens in steps:
                yield [piece(*row, token) for row, token in zip(rows, tokens, strict=True)]
                if all(stops.stopped for _, stops in rows):
                    return
            yield [piece(*row, None) for row in rows]

    def score(
        self, text: str, *, stride: int | None = None, context_length: int | None = None
    ) -> Score:
        """With a `stride` below the context, each token is read behind more text, at more cost."""
        return self.score_pieces(text_documents(text), None, stride, context_length)

    def score_pieces(
        self,
        pieces: Pieces,
        total_bytes: int | None,
        stride: int | None,
        context_length: int | None,
    ) -> Score:
        context_length, stride = scoring_window(self.context_length, context_length, stride)
        read = encoded = 0
        lost: list[int] = []

        def blocks() -> Iterator[Tokens]:
            nonlocal read, encoded
            yield np.array(self.opening_tokens, np.int64)
            for ids, byte_count in encode_stream(self.tokenizer, pieces, lost.append):
                if not (encoded or self.opening_tokens):  # the first token is not scored
                    read -= len(self.tokenizer.decode(ids[:1]).encode())
                read, encoded = read + byte_count, encoded + len(ids)
                yield ids

        with self._evaluating(), progress("Scoring", total_bytes) as bar:
            nats, tokens = summed_nats(
                self.network,
                blocks(),
                context_length,
                stride,
                lambda count: bar.update(count * read // encoded),
                self.opening_tokens,
            )
        if not tokens:
            raise UserError(
                f"The text has {encoded} token(s), and scoring needs 2. Use a longer one."
            )
        if sum(lost) > MOST_LOST * read:
            raise UserError(lost_text(min(1, sum(lost) / max(1, read))))
        if sum(lost):
            log.warning(lost_text(sum(lost) / read))
        return Score.from_sums(nats, tokens, max(1, read - sum(lost)))

    def log_likelihoods(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        """For each (context, continuation), the continuation's log-probability, in batches."""
        encoded = [encode_pair(self.tokenizer, *pair) for pair in pairs]
        framed = [([*self.opening_tokens, *a] or [self.start_token], b) for a, b in encoded]
        with self._evaluating():
            scores = continuation_scores(
                self.network, framed, self.context_length, self.opening_tokens
            )
        return [score for score, _ in scores]

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        was_training = self.network.training
        self.network.eval()
        try:
            yield
        finally:
            self.network.train(was_training)
