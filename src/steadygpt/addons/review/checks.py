"""The list of checks.

To add one, write a function that fills in a finding, list it here with its source, and give
`PlanSettings` a field of the same name, for the user's reason.
"""

from steadygpt.addons.review import data_checks, hardware_checks, recipe_checks
from steadygpt.addons.review.finding import Check, Finding, run_check
from steadygpt.addons.review.memory_check import memory
from steadygpt.addons.review.plan import Plan
from steadygpt.addons.review.schedule_check import schedule

_SOURCES: dict[Check, str] = {
    data_checks.data: "Rae et al., arXiv 2112.11446, appendix A",
    data_checks.dedup: "Lee et al., arXiv 2107.06499",
    data_checks.tokenizer: "Tao et al., arXiv 2407.13623",
    data_checks.tokens_per_parameter: (
        "Hoffmann et al., arXiv 2203.15556; Muennighoff et al., arXiv 2305.16264"
    ),
    memory: "Rajbhandari et al., arXiv 1910.02054; Korthikanti et al., arXiv 2205.05198",
    hardware_checks.parallelism: "Narayanan et al., arXiv 2104.04473",
    hardware_checks.precision: (
        "Micikevicius et al., arXiv 1710.03740; Rae et al., arXiv 2112.11446"
    ),
    recipe_checks.clipping: "Rae et al., arXiv 2112.11446",
    schedule: "Hoffmann et al., arXiv 2203.15556",
    recipe_checks.checkpoints: "Young 1974; Daly 2006; Llama 3, arXiv 2407.21783",
    recipe_checks.validation: "Cawley and Talbot, JMLR 11, 2010",
    data_checks.from_scratch: "Hernandez et al., arXiv 2102.01293",
}
CHECKS = [check.__name__ for check in _SOURCES]


def review_plan(plan: Plan) -> list[Finding]:
    """Run every check on a planned run's facts. Each finding cites the paper behind its check."""
    return [run_check(check, plan, source) for check, source in _SOURCES.items()]
