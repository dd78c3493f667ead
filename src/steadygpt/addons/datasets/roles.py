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
    """Map the dataset's splits, like `train_sft`, to "train", "val" or "test". Omit unused ones.

    `part` is "val" or "test" for a URL in `data.val_path` or `data.test_path`. It is None for one
    in `data.path`, and then the dataset's validation and test splits are used as well.
    """
    # `UNNAMED` stands for the files whose names tell no split, and those are never chosen.
    splits = [split for split in splits if split != UNNAMED]
    chosen = _stated_splits(splits, address) or _likely_splits(splits, address, part)
    roles: dict[str, Part] = dict.fromkeys(chosen, part or "train")
    # If the user trains on a split like `test`, the dataset's held-out splits are not added.
    trains_on_other_split = _splits_for("train", chosen) != chosen
    if part or trains_on_other_split:
        return roles

    # Add the validation and test splits, and prefer those with the training split's suffix.
    # For example, train_sft gets test_sft, and not test_gen too.
    training_suffixes = {_suffix_of(split) for split in chosen}
    for held_out in HELD_OUT:
        candidates = _splits_for(held_out, splits)
        with_same_suffix = [split for split in candidates if _suffix_of(split) in training_suffixes]
        roles |= dict.fromkeys(with_same_suffix or candidates, held_out)
    return roles


def _suffix_of(split: str) -> str:
    """Return what follows the first underscore: "sft" for `train_sft`, and "" for `train`."""
    _, _, suffix = split.partition("_")
    return suffix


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
    """Choose the splits to read for a URL without `#split=`, or refuse if the choice is unclear.

    `part` is "val" or "test" for a URL in `data.val_path` or `data.test_path`, and otherwise None.
    """
    # A lone split is taken at once if the URL names its files, or if its name is neutral, like
    # `news`. A lone split called `test` must not become the training set unasked.
    if len(splits) == 1 and (address.inside or not parts_in(splits[0])):
        return splits
    if part:
        candidates = _splits_for(part, splits)
        if candidates:
            return candidates
        if len(splits) == 1:
            return splits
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
