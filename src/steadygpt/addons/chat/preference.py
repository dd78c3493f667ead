"""Direct preference optimization (Rafailov et al., arXiv 2305.18290), as a subclass of the core."""

import hashlib
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader

from steadygpt import seams
from steadygpt.errors import UserError
from steadygpt.module import GPTModule
from steadygpt.training.text.datasets import ScoringSampler


class PreferenceModule(GPTModule):
    """Makes each pair's chosen answer likelier than its rejected one, against the first weights.

    Args:
        beta: A higher value keeps the model closer to the one that it starts from.
    """

    takes_pairs = True  # a batch's halves are (pairs, 2, time), and its loss is a mean over pairs

    def __init__(
        self, vocab_size: int, context_length: int, beta: float = 0.1, **settings: Any
    ) -> None:
        super().__init__(vocab_size, context_length, **settings)
        if not 0 < beta < math.inf:
            raise UserError(f"model.beta is {beta}. Set it above 0, like 0.1.")
        self.hparams["beta"] = beta
        # Without LoRA: the first weights' two log-likelihoods, by a digest of the pair.
        self.references: dict[str, list[float]] = {}
        # Of the batches that are not yet logged: each pair's margin, and for the chosen answers,
        # their summed loss, that under the first weights, and their tokens.
        self.margins: list[Tensor] = []
        self.chosen_sums: list[Tensor] = []

    def log_likelihoods(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """(pairs, 2): of the chosen and the rejected answer."""
        is_scored = targets >= 0
        logits = self.logits_at(inputs.flatten(0, 1), is_scored.flatten(0, 1)).float()
        losses = F.cross_entropy(logits, targets[is_scored], reduction="none")
        return -losses.new_zeros(targets.shape).masked_scatter(is_scored, losses).sum(-1)

    def training_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        inputs, targets = batch
        reference = self.reference(inputs, targets)
        likelihoods = self.log_likelihoods(inputs, targets)
        rewards = self.hparams["beta"] * (likelihoods - reference)
        is_scored = targets >= 0
        # (pairs,), without the empty ones that even out the processes' shares.
        margins = (rewards[:, 0] - rewards[:, 1])[is_scored.flatten(1).any(1)]
        self.margins.append(margins.detach())
        chosen = [-likelihoods[:, 0].sum(), -reference[:, 0].sum(), is_scored[:, 0].sum()]
        self.chosen_sums.append(torch.stack(chosen).detach())
        return -F.logsigmoid(margins).sum() / max(1, len(margins))

    def validation_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        return self.training_step(batch)

    test_step = validation_step

    def log_rewards(self, prefix: str) -> None:
        """Log the means over all batches since it was last called, in all processes."""
        margins = torch.cat(self.margins)
        sums = torch.stack([margins.sum(), (margins > 0).sum(), margins.new_tensor(len(margins))])
        sums = torch.cat([sums, torch.stack(self.chosen_sums).sum(0)])
        self.margins = []
        self.chosen_sums = []
        totals = self.trainer.strategy.reduce(sums, reduce_op="sum")
        margin, right, pairs, nats, initial_nats, tokens = totals
        means = {
            "reward_margin": margin / pairs,
            "reward_accuracy": right / pairs,
            # A model can rank every pair right, and have forgotten how to write either answer.
            "chosen_loss": nats / tokens,
            "initial_chosen_loss": initial_nats / tokens,
        }
        for name, mean in means.items():
            is_shown = bool(prefix) and name.startswith("reward")
            self.log(prefix + name, mean, prog_bar=is_shown, sync_dist=True, batch_size=1)

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        self.log_rewards("")

    def on_validation_epoch_end(self) -> None:
        self.log_rewards("val_")

    def on_test_epoch_end(self) -> None:
        self.log_rewards("test_")

    # The reference, for which no second model is held

    def reference(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Return (pairs, 2): the log-likelihoods under the first weights."""
        if self.hparams.get("lora_rank"):
            seams.require_addon("lora", "model.lora_rank")
            from steadygpt.addons.lora.adapters import adapters_off

            with adapters_off(self.network):
                return self._without_dropout(inputs, targets)
        keys = _digests(inputs, targets)
        if any(key and key not in self.references for key in keys):
            raise UserError(
                "This run has trained all its weights, so it knows their first scores only for its "
                "own pairs. Use the run's own data, or tune with model.lora_rank."
            )
        scores = [self.references.get(key, [0.0, 0.0]) for key in keys]
        return torch.tensor(scores, device=inputs.device)

    @torch.no_grad()
    def _without_dropout(self, inputs: Tensor, targets: Tensor) -> Tensor:
        was_training = self.network.training
        self.network.eval()
        scores = self.log_likelihoods(inputs, targets)
        self.network.train(was_training)
        return scores

    def on_fit_start(self) -> None:
        """Once for a run, while its weights are the reference."""
        if self.hparams.get("lora_rank") or self.references:
            return
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        plugin = self.trainer.precision_plugin
        for part in ("train", "val", "test"):
            precision = plugin.train_step_context if part == "train" else plugin.val_step_context
            pairs = data.text.scoring_windows(part)
            for batch in DataLoader(pairs, data.batch_size, sampler=ScoringSampler(pairs)):
                inputs, targets = (half.to(self.device) for half in batch)
                with precision():
                    scores = self._without_dropout(inputs, targets).tolist()
                self.references.update(zip(_digests(inputs, targets), scores, strict=True))
        if self.trainer.world_size > 1:
            shares: list[Any] = [None] * self.trainer.world_size
            torch.distributed.all_gather_object(shares, self.references)
            self.references = {key: scores for share in shares for key, scores in share.items()}

    on_validation_start = on_test_start = on_fit_start

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["references"] = self.references

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.references = checkpoint.get("references", {})


def _digests(inputs: Tensor, targets: Tensor) -> list[str]:
    """The same for a pair however it is padded. An empty pair has an empty one."""
    digests = []
    for rows, scored in zip(inputs.tolist(), targets.tolist(), strict=True):
        ends = [
            max((n + 1 for n, target in enumerate(row) if target >= 0), default=0) for row in scored
        ]
        pair = [(rows[side][:end], scored[side][:end]) for side, end in enumerate(ends)]
        digests.append(hashlib.sha256(repr(pair).encode()).hexdigest()[:20] if any(ends) else "")
    return digests
