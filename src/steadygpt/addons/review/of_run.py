"""Describing one of our own runs as a `Plan`, the record of facts that the review checks."""

import sys
from dataclasses import replace
from itertools import zip_longest

import numpy as np
import torch
from lightning.pytorch.callbacks import EarlyStopping

from steadygpt.addons.review.finding import Finding, run_check
from steadygpt.addons.review.memory_check import memory
from steadygpt.addons.review.outline import on_device, with_outline
from steadygpt.addons.review.plan import Plan
from steadygpt.addons.review.stated import stated_plan
from steadygpt.data.corpus import Corpus
from steadygpt.datamodule import TextDataModule
from steadygpt.model.family import FamilyNetwork
from steadygpt.model.protocol import shape_of
from steadygpt.support.places import Place
from steadygpt.training.checkpoints.keeping import LastCheckpoint
from steadygpt.training.checkpoints.saving import free_bytes
from steadygpt.training.resume.length import RunLength, plan_length
from steadygpt.training.resume.planning import plan_steps
from steadygpt.training.run import Run

_TOKENS_AT_ONCE = 2**24  # so that a large corpus is not read into memory whole


def plan_of(run: Run) -> Plan:
    """Gather the facts that the review checks, from a run of a `GPTModule` on a `TextDataModule`.

    If the run's steps are not planned yet, they are planned here and noted in `run.state`.
    """
    plan = stated_plan(run)
    if run.data.text.has_corpus:  # the text is here and tokenized. Else only its size is stated
        _add_measured_text(plan, run.data)
        length = run.state.planned or plan_steps(
            run.trainer, run.module, run.data.train_dataloader()
        )
        tokens_per_window = run.state.tokens_per_window
    else:
        _add_absent_text(plan, run.data)
        length = _length_without_text(plan, run)
        run.state.planned = length  # since no loader is there to plan the steps from
        tokens_per_window = run.data.context_length

    plan = with_outline(plan, run, length)  # adds the parameter count, schedule and devices
    # A window is one training sequence. This counts those of all steps.
    trained_windows = length.windows_before(length.steps)
    plan.tokens = round(trained_windows * tokens_per_window)
    plan.global_batch_size = length.windows_per_step
    plan.gradient_clip = run.trainer.gradient_clip_val
    _add_network(plan, run)
    _add_cleaning(plan, run.data)
    _add_validation(plan, run, length)
    _add_saving(plan, run)
    return plan


def _add_measured_text(plan: Plan, data: TextDataModule) -> None:
    """Fill in the sources and the sizes of the sets, as counted when the text was prepared."""
    data.text.check_text("val")  # raises if the validation set is too short to score
    card = data.text.card  # the corpus's statistics
    plan.sources = {source.name: source.share for source in card.sources if source.is_for_training}
    plan.unique_tokens = card.parts["train"].tokens
    plan.documents = card.parts["train"].documents
    plan.val_tokens = card.parts["val"].tokens
    plan.test_tokens = card.parts["test"].tokens
    plan.val_overlap = card.val_overlap
    plan.bytes_per_token = card.bytes_per_token


def _add_absent_text(plan: Plan, data: TextDataModule) -> None:
    """Fill in the sources and the held-out sizes for a text that is not on this machine."""
    assert plan.unique_tokens  # the text's length in tokens, as the user stated it
    reading = data.text.reading  # the settings for reading and splitting the text
    names = [f"{Place(path)} (not at hand, so not measured)" for path in reading.paths]
    # Map each source's name to its share of the mix, or to None if no weights are set.
    plan.sources = dict(zip_longest(names, data.settings.weights or []))
    # A set's size is known only if it is split off the training text, not read from other files.
    plan.val_tokens = None if reading.val_paths else reading.val_fraction * plan.unique_tokens
    plan.test_tokens = None if reading.test_paths else reading.test_fraction * plan.unique_tokens


def _length_without_text(plan: Plan, run: Run) -> RunLength:
    """Plan the steps of a run whose text is not on this machine, from the text's stated size."""
    assert plan.unique_tokens
    data = run.data
    stride = data.settings.stride or data.context_length
    sequences_per_epoch = int(plan.unique_tokens // stride)
    return plan_length(
        run.trainer, sequences_per_epoch, data.batch_size, data.settings.global_batch_size
    )


def _add_network(plan: Plan, run: Run) -> None:
    """Fill in the network's sizes, and the pretrained model that it starts from, if any.

    For a user's own network, the depth is unknown, and the width is read off its first embedding.
    """
    plan.vocab_size = run.module.hparams["vocab_size"]
    plan.init_from = run.settings["model"].get("init_from")
    network = run.module.network
    # A `FamilyNetwork` is a built-in non-GPT model, like Gemma. `shape_of` is None unless a GPT.
    shape = network.shape if isinstance(network, FamilyNetwork) else shape_of(network)
    if shape:
        plan.layers = shape.n_layers
        plan.emb_dim = shape.emb_dim
        plan.tie_weights = shape.tie_weights
        return
    for layer in run.module.modules():
        if isinstance(layer, torch.nn.Embedding):
            plan.emb_dim = layer.embedding_dim
            return


def _add_cleaning(plan: Plan, data: TextDataModule) -> None:
    """Fill in whether duplicates are removed, and whether any filter for quality is on."""
    reading = data.text.reading
    plan.dedup = reading.dedup != "none"
    # A minimum of 0, or a maximum share of 1, lets every document through.
    plan.quality_filter = (
        reading.min_chars > 0 or reading.max_symbol_share < 1 or reading.max_repeated_lines < 1
    )


def _add_validation(plan: Plan, run: Run, length: RunLength) -> None:
    """Fill in how often the run validates, on how many tokens, and when it would stop early."""
    limit = run.trainer.limit_val_batches  # a number of batches, or a share of them
    plan.validate_every = length.validate_every if limit != 0 else 0
    if isinstance(limit, int):
        batch_tokens = run.data.batch_size * run.data.context_length
        most_tokens = limit * batch_tokens * run.trainer.world_size  # the limit is per process
        plan.val_tokens = min(plan.val_tokens or most_tokens, most_tokens)
    elif plan.val_tokens:
        plan.val_tokens *= limit

    stopping = run.callback(EarlyStopping)
    if stopping and stopping.patience < sys.maxsize:  # sys.maxsize means never to stop early
        plan.patience = stopping.patience


def _add_saving(plan: Plan, run: Run) -> None:
    """Fill in how often the run is saved, and the free disk space if it would run here."""
    last = run.callback(LastCheckpoint)
    if last and last.every_n_seconds:
        plan.checkpoint_minutes = last.every_n_seconds / 60
    if run.start.device:  # None if the plan is for a GPU that this machine lacks
        plan.disk_gb = free_bytes(run.root) / 1e9


def count_unseen_tokens(corpus: Corpus) -> int:
    """Count the vocabulary's tokens that never occur in the training text."""
    is_seen = np.zeros(corpus.tokenizer.vocab_size, bool)
    for start in range(0, corpus.card.parts["train"].tokens, _TOKENS_AT_ONCE):
        is_seen[corpus.tokens("train", start, _TOKENS_AT_ONCE)] = True
    return int((~is_seen).sum())


def check_memory_alone(plan: Plan, device: torch.device) -> Finding:
    """Check that one process's batch fits on this device, with nothing sharded.

    Timing a step needs that: it runs here in a single process, whatever hardware the plan is for.
    The user's reasons for waiving checks do not count.
    """
    alone = replace(plan, nodes=1, devices_per_node=1, zero_stage=0, reasons={})
    if device.type == "cpu":  # the plan's precision may be meant for a GPU
        alone.precision = "fp32"
    return run_check(memory, on_device(alone, device))
