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
from steadygpt.support.devices import CPU, memory_bytes
from steadygpt.support.files import atomic_write
from steadygpt.support.places import output_path
from steadygpt.training.callbacks import require
from steadygpt.training.distributed.launching import joined
from steadygpt.training.failures import explaining_failures
from steadygpt.training.overrides import overrides
from steadygpt.training.run import Run
from steadygpt.training.scores.latest_and_best import Scores
from steadygpt.training.text.on_disk import text_of

BYTES_PER_LOGIT = 4  # in fp32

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
    run = build(resolve(request))
    output = output_path(request.config.output)
    if output.exists():
        raise UserError(f"{output} exists already. Choose another --output.")
    if not output.absolute().parent.is_dir():
        raise UserError(f"{output} is in no folder. Choose another --output.")
    if run.trainer.world_size > 1:
        raise UserError("predict takes one process. Set trainer.devices to 1.")
    _require_room_for_logits(run)

    batches = _call_trainer(run, "predict")
    with atomic_write(output) as file:
        torch.save(batches, file)
    if request.config.json:
        print(json.dumps({"output": str(output), "batches": len(batches)}))
    else:
        entries = f"a list with an entry for each of {len(batches):,} batch(es)"
        print(display.printable(f"Wrote {output}: {entries}."))


def _score(request: Request, may_launch: bool) -> None:
    """Run `validate` or `test`, and print the scores.

    Without `may_launch`, a job that would start other processes raises `NeedsOwnProcess`.
    """
    run = build(resolve(request, may_launch))
    for warning in _warnings(run, _part_read_by(request.command)):
        log.warning(warning)
    _call_trainer(run, request.command, verbose=False)

    scores = require(run.trainer, Scores).latest  # from the callback that has kept them
    if request.config.json:
        print(json.dumps(scores))
        return
    if run.checkpoint:
        print(f"{display.short(run.checkpoint.path)} (step {run.checkpoint.step:,})")
    for name, value in scores.items():
        print(f"{name:<19} {value:.4f}")


def _part_read_by(command: str) -> Part:
    return "test" if command == "test" else "val"


def _call_trainer(run: Run, command: str, **options: Any) -> Any:
    """Call the Trainer's `validate`, `test` or `predict`, or refuse if there is no data for it."""
    text = text_of(run.trainer)
    if text:
        text.check_text(_part_read_by(command))
    else:  # the user's own data module
        loader = "val_dataloader" if command == "validate" else f"{command}_dataloader"
        if not overrides(run.data, loader):
            raise UserError(f"{command} needs a {loader}. Add one to your data module.")

    method = getattr(run.trainer, command)
    # Known failures become messages. None stands for the run's folder, which scoring does not
    # write to. `joined` starts any other processes of the job.
    with explaining_failures(None, run.checkpoint), joined(run.trainer):
        return method(run.module, datamodule=run.data, ckpt_path=run.ckpt_path, **options)


def _warnings(run: Run, part: Part) -> list[str]:
    """List the reasons why the score of this part of the data may mislead."""
    warnings = []
    setting = f"limit_{part}_batches"
    limit = getattr(run.trainer, setting)
    is_whole_set = isinstance(limit, float) and limit == 1  # the integer 1 means one batch
    if not is_whole_set:
        warnings.append(f"trainer.{setting} is {limit}. To score the whole set, set it to 1.0.")

    text = text_of(run.trainer)
    if not text:  # the user's own data module, of which no more is known
        return warnings
    text.check_text(part)  # refuses a set that is missing, before it is examined
    # Warn of the text's flaws only if it is new to the run. Otherwise `fit` has warned already.
    stored_card = text.resumed.get("data")  # the checkpoint's summary of the text it trained on
    is_text_of_run = (
        stored_card and DataCard.from_dict(stored_card).tokens_sha256 == text.card.tokens_sha256
    )
    if not is_text_of_run:
        warnings += text.card.warnings()
    for addon in seams.addons_with(QualifiesScores):
        warnings += addon.doubts_on(run, part)
    return warnings


def _require_room_for_logits(run: Run) -> None:
    """Refuse a `predict` whose logits would take more than half of the machine's memory."""
    text = text_of(run.trainer)
    # With the user's own data module or `predict_step`, the size of the output is not known.
    if not text or overrides(run.module, "predict_step"):
        return
    all_batches = len(run.data.val_dataloader())
    limit = run.trainer.limit_predict_batches  # a number of batches, or a fraction of them
    batches = min(all_batches, limit) if isinstance(limit, int) else int(all_batches * limit)
    tokens = batches * run.data.batch_size * text.context_length
    size_bytes = tokens * text.vocab_size * BYTES_PER_LOGIT

    machine_bytes = memory_bytes(CPU)  # None where it cannot be read, as on Windows
    if machine_bytes and size_bytes > machine_bytes / 2:
        raise UserError(
            f"The logits would take {display.size(size_bytes)} of memory. Set "
            "trainer.limit_predict_batches, or override predict_step to keep less of them."
        )
