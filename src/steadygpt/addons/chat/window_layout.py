"""Which tokens of a source with chats go into each window, as worked out from the source's mask.

A layout is an array (windows, sides, 2), with the start of each window in the source and its number
of tokens. A pair has two sides, and anything else has one.

A window is one training sequence. An example is a chat, one side of a pair, or a plain document.
The mask has a byte for each token, which says where examples begin and which tokens are answers.
"""

from dataclasses import dataclass

import numpy as np

from steadygpt.data.masks import FIRST_OF_SECOND_SIDE, FIRST_OF_TEXT, Mask, bounds_in
from steadygpt.data.tokens.token_file import TokenChain
from steadygpt.data.tokens.windows import Indices


@dataclass
class Cuts:
    """What a window's length does to one source's chats."""

    cut: int = 0  # the chats that do not fit
    dropped: int = 0  # those of them that have no whole answer left
    longest: int = 0  # the tokens that the longest chat needs

    def __add__(self, other: "Cuts") -> "Cuts":
        longest = max(self.longest, other.longest)
        return Cuts(self.cut + other.cut, self.dropped + other.dropped, longest)

    def describe(self, chats: int, length: int) -> str:
        """Return the notice on the cut chats, out of `chats` in all, and how to keep them whole."""
        text = f"{self.cut:,} of {chats:,} chats are longer than {length:,} tokens"
        text += ", so the answers that do not fit are left out"
        if self.dropped:
            text += f", and {self.dropped:,} have none left"
        return f"{text}. To keep all whole, raise data.context_length to {self.longest}."


def examples_in(mask: TokenChain, length: int) -> tuple[Indices, Cuts]:
    """Give each chat a training sequence of up to `length` tokens, cut after a whole answer.

    `mask` has a byte for each token, which marks where examples begin and which tokens are answers.
    Return each sequence's start and number of tokens as (windows, sides, 2), where sides is 2 for
    preference pairs and else 1, and the counts of the chats that did not fit.
    """
    # Where each example begins, the mask's value there, and where each scored answer ends.
    starts, kinds, _, answer_ends = bounds_in(mask)
    sizes = np.diff(starts, append=len(mask))
    # Each example's tokens through its last answer, and through the last answer that fits a window.
    needed_tokens = tokens_to_last_answer(starts, sizes, answer_ends)
    fitting_tokens = tokens_to_last_answer(starts, np.minimum(sizes, length), answer_ends)
    return windows_of(starts, kinds, sizes, needed_tokens, fitting_tokens, length)


def tokens_to_last_answer(starts: Indices, limits: Indices, answer_ends: Indices) -> Indices:
    """Count each example's tokens up to the end of its last answer that fits its limit.

    `starts` and `limits` have an entry for each example, and a limit is a number of tokens.
    `answer_ends` are positions in the source. Where no answer fits, the count is zero or negative.
    """
    candidate_ends = np.concatenate([[0], answer_ends])  # the 0 stands for no answer at all
    latest_allowed_ends = starts + limits
    last_fitting_index = np.searchsorted(candidate_ends, latest_allowed_ends, "right") - 1
    return candidate_ends[last_fitting_index] - starts


def windows_of(
    starts: Indices, kinds: Mask, sizes: Indices, needed: Indices, fitting: Indices, length: int
) -> tuple[Indices, Cuts]:
    """Return each training sequence's start and size, and the counts of the chats that were cut.

    The chats come first, and then any plain documents. A preference pair is two consecutive
    examples, its chosen and its rejected side.

    Args:
        starts: Where each example begins in the source.
        kinds: What each example is, like `FIRST_OF_TEXT` for a plain document.
        sizes: Each example's tokens.
        needed: Each example's tokens up to the end of its last answer.
        fitting: Each example's tokens up to the end of the last answer that fits a window. It is
            zero or negative if no answer fits.
        length: The tokens of a window.
    """
    is_text = kinds == FIRST_OF_TEXT
    has_pairs = (kinds == FIRST_OF_SECOND_SIDE).any()
    sides = 2 if has_pairs else 1

    # Each of these is (chats, sides).
    chat_starts = starts[~is_text].reshape(-1, sides)
    chat_needed = needed[~is_text].reshape(-1, sides)
    chat_fitting = fitting[~is_text].reshape(-1, sides)

    # A pair is dropped if either side is cut. A chat is kept as long as any answer fits.
    is_cut = (chat_fitting < chat_needed).any(1)
    is_kept = ~is_cut if has_pairs else chat_fitting[:, 0] > 0
    cuts = Cuts(
        cut=int(is_cut.sum()),
        dropped=int((~is_kept).sum()),
        longest=int(chat_needed.max(initial=0)),
    )

    # The layout is (windows, sides, 2), with each window's start and number of tokens.
    chat_windows = np.stack([chat_starts, chat_fitting], -1)[is_kept]
    text_windows = _windows_of_documents(starts[is_text], sizes[is_text], length)
    return np.concatenate([chat_windows, text_windows.reshape(-1, sides, 2)]), cuts


def _windows_of_documents(starts: Indices, sizes: Indices, length: int) -> Indices:
    """Cover plain documents with as many windows as they need. Return each one's start and size.

    A window (one training sequence) cannot predict its own first token. So consecutive windows
    overlap by one token, which the earlier window predicts.
    """
    stride = max(1, length - 1)
    windows = []
    for start, size in zip(starts.tolist(), sizes.tolist(), strict=True):
        end = start + size
        for window_start in range(start, end - 1, stride):
            windows.append((window_start, min(length, end - window_start)))
    return np.array(windows, np.int64)
