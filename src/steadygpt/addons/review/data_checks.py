"""Checks on the text, and on how much of it there is for the model."""

import math

from steadygpt.addons.review.plan import Finding, Plan
from steadygpt.data.card import OVERLAP_WARNING
from steadygpt.support.display import brief

IDEAL_RATIO = 20
FAIR_RATIOS = (15, 35)  # "roughly 20 to 25": the loss is flat around its best
SMALLEST_FITTED_MODEL = 400e6
REPEATS_WORTH = 15.39
CHEAP_EPOCHS = 4
FEWEST_USES_OF_A_TOKEN = 10


def data(plan: Plan, finding: Finding) -> None:
    if not plan.sources:
        finding.unstated("sources")
    elif len(plan.sources) == 1:
        finding.ok(f"One source: {next(iter(plan.sources))}.")
    elif None in plan.sources.values():
        finding.unstated("each source's share")
    else:
        total = sum(share or 0 for share in plan.sources.values()) or 1
        mix = (f"{name} {(share or 0) / total:.0%}" for name, share in plan.sources.items())
        finding.ok(f"The mix is {', '.join(mix)}.")


def dedup(plan: Plan, finding: Finding) -> None:
    if plan.documents == 1:
        finding.ok("It is one document, so there is none to remove.")
    else:
        finding.unstated(*plan.missing("dedup", "quality_filter"))
        if plan.dedup is False:
            finding.warn("Duplicates are not removed.", "Remove them: data.dedup near.")
        if plan.quality_filter is False:
            finding.warn("Nothing is filtered for quality.", "Filter, as with data.min_chars.")
        if plan.dedup and plan.quality_filter:
            finding.ok("Duplicates are removed, and documents are filtered.")
    if plan.val_overlap is None:
        return finding.unstated("val_overlap")
    leak = f"{plan.val_overlap:.1%} of the validation text is also in the training text."
    if plan.val_overlap > OVERLAP_WARNING:
        return finding.warn(leak, "Hold out other text, or the validation loss flatters the model.")
    return finding.ok(leak)


def tokenizer(plan: Plan, finding: Finding) -> None:
    if not (plan.vocab_size and plan.emb_dim and plan.parameters):
        return finding.unstated(*plan.missing("vocab_size", "emb_dim", "parameters"))
    matrix, copies = plan.vocab_size * plan.emb_dim, 1 if plan.tie_weights else 2
    share = copies * matrix / plan.parameters
    computing = max(plan.parameters - (copies - 1) * matrix, matrix)
    finding.show(f"{copies} x {plan.vocab_size:,} x {plan.emb_dim:,} = {brief(copies * matrix)}")
    text = (
        f"A vocabulary of {plan.vocab_size:,} takes {share:.0%} of the parameters and about "
        f"{matrix / computing:.0%} of the FLOPs."
    )
    if plan.context_length and plan.bytes_per_token:
        window = plan.context_length * plan.bytes_per_token
        product = f"{plan.context_length:,} x {plan.bytes_per_token:.2f}"
        finding.show(f"context: {product} = {window:,.0f} bytes")
    if plan.init_from:
        return finding.ok(f"{text} It comes with the model.")
    smaller = "Use bpe with a lower data.bpe_vocab_size, or more text and a larger model."
    problems = ["The embeddings are most of the model."] if share > 0.5 else []
    if corpus := plan.unique_tokens or plan.tokens:
        uses = corpus / plan.vocab_size
        finding.show(f"uses of a token: {brief(corpus)} / {plan.vocab_size:,} = {brief(uses)}")
        if uses < FEWEST_USES_OF_A_TOKEN:
            problems.append(f"The text uses a token only {uses:.2g} times on average.")
    if plan.unseen_tokens is not None:
        finding.show(f"{plan.unseen_tokens:,} tokens are never seen in training")
        if share * plan.unseen_tokens / plan.vocab_size > 0.1:
            problems.append(f"{plan.unseen_tokens:,} tokens never occur in it.")
    return finding.warn(" ".join([text, *problems]), smaller) if problems else finding.ok(text)


def effective_tokens(tokens: float, unique: float) -> float:
    """What `tokens` are worth in fresh ones, if they go round `unique` again and again."""
    repeats = max(0.0, tokens / unique - 1)
    return min(tokens, unique) * (1 + REPEATS_WORTH * (1 - math.exp(-repeats / REPEATS_WORTH)))


def tokens_per_parameter(plan: Plan, finding: Finding) -> None:
    if not (plan.parameters and plan.tokens):
        return finding.unstated(*plan.missing("parameters", "tokens"))
    epochs = plan.tokens / (plan.unique_tokens or plan.tokens)
    worth = effective_tokens(plan.tokens, plan.unique_tokens or plan.tokens)
    ratio = worth / plan.parameters
    if epochs > 1:
        finding.show(
            f"{brief(plan.tokens)} tokens in {epochs:.3g} epochs are worth {brief(worth)} fresh "
            f"ones: U (1 + {REPEATS_WORTH} (1 - exp(-R / {REPEATS_WORTH}))), for R repeats of U"
        )
    finding.show(f"{brief(worth)} tokens / {brief(plan.parameters)} parameters = {ratio:.3g}")
    if plan.init_from:
        return finding.ok("The rule is for training from scratch, and this is fine-tuning.")
    text = f"{ratio:{',.1f' if ratio >= 1 else '.2g'}} tokens for each parameter"
    fitting, needed = brief(worth / IDEAL_RATIO), brief(IDEAL_RATIO * plan.parameters)
    if ratio < FAIR_RATIOS[0]:
        finding.warn(
            f"{text} is too few, against about 20 to 25.",
            f"Train on {needed} fresh tokens, or use a model of about {fitting} parameters.",
        )
    elif ratio > FAIR_RATIOS[1]:
        finding.warn(
            f"{text} is more than the 20 to 25 that make the most of the compute.",
            f"These tokens suit {fitting} parameters, though a smaller model is cheaper to serve.",
        )
    elif epochs > CHEAP_EPOCHS:
        finding.warn(
            f"{text}, but from {epochs:.3g} epochs.",
            "Epochs after the fourth teach little. Add text.",
        )
    else:
        finding.ok(f"{text} is near the best of 20 to 25.")
    if min(plan.parameters, worth / IDEAL_RATIO) < SMALLEST_FITTED_MODEL:
        finding.show("below 400M parameters the rule is extrapolated")
    return None


def from_scratch(plan: Plan, finding: Finding) -> None:
    if plan.init_from:
        finding.ok(f"It fine-tunes {plan.init_from}.")
    else:
        finding.add(
            "unstated",
            "Nothing says why fine-tuning an existing model would not serve.",
            "Try model.init_from, which needs far less text and compute, or give the reason.",
        )
