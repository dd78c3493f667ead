"""Three ways to get more from little text: BPE dropout, the sampled softmax and related tokens."""

from dataclasses import dataclass
from typing import Literal

from steadygpt.seams.addon import Addon
from steadygpt.seams.addon import Command as Command
from steadygpt.support.declaring import (
    Decides,
    fixed_setting,
    setting,
)
from steadygpt.support.declaring import Unless as Unless
from steadygpt.support.declaring import check_values as check_values
from steadygpt.support.declaring import free_setting as free_setting
from steadygpt.support.declaring import network_setting as network_setting
from steadygpt.support.declaring import text_setting as text_setting
from steadygpt.support.declaring import tokenizer_setting as tokenizer_setting


@dataclass(frozen=True, kw_only=True)
class SmallTextModelSettings:
    related_tokens: bool | Literal["auto"] = fixed_setting("auto")
    """Tokens that are spelled alike share their gradients in the embedding and the head. `auto`
    does so under Muon, for an untied head of 512 to 16,384 tokens."""
    sampled_softmax: float | None = setting(None, above=0, most=1)
    """In training, the head scores only the batch's targets and this share of the other tokens,
    which is quicker on a CPU. `train_loss` is then an estimate."""


@dataclass(frozen=True, kw_only=True)
class SmallTextDataSettings:
    bpe_dropout: float = setting(0.0, decides=Decides.BATCHES, least=0, below=1)
    """The chance that a training token is split into the two that it was merged from. The last 30%
    of the run, and all scoring, use the plain tokens."""


class SmallText(Addon):
    settings = {"model": SmallTextModelSettings, "data": SmallTextDataSettings}


ADDON = SmallText()
