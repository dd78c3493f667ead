"""Three ways to get more from little text: BPE dropout, the sampled softmax and related tokens."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, cast

from steadygpt.seams.addon import Addon
from steadygpt.seams.augmenting import Augmentation, AugmentsText
from steadygpt.seams.callbacks import AddsCallbacks, AddsCallbacksToOwnTrainer
from steadygpt.seams.networks import ChangesNetwork, ModelSettings
from steadygpt.support.declaring import Decides, fixed_setting, setting

if TYPE_CHECKING:
    from lightning.pytorch import Callback

    from steadygpt.data.tokens.tokenizer import Tokenizer
    from steadygpt.model.family import FamilyNetwork
    from steadygpt.model.gpt import GPT
    from steadygpt.settings import DataSettings, Settings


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


def may_relate_tokens(settings: ModelSettings) -> bool:
    """Tell whether `model.related_tokens` is on, or is `auto` under Muon.

    With `auto`, the vocabulary's size decides later, once there is a tokenizer.
    """
    related = settings.get("related_tokens")
    return related is True or (related == "auto" and settings.get("optimizer") == "muon")


class SmallText(Addon, AugmentsText, ChangesNetwork, AddsCallbacks, AddsCallbacksToOwnTrainer):
    settings = {"model": SmallTextModelSettings, "data": SmallTextDataSettings}

    def augmentation(self, settings: "DataSettings", tokenizer: "Tokenizer") -> Augmentation | None:
        """Return BPE dropout, if it is on and the tokenizer has merges to undo."""
        rate = cast(SmallTextDataSettings, settings).bpe_dropout
        if not rate:
            return None
        from steadygpt.addons.small_text.bpe_dropout import BpeDropout

        dropout = BpeDropout(tokenizer, rate)
        return dropout if dropout.has_merges else None

    def change_network(self, network: "GPT | FamilyNetwork", settings: ModelSettings) -> None:
        """Give the head the sampled softmax, if that is on."""
        if settings["sampled_softmax"]:
            from steadygpt.addons.small_text.sampled_softmax import sample_softmax_of

            sample_softmax_of(network, settings["sampled_softmax"])

    def callbacks(self, settings: "Settings") -> "list[Callback]":
        """Return the callbacks for `fit`: the same as below, or none if no feature is on."""
        samples_softmax = settings.model.get("sampled_softmax")
        has_bpe_dropout = settings.data.get("bpe_dropout")
        is_used = samples_softmax or has_bpe_dropout or may_relate_tokens(settings.model)
        return self.callbacks_for_own_trainer() if is_used else []

    def callbacks_for_own_trainer(self) -> "list[Callback]":
        """Return the callbacks for a Trainer that the user builds. Each checks its own setting."""
        from steadygpt.addons.small_text.notices import NoEffectNotices
        from steadygpt.addons.small_text.related_tokens import RelatedTokens

        return [RelatedTokens(), NoEffectNotices()]


ADDON = SmallText()
