"""`runs --prune`: removing the checkpoints that no run needs."""

import sys
from pathlib import Path

from steadygpt.errors import UserError
from steadygpt.runs.checkpoint import read_best, read_checkpoint, read_latest, remove_unused_shards
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.listing import runs_under
from steadygpt.runs.record import ENDED, read_record
from steadygpt.support import display
from steadygpt.support.files import LOGS, remove
from steadygpt.support.places import Place, stands_for_url


def prune_runs(runs: list[RunFolder], only_best: bool, is_confirmed: bool) -> None:
    """Show the checkpoints that these runs can spare, and remove them once the user has agreed.

    Each run keeps its best and last checkpoint, and any that another run started from (a base
    model). With `only_best`, a run that has ended loses its last too. `is_confirmed` is `--yes`.
    """
    if any(stands_for_url(run.path) for run in runs):  # the cache's copy of a remote run
        raise UserError("--prune is for local runs. Use your storage's own tools there.")

    base_models = _base_models_near(runs)
    spare_by_run = {run: _spare_checkpoints(run, only_best, base_models) for run in runs}
    bytes_by_file: dict[Path, int] = {}
    for files in spare_by_run.values():
        bytes_by_file |= {file: _size_bytes(file) for file in files}
    if not bytes_by_file:
        print("There is nothing to prune.")
        return

    rows = [[display.short(file), display.size(size)] for file, size in bytes_by_file.items()]
    print(display.table([], rows))
    if not (is_confirmed or _ask_to_remove(_amount(list(bytes_by_file.values())))):
        return

    # While the user was deciding, a new run may have started from one of the shown checkpoints.
    base_models = _base_models_near(runs)
    for run, shown_files in spare_by_run.items():
        if shown_files:
            _remove_if_still_spare(run, shown_files, only_best, base_models)
    removed_bytes = [size for file, size in bytes_by_file.items() if not file.exists()]
    print(f"Removed {_amount(removed_bytes)}.")


def _amount(sizes_bytes: list[int]) -> str:
    """Count and add up checkpoints by their sizes, as in "2 checkpoints (3.1 MB)"."""
    return f"{display.counted(len(sizes_bytes), 'checkpoint')} ({display.size(sum(sizes_bytes))})"


def _size_bytes(file: Path) -> int:
    """Return a file's size, or 0 if the file has been removed since it was listed."""
    return file.stat().st_size if file.exists() else 0


def _ask_to_remove(amount: str) -> bool:
    """Ask the user to agree. Without a terminal, say how to agree, and take that as a no."""
    if not sys.stdin.isatty():
        print(f"To remove these {amount}, add --yes.")
        return False
    answer = input(f"Remove these {amount}? [y/N] ")
    return answer.strip().lower() in ("y", "yes")


def _remove_if_still_spare(
    run: RunFolder, shown_files: list[Path], only_best: bool, base_models: set[Path]
) -> None:
    """Lock the run, and remove each checkpoint that the user was shown and that it can still spare.

    The run may have been resumed while the user was deciding, so its files are checked again.
    """
    with run.writing():
        # Read the best and the latest checkpoint only to verify them. If they cannot be read,
        # the error stops the pruning before any backup is removed.
        read_best(run.path)
        read_latest(run)
        still_spare = _spare_checkpoints(run, only_best, base_models)
        for file in set(shown_files) & set(still_spare):
            remove(file)
        # A sharded checkpoint keeps its tensors in a separate folder, which must go as well.
        remove_unused_shards(run.checkpoints)


def _spare_checkpoints(run: RunFolder, only_best: bool, base_models: set[Path]) -> list[Path]:
    """List the run's checkpoints that may be removed.

    The best checkpoint always stays, and so do `base_models`, which other runs were started from.
    The last checkpoint stays too, unless the run has ended and `only_best` is set.
    """
    record = read_record(run)
    has_ended = record.get("status") in ENDED
    is_interrupted = record.get("status") == "interrupted"
    if not (has_ended or is_interrupted):
        return []  # the run may still be training, and have a newer best than its record names
    best = run.path / (record.get("best_checkpoint") or "")
    if not (best.is_file() and run.last.exists()):
        return []  # without the best or the last, the other checkpoints may be the only backup

    # `top_k` lists the checkpoints that were kept for their good validation scores.
    spare = [file for file in run.top_k() if file != best]
    if has_ended:
        spare.append(run.good)  # `good.ckpt` serves only to rewind training that has diverged
        if only_best:
            spare.append(run.last)
    return [file for file in spare if file.exists() and file.resolve() not in base_models]


def _base_models_near(runs: list[RunFolder]) -> set[Path]:
    """Find the checkpoints that these runs, or others in their projects, were started from.

    A project is a folder that holds `lightning_logs`. Pruning must keep these checkpoints, since a
    LoRA run's adapters are useless without their base model.
    """
    projects = {_project_of(run) for run in runs}
    searched_folders = {run.path.resolve().parent for run in runs}
    for project in projects:
        searched_folders.add(project / LOGS)
        searched_folders.update(project.glob(f"{LOGS}/sweep_*"))
        searched_folders.update(project.glob(f"*/{LOGS}"))  # under another trainer.default_root_dir

    base_models: set[Path] = set()
    for folder in searched_folders:
        for run in runs_under(folder):
            base_models.update(_possible_base_paths(run, projects))
    return base_models


def _project_of(run: RunFolder) -> Path:
    """Return the folder that holds the outermost `lightning_logs` above a run.

    A sweep's trial lies in two nested `lightning_logs`, hence the outermost. For a run outside any
    `lightning_logs`, the run's parent folder takes that place.
    """
    run_path = run.path.resolve()
    log_folders = [parent for parent in run_path.parents if parent.name == LOGS]
    outermost_log_folder = log_folders[-1] if log_folders else run_path.parent
    return outermost_log_folder.parent


def _possible_base_paths(run: RunFolder, projects: set[Path]) -> set[Path]:
    """Return every local path that the run's `model.init_from` may stand for.

    The setting may be a relative path, so it is resolved against each likely working directory:
    the current one, the `projects` folders, and those from which the run was started or resumed.
    """
    model_settings = read_record(run).get("config", {}).get("model", {})
    init_from = model_settings.get("init_from")
    if not (isinstance(init_from, str) and Place(init_from).is_local):  # unset, or a URL
        return set()

    working_dirs = {Path(), *projects}
    for file in (run.last, *run.top_k()):  # a resume may have been launched elsewhere
        try:
            checkpoint = read_checkpoint(file, verify=False)
        except UserError:  # a missing or damaged checkpoint tells no directory
            continue
        # Each checkpoint notes the working directory of the process that saved it.
        working_dirs.add(Path(checkpoint.extras.get("working_dir", "")))
    return {(working_dir / Place(init_from).path()).resolve() for working_dir in working_dirs}
