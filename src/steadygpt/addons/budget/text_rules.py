"""The rules for what must be settled before tokenizing: the split, the vocabulary and any sample.

A source is one of the texts of `data.path`. A sample is the part of a large one that is tokenized.
"""

import math
from collections.abc import Sequence

from steadygpt.addons.budget.recipe import Recipe
from steadygpt.addons.budget.rules import (
    BYTES_PER_TOKEN,
    MOST_SAMPLED_VOCABULARY,
    MOST_VOCABULARY,
    SAMPLED_GROWTH,
    VOCABULARY,
    along,
    power_of_two,
    rounded,
)
from steadygpt.support.display import size

VALIDATION_BYTES = 200_000
FEWEST_SAMPLED_BYTES = 1.5e6


def choose_text(
    recipe: Recipe,
    flops: float,
    text_bytes: float,
    is_bpe: bool,
    weights: float | None,
    sizes: Sequence[float] = (),
    affordable: float = math.inf,
) -> None:
    """Choose what must be settled before tokenizing: the split, the vocabulary and any sample.

    Args:
        is_bpe: Whether the run learns a BPE vocabulary from this text.
        weights: The network's likely weight count, which tells how much text the run can read.
            With None the whole text is used, and not a sample of it.
        sizes: The bytes of each of the texts in `data.path`.
        affordable: How many bytes there is time to tokenize.
    """
    if not recipe["data.val_path"]:
        _choose_val_fraction(recipe, text_bytes)
    # BPE dropout and the sampled softmax need both a learned BPE and the `small_text` add-on.
    recipe.has_own_bpe = is_bpe and recipe.has_small_text
    if is_bpe:
        _choose_vocabulary(recipe, flops, text_bytes)
    if weights:
        trained_bytes = BYTES_PER_TOKEN * flops / (6 * weights)  # 6 FLOPs a weight and token
        _choose_sample(recipe, trained_bytes, sizes or [text_bytes], affordable)


def _choose_val_fraction(recipe: Recipe, text_bytes: float) -> None:
    """Hold out about `VALIDATION_BYTES`, but between 0.2% and 10% of the text."""
    least_share = 0.002
    most_share = 0.1
    wanted_share = VALIDATION_BYTES / text_bytes
    share = rounded(min(most_share, max(least_share, wanted_share)))
    # At the 10% cap the reason is empty, which keeps the setting out of the printed plan.
    why = f"about {size(share * text_bytes)} is enough to validate on" if share < most_share else ""
    recipe.choose("data.val_fraction", share, why)


def _choose_vocabulary(recipe: Recipe, flops: float, text_bytes: float) -> None:
    """Choose the vocabulary size: the smaller of what the compute and the text's size allow."""
    size_by_compute = along(VOCABULARY, flops)
    # The sampled softmax comes with the `small_text` add-on, and is for time budgets on a CPU.
    will_sample_softmax = recipe.counts_cpu_time and recipe.has_small_text
    if will_sample_softmax:  # the head then scores only some tokens, so more are affordable
        size_with_sampling = min(SAMPLED_GROWTH * size_by_compute, MOST_SAMPLED_VOCABULARY)
        size_by_compute = max(size_by_compute, size_with_sampling)
    size_by_text = along(MOST_VOCABULARY, text_bytes)
    if size_by_text < size_by_compute:
        why = "a larger one would have rare tokens in this text"
    else:
        why = "a larger one would take too much of the compute"
    exact_size = min(size_by_compute, size_by_text)
    # Coarser rounding would make the loss jump between two nearly equal budgets.
    rounding_unit = power_of_two(exact_size / 8)
    round_size = round(exact_size / rounding_unit) * rounding_unit
    recipe.choose("data.bpe_vocab_size", max(512, round_size), why)


def _choose_sample(
    recipe: Recipe, trained_bytes: float, source_bytes: Sequence[float], affordable_bytes: float
) -> None:
    """Set `data.max_train_bytes`, so that text which the run will never read is not tokenized.

    That limit applies to each source (each text of `data.path`). `trained_bytes` is how much the
    run is expected to read in all, and `affordable_bytes` is how much there is time to tokenize.
    """
    safety_factor = 1.4  # a token may hold more bytes than guessed, or the machine be quicker
    needed_bytes = max(safety_factor * trained_bytes, FEWEST_SAMPLED_BYTES)

    # The limit must cover the largest share that any source has at any time of the run. Without
    # stated weights, the shares follow the sources' sizes.
    first_mixture = recipe["data.weights"] or source_bytes
    later_mixtures = (recipe["data.weight_changes"] or {}).values()
    mixtures = [first_mixture, *later_mixtures]
    largest_share = max(max(weights) / sum(weights) for weights in mixtures)

    affordable_limit = _limit_for_total(source_bytes, affordable_bytes)
    limit_bytes = min(needed_bytes * largest_share, affordable_limit)
    if max(source_bytes) > 1.5 * limit_bytes:  # a text that is only a little longer is taken whole
        why = "an even sample, since the run cannot read more, and tokenizing takes time"
        recipe.choose("data.max_train_bytes", int(rounded(limit_bytes)), why)


def _limit_for_total(source_bytes: Sequence[float], total_bytes: float) -> float:
    """Return the size to cut each source to, so that together the sources have `total_bytes`.

    Short sources are taken whole, and the others share what is left. For sources of 1, 10 and 10 MB
    and a total of 9 MB, the limit is 4 MB.
    """
    # Work out the limit with no source taken whole, then with the shortest one, and so on.
    limits = []
    whole_bytes = 0.0
    for whole_count, size_bytes in enumerate(sorted(source_bytes)):
        bytes_left = total_bytes - whole_bytes
        cut_count = len(source_bytes) - whole_count
        limits.append(bytes_left / cut_count)
        whole_bytes += size_bytes
    # The limits rise while the sources taken whole are below the limit, and then fall. So the
    # highest is the right one.
    return max(limits)
