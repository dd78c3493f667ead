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
from steadygpt.data.reading.documents import Pieces, text_documents
from steadygpt.data.tokens.streaming import encode_stream
from steadygpt.data.tokens.tokenizer import StreamDecoder, Tokenizer, Tokens
from steadygpt.errors import UserError, require_at_least
from steadygpt.inference.generation import Sampling, StopStrings, continue_tokens
from steadygpt.inference.prompts import Prompt, encode_pair, encode_prompt
from steadygpt.inference.scoring import Score, scoring_window, summed_nats
from steadygpt.seams.examples import Message, message_encoder
from steadygpt.support.display import progress
from steadygpt.support.limits import check_limits

log = logging.getLogger(__name__)


class _SampleText:
    """Turns one sample's tokens into text, up to an end token or a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: Prompt, stop: str | Sequence[str]) -> None:
        self.decoder = StreamDecoder(tokenizer, prompt.ids, prompt.pending)
        self.stops = StopStrings([stop] if isinstance(stop, str) else stop)
        self.ends = {tokenizer.end_of_text, *tokenizer.conventions.end_tokens}

    def push(self, token: int) -> str:
        if self.stops.stopped:
            return ""
        if token in self.ends:
            return self.stops.push(self.decoder.finish(), is_last=True)
        return self.stops.push(self.decoder.push(token))


@dataclass
class LanguageModel:
    """Make one with `steadygpt.load`, or with `GPTModule.language_model`."""

    network: nn.Module
    tokenizer: Tokenizer
    context_length: int
    start_token: int  # what an empty prompt stands for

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
        steps = self.stream_batch(prompt, max_new_tokens, 1, sampling, stop, seed)
        return (piece for (piece,) in steps if piece)

    def stream_batch(
        self,
        prompt: str,
        max_new_tokens: int,
        samples: int,
        sampling: Sampling,
        stop: str | Sequence[str],
        seed: int | None,
    ) -> Iterator[list[str]]:
        """The next piece of each sample. Mistakes are raised now, and not at the first piece."""
        start = encode_prompt(self.tokenizer, prompt, self.context_length)
        start.ids = [*self.tokenizer.opening, *start.ids] or [self.start_token]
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
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        room = self.context_length - min(max_new_tokens, self.context_length // 4)
        encoder = message_encoder("LanguageModel.chat")
        start = encoder.encode_messages(self.tokenizer, messages, room)
        steps = self._continue(start, max_new_tokens, 1, Sampling(**settings), stop, seed)
        return (piece for (piece,) in steps if piece)

    def _continue(
        self,
        start: Prompt,
        max_new_tokens: int,
        samples: int,
        sampling: Sampling,
        stop: str | Sequence[str],
        seed: int | None,
    ) -> Iterator[list[str]]:
        require_at_least(0, "--", max_new_tokens=max_new_tokens)
        require_at_least(1, "--", num_samples=samples)
        check_limits("--", {"max_new_tokens": max_new_tokens, "num_samples": samples})
        texts = [_SampleText(self.tokenizer, start, stop) for _ in range(samples)]
        opening = list(self.tokenizer.opening)
        steps = continue_tokens(
            self.network,
            start.ids,
            self.context_length,
            self.tokenizer.vocab_size,
            sampling,
            seed,
            samples,
            first_tokens=start.first_tokens,
            opening=opening if start.ids[: len(opening)] == opening else (),
        )

        def pieces() -> Iterator[list[str]]:
            with self._evaluating():
                for tokens in islice(steps, max_new_tokens):
                    yield [text.push(token) for text, token in zip(texts, tokens, strict=True)]
                    if all(text.stops.stopped for text in texts):
                        return
                yield [text.push(self.tokenizer.end_of_text) for text in texts]

        return pieces()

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
            yield np.array(self.tokenizer.opening, np.int64)
            for ids, byte_count in encode_stream(self.tokenizer, pieces, lost.append):
                if not (encoded or self.tokenizer.opening):  # the first token is not scored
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
                self.tokenizer.opening,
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
        from steadygpt.inference.continuations import continuation_scores

        encoded = [encode_pair(self.tokenizer, *pair) for pair in pairs]
        opening = self.tokenizer.opening
        framed = [([*opening, *context] or [self.start_token], rest) for context, rest in encoded]
        with self._evaluating():
            scores = continuation_scores(self.network, framed, self.context_length, opening)
        return [score for score, _ in scores]

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        was_training = self.network.training
        self.network.eval()
        try:
            yield
        finally:
            self.network.train(was_training)
