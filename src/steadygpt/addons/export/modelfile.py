"""Ollama's Modelfile for a GGUF file: its template, its stop tokens and its sampling settings."""

from steadygpt import seams
from steadygpt.data.tokens.tokenizer import Tokenizer
from steadygpt.inference.prompts import end_tokens

HEADING = "# Written by steadygpt export. Use it with: ollama create NAME -f THIS_FILE"
# Ollama's name for each sampling setting of transformers.
_SAMPLING = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "repetition_penalty": "repeat_penalty",
}
_LONGEST_CONTEXT = 4096  # Ollama sets memory aside for the whole context


def modelfile(tokenizer: Tokenizer, gguf_name: str, context_length: int) -> str:
    """Return the text of the Modelfile, from which `ollama create` sets up the GGUF file.

    Raise a `UserError` if the model's chat template cannot be translated for Ollama.
    """
    lines = [HEADING, f'FROM "./{gguf_name}"', f'TEMPLATE """{_template(tokenizer)}"""']
    for token in end_tokens(tokenizer):
        lines.append(f'PARAMETER stop "{tokenizer.decode([token])}"')
    lines.append(f"PARAMETER num_ctx {min(context_length, _LONGEST_CONTEXT)}")

    # Left alone, Ollama would penalize repetition by 1.1.
    sampling = {"repetition_penalty": 1.0} | tokenizer.conventions.generation
    for hf_name, ollama_name in _SAMPLING.items():
        if sampling.get(hf_name) is not None:
            lines.append(f"PARAMETER {ollama_name} {sampling[hf_name]}")
    return "\n".join(lines) + "\n"


def _template(tokenizer: Tokenizer) -> str:
    """Return the model's chat template as a Go template, which is what Ollama takes.

    A model without a chat template gets the user's prompt unchanged.
    """
    if not tokenizer.conventions.chat_template:
        return "{{ .Prompt }}"
    seams.require_addon("chat", "Translating its chat template")
    from steadygpt.addons.export.go_template import go_template  # it imports the add-on chat

    return go_template(tokenizer)
