"""Stating one of our configs as a plan, for `review`, `bench` and the start of `fit`."""

import re
import sys
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from lightning.pytorch.callbacks import EarlyStopping

from steadygpt.addons.review.checks import CHECKS, review_plan
from steadygpt.addons.review.memory import estimate
from steadygpt.addons.review.plan import CONFIG_FACTS, Engine, Finding, Plan
from steadygpt.addons.review.plan_file import precision_name, read_value
from steadygpt.data.cache import file_sha256
from steadygpt.data.corpus import Corpus
from steadygpt.datamodule import TextDataModule
from steadygpt.errors import UserError
from steadygpt.model.protocol import shape_of
from steadygpt.model.size import count_parameters, flops_per_token, model_parameters
from steadygpt.module import GPTModule
from steadygpt.optim import warmup_steps
from steadygpt.support.devices import device_name, has_bf16, memory_bytes
from steadygpt.support.files import ROOT, locate
from steadygpt.support.places import Place
from steadygpt.training.checkpoints.averaging import WeightAverage
from steadygpt.training.checkpoints.keeping import LastCheckpoint
from steadygpt.training.checkpoints.saving import (
    LARGEST_SHARE_OF_MEMORY,
    SMALLEST_IN_BACKGROUND,
    free_bytes,
)
from steadygpt.training.devices.fused_loss import is_worth_fusing
from steadygpt.training.network.parameters import trained_parameters
from steadygpt.training.resume.length import RunLength, plan_length
from steadygpt.training.resume.planning import plan_steps
from steadygpt.training.run import Run
from steadygpt.training.trainer import SHARDED

# Those that need no pass over the tokens, and that a user can act on as a run begins.
CHEAP_CHECKS = ("memory", "schedule")
# These rest on scaling laws, so `fit` makes them only from the size of Hoffmann's smallest model.
SCALING_CHECKS = ("tokens_per_parameter", "tokenizer")
SMALLEST_MEASURED_PARAMETERS = 70e6
_LARGEST_SHIPPED_TEXT = 10**7  # bytes
_TOKENS_AT_ONCE = 2**24


def plan_of(run: Run) -> Plan:
    model, data, settings, trainer = run.module, run.data, run.settings, run.trainer
    assert isinstance(model, GPTModule) and isinstance(data, TextDataModule)
    stated = {k: v for k, v in settings["plan"].items() if v is not None}
    facts = {k: read_value(k, v, "plan.") for k, v in stated.items() if k in CONFIG_FACTS}
    others = _for_another_text(stated, data.text.reading.paths)
    plan = Plan(**facts, reasons={k: v for k, v in stated.items() if k in CHECKS.keys() - others})
    length = _state_data(run, data, plan)
    shape = shape_of(model.network)
    plan.parameters = count_parameters(model)
    plan.vocab_size, plan.init_from = (
        model.hparams["vocab_size"],
        settings["model"].get("init_from"),
    )
    if shape:
        plan.layers, plan.emb_dim, plan.tie_weights = (
            shape.n_layers,
            shape.emb_dim,
            shape.tie_weights,
        )
    else:
        embeddings = (each for each in model.modules() if isinstance(each, torch.nn.Embedding))
        plan.emb_dim = next((embedding.embedding_dim for embedding in embeddings), None)
    plan.activation_checkpointing = model.hparams["activation_checkpointing"]
    plan.context_length, plan.batch_size = data.context_length, length.batch_size
    plan.global_batch_size, plan.steps = length.windows_per_step, length.steps
    per_window = run.state.tokens_per_window if data.text.has_corpus else data.context_length
    plan.tokens = round(length.windows_before(length.steps) * per_window)
    plan.decay_steps = model.hparams["decay_steps"] or run.state.horizon or length.steps
    plan.warmup_steps = warmup_steps(model.hparams["warmup"], plan.decay_steps)
    if changes := model.hparams.get("decay_changes"):
        plan.decay_steps = changes[max(changes, key=int)]
    plan.gradient_clip = trainer.gradient_clip_val

    validates = trainer.limit_val_batches != 0
    plan.validate_every = length.validate_every if validates else 0
    stopping, last = run.callback(EarlyStopping), run.callback(LastCheckpoint)
    plan.patience = stopping.patience if stopping and stopping.patience < sys.maxsize else None
    if isinstance(limit := run.trainer.limit_val_batches, int):
        scored = limit * data.batch_size * data.context_length * run.trainer.world_size
        plan.val_tokens = min(plan.val_tokens or scored, scored)
    elif plan.val_tokens:
        plan.val_tokens *= limit
    plan.checkpoints_kept = run.checkpoints_kept
    plan.checkpoint_minutes = last.every_n_seconds / 60 if last and last.every_n_seconds else None

    strategy = settings["trainer"]["strategy"]
    plan.nodes, plan.devices_per_node = run.trainer.num_nodes, run.trainer.num_devices
    plan.zero_stage = 3 if strategy in SHARDED else 1 if strategy == "zero" else 0
    precision = str(run.start.precision)
    plan.precision = precision_name(precision) if not precision.startswith("64") else "fp32"
    plan.loss_scaling = precision in ("16", "16-mixed")
    plan.master_weights = not precision.endswith("16-true")
    muon, hybrid = model.hparams.get("optimizer") == "muon", strategy == "fsdp2_hybrid"
    averages = bool(run.callback(WeightAverage))
    plan.engine = Engine(shape, False, True, muon, length.accumulation, hybrid, averages)
    trained = set(model_parameters(model)) & set(trained_parameters(model).values())
    plan.engine.trained = sum(p.numel() for p in trained) / plan.parameters
    plan.engine.held_beside = sum(p.numel() for p in model.parameters()) / plan.parameters - 1
    plan.engine.fuses_loss = is_worth_fusing(model)
    plan.engine.flops_per_token = flops_per_token(model.network, data.context_length)
    if run.start.device:
        plan = on_device(plan, run.start.device)
        plan.device_memory_gb = facts.get("device_memory_gb", plan.device_memory_gb)
        plan.disk_gb = free_bytes(run.root) / 1e9
    if plan.checkpoints_kept and settings["checkpoint"]["background"]:
        plan = _with_background_saves(
            plan, if_it_fits=settings["checkpoint"]["background"] == "auto"
        )
    return plan


def _for_another_text(reasons: dict[str, Any], paths: tuple[str, ...]) -> set[str]:
    """A shipped config's reasons hold for its own text alone, also in a copy of that config."""
    shipped = [file.read_text("utf-8") for file in (ROOT / "configs").glob("*.yaml")]
    homes = {key: [s for s in shipped if f"{key}: {why}\n" in s] for key, why in reasons.items()}
    return {
        key for key, found in homes.items() if found and not any(_names(s, paths) for s in found)
    }


def _names(config: str, paths: tuple[str, ...]) -> bool:
    """Whether that is the config's text, under its own name or as a copy."""
    if len(paths) > 1 or not (own := re.search(r"^ +path: (\S+)", config, re.MULTILINE)):
        return False
    copy = locate(paths[0])
    if own[1] == paths[0] or not copy.is_file() or copy.stat().st_size > _LARGEST_SHIPPED_TEXT:
        return own[1] == paths[0]
    sha256, bundled = file_sha256(copy), ROOT / own[1]
    return own[1].endswith(sha256) or (bundled.is_file() and file_sha256(bundled) == sha256)


def _with_background_saves(plan: Plan, if_it_fits: bool) -> Plan:
    assert plan.engine
    saving = replace(plan, engine=replace(plan.engine, saves_in_background=True))
    needed = estimate(saving, plan.zero_stage or 0)
    fits = needed.total <= LARGEST_SHARE_OF_MEMORY * (plan.device_memory_gb or 0) * 1e9
    is_worth_it = needed.weights + needed.optimizer >= SMALLEST_IN_BACKGROUND
    return saving if not if_it_fits or (fits and is_worth_it) else plan


def on_device(plan: Plan, device: torch.device) -> Plan:
    """For one of this machine's devices. Processes on a CPU share its memory."""
    assert plan.engine
    on_cpu, memory = device.type == "cpu", memory_bytes(device)
    sharing = plan.devices_per_node or 1 if on_cpu else 1
    return replace(
        plan,
        engine=replace(
            plan.engine, on_cpu=on_cpu, on_mps=device.type == "mps", has_bf16=has_bf16(device)
        ),
        gpu=device_name(device) if device.type == "cuda" else None,
        device_memory_gb=memory and memory / sharing / 1e9,
    )


def _state_data(run: Run, data: TextDataModule, plan: Plan) -> RunLength:
    text = data.text.reading
    filters = text.min_chars > 0 or min(text.max_symbol_share, text.max_repeated_lines) < 1
    plan.dedup, plan.quality_filter = text.dedup != "none", filters
    if not data.text.has_corpus:
        assert plan.unique_tokens
        names = [f"{Place(path)} (not at hand, so not measured)" for path in text.paths]
        plan.sources = dict(zip_longest(names, data.settings.weights or []))
        plan.val_tokens = None if text.val_paths else text.val_fraction * plan.unique_tokens
        plan.test_tokens = None if text.test_paths else text.test_fraction * plan.unique_tokens
        windows = int(plan.unique_tokens // (data.settings.stride or data.context_length))
        sizes = data.batch_size, data.settings.global_batch_size
        run.state.planned = plan_length(run.trainer, windows, *sizes)
        return run.state.planned
    data.text.check_text("val")
    card = data.text.card
    plan.sources = {s.name: s.share for s in card.sources if s.is_for_training}
    plan.unique_tokens, plan.documents = card.parts["train"].tokens, card.parts["train"].documents
    plan.val_tokens, plan.test_tokens = card.parts["val"].tokens, card.parts["test"].tokens
    plan.val_overlap, plan.bytes_per_token = card.val_overlap, card.bytes_per_token
    return run.state.planned or plan_steps(run.trainer, run.module, data.train_dataloader())


def count_unseen_tokens(corpus: Corpus) -> int:
    seen = np.zeros(corpus.tokenizer.vocab_size, bool)
    for start in range(0, corpus.card.parts["train"].tokens, _TOKENS_AT_ONCE):
        seen[corpus.tokens("train", start, _TOKENS_AT_ONCE)] = True
    return int((~seen).sum())


def fits_alone(plan: Plan, device: torch.device) -> Finding:
    """The memory check for one process's batch on one of this machine's devices."""
    alone = replace(plan, nodes=1, devices_per_node=1, zero_stage=0, reasons={})
    alone.precision = "fp32" if device.type == "cpu" else plan.precision
    return review_plan(on_device(alone, device), ["memory"])[0]


def review_before_fit(run: Run) -> list[str]:
    """Refuses what cannot run. Returns the challenges, unless the run has had them already."""
    plan = plan_of(run)
    findings = review_plan(plan, CHEAP_CHECKS)
    if (plan.parameters or 0) >= SMALLEST_MEASURED_PARAMETERS:
        findings += review_plan(plan, SCALING_CHECKS)
    for finding in findings:
        if finding.status == "fail":
            raise UserError(
                f"{finding.message} {finding.remedy}\n"
                "review shows the working. If there is more memory, state plan.device_memory_gb."
            )
    challenges = [f"{each.message} {each.remedy}" for each in findings if each.status == "warn"]
    return [] if run.checkpoint else challenges
