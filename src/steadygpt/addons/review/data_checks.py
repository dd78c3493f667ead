"""Checks on the text, and on how much of it there is for the model.

A *plan* is what is known of a run before it starts, from a config or a plan file. A field of None
is not stated. A check reads the plan, and writes its result and its calculation into a `Finding`.
"""

import math

from steadygpt.addons.review.finding import Finding
from steadygpt.addons.review.plan import Plan
from steadygpt.data.card import OVERLAP_WARNING
from steadygpt.support.display import brief

# Tokens for each parameter. The best is "roughly 20 to 25", and the loss is flat around it.
IDEAL_RATIO = 20
LOWEST_FAIR_RATIO = 15
HIGHEST_FAIR_RATIO = 35
SMALLEST_FITTED_PARAMETERS = 400e6  # below this, that rule is extrapolated

# Muennighoff et al.: all repeats of a text together are worth at most this many fresh epochs,
REPEATS_WORTH = 15.39
# and up to this many epochs are nearly as good as fresh text.
CHEAP_EPOCHS = 4

# A vocabulary is too large beyond any of these.
LARGEST_EMBEDDING_SHARE = 0.5  # of the parameters
LARGEST_UNTRAINED_SHARE = 0.1  # of the parameters, in the rows of tokens that never occur
FEWEST_USES_OF_A_TOKEN = 10  # on average


def data(plan: Plan, finding: Finding) -> None:
    """Check that the plan names its sources, and the share of each."""
    if not plan.sources:
        finding.unstated("sources")
    elif len(plan.sources) == 1:
        (name,) = plan.sources
        finding.ok(f"One source: {name}.")
    elif None in plan.sources.values():  # the values are the sources' shares of the mix
        finding.unstated("each source's share")
    else:
        shares = {name: share or 0 for name, share in plan.sources.items()}
        total = sum(shares.values()) or 1  # all shares may be 0
        mix = [f"{name} {share / total:.0%}" for name, share in shares.items()]
        finding.ok(f"The mix is {', '.join(mix)}.")


def dedup(plan: Plan, finding: Finding) -> None:
    """Check deduplication, quality filtering, and overlap of validation and training text."""
    if plan.documents == 1:
        finding.ok("It is one document, so there is none to remove.")
    else:
        # Both fields are True, False or None (not stated). Ask the user for any that is None.
        finding.unstated(*plan.missing("dedup", "quality_filter"))
        if plan.dedup is False:
            finding.warn("Duplicates are not removed.", "Remove them: data.dedup near.")
        if plan.quality_filter is False:
            finding.warn("Nothing is filtered for quality.", "Filter, as with data.min_chars.")
        if plan.dedup and plan.quality_filter:
            finding.ok("Duplicates are removed, and documents are filtered.")

    if plan.val_overlap is None:
        finding.unstated("val_overlap")
        return
    message = f"{plan.val_overlap:.1%} of the validation text is also in the training text."
    if plan.val_overlap > OVERLAP_WARNING:
        finding.warn(message, "Hold out other text, or the validation loss flatters the model.")
    else:
        finding.ok(message)


def tokenizer(plan: Plan, finding: Finding) -> None:
    """Check that the vocabulary is not too large for the model, or for the text."""
    if not (plan.vocab_size and plan.emb_dim and plan.parameters):
        finding.unstated(*plan.missing("vocab_size", "emb_dim", "parameters"))
        return
    matrix_parameters = plan.vocab_size * plan.emb_dim
    matrices = 1 if plan.tie_weights else 2  # the embedding and the head
    embedding_parameters = matrices * matrix_parameters
    embedding_share = embedding_parameters / plan.parameters
    # FLOPs go with the parameters that are multiplied. An untied embedding is only looked up.
    looked_up_parameters = 0 if plan.tie_weights else matrix_parameters
    # `max` keeps the head's share at most 100%, even if the stated parameter count is too low.
    multiplied_parameters = max(plan.parameters - looked_up_parameters, matrix_parameters)
    head_flops_share = matrix_parameters / multiplied_parameters
    message = (
        f"A vocabulary of {plan.vocab_size:,} takes {embedding_share:.0%} of the parameters and "
        f"about {head_flops_share:.0%} of the FLOPs."
    )

    factors = f"{matrices} x {plan.vocab_size:,} x {plan.emb_dim:,}"
    finding.show(f"{factors} = {brief(embedding_parameters)}")
    if plan.context_length and plan.bytes_per_token:
        context_bytes = plan.context_length * plan.bytes_per_token
        factors = f"{plan.context_length:,} x {plan.bytes_per_token:.2f}"
        finding.show(f"context: {factors} = {context_bytes:,.0f} bytes")

    # A fine-tune cannot choose its vocabulary, so there is nothing to warn of.
    if plan.init_from:
        finding.ok(f"{message} It comes with the model.")
        return
    problems = _vocabulary_problems(plan, finding, plan.vocab_size, embedding_share)
    if problems:
        remedy = "Use bpe with a lower data.bpe_vocab_size, or more text and a larger model."
        finding.warn(" ".join([message, *problems]), remedy)
    else:
        finding.ok(message)


def _vocabulary_problems(
    plan: Plan, finding: Finding, vocab_size: int, embedding_share: float
) -> list[str]:
    """List the signs of too large a vocabulary, and add their calculations to the finding.

    `embedding_share` is the share of the model's parameters in the embedding and the head.
    """
    problems = []
    if embedding_share > LARGEST_EMBEDDING_SHARE:
        problems.append("The embeddings are most of the model.")

    corpus_tokens = plan.unique_tokens or plan.tokens  # the length of one epoch
    if corpus_tokens:
        uses = corpus_tokens / vocab_size
        finding.show(f"uses of a token: {brief(corpus_tokens)} / {vocab_size:,} = {brief(uses)}")
        if uses < FEWEST_USES_OF_A_TOKEN:
            problems.append(f"The text uses a token only {uses:.2g} times on average.")

    if plan.unseen_tokens is not None:
        finding.show(f"{plan.unseen_tokens:,} tokens are never seen in training")
        # The share of all parameters that lie in the rows of those tokens.
        untrained_share = embedding_share * plan.unseen_tokens / vocab_size
        if untrained_share > LARGEST_UNTRAINED_SHARE:
            problems.append(f"{plan.unseen_tokens:,} tokens never occur in it.")
    return problems


def effective_tokens(tokens: float, unique_tokens: float) -> float:
    """Return what training on `tokens` is worth in fresh ones. Each repeat teaches less.

    `unique_tokens` is the text's size. By Muennighoff et al., arXiv 2305.16264, R repeats of a text
    are worth W (1 - exp(-R / W)) epochs of fresh text, where W is `REPEATS_WORTH`.
    """
    epochs = tokens / unique_tokens
    repeats = max(0.0, epochs - 1)
    repeats_as_fresh_epochs = REPEATS_WORTH * (1 - math.exp(-repeats / REPEATS_WORTH))
    first_epoch_tokens = min(tokens, unique_tokens)  # a run may end within its first epoch
    return first_epoch_tokens * (1 + repeats_as_fresh_epochs)


def tokens_per_parameter(plan: Plan, finding: Finding) -> None:
    """Check that the model's size suits the amount of text, by the Chinchilla rule."""
    if not (plan.parameters and plan.tokens):
        finding.unstated(*plan.missing("parameters", "tokens"))
        return
    unique_tokens = plan.unique_tokens or plan.tokens  # the corpus's size; by default, one epoch
    epochs = plan.tokens / unique_tokens
    fresh_tokens = effective_tokens(plan.tokens, unique_tokens)
    ratio = fresh_tokens / plan.parameters
    if epochs > 1:
        formula = f"U (1 + {REPEATS_WORTH} (1 - exp(-R / {REPEATS_WORTH}))), for R repeats of U"
        finding.show(
            f"{brief(plan.tokens)} tokens in {epochs:.3g} epochs are worth {brief(fresh_tokens)} "
            f"fresh ones: {formula}"
        )
    finding.show(
        f"{brief(fresh_tokens)} tokens / {brief(plan.parameters)} parameters = {ratio:.3g}"
    )
    if plan.init_from:
        finding.ok("The rule is for training from scratch, and this is fine-tuning.")
        return
    _judge_ratio(finding, fresh_tokens, plan.parameters, epochs)
    # The rule was fitted on large models only. Say so if this model is small, or if the model that
    # would suit this text is.
    ideal_parameters = fresh_tokens / IDEAL_RATIO
    if min(plan.parameters, ideal_parameters) < SMALLEST_FITTED_PARAMETERS:
        finding.show("below 400M parameters the rule is extrapolated")


def _judge_ratio(finding: Finding, fresh_tokens: float, parameters: float, epochs: float) -> None:
    """Warn of too few or too many tokens for each parameter, or of too many epochs to get them.

    `fresh_tokens` is what the training is worth once repeats of the text are discounted.
    """
    ratio = fresh_tokens / parameters
    number = f"{ratio:,.1f}" if ratio >= 1 else f"{ratio:.2g}"
    subject = f"{number} tokens for each parameter"
    ideal_tokens = brief(IDEAL_RATIO * parameters)
    ideal_size = brief(fresh_tokens / IDEAL_RATIO)
    if ratio < LOWEST_FAIR_RATIO:
        finding.warn(
            f"{subject} is too few, against about 20 to 25.",
            f"Train on {ideal_tokens} fresh tokens, or use a model of about {ideal_size} "
            "parameters.",
        )
    elif ratio > HIGHEST_FAIR_RATIO:
        finding.warn(
            f"{subject} is more than the 20 to 25 that make the most of the compute.",
            f"These tokens suit {ideal_size} parameters, though a smaller model is cheaper to "
            "serve.",
        )
    elif epochs > CHEAP_EPOCHS:
        finding.warn(
            f"{subject}, but from {epochs:.3g} epochs.",
            "Epochs after the fourth teach little. Add text.",
        )
    else:
        finding.ok(f"{subject} is near the best of 20 to 25.")


def from_scratch(plan: Plan, finding: Finding) -> None:
    """Ask for a reason to train from random weights, since fine-tuning is far cheaper."""
    if plan.init_from:
        finding.ok(f"It fine-tunes {plan.init_from}.")
    else:  # `run_check` turns this status into ok if the user has given a reason
        finding.add(
            "unstated",
            "Nothing says why fine-tuning an existing model would not serve.",
            "Try model.init_from, which needs far less text and compute, or give the reason.",
        )
