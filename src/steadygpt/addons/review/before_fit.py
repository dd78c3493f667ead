"""The short review at the start of `fit`.

It makes the checks that need no pass over the tokens, and that a user can act on as a run begins.
Every run pays for it, so what only some runs need is imported where they need it.
"""

from steadygpt.addons.review.finding import Check, run_check
from steadygpt.addons.review.memory import estimate
from steadygpt.addons.review.outline import with_outline
from steadygpt.addons.review.plan import Plan
from steadygpt.addons.review.schedule_check import schedule
from steadygpt.errors import UserError
from steadygpt.training.run import Run

# Hoffmann's smallest model. The checks that rest on scaling laws are made only from this size on.
SMALLEST_MEASURED_PARAMETERS = 70e6


def review_before_fit(run: Run) -> list[str]:
    """Check a run before it trains: refuse one that cannot work, and return any warnings."""
    plan = Plan()
    # The config's `plan:` section may state some facts, and reasons that silence a check's warning.
    if any(value is not None for value in run.settings["plan"].values()):
        from steadygpt.addons.review.stated import stated_plan

        plan = stated_plan(run)
    plan = with_outline(plan, run, run.state.length)

    checks: list[Check] = [schedule]
    limit_bytes = plan.device_memory_bytes
    # The memory check is loaded only if the estimate exceeds the device's memory. It then goes
    # first, since it is the check that can refuse the run. ZeRO stage 0 means nothing is sharded.
    if limit_bytes and estimate(plan, stage=plan.zero_stage or 0).total > limit_bytes:
        from steadygpt.addons.review.memory_check import memory

        checks.insert(0, memory)
    do_scaling_laws_apply = (plan.parameters or 0) >= SMALLEST_MEASURED_PARAMETERS
    if do_scaling_laws_apply:
        from steadygpt.addons.review import data_checks, of_run

        plan = of_run.plan_of(run)  # these checks need the full facts, which take longer
        checks += [data_checks.tokens_per_parameter, data_checks.tokenizer]

    warnings = []
    for check in checks:
        finding = run_check(check, plan)
        if finding.status == "fail":
            raise UserError(
                f"{finding.message} {finding.remedy}\n"
                "review shows the working. If there is more memory, state plan.device_memory_gb."
            )
        if finding.status == "warn":
            warnings.append(f"{finding.message} {finding.remedy}")
    return [] if run.checkpoint else warnings  # a resumed run showed them when it first started
