"""What run folders tell without their checkpoints, and why two runs differ."""

import logging
from dataclasses import dataclass
from typing import Any

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from steadygpt.errors import UserError
from steadygpt.runs.folder import SAMPLE_INDENT, SAMPLE_TAG, RunFolder
from steadygpt.runs.locating import fetched
from steadygpt.runs.names import did_you_mean, run_called
from steadygpt.runs.record import Epoch, Launch, read_launches, read_record
from steadygpt.runs.settings import Decides, declared, flatten
from steadygpt.support import display
from steadygpt.support.places import is_copy
from steadygpt.support.timing import Spread

Curve = dict[int, float]  # by optimizer step


@dataclass
class Logged:
    curves: dict[str, Curve]
    samples: dict[int, str]


def read_logged(run: RunFolder) -> Logged:
    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # it warns of each resume
    events = EventAccumulator(str(run.path), size_guidance={"scalars": 0, "tensors": 0}).Reload()
    curves = {
        tag: {point.step: point.value for point in events.Scalars(tag)}
        for tag in events.Tags()["scalars"]
    }
    samples = {}
    if (tag := f"{SAMPLE_TAG}/text_summary") in events.Tags()["tensors"]:
        for point in events.Tensors(tag):
            lines = point.tensor_proto.string_val[0].decode(errors="replace").splitlines(True)
            samples[point.step] = "".join(line.removeprefix(SAMPLE_INDENT) for line in lines)
    return Logged(curves, samples)


@dataclass
class History:
    run: RunFolder
    record: dict[str, Any]
    launches: list[Launch]
    logged: Logged

    @property
    def name(self) -> str:
        return self.record.get("name") or display.valid_unicode(display.short(self.run.path))

    def tokens_after(self, step: int) -> int:
        last = max(1, self.record["step"])
        return (
            last * self.record["tokens_per_step"] * self._sequences(step) // self._sequences(last)
        )

    def _sequences(self, step: int) -> int:
        sizes = self.record["step_sizes"]
        ends = [*(first for first, _ in sizes[1:]), step]
        return sum(
            size * max(0, min(step, end) - first)
            for (first, size), end in zip(sizes, ends, strict=True)
        )

    @property
    def settings(self) -> dict[str, Any]:
        return flatten(self.record["config"])

    @property
    def epochs(self) -> list[Epoch]:
        return [epoch for launch in self.launches for epoch in launch.epochs]

    @property
    def sources(self) -> list[dict[str, Any]]:
        """From the data card. Data of the user's own has none."""
        return (self.record["data"] or {}).get("sources", [])


def read_history(name: str) -> History:
    path = named.path if (named := run_called(name)) else fetched(name, "none")
    run = RunFolder.holding(path) if path.is_file() or is_copy(path) else None
    run = run or RunFolder(path.parent if path.name == "run.json" else path)
    if not (run.record.is_file() or run.timing.is_file()):
        inside = sorted([*path.glob("version_*/run.json"), *path.glob("*/version_*/run.json")])
        example = display.short(inside[-1].parent) if inside else "lightning_logs/version_0"
        remedy = f"{did_you_mean(name)}Name one like {example}."
        if (path / "hparams.yaml").exists():  # Lightning alone wrote it
            remedy = "Your Trainer writes one with steadygpt.guarantees."
        raise UserError(f"{name} is not a run folder: it has no run.json. {remedy}")
    if not (record := read_record(run)):
        mend = display.command("fit", "--ckpt_path", run.path)
        raise UserError(
            f"{display.short(run.record)} is damaged or missing. To write it again, run: {mend}"
        )
    return History(run, record, read_launches(run), read_logged(run))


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


def steady_speed(launches: list[Launch]) -> Spread | None:
    """Return the tokens a second of the launch that timed the most steps."""
    speeds = filter(None, (launch.tokens_per_second for launch in launches))
    return max(speeds, key=lambda speed: speed.samples, default=None)


_NETWORK, _SPLIT = declared(Decides.NETWORK), declared(Decides.SPLIT)
_TOKENIZER, _LOADER = declared(Decides.TOKENIZER), declared(Decides.BATCHES)
# The most likely cause first. A name that ends in a dot stands for the rest of its group.
_ORDER = (
    *("device", "device_name", "precision", "processes", "trainer.strategy", "threads", "seed"),
    *(*_NETWORK, "network_code", "core_code", "earlier_cores", "initial_weights"),
    *("data.text", *_SPLIT, "data.parts", *_TOKENIZER, "data.vocabulary", "data.tokens"),
    *(*_LOADER, "data.", "batch_order"),
    *("model.", "averaging.", "recovery.", "trainer.", "early_stopping.", "changed_settings"),
    *("versions.", "git_commit"),
)
_TEXT = ("data.text", *_SPLIT)
# A hash differs whenever one of these does. It is a cause of its own only if none of them does.
_FOLLOWS_FROM = {
    "network_code": ("model.network", "model.class_path"),
    "core_code": ("versions.steadygpt",),
    "initial_weights": (
        *("seed", *_NETWORK, "network_code"),
        *("data.vocabulary", "data.context_length"),
    ),
    "data.parts": _TEXT,
    "data.vocabulary": (*_TEXT, *_TOKENIZER, "model.init_from"),
    "data.tokens": (*_TEXT, "data.parts", "data.vocabulary"),
    "batch_order": ("seed", "processes", "data.tokens", *_LOADER),
}
_HASHES = {
    "data.text": "text",
    "data.parts": "split",
    "data.vocabulary": "tokenizer",
    "data.tokens": "tokens",
    "network_code": "network_code",
    "core_code": "core",
    "initial_weights": "initial_weights",
    "batch_order": "first_batches",
}
_INCIDENTAL = (*declared(Decides.NOTHING), "plan.")
# Names of a thing, which count only if the thing itself differs.
_NAMES_OF = {"data.tokenizer": "data.vocabulary", "model.init_from": "initial_weights"}


@dataclass(frozen=True)
class Difference:
    key: str
    a: Any
    b: Any
    follows_from: str | None = None


def _facts(history: History) -> dict[str, Any]:
    record = history.record
    named = ("device", "device_name", "precision", "processes", "threads", "seed", "git_commit")
    return (
        {key: value for key, value in history.settings.items() if not key.startswith(_INCIDENTAL)}
        | {key: record.get(key) for key in (*named, "earlier_cores", "changed_settings")}
        | {key: (record["hashes"].get(name) or "")[:12] for key, name in _HASHES.items()}
        | {f"versions.{name}": version for name, version in record["versions"].items()}
    )


def _rank(key: str) -> int:
    group = key.partition(".")[0] + "."
    return next((_ORDER.index(name) for name in (key, group) if name in _ORDER), len(_ORDER))


def differences(first: History, second: History) -> list[Difference]:
    """A setting that only one run has came with another version, which is listed itself."""
    a, b = _facts(first), _facts(second)
    keys = sorted((key for key in a if key in b and a[key] != b[key]), key=_rank)
    keys = [key for key in keys if _NAMES_OF.get(key, key) in keys]
    found = []
    for key in keys:
        cause = next((other for other in keys if other in _FOLLOWS_FROM.get(key, ())), None)
        if key == "data.text":
            a[key], b[key] = (
                f"{_source_names(first)} ({a[key]})",
                f"{_source_names(second)} ({b[key]})",
            )
        found.append(Difference(key, a[key], b[key], cause))
    return sorted(found, key=lambda difference: difference.follows_from is not None)


def distinguishing(runs: list[History]) -> dict[str, list[Any]]:
    """Each cause that sets any of the runs apart from the first, with its value in each."""
    found = [difference for run in runs[1:] for difference in differences(runs[0], run)]
    keys = sorted(dict.fromkeys(d.key for d in found if not d.follows_from), key=_rank)
    facts = [_facts(run) for run in runs]
    return {key: [each.get(key) for each in facts] for key in keys}


def _source_names(history: History) -> str:
    return ", ".join(source["name"] for source in history.sources) or "your own data"


@dataclass(frozen=True)
class LossPair:
    step: int
    curve: str
    a: float
    b: float


def paired_losses(first: History, second: History) -> list[LossPair]:
    """Each loss that both runs logged at the same step, by step."""
    points = []
    for curve in ("train_loss", "val_loss"):
        a, b = (history.logged.curves.get(curve, {}) for history in (first, second))
        points += [LossPair(step, curve, a[step], b[step]) for step in a if step in b]
    return sorted(points, key=lambda point: point.step)
