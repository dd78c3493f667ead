"""What a run's folder tells without its checkpoints: its record, its times and its curves."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from steadygpt.errors import UserError
from steadygpt.runs.folder import SAMPLE_INDENT, SAMPLE_TAG, RunFolder
from steadygpt.runs.launches import Epoch, Launch, read_launches
from steadygpt.runs.locating import fetched
from steadygpt.runs.names import did_you_mean, run_called
from steadygpt.runs.record import read_record
from steadygpt.runs.settings import flatten
from steadygpt.support import display
from steadygpt.support.places import stands_for_url
from steadygpt.support.timing import Spread

Curve = dict[int, float]  # by optimizer step


@dataclass
class Logged:
    """What a run has written for TensorBoard."""

    curves: dict[str, Curve]  # by tag, like val_loss
    samples: dict[int, str]  # the text that the model wrote, by optimizer step


@dataclass
class History:
    """All that is known of one run, apart from its weights."""

    run: RunFolder
    record: dict[str, Any]  # its `run.json`
    launches: list[Launch]  # the times of its first start, and of each resume
    logged: Logged

    @property
    def name(self) -> str:
        """Its `--name`, or else its folder."""
        return self.record.get("name") or display.valid_unicode(display.short(self.run.path))

    @property
    def settings(self) -> dict[str, Any]:
        """Its settings, by their dotted keys."""
        return flatten(self.record["config"])

    @property
    def epochs(self) -> list[Epoch]:
        """The timed epochs of all its launches."""
        epochs = []
        for launch in self.launches:
            epochs += launch.epochs
        return epochs

    @property
    def sources(self) -> list[dict[str, Any]]:
        """The texts that it was trained on. A data module of the user's own records none."""
        return (self.record["data"] or {}).get("sources", [])

    @property
    def tokens_per_second(self) -> Spread | None:
        """Its speed, from the start or resume that timed the most steps. None if none has one."""
        speeds = filter(None, (launch.tokens_per_second for launch in self.launches))
        return max(speeds, key=lambda speed: speed.samples, default=None)

    def tokens_after(self, step: int) -> int:
        """Return how many tokens had been trained on after this step.

        The batch size may have changed during the run, so tokens are not proportional to steps.
        They are proportional to the sequences that had been seen.
        """
        last_step = max(1, self.record["step"])
        total_tokens = last_step * self.record["tokens_per_step"]  # a mean over the whole run
        total_sequences = self._sequences_after(last_step)
        return total_tokens * self._sequences_after(step) // total_sequences

    def _sequences_after(self, step: int) -> int:
        """Count the sequences in all steps up to this one."""
        # A phase is consecutive steps with one batch size, stored as (first step, batch size).
        phases = self.record["step_sizes"]
        # A phase ends where the next begins. The last phase is counted up to `step`.
        end_steps = [first_step for first_step, _ in phases[1:]] + [step]
        sequences = 0
        for (first_step, sequences_per_step), end_step in zip(phases, end_steps, strict=True):
            counted_until = min(step, end_step)
            steps_in_phase = max(0, counted_until - first_step)  # 0 if the phase begins later
            sequences += sequences_per_step * steps_in_phase
        return sequences


def read_history(name: str) -> History:
    """Read the run that the user has named by its name, its folder, a file in it, or a URL."""
    named_run = run_called(name)  # looks up a `--name`, "last" or "best"; None for a path or URL
    # `fetched` returns a local path. For a URL, it first downloads the run into the cache.
    path = named_run.path if named_run else fetched(name, checkpoints="none")
    run = _run_at(path)
    # A folder with only the timing file is still a run, whose `run.json` has been lost.
    if not (run.record.is_file() or run.timing.is_file()):
        raise UserError(f"{name} is not a run folder: it has no run.json. {_remedy(name, path)}")

    record = read_record(run)
    if not record:
        resume_command = display.command("fit", "--ckpt_path", run.path)
        raise UserError(
            f"{display.short(run.record)} is damaged or missing. "
            f"To write it again, run: {resume_command}"
        )
    return History(run, record, read_launches(run), read_logged(run))


def _run_at(path: Path) -> RunFolder:
    """Return the run that a path names: a run's folder, its `run.json`, or one of its checkpoints.

    Any other path is taken for a run's folder too. The caller checks that a run is really there.
    """
    # A remote run's checkpoints are not downloaded, so a path from a URL may name a missing file.
    is_file_or_remote = path.is_file() or stands_for_url(path)
    if is_file_or_remote:
        # `holding` finds a run only for a path in the run's `checkpoints` folder. For any other
        # path, like that of `run.json`, it returns None.
        run = RunFolder.holding(path)
        if run:
            return run
    return RunFolder(path.parent if path.name == "run.json" else path)


def _remedy(name: str, path: Path) -> str:
    """Advise a user who has named a folder that has no `run.json`."""
    is_from_plain_lightning = (path / "hparams.yaml").exists()
    if is_from_plain_lightning:  # `guarantees()` gives Trainer arguments that write a `run.json`
        return "Your Trainer writes one with steadygpt.guarantees."
    # If the folder holds runs, give one of them as the example.
    records_inside = [*path.glob("version_*/run.json"), *path.glob("*/version_*/run.json")]
    example = "lightning_logs/version_0"
    if records_inside:
        example = display.short(max(records_inside).parent)
    return f"{did_you_mean(name)}Name one like {example}."


def read_logged(run: RunFolder) -> Logged:
    """Read every curve and every sample from a run's TensorBoard files."""
    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # it warns of each resume
    keep_all_points = {"scalars": 0, "tensors": 0}  # 0 turns TensorBoard's sampling off
    events = EventAccumulator(str(run.path), size_guidance=keep_all_points).Reload()

    curves = {}
    for tag in events.Tags()["scalars"]:
        curves[tag] = {point.step: point.value for point in events.Scalars(tag)}

    samples = {}
    sample_tag = f"{SAMPLE_TAG}/text_summary"
    if sample_tag in events.Tags()["tensors"]:
        for point in events.Tensors(sample_tag):
            # A sample was indented, so that TensorBoard shows it as plain text.
            text = point.tensor_proto.string_val[0].decode(errors="replace")
            lines = text.splitlines(keepends=True)
            samples[point.step] = "".join(line.removeprefix(SAMPLE_INDENT) for line in lines)
    return Logged(curves, samples)


def has_diverged(record: dict[str, Any]) -> bool:
    """Tell from a run's `run.json` whether it failed because its loss blew up."""
    return record.get("status") == "failed" and bool(record.get("diverged"))


def outcome(record: dict[str, Any]) -> str:
    """Say how a run stands, from its `run.json`: "finished at step 24 of 24, best ..."."""
    status = record["status"].replace("_", " ")
    text = f"{status} at step {record['step']:,} of {record['planned_steps']:,}"
    if record.get("best_val_loss") is None:
        return text
    text += f", best validation loss {record['best_val_loss']:.4f}"
    bits_per_byte = record["best_val_bits_per_byte"]
    return text if bits_per_byte is None else f"{text} ({bits_per_byte:.4f} bits per byte)"


def run_label(index: int) -> str:
    """Label one of several runs by its place: A to Z, and then 27, 28 and so on."""
    return chr(ord("A") + index) if index < 26 else str(index + 1)
