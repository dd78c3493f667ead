"""`cost`: what a GPU would gain, predicted from given figures. It imports no torch."""

from jsonargparse import ArgumentParser

from steadygpt.addons.review.cost_model import CASES, matmul
from steadygpt.cli.arguments import call_with_arguments, parser_for
from steadygpt.errors import UserError
from steadygpt.support import display


def cost(arguments: list[str]) -> None:
    """Run the case (a subcommand of `cost`) that the first argument names, like `matmul`."""
    case = arguments[0] if arguments else "--help"
    if case in CASES:
        # Call the case's function with the parsed flags. It only calculates, so allow huge numbers.
        call_with_arguments(CASES[case], f"cost {case}", arguments[1:], has_limits=False)
    elif case in ("-h", "--help"):
        _print_help()
    else:
        raise UserError(f"cost has no case {case}. Choose from: {', '.join(CASES)}.")


def _print_help() -> None:
    """List the cases with the first lines of their docstrings, and show `matmul`'s example."""
    summaries = [(f"  {name}", str(case.__doc__).splitlines()[0]) for name, case in CASES.items()]
    # A case's docstring has three paragraphs.
    _summary, example, _arguments = str(matmul.__doc__).split("\n\n")
    print(f"usage: steadygpt cost CASE [options]\n\n{display.table([], summaries)}\n")
    print(example.strip())
    print("Each case has its own --help.")


def parsers() -> dict[str, list[ArgumentParser]]:
    """Return the parsers whose flags `completion` offers."""
    return {name: [parser_for(case, name)] for name, case in CASES.items()}
