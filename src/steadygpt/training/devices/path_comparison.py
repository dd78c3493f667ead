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
SEED_PLACE = -5  # no step has this number, so the trial's draws are its own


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
        """Build the stand-in, set the tolerance, and run the batch through the `plain` paths.

        `validation_shape` is the batches' (batch, time), or None if they vary.
        """
        trainer = module.trainer
        self.device = trainer.strategy.root_device
        self.precision = trainer.precision_plugin
        self.network = self.precision.convert_module(_stand_in(module).to(self.device))

        # Where the run's batches vary in shape, one whole window stands for them.
        self.validation_shape = validation_shape or (1, module.hparams["context_length"])
        length = state_of(trainer).planned  # the run's steps and their batches
        self.train_batch_size = length.batch_size if length and validation_shape else 1

        dtype = compute_dtype(trainer.precision)
        if self.device.type == "cuda" and dtype == torch.float32:
            dtype = torch.float16  # CUDA may take TF32, which has the digits of fp16
        depth_factor = self.network.shape.n_layers ** (1 / 3)  # rounding adds up over the blocks
        self.tolerance = depth_factor * ROUNDING[dtype]
        self.expected = self._run_batch(plain)

    def faults(self, wanted: FastPaths) -> dict[str, str]:
        """Return the reason for each of the wanted paths that fails or gives other numbers."""
        if not self._fault_of(wanted):  # first all at once, as they will run, which usually passes
            return {}
        # Add them one at a time, each to the earlier ones that have passed.
        faults: dict[str, str] = {}
        for count, name in enumerate(wanted.taken, 1):
            paths = wanted.only(wanted.taken[:count]).without(faults)
            fault = self._fault_of(paths)
            if fault:
                faults[name] = fault
        return faults

    def _fault_of(self, paths: FastPaths) -> str | None:
        """Say how these paths differ from the plain ones, or return None if only by rounding."""
        try:
            outcome = self._run_batch(paths)
        except Exception as error:  # a kernel or its compiler may raise anything
            return f"it {describe_failure(error)}"

        # A loss is a sum over many tokens, whose errors cancel, so it gets a tenth of the room.
        plain_losses, plain_gradients = self.expected
        loss_gap = float(((outcome.losses - plain_losses) / plain_losses).abs().max())
        if not loss_gap <= self.tolerance / 10:  # written so that NaN fails too
            return f"its loss is off by {100 * loss_gap:.2g}%"

        norms = {name: float(gradient.norm()) for name, gradient in plain_gradients.items()}
        least_norm = 1e-3 * max(norms.values(), default=0)  # a smaller one may be all rounding
        for name, plain_gradient in plain_gradients.items():
            norm = max(norms[name], least_norm)
            error_norm = float((outcome.gradients[name] - plain_gradient).norm())
            if not error_norm <= self.tolerance * norm:
                return f"its gradient of {name} is off by {100 * error_norm / (norm or 1):.3g}%"
        return None

    def _run_batch(self, paths: FastPaths) -> _Outcome:
        """Take one training batch and one validation batch through these paths."""
        network = self.network
        if paths.compiled:
            torch.compiler.reset()  # it keeps only a few versions of a function, and then gives up
        paths.apply(network, self.validation_shape)

        paths.begin_step(network)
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
        """Compute the loss of a batch of random tokens, which are the same in each call."""
        reseed(self.device, SEED_PLACE)
        _, length = self.validation_shape
        vocab_size = network.shape.vocab_size
        tokens, targets = torch.randint(vocab_size, (2, batch_size, length), device="cpu")
        targets[:, 1::7] = PADDING  # some are not scored, as in chats
        with self.precision.forward_context():
            return network.loss(tokens.to(self.device), targets.to(self.device))


def _stand_in(module: Any) -> GPT:
    """Build a network that runs the same code as the module's, and can be changed freely."""
    reseed(CPU, SEED_PLACE)
    if is_stock(module.network):  # its blocks are all alike, so one is enough
        with torch.device("cpu"):
            network = GPT(replace(module.network.shape, n_layers=1))
        for addon in seams.addons_with(ChangesNetwork):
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
    """Give the network weights at which every part counts.

    An output projection or an adapter that starts at zero would hide a wrong attention.
    """
    adapters = adapter_names(network)
    for name, weight in network.named_parameters():
        noise = torch.randn(weight.shape, device="cpu").to(weight.device)
        if name in adapters:
            weight.data.add_(noise, alpha=0.02)
        elif weight.ndim > 1:  # a matrix, scaled so that it keeps the size of its input
            fan_in = weight[0].numel()
            weight.data.copy_(noise * fan_in**-0.5)
        else:  # a norm's scale, or a bias
            weight.data.add_(noise, alpha=0.1)
