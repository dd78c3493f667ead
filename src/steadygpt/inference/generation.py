"""Continuing a sequence of tokens: choosing each next one, and ending at a stop string."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from steadygpt.errors import UserError, require_at_least
from steadygpt.model.cache_trial import cache_holds
from steadygpt.model.gpt import GPT


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.8
    top_k: int | None = None
    top_p: float = 1.0
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        require_at_least(0, "--", temperature=self.temperature)
        require_at_least(1, "--", top_k=self.top_k)
        if not 0 < self.top_p <= 1:
            raise UserError(f"--top_p is {self.top_p}. Set it above 0 and at most 1.")
        if not 0 < self.repetition_penalty < math.inf:
            raise UserError(
                f"--repetition_penalty is {self.repetition_penalty}. "
                "Set it above 0: 1 is none, and 1.2 is usual."
            )

    def choose(self, logits: Tensor, earlier: Tensor, generator: torch.Generator) -> Tensor:
        """Logits (batch, vocab) after tokens (batch, time) to tokens (batch, 1), on the CPU."""
        if (penalty := self.repetition_penalty) != 1:  # as in CTRL, arXiv 1909.05858
            used = logits.gather(1, earlier)
            penalized = torch.where(used > 0, used / penalty, used * penalty)
            logits = logits.scatter(1, earlier, penalized)
        if self.temperature == 0:
            return logits.argmax(dim=1, keepdim=True)
        # In float64 and from the top down, so that no temperature is too small.
        logits = (logits - logits.amax(dim=1, keepdim=True)).double() / self.temperature
        if self.top_k is None and self.top_p == 1:
            return torch.multinomial(logits.softmax(dim=1), 1, generator=generator)
        logits, candidates = logits.topk(min(self.top_k or logits.size(1), logits.size(1)))
        probabilities = logits.softmax(dim=1)
        probabilities[probabilities.cumsum(dim=1) - probabilities >= self.top_p] = 0
        return candidates.gather(1, torch.multinomial(probabilities, 1, generator=generator))


# Cached keys depend on their position, so a full window cannot slide by one for free. It drops its
# older part and is read again: one pass for each quarter of a window, not for each token.
KEPT_SHARE = 0.75
FIRST_TRIED_LENGTH = 64


@torch.no_grad()
def continue_tokens(
    network: nn.Module,
    prompt: list[int] | list[list[int]],  # or several of one length
    context_length: int,
    vocab_size: int,
    sampling: Sampling,
    seed: int | None = None,
    samples: int = 1,
    use_cache: bool = True,
    first_tokens: Sequence[int] = (),
    opening: Sequence[int] = (),
) -> Iterator[list[int]]:
    """A token for each sample, without end. Ids from `vocab_size` up are padding, never chosen.

    The first is one of `first_tokens`, if there are any. The prompt's `opening` stays when the
    window slides. It draws from a generator of its own, and leaves torch's random state as it was.
    """

    def last(tokens: Tensor, count: int) -> Tensor:
        kept = len(opening) if len(opening) < count < tokens.size(1) else 0
        return torch.cat([tokens[:, :kept], tokens[:, kept - count :]], dim=1)

    generator = torch.Generator()
    generator.manual_seed(generator.seed() if seed is None else seed % 2**64)
    device = next(network.parameters()).device
    window, caches = (
        last(torch.atleast_2d(torch.tensor(prompt)), context_length).repeat(samples, 1),
        None,
    )
    gpt, tried_length = network if use_cache and isinstance(network, GPT) else None, 0
    while True:
        # The trial stays ahead of the text, so a short text never pays for a long context.
        if gpt is not None and window.size(1) > tried_length:
            tried_length = min(max(2 * window.size(1), FIRST_TRIED_LENGTH), context_length)
            if not cache_holds(gpt, tried_length):
                gpt = None
        if gpt is not None:
            unread = window[:, -1:] if caches else window
            caches = caches or gpt.new_caches()
            logits = gpt.next_logits(unread.to(device), caches)
        else:
            logits = network(window.to(device))[:, -1]
        logits = logits[:, :vocab_size].float().cpu()
        if first_tokens:
            barred = torch.ones(logits.size(1), dtype=torch.bool)
            barred[[token for token in first_tokens if token < len(barred)]] = False
            logits, first_tokens = logits.masked_fill(barred, -math.inf), ()
        tokens = sampling.choose(logits, window, generator)
        yield tokens.flatten().tolist()
        window = torch.cat([window, tokens], dim=1)
        if window.size(1) > context_length:
            window, caches = last(window, max(1, int(context_length * KEPT_SHARE))), None


class StopStrings:
    def __init__(self, stops: Sequence[str]) -> None:
        if "" in stops:
            raise UserError("--stop is empty, so nothing would be written. Give it some text.")
        self.stops = stops
        self.stopped = False
        self._held = ""

    def push(self, text: str, is_last: bool = False) -> str:
        """The part of the text so far that is safe to show."""
        text, self._held = self._held + text, ""
        if found := [text.index(stop) for stop in self.stops if stop in text]:
            self.stopped = True
            return text[: min(found)]
        if is_last:
            self.stopped = True
            return text
        begun = (s[:n] for s in self.stops for n in range(1, len(s)) if text.endswith(s[:n]))
        self._held = max(begun, key=len, default="")
        return text.removesuffix(self._held)
