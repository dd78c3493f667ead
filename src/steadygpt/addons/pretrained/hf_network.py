"""transformers' own model, as a network that trains, scores and generates like our GPT.

To save memory, the model is run without its last layer, the head. That gives the features, from
which the logits are then computed for a few tokens at a time.

A `Family` holds such a model's config and main sizes. An adapter is LoRA's trained addition to a
frozen layer. A trial runs the model on a few tokens, to find out how it is put together.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from steadygpt.addons.pretrained import hf_models
from steadygpt.errors import UserError
from steadygpt.model.architecture import rows_of_logits
from steadygpt.model.family import Family, FamilyNetwork
from steadygpt.model.kernels import Linear
from steadygpt.model.kernels.head_loss import head_loss
from steadygpt.model.probe import evaluating
from steadygpt.model.protocol import before_padding, list_parts

# The names under which a model returns its cache, and takes it back.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_TRIED_TOKENS = 4
_FAINT_LOGIT = 2.0**-10  # so small that a soft cap leaves it unchanged
_HUGE_LOGIT = 2.0**40  # so large that a soft cap turns it into the cap's own value


@dataclass(frozen=True)
class Head:
    """A model's last layer, with the scaling and the soft cap that follow it."""

    layer: nn.Module
    scale: float = 1.0
    cap: float | None = None

    @property
    def weight(self) -> Any:
        """The layer's weight. It is None for `nn.Identity`, which passes logits through."""
        return getattr(self.layer, "weight", None)

    def __call__(self, features: Tensor) -> Tensor:
        return self.finish(self.layer(features))

    def finish(self, scores: Tensor) -> Tensor:
        """Turn the layer's output into logits: scale it, then cap it by cap * tanh(x / cap)."""
        logits = scores if self.scale == 1 else scores * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap

    def loss(self, features: Tensor, targets: Tensor) -> Tensor:
        """Sum the cross-entropy of features (n, width), without holding all the logits at once."""
        # The fused `head_loss` reads only the weight, so it would miss a bias, a soft cap or LoRA.
        is_plain = type(self.layer) is Linear and self.layer.bias is None and self.cap is None
        if is_plain:
            return head_loss(features * self.scale, self.weight, targets)
        # On a CPU, drop the ignored targets. On a GPU, a boolean index would force a slow sync.
        if features.is_cpu:
            is_scored = targets >= 0
            features = features[is_scored]
            targets = targets[is_scored]
        if self.weight is None:  # the layer is `nn.Identity`, so the features are the logits
            return self._summed_loss(features, targets)
        # Each slice's logits are dropped, and computed again in the backward pass.
        vocab_size = len(self.weight)
        rows_per_slice = rows_of_logits(vocab_size, features.is_cpu)
        slices = zip(features.split(rows_per_slice), targets.split(rows_per_slice), strict=True)
        losses = [
            checkpoint(self._summed_loss, slice_features, slice_targets, use_reentrant=False)
            for slice_features, slice_targets in slices
        ]
        return torch.stack(losses).sum()

    def _summed_loss(self, features: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(self(features).float(), targets, reduction="sum")


@dataclass
class _Cache:
    """What a model has kept of the tokens that it has read."""

    length: int = 0
    inputs: dict[str, Any] = field(default_factory=dict)  # like `past_key_values`, for next time


class TransformersNetwork(FamilyNetwork):
    """Any causal language model of transformers, which is in `model`."""

    def __init__(self, family: Family) -> None:
        """Build the model with all-zero weights, and measure how it scales and caps its logits."""
        super().__init__()
        self.shape = family  # the config and the main sizes
        self.seed = int(torch.randint(2**62, (), device="cpu"))  # to initialize LoRA's weights
        self.model = hf_models.blank_model(family)
        for layer in self.model.modules():
            if type(layer) is nn.Linear:  # a subclass would lose its own `forward`
                layer.__class__ = Linear  # the same layer, with quicker products on a CPU
        text_config = self.model.config.get_text_config()
        if text_config is not self.model.config:  # it is multimodal
            # Text never reaches the parts for images and sound, so they are frozen.
            self.model.requires_grad_(False)
            self.model.base_model.get_decoder().requires_grad_(True)
            self.head_layer.requires_grad_(True)
        # A mixture of experts may add a loss that balances the experts' load. This is its weight.
        self.balancing_share = 0.0
        if hasattr(text_config, "output_router_logits"):
            self.balancing_share = getattr(text_config, "router_aux_loss_coef", 0.0)
        # As in transformers, `loss` includes it only if the config asks for it.
        self._asks_for_balancing = getattr(text_config, "output_router_logits", False)
        with hf_models.refusing_failure(f"The {family.name} model"):
            self._head = self._measured_head()
        # List the layers as built, to detect later whether the user has added or replaced any.
        self.stock_parts = list_parts(self)

    # Its parts

    @property
    def blocks(self) -> list[nn.Module]:
        return hf_models.blocks_of(self.model)

    @property
    def token_embedding(self) -> nn.Module:
        return self.model.get_input_embeddings()

    @property
    def head_layer(self) -> nn.Module:
        return self.model.get_output_embeddings()

    @property
    def head(self) -> Head:
        """The function from `features` to logits: the last layer, with its scale and soft cap.

        It is the identity if the model does more than that to its logits, or if the last layer has
        been replaced. The model then runs whole, and `features` returns the logits themselves.
        """
        # `_head` was measured when the model was built, and is None if the model does more.
        if self._head and self._head.layer is self.head_layer:
            return self._head
        return Head(nn.Identity())

    def linear_layers(self) -> list[nn.Module]:
        """List the blocks' linear layers to which LoRA can add an adapter.

        LoRA adds to what a layer's `forward` returns. So run the model once, and leave out a layer
        that is never called because its parent reads the weight directly (as in Mamba), or that
        does not return a plain output tensor (like some mixture-of-experts routers).
        """
        outputs = self._outputs_by_layer()  # has no entry for a layer that was not called
        layers: list[nn.Module] = []
        for parent in nn.ModuleList(self.blocks).modules():
            for name, layer in parent.named_children():
                if not isinstance(layer, nn.Linear | Conv1D):
                    continue
                # A parent that did not run, like an expert that got no token, cannot be checked.
                # Its layers are assumed to be usable.
                is_untested = parent not in outputs
                is_usable = is_untested or _returns_all_features(layer, outputs.get(layer))
                # Mamba (the parent with an `A_log`) calls `out_proj` on a CPU, so it looks usable.
                # But its GPU kernel reads the weight directly, and PEFT refuses the layer.
                is_mamba_output = name == "out_proj" and hasattr(parent, "A_log")
                if is_usable and not is_mamba_output:
                    layers.append(layer)
        return layers

    def checkpoint_activations(self) -> None:
        """Recompute each block in the backward pass, in place of keeping what it computed."""
        if not self.model.supports_gradient_checkpointing:
            raise UserError(
                f"transformers cannot recompute the blocks of a {self.shape.name} model. "
                "Leave model.activation_checkpointing out."
            )
        self.model.activation_checkpointing_enable()

    # Computing

    def forward(self, tokens: Tensor) -> Tensor:
        """Turn tokens (batch, time) into logits (batch, time, vocab)."""
        return self._run(tokens).logits

    def features(self, tokens: Tensor) -> Tensor:
        """Turn tokens (batch, time) into what `head` reads (batch, time, width)."""
        features, _ = self._run_up_to_head(tokens)
        return features

    def loss(self, tokens: Tensor, targets: Tensor) -> Tensor:
        """Sum the cross-entropy. A mixture of experts adds its load-balancing loss in training."""
        adds_balancing_loss = self._asks_for_balancing and self.balancing_share and self.training
        if not adds_balancing_loss:
            return self.head.loss(self.features(tokens).flatten(0, 1), targets.flatten())
        with self.balancing(before_padding(targets)) as balancing_losses:
            features = self.features(tokens)
        summed_loss = self.head.loss(features.flatten(0, 1), targets.flatten())
        # The balancing loss is a mean, so multiply it by the number of tokens to make it a sum too.
        return summed_loss + sum(balancing_losses) * (targets >= 0).sum()

    @contextmanager
    def balancing(self, is_text: Tensor) -> Iterator[list[Tensor]]:
        """Collect the experts' weighted balancing loss from each pass inside the `with` block.

        Only the tokens that `is_text` (batch, time) marks count in the experts' load.
        """
        losses: list[Tensor] = []

        def ask_for_loss(model: nn.Module, args: Any, inputs: dict[str, Any]) -> Any:
            return args, inputs | {"attention_mask": is_text.long(), "output_router_logits": True}

        def keep_loss(model: nn.Module, args: Any, output: Any) -> None:
            if getattr(output, "aux_loss", None) is not None:  # None if no layer has experts
                losses.append(self.balancing_share * output.aux_loss)

        with (
            self.model.register_forward_pre_hook(ask_for_loss, with_kwargs=True),
            self.model.register_forward_hook(keep_loss),
        ):
            yield losses

    def new_caches(self) -> list[Any]:
        """Return a list of one empty cache, which holds the state of the whole model."""
        return [_Cache()]

    def next_logits(self, tokens: Tensor, caches: list[Any]) -> Tensor:
        """Read `tokens` after the cached ones, and return the last logits (batch, vocab_size)."""
        cache = caches[0]
        inputs = dict(cache.inputs)
        new_length = cache.length + tokens.size(1)
        # Without positions, some families would count from 0 again, despite the cache.
        if "position_ids" in signature(self.model.forward).parameters:
            positions = torch.arange(cache.length, new_length, device=tokens.device)
            inputs["position_ids"] = positions.expand_as(tokens)
        # Quiet, or transformers' warnings would be printed amid the generated text. Eager, or a
        # compiled block would be compiled anew for each layer's cache.
        with hf_models.quiet(), torch.compiler.set_stance("force_eager"):
            features, output = self._run_up_to_head(tokens, use_cache=True, **inputs)
        # The model returns its updated cache under the name by which the next call takes it.
        cache.inputs = {name: value for name, value in output.items() if name in _CACHE_NAMES}
        cache.length = new_length
        return self.head(features[:, -1])

    def _run(self, tokens: Tensor, use_cache: bool = False, **inputs: Any) -> Any:
        return self.model(input_ids=tokens, use_cache=use_cache, return_dict=True, **inputs)

    def _run_up_to_head(self, tokens: Tensor, **inputs: Any) -> tuple[Tensor, Any]:
        """Run the model without its head. Return the features, and the model's other outputs.

        transformers' models cannot stop before their head. So for this pass, the head is replaced
        by a function that captures its input: those are the features.
        """
        if self.head.weight is None:  # no head could be split off, so the features are the logits
            output = self._run(tokens, **inputs)
            return output.logits, output
        taken = []

        def take_features(features: Tensor) -> Tensor:
            """Keep the head's input. Return dummy logits for one position, which cost little."""
            taken.append(features)
            return features.new_zeros(len(features), 1, self.shape.vocab_size)

        with _replacing_forward(self.head_layer, take_features):
            output = self._run(tokens, **inputs)
        return taken[0], output

    # Trials on a few tokens. What they find does not depend on the weights.

    def _trial_tokens(self) -> Tensor:
        return torch.ones(1, _TRIED_TOKENS, dtype=torch.int64, device=self.model.device)

    @torch.no_grad()
    def _measured_head(self) -> Head | None:
        """Measure the scale and the soft cap that the model applies after its last layer.

        Patch that layer to return known scores, and compare the model's final logits with them.
        Return None unless logits = cap * tanh(scale * scores / cap), or just scale * scores.
        """
        scores = torch.linspace(-100, 100, _TRIED_TOKENS * self.shape.vocab_size, device="cpu")
        scores = scores.view(1, _TRIED_TOKENS, -1)
        scores[0, 0, 0] = _FAINT_LOGIT  # too small for a cap to change, so it shows the scale
        scores[0, 0, 1] = _HUGE_LOGIT  # comes out as the cap, if there is one
        with evaluating(self), _replacing_forward(self.head_layer, lambda _: scores.clone()):
            logits = self(self._trial_tokens())
        if logits.shape != scores.shape:  # the model drops or adds logits
            return None

        scale = float(logits[0, 0, 0]) / _FAINT_LOGIT
        huge_as_returned = float(logits[0, 0, 1])
        huge_if_uncapped = scale * _HUGE_LOGIT
        is_capped = 0 < huge_as_returned < huge_if_uncapped / 2  # far lower than rounding explains
        head = Head(self.head_layer, scale, cap=huge_as_returned if is_capped else None)

        # Check this scale and cap against all the other scores.
        is_exact = scale > 0 and torch.allclose(head.finish(scores), logits, rtol=1e-6, atol=1e-6)
        return head if is_exact else None

    @torch.no_grad()
    def _outputs_by_layer(self) -> dict[nn.Module, Any]:
        """Run the model on a few tokens, and return the output of each layer that was called."""
        outputs: dict[nn.Module, Any] = {}

        def record_output(layer: nn.Module, inputs: Any, output: Any) -> None:
            outputs[layer] = output

        # Each layer gets a hook for this one pass. Leaving the stack removes them all.
        with ExitStack() as hooks, hf_models.quiet_and_offline(), evaluating(self):
            for layer in self.model.modules():
                hooks.enter_context(layer.register_forward_hook(record_output))
            self(self._trial_tokens())
        return outputs


def _returns_all_features(layer: nn.Linear | Conv1D, output: Any) -> bool:
    """Tell whether a linear layer returned one tensor with all its output features.

    LoRA adds a tensor of that width to the layer's output, so only such a layer can be adapted.
    `output` is what the layer returned in a test pass, or None if the layer was never called.
    """
    if not isinstance(output, Tensor):  # the layer was not called, or returned e.g. a tuple
        return False
    # transformers' `Conv1D` is a linear layer too, and calls its number of output features `nf`.
    out_features = layer.out_features if isinstance(layer, nn.Linear) else layer.nf
    return output.size(-1) == out_features


@contextmanager
def _replacing_forward(layer: nn.Module, forward: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Have a layer run `forward` in place of its own, inside the `with` block."""
    layer.forward = forward
    try:
        yield
    finally:
        del layer.forward  # which uncovers the method of its class
