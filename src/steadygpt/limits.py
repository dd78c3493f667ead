"""The largest value of each size that a user can type. All lie well above real use."""

from collections.abc import Mapping

from steadygpt.errors import UserError

# By a setting's last name, so that one limit holds in every command. docs/data.md lists them.
LIMITS = {
    "n_layers": 1_000,
    **dict.fromkeys(("n_heads", "n_kv_heads", "head_dim", "lora_rank"), 4_096),
    "emb_dim": 131_072,
    "mlp_dim": 1_048_576,
    **dict.fromkeys(("bpe_vocab_size", "vocab_size"), 2_097_152),
    **dict.fromkeys(("context_length", "max_context_length"), 16_777_216),
    **dict.fromkeys(("batch_size", "accumulate_grad_batches", "window"), 1_048_576),
    **dict.fromkeys(("global_batch_size", "stride"), 1_073_741_824),
    **dict.fromkeys(("num_workers", "devices", "devices_per_node"), 1_024),
    "num_nodes": 65_536,
    "num_samples": 10_000,
    "max_new_tokens": 1_000_000_000,
    "max_epochs": 1_000_000_000,
}
ANY_OTHER = 10**15  # whole number
MOST_DIGITS = 300  # of any number, which a float can just hold
_NOT_SIZES = ("seed", "split_seed", "seed_everything", "unique_tokens")


def check_limits(group: str, settings: Mapping[str, object]) -> None:
    for key, value in settings.items():
        name = key.rpartition(".")[2]
        limit = LIMITS.get(name, ANY_OTHER)
        if name == "devices" and str(value).isdecimal():  # Lightning takes it as text too
            value = int(str(value))
        if isinstance(value, int) and value > limit and name not in _NOT_SIZES:
            shown = f"{value:,}" if value < 10**30 else "enormous"
            raise UserError(f"{group}{key} is {shown}, over the limit of {limit:,}. Lower it.")
