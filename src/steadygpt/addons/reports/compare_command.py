"""`compare`: why two runs differ."""

from dataclasses import asdict
from json import dumps
from typing import Any, NamedTuple

from steadygpt.addons.reports.differences import Difference, differences
from steadygpt.addons.reports.history import History, outcome, read_history
from steadygpt.errors import UserError
from steadygpt.runs.finding_code import copy_names, place_of
from steadygpt.runs.kept_code import core_name
from steadygpt.support import display
from steadygpt.support.display import as_typed, row
from steadygpt.support.timing import Spread


class _LossPair(NamedTuple):
    """The losses that run A and run B logged at the same step."""

    step: int
    tag: str
    a: float
    b: float


def compare(folders: list[str], *, json: bool = False) -> None:
    """List what differs between two runs, the most likely cause first.

    Example: steadygpt compare lightning_logs/version_0 lightning_logs/version_1

    Args:
        folders: Two run folders. They need no checkpoints.
        json: Print one JSON object.
    """
    if len(folders) != 2:
        raise UserError(
            f"compare takes two runs, and was given {len(folders)}. report ranks any number."
        )
    run_a = read_history(folders[0])
    run_b = read_history(folders[1])
    if json:
        print(dumps(_comparison_as_json(run_a, run_b)))
    else:
        _print_comparison(run_a, run_b)


def _comparison_as_json(run_a: History, run_b: History) -> dict[str, Any]:
    """Return the object that `--json` prints."""
    speed_a = run_a.tokens_per_second
    speed_b = run_b.tokens_per_second
    speeds = None
    if speed_a and speed_b:
        # Each speed is a median with quartiles. If those ranges overlap, the gap may be noise.
        exceeds_spread = not speed_a.overlaps(speed_b)
        speeds = {"a": asdict(speed_a), "b": asdict(speed_b), "exceeds_spread": exceeds_spread}

    first_unequal = _first_unequal(_paired_losses(run_a, run_b))
    return {
        "differences": [asdict(difference) for difference in differences(run_a, run_b)],
        "curves_part_at": first_unequal.step if first_unequal else None,
        "tokens_per_second": speeds,
    }


def _print_comparison(run_a: History, run_b: History) -> None:
    """Print how the runs ended, what differs, where their curves part, and which was faster."""
    print(row("A", f"{run_a.name}: {outcome(run_a.record)}"))
    print(row("B", f"{run_b.name}: {outcome(run_b.record)}"), end="\n\n")

    known_differences = differences(run_a, run_b)
    print(_differences_table(known_differences), end="\n\n")

    code_places = _code_places(run_a, run_b)
    if code_places:
        print(row("Code", "\n".join(code_places)))
    loss_pairs = _paired_losses(run_a, run_b)
    print(row("Curves", _describe_curves(loss_pairs, has_known_cause=bool(known_differences))))
    print(row("Speed", _describe_speeds(run_a, run_b)))


def _differences_table(known_differences: list[Difference]) -> str:
    """Lay out each difference with its two values, or say that there is none."""
    if not known_differences:
        return "Nothing that they depend on differs."
    rows = []
    for difference in known_differences:
        remark = f"follows from {difference.follows_from}" if difference.follows_from else ""
        rows.append([difference.key, as_typed(difference.a), as_typed(difference.b), remark])
    return display.table(["Differs", "A", "B", ""], rows)


# The code


def _code_places(run_a: History, run_b: History) -> list[str]:
    """List the folders that hold each run's saved source code, where the runs' code differs.

    The user can then diff those folders. The list is empty if both runs had the same code.
    """
    lines = []
    for copies_of in (_core_copies, _own_code_copies):  # steadygpt's code, then the user's
        copies_a = copies_of(run_a)
        copies_b = copies_of(run_b)
        # A saved copy's name holds a hash of the code, and `place_of` turns the name into a path.
        if copies_a != copies_b:
            lines += [f"A {place_of(name, run_a.run)}" for name in copies_a]
            lines += [f"B {place_of(name, run_b.run)}" for name in copies_b]
    return lines


def _core_copies(run: History) -> list[str]:
    """Name the folders with the saved source of each version of steadygpt that trained the run."""
    # `earlier_cores` names the folders of the versions from before a resume with edited code.
    folder_names = list(run.record.get("earlier_cores") or ())
    latest_hash = run.record["hashes"].get("core")
    if latest_hash:
        folder_names.append(core_name(latest_hash))
    return folder_names


def _own_code_copies(run: History) -> list[str]:
    """Name the folder with the saved source of the user's own classes, if the run had any."""
    name = copy_names(run.record).get("own")
    return [name] if name else []


# The curves


def _paired_losses(run_a: History, run_b: History) -> list[_LossPair]:
    """Pair the losses that both runs logged at the same step, in the order of the steps."""
    pairs = []
    for tag in ("train_loss", "val_loss"):
        losses_a = run_a.logged.curves.get(tag, {})
        losses_b = run_b.logged.curves.get(tag, {})
        for step in losses_a:
            if step in losses_b:
                pairs.append(_LossPair(step, tag, losses_a[step], losses_b[step]))
    return sorted(pairs, key=lambda pair: pair.step)


def _first_unequal(pairs: list[_LossPair]) -> _LossPair | None:
    """Return the pair at which the two curves part, or None if they never do."""
    return next((pair for pair in pairs if pair.a != pair.b), None)


def _describe_curves(pairs: list[_LossPair], has_known_cause: bool) -> str:
    """Say at which step the losses begin to differ, and if no cause is known, where to look.

    `pairs` has both runs' losses at each step that both logged, in the order of the steps.
    """
    if not pairs:
        return "they logged no loss at the same step"
    unequal = _first_unequal(pairs)
    if unequal is None:
        return f"the same, up to step {pairs[-1].step:,}"

    text = f"differ from step {unequal.step:,}: {unequal.tag} {unequal.a:.7g} and {unequal.b:.7g}"
    if unequal is pairs[0]:
        text += ", the first step that both logged"
    if not has_known_cause:
        text += (
            "\nLook for what is not recorded: GPU kernels that do not repeat (set "
            "trainer.deterministic),\nedits to the code, or settings that changed on a resume."
        )
    return text


# The speed


def _describe_speeds(run_a: History, run_b: History) -> str:
    """Give both runs' speeds, and say whether the gap exceeds the noise from step to step."""
    speed_a = run_a.tokens_per_second
    speed_b = run_b.tokens_per_second
    if not (speed_a and speed_b):
        return "a run has too few timed steps to tell"

    if speed_a.overlaps(speed_b):
        judgement = "within the spread: the quartiles overlap"
    else:
        judgement = "beyond the spread\nOther work on the machine can cause that too."
    return (
        f"A {_describe_speed(speed_a, run_a)}\n"
        f"B {_describe_speed(speed_b, run_b)}\n"
        f"B is {speed_b.median / speed_a.median:.2f} times as fast, which is {judgement}"
    )


def _describe_speed(tokens_per_second: Spread, run: History) -> str:
    """Give a run's speed, with the size of its steps and its device."""
    return (
        f"{tokens_per_second.describe('{:,.0f}'.format)} tokens a second, in steps of "
        f"{run.record['tokens_per_step']:,} on {run.record['device_name']}"
    )
