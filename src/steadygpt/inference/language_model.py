"""A network together with its tokenizer: text in, and text or a score out."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from itertools import islice
from typing import TYPE_CHECKING, Any

from torch import nn

from steadygpt.data.reading.documents import Pieces, text_documents
from steadygpt.data.tokens.tokenizer import StreamDecoder, Tokenizer
from steadygpt.errors import require_at_least
from steadygpt.inference.generation import Sampling, StopStrings, continue_tokens
from steadygpt.inference.prompts import Prompt, encode_pair, encode_prompt
from steadygpt.seams.examples import Message, message_encoder
from steadygpt.support.limits import check_limits

if TYPE_CHECKING:
    from steadygpt.inference.scoring import Score


class _SampleText:
    """Turns one sample's tokens into text, up to an end token or a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: Prompt, stop: str | Sequence[str]) -> None:
        self.decoder = StreamDecoder(tokenizer, prompt.ids, prompt.pending)
        self.stops = StopStrings([stop] if isinstance(stop, str) else stop)
        self.end_tokens = {tokenizer.end_of_text, *tokenizer.conventions.end_tokens}

    def push(self, token: int) -> str:
        """Take the sample's next token, and return the text that can now be shown."""
        if self.stops.stopped:
            return ""
        if token in self.end_tokens:
            return self.stops.push(self.decoder.finish(), is_last=True)
        return self.stops.push(self.decoder.push(token))


@dataclass
class LanguageModel:
    """A network with its tokenizer, which writes and scores text.

    Make one with `steadygpt.load`, or with `GPTModule.language_model`.
    """

    network: nn.Module
    tokenizer: Tokenizer
    context_length: int
    start_token: int  # what an empty prompt stands for
    # Whether it is a built-in network that was loaded from files, and so is not in the middle of
    # training. Generation may then spend memory on copies of its weights in 16 bits.
    is_for_inference: bool = False

    def generate(self, prompt: str = "", max_new_tokens: int = 200, **options: Any) -> str:
        """Return what follows the prompt. The options are those of `stream`."""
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
        """Yield what follows the prompt, in pieces as they are made."""
        sampling = Sampling(temperature, top_k, top_p, repetition_penalty)
        # The 1 is the number of samples, so each step is a list of one piece, which may be empty.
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
        """Return an iterator that gives, at each step, the next piece of text of every sample.

        This is no generator itself, so that a wrong argument is refused at the call, and not when
        the first piece is asked for.
        """
        start = encode_prompt(self.tokenizer, prompt, self.context_length)
        start.ids = self._with_opening(start.ids)
        return self._continue(start, max_new_tokens, samples, sampling, stop, seed)

    def chat(
        self, messages: str | Sequence[Message], max_new_tokens: int = 512, **options: Any
    ) -> str:
        """Return the answer to one message of the user's, or to a list of `role` and `content`."""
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
        """Yield the answer in pieces as they are made.

        The options are those of `stream`. By default they are the model's own, if it has any.
        """
        defaults = self.tokenizer.conventions.generation  # what the model's makers recommend
        names = [field.name for field in fields(Sampling)]
        options = {name: defaults[name] for name in names if defaults.get(name)}
        options |= {name: value for name, value in sampling.items() if value is not None}
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]

        # The messages leave up to a quarter of the context free for the answer.
        answer_tokens = min(max_new_tokens, self.context_length // 4)
        most_prompt_tokens = self.context_length - answer_tokens
        encoder = message_encoder("LanguageModel.chat")  # the add-on that applies chat templates
        prompt = encoder.encode_messages(self.tokenizer, messages, most_prompt_tokens)
        # The 1 is the number of samples, so each step is a list of one piece, which may be empty.
        steps = self._continue(prompt, max_new_tokens, 1, Sampling(**options), stop, seed)
        return (piece for (piece,) in steps if piece)

    def _with_opening(self, ids: list[int]) -> list[int]:
        """Put the tokens that the model expects first, like a BOS, before a prompt's.

        If that still leaves no token, return the start token, since the network needs an input.
        """
        return [*self.tokenizer.opening, *ids] or [self.start_token]

    def _continue(
        self,
        prompt: Prompt,
        max_new_tokens: int,
        samples: int,
        sampling: Sampling,
        stop: str | Sequence[str],
        seed: int | None,
    ) -> Iterator[list[str]]:
        """Check the arguments now, and return an iterator over each sample's next piece of text.

        Each item of the iterator is a list with a string for each sample.
        """
        require_at_least(0, "--", max_new_tokens=max_new_tokens)
        require_at_least(1, "--", num_samples=samples)
        check_limits("--", {"max_new_tokens": max_new_tokens, "num_samples": samples})
        texts = [_SampleText(self.tokenizer, prompt, stop) for _ in range(samples)]
        opening = list(self.tokenizer.opening)
        # Opening tokens, like a BOS, stay when the window slides. A chat's prompt may lack them.
        begins_with_opening = prompt.ids[: len(opening)] == opening
        steps = continue_tokens(
            self.network,
            prompt.ids,
            self.context_length,
            self.tokenizer.vocab_size,
            sampling,
            seed,
            samples,
            first_tokens=prompt.first_tokens,
            opening=opening if begins_with_opening else (),
            is_for_inference=self.is_for_inference,
        )
        return self._decoded(islice(steps, max_new_tokens), texts)

    def _decoded(self, steps: Iterator[list[int]], texts: list[_SampleText]) -> Iterator[list[str]]:
        """Decode each step's tokens, each by its sample's decoder in `texts`, until all stop."""
        with self._evaluating():
            for tokens in steps:
                yield [text.push(token) for text, token in zip(texts, tokens, strict=True)]
                if all(text.stops.stopped for text in texts):
                    return
            # The steps have run out. An end token brings out the text that was held back.
            yield [text.push(self.tokenizer.end_of_text) for text in texts]

    def score(
        self, text: str, *, stride: int | None = None, context_length: int | None = None
    ) -> "Score":
        """Return the model's loss on a text.

        With a `stride` below the context, each token is read behind more text, at more cost.
        """
        # The None is `total_bytes`, which only the progress bar would use.
        return self.score_pieces(text_documents(text), None, stride, context_length)

    def score_pieces(
        self,
        pieces: Pieces,
        total_bytes: int | None,
        stride: int | None,
        context_length: int | None,
    ) -> "Score":
        """Score a text that comes in pieces. `total_bytes` is only for the progress bar.

        `pieces` yields strings, with None after the last string of each document.
        """
        from steadygpt.inference.text_score import score_text

        with self._evaluating():
            return score_text(self, pieces, total_bytes, stride, context_length)

    def log_likelihoods(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        """Return the log-probability of the continuation in each (context, continuation)."""
        from steadygpt.inference.continuations import continuation_scores

        encoded = []
        for context, continuation in pairs:
            context_ids, continuation_ids = encode_pair(self.tokenizer, context, continuation)
            encoded.append((self._with_opening(context_ids), continuation_ids))
        opening = self.tokenizer.opening
        with self._evaluating():
            scores = continuation_scores(self.network, encoded, self.context_length, opening)
        return [log_probability for log_probability, _ in scores]

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Turn dropout off for a while, since the network may be in the middle of training."""
        was_training = self.network.training
        self.network.eval()
        try:
            yield
        finally:
            self.network.train(was_training)
