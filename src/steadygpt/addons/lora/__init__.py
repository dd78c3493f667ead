"""LoRA: tuning a frozen model through small adapters on its matrices."""

import math
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steadygpt.errors import UserError, require_at_least
from steadygpt.seams.addon import Addon
from steadygpt.seams.callbacks import AddsCallbacksToOwnTrainer, Row, SeesPlan
from steadygpt.seams.networks import AddsAdapters, ChangesNetwork, ModelSettings, Weights
from steadygpt.support.declaring import Unless, network_setting
from steadygpt.support.display import counted

if TYPE_CHECKING:
    from lightning.pytorch import Callback
    from torch import Tensor

    from steadygpt.model.family import FamilyNetwork
    from steadygpt.model.gpt import GPT
    from steadygpt.runs.checkpoint import Checkpoint
    from steadygpt.training.run import Run
    from steadygpt.training.text.on_disk import TextOnDisk

NO_LORA = Unless("model.lora_rank is not set", lambda s: not s.get("model.lora_rank"))
FROZEN = Unless("LoRA freezes those", lambda s: s.get("model.lora_rank"))
# Under Muon, `model.head_lr` is also the rate of the tokens that train beside the adapters.
FROZEN_UNDER_ADAMW = Unless(
    FROZEN.reason, lambda s: FROZEN.holds(s) and s.get("model.optimizer", "muon") != "muon"
)


@dataclass(frozen=True, kw_only=True)
class LoraSettings:
    lora_rank: int | None = network_setting(None, limit=4_096)
    """Freeze the model of `init_from`, and train LoRA adapters of this rank on every matrix of its
    blocks. Null or 0 trains all the weights."""
    lora_alpha: float | None = network_setting(None, NO_LORA)
    """The adapters are scaled by this over the rank. Null means twice the rank."""
    lora_tokens: list[int] | None = network_setting(None, NO_LORA, is_from_text=True)
    """Ids of tokens whose embeddings train beside the adapters. On the command line, null means
    those of a chat template that is new to the model."""

    def __post_init__(self) -> None:
        require_at_least(0, "model.", lora_rank=self.lora_rank)
        if self.lora_alpha is not None and not 0 < self.lora_alpha < math.inf:
            raise UserError(
                f"model.lora_alpha is {self.lora_alpha}. Set it above 0, or leave it out."
            )


class LowRankAdapters(Addon, ChangesNetwork, AddsAdapters, SeesPlan, AddsCallbacksToOwnTrainer):
    settings = {"model": LoraSettings}
    overrules = {
        "model.embedding_lr": FROZEN,
        "model.head_lr": FROZEN_UNDER_ADAMW,
        "model.muon_split_qkv": FROZEN,
    }
    public_names = {"adapters_off": "adapters"}

    # Building the network

    def check_settings(self, settings: ModelSettings, is_gpt: bool, is_new_run: bool) -> None:
        """Refuse adapters on a network that is no GPT, or on weights that are still random."""
        if not settings["lora_rank"]:
            return
        if not is_gpt:
            raise UserError(
                "model.lora_rank is for the GPT and its subclasses. "
                "Leave it out, or leave out model.network."
            )
        if is_new_run and not settings["init_from"]:
            raise UserError(
                "model.lora_rank freezes the weights, and these would be random. "
                "Name a trained model with --model.init_from, or leave model.lora_rank out."
            )

    def settings_from_text(self, settings: ModelSettings, text: "TextOnDisk") -> dict[str, Any]:
        """Default `lora_tokens` to the tokens that a chat template adds to the model.

        LoRA freezes the embedding, so those tokens would otherwise stay untrained.
        """
        # The default () tells a module without this setting from one that has left it at None.
        are_tokens_unstated = settings.get("lora_rank") and settings.get("lora_tokens", ()) is None
        return {"lora_tokens": text.new_tokens} if are_tokens_unstated and text.new_tokens else {}

    def change_network(self, network: "GPT | FamilyNetwork", settings: ModelSettings) -> None:
        if settings["lora_rank"]:
            from steadygpt.addons.lora.adapters import Lora, adapt

            adapt(network, Lora.from_settings(settings))

    def first_weights(self, gpt: "GPT") -> Iterator[tuple[str, "Tensor"]]:
        from steadygpt.addons.lora.adapters import initial_adapters

        return initial_adapters(gpt)

    # In a run

    def callbacks_for_own_trainer(self) -> "list[Callback]":
        from steadygpt.addons.lora.new_tokens import NewTokensCheck

        return [NewTokensCheck()]

    def on_planned(self, run: "Run") -> list[Row]:
        """Return the row on LoRA's size for the summary that `fit` prints before training."""
        from steadygpt.training.network.parameters import trained_parameters
        from steadygpt.training.overrides import is_gpt_module

        settings = run.module.hparams
        if not (is_gpt_module(run.module) and settings["lora_rank"]):
            return []
        size = f"rank {settings['lora_rank']}"
        if settings["lora_tokens"]:
            size += f" and {counted(len(set(settings['lora_tokens'])), 'token')}"
        trained = sum(weight.numel() for weight in trained_parameters(run.module).values())
        return [("LoRA", f"{size}: {trained:,} parameters are trained")]

    # In checkpoints

    def describe(self, settings: ModelSettings) -> dict[str, Any]:
        """Return the adapters' sizes, as a checkpoint stores them."""
        from steadygpt.addons.lora.adapters import Lora

        return {"lora": asdict(Lora.from_settings(settings))}

    def settings_of(self, checkpoint: "Checkpoint") -> dict[str, Any]:
        """Return the `model.lora_*` settings that a checkpoint has stored, or {} without LoRA."""
        stored = checkpoint.extras.get("lora") or {}
        return {f"lora_{name}": value for name, value in stored.items()}

    def without_frozen(
        self, weights: Weights, frozen_names: Collection[str], checkpoints: Path
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        from steadygpt.addons.lora.frozen import without_frozen

        return without_frozen(weights, frozen_names, checkpoints)

    def merged(self, weights: Weights, checkpoint: "Checkpoint") -> dict[str, "Tensor"]:
        """Return a checkpoint's weights with the adapters added in, for a network that has none."""
        from steadygpt.addons.lora.adapters import Lora, merged, merged_family

        if checkpoint.family:  # a model that transformers runs, and not our GPT
            return merged_family(weights, checkpoint.family, Lora.of(checkpoint))
        return merged(weights, checkpoint.base_architecture, Lora.of(checkpoint))


ADDON = LowRankAdapters()
