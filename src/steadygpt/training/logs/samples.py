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
from steadygpt.training.text.on_disk import example_kind_of, text_of, tokenizer_of

# The default prompt is this many words, which are looked for in the text's first tokens.
_PROMPT_WORDS = 4
_PROMPT_TOKENS = 32


class TextSamples(Callback):
    """Writes a sample to TensorBoard at each validation. `SampleSettings` has the arguments."""

    def __init__(
        self,
        prompt: str | None = SampleSettings.prompt,
        max_new_tokens: int = SampleSettings.max_new_tokens,
        temperature: float = SampleSettings.temperature,
    ) -> None:
        SampleSettings(prompt, max_new_tokens, temperature)  # which checks them
        self.prompt = valid_unicode(prompt) if prompt else prompt
        self.max_new_tokens = max_new_tokens
        self.temperature = temperature
        self._latest_sample = ""
        self._latest_step: int | None = None

    def prompt_for(self, module: LightningModule) -> str | None:
        """Return the user's prompt, or a default. None if the module cannot generate text."""
        tokenizer, _ = tokenizer_of(module)
        text = text_of(module.trainer)
        if tokenizer is None or not hasattr(module, "language_model"):
            return None
        if self.prompt is not None or text is None:  # a user's own data module gives no default
            prompt = self.prompt or ""
            tokenizer.encode(prompt)  # refuses what the tokenizer cannot spell
            return prompt
        kind = text.corpus.example_kind
        if kind:
            return kind.sample_prompt

        # The training text's first words. The last token may end within a character.
        first_tokens = text.corpus.tokens("train", count=_PROMPT_TOKENS)
        beginning = tokenizer.decode(first_tokens).rstrip("\N{REPLACEMENT CHARACTER}")
        first_line = beginning.strip().split("\n")[0]
        return " ".join(first_line.split(" ")[:_PROMPT_WORDS])

    def write(self, module: Any) -> str:
        """Return the prompt with what the model makes of it, or "" if there is to be no sample.

        The seed is the same each time, so that samples differ only by what was learned.
        """
        prompt = self.prompt_for(module) if self.max_new_tokens else None
        if prompt is None:
            return ""
        model = module.language_model()
        kind = example_kind_of(module.trainer)
        options = {"temperature": self.temperature, "seed": run_seed()}
        with stopwatch.during("sampling"):
            if kind:  # examples, like chats, have their own form of a prompt and its answer
                return printable(kind.sample(model, prompt, self.max_new_tokens, **options))
            return printable(prompt + model.generate(prompt, self.max_new_tokens, **options))

    def of_best(self, trainer: Trainer, module: Any) -> str:
        """Return a sample of the best weights, which the module holds once the run has ended.

        Generating takes seconds with a large model. So the last step's sample is reused if the
        last step was also the best.
        """
        last_step = trainer.global_step
        has_sampled_last_step = self._latest_step == last_step
        if has_sampled_last_step and require(trainer, Scores).best.get("step") == last_step:
            return self._latest_sample
        return self.write(module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Write a sample to TensorBoard, if the run logs there."""
        writers = tensorboard_writers(trainer)
        # Only the first process has writers. Yet every process must generate, since under FSDP
        # each holds only a part of the weights.
        logs_to_tensorboard = distributed.in_any(writers)
        if not logs_to_tensorboard or trainer.sanity_checking:
            return
        sample = self.write(pl_module)
        if not sample:
            return
        self._latest_sample = sample
        self._latest_step = trainer.global_step
        # Indent every line, even an empty one, so that TensorBoard's Markdown shows it verbatim.
        block = textwrap.indent(sample, SAMPLE_INDENT, predicate=lambda line: True)
        for writer in writers:
            writer.add_text(SAMPLE_TAG, block, trainer.global_step)
