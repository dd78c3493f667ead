"""Stored checkpoints: what one holds, and choosing among a run's.

A *stock* network is one that steadygpt builds with no class of the user's. A *changed* GPT is a
subclass, or has other parts.
"""

import re
import shutil
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from steadygpt import seams
from steadygpt.data.tokens.tokenizer import Conventions, Tokenizer
from steadygpt.errors import UserError
from steadygpt.model.architecture import Architecture
from steadygpt.model.family import Family, Shape, not_a_gpt
from steadygpt.model.gpt import GPT
from steadygpt.model.probe import Probe
from steadygpt.runs.checkpoint_file import (
    FORMAT_VERSION,
    OUR_KEY,
    TOP_K_STATE,
    DamagedCheckpoint,
    load_contents,
)
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.layout import SET_ASIDE, SHARDS, step_in_name
from steadygpt.runs.record import read_record
from steadygpt.runs.shards import whole
from steadygpt.seams.formats import MigratesFormats
from steadygpt.seams.networks import AddsAdapters
from steadygpt.support import display

if TYPE_CHECKING:
    from steadygpt.runs.extras import Extras


@dataclass
class Checkpoint:
    """A checkpoint that has been read, and brought to today's format."""

    path: Path
    contents: dict[str, Any]

    def __post_init__(self) -> None:
        """Update the contents in memory if an earlier release wrote them. That takes an add-on."""
        if self.extras.get("format_version", FORMAT_VERSION) < FORMAT_VERSION:
            seams.require_addon("legacy", f"{self.name}, which an earlier release wrote,")
            for addon in seams.addons_with(MigratesFormats):
                addon.migrate_checkpoint(self.extras, self.contents.get("hyper_parameters", {}))

    @property
    def extras(self) -> "Extras":
        """What steadygpt has added to Lightning's own entries."""
        return self.contents[OUR_KEY]

    @property
    def step(self) -> int:
        return self.contents["global_step"]

    @property
    def can_resume(self) -> bool:
        """Whether training can go on from it, which it cannot from weights alone."""
        return "optimizer_states" in self.contents

    @property
    def shard_folder(self) -> Path | None:
        """The folder of the tensors that lie outside the file, if any do."""
        index = self.extras.get("shards")
        if not index:
            return None
        checkpoints = self.path.parent
        # A checkpoint that was in a run's way is moved to a subfolder, but its shards stay put.
        if checkpoints.name.startswith(SET_ASIDE):
            checkpoints = checkpoints.parent
        return checkpoints / SHARDS / Path(index["folder"]).name

    @property
    def holds_gpt(self) -> bool:
        """Whether it holds the built-in GPT, with no part changed."""
        # Every GPT stores `base_architecture`. Only an unchanged one also stores `architecture`.
        return self.extras["architecture"] is not None

    @property
    def is_stock(self) -> bool:
        """Whether its network can be built without any class of the user's."""
        return self.holds_gpt or self.extras.get("is_stock_family", False)

    @property
    def family(self) -> Family | None:
        """The configuration of its transformers model, like a Gemma. None for other networks."""
        stored = self.extras.get("family")
        return Family(**stored) if stored else None

    @property
    def has_shape(self) -> bool:
        """Whether its network is a GPT or a transformers model, modified or not.

        Only then does `base_shape` know its sizes. Any other network of the user's has none.
        """
        return self.extras["base_architecture"] is not None or "family" in self.extras

    @property
    def base_shape(self) -> Shape:
        """The configuration of its transformers model, or else that of its GPT."""
        return self.family or self.base_architecture

    @property
    def architecture(self) -> Architecture:
        """The sizes and options of the built-in GPT that this checkpoint holds.

        Any other network is refused, since a `GPT` built from these would be the wrong network.
        """
        is_changed_gpt = self.extras["base_architecture"] and not self.holds_gpt
        if is_changed_gpt:
            raise UserError(
                f"{self.path} holds a changed GPT: a network of your own, which is not built "
                "unasked. Name its class, or its module's, with --network. For init_from, name "
                "the class with --model.network."
            )
        return self.base_architecture

    @property
    def base_architecture(self) -> Architecture:
        """The GPT's sizes and options. Unlike `architecture`, this accepts a modified GPT too."""
        if self.family and self.is_stock:  # a transformers model. A modified one is refused below
            raise not_a_gpt(self.name, self.family.name)
        shape = self.extras["base_architecture"]
        if not shape:
            raise UserError(
                f"{self.path} holds a network of your own, whose code is never imported for you. "
                "To generate, evaluate or export, name its class with --network. "
                "init_from needs the GPT."
            )
        unknown = shape.keys() - {field.name for field in fields(Architecture)}
        if unknown:  # it was trained with source code that added fields to `Architecture`
            from steadygpt.runs.finding_code import how_to_restore

            raise UserError(
                f"The network here is not the one of {self.name}: it has no setting "
                f"{min(unknown)}. Use the source that it was trained with.\n"
                f"{how_to_restore(self.extras, RunFolder.holding(self.path))}"
            )
        return Architecture(**shape)

    @property
    def has_tokenizer(self) -> bool:
        return bool(self.extras["tokenizer"])

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer that it was trained with. A checkpoint without one is refused."""
        definition = self.extras["tokenizer"]
        if not definition:
            raise UserError(
                f"{self.path} holds no tokenizer, since its data had none. Give the data module "
                "a `tokenizer` attribute, and resume the run for one more step."
            )
        return Tokenizer(definition).with_conventions(Conventions(**self.extras["conventions"]))

    @property
    def start_token(self) -> int:
        """The token that generation starts from when the prompt is empty."""
        return self.extras["start_token"]

    @property
    def has_adapters(self) -> bool:
        """Whether it was trained with LoRA, whose added weights lie beside the frozen ones."""
        return bool(self.extras.get("lora"))

    @property
    def name(self) -> str:
        """What a message calls it."""
        return display.short(self.path)

    @property
    def probe(self) -> Probe | None:
        """The logits that it recorded, by which a network shows that it is the same."""
        stored = self.extras.get("probe")
        return Probe(**stored) if stored else None

    @property
    def weights(self) -> dict[str, Tensor]:
        """The network's weights, with any adapters merged in."""
        weights = self.stored_weights
        if self.has_adapters:
            seams.require_addon("lora", self.name)
            for addon in seams.addons_with(AddsAdapters):
                weights = addon.merged(weights, self)
        return weights

    @property
    def stored_weights(self) -> dict[str, Tensor]:
        """The network's weights as they were saved, without the module's other tensors."""
        state_dict = whole(self.contents["state_dict"])  # with any shards read
        return {
            name.removeprefix("network."): weight
            for name, weight in state_dict.items()
            if name.startswith("network.")
        }

    @property
    def context_length(self) -> int:
        """The most tokens that its transformers model or built-in GPT reads at once."""
        # For any other network, `architecture` raises a `UserError`.
        return (self.family or self.architecture).context_length

    def build_network(self) -> nn.Module:
        """Build its transformers model or GPT, with its weights. A modified network is refused."""
        if self.family and self.is_stock:
            return self.family.build(self.weights)
        return GPT.from_weights(self.architecture, self.weights)

    def without_tensors(self) -> "Checkpoint":
        """Return a copy with only the tensors' shapes, so that the file is not kept mapped.

        Windows cannot replace or remove a mapped file, and Linux would not free its disk space.
        """
        shapes = apply_to_collection(self.contents, Tensor, lambda tensor: tensor.to("meta"))
        return Checkpoint(self.path, shapes)

    def callback_state(self, key: str) -> dict[str, Any]:
        """Return what the callback with this `state_key` saved. It is empty if there was none."""
        return self.contents.get("callbacks", {}).get(key, {})

    @property
    def top_k(self) -> list[str]:
        """The file names of the run's best-scoring checkpoints, best first, as of this save."""
        state = self.callback_state(TOP_K_STATE)
        scores = state.get("scores", {})  # by file
        higher_is_better = state.get("mode") == "max"
        ranked = sorted(scores, key=scores.get, reverse=higher_is_better)
        return [Path(name).name for name in ranked]


# Reading a file


def read_checkpoint(path: Path, verify: bool = True) -> Checkpoint:
    """Read a checkpoint. If it is damaged, the refusal names the newest good one beside it."""
    try:
        return read_without_advice(path, verify)
    except DamagedCheckpoint as error:
        run = RunFolder.holding(path)  # None for a file outside a run's `checkpoints` folder
        good = newest_good(run, other_than=path) if run else None
        if good:
            remedy = f"The newest good checkpoint is {good.name} (step {good.step})."
        else:
            remedy = "No good checkpoint was found beside it."
        raise DamagedCheckpoint(f"{error} {remedy}") from None


def read_without_advice(path: Path, verify: bool) -> Checkpoint:
    """Read a checkpoint, and if it is damaged, spare the slow search for a good one."""
    contents = load_contents(path, verify)
    return _with_any_shards(Checkpoint(path, contents), verify)


def _with_any_shards(checkpoint: Checkpoint, verify: bool) -> Checkpoint:
    """Connect a checkpoint to the tensors that lie outside its file, if any do."""
    folder = checkpoint.shard_folder
    if not folder:
        return checkpoint
    from steadygpt.runs.shard_index import with_shards

    return with_shards(checkpoint, folder, verify)


def read_frozen_weights(contents: dict[str, Any], path: Path | None) -> None:
    """Put a LoRA run's frozen weights back into `contents`, which Lightning has loaded.

    Such a run stores them once, as shards, and its checkpoints hold placeholders that Lightning
    cannot load into a network. `path` is the checkpoint's file, or None if that is not known.
    """
    index = contents.get(OUR_KEY, {}).get("shards", {})
    if "frozen_in" not in index:  # no frozen weights lie apart
        return
    has_placeholders = any(type(value) is dict for value in contents["state_dict"].values())
    if not has_placeholders:  # `read_checkpoint` has replaced them already
        return
    if path is None:
        # Shards are looked for beside the checkpoint's file. So make up a file in the folder where
        # the checkpoint was saved. Its name appears only in messages.
        saved_shards = Path(index["frozen_in"]).parent  # RUN/checkpoints/shards
        path = saved_shards.with_name("the checkpoint")
    checkpoint = _with_any_shards(Checkpoint(path, contents), verify=True)
    contents["state_dict"] = whole(checkpoint.contents["state_dict"])


def remove_unused_shards(checkpoints: Path) -> None:
    """Remove each folder of shards (tensors stored outside a checkpoint's file) that is unused.

    A checkpoint that has been moved to a `set_aside_*` subfolder still uses its shards.
    """
    if not (checkpoints / SHARDS).is_dir():
        return
    files = [*checkpoints.glob("*.ckpt"), *checkpoints.glob(f"{SET_ASIDE}*/*.ckpt")]
    try:
        used = {read_without_advice(file, verify=False).shard_folder for file in files}
    except UserError:  # an unreadable checkpoint may use any folder, so remove nothing
        return
    for folder in set((checkpoints / SHARDS).iterdir()) - used:
        # We name these folders with 12 hex digits. A folder with another name is the user's.
        is_named_by_us = re.fullmatch("[0-9a-f]{12}", folder.name)
        if is_named_by_us:
            shutil.rmtree(folder, ignore_errors=True)


# Choosing among a run's files


def newest_good(run: RunFolder, other_than: Path | None = None) -> Checkpoint | None:
    """Return the run's latest checkpoint that is whole and can be resumed, if it has one.

    `other_than` is a file that is known to be damaged.
    """
    # Verifying is slow, so the steps are read first, and the files then verified newest first.
    step_by_path = {}
    # `run.good` is the checkpoint that is kept for a diverged run to go back to.
    for path in (run.last, *run.top_k(), run.good):
        if other_than and path.name == other_than.name:
            continue
        with suppress(UserError):  # skip a file that is missing or unreadable
            checkpoint = read_without_advice(path, verify=False)
            if checkpoint.can_resume:
                step_by_path[path] = checkpoint.step
    newest_first = sorted(step_by_path, key=lambda path: -step_by_path[path])
    for path in newest_first:
        with suppress(UserError):  # if the file fails to verify, try the next older file
            return read_without_advice(path, verify=True)
    return None


def read_latest(run: RunFolder) -> Checkpoint:
    """Read the run's latest checkpoint, which is normally `last.ckpt`.

    A save writes the top-k file (a checkpoint kept for its score) before it writes `last.ckpt`. So
    if the run was killed between the two, the newest top-k file is the later checkpoint.
    """
    top_k_files = run.top_k()
    if not top_k_files:
        return read_checkpoint(run.last)
    newest = top_k_files[0]  # they are sorted by step, from the latest down
    if not run.last.exists():
        return read_checkpoint(newest)
    last = read_checkpoint(run.last)
    newest_step = step_in_name(newest) or 0
    if newest_step <= last.step:
        return last
    later = read_checkpoint(newest)
    return later if later.can_resume else last


def read_best(path: Path, verify: bool = True) -> Checkpoint:
    """Read the checkpoint file at `path`, or the best checkpoint of the run folder at `path`.

    For a run that has kept no best checkpoint, this reads the latest.
    """
    if not path.is_dir():
        return read_checkpoint(path, verify)
    run = RunFolder(path)
    if not (run.last.exists() or run.top_k()):
        # The user may have named the project, or its `lightning_logs`.
        newest = RunFolder.newest(path) or RunFolder.newest(path.absolute().parent)
        hint = f"Did you mean {display.short(newest.path)}?" if newest else "Train one with fit."
        raise UserError(f"{path} is not a run folder with a checkpoint. {hint}")

    best_in_record = read_record(run).get("best_checkpoint") or ""
    # With no name in the record this is the folder itself, which fails the check for a file.
    recorded_best = run.checkpoints / Path(best_in_record).name
    if recorded_best.is_file():
        return read_checkpoint(recorded_best, verify)
    # run.json is damaged or out of date, but each checkpoint also lists the best files in order.
    latest = read_latest(run)
    for name in latest.top_k:
        if (run.checkpoints / name).is_file():
            return read_checkpoint(run.checkpoints / name)
    return latest
