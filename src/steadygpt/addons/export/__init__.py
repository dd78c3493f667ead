"""`export`: a model for transformers, PEFT, llama.cpp or Ollama."""

from typing import TYPE_CHECKING, Any

from steadygpt.seams.addon import Addon, Command
from steadygpt.seams.callbacks import Closing, SeesEnding
from steadygpt.seams.models import NotesBase

if TYPE_CHECKING:
    from steadygpt.runs.folder import RunFolder
    from steadygpt.seams.stored_model import StoredModel
    from steadygpt.training.run import Run


class Export(Addon, NotesBase, SeesEnding):
    needs = ("pretrained",)
    uses = (
        "chat",  # for a chat template in Ollama's Modelfile
        "lora",  # for `--format peft`
        "verdict",  # to check whether the model recites its training text
    )
    commands = {"export": Command("command", "Write a model for transformers or llama.cpp")}

    def notes_on_base(self, base: "StoredModel") -> dict[str, Any]:
        """Note the base's name on the hub and its licence, since it may be gone by the export."""
        from steadygpt.addons.export.origin import NOTE, origin_as_base

        return {NOTE: origin_as_base(base)._asdict()}

    def on_ended(self, run: "Run", folder: "RunFolder", closing: Closing) -> None:
        """Add the command that exports this run to the last lines of `fit`, if one would work."""
        from steadygpt.support import display
        from steadygpt.training.overrides import is_stock_module
        from steadygpt.training.text.on_disk import tokenizer_of

        tokenizer, _ = tokenizer_of(run.module)
        if tokenizer is None or not folder.last.exists():
            return  # an export needs both a tokenizer and a checkpoint
        options = ["--format", "hf", "--output", f"{folder.path.name}_hf"]
        network = run.settings["model"].get("network")
        if network:  # the user's own class, which `export` imports only if it is named
            class_name = network["class_path"] if isinstance(network, dict) else network
            options += ["--network", class_name]
        elif not is_stock_module(run.module):
            return  # the user's LightningModule alters the built-in network, so `export` refuses it
        closing.commands.append(("Export", display.command("export", folder.path, *options)))


ADDON = Export()
