"""`validate`, `test` and `predict`: run a checkpoint over a held-out part of its data."""

import json
import logging
from typing import Any

import torch

from steadygpt import seams
from steadygpt.cli.request import Request, read_request
from steadygpt.cli.resolve import resolve
from steadygpt.data.card import DataCard
from steadygpt.data.settings import Part
from steadygpt.errors import UserError
from steadygpt.fit import build
from steadygpt.seams.scores import QualifiesScores
from steadygpt.support import display
from steadygpt.support.devices import memory_bytes
from steadygpt.support.files import atomic_write
from steadygpt.support.places import output_path
from steadygpt.training.callbacks import require
from steadygpt.training.distributed.launching import joined
from steadygpt.training.failures import explaining_failures
from steadygpt.training.overrides import overrides
from steadygpt.training.run import Run
from steadygpt.training.scores.latest_and_best import Scores
from steadygpt.training.text.on_disk import text_of

log = logging.getLogger(__name__)


def validate(arguments: list[str], may_launch: bool = True) -> None:
    """Score a checkpoint on the validation set.

    Example: steadygpt validate --ckpt_path best
    """
    _score(read_request("validate", arguments, validate.__doc__ or ""), may_launch)


def test(arguments: list[str], may_launch: bool = True) -> None:
    """Score a checkpoint on the test set, which nothing else reads.

    Example: steadygpt test --ckpt_path best
    """
    _score(read_request("test", arguments, test.__doc__ or ""), may_launch)


def predict(arguments: list[str]) -> None:
    """Save what the module's predict_step gives: by default, the validation set's logits.

    Example: steadygpt predict --ckpt_path best --output logits.pt
    """
    request = read_request("predict", arguments, predict.__doc__ or "")
    run, output = build(resolve(request)), output_path(request.config.output)
    if output.exists() or not output.absolute().parent.is_dir():
        fault = "exists already" if output.exists() else "is in no folder"
        raise UserError(f"{output} {fault}. Choose another --output.")
    if run.trainer.world_size > 1:
        raise UserError("predict takes one process. Set trainer.devices to 1.")
    _require_room_for_logits(run)
    batches = _go_through(run, "predict")
    with atomic_write(output) as file:
        torch.save(batches, file)
    if request.config.json:
        print(json.dumps({"output": str(output), "batches": len(batches)}))
    else:
        entries = f"a list with an entry for each of {len(batches):,} batch(es)"
        print(display.printable(f"Wrote {output}: {entries}."))


def _require_room_for_logits(run: Run) -> None:
    text, limit = text_of(run.trainer), run.trainer.limit_predict_batches
    if not text or overrides(run.module, "predict_step"):
        return
    batches = len(run.data.val_dataloader())
    batches = min(batches, limit) if isinstance(limit, int) else int(batches * limit)
    size = 4 * batches * run.data.batch_size * text.context_length * text.vocab_size
    if size > (memory_bytes(torch.device("cpu")) or size) / 2:
        raise UserError(
            f"The logits would take {display.size(size)} of memory. Set "
            "trainer.limit_predict_batches, or override predict_step to keep less of them."
        )


def _go_through(run: Run, command: str, **options: Any) -> Any:
    loader = f"{'val' if command == 'validate' else command}_dataloader"
    if text := text_of(run.trainer):
        text.check_text("test" if command == "test" else "val")
    elif not overrides(run.data, loader):
        raise UserError(f"{command} needs a {loader}. Add one to your data module.")
    with explaining_failures(None, run.checkpoint), joined(run.trainer):
        return getattr(run.trainer, command)(
            run.module, datamodule=run.data, ckpt_path=run.ckpt_path, **options
        )


def _warnings(run: Run, part: Part) -> list[str]:
    """Why the score may mislead. What `fit` has said of this text is not said again."""
    warnings, limit = [], getattr(run.trainer, setting := f"limit_{part}_batches")
    if not (isinstance(limit, float) and limit == 1):
        warnings.append(f"trainer.{setting} is {limit}. To score the whole set, set it to 1.0.")
    if not (text := text_of(run.trainer)):
        return warnings
    text.check_text(part)
    then = DataCard.from_dict(saved) if (saved := text.resumed.get("data")) else None
    if not (then and then.tokens_sha256 == text.card.tokens_sha256):
        warnings += text.card.warnings()
    for addon in seams.addons_with(QualifiesScores):
        warnings += addon.doubts_on(run, part)
    return warnings


def _score(request: Request, may_launch: bool) -> None:
    run = build(resolve(request, may_launch))
    for warning in _warnings(run, "test" if request.command == "test" else "val"):
        log.warning(warning)
    _go_through(run, request.command, verbose=False)
    scores = require(run.trainer, Scores).latest
    if request.config.json:
        print(json.dumps(scores))
        return
    if run.checkpoint:
        print(f"{display.short(run.checkpoint.path)} (step {run.checkpoint.step:,})")
    for name, value in scores.items():
        print(f"{name:<19} {value:.4f}")
