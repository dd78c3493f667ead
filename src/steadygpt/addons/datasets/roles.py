"""Which of a dataset's splits is the training set, and which are held out.

A *split* is a group of files as the dataset names it, like `train_sft`. A *part* or *set* is one
of ours: training, validation or test.
"""

from dataclasses import replace

from steadygpt.addons.datasets.address import Address
from steadygpt.addons.datasets.layout import UNNAMED, some_of
from steadygpt.data.settings import HELD_OUT, Part
from steadygpt.data.splitting.division import SET_NAMES
from steadygpt.data.splitting.named_parts import parts_in
from steadygpt.errors import UserError


def roles_of(splits: list[str], address: Address, part: Part | None) -> dict[str, Part]:
    """Map each split that is used to its set. Unused splits are left out.

    `part` is the set that the whole source is named for, as by `data.val_path`. With None, for
    `data.path`, the dataset's held-out splits come along with its training split.
    """
    splits = [split for split in splits if split != UNNAMED]
    chosen = _stated_splits(splits, address) or _likely_splits(splits, address, part)
    roles: dict[str, Part] = dict.fromkeys(chosen, part or "train")
    # A user who trains on a split like `test` has left the dataset's own division behind.
    trains_on_other_split = _splits_for("train", chosen) != chosen
    if part or trains_on_other_split:
        return roles
    # Beside train_sft, the test set is test_sft, and not test_gen too.
    endings = {split.partition("_")[2] for split in chosen}
    for held_out in HELD_OUT:
        candidates = _splits_for(held_out, splits)
        twins = [split for split in candidates if split.partition("_")[2] in endings]
        roles |= dict.fromkeys(twins or candidates, held_out)
    return roles


def _splits_for(part: Part, splits: list[str]) -> list[str]:
    """Return the splits whose names mean this set, like `dev` and `validation_matched`."""
    return [split for split in splits if parts_in(split) == {part}]


def _stated_splits(splits: list[str], address: Address) -> list[str]:
    """Return the splits that the URL names, as in #split=news+books."""
    stated = address.split.split("+") if address.split else []
    for split in stated:
        if split not in splits:
            raise _which_split(f"has no split {split!r}", splits, splits[0], address)
    return stated


def _likely_splits(splits: list[str], address: Address, part: Part | None) -> list[str]:
    """Return the splits that a URL means if it names none. Refuse it if that is in doubt."""
    # A lone split is the one meant, but a test set trains only if the user has named its files.
    if len(splits) == 1 and (address.inside or not parts_in(splits[0])):
        return splits
    if part:
        candidates = _splits_for(part, splits)
        if candidates or len(splits) == 1:
            return candidates or splits
        raise _which_split(f"has no {SET_NAMES[part]} set", splits, splits[-1], address)

    candidates = _splits_for("train", splits)
    if "train" in candidates:
        return ["train"]
    if len(candidates) == 1:
        return candidates
    trouble = "has several training sets" if candidates else "has no training set"
    raise _which_split(trouble, splits, (candidates or splits)[0], address)


def _which_split(trouble: str, splits: list[str], example: str, address: Address) -> UserError:
    """Return a refusal that lists the splits, and shows the URL that chooses `example`."""
    return UserError(
        f"{replace(address, split='')} {trouble}. Its splits are: {some_of(splits)}. "
        f"Name the one to read, as in {replace(address, split=example).to_type}"
    )
