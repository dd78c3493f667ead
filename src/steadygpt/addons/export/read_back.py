"""An export's proof that it is the model: its logits before rounding, and its tensors after."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Literal

import torch
from torch import Tensor

from steadygpt.addons.pretrained import in_transformers
from steadygpt.addons.pretrained.hf_format import Weights
from steadygpt.errors import RunError, UserError
from steadygpt.seams.stored_model import StoredModel

WeightType = Literal["f32", "f16", "bf16", "q8_0"]
# Twice what each type may round, relative to a tensor's largest number.
_RELATIVE_TOLERANCE = {"f32": 0.0, "f16": 2**-10, "bf16": 2**-7, "q8_0": 2**-7}
_SMALLEST_MAGNITUDE = 2**-9  # below it, f16 and the scales of q8_0 have fewer digits


def check_logits(stored: StoredModel, config: dict[str, Any], weights: Weights) -> None:
    """Refuse a model that gives other logits in transformers, with this config and these weights.

    A checkpoint's probe is a sample of the logits that it gave when it was saved. Without a probe,
    it is enough that the weights fit transformers' model, with none missing or left over.
    """
    # `build` raises if the weights do not fit the config. That ends in the same refusal below.
    with suppress(UserError):
        forward = in_transformers.forward_of_model(in_transformers.build(config, weights))
        if not stored.probe or stored.probe.accepts(forward):
            return  # nothing to compare with, or the same logits
    raise UserError(
        f"{stored.path} cannot be exported: as a {config['model_type']} model it does not give "
        "the logits that it was trained to, as happens when the network's source was edited. "
        "Run it with generate and that source. To export such a network, undo the edit, make "
        "it in a subclass of GPT, and train that with --model.network."
    )


def check_tensors(
    written: Iterable[tuple[str, Tensor]], exact: dict[str, Tensor], dtype: WeightType
) -> None:
    """Raise unless each of the `exact` tensors was written, up to the rounding of `dtype`.

    `written` gives (name, tensor) as read back from the export.
    """
    unconfirmed = dict(exact)
    for name, tensor in written:
        if name not in unconfirmed or not _matches(name, tensor, unconfirmed[name], dtype):
            break  # what is still unconfirmed is reported below
        del unconfirmed[name]
    if unconfirmed:
        raise RunError(
            f"The export does not read back as it was written, at {next(iter(unconfirmed))}. "
            "Check the disk, and try again."
        )


def _matches(name: str, written: Tensor, exact: Tensor, dtype: WeightType) -> bool:
    """Tell whether `written` is `exact` rounded to `dtype`.

    If numbers have overflowed that type, raise a `UserError`, since another `--dtype` mends that.
    `name` is the tensor's, for that message.
    """
    if written.shape != exact.shape:
        return False
    if torch.equal(written.to(exact.dtype), exact):  # as for integers, and for masks of -inf
        return True

    expected = exact.float()
    largest_absolute = max(float(expected.max()), -float(expected.min()))
    magnitude = max(largest_absolute, _SMALLEST_MAGNITUDE)  # tiny numbers round more coarsely
    if dtype in ("f16", "q8_0") and not written.isfinite().all():  # q8_0 has its scales in f16
        raise UserError(
            f"{name} holds numbers up to {magnitude:.3g}, which {dtype} cannot. "
            "Use --dtype bf16 or f32."
        )
    largest_error = (written - expected).abs_().max()
    allowed_error = _RELATIVE_TOLERANCE[dtype] * magnitude
    return bool(largest_error <= allowed_error)
