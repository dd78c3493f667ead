"""A sample of the model's text at each validation."""

import textwrap
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from steadygpt.runs.folder import SAMPLE_INDENT, SAMPLE_TAG
from steadygpt.settings import SampleSettings
from steadygpt.support.display import printable, valid_unicode
from steadygpt.support.timing import stopwatch
from steadygpt.training import distributed
from steadygpt.training.callbacks import require
from steadygpt.training.logs.tensorboard import tensorboard_writers
from steadygpt.training.resume.seeding import run_seed
from steadygpt.training.scores.latest_and_best import Scores
from steadygpt.training.text.on_disk import text_of, tokenizer_of

_PROMPT_WORDS = 4


class TextSamples(Callback):
    """It goes to TensorBoard. `SampleSettings` describes the arguments."""

    def __init__(
        self,
        prompt: str | None = SampleSettings.prompt,
        max_new_tokens: int = SampleSettings.max_new_tokens,
        temperature: float = SampleSettings.temperature,
    ) -> None:
        SampleSettings(prompt, max_new_tokens, temperature)  # which checks them
        self.prompt, self.max_new_tokens = prompt and valid_unicode(prompt), max_new_tokens
        self.temperature = temperature
        self._latest: tuple[int, str] | None = None  # a step and its sample

    def prompt_for(self, module: LightningModule) -> str | None:
        """None where no sample can be written."""
        tokenizer, text = tokenizer_of(module)[0], text_of(module.trainer)
        if tokenizer is None or not hasattr(module, "language_model"):
            return None
        if self.prompt is None and text and (kind := text.corpus.example_kind):
            return kind.sample_prompt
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
            if text and (kind := text.corpus.example_kind):
                return printable(kind.sample(model, prompt, self.max_new_tokens, **options))
            return printable(prompt + model.generate(prompt, self.max_new_tokens, **options))

    def of_best(self, trainer: Trainer, module: Any) -> str:
        """Once the run has ended. A large model takes seconds to write one again."""
        step, sample = self._latest or (-1, "")
        is_current = step == trainer.global_step == require(trainer, Scores).best.get("step")
        return sample if is_current else self.write(module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        writers = tensorboard_writers(trainer)
        # Every process writes it, since under FSDP each has only a part of the weights.
        is_wanted = distributed.in_any(writers) and not trainer.sanity_checking
        if is_wanted and (sample := self.write(pl_module)):
            self._latest = trainer.global_step, sample
            block = textwrap.indent(sample, SAMPLE_INDENT, lambda line: True)
            for writer in writers:
                writer.add_text(SAMPLE_TAG, block, trainer.global_step)
