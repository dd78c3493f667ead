"""`cost`: what a GPU would gain, predicted from given figures. It imports no torch."""

from jsonargparse import ArgumentParser

from steadygpt.addons.review.cost_model import BENCH_FORMAT_VERSION, CASES
from steadygpt.cli.arguments import call_with_arguments, parser_for
from steadygpt.errors import UserError
from steadygpt.support import display

__all__ = ["BENCH_FORMAT_VERSION", "CASES", "cost"]


def cost(arguments: list[str]) -> None:
    case = arguments[0] if arguments else "--help"
    if case in CASES:
        call_with_arguments(CASES[case], f"cost {case}", arguments[1:], has_limits=False)
    elif case in ("-h", "--help"):
        listing = [("  " + name, str(each.__doc__).splitlines()[0]) for name, each in CASES.items()]
        print(f"usage: steadygpt cost CASE [options]\n\n{display.table([], listing)}\n")
        print(str(CASES["matmul"].__doc__).splitlines()[2].strip())
        print("Each case has its own --help.")
    else:
        raise UserError(f"cost has no case {case}. Choose from: {', '.join(CASES)}.")


def parsers() -> dict[str, list[ArgumentParser]]:
    """Return the parsers whose flags `completion` offers."""
    return {case: [parser_for(function, case)] for case, function in CASES.items()}
