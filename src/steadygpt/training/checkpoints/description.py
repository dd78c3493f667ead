"""What a checkpoint says of its model, so that it can be used with nothing else.

The description is in `extras`, the checkpoint's entry under `OUR_KEY`. It has a probe: a record of
the logits that the model gives for a few tokens. A network that loads the weights and gives other
logits is another model, and is refused. A stock module is ours, with nothing overridden or
replaced.
"""

import hashlib
import inspect
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, LightningModule, Trainer

from steadygpt import seams
from steadygpt.data.tokens.tokenizer import Conventions
from steadygpt.errors import Diverged, agreed
from steadygpt.model.adapter_layers import has_adapters
from steadygpt.model.family import FamilyNetwork
from steadygpt.model.probe import Probe, forward_of, rounding_of
from steadygpt.model.protocol import shape_of
from steadygpt.runs.checkpoint import read_frozen_weights
from steadygpt.runs.checkpoint_file import FORMAT_VERSION, OUR_KEY
from steadygpt.seams.networks import AddsAdapters
from steadygpt.support import display
from steadygpt.support.places import scrubbed
from steadygpt.training import distributed
from steadygpt.training.callbacks import find
from steadygpt.training.distributed import local_shard
from steadygpt.training.logs.step_logger import StepLogger
from steadygpt.training.loop import stated_epochs, stated_limits, trainer_of
from steadygpt.training.overrides import is_stock_module, overrides
from steadygpt.training.resume.seeding import keeping_random_state
from steadygpt.training.scores.latest_and_best import Scores
from steadygpt.training.state import state_of
from steadygpt.training.text.on_disk import text_of, tokenizer_of

if TYPE_CHECKING:
    from steadygpt.runs.extras import Extras

# A class from any other package counts as the user's own.
_LIBRARIES = (
    *("builtins", "typing", "abc", "torch", "torchmetrics", "lightning", "steadygpt"),
    *("transformers", "kernels"),
)
# Lightning's WeightAveraging adds this key when it saves other weights than the module holds.
_AVERAGING_KEY = "current_model_state"


class Description(Callback):
    """Describes the model in each checkpoint, and checks a loaded one against its description."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Hash the user's code now, since its files may be edited while the run trains."""
        self._code_hash = code_hash(pl_module, with_helpers=True)
        self._probe_to_check: Probe | None = None

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint.setdefault(OUR_KEY, {})["code"] = self._code_hash
        describe(pl_module, checkpoint)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Keep the checkpoint's probe (its recorded logits) for `on_fit_start` to check.

        The check must wait until Lightning has loaded the weights and moved them to the device.
        """
        extras = checkpoint.get(OUR_KEY, {})
        if not extras.get("probe"):
            return
        # A user's module may fail the probe only because a hook has yet to set some state, like a
        # temperature for each epoch. So skip the check if that module's code has not been edited.
        is_unedited = self._code_hash is not None and extras.get("code") == self._code_hash
        if is_unedited and _may_have_state(pl_module):
            return
        self._probe_to_check = Probe(**extras["probe"])
        # If the check fails, the error points to the run's saved copy of the user's code.
        self._kept_code = {"kept_code": extras.get("kept_code")}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Refuse a loaded network whose logits differ from those that the checkpoint recorded."""
        probe = self._probe_to_check
        self._probe_to_check = None
        if probe and distributed.in_any(not probe.accepts_network(pl_module)):
            from steadygpt.runs.finding_code import another_model

            path = Path(str(trainer.ckpt_path))
            error = another_model(display.short(path), self._kept_code, path)
            raise agreed(error)  # every process raises it, and only the first prints it

    on_validation_start = on_test_start = on_predict_start = on_fit_start


# Saving


def describe(module: LightningModule, checkpoint: dict[str, Any]) -> None:
    """Add all that is needed to use the checkpoint alone. Raises if training has diverged."""
    _require_finite(module)
    extras: Extras = checkpoint.setdefault(OUR_KEY, {})
    extras["format_version"] = FORMAT_VERSION
    extras["precision"] = module.trainer.precision

    # Every GPT, a subclass too, records its shape as `base_architecture`. `architecture` is set
    # only for our unmodified ("stock") module, which can be rebuilt from that shape alone.
    network = getattr(module, "network", module)
    shape = shape_of(network)
    extras["base_architecture"] = asdict(shape) if shape else None
    extras["architecture"] = extras["base_architecture"] if is_stock_module(module) else None
    if isinstance(network, FamilyNetwork):  # another architecture, run by `transformers`
        extras["family"] = asdict(network.shape)
        extras["is_stock_family"] = is_stock_module(module)  # whether it is unmodified

    _describe_tokenizer(module, extras)
    if has_adapters(network):  # the LoRA add-on adds its own entries
        for addon in seams.addons_with(AddsAdapters):
            checkpoint[OUR_KEY] |= addon.describe(module.hparams)
    _describe_data(module.trainer, extras)
    _describe_progress(module, extras)
    # Under Lightning's WeightAveraging, the checkpoint holds other weights than the module does.
    # The module's logits (the probe) would then not match the saved weights.
    probe = None if _AVERAGING_KEY in checkpoint else _take_probe(module)
    extras["probe"] = asdict(probe) if probe else None

    for key in ("hyper_parameters", "datamodule_hyper_parameters"):
        if key in checkpoint:
            checkpoint[key] = plain_values(checkpoint[key])


def describe_if_missing(module: LightningModule, checkpoint: dict[str, Any]) -> None:
    """Describe the module in a checkpoint, unless the `Description` callback has done so.

    Lightning calls no callback when it saves the weights alone, so the module calls this itself.
    """
    if "format_version" not in checkpoint.get(OUR_KEY, {}):
        describe(module, checkpoint)


def _require_finite(module: LightningModule) -> None:
    """Raise `Diverged` if a loss, a gradient or a weight is not finite, so that none is saved."""
    logger = find(module.trainer, StepLogger)
    if logger:
        logger.steps.catch_up()  # checks the losses and gradients of the steps not yet logged
    # Check the weights too, since an update can overflow. One NaN or inf shows in a tensor's sum.
    is_finite = all(local_shard(weight.detach()).sum().isfinite() for weight in module.parameters())
    if distributed.in_any(not is_finite):
        raise Diverged("weights", module.trainer.global_step)


def _describe_tokenizer(module: LightningModule, extras: "Extras") -> None:
    """Add the tokenizer and the way in which it is used, if the module has one."""
    tokenizer, start_token = tokenizer_of(module)
    extras["tokenizer"] = tokenizer.definition if tokenizer else None
    extras["start_token"] = start_token
    extras["conventions"] = asdict(tokenizer.conventions) if tokenizer else {}


def _describe_data(trainer: Trainer, extras: "Extras") -> None:
    """Add what the text was and how it was read. Of a user's own loaders nothing is known."""
    text = text_of(trainer)
    extras["data"] = asdict(text.card) if text else None  # a summary of the corpus
    # A hash for each input file, so that a resumed run can ignore files that were added later.
    extras["listed_files"] = text.corpus.file_ids if text else None
    # Only a run that an earlier release began names a reader: that release's rules for text.
    extras["reader"] = text.resumed.get("reader") if text else None
    extras["data_defaults"] = text.settings_kept_on_resuming if text else {}  # options to restore


def _describe_progress(module: Any, extras: "Extras") -> None:
    """Add the schedule of the learning rate, the best scores so far, and those of this step."""
    trainer = module.trainer
    original_steps = state_of(trainer).horizon  # the length that the run began with, or 0
    extras["schedule"] = None
    if original_steps and hasattr(module, "plan_schedule"):
        # The arguments are the run's current length and its original length. Only the original
        # length shapes the schedule, so 0 stands in for the current length.
        extras["schedule"] = asdict(module.plan_schedule(0, original_steps))
    scores = find(trainer, Scores) or Scores()
    extras["best"] = scores.best
    extras["scores"] = scores.of_step(trainer.global_step)


def _take_probe(module: LightningModule) -> Probe | None:
    """Record the module's logits for a few tokens, as the checkpoint's probe.

    Return None if that fails, or if a module of the user's own gives other logits a second time.
    Such a probe would refuse the right network.
    """
    text = text_of(module.trainer)
    sizes: Any = text or module.hparams  # either has `vocab_size` and `context_length`
    end_of_text = text.corpus.tokenizer.end_of_text if text else None
    forward = forward_of(module)
    # A user's `forward` may raise anything. The checkpoint is then saved without a probe.
    with suppress(Exception), keeping_random_state(module.device):
        rounding = rounding_of(module)  # the relative error to allow in the logits
        probe = Probe.take(forward, sizes.vocab_size, sizes.context_length, rounding, end_of_text)
        # Our unmodified module repeats its logits. Any other is run a second time to check that.
        if is_stock_module(module) or probe.accepts(forward):
            return probe
    return None


# Loading


def take_description(module: Any, checkpoint: dict[str, Any]) -> None:
    """Prepare a checkpoint, and the module, just before Lightning loads the weights.

    A LoRA run stores its frozen weights in a separate file, so add them to the checkpoint. Under
    a Trainer, the callbacks do the rest. `load_from_checkpoint` has no Trainer, so there also give
    the module its tokenizer, and arrange to check the loaded network's logits (the probe).
    """
    trainer = trainer_of(module)
    if trainer:
        read_frozen_weights(checkpoint, Path(str(trainer.ckpt_path)))
        return
    read_frozen_weights(checkpoint, None)  # without a Trainer, the file's path is not known

    extras = checkpoint.get(OUR_KEY, {})
    if extras.get("tokenizer"):
        conventions = extras.get("conventions", {}) | {"start_token": extras["start_token"]}
        module.weights_source.tokenizer = extras["tokenizer"]
        module.weights_source.conventions = Conventions(**conventions)

    def check_probe(*_: Any) -> None:
        """Refuse the loaded network if its logits differ from those in the checkpoint."""
        hook.remove()  # a later `load_state_dict` must not be checked against this checkpoint
        if extras.get("probe") and not Probe(**extras["probe"]).accepts_network(module):
            from steadygpt.runs.finding_code import another_model

            raise another_model("the checkpoint", extras)

    # Lightning loads the weights after this function returns.
    hook = module.register_load_state_dict_post_hook(check_probe)


def _may_have_state(module: LightningModule) -> bool:
    """Tell whether the module's logits may depend on more than its weights.

    That is possible if the user has changed the network or `forward`, or restores state of their
    own in `on_load_checkpoint`.
    """
    return not is_stock_module(module) or overrides(module, "on_load_checkpoint")


# The code and the settings, which `run.json` records too


def code_hash(module: LightningModule, with_helpers: bool = False) -> str | None:
    """Hash the files that define the user's own module and layers, which git may not know.

    `run.json` records this hash. A checkpoint must notice any edit that could change the logits, so
    it passes `with_helpers`, which adds what those files import and our own layers' files. Return
    None if the user has no class of their own, or if `with_helpers` could miss an edit.
    """
    import_names = _files_of_classes(module)  # like "torch.nn.modules.linear"
    to_hash = {name for name in import_names if name.partition(".")[0] not in _LIBRARIES}
    if not to_hash:
        return None
    if with_helpers:
        if not all(hasattr(sys.modules.get(name), "__file__") for name in to_hash):
            return None  # a notebook's cell may have been edited
        to_hash |= _files_imported_by(to_hash)
        to_hash |= {name for name in import_names if name.startswith("steadygpt.model")}

    digest = hashlib.sha256()
    for name in sorted(to_hash):
        with suppress(KeyError, OSError, TypeError):  # skip a module that has no source to read
            digest.update(inspect.getsource(sys.modules[name]).encode())
    return digest.hexdigest()


def _files_of_classes(module: LightningModule) -> set[str]:
    """Return the import names of the files that define the layers' classes and their bases."""
    names = set()
    for layer in module.modules():
        names |= {base.__module__ for base in type(layer).__mro__}
    return names


def _files_imported_by(files: set[str]) -> set[str]:
    """Return the import names of all that these files import, as their globals show it.

    `code_hash` needs them, since an edit to an imported helper can change the model too.
    """
    names = set()
    for name in files:
        for value in vars(sys.modules[name]).values():
            origin = inspect.getmodule(value)
            if origin:
                names.add(origin.__name__)
    return names


def plain_values(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings in a form that is safe to store.

    Paths become strings, and secrets are scrubbed. Any other object is dropped, since `torch.load`
    with `weights_only` would refuse the whole checkpoint for it.
    """
    plain = {}
    for name, value in settings.items():
        if isinstance(value, PurePath):
            plain[name] = str(value)
        elif _is_plain(value):
            plain[name] = value
    return scrubbed(plain)


def _is_plain(value: Any) -> bool:
    """Tell whether a value is made of Python's basic types alone. Their subclasses do not count."""
    if type(value) is dict:
        return all(_is_plain(key) and _is_plain(item) for key, item in value.items())
    if type(value) in (list, tuple):
        return all(_is_plain(item) for item in value)
    return type(value) in (bool, int, float, str, type(None))


def stated_settings(trainer: Trainer) -> dict[str, Any]:
    """Collect the settings to record under a user's own Trainer, where no config gives them."""
    trainer_settings = {
        "max_epochs": stated_epochs(trainer),
        "gradient_clip_val": trainer.gradient_clip_val,
        "precision": trainer.precision,
        **asdict(stated_limits(trainer)),
    }
    return {
        "model": plain_values(trainer.lightning_module.hparams),
        "trainer": plain_values(trainer_settings),
    }
