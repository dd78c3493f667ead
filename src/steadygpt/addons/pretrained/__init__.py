"""Models and tokenizers of Hugging Face, and the tasks of lm-evaluation-harness."""

import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from steadygpt import seams
from steadygpt.seams.addon import Addon
from steadygpt.seams.models import BuildsFamilies, Meaning, OpensModels, ScoresTasks

if TYPE_CHECKING:
    from steadygpt.data.tokens.tokenizer import Tokenizer
    from steadygpt.inference.language_model import LanguageModel
    from steadygpt.model.family import Family, FamilyNetwork
    from steadygpt.seams.stored_model import StoredModel


class Pretrained(Addon, OpensModels, BuildsFamilies, ScoresTasks):
    uses = ("chat",)  # for --apply_chat_template

    def knows_model(self, name: str) -> bool:
        """Tell whether this is a folder with a `config.json`, or a name of the hub."""
        if os.path.exists(name):
            return os.path.isfile(os.path.join(name, "config.json"))
        from steadygpt.addons.pretrained.hub_names import is_hub_name

        return is_hub_name(name)

    def open_model(self, name: str) -> "StoredModel":
        from steadygpt.addons.pretrained.hf_import import HuggingFaceModel

        return HuggingFaceModel(name)

    def build_family(self, family: "Family") -> "FamilyNetwork":
        from steadygpt.addons.pretrained.hf_network import TransformersNetwork

        return TransformersNetwork(family)

    def open_tokenizer(self, name: str) -> "Tokenizer | None":
        from steadygpt.addons.pretrained.tokenizer_files import open_tokenizer

        return open_tokenizer(name)

    def short_names(self) -> Mapping[str, Meaning]:
        """Return the hub's names that have no owner, like `gpt2`."""
        from steadygpt.addons.pretrained.hub_names import BARE_NAMES

        description = "the model of the Hugging Face hub"
        return {bare: Meaning(full, description) for bare, full in BARE_NAMES.items()}

    def check_for_tasks(self, model: "StoredModel", name: str, options: Mapping[str, Any]) -> None:
        """Refuse `--apply_chat_template` for a model that has no chat template."""
        if options.get("apply_chat_template"):
            seams.require_addon("chat", "--apply_chat_template")
            from steadygpt.addons.chat.chat_template import require_template

            require_template(model.tokenizer, name)

    def score_tasks(
        self, models: "Iterator[LanguageModel]", tasks: list[str], options: Mapping[str, Any]
    ) -> list[dict[str, Any]]:
        from steadygpt.addons.pretrained.tasks import score_tasks

        return score_tasks(models, tasks, options)

    def task_table(self, rows: list[dict[str, Any]]) -> str:
        from steadygpt.addons.pretrained.tasks import task_table

        return task_table(rows)


ADDON = Pretrained()
