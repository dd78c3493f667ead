"""What TensorBoard gets beside scalars: the settings, text samples, and no gap after a kill."""

import textwrap
import time
from collections.abc import Iterable
from itertools import count
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from steadygpt.datamodule import text_of, tokenizer_of
from steadygpt.engine import distributed
from steadygpt.engine.callbacks import Order
from steadygpt.engine.callbacks.contents import stated_settings
from steadygpt.engine.seeding import run_seed
from steadygpt.errors import require_at_least
from steadygpt.runs.folder import SAMPLE_INDENT, SAMPLE_TAG, RunFolder
from steadygpt.runs.layout import EVENTS
from steadygpt.runs.settings import flatten
from steadygpt.support import ranks
from steadygpt.support.display import printable, valid_unicode
from steadygpt.support.timing import stopwatch


def run_logger(run: RunFolder) -> TensorBoardLogger:
    if ranks.is_first():
        date_event_files_before_now(run)
    return TensorBoardLogger(run.path.parent, "", run.path.name, default_hp_metric=False)


def keep_loggers_inside(run: RunFolder, loggers: Iterable[Any]) -> None:
    """Lightning's loggers number their folders too, so one beside the runs would pass for a run."""
    for logger in loggers:
        home = getattr(logger, "root_dir", None)
        if home and Path(home).resolve() == run.path.parent.resolve():
            names = (f"{type(logger).__name__}_{number}" for number in count())
            unused = next(name for name in names if not (run.path / name).exists())
            if vars(logger).get("_version", "") is None:  # the user has named none
                logger._version = f"{run.path.name}/{unused}"


def date_event_files_before_now(run: RunFolder) -> None:
    """TensorBoard reads them in the order of their names, and clocks differ between machines."""
    limit = int(time.time())
    for file in sorted(run.path.glob(f"{EVENTS}.{'[0-9]' * 10}.*"), reverse=True):
        second, _, rest = file.name.removeprefix(f"{EVENTS}.").partition(".")
        limit = min(limit - 1, int(second))
        if limit != int(second):
            file.rename(file.with_name(f"{EVENTS}.{limit:010}.{rest}"))


def tensorboard_writers(trainer: Trainer) -> list[SummaryWriter]:
    if not trainer.is_global_zero:
        return []
    return [each.experiment for each in trainer.loggers if isinstance(each, TensorBoardLogger)]


def _opened(writer: SummaryWriter) -> Any:
    return writer._get_file_writer()  # which an earlier `trainer.fit` may have closed


class TensorBoardUpkeep(Callback):
    order = Order.STATE

    def __init__(self, settings: dict[str, Any] | None) -> None:
        self.settings = settings

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for writer in tensorboard_writers(trainer):  # what was logged after this step is superseded
            start = Event(session_log=SessionLog(status=SessionLog.START))
            _opened(writer).add_event(start, step=trainer.global_step + 1)
        values = {
            key: value if isinstance(value, bool | int | float) else valid_unicode(str(value))
            for key, value in flatten(self.settings or stated_settings(trainer)).items()
            if value is not None
        }
        for logger in trainer.loggers:
            logger.log_hyperparams(values)
        # The HParams tab needs its metrics named. Lightning would log a made-up value for each.
        for writer in tensorboard_writers(trainer):
            for summary in hparams(values, dict.fromkeys(("val_loss", "val_bits_per_byte"), 0)):
                _opened(writer).add_summary(summary)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """The steps before a checkpoint are never replayed, so their events must be on disk."""
        for writer in tensorboard_writers(trainer):
            writer.flush()


_PROMPT_WORDS = 4


class TextSamples(Callback):
    """The text sample that goes to TensorBoard at each validation.

    Args:
        prompt: What the sample continues. Null takes the first words of the training text. In a
            run on chats it is the user's message, and null is a greeting.
        max_new_tokens: The sample's length. 0 turns sampling off.
        temperature: 0 is greedy.
    """

    order = Order.STATE

    def __init__(
        self, prompt: str | None = None, max_new_tokens: int = 60, temperature: float = 0.7
    ) -> None:
        require_at_least(0, "sample.", max_new_tokens=max_new_tokens, temperature=temperature)
        self.prompt, self.max_new_tokens = prompt and valid_unicode(prompt), max_new_tokens
        self.temperature = temperature

    def prompt_for(self, module: LightningModule) -> str | None:
        """None where no sample can be written."""
        tokenizer, text = tokenizer_of(module)[0], text_of(module.trainer)
        if tokenizer is None or not hasattr(module, "language_model"):
            return None
        if self.prompt is None and text and text.corpus.card.has_chats:
            return "hello"
        if self.prompt is not None or text is None:
            tokenizer.encode(self.prompt or "")  # refuses what the tokenizer cannot spell
            return self.prompt or ""
        start = tokenizer.decode(text.corpus.tokens("train", count=32)).rstrip("\ufffd")
        return " ".join(start.strip().split("\n")[0].split(" ")[:_PROMPT_WORDS])

    def write(self, module: Any) -> str:
        """With the same seed each time, so that samples differ only by what was learned."""
        if not self.max_new_tokens or (prompt := self.prompt_for(module)) is None:
            return ""
        model, text = module.language_model(), text_of(module.trainer)
        options = {"temperature": self.temperature, "seed": run_seed()}
        with stopwatch.during("sampling"):
            if text and text.corpus.card.has_chats:
                return printable(
                    f"> {prompt}\n{model.chat(prompt, self.max_new_tokens, **options)}"
                )
            return printable(prompt + model.generate(prompt, self.max_new_tokens, **options))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        writers = tensorboard_writers(trainer)
        # Every process writes it, since under FSDP each has only a part of the weights.
        is_wanted = distributed.in_any(writers) and not trainer.sanity_checking
        if is_wanted and (sample := self.write(pl_module)):
            block = textwrap.indent(sample, SAMPLE_INDENT, lambda line: True)
            for writer in writers:
                writer.add_text(SAMPLE_TAG, block, trainer.global_step)
