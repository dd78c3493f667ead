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
A = 3.4445
B = -4.7750
C = 2.0315
ROUNDS = 5
NEURON_BETA = 0.95  # the decay rate of NorMuon's running mean
GRAM_FROM_WIDTH = 1.5  # columns for each row, from which the Gram form takes fewer operations


def orthogonalize(x: Tensor) -> Tensor:
    """Bring the singular values of each wide matrix in x (count, rows, columns) near to one."""
    x = x / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-12)
    for _ in range(ROUNDS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=B, alpha=C)  # B gram + C gram^2
        x = torch.baddbmm(x, polynomial, x, beta=A)  # A x + polynomial @ x
    return x


def orthogonalize_by_gram(x: Tensor) -> Tensor:
    """Compute what `orthogonalize` does, with the rounds done on the small square x @ x.T.

    Each round multiplies x by a factor that follows from that square alone. So the factors are
    multiplied up first, and the wide x is touched only at the end. It needs fp32.
    """
    x = x / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-12)
    gram = x @ x.mT  # (count, rows, rows)
    factor = _quintic_factor(gram)
    product = factor
    for _ in range(ROUNDS - 1):
        gram = factor @ gram @ factor  # that of x after the rounds so far
        factor = _quintic_factor(gram)
        product = factor @ product
    return product @ x


def _quintic_factor(gram: Tensor) -> Tensor:
    """Compute A I + B gram + C gram^2, by which one round multiplies x."""
    factor = torch.baddbmm(gram, gram, gram, beta=B, alpha=C)
    factor.diagonal(dim1=1, dim2=2).add_(A)
    return factor


def _orthogonalize_same_shape(matrices: list[Tensor], bf16: bool) -> list[Tensor]:
    """Orthogonalize matrices of one shape, or of its transpose, in one batch."""
    # Tall matrices are transposed on the way in and out, since `orthogonalize` takes wide ones.
    are_tall = [x.size(0) > x.size(1) for x in matrices]
    wide = [x.T if is_tall else x for x, is_tall in zip(matrices, are_tall, strict=True)]
    batch = torch.stack(wide)  # (count, rows, columns)
    # Use bf16 where it is wanted and the device has it, or else the cheaper form in fp32.
    if (batch.is_cuda or bf16) and has_bf16(batch.device):
        batch = orthogonalize(batch.bfloat16())
    elif batch.size(2) > GRAM_FROM_WIDTH * batch.size(1):
        batch = orthogonalize_by_gram(batch.float())
    else:
        batch = orthogonalize(batch.float())
    return [x.T if is_tall else x for x, is_tall in zip(batch, are_tall, strict=True)]


def _orthogonalize_all(matrices: list[Tensor], bf16: bool) -> list[Tensor]:
    """Orthogonalize matrices of any shapes, in a batch for each shape, and keep their order."""
    indices_by_shape = defaultdict(list)
    for index, matrix in enumerate(matrices):
        wide_shape = (min(matrix.shape), max(matrix.shape))
        indices_by_shape[wide_shape].append(index)
    results: dict[int, Tensor] = {}
    for indices in indices_by_shape.values():
        orthogonal = _orthogonalize_same_shape([matrices[index] for index in indices], bf16)
        results.update(zip(indices, orthogonal, strict=True))
    return [results[index] for index in range(len(matrices))]


def _shape_scale(matrix: Tensor) -> float:
    """Return the factor on a matrix's step: above 1 for a tall one, with more outputs to move."""
    return max(1.0, matrix.size(0) / matrix.size(1)) ** 0.5


def _normalize_neurons(update: Tensor, mean_square: Tensor) -> Tensor:
    """Divide each row of an update by its running size, and keep the size of the whole.

    `update` is (rows, columns), and `mean_square` (rows, 1) is updated in place.
    """
    row_norms = torch.linalg.vector_norm(update, dim=1, keepdim=True, dtype=torch.float32)
    squares = row_norms.square()
    mean_square.lerp_(squares.type_as(mean_square), 1 - NEURON_BETA)
    row_scales = mean_square.add(1e-20).rsqrt()

    # One more factor brings the whole update back to the norm that it had.
    scaled_square = (squares * row_scales**2).sum().add(1e-20)
    correction = (squares.sum() / scaled_square).sqrt()
    return update * (row_scales * correction)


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
        defaults = {
            "lr": lr,
            "betas": betas,
            "momentum": momentum,
            "fused": fused,
            "muon": False,
            "neuron_norm": False,
            "split_rows": None,
            "weight_decay": 0.0,
            "eps": 1e-8,
        }
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, by the method of its group."""
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            params = [p for p in group["params"] if p.grad is not None]
            if not params:
                continue
            if group["muon"]:
                self._muon_step(params, group)
            else:
                self._adamw_step(params, group)
        return loss

    def _muon_step(self, params: list[Any], group: dict[str, Any]) -> None:
        """Move each of a group's weights along its orthogonalized momentum."""
        for p in params:
            if not self.state[p]:
                self._init_muon_state(p, group)
        if is_sharded(params[0]):  # under FSDP every process gathers the weight, so one at a time
            for p in params:
                self._update_together([p], group)
        else:
            self._update_together(params, group)

    def _init_muon_state(self, p: Tensor, group: dict[str, Any]) -> None:
        """Begin a weight's momentum at zero, and for NorMuon the running size of each row."""
        self.state[p]["momentum"] = torch.zeros_like(p)
        if group["neuron_norm"]:
            rows_shape = p.shape[:1] if group.get("convolution") else p.shape[:-1]
            zeros = full_tensor(p).new_zeros(*rows_shape, 1)
            self.state[p]["mean_square"] = shard_like(p, zeros)

    def _update_together(self, params: list[Any], group: dict[str, Any]) -> None:
        """Orthogonalize the matrices of all these weights at once, and give each its own back."""
        matrices: list[Tensor] = []
        matrix_counts = []  # of each weight
        for p in params:
            parts = self._direction(p, group)
            matrices += parts
            matrix_counts.append(len(parts))
        updates = iter(_orthogonalize_all(matrices, group.get("bf16", False)))
        for p, count in zip(params, matrix_counts, strict=True):
            self._apply_update(p, [next(updates) for _ in range(count)], group)

    def _direction(self, p: Tensor, group: dict[str, Any]) -> Sequence[Tensor]:
        """Update a weight's momentum, and return Nesterov's direction, cut into its matrices.

        The matrices are those that are orthogonalized apart: each of a stack, or of `split_rows`.
        """
        assert p.grad is not None
        momentum = self.state[p]["momentum"].lerp_(p.grad, 1 - group["momentum"])
        direction = full_tensor(p.grad.lerp(momentum, group["momentum"]))
        if group.get("convolution"):
            return [direction.flatten(1)]  # (outputs, all else)
        all_rows = direction.flatten(0, -2)  # a stack's matrices, one above the other
        return all_rows.split(group["split_rows"] or p.size(-2))

    def _apply_update(self, p: Tensor, parts: list[Tensor], group: dict[str, Any]) -> None:
        """Decay a weight, and subtract the update that its orthogonalized matrices make up."""
        if group["neuron_norm"]:
            parts = self._with_even_rows(p, parts)
        if len(parts) == 1:  # scaling the rate saves a pass over the matrix
            update = parts[0]
            rate = group["lr"] * _shape_scale(update)
        else:
            update = torch.cat([part * _shape_scale(part) for part in parts])
            rate = group["lr"]
        p.mul_(1 - group["lr"] * group["weight_decay"])
        p.add_(shard_like(p, update.reshape(p.shape)), alpha=-rate)

    def _with_even_rows(self, p: Tensor, parts: list[Tensor]) -> list[Tensor]:
        """Apply NorMuon to each matrix of a weight's update, and keep the rows' running sizes."""
        stored = self.state[p]["mean_square"]
        mean_square = full_tensor(stored)
        # Each matrix gets a view of its own rows' sizes, which `_normalize_neurons` updates.
        views = mean_square.view(-1, 1).split([len(part) for part in parts])
        parts = [_normalize_neurons(part, view) for part, view in zip(parts, views, strict=True)]
        if is_sharded(p):  # only the gathered copy has been updated
            stored.copy_(shard_like(p, mean_square))
        return parts

    def _adamw_step(self, params: list[Any], group: dict[str, Any]) -> None:
        """Take torch's own AdamW step, with the state that its optimizer would keep."""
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
            [],  # the maxima that only AMSGrad keeps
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
