"""An export's proof that it is the model: its logits before rounding, and its tensors after."""

from collections.abc import Collection, Iterable
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from steadygpt.addons.pretrained import reference
from steadygpt.errors import RunError, UserError
from steadygpt.inference.loading import StoredModel

WeightType = Literal["f32", "f16", "bf16", "q8_0"]
# Twice what each type may round, relative to a tensor's largest number.
_ROUNDING = {"f32": 0.0, "f16": 2**-10, "bf16": 2**-7, "q8_0": 2**-7}
_SMALLEST_SIZE = 2**-9  # below it, f16 and the scales of q8_0 have fewer digits


def check_logits(
    stored: StoredModel, config: reference.Config, names: Collection[str], weight: reference.Weight
) -> None:
    """A checkpoint without a probe can show only that it has the format's weights and no others."""
    unused = set(names)

    def used(name: str) -> Tensor:
        unused.discard(name)
        return weight(name)

    forward, probe = partial(reference.logits, config, used), stored.probe
    try:
        forward(torch.zeros(1, 1, dtype=torch.long))
        fits = not unused
    except (KeyError, RuntimeError):  # a weight is missing, or has another shape
        fits = False
    if not fits or (probe and not probe.accepts(forward)):
        raise UserError(
            f"{stored.path} cannot be exported: as a {config['model_type']} model it does not give "
            "the logits that it was trained to, as happens when the network's source was edited. "
            "Run it with generate and that source. To export such a network, undo the edit, make "
            "it in a subclass of GPT, and train that with --model.network."
        )


def check_tensors(
    written: Iterable[tuple[str, Tensor]], exact: dict[str, Tensor], dtype: WeightType
) -> None:
    left = dict(exact)
    for name, found in written:
        if name not in left or found.shape != left[name].shape:
            break
        if torch.equal(found.to(left[name].dtype), left[name]):  # integers, and masks of -inf
            del left[name]
            continue
        expected = left[name].float()
        size = max(float(expected.max()), -float(expected.min()), _SMALLEST_SIZE)
        if dtype in ("f16", "q8_0") and not found.isfinite().all():
            raise UserError(
                f"{name} holds numbers up to {size:.3g}, which {dtype} cannot. "
                "Use --dtype bf16 or f32."
            )
        if not (found - expected).abs_().max() <= _ROUNDING[dtype] * size:
            break
        del left[name]
    if left:
        raise RunError(
            f"The export does not read back as it was written, at {next(iter(left))}. "
            "Check the disk, and try again."
        )
