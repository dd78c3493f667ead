"""`generate`: continue a prompt."""

import logging
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from steadygpt.data.reading.decoding import read_text
from steadygpt.errors import UserError
from steadygpt.inference.generation import Sampling
from steadygpt.inference.loading import load
from steadygpt.inference.prompts import encode_prompt
from steadygpt.support.display import printable, valid_unicode

SEPARATOR = "\n---\n"

log = logging.getLogger(__name__)


def generate(
    model: str,
    *,
    prompt: str | None = None,
    prompt_file: str | None = None,
    max_new_tokens: int = 200,
    num_samples: int = 1,
    temperature: float = 0.8,
    top_k: int | None = None,
    top_p: float = 1.0,
    repetition_penalty: float = 1.0,
    stop: list[str] = [],  # noqa: B006 (never changed)
    seed: int | None = None,
    interactive: bool = False,
    device: str = "auto",
    network: str | None = None,
) -> None:
    """Write text with a trained model.

    Example: steadygpt generate lightning_logs/version_0 --prompt "In the morning"

    Args:
        model: A run folder (its best checkpoint), a checkpoint, a Hugging Face folder or hub name.
        prompt: The text to continue.
        prompt_file: A file that holds the prompt, or `-` for standard input.
        max_new_tokens: Stop after this many tokens, if end-of-text has not come first.
        num_samples: Write this many texts in one batch, with a line of `---` between them.
        temperature: Higher values make the text more random. 0 is greedy.
        top_k: Choose only among this many likeliest tokens.
        top_p: Choose only among the likeliest tokens that together have this probability.
        repetition_penalty: Above 1, tokens that are already in the context become less likely.
        stop: End the text before this string, in which \\n is a line end. May be repeated.
        seed: Makes the text repeatable.
        interactive: Ask for one prompt after another, with the model loaded once.
        device: `auto`, `cpu`, `cuda` or `mps`.
        network: For a run that trained a network of your own, its class, like my_file.MyNet.
    """
    prompt_sources = [prompt is not None, prompt_file is not None, interactive]
    if prompt_sources.count(True) > 1:
        raise UserError("Give only one of --prompt, --prompt_file and --interactive.")
    sampling = Sampling(temperature, top_k, top_p, repetition_penalty)
    stops = typed_stops(stop)
    prompt = _read_prompt(prompt_file) if prompt_file else valid_unicode(prompt or "")
    loaded = load(model, device, network)

    def continue_prompt(text: str) -> None:
        """Print the samples for one prompt, after a note if the model cannot read all of it."""
        steps = loaded.stream_batch(text, max_new_tokens, num_samples, sampling, stops, seed)
        context_length = loaded.context_length
        if len(encode_prompt(loaded.tokenizer, text, context_length).ids) > context_length:
            log.info("The model reads the last %d of the prompt's tokens.", context_length)
        _print_samples(text, steps, num_samples)

    if interactive:
        for_each_line("prompt", continue_prompt)
    else:
        continue_prompt(prompt)


def _print_samples(prompt: str, steps: Iterator[list[str]], samples: int) -> None:
    """Print the first sample as it is generated, and the others when the batch is done.

    Each of the `steps` has the next piece of text of every sample.
    """
    later_samples = [""] * (samples - 1)
    print(printable(prompt), end="", flush=True)
    for first_piece, *later_pieces in steps:
        print(printable(first_piece), end="", flush=True)
        for index, piece in enumerate(later_pieces):
            later_samples[index] += piece
    for text in later_samples:
        print(printable(SEPARATOR + prompt + text), end="")
    print(flush=True)


def _read_prompt(name: str) -> str:
    """Read a file, or standard input for `-`, without the line end that editors and `echo` add."""
    try:
        content = sys.stdin.buffer.read() if name == "-" else Path(name).expanduser().read_bytes()
        # Decode a temporary copy: finding the encoding reads a file several times, and a pipe can
        # be read only once.
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, "prompt")
            copy.write_bytes(content)
            return read_text(copy, name, log.warning).removesuffix("\n")
    except OSError as error:
        raise UserError(f"Cannot read {name} ({error.strerror}). Check --prompt_file.") from None


def typed_stops(stops: list[str]) -> list[str]:
    """Turn each backslash and n that was typed in a `--stop` into a line end."""
    return [text.replace("\\n", "\n") for text in stops]


def for_each_line(what: str, answer: Callable[[str], None], skip_blank: bool = False) -> None:
    """Call `answer` with each line of standard input, until the input ends.

    On a terminal, the user is first told what to type. `what` is the word for it, like "prompt".
    """
    on_terminal = sys.stdin.isatty()
    if on_terminal:
        log.info("Type a %s and press Enter. Ctrl-D or Ctrl-C ends.", what)
    while True:
        if on_terminal:
            print("> ", end="", file=sys.stderr, flush=True)
        line = _read_line()
        if not line:  # the input has ended
            return
        if skip_blank and line.isspace():
            continue
        try:
            answer(valid_unicode(line.rstrip("\r\n")))
        except UserError as error:  # like a character that the tokenizer lacks: go on reading
            log.warning(error)


def _read_line() -> str:
    """Read a line of standard input, and refuse one that is not in the input's encoding."""
    try:
        return sys.stdin.readline()
    except UnicodeDecodeError as error:
        raise UserError(
            f"The input is not valid {error.encoding}. Convert it first, as iconv does."
        ) from None
