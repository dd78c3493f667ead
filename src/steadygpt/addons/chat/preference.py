"""Direct preference optimization (Rafailov et al., arXiv 2305.18290), as a subclass of the core.

A pair is a prompt with a chosen and a rejected answer. An answer's reward is how much likelier the
model has made it than it was under the reference, the weights that the run began with. The loss
pushes the chosen answer's reward above the rejected one's.

No second model is held for the reference. With LoRA it is the network with its adapters off.
Without LoRA, every pair is scored once before the first step, and the checkpoint keeps the scores.
"""

import hashlib
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader

from steadygpt import seams
from steadygpt.errors import UserError
from steadygpt.model.family import FamilyNetwork
from steadygpt.model.protocol import before_padding
from steadygpt.module import GPTModule
from steadygpt.training.text.datasets import ScoringSampler

# The two sides of a pair, along the second dimension of a batch.
CHOSEN = 0
REJECTED = 1

# The key of a pair without tokens. Such pairs fill up batches, so that all processes get as many.
EMPTY_PAIR = ""
_KEY_HEX_DIGITS = 20  # of any other pair's key


class PreferenceModule(GPTModule):
    """Makes each pair's chosen answer likelier than its rejected one, against the first weights.

    Args:
        beta: A higher value keeps the model closer to the one that it starts from.
    """

    # Inputs and targets are (pairs, 2, time), and the loss is a mean over pairs.
    # Only the answers are scored: the targets of prompts and padding are negative.
    takes_pairs = True

    def __init__(
        self, vocab_size: int, context_length: int, beta: float = 0.1, **settings: Any
    ) -> None:
        super().__init__(vocab_size, context_length, **settings)
        if not 0 < beta < math.inf:
            raise UserError(f"model.beta is {beta}. Set it above 0, like 0.1.")
        self.hparams["beta"] = beta
        # Without LoRA: the reference's log-likelihoods of both answers, by the pair's key.
        self.references: dict[str, list[float]] = {}
        # One entry for each batch since the rewards were last logged.
        self.margins: list[Tensor] = []
        self.chosen_sums: list[Tensor] = []

    # The loss

    def training_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        """Return the DPO loss: the mean of -log sigmoid(chosen reward - rejected reward).

        In training, a mixture of experts adds the loss that balances their load.
        """
        inputs, targets = batch
        is_scored = targets >= 0  # (pairs, 2, time)

        reference = self.reference(inputs, targets)  # (pairs, 2)
        likelihoods, balancing_loss = self._likelihoods_and_balancing_loss(inputs, targets)
        rewards = self.hparams["beta"] * (likelihoods - reference)
        margins = rewards[:, CHOSEN] - rewards[:, REJECTED]  # (pairs,)

        # Empty pairs only fill up the batch, and must not count in the mean.
        has_tokens = is_scored.flatten(1).any(1)
        margins = margins[has_tokens]

        self._keep_for_log(margins, likelihoods, reference, is_scored)
        pair_count = max(1, len(margins))  # a batch of only empty pairs has the loss 0
        summed_loss = -F.logsigmoid(margins).sum() + balancing_loss * len(margins)
        return summed_loss / pair_count

    def validation_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        return self.training_step(batch)

    test_step = validation_step

    def log_likelihoods(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Return (pairs, 2): the log-probability of each answer, summed over its tokens."""
        is_scored = targets >= 0  # (pairs, 2, time). Prompts and padding have negative targets
        # The network takes the two sides as separate sequences: (2 * pairs, time).
        logits = self.logits_at(inputs.flatten(0, 1), is_scored.flatten(0, 1)).float()
        losses = F.cross_entropy(logits, targets[is_scored], reduction="none")  # (scored tokens,)
        # Put each loss back in its token's place, with zeros elsewhere: (pairs, 2, time).
        token_losses = losses.new_zeros(targets.shape).masked_scatter(is_scored, losses)
        return -token_losses.sum(-1)

    def _likelihoods_and_balancing_loss(
        self, inputs: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor | float]:
        """Return `log_likelihoods`, and the experts' balancing loss from the same pass, or 0.

        As in TRL, the load is that of all tokens of both sides, with their prompts.
        """
        network = self.network
        if not (
            isinstance(network, FamilyNetwork) and network.balancing_share and network.training
        ):
            return self.log_likelihoods(inputs, targets), 0.0
        # An answer's last token is only a target. Make it an input too, where the model has room.
        time = min(inputs.size(-1) + 1, network.shape.context_length)
        scored_tokens = F.pad(targets, (1, 0), value=-1)[..., :time]  # each in its own position
        inputs = torch.where(scored_tokens >= 0, scored_tokens, F.pad(inputs, (0, 1))[..., :time])
        targets = F.pad(targets, (0, 1), value=-1)[..., :time]
        with network.balancing(before_padding(scored_tokens.flatten(0, 1))) as balancing_losses:
            likelihoods = self.log_likelihoods(inputs, targets)
        return likelihoods, sum(balancing_losses)

    # The reference

    def reference(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Return (pairs, 2): the log-likelihoods under the weights that the run began with."""
        # LoRA leaves the initial weights unchanged, so turning its adapters off gives them back.
        if self.hparams.get("lora_rank"):
            seams.require_addon("lora", "model.lora_rank")
            from steadygpt.addons.lora.adapters import adapters_off

            with adapters_off(self.network):
                return self._score_without_dropout(inputs, targets)

        # Without LoRA the initial weights are gone, so look up what `on_fit_start` has stored.
        keys = _keys_of_pairs(inputs, targets)
        # `EMPTY_PAIR` is the key of an all-padding pair, which only fills up a batch.
        if any(key != EMPTY_PAIR and key not in self.references for key in keys):
            raise UserError(
                "This run has trained all its weights, so it knows their first scores only for its "
                "own pairs. Use the run's own data, or tune with model.lora_rank."
            )
        scores = [self.references.get(key, [0.0, 0.0]) for key in keys]  # zeros for an empty pair
        return torch.tensor(scores, device=inputs.device)

    def on_fit_start(self) -> None:
        """Store every pair's log-likelihoods under the initial weights: DPO's reference."""
        # LoRA needs no stored scores, and a resumed run has them from its checkpoint.
        if self.hparams.get("lora_rank") or self.references:
            return
        for part in ("train", "val", "test"):
            self._store_references(part)
        if self.trainer.world_size > 1:
            self._gather_references()

    # A module that is validated or tested without a fit needs the scores too.
    on_validation_start = on_fit_start
    on_test_start = on_fit_start

    def _store_references(self, part: str) -> None:
        """Store the current weights' scores of this process's pairs in "train", "val" or "test".

        They are computed in the same precision as that set's steps, to be comparable with those.
        """
        plugin = self.trainer.precision_plugin
        precision = plugin.train_step_context if part == "train" else plugin.val_step_context
        datamodule = self.trainer.datamodule  # type: ignore[attr-defined]
        pairs = datamodule.text.scoring_windows(part)
        loader = DataLoader(pairs, datamodule.batch_size, sampler=ScoringSampler(pairs))
        for inputs, targets in loader:
            inputs = inputs.to(self.device)
            targets = targets.to(self.device)
            with precision():
                scores = self._score_without_dropout(inputs, targets).tolist()
            keys = _keys_of_pairs(inputs, targets)
            self.references.update(zip(keys, scores, strict=True))

    def _gather_references(self) -> None:
        """Merge all processes' stored scores, since any process may draw any pair in training."""
        # `all_gather_object` fills this list with each process's dict of scores.
        shares: list[Any] = [None] * self.trainer.world_size
        torch.distributed.all_gather_object(shares, self.references)
        self.references = {}
        for share in shares:
            self.references.update(share)

    @torch.no_grad()
    def _score_without_dropout(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Return the log-likelihoods in evaluation mode, so that they are repeatable."""
        was_training = self.network.training
        self.network.eval()
        scores = self.log_likelihoods(inputs, targets)
        self.network.train(was_training)
        return scores

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Save the reference's scores, which the trained weights could not compute again."""
        super().on_save_checkpoint(checkpoint)
        checkpoint["references"] = self.references

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Restore the reference's scores."""
        super().on_load_checkpoint(checkpoint)
        self.references = checkpoint.get("references", {})

    # Logging

    def _keep_for_log(
        self, margins: Tensor, likelihoods: Tensor, reference: Tensor, is_scored: Tensor
    ) -> None:
        """Keep one batch's margins and its chosen answers' summed loss, for `log_rewards`.

        `likelihoods` and `reference` are (pairs, 2) log-likelihoods, under the current and the
        initial weights. `margins` is (pairs,), and `is_scored` is (pairs, 2, time).
        """
        self.margins.append(margins.detach())
        chosen_nats = -likelihoods[:, CHOSEN].sum()
        initial_nats = -reference[:, CHOSEN].sum()
        chosen_tokens = is_scored[:, CHOSEN].sum()
        self.chosen_sums.append(torch.stack([chosen_nats, initial_nats, chosen_tokens]).detach())

    def log_rewards(self, prefix: str) -> None:
        """Log the mean reward margin, accuracy and chosen loss of all batches since the last call.

        `prefix` begins each metric's name: "val_", "test_", or "" in training.
        """
        # A margin is one pair's chosen reward minus its rejected reward.
        margins = torch.cat(self.margins)
        chosen_sums = torch.stack(self.chosen_sums).sum(0)  # [loss, initial loss, tokens]
        self.margins = []
        self.chosen_sums = []

        # The processes may have seen different numbers of pairs, so add up before dividing.
        pair_count = margins.new_tensor(len(margins))
        pair_sums = torch.stack([margins.sum(), (margins > 0).sum(), pair_count])
        totals = self.trainer.strategy.reduce(torch.cat([pair_sums, chosen_sums]), reduce_op="sum")
        margin_sum, ranked_right, pairs, chosen_nats, initial_nats, chosen_tokens = totals

        means = {
            "reward_margin": margin_sum / pairs,
            "reward_accuracy": ranked_right / pairs,
            # A model can rank every pair right, and have forgotten how to write either answer.
            "chosen_loss": chosen_nats / chosen_tokens,
            "initial_chosen_loss": initial_nats / chosen_tokens,
        }
        is_held_out = prefix != ""
        for name, mean in means.items():
            is_shown = is_held_out and name.startswith("reward")
            self.log(prefix + name, mean, prog_bar=is_shown, sync_dist=True, batch_size=1)

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        self.log_rewards("")

    def on_validation_epoch_end(self) -> None:
        self.log_rewards("val_")

    def on_test_epoch_end(self) -> None:
        self.log_rewards("test_")


def _keys_of_pairs(inputs: Tensor, targets: Tensor) -> list[str]:
    """Return a digest of each pair's tokens, which is the same however its batch is padded.

    Both tensors are (pairs, 2, time). The reference's scores are stored by these keys. A pair that
    is all padding gets `EMPTY_PAIR`.
    """
    keys = []
    for pair_inputs, pair_targets in zip(inputs.tolist(), targets.tolist(), strict=True):
        chosen = _without_padding(pair_inputs[CHOSEN], pair_targets[CHOSEN])
        rejected = _without_padding(pair_inputs[REJECTED], pair_targets[REJECTED])
        if chosen == rejected == ([], []):
            keys.append(EMPTY_PAIR)
        else:
            digest = hashlib.sha256(repr([chosen, rejected]).encode())
            keys.append(digest.hexdigest()[:_KEY_HEX_DIGITS])
    return keys


def _without_padding(inputs: list[int], targets: list[int]) -> tuple[list[int], list[int]]:
    """Cut one sequence's inputs and targets off after its last scored (non-negative) target."""
    end = len(targets)
    while end > 0 and targets[end - 1] < 0:
        end -= 1
    return inputs[:end], targets[:end]
