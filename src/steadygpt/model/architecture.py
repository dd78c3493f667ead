"""The settings that fix a network's shape, and the sizes that follow from them."""

import math
from dataclasses import dataclass

from steadygpt.errors import UserError
from steadygpt.settings import NetworkSettings
from steadygpt.support.limits import check_limits

# The keys of `rope_scaling`, as transformers names them. It is Llama 3's way to a longer context.
ROPE_SCALING = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")

_MLP_WIDTH_MULTIPLE = 32  # SwiGLU's default width is rounded up to a multiple of this


@dataclass(frozen=True)
class Architecture(NetworkSettings):
    """All that is needed to build a `GPT`."""

    vocab_size: int
    context_length: int

    def __post_init__(self) -> None:
        """Refuse settings that do not fit together."""
        super().__post_init__()
        check_limits("model.", {"vocab_size": self.vocab_size})
        # Only Qwen3's layout lets the heads' total width differ from the embedding's.
        has_free_head_size = self.head_dim and self.qk_norm
        if self.emb_dim % self.n_heads and not has_free_head_size:
            raise UserError(
                f"model.n_heads ({self.n_heads}) does not divide model.emb_dim ({self.emb_dim}). "
                f"Set model.n_heads to one of {_list_divisors(self.emb_dim)}."
            )
        if self.modern:
            self._check_modern()
            self._check_rope_scaling()
        else:
            self._check_gpt2()

    def _check_gpt2(self) -> None:
        """Refuse, for GPT-2, the settings that only the Llama-like "modern" architecture has."""
        shares_kv_heads = self.kv_heads != self.n_heads
        if self.qk_norm or self.head_dim or self.rope_scaling or shares_kv_heads:
            modern_settings = ("qk_norm", "head_dim", "rope_scaling", "n_kv_heads")
            name = next(name for name in modern_settings if getattr(self, name))
            raise UserError(
                f"GPT-2 has no model.{name}. Leave it out, or set model.architecture to modern."
            )

    def _check_modern(self) -> None:
        """Refuse attention settings that break grouped-query attention, RoPE or every export."""
        if self.n_heads % self.kv_heads:
            raise UserError(
                f"model.n_kv_heads ({self.kv_heads}) does not divide model.n_heads "
                f"({self.n_heads}). Set model.n_kv_heads to one of {_list_divisors(self.n_heads)}."
            )
        if self.head_size % 2:
            raise UserError(
                f"RoPE rotates pairs of numbers, and a head has {self.head_size}. "
                "Make model.emb_dim / model.n_heads, or model.head_dim, an even number."
            )
        if self.qkv_bias and self.qk_norm:
            raise UserError(
                "No format has both model.qkv_bias, as in Qwen2, and model.qk_norm, as in Qwen3. "
                "Set one of them to false."
            )

    def _check_rope_scaling(self) -> None:
        """Refuse a `rope_scaling` that has the wrong keys, or values that make no sense."""
        scaling = self.rope_scaling
        if not scaling:
            return
        is_valid = (
            scaling.keys() == set(ROPE_SCALING)
            and min(scaling.values()) > 0
            and scaling["low_freq_factor"] < scaling["high_freq_factor"]
        )
        if not is_valid:
            raise UserError(
                f"model.rope_scaling is {scaling}. Give it {', '.join(ROPE_SCALING)}, each above "
                "0, and the low factor below the high one."
            )

    @property
    def modern(self) -> bool:
        return self.architecture == "modern"

    @property
    def head_size(self) -> int:
        return self.head_dim or self.emb_dim // self.n_heads

    @property
    def kv_heads(self) -> int:
        return self.n_kv_heads or self.n_heads

    @property
    def qkv_rows(self) -> list[int]:
        """How many rows of the joint projection make the queries, the keys and the values."""
        return [heads * self.head_size for heads in (self.n_heads, self.kv_heads, self.kv_heads)]

    @property
    def hidden_dim(self) -> int:
        """The MLP's width."""
        if self.mlp_dim:
            return self.mlp_dim
        if self.modern:
            # GPT-2's MLP has 2 matrices of width 4 * emb_dim. SwiGLU has 3, so a width of
            # 8/3 * emb_dim gives it the same number of weights.
            exact_width = 8 * self.emb_dim / 3
            return _MLP_WIDTH_MULTIPLE * math.ceil(exact_width / _MLP_WIDTH_MULTIPLE)
        return 4 * self.emb_dim

    @property
    def block_weights(self) -> int:
        """The number of weights in one block's matrices."""
        # Each of these matrices has `emb_dim` as one of its two sizes.
        query_and_output_weights = 2 * self.emb_dim * self.n_heads * self.head_size
        key_and_value_weights = 2 * self.emb_dim * self.kv_heads * self.head_size
        mlp_matrices = 3 if self.modern else 2  # SwiGLU also has a gate
        mlp_weights = mlp_matrices * self.emb_dim * self.hidden_dim
        return query_and_output_weights + key_and_value_weights + mlp_weights

    @property
    def matrix_weights(self) -> int:
        """The number of weights in the blocks, the token embedding and the head: nearly all."""
        embedding_weights = self.vocab_size * self.emb_dim
        head_weights = 0 if self.tie_weights else embedding_weights
        return self.n_layers * self.block_weights + embedding_weights + head_weights

    def positions_for(self, window: int) -> int:
        """Return the network's context length, if it is to train on sequences of `window` tokens.

        The `modern` architecture's rotary positions have no weights, so they can grow. GPT-2's
        learned ones cannot.
        """
        return max(self.context_length, window) if self.modern else self.context_length

    def training_flops_per_token(self, context_length: int) -> int:
        """Count a token's FLOPs, forward and backward, as in PaLM (arXiv 2204.02311, app. B)."""
        flops_per_multiply_add = 6  # 2 in the forward pass, and 4 in the backward pass
        # A token meets each weight of the blocks and the head once. The embedding is a lookup.
        head_weights = self.emb_dim * self.vocab_size
        weight_multiply_adds = self.n_layers * self.block_weights + head_weights
        # Attention has two products over the context: queries @ keys, and scores @ values.
        attention_width = self.n_heads * self.head_size
        attention_multiply_adds = 2 * self.n_layers * attention_width * context_length
        return flops_per_multiply_add * (weight_multiply_adds + attention_multiply_adds)


def rows_of_logits(vocab_size: int, on_cpu: bool) -> int:
    """Return how many tokens' logits the fused loss computes at a time, one row for each token.

    The fused loss saves memory by never holding the logits of a whole batch.
    """
    # Each slice of rows reads the whole head and its gradient, so very small slices are slow.
    fewest_rows = 256
    if not on_cpu:
        return max(fewest_rows, 2**28 // vocab_size)  # enough to keep a GPU busy
    # Few enough for a CPU's last cache. A CPU builds a kernel for each shape, and a sampled softmax
    # has another vocabulary in each step, so the rows are a power of two.
    fitting_rows = max(fewest_rows, 2**22 // vocab_size)
    return 2 ** int(math.log2(fitting_rows))


def _list_divisors(number: int) -> str:
    """List the divisors up to 64, for a message: "1, 2, 3, 6" for 6."""
    return ", ".join(str(n) for n in range(1, min(number, 64) + 1) if number % n == 0)
