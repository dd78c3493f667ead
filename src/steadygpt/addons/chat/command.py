"""`chat`: talk with a model that has a chat template."""

from typing import Any

from steadygpt.addons.chat.chat_template import require_template
from steadygpt.addons.chat.chats import Message
from steadygpt.cli.commands.generate import for_each_line, typed_stops
from steadygpt.inference.generation import Sampling
from steadygpt.inference.loading import build, open_model
from steadygpt.support.devices import choose_device
from steadygpt.support.display import printable, valid_unicode


def chat(
    model: str,
    *,
    prompt: str | None = None,
    system: str | None = None,
    max_new_tokens: int = 512,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
    stop: list[str] = [],  # noqa: B006 (never changed)
    seed: int | None = None,
    device: str = "auto",
    network: str | None = None,
) -> None:
    """Talk with a chat model. Each line that you type is one message.

    Example: steadygpt chat HuggingFaceTB/SmolLM2-135M-Instruct --prompt "What is a ferry?"

    Args:
        model: A run folder (its best checkpoint), a checkpoint, a Hugging Face folder or hub name.
        prompt: Print the answer to this one message, and end.
        system: A system message, which comes before the conversation.
        max_new_tokens: End an answer after this many tokens, if the model has not ended it.
        temperature: Higher values make the text more random. 0 is greedy. This and the next three
            are by default the model's own, or else those of generate.
        top_k: Choose only among this many likeliest tokens.
        top_p: Choose only among the likeliest tokens that together have this probability.
        repetition_penalty: Above 1, tokens that are already in the context become less likely.
        stop: End an answer before this string, in which \\n is a line end. May be repeated.
        seed: Makes the answers repeatable.
        device: `auto`, `cpu`, `cuda` or `mps`.
        network: For a run that trained a network of your own, its class, like my_file.MyNet.
    """
    sampling: dict[str, Any] = {
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "repetition_penalty": repetition_penalty,
    }
    # This refuses a bad value before the time is spent on loading the model.
    Sampling(**{name: value for name, value in sampling.items() if value is not None})

    stored_model = open_model(model)
    require_template(stored_model.tokenizer, model)
    language_model = build(stored_model, choose_device(device), network)

    history: list[Message] = []
    if system is not None:
        history.append({"role": "system", "content": valid_unicode(system)})

    def answer(text: str) -> None:
        """Print the answer to one message as it is written, and add both to the history."""
        question = {"role": "user", "content": text}
        options: dict[str, Any] = {"stop": typed_stops(stop), "seed": seed} | sampling
        pieces = []
        for piece in language_model.stream_chat([*history, question], max_new_tokens, **options):
            print(printable(piece), end="", flush=True)
            pieces.append(piece)
        print(flush=True)
        history.extend([question, {"role": "assistant", "content": "".join(pieces)}])

    if prompt is None:
        for_each_line("message", answer, skip_blank=True)
    else:
        answer(valid_unicode(prompt))
