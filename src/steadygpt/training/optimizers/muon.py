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
from steadygpt.training.distributed import full_tensor, is_sharded
from steadygpt.training.distributed.cutting import shard_like

# modded-nanogpt's quintic: each round multiplies a singular value s by a + b s^2 + c s^4.
A = 3.4445
B = -4.7750
C = 2.0315
ROUNDS = 5
NEURON_BETA = 0.95  # the decay rate of NorMuon's running mean
GRAM_FROM_WIDTH = 1.5  # columns for each row, from which the Gram form takes fewer operations
# These guard against dividing by zero: by a norm, and by a squared norm.
NORM_EPSILON = 1e-12
SQUARE_EPSILON = 1e-20


def _with_unit_norm(x: Tensor) -> Tensor:
    """Scale each matrix to norm 1. Its singular values are then at most 1, as the rounds need."""
    return x / (torch.linalg.matrix_norm(x, keepdim=True) + NORM_EPSILON)


def orthogonalize(x: Tensor) -> Tensor:
    """Bring the singular values of each wide matrix in x (count, rows, columns) near to one.

    This is the Newton-Schulz iteration. With G = x @ x.T, a round is x <- (A I + B G + C G^2) @ x.
    """
    x = _with_unit_norm(x)
    for _ in range(ROUNDS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=B, alpha=C)  # B gram + C gram^2
        x = torch.baddbmm(x, polynomial, x, beta=A)  # A x + polynomial @ x
    return x


def orthogonalize_by_gram(x: Tensor) -> Tensor:
    """Compute what `orthogonalize` does, with the rounds done on the small square x @ x.T.

    A round is x <- F @ x, where the symmetric factor F depends only on the Gram matrix G = x @ x.T.
    The next G is therefore F @ G @ F. So all the factors can be multiplied together first, and the
    wide x is multiplied only once. This form needs fp32.
    """
    x = _with_unit_norm(x)
    gram = x @ x.mT  # (count, rows, rows)
    factor = _quintic_factor(gram)
    product = factor
    for _ in range(ROUNDS - 1):
        gram = factor @ gram @ factor  # the Gram matrix of x after the rounds so far
        factor = _quintic_factor(gram)
        product = factor @ product
    return product @ x


def _quintic_factor(gram: Tensor) -> Tensor:
    """Compute A I + B gram + C gram^2, by which one Newton-Schulz round multiplies the matrix."""
    factor = torch.baddbmm(gram, gram, gram, beta=B, alpha=C)  # B gram + C gram^2
    factor.diagonal(dim1=1, dim2=2).add_(A)  # + A I
    return factor


def _orthogonalize_same_shape(matrices: list[Tensor], bf16: bool) -> list[Tensor]:
    """Orthogonalize matrices of one shape, or of its transpose, in one batch."""
    # Tall matrices are transposed on the way in and out, since `orthogonalize` takes wide ones.
    are_tall = [x.size(0) > x.size(1) for x in matrices]
    wide = [x.T if is_tall else x for x, is_tall in zip(matrices, are_tall, strict=True)]
    batch = torch.stack(wide)  # (count, rows, columns)
    _, rows, columns = batch.shape
    wants_bf16 = batch.is_cuda or bf16  # `bf16` asks for it on other devices too
    if wants_bf16 and has_bf16(batch.device):
        batch = orthogonalize(batch.bfloat16())
    elif columns > GRAM_FROM_WIDTH * rows:  # so wide that the Gram form is cheaper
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
    """Return the factor on a matrix's update: sqrt(rows / columns) if it is tall, and else 1.

    An orthogonal matrix has rows of norm 1 if it is wide, but shorter rows if it is tall. The
    factor makes up for that, so that each output moves as far whatever the shape.
    """
    rows_per_column = matrix.size(0) / matrix.size(1)
    return max(1.0, rows_per_column) ** 0.5


def _normalize_neurons(update: Tensor, mean_square: Tensor) -> Tensor:
    """Do NorMuon's step: even out the norms of an update's rows, and keep its total norm.

    `update` is (rows, columns), with a row for each neuron. `mean_square` (rows, 1) is the running
    mean of each row's squared norm, and is updated in place.
    """
    row_norms = torch.linalg.vector_norm(update, dim=1, keepdim=True, dtype=torch.float32)
    row_squares = row_norms.square()
    # mean_square <- beta * mean_square + (1 - beta) * row_squares
    mean_square.lerp_(row_squares.type_as(mean_square), 1 - NEURON_BETA)
    row_scales = mean_square.add(SQUARE_EPSILON).rsqrt()  # 1 / sqrt(mean_square)

    # One more factor brings the whole update back to the norm that it had.
    squared_norm_before = row_squares.sum()
    squared_norm_after = (row_squares * row_scales**2).sum().add(SQUARE_EPSILON)
    correction = (squared_norm_before / squared_norm_after).sqrt()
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
        if is_sharded(params[0]):
            # Under FSDP each update is gathered in full. One weight at a time saves memory.
            for p in params:
                self._update_together([p], group)
        else:
            self._update_together(params, group)

    def _init_muon_state(self, p: Tensor, group: dict[str, Any]) -> None:
        """Zero a weight's momentum, and with `neuron_norm` each row's running mean square."""
        self.state[p]["momentum"] = torch.zeros_like(p)
        if group["neuron_norm"]:
            # A convolution has a row for each output. Any other weight is (..., rows, columns).
            rows_shape = p.shape[:1] if group.get("convolution") else p.shape[:-1]
            zeros = full_tensor(p).new_zeros(*rows_shape, 1)
            self.state[p]["mean_square"] = shard_like(p, zeros)  # under FSDP, split as `p` is

    def _update_together(self, params: list[Any], group: dict[str, Any]) -> None:
        """Take a Muon step for these weights, with their matrices orthogonalized in batches.

        One weight may hold several matrices, like a stack of experts.
        """
        matrices: list[Tensor] = []
        matrix_counts = []  # how many of `matrices` belong to each weight
        for p in params:
            parts = self._direction(p, group)
            matrices += parts
            matrix_counts.append(len(parts))
        updates = iter(_orthogonalize_all(matrices, group.get("bf16", False)))
        for p, count in zip(params, matrix_counts, strict=True):
            updates_of_weight = [next(updates) for _ in range(count)]
            self._apply_update(p, updates_of_weight, group)

    def _direction(self, p: Tensor, group: dict[str, Any]) -> Sequence[Tensor]:
        """Update a weight's momentum, and return Nesterov's direction, cut into its matrices.

        Each matrix is orthogonalized separately. A stack of experts gives a matrix for each expert,
        and a group's `split_rows` lists the heights at which to cut a fused weight.
        """
        assert p.grad is not None
        beta = group["momentum"]
        momentum = self.state[p]["momentum"]
        momentum.lerp_(p.grad, 1 - beta)  # beta * momentum + (1 - beta) * grad
        # Nesterov's direction: beta * momentum + (1 - beta) * grad, with the updated momentum.
        direction = full_tensor(p.grad.lerp(momentum, beta))
        if group.get("convolution"):
            return [direction.flatten(1)]  # (outputs, all else)
        all_rows = direction.flatten(0, -2)  # a stack's matrices, one above the other
        matrix_heights = group["split_rows"] or p.size(-2)  # a list, or one height for them all
        return all_rows.split(matrix_heights)

    def _apply_update(self, p: Tensor, parts: list[Tensor], group: dict[str, Any]) -> None:
        """Decay a weight, and subtract the update that its orthogonalized matrices make up.

        `parts` are those matrices, each (rows, columns). Joined by rows, they cover the weight.
        """
        if group["neuron_norm"]:  # NorMuon, which evens out the norms of the rows
            parts = self._with_even_rows(p, parts)
        # `_shape_scale` enlarges the update of a tall matrix, whose rows come out shorter.
        if len(parts) == 1:  # scaling the rate instead saves a pass over the matrix
            update = parts[0]
            rate = group["lr"] * _shape_scale(update)
        else:
            update = torch.cat([part * _shape_scale(part) for part in parts])
            rate = group["lr"]
        p.mul_(1 - group["lr"] * group["weight_decay"])
        p.add_(shard_like(p, update.reshape(p.shape)), alpha=-rate)

    def _with_even_rows(self, p: Tensor, parts: list[Tensor]) -> list[Tensor]:
        """Even out the row norms in each matrix of an update (NorMuon), and store the new state."""
        stored = self.state[p]["mean_square"]  # a running mean of each row's squared norm
        mean_square = full_tensor(stored)  # `stored` itself, or under FSDP a gathered copy
        # `_normalize_neurons` updates `mean_square` in place, through a view of each matrix's rows.
        matrix_heights = [len(part) for part in parts]
        views = mean_square.view(-1, 1).split(matrix_heights)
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
