"""Holding out whole documents, chosen by their hash buckets to come near the asked shares.

Each document is hashed into one of `BUCKETS` buckets, and a part (validation or test) takes whole
buckets. Documents that must stay together form a group, which goes by the bucket of its first
document, the leader. A `SplitSource` holds one source's text and what each part has of it.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from steadygpt.data.reading.spool import BUCKETS, Document, Spool
from steadygpt.data.settings import Part, TextSettings
from steadygpt.data.splitting.links import Leader, Links
from steadygpt.data.splitting.split import Placed, Rule
from steadygpt.data.splitting.split_source import SplitSource
from steadygpt.errors import UserError

# A part's share is noted if it lies outside these multiples of the one that was asked for.
LEAST_FAIR_SHARE = 2 / 3
MOST_FAIR_SHARE = 3 / 2
# Beside a few books that are too large for it, a part would fill up with all the letters, and leave
# training none. So it takes at most this share of the documents, or this multiple of its own share.
MOST_DOCUMENTS_SHARE = Fraction(3, 10)
MOST_DOCUMENTS_PER_SHARE = 3

_Sizes = NDArray[np.int64]  # (BUCKETS,): the characters or the examples in each bucket


@dataclass
class ByDocument:
    """The rule that holds out whole documents, by their hash buckets."""

    held_out: dict[int, Part]  # each held-out bucket's part. All other buckets are for training

    def place(self, document: Document | Leader) -> Placed:
        """Give the whole document to its bucket's part."""
        return {self.held_out.get(document.bucket, "train"): [(document.start, document.end)]}


def choose_documents(
    split: SplitSource,
    leaders: Iterable[tuple[Document, int]],
    settings: TextSettings,
    must_hold: bool = False,
) -> ByDocument:
    """Choose hash buckets of documents for validation and test, near their shares of the text.

    `leaders` has the first document of each group that must stay together, and the group's size.
    With `must_hold`, a part for which every bucket is too large gets a small one anyway. This also
    sets the split's notices for the user.
    """
    sizes, total_size = _measure(leaders, split.spool.has_examples)
    shares = split.held_out_shares(settings)
    used_buckets = np.flatnonzero(sizes).tolist()
    smallest_first = sorted(used_buckets, key=sizes.__getitem__)

    # Keep the largest bucket for training, so that training is never empty. If some documents can
    # never be held out, training has those, so keep it only if each held-out part can get another.
    some_must_train = sizes.sum() < total_size  # such documents are in no bucket's size
    buckets_to_leave = len(shares) if some_must_train else 0
    if len(smallest_first) > buckets_to_leave:
        largest = max(smallest_first, key=sizes.__getitem__)
        smallest_first.remove(largest)

    held_out: dict[int, Part] = {}
    parts_to_fill = list(shares)
    while parts_to_fill:
        part = parts_to_fill.pop()  # test before validation
        free = [bucket for bucket in smallest_first if bucket not in held_out]
        candidates = free[len(parts_to_fill) :]  # save one small bucket for each later part
        in_random_order = sorted(candidates, reverse=True)  # a bucket's number is a hash
        chosen = _fill(in_random_order, sizes, target_size=shares[part] * total_size)
        if not split.spool.has_examples:  # whose sizes are counts already
            most_share = max(MOST_DOCUMENTS_SHARE, MOST_DOCUMENTS_PER_SHARE * shares[part])
            chosen = chosen[: math.ceil(most_share * len(used_buckets))]
        if must_hold and not chosen:
            chosen = candidates[:1]
        held_out |= dict.fromkeys(chosen, part)

    split.notices = _notices(split, settings, held_out, sizes, total_size)
    return ByDocument(held_out)


def _measure(leaders: Iterable[tuple[Document, int]], has_examples: bool) -> tuple[_Sizes, int]:
    """Return the size of the documents in each hash bucket, and the size of all the text.

    Sizes are in characters. But examples, like chats, count 1 each, since training cuts a long
    example to the context length. `leaders` has each group's first document and its member count.
    """
    sizes = np.zeros(BUCKETS, np.int64)
    total_size = 0
    for document, members in leaders:
        # A document that must train comes with 0 members: it adds to the total, but to no bucket.
        size = 1 if has_examples else document.chars
        sizes[document.bucket] += members * size
        total_size += max(1, members) * size
    return sizes, total_size


def _fill(buckets: list[int], sizes: _Sizes, target_size: Fraction) -> list[int]:
    """Choose buckets whose sizes add up to about `target_size`.

    A bucket is taken unless it leaves the total further from the target than before. With 10 still
    missing, a bucket of up to 20 is taken. The missing size is kept doubled, to stay an integer.
    """
    chosen = []
    twice_missing = int(2 * target_size)
    for bucket, size in zip(buckets, sizes[buckets].tolist(), strict=True):
        if size <= twice_missing:
            chosen.append(bucket)
            twice_missing -= 2 * size
    return chosen


def _notices(
    split: SplitSource,
    settings: TextSettings,
    held_out: dict[int, Part],
    sizes: _Sizes,
    total_size: int,
) -> list[str]:
    """Return notices where the split is not as asked: in its method, or in a part's share.

    `held_out` maps each held-out hash bucket to its part. `sizes` has the size of each bucket, in
    the same unit as `total_size`.
    """
    spool = split.spool
    notices = []
    if settings.split in ("cut", "interleaved"):
        notices.append(
            f"{spool.source.name}: {spool.kind} are held out whole, so data.split has no effect."
        )
    if not total_size:
        return notices
    for part, share in split.held_out_shares(settings).items():
        part_size = sum(sizes[bucket] for bucket in held_out if held_out[bucket] == part)
        reached = part_size / total_size
        reached_over_asked = reached / float(share)
        if not LEAST_FAIR_SHARE <= reached_over_asked <= MOST_FAIR_SHARE:
            notices.append(
                f"{spool.source.name}: data.{part}_fraction is {float(share):g}, but whole "
                f"documents give {reached:.2g}. Set {_setting_to_suggest(spool)}, "
                "or try another data.split_seed."
            )
    return notices


def hold_out_something(
    splits: list[SplitSource], rules: list[Rule], settings: TextSettings, links: Links
) -> None:
    """Make sure that validation and test do not stay empty because all documents are too large.

    While one is empty, the sources choose their documents again, this time accepting more text than
    was asked for. The source with the most documents goes first. `rules[i]` says how `splits[i]` is
    divided, and is replaced in place.
    """
    sources = [source for source, split in enumerate(splits) if split.method == "documents"]
    sources.sort(key=lambda source: splits[source].spool.documents, reverse=True)
    for source in sources:
        filled_parts: set[Part] = set()
        for rule in rules:
            if isinstance(rule, ByDocument):
                filled_parts.update(rule.held_out.values())
        split = splits[source]
        if any(part not in filled_parts for part in split.held_out_shares(settings)):
            rules[source] = choose_documents(split, links.leaders(source), settings, must_hold=True)


def require_held_out_documents(splits: list[SplitSource], settings: TextSettings) -> None:
    """Refuse a split by documents that has left a held-out part empty in every source."""
    for split in splits:
        if split.method != "documents":
            continue
        for part in split.held_out_shares(settings):
            if not any(other.sizes[part] for other in splits):
                raise UserError(
                    f"{split.spool.source.name} has too few distinct documents to give each part "
                    f"its own. Set {_setting_to_suggest(split.spool)}, or add documents."
                )


def _setting_to_suggest(spool: Spool) -> str:
    """Name what to set where whole documents cannot give the shares. Examples are never cut."""
    return "data.val_path" if spool.has_examples else "data.split to cut"
