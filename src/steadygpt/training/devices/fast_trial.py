"""The trial before training: one batch goes through the fast paths and through the plain ones.

It runs on a stand-in for the network, so the run's weights and gradients are never touched.
"""

from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from steadygpt import seams
from steadygpt.model.adapter_layers import adapter_names
from steadygpt.model.gpt import GPT
from steadygpt.model.protocol import is_stock
from steadygpt.seams.networks import ChangesNetwork
from steadygpt.support.devices import wait_for
from steadygpt.training import distributed
from steadygpt.training.devices.fast_paths import FastPaths, available
from steadygpt.training.devices.hardware import compute_dtype
from steadygpt.training.resume.seeding import keeping_random_state, reseed
from steadygpt.training.state import state_of
from steadygpt.training.text.on_disk import batch_size_of, text_of

# How far two right kernels may differ in a weight's gradient, relative to its norm. A loss is a
# sum over many tokens, so it gets a tenth of that. TF32 has the digits of fp16.
ROUNDING = {torch.bfloat16: 0.04, torch.float16: 0.01, torch.float32: 1e-4, torch.float64: 1e-9}

Outcome = tuple[Tensor, dict[str, Tensor]]  # the training and validation loss, and the gradients


def proved_paths(module: Any, compiled: bool) -> FastPaths:
    """Those that the device has and that agree with the plain ones, in every process."""
    trainer, plain = module.trainer, FastPaths(compiled)
    has_one_shape = validation_shape(trainer) is not None
    wanted = available(module.network, trainer, compiled, module.hparams["fast_gpu"], has_one_shape)
    if not module.fuses_loss:
        wanted = replace(wanted, one_pass_loss=False)
    faults: dict[str, str] = {}
    # The host's lead changes when a number is read, and not what it is.
    if untried := [name for name in wanted.taken if name != "host_ahead"]:
        with keeping_random_state(trainer.strategy.root_device):
            try:
                faults = _Trial(module, plain).faults(wanted.only(untried))
            except Exception as error:  # like a changed GPT that fits only once it is sharded
                faults = dict.fromkeys(untried, f"the plain path {describe_failure(error)}")
        if compiled:
            torch.compiler.reset()
    ranks = distributed.gather((wanted.taken, faults))
    for name in {name for taken, _ in ranks for name in taken}:
        if not all(name in taken for taken, _ in ranks):
            faults[name] = "not every process has it"
    for _, found in ranks:
        faults = faults | found
    return wanted.without(faults)


def validation_shape(trainer: Trainer) -> tuple[int, int] | None:
    """None where batches may vary in shape."""
    text = text_of(trainer)
    if not text or text.card.has_examples:
        return None
    return batch_size_of(trainer), text.context_length


class _Trial:
    """At the run's own sizes, since a kernel may be wrong for some lengths alone."""

    def __init__(self, module: Any, plain: FastPaths) -> None:
        trainer = module.trainer
        self.device, self.precision = trainer.strategy.root_device, trainer.precision_plugin
        self.network = self.precision.convert_module(_stand_in(module).to(self.device))
        length, shape = state_of(trainer).planned, validation_shape(trainer)
        self.shape = shape or (1, module.hparams["context_length"])
        self.windows = length.batch_size if length and shape else 1
        dtype = compute_dtype(trainer.precision)
        has_tf32 = self.device.type == "cuda" and dtype == torch.float32
        depth = self.network.shape.n_layers ** (1 / 3)  # rounding adds up from block to block
        self.rounding = depth * ROUNDING[torch.float16 if has_tf32 else dtype]
        self.expected = self._outcome(plain)

    def faults(self, wanted: FastPaths) -> dict[str, str]:
        """All at once, as they will run. If that fails, they are added one at a time."""
        found: dict[str, str] = {}
        if self._fault(wanted):
            for count, name in enumerate(wanted.taken, 1):
                if fault := self._fault(wanted.only(wanted.taken[:count]).without(found)):
                    found[name] = fault
        return found

    def _fault(self, paths: FastPaths) -> str | None:
        try:
            losses, gradients = self._outcome(paths)
        except Exception as error:  # a kernel or its compiler may raise anything
            return f"it {describe_failure(error)}"
        plain_losses, plain_gradients = self.expected
        gap = float(((losses - plain_losses) / plain_losses).abs().max())
        if not gap <= self.rounding / 10:  # written so that NaN fails too
            return f"its loss is off by {100 * gap:.2g}%"
        norms = {name: float(each.norm()) for name, each in plain_gradients.items()}
        least = 1e-3 * max(norms.values(), default=0)  # a smaller gradient may be all rounding
        for name, plain in plain_gradients.items():
            error_norm = float((gradients[name] - plain).norm())
            if not error_norm <= self.rounding * (norm := max(norms[name], least)):
                return f"its gradient of {name} is off by {100 * error_norm / (norm or 1):.3g}%"
        return None

    def _outcome(self, paths: FastPaths) -> Outcome:
        network = self.network
        if paths.compiled:
            torch.compiler.reset()  # it keeps only a few versions of a function, and then gives up
        paths.apply(network, self.shape)
        paths.begin_step(network)
        try:
            training = self._loss(network.train(), self.windows)
            weights = {
                name: each for name, each in network.named_parameters() if each.requires_grad
            }
            gradients = torch.autograd.grad(training, [*weights.values()], materialize_grads=True)
        finally:
            paths.end_step(network)
        with torch.no_grad():
            validation = self._loss(network.eval(), self.shape[0])
        wait_for(self.device)  # a GPU reports its errors late
        named = {name: each.float() for name, each in zip(weights, gradients, strict=True)}
        return torch.stack([training.detach(), validation]), named

    def _loss(self, network: GPT, windows: int) -> Tensor:
        reseed(self.device, -5)
        size = 2, windows, self.shape[1]
        tokens, targets = torch.randint(network.shape.vocab_size, size, device="cpu")
        targets[:, 1::7] = -100  # as in chats
        with self.precision.forward_context():
            return network.loss(tokens.to(self.device), targets.to(self.device))


def _stand_in(module: Any) -> GPT:
    """One block stands for all of a stock GPT's. Only a copy can stand for a changed GPT."""
    reseed(torch.device("cpu"), -5)
    if is_stock(module.network):
        with torch.device("cpu"):
            network = GPT(replace(module.network.shape, n_layers=1))
        for addon in seams.addons_with(ChangesNetwork):
            addon.change_network(network, module.hparams)
        network.head.estimated_loss = None  # which draws at random
    else:
        network = deepcopy(module.network)
    # Each attention kernel draws its own dropout masks.
    network.shape = replace(network.shape, dropout=0.0)
    for layer in network.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
        elif isinstance(getattr(layer, "dropout", None), float):
            vars(layer)["dropout"] = 0.0
    # Weights at which every part counts. A zero output projection or adapter would hide attention.
    adapters = adapter_names(network)
    for name, weight in network.named_parameters():
        noise = torch.randn(weight.shape, device="cpu").to(weight.device)
        if weight.ndim > 1 and name not in adapters:
            weight.data.copy_(noise * weight[0].numel() ** -0.5)
        else:
            weight.data.add_(noise, alpha=0.02 if name in adapters else 0.1)
    return network


def describe_failure(error: Exception) -> str:
    """Say in a few words what was raised, to follow "it"."""
    first_line = str(error).strip().partition("\n")[0][:120].rstrip(".")
    return f"raised {type(error).__name__}: {first_line}"
