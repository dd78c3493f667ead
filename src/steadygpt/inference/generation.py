"""Continuing a sequence of tokens: choosing each next one, and ending at a stop string."""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steadygpt.errors import UserError, require_at_least
from steadygpt.model.cache_trial import cache_holds
from steadygpt.model.family import FamilyNetwork
from steadygpt.model.gpt import GPT
from steadygpt.model.kernels import Linear, few_rows

# Cached keys depend on their position, so a full window cannot slide by one for free. It drops its
# older part and is read again: one pass for each quarter of a window, not for each token.
KEPT_SHARE = 0.75
FIRST_TRIED_LENGTH = 64  # tokens, in the first trial of the cache


@dataclass(frozen=True)
class Sampling:
    """How each next token is chosen from the logits. The fields are the flags of `generate`."""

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
        """Choose tokens (batch, 1) from logits (batch, vocab) that follow `earlier` (batch, time).

        All are on the CPU.
        """
        if self.repetition_penalty != 1:
            logits = self._penalize_repeats(logits, earlier)
        if self.temperature == 0:
            return logits.argmax(dim=1, keepdim=True)
        # In float64 and with the largest logit at 0, so that no temperature is too small.
        logits = (logits - logits.amax(dim=1, keepdim=True)).double() / self.temperature
        if self.top_k is None and self.top_p == 1:
            return torch.multinomial(logits.softmax(dim=1), 1, generator=generator)

        # Keep the `top_k` likeliest tokens, sorted from the likeliest down.
        if self.top_k is None:
            probabilities, candidate_ids = self._likeliest_first(logits.softmax(dim=1))
        else:
            logits, candidate_ids = logits.topk(min(self.top_k, logits.size(1)))
            probabilities = logits.softmax(dim=1)
        # Drop a token if the likelier tokens already add up to `top_p`.
        probability_before = probabilities.cumsum(dim=1) - probabilities
        probabilities[probability_before >= self.top_p] = 0
        return candidate_ids.gather(1, torch.multinomial(probabilities, 1, generator=generator))

    def _likeliest_first(self, probabilities: Tensor) -> tuple[Tensor, Tensor]:
        """Sort probabilities (batch, vocab) from the largest down, and return them with their ids.

        Sorting is slow, so zeros stand in for the many tokens that `top_p` is sure to drop.
        """
        vocab_size = probabilities.size(1)
        # All the tokens below this probability add up to less than 1 - top_p.
        least_probability = (1 - self.top_p) / vocab_size
        likely_count = int((probabilities >= least_probability).sum(dim=1).max())
        likely_probabilities, likely_ids = probabilities.topk(likely_count)
        padding = (0, vocab_size - likely_count)  # so that each row takes the same random draws
        return F.pad(likely_probabilities, padding), F.pad(likely_ids, padding)

    def _penalize_repeats(self, logits: Tensor, earlier: Tensor) -> Tensor:
        """Lower the logit of each token that has occurred, as in CTRL (arXiv 1909.05858).

        `logits` is (batch, vocab), and `earlier` (batch, time) has the ids of the tokens so far.
        """
        penalty = self.repetition_penalty
        repeated = logits.gather(1, earlier)
        # Dividing would raise a negative logit, so that one is multiplied.
        penalized = torch.where(repeated > 0, repeated / penalty, repeated * penalty)
        return logits.scatter(1, earlier, penalized)


@torch.no_grad()
def continue_tokens(
    network: nn.Module,
    prompt: list[int] | list[list[int]],
    context_length: int,
    vocab_size: int,
    sampling: Sampling,
    seed: int | None = None,
    samples: int = 1,
    use_cache: bool = True,
    first_tokens: Sequence[int] = (),
    opening: Sequence[int] = (),
    is_for_inference: bool = False,
) -> Iterator[list[int]]:
    """Yield the next token of each sample, again and again without end.

    It draws from a generator of its own, and leaves torch's random state as it was.

    Args:
        prompt: The tokens to continue, or several prompts of one length.
        vocab_size: The tokenizer's. The network's ids from there up are padding, and never chosen.
        first_tokens: If there are any, the first new token is one of them.
        opening: The tokens at the prompt's start that stay when old ones are dropped, like a BOS.
        is_for_inference: As in `LanguageModel`.
    """
    generator = torch.Generator()
    # `generator.seed()` picks a random seed, and torch takes none of more than 64 bits.
    generator.manual_seed(generator.seed() if seed is None else seed % 2**64)
    predictor = _Predictor(network, context_length, use_cache)
    half_copies: few_rows.HalfCopies | None = None
    # Inference mode is quicker, but a tensor that a network keeps from it cannot be trained with.
    # Our GPT keeps none, and a model of another family may.
    is_loaded_gpt = is_for_inference and isinstance(network, GPT)
    quick_mode = torch.inference_mode if is_loaded_gpt else nullcontext
    prompts = torch.atleast_2d(torch.tensor(prompt))
    # The window is what the network reads: the latest tokens, up to its context length.
    window = _shortened(prompts, context_length, len(opening)).repeat(samples, 1)  # (batch, time)
    while True:
        # Enter these for each token, since the caller's code runs between two tokens.
        with few_rows.reading_from(half_copies or {}), quick_mode():
            logits = predictor.next_logits(window)[:, :vocab_size].float().cpu()
        if first_tokens:
            logits = _only_allowing(logits, first_tokens)
            first_tokens = ()
        tokens = sampling.choose(logits, window, generator)
        yield tokens.flatten().tolist()
        if is_for_inference and half_copies is None:
            # Not before the first pass, in which a network like RWKV rescales its own weights.
            half_copies = few_rows.half_copies(_linear_weights(network))
        window = torch.cat([window, tokens], dim=1)
        if window.size(1) > context_length:
            # Dropping old tokens voids the cache, so drop many at once and not one at each step.
            kept_length = max(1, int(context_length * KEPT_SHARE))
            window = _shortened(window, kept_length, len(opening))
            predictor.clear_cache()


def _linear_weights(network: nn.Module) -> list[Tensor]:
    return [layer.weight for layer in network.modules() if isinstance(layer, Linear)]


def _shortened(tokens: Tensor, length: int, opening_length: int) -> Tensor:
    """Cut tokens (batch, time) down to `length` by dropping the oldest.

    The first `opening_length` tokens, like a BOS, stay, unless they would take up all the room.
    """
    if tokens.size(1) <= length or opening_length >= length:
        return tokens[:, -length:]
    latest_length = length - opening_length
    return torch.cat([tokens[:, :opening_length], tokens[:, -latest_length:]], dim=1)


def _only_allowing(logits: Tensor, allowed: Sequence[int]) -> Tensor:
    """Rule out every token of the logits (batch, vocab) that is not among the allowed ones.

    This makes the first new token begin with the whitespace that the prompt ended in.
    """
    vocab_size = logits.size(1)
    is_barred = torch.ones(vocab_size, dtype=torch.bool)
    is_barred[[token for token in allowed if token < vocab_size]] = False
    return logits.masked_fill(is_barred, -math.inf)


class _Predictor:
    """Gives the logits after a window that grows by one token at a time.

    Our GPT and the other supported architectures use a key-value cache, as long as a test shows
    that it gives the same logits. Any other network reads the whole window each time.
    """

    def __init__(self, network: nn.Module, context_length: int, use_cache: bool) -> None:
        self._network = network
        self._device = next(network.parameters()).device
        self._context_length = context_length
        self._caching_network: GPT | FamilyNetwork | None = None  # None if no cache is used
        if use_cache and isinstance(network, GPT | FamilyNetwork):
            self._caching_network = network
        self._caches: list[Any] | None = None
        self._tried_length = 0  # up to how many tokens the cache has been tested

    def next_logits(self, window: Tensor) -> Tensor:
        """Return the logits (batch, vocab) of the token that follows the window (batch, time)."""
        self._try_cache_for(window.size(1))  # turns the cache off if it gives wrong logits
        caching_network = self._caching_network
        if caching_network is None:
            return self._network(window.to(self._device))[:, -1]
        if self._caches:  # they hold all but the newest token
            return caching_network.next_logits(window[:, -1:].to(self._device), self._caches)
        # At the start, or after the window has slid, read it whole into new caches.
        self._caches = caching_network.new_caches()
        return caching_network.next_logits(window.to(self._device), self._caches)

    def clear_cache(self) -> None:
        self._caches = None

    def _try_cache_for(self, length: int) -> None:
        """Stop using the key-value cache if it gives wrong logits at this length.

        That can happen if the user has edited the network. Each trial covers twice the length so
        far, so that trials are few and a short text never pays for a long trial.
        """
        if self._caching_network is None or length <= self._tried_length:
            return
        trial_length = max(2 * length, FIRST_TRIED_LENGTH)
        self._tried_length = min(trial_length, self._context_length)
        if not cache_holds(self._caching_network, self._tried_length):
            self._caching_network = None


class StopStrings:
    """Ends a text that comes in pieces before the first stop string, even one that spans pieces."""

    def __init__(self, stops: Sequence[str]) -> None:
        if "" in stops:
            raise UserError("--stop is empty, so nothing would be written. Give it some text.")
        self.stops = stops
        self.stopped = False
        self._held_back = ""

    def push(self, text: str, is_last: bool = False) -> str:
        """Take the next piece, and return the text that is now known to lie before any stop.

        An end that may be the beginning of a stop string is held back until the next piece, or
        until `is_last`.
        """
        text = self._held_back + text
        self._held_back = ""
        stop_indices = [text.index(stop) for stop in self.stops if stop in text]
        if stop_indices:
            self.stopped = True
            return text[: min(stop_indices)]
        if is_last:
            self.stopped = True
            return text
        self._held_back = self._begun_stop(text)
        return text.removesuffix(self._held_back)

    def _begun_stop(self, text: str) -> str:
        """Return the longest end of the text that more text could turn into a stop string."""
        longest = ""
        for stop in self.stops:
            for length in range(len(longest) + 1, len(stop)):
                if text.endswith(stop[:length]):
                    longest = stop[:length]
        return longest
