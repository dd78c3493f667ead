"""LoRA: tuning a frozen model through small adapters on its matrices."""

from dataclasses import dataclass

from steadygpt.seams.addon import Addon
from steadygpt.seams.addon import Command as Command
from steadygpt.support.declaring import Decides as Decides
from steadygpt.support.declaring import (
    Unless,
    network_setting,
)
from steadygpt.support.declaring import check_values as check_values
from steadygpt.support.declaring import fixed_setting as fixed_setting
from steadygpt.support.declaring import free_setting as free_setting
from steadygpt.support.declaring import setting as setting
from steadygpt.support.declaring import text_setting as text_setting
from steadygpt.support.declaring import tokenizer_setting as tokenizer_setting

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
    lora_tokens: list[int] | None = network_setting(None, NO_LORA)
    """Ids of tokens whose embeddings train beside the adapters. On the command line, null means
    those of a chat template that is new to the model."""


class LowRankAdapters(Addon):
    settings = {"model": LoraSettings}
    overrules = {
        "model.embedding_lr": FROZEN,
        "model.head_lr": FROZEN_UNDER_ADAMW,
        "model.muon_split_qkv": FROZEN,
    }
    public_names = {"adapters_off": "adapters"}


ADDON = LowRankAdapters()
