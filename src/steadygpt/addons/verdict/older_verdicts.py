"""Reading the verdict of an earlier release, which held guesses beside its measurements."""

from typing import Any


def in_current_form(stored: dict[str, Any]) -> dict[str, Any]:
    """Upgrade the verdict in a `run.json` to the current format.

    An earlier release stored some values without measuring them. They become None: not measured.
    """
    is_current = "checked_bytes" in stored
    if is_current:
        return stored
    verdict = dict(stored)
    verdict["left_out"] = dict(stored.get("left_out", {}))
    verdict["checked_best"] = stored.get("sampled_is_best", True)
    verdict["next_step"] = ""  # its advice did not follow from a measurement

    # That release wrote false and 0 also for a base that it had not checked.
    verdict["base_recites"] = stored.get("base_recites") or None
    verdict["seen_by_base"] = stored.get("seen_by_base") or None

    # It looked for memorized text in only a few generated samples, so finding none proves nothing.
    if stored.get("recited_share") == 0:
        verdict["recited_share"] = None
        verdict["left_out"]["recitation"] = "an earlier release only sampled this model"
    if stored.get("initial_margin"):  # an estimate's margin of error
        verdict["initial_bits_per_byte"] = None
        verdict["left_out"]["initial"] = "an earlier release only estimated it"
    return verdict
