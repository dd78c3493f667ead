"""A run's checkpoints: reading them weights-only, and bringing the folder into line with one."""

import pickle
import re
import shutil
import zipfile
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, TypedDict

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from steadygpt import seams
from steadygpt.data.tokens.tokenizer import Conventions, Tokenizer
from steadygpt.errors import UserError
from steadygpt.model.architecture import Architecture
from steadygpt.model.gpt import GPT
from steadygpt.model.probe import Probe
from steadygpt.runs import shards
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.kept_code import how_to_restore
from steadygpt.runs.layout import SET_ASIDE, SHARDS, step_in_name
from steadygpt.runs.record import read_record, refuse_newer_format
from steadygpt.seams.formats import MigratesFormats
from steadygpt.seams.networks import AddsAdapters
from steadygpt.seams.storage import storage_for
from steadygpt.support import display
from steadygpt.support.files import atomic_copy, link_or_copy

FORMAT_VERSION = 4
OUR_KEY = "steadygpt"  # what we add to Lightning's checkpoint lies under this one key
TOP_K_STATE = "top_k"
EARLY_STOPPING_STATE = "early_stopping"


class DamagedCheckpoint(UserError):
    pass


class Extras(TypedDict, total=False):
    """What lies under `OUR_KEY`."""

    format_version: int

    # The model.
    architecture: dict[str, Any] | None  # the GPT's sizes and options. None if it was changed
    base_architecture: dict[str, Any] | None  # the same for a changed GPT. None for another network
    tokenizer: str | None  # the text of a tokenizer.json
    start_token: int  # what an empty prompt stands for
    conventions: dict[str, Any]  # special tokens, the chat template and generation settings
    lora: dict[str, Any] | None  # its tensors lie beside the frozen ones: lora_a, lora_b, lora_rows
    probe: dict[str, Any] | None  # see model/probe.py
    code: str | None  # a hash of the files of the user's classes
    kept_code: dict[str, str | None]  # the names of the `core` and `own` copies; see kept_code.py
    # Where tensors lie apart: the `folder`, and the `shape` and `chunks` of each of the `tensors`,
    # whose own place holds {"in_shards": KEY}. For LoRA's frozen weights, `frozen_in` is its path.
    shards: dict[str, Any]

    # The data, which a resumed run must match.
    data: dict[str, Any] | None  # the data card
    dataset: str | None  # the size and a hash of the user's own dataset
    listed_files: str | None  # a hash of each file's name and size, so that later ones are left out
    reader: dict[str, Any] | None  # the reading rules and encodings of an earlier release's run
    data_defaults: dict[str, bool]  # for resuming under the user's own Trainer

    # The place in the run.
    seed: int
    epoch: int
    windows_per_step: int
    windows_per_process: int  # the batch size times the accumulation, as stated
    step_sizes: list[tuple[int, int]]  # each change's step, and the sequences in a step after it
    passed_over_sequences: int  # by recovery
    loader_states: list[Any]  # of each process
    epoch_sums: list[dict[str, tuple[float, int]]]  # of each process, for what is logged by epoch
    metric_states: list[dict[str, dict[str, Any]]]  # likewise, of its torchmetrics objects

    # The recipe.
    schedule: dict[str, Any] | None  # the rates, the warmup, and the step at which the decay ends
    configured: list[dict[str, str]]  # how each parameter group and scheduler was set up
    tuned: dict[str, Any]  # by Lightning's finders
    trainable: dict[str, bool]  # the weights that were frozen or unfrozen during training
    precision: str
    fast_paths: dict[str, Any]  # as in run.json

    # The results so far.
    scores: dict[str, float]  # of these weights, if they were validated
    best: dict[str, float]
    initial: dict[str, Any]  # a fine-tune's score before its first step
    recovery: dict[str, Any]  # its events and recent figures
    retired: list[str]  # the files that a top-k file has displaced

    # From the command line alone.
    settings: dict[str, Any]
    request: dict[str, Any]  # what `--auto_resume` knows the run by, and any name
    parent: dict[str, Any] | None  # of a branch
    working_dir: str  # where relative paths start
    initial_weights_sha256: str | None


@dataclass
class Checkpoint:
    path: Path
    contents: dict[str, Any]

    def __post_init__(self) -> None:
        if self.ours.get("format_version", FORMAT_VERSION) < FORMAT_VERSION:
            seams.require_addon("legacy", f"{self.name}, which an earlier release wrote,")
            for addon in seams.addons_with(MigratesFormats):
                addon.migrate_checkpoint(self.ours, self.contents.get("hyper_parameters", {}))

    @property
    def ours(self) -> Extras:
        return self.contents[OUR_KEY]

    @property
    def step(self) -> int:
        return self.contents["global_step"]

    @property
    def can_resume(self) -> bool:
        return "optimizer_states" in self.contents

    @property
    def shard_folder(self) -> Path | None:
        index = self.ours.get("shards")
        return shards.folder_of(self.path, index) if index else None

    @property
    def holds_gpt(self) -> bool:
        return self.ours["architecture"] is not None

    @property
    def has_shape(self) -> bool:
        """Whether it holds a GPT, stock or changed."""
        return self.ours["base_architecture"] is not None

    @property
    def architecture(self) -> Architecture:
        """Of the stock GPT. Any other network would be built wrongly from it."""
        if self.has_shape and not self.holds_gpt:
            raise UserError(
                f"{self.path} holds a changed GPT: a network of your own, which is not built "
                "unasked. Name its class, or its module's, with --network. For init_from, name "
                "the class with --model.network."
            )
        return self.base_architecture

    @property
    def base_architecture(self) -> Architecture:
        if not (shape := self.ours["base_architecture"]):
            raise UserError(
                f"{self.path} holds a network of your own, whose code is never imported for you. "
                "To generate, evaluate or export, name its class with --network. "
                "init_from needs the GPT."
            )
        if unknown := shape.keys() - {field.name for field in fields(Architecture)}:
            raise UserError(
                f"The network here is not the one of {self.name}: it has no setting "
                f"{min(unknown)}. Use the source that it was trained with.\n"
                f"{how_to_restore(self.ours, RunFolder.holding(self.path))}"
            )
        return Architecture(**shape)

    @property
    def has_tokenizer(self) -> bool:
        return bool(self.ours["tokenizer"])

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if not (definition := self.ours["tokenizer"]):
            raise UserError(
                f"{self.path} holds no tokenizer, since its data had none. Give the data module "
                "a `tokenizer` attribute, and resume the run for one more step."
            )
        return Tokenizer(definition).with_conventions(Conventions(**self.ours["conventions"]))

    @property
    def start_token(self) -> int:
        return self.ours["start_token"]

    @property
    def has_adapters(self) -> bool:
        return bool(self.ours.get("lora"))

    @property
    def name(self) -> str:
        return display.short(self.path)

    @property
    def probe(self) -> Probe | None:
        return Probe(**stored) if (stored := self.ours.get("probe")) else None

    @property
    def weights(self) -> dict[str, Tensor]:
        """The network's, with any adapters merged in."""
        weights = self.stored_weights
        if self.has_adapters:
            seams.require_addon("lora", self.name)
            for addon in seams.addons_with(AddsAdapters):
                weights = addon.merged(weights, self)
        return weights

    @property
    def stored_weights(self) -> dict[str, Tensor]:
        """The network's. A module may have more."""
        saved = shards.whole(self.contents["state_dict"]).items()
        return {k.removeprefix("network."): v for k, v in saved if k.startswith("network.")}

    @property
    def context_length(self) -> int:
        """The most tokens that the stock GPT reads at once."""
        return self.architecture.context_length

    def build_network(self) -> GPT:
        """Build the stock GPT around these weights."""
        return GPT.from_weights(self.architecture, self.weights)

    def without_tensors(self) -> "Checkpoint":
        """With only their shapes, so that the file is not kept mapped.

        Windows cannot replace or remove a mapped file, and Linux would not free its disk space.
        """
        shapes = apply_to_collection(self.contents, Tensor, lambda tensor: tensor.to("meta"))
        return Checkpoint(self.path, shapes)

    def callback_state(self, key: str) -> dict[str, Any]:
        return self.contents.get("callbacks", {}).get(key, {})

    @property
    def top_k(self) -> list[str]:
        """The files' names, best first, as the list stood when this was saved."""
        state = self.callback_state(TOP_K_STATE)
        scores, highest_first = state.get("scores", {}), state.get("mode") == "max"
        return [Path(name).name for name in sorted(scores, key=scores.get, reverse=highest_first)]


def read_checkpoint(path: Path, verify: bool = True) -> Checkpoint:
    """Tensors are mapped, not read. `verify` checks every byte against the file's own CRCs."""
    try:
        return _read(path, verify)
    except DamagedCheckpoint as error:
        run = RunFolder.holding(path)
        good = newest_good(run, other_than=path) if run else None
        remedy = (
            f"The newest good checkpoint is {display.short(good.path)} (step {good.step})."
            if good
            else "No good checkpoint was found beside it."
        )
        raise DamagedCheckpoint(f"{error} {remedy}") from None


def _read(path: Path, verify: bool) -> Checkpoint:
    name = display.short(path)
    if not path.is_file():
        raise UserError(f"There is no checkpoint at {name}. Check the path, or the run's name.")
    try:
        with zipfile.ZipFile(path) as archive:  # torch itself does not check the CRCs
            if verify and archive.testzip() is not None:
                raise zipfile.BadZipFile
        contents = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except PermissionError:
        raise UserError(f"{name} may not be read. Change its permissions.") from None
    except pickle.UnpicklingError:
        raise UserError(
            f"{name} holds more than weights and plain values. Loading it could run code, "
            "so it was not loaded. Use a checkpoint that steadygpt wrote."
        ) from None
    except Exception:  # damage surfaces as almost any error
        raise DamagedCheckpoint(f"{name} is damaged, or is not a checkpoint.") from None
    if not isinstance(contents, dict) or not isinstance(contents.get(OUR_KEY), dict):
        raise UserError(f"{name} is not a steadygpt checkpoint. Use one that fit wrote.")
    refuse_newer_format(contents[OUR_KEY].get("format_version"), FORMAT_VERSION, name)
    return _with_shards(Checkpoint(path, contents), verify)


def _with_shards(checkpoint: Checkpoint, verify: bool) -> Checkpoint:
    if not (folder := checkpoint.shard_folder):
        return checkpoint
    index = checkpoint.ours["shards"]
    files = {chunk["file"] for each in index["tensors"].values() for chunk in each["chunks"]}
    storage = storage_for(folder)
    if storage and not all((folder / file).exists() for file in files):
        storage.fetch_folder(folder)
    try:
        if "frozen_in" in index and not all((folder / file).exists() for file in files):
            raise FileNotFoundError
        contents = shards.with_stored_tensors(checkpoint.contents, folder, index, verify)
    except Exception:
        if "frozen_in" in index:
            raise DamagedCheckpoint(
                f"{display.short(checkpoint.path)} holds LoRA's adapters, and lacks the frozen "
                f"weights: {display.short(folder)} is missing or damaged. Copy the folder "
                f"{SHARDS} from beside the run's checkpoints too, or pass on an export."
            ) from None
        raise DamagedCheckpoint(
            f"{display.short(checkpoint.path)} is sharded, and its shards in "
            f"{display.short(folder)} are damaged or missing."
        ) from None
    return Checkpoint(checkpoint.path, contents)


def read_frozen_weights(contents: dict[str, Any], path: Path | None) -> None:
    """In place, for a file that Lightning has loaded by itself."""
    index = contents.get(OUR_KEY, {}).get("shards", {})
    if "frozen_in" in index and dict in map(type, contents["state_dict"].values()):
        path = path or Path(index["frozen_in"]).parent.with_name("the checkpoint")
        found = _with_shards(Checkpoint(path, contents), verify=True)
        contents["state_dict"] = shards.whole(found.contents["state_dict"])


def remove_unused_shards(checkpoints: Path) -> None:
    if (checkpoints / SHARDS).is_dir():
        with suppress(UserError):  # a file that cannot be read may name any of them
            files = [*checkpoints.glob("*.ckpt"), *checkpoints.glob(f"{SET_ASIDE}*/*.ckpt")]
            used = {_read(file, verify=False).shard_folder for file in files}
            for folder in set((checkpoints / SHARDS).iterdir()) - used:
                if re.fullmatch("[0-9a-f]{12}", folder.name):
                    shutil.rmtree(folder, ignore_errors=True)


def newest_good(run: RunFolder, other_than: Path | None = None) -> Checkpoint | None:
    readable = []
    for path in (run.last, *run.top_k(), run.good):
        if other_than is None or path.name != other_than.name:
            try:
                if (found := _read(path, verify=False)).can_resume:
                    readable.append((found.step, path))
            except UserError:
                continue
    for _, path in sorted(readable, key=lambda entry: -entry[0]):
        try:
            return _read(path, verify=True)
        except UserError:
            continue
    return None


def read_latest(run: RunFolder) -> Checkpoint:
    """`last.ckpt`, unless the run was killed between saving a top-k file and saving that."""
    newest = next(iter(run.top_k()), None)
    if newest and not run.last.exists():
        return read_checkpoint(newest)
    last = read_checkpoint(run.last)
    is_later = newest and (step_in_name(newest) or 0) > last.step
    return later if newest and is_later and (later := read_checkpoint(newest)).can_resume else last


def read_best(path: Path, verify: bool = True) -> Checkpoint:
    """The checkpoint at `path`, or for a run folder its best: the last, if it has no other."""
    if not path.is_dir():
        return read_checkpoint(path, verify)
    run = RunFolder(path)
    if not (run.last.exists() or run.top_k()):
        newest = RunFolder.newest(path) or RunFolder.newest(path.absolute().parent)
        hint = f"Did you mean {display.short(newest.path)}?" if newest else "Train one with fit."
        raise UserError(f"{path} is not a run folder with a checkpoint. {hint}")
    recorded = run.checkpoints / Path(read_record(run).get("best_checkpoint") or "").name
    if recorded.is_file():
        return read_checkpoint(recorded, verify)
    latest = read_latest(run)
    ranked = (run.checkpoints / name for name in latest.top_k)
    best = next((file for file in ranked if file.is_file()), None)
    return read_checkpoint(best) if best else latest


def later_files(run: RunFolder, resumed: Checkpoint) -> list[Path]:
    """The checkpoints that training on from `resumed` would overwrite or prune."""
    later = [path for path in run.top_k() if (step_in_name(path) or 0) > resumed.step]
    for path in (run.last, run.good):
        if path.exists() and not path.samefile(resumed.path):
            try:
                if read_checkpoint(path, verify=False).step > resumed.step:
                    later.append(path)
            except UserError:  # damaged, but the user may want to look at it
                later.append(path)
    return later


def finish_interrupted_save(run: RunFolder, resumed: Checkpoint) -> None:
    """A kill can come after a top-k file is saved, and before the pruning and `last.ckpt`."""
    if resumed.path.absolute() == run.last.absolute():
        return
    with suppress(UserError):
        if not run.last.exists() or _read(run.last, verify=False).step < resumed.step:
            for path in run.top_k():
                if path.name in resumed.ours.get("retired", ()):
                    path.unlink()
    atomic_copy(resumed.path, run.last)


def bring_top_k(run: RunFolder, resumed: Checkpoint) -> None:
    """Give a new run those top-k files of a lone checkpoint that are at hand."""
    for name in resumed.top_k:
        is_itself = step_in_name(Path(name)) == resumed.step
        source = resumed.path if is_itself else resumed.path.with_name(name)
        if step_in_name(Path(name)) is not None and source.is_file():
            with suppress(UserError):
                if folder := _read(source, verify=False).shard_folder:
                    target = run.checkpoints / SHARDS / folder.name
                    shutil.copytree(folder, target, copy_function=link_or_copy)
                atomic_copy(source, run.checkpoints / name)
