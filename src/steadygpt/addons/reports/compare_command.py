"""`compare`: why two runs differ."""

from dataclasses import asdict
from json import dumps

from steadygpt.addons.reports.history import (
    History,
    LossPair,
    differences,
    outcome,
    paired_losses,
    read_history,
    steady_speed,
)
from steadygpt.errors import UserError
from steadygpt.runs.kept_code import copy_names, core_name, place_of
from steadygpt.support import display
from steadygpt.support.display import as_typed, row
from steadygpt.support.timing import Spread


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
    runs = read_history(folders[0]), read_history(folders[1])
    found, points = differences(*runs), paired_losses(*runs)
    gap = next((point for point in points if point.a != point.b), None)
    first, second = (steady_speed(run.launches) for run in runs)
    if json:
        speed = None
        if first and second:
            exceeds = not first.overlaps(second)
            speed = {"a": asdict(first), "b": asdict(second), "exceeds_spread": exceeds}
        listed = [asdict(difference) for difference in found]
        step = gap.step if gap else None
        print(dumps({"differences": listed, "curves_part_at": step, "tokens_per_second": speed}))
        return
    for label, run in zip("AB", runs, strict=True):
        print(row(label, f"{run.name}: {outcome(run.record)}"))
    print()
    rows = [
        [d.key, as_typed(d.a), as_typed(d.b), d.follows_from and f"follows from {d.follows_from}"]
        for d in found
    ]
    same = "Nothing that they depend on differs."
    print(display.table(["Differs", "A", "B", ""], rows) if rows else same)
    print()
    if places := _code_places(runs):
        print(row("Code", "\n".join(places)))
    print(row("Curves", _curves(points, gap, explained=bool(found))))
    print(row("Speed", _speeds(runs, first, second)))


def _code_places(runs: tuple[History, History]) -> list[str]:
    """Say where each run's copies are, of the core and of the user's own files, if they differ."""
    lines = []
    for copies_of in (_cores_of, _own_files_of):
        if copies_of(runs[0]) == copies_of(runs[1]):
            continue
        for label, history in zip("AB", runs, strict=True):
            lines += [f"{label} {place_of(name, history.run)}" for name in copies_of(history)]
    return lines


def _cores_of(history: History) -> list[str]:
    names = list(history.record.get("earlier_cores") or ())
    if latest := history.record["hashes"].get("core"):
        names.append(core_name(latest))
    return names


def _own_files_of(history: History) -> list[str]:
    name = copy_names(history.record).get("own")
    return [name] if name else []


def _curves(points: list[LossPair], gap: LossPair | None, explained: bool) -> str:
    if not points:
        return "they logged no loss at the same step"
    if gap is None:
        return f"the same, up to step {points[-1].step:,}"
    text = f"differ from step {gap.step:,}: {gap.curve} {gap.a:.7g} and {gap.b:.7g}"
    if gap is points[0]:
        text += ", the first step that both logged"
    if not explained:
        text += (
            "\nLook for what is not recorded: GPU kernels that do not repeat (set "
            "trainer.deterministic),\nedits to the code, or settings that changed on a resume."
        )
    return text


def _speeds(runs: tuple[History, History], first: Spread | None, second: Spread | None) -> str:
    if not (first and second):
        return "a run has too few timed steps to tell"
    lines = [
        f"{label} {speed.describe('{:,.0f}'.format)} tokens a second, in steps of "
        f"{run.record['tokens_per_step']:,} on {run.record['device_name']}"
        for label, speed, run in zip("AB", (first, second), runs, strict=True)
    ]
    verdict = "beyond the spread\nOther work on the machine can cause that too."
    if first.overlaps(second):
        verdict = "within the spread: the quartiles overlap"
    lines.append(f"B is {second.median / first.median:.2f} times as fast, which is {verdict}")
    return "\n".join(lines)
