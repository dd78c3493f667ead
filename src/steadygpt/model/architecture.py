"""The settings that fix a network's shape, and the sizes that follow from them."""

from dataclasses import dataclass

from steadygpt.errors import UserError
from steadygpt.settings import NetworkSettings
from steadygpt.support.limits import check_limits

# Llama 3's way to stretch RoPE, by transformers' names.
ROPE_SCALING = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


@dataclass(frozen=True)
class Architecture(NetworkSettings):
    """All that is needed to build a `GPT`."""

    vocab_size: int
    context_length: int

    def __post_init__(self) -> None:
        super().__post_init__()
        check_limits("model.", {"vocab_size": self.vocab_size})
        if self.emb_dim % self.n_heads and not (self.head_dim and self.qk_norm):
            raise UserError(
                f"model.n_heads ({self.n_heads}) does not divide model.emb_dim ({self.emb_dim}). "
                f"Set model.n_heads to one of {_divisors(self.emb_dim)}."
            )
        if self.modern:
            self._check_modern()
        elif self.qk_norm or self.head_dim or self.rope_scaling or self.kv_heads != self.n_heads:
            names = ("qk_norm", "head_dim", "rope_scaling", "n_kv_heads")
            name = next(name for name in names if getattr(self, name))
            raise UserError(
                f"GPT-2 has no model.{name}. Leave it out, or set model.architecture to modern."
            )

    def _check_modern(self) -> None:
        if self.n_heads % self.kv_heads:
            raise UserError(
                f"model.n_kv_heads ({self.kv_heads}) does not divide model.n_heads "
                f"({self.n_heads}). Set model.n_kv_heads to one of {_divisors(self.n_heads)}."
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
        if (scaling := self.rope_scaling) and not (
            scaling.keys() == {*ROPE_SCALING}
            and min(scaling.values()) > 0
            and scaling["low_freq_factor"] < scaling["high_freq_factor"]
        ):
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
        return [heads * self.head_size for heads in (self.n_heads, self.kv_heads, self.kv_heads)]

    @property
    def hidden_dim(self) -> int:
        """The MLP's width. SwiGLU has three matrices, so 8/3 matches GELU's two at 4."""
        if self.mlp_dim:
            return self.mlp_dim
        return -(-self.emb_dim // 12) * 32 if self.modern else 4 * self.emb_dim

    @property
    def block_weights(self) -> int:
        """The numbers in one block's matrices."""
        attention = 2 * (self.n_heads + self.kv_heads) * self.head_size
        return self.emb_dim * (attention + (3 if self.modern else 2) * self.hidden_dim)

    @property
    def matrix_weights(self) -> int:
        """Those of the blocks, the token embedding and the head, which are nearly all."""
        tables = 1 if self.tie_weights else 2
        return self.n_layers * self.block_weights + tables * self.vocab_size * self.emb_dim

    def positions_for(self, window: int) -> int:
        """For training on with such windows. Rotary positions have no weights, so they may grow."""
        return max(self.context_length, window) if self.modern else self.context_length

    def training_flops_per_token(self, context_length: int) -> int:
        """Forward and backward, counted as in PaLM (arXiv 2204.02311, appendix B)."""
        attention = 12 * self.n_layers * self.n_heads * self.head_size * context_length
        return 6 * (self.n_layers * self.block_weights + self.emb_dim * self.vocab_size) + attention


def rows_of_logits(vocab_size: int, on_cpu: bool) -> int:
    """How many the loss holds at once: few enough for a CPU's cache, and enough to fill a GPU.

    Each slice of rows reads the whole head and its gradient, which fewer than 256 would not repay.
    """
    return max(256, (2**19 if on_cpu else 2**28) // vocab_size)


def _divisors(number: int) -> str:
    return ", ".join(str(n) for n in range(1, min(number, 64) + 1) if number % n == 0)
