"""`export`: a model for transformers, PEFT, llama.cpp or Ollama."""

from steadygpt.seams.addon import Addon, Command


class Export(Addon):
    needs = ("pretrained",)
    uses = (
        "chat",  # for a chat template in Ollama's Modelfile
        "lora",  # for `--format peft`
        "verdict",  # to check whether the model recites its training text
    )
    commands = {"export": Command("command", "Write a model for transformers or llama.cpp")}


ADDON = Export()
