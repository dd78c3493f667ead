"""The largest value of each size that a user can type. All lie well above real use."""

from collections.abc import Mapping

from steadygpt.errors import UserError

# For what `settings.py` does not declare, by the last name. docs/settings.md lists them all.
LIMITS = {
    "vocab_size": 2_097_152,
    "accumulate_grad_batches": 1_048_576,
    "devices": 1_024,
    "devices_per_node": 1_024,
    "num_nodes": 65_536,
    "num_samples": 10_000,
    "max_new_tokens": 1_000_000_000,
    "max_epochs": 1_000_000_000,
}
ANY_OTHER = 10**15  # the limit of any other whole number
MOST_DIGITS = 300  # of any number, which a float can just hold
_EXEMPT = ("seed", "split_seed", "seed_everything", "unique_tokens")


def check_limits(
    group: str, settings: Mapping[str, object], limits: Mapping[str, int] = LIMITS
) -> None:
    """Refuse a whole number over its limit, as a slip of the keyboard would give.

    `limits` is keyed by the last part of a setting's dotted name. `group`, like "model." or "--",
    goes before that name in the message. Seeds and the stated size of a corpus are exempt.
    """
    for key, value in settings.items():
        name = key.rpartition(".")[2]
        limit = limits.get(name, ANY_OTHER)
        if name == "devices" and str(value).isdecimal():  # Lightning takes it as text too
            value = int(str(value))
        if isinstance(value, int) and value > limit and name not in _EXEMPT:
            shown = f"{value:,}" if value < 10**30 else "enormous"  # keeps the message short
            raise UserError(f"{group}{key} is {shown}, over the limit of {limit:,}. Lower it.")
