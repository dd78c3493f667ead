"""`export`: a model for transformers, PEFT, llama.cpp or Ollama."""

from steadygpt.seams.addon import Addon, Command


class Export(Addon):
    needs = ("pretrained",)
    commands = {"export": Command("command", "Write a model for transformers or llama.cpp")}


ADDON = Export()
