"""The trial before training: one batch goes through the fast paths and through the plain ones.

It runs on a stand-in for the network, so the run's weights and gradients are never touched.

A fast path is a quicker way to compute the same numbers, like another attention kernel.
"""

from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from steadygpt import seams
from steadygpt.data.tokens.windows import PADDING
from steadygpt.errors import describe_failure
from steadygpt.model.adapter_layers import adapter_names
from steadygpt.model.gpt import GPT
from steadygpt.model.protocol import is_stock
from steadygpt.seams.networks import ChangesNetwork
from steadygpt.support.devices import CPU, wait_for
from steadygpt.training.devices.fast_paths import FastPaths
from steadygpt.training.devices.hardware import compute_dtype
from steadygpt.training.resume.seeding import reseed
from steadygpt.training.state import state_of

# How far two right kernels may differ in a weight's gradient, relative to its norm.
ROUNDING = {torch.bfloat16: 0.04, torch.float16: 0.01, torch.float32: 1e-4, torch.float64: 1e-9}
TRIAL_SEED_KEY = -5  # mixed into the run's seed in place of a step's number, which is never < 0
# A gradient with less than this share of the largest gradient's norm may be nothing but rounding.
NEGLIGIBLE_NORM_SHARE = 1e-3
UNSCORED_TARGET_SPACING = 7
ADAPTER_NOISE_STD = 0.02
VECTOR_NOISE_STD = 0.1


class _Outcome(NamedTuple):
    """What one batch gave."""

    losses: Tensor  # (2,): in training and in validation
    gradients: dict[str, Tensor]  # by the weight's name


class PathComparison:
    """What the plain paths give for one batch, against which fast paths are held.

    The batch has the run's own sizes, since a kernel may be wrong for some lengths alone.
    """

    def __init__(
        self, module: Any, plain: FastPaths, validation_shape: tuple[int, int] | None
    ) -> None:
        """Compute the reference loss and gradients on a test network, and set the tolerance.

        `plain` has the speed optimizations off. `validation_shape` is the validation batches'
        (batch, time), or None if they vary.
        """
        trainer = module.trainer
        self.device = trainer.strategy.root_device
        self.precision = trainer.precision_plugin
        self.network = self.precision.convert_module(_stand_in(module).to(self.device))

        # If the run's batches vary in shape, the trial takes a single sequence of full length.
        self.validation_shape = validation_shape or (1, module.hparams["context_length"])
        run_plan = state_of(trainer).planned  # None if the run has not been planned
        self.train_batch_size = run_plan.batch_size if run_plan and validation_shape else 1

        dtype = compute_dtype(trainer.precision)
        if self.device.type == "cuda" and dtype == torch.float32:
            dtype = torch.float16  # CUDA may take TF32, which has the digits of fp16
        depth_factor = self.network.shape.n_layers ** (1 / 3)  # rounding adds up over the blocks
        self.tolerance = depth_factor * ROUNDING[dtype]
        self.expected = self._run_batch(plain)

    def faults(self, wanted: FastPaths) -> dict[str, str]:
        """Find the speed optimizations in `wanted` that fail or change the numbers, and say how."""
        if self._fault_of(wanted) is None:  # the usual case: together they give the right numbers
            return {}
        # To find the culprits, try each one that is on, together with those that have passed.
        faults: dict[str, str] = {}
        passed: list[str] = []
        for name in wanted.taken:
            fault = self._fault_of(wanted.only([*passed, name]))
            if fault:
                faults[name] = fault
            else:
                passed.append(name)
        return faults

    def _fault_of(self, paths: FastPaths) -> str | None:
        """Say how these optimizations change the results, or return None if only by rounding."""
        try:
            outcome = self._run_batch(paths)
        except Exception as error:  # a kernel or its compiler may raise anything
            return f"it {describe_failure(error)}"

        return self._loss_fault(outcome.losses) or self._gradient_fault(outcome.gradients)

    def _loss_fault(self, losses: Tensor) -> str | None:
        """Say how far the losses are from the plain paths', or return None if within rounding."""
        plain_losses = self.expected.losses
        relative_errors = (losses - plain_losses) / plain_losses
        worst_error = float(relative_errors.abs().max())
        # A loss sums over many tokens, whose rounding errors cancel, so its tolerance is tighter.
        loss_tolerance = self.tolerance / 10
        if worst_error <= loss_tolerance:  # false for NaN
            return None
        return f"its loss is off by {100 * worst_error:.2g}%"

    def _gradient_fault(self, gradients: dict[str, Tensor]) -> str | None:
        """Describe the first gradient that differs from the plain paths' by more than rounding."""
        plain_gradients = self.expected.gradients
        norms = {name: float(gradient.norm()) for name, gradient in plain_gradients.items()}
        # Each error is relative to its gradient's norm. A tiny gradient may be all rounding, so
        # that norm has a floor.
        norm_floor = NEGLIGIBLE_NORM_SHARE * max(norms.values(), default=0)
        for name, plain_gradient in plain_gradients.items():
            reference_norm = max(norms[name], norm_floor)
            error_norm = float((gradients[name] - plain_gradient).norm())
            is_close = error_norm <= self.tolerance * reference_norm  # false for NaN
            if not is_close:
                error_percent = 100 * error_norm / (reference_norm or 1)
                return f"its gradient of {name} is off by {error_percent:.3g}%"
        return None

    def _run_batch(self, paths: FastPaths) -> _Outcome:
        """Run one training and one validation batch, with the speed optimizations in `paths`."""
        network = self.network
        if paths.compiled:
            # Clear the earlier trials' code, since torch stops compiling after a few versions.
            torch.compiler.reset()
        paths.apply(network, self.validation_shape)

        paths.begin_step(network)  # may cache casts of the weights, until `end_step`
        try:
            train_loss = self._loss(network.train(), self.train_batch_size)
            weights = {
                name: weight for name, weight in network.named_parameters() if weight.requires_grad
            }
            gradients = torch.autograd.grad(train_loss, [*weights.values()], materialize_grads=True)
        finally:
            paths.end_step(network)

        val_batch_size, _ = self.validation_shape
        with torch.no_grad():
            val_loss = self._loss(network.eval(), val_batch_size)
        wait_for(self.device)  # a GPU reports its errors late
        return _Outcome(
            losses=torch.stack([train_loss.detach(), val_loss]),
            gradients={name: grad.float() for name, grad in zip(weights, gradients, strict=True)},
        )

    def _loss(self, network: GPT, batch_size: int) -> Tensor:
        """Compute the loss of `batch_size` random sequences, which are the same in each call."""
        reseed(self.device, TRIAL_SEED_KEY)
        _, length = self.validation_shape
        vocab_size = network.shape.vocab_size
        # Two tensors of (batch, time), drawn in one call.
        tokens, targets = torch.randint(vocab_size, (2, batch_size, length), device="cpu")
        targets[:, 1::UNSCORED_TARGET_SPACING] = PADDING  # chats have unscored targets too
        with self.precision.forward_context():
            return network.loss(tokens.to(self.device), targets.to(self.device))


def _stand_in(module: Any) -> GPT:
    """Build a network to test kernels on: the same code as the module's, with random weights."""
    reseed(CPU, TRIAL_SEED_KEY)
    if is_stock(module.network):  # our unmodified GPT: its blocks are alike, so one is enough
        with torch.device("cpu"):
            network = GPT(replace(module.network.shape, n_layers=1))
        for addon in seams.addons_with(ChangesNetwork):  # make the same changes as in the real one
            addon.change_network(network, module.hparams)
        network.head.estimated_loss = None  # a sampled softmax would give another loss each time
    else:
        network = deepcopy(module.network)
    _turn_off_dropout(network)
    _randomize_weights(network)
    return network


def _turn_off_dropout(network: GPT) -> None:
    """Set every dropout rate to zero, since each attention kernel would draw its own masks."""
    network.shape = replace(network.shape, dropout=0.0)
    for layer in network.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
        elif isinstance(getattr(layer, "dropout", None), float):
            vars(layer)["dropout"] = 0.0  # a rate that is kept as a number, as attention's is


def _randomize_weights(network: GPT) -> None:
    """Fill the weights with random values, so that every layer affects the loss.

    An output projection or an adapter that starts at zero would hide a wrong attention.
    """
    adapters = adapter_names(network)
    for name, weight in network.named_parameters():
        noise = torch.randn(weight.shape, device="cpu").to(weight.device)
        if name in adapters:  # a LoRA matrix, which only needs to be moved off zero
            weight.data.add_(noise, alpha=ADAPTER_NOISE_STD)
        elif weight.ndim > 1:  # a matrix, scaled so that it keeps the size of its input
            fan_in = weight[0].numel()
            weight.data.copy_(noise * fan_in**-0.5)
        else:  # a norm's scale, or a bias
            weight.data.add_(noise, alpha=VECTOR_NOISE_STD)
