"""Muon for a network's hidden matrices and AdamW for the rest, as one optimizer.

Muon (Keller Jordan, modded-nanogpt) replaces a matrix's momentum by a nearly orthogonal matrix, so
that every direction learns at the same pace. Lightning's clipping, schedules and resume all need a
single optimizer; joining the two is nanochat's idea. NorMuon (Li et al., arXiv 2510.05491) then
evens out the update's rows, so that every neuron learns at the same pace too.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from steadygpt.support.devices import has_bf16
from steadygpt.training.distributed import full_tensor, is_sharded, shard_like

# modded-nanogpt's quintic: each round multiplies a singular value s by a + b s^2 + c s^4.
A, B, C = 3.4445, -4.7750, 2.0315
ROUNDS = 5
NEURON_BETA = 0.95  # the decay rate of NorMuon's running mean


def orthogonalize(x: Tensor) -> Tensor:
    """Bring the singular values of each wide matrix in x (count, rows, columns) near to one."""
    x = x / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-12)
    for _ in range(ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=B, alpha=C), x, beta=A)
    return x


def orthogonalize_by_gram(x: Tensor) -> Tensor:
    """The same result with the rounds done on the small square x @ x.T. It needs fp32."""
    x = x / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-12)
    gram = x @ x.mT
    product = factor = _quintic_factor(gram)
    for _ in range(ROUNDS - 1):
        gram = factor @ gram @ factor
        factor = _quintic_factor(gram)
        product = factor @ product
    return product @ x


def _quintic_factor(gram: Tensor) -> Tensor:
    factor = torch.baddbmm(gram, gram, gram, beta=B, alpha=C)
    factor.diagonal(dim1=1, dim2=2).add_(A)
    return factor


def _orthogonalize_alike(matrices: list[Tensor], bf16: bool) -> list[Tensor]:
    """Matrices of one shape, or of its transpose, in one batch."""
    tall = [x.size(0) > x.size(1) for x in matrices]
    batch = torch.stack([x.T if turn else x for x, turn in zip(matrices, tall, strict=True)])
    if (batch.is_cuda or bf16) and has_bf16(batch.device):
        batch = orthogonalize(batch.bfloat16())
    elif batch.size(2) > 1.5 * batch.size(1):  # from here on, the Gram form takes fewer operations
        batch = orthogonalize_by_gram(batch.float())
    else:
        batch = orthogonalize(batch.float())
    return [x.T if turn else x for x, turn in zip(batch, tall, strict=True)]


def _orthogonalize_all(matrices: list[Tensor], bf16: bool) -> list[Tensor]:
    by_shape = defaultdict(list)
    for index, matrix in enumerate(matrices):
        by_shape[min(matrix.shape), max(matrix.shape)].append(index)
    done: dict[int, Tensor] = {}
    for indices in by_shape.values():
        alike = _orthogonalize_alike([matrices[i] for i in indices], bf16)
        done.update(zip(indices, alike, strict=True))
    return [done[index] for index in range(len(matrices))]


def _stretch(matrix: Tensor) -> float:
    """A tall matrix has more outputs to move, and gets a longer step to move each alike."""
    return max(1.0, matrix.size(0) / matrix.size(1)) ** 0.5


def _normalize_neurons(update: Tensor, mean_square: Tensor) -> Tensor:
    """Divide each row by its running size, and keep the size of the whole.

    `mean_square` (rows, 1) is updated in place.
    """
    squares = torch.linalg.vector_norm(update, dim=1, keepdim=True, dtype=torch.float32).square()
    scale = mean_square.lerp_(squares.type_as(mean_square), 1 - NEURON_BETA).add(1e-20).rsqrt()
    return update * (scale * (squares.sum() / (squares * scale**2).sum().add(1e-20)).sqrt())


class MuonAdamW(torch.optim.Optimizer):
    """Groups with `muon=True` take Muon steps; the others take torch's AdamW steps.

    A Muon group with `neuron_norm` takes NorMuon's steps. With `split_rows`, each of its matrices
    is several matrices of those heights, one above the other, which are orthogonalized apart.

    A weight (..., rows, columns) is a stack of matrices, like a layer's experts. In a group with
    `convolution`, a weight (outputs, inputs, ...) is one matrix, with a row for each output.
    A GPU orthogonalizes in bf16, and a CPU does in a group with `bf16`.
    """

    def __init__(
        self,
        params: Iterable[dict[str, Any]],
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        momentum: float = 0.9,
        fused: bool = False,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "momentum": momentum, "fused": fused}
        defaults |= {"muon": False, "neuron_norm": False, "split_rows": None}
        super().__init__(params, defaults | {"weight_decay": 0.0, "eps": 1e-8})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            params = [p for p in group["params"] if p.grad is not None]
            if params:
                (self._muon_step if group["muon"] else self._adamw_step)(params, group)
        return loss

    def _muon_step(self, params: list[Any], group: dict[str, Any]) -> None:
        for p in params:
            if not self.state[p]:
                self.state[p]["momentum"] = torch.zeros_like(p)
                if group["neuron_norm"]:
                    rows = p.shape[:1] if group.get("convolution") else p.shape[:-1]
                    self.state[p]["mean_square"] = shard_like(p, full_tensor(p).new_zeros(*rows, 1))
        # Under FSDP, one matrix at a time is gathered, in every process.
        for batch in [[p] for p in params] if is_sharded(params[0]) else [params]:
            directions = [self._direction(p, group) for p in batch]
            matrices = [part for parts in directions for part in parts]
            updates = iter(_orthogonalize_all(matrices, group.get("bf16", False)))
            for p, parts in zip(batch, directions, strict=True):
                self._apply(p, [next(updates) for _ in parts], group)

    def _direction(self, p: Tensor, group: dict[str, Any]) -> Sequence[Tensor]:
        """Nesterov's momentum, as the matrices that are orthogonalized."""
        assert p.grad is not None
        momentum = self.state[p]["momentum"].lerp_(p.grad, 1 - group["momentum"])
        direction = full_tensor(p.grad.lerp(momentum, group["momentum"]))
        if group.get("convolution"):
            return [direction.flatten(1)]
        return direction.flatten(0, -2).split(group["split_rows"] or p.size(-2))

    def _apply(self, p: Tensor, parts: list[Tensor], group: dict[str, Any]) -> None:
        if group["neuron_norm"]:
            mean_square = full_tensor(stored := self.state[p]["mean_square"])
            rows = mean_square.view(-1, 1).split([len(part) for part in parts])
            parts = [_normalize_neurons(*pair) for pair in zip(parts, rows, strict=True)]
            if is_sharded(p):
                stored.copy_(shard_like(p, mean_square))
        if len(parts) == 1:
            update, rate = parts[0], group["lr"] * _stretch(parts[0])
        else:
            update, rate = torch.cat([part * _stretch(part) for part in parts]), group["lr"]
        p.mul_(1 - group["lr"] * group["weight_decay"])
        p.add_(shard_like(p, update.reshape(p.shape)), alpha=-rate)

    def _adamw_step(self, params: list[Any], group: dict[str, Any]) -> None:
        for p in params:
            if not self.state[p]:
                self.state[p].update(
                    step=torch.zeros((), device=p.device if group["fused"] else "cpu"),
                    exp_avg=torch.zeros_like(p),
                    exp_avg_sq=torch.zeros_like(p),
                )
        adamw(
            params,
            [p.grad for p in params],
            [self.state[p]["exp_avg"] for p in params],
            [self.state[p]["exp_avg_sq"] for p in params],
            [],
            [self.state[p]["step"] for p in params],
            fused=group["fused"],
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )
