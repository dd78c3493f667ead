"""The names that the latest release's manual shows are still there. Their defaults may improve."""

import inspect
import json
import re
from dataclasses import fields
from pathlib import Path
from unittest import mock

import pytest
import yaml

import steadygpt
from steadygpt.settings import GROUPS
from tests.helpers import COMMANDS, ROOT, during_step
from tests.skipping import EVERY_ADDON
from tests.support.run_state import curves

METHODS = (
    "GPTModule.language_model GPTModule.loss GPT.make_block LanguageModel.generate "
    "LanguageModel.stream LanguageModel.score LanguageModel.chat LanguageModel.stream_chat "
    "LanguageModel.log_likelihoods"
)
RATES = "--cpu_flops 5e10 --gpu_flops 1e13"
COSTS = {
    "matmul": "--size 64",
    "elementwise": "--elements 9",
    "allreduce": "--parameters 1M --devices 2",
    "transfer": "--samples 2 --shape 8",
    "claim": "--size 64 --seconds 1",
}


def keys_of(value, prefix=""):
    if isinstance(value, dict):
        nested = (keys_of(item, f"{prefix}{key}.") for key, item in value.items())
        return {f"{prefix}{key}" for key in value}.union(*nested)
    return (
        set().union(*(keys_of(item, prefix) for item in value))
        if isinstance(value, list)
        else set()
    )


def signatures():
    for name in (*steadygpt.__all__, *METHODS.split()):
        yield name
        owner, _, method = name.partition(".")
        found = getattr(getattr(steadygpt, owner), method) if method else getattr(steadygpt, owner)
        if name != "UserError":
            for place, each in enumerate(inspect.signature(found).parameters.values()):
                if each.kind is each.POSITIONAL_OR_KEYWORD:
                    yield f"{name}({place}: {each.name})"
                elif each.kind is each.KEYWORD_ONLY:
                    yield f"{name}({each.name})"
    for name, group in (("GPTModule", "model"), ("TextDataModule", "data")):  # its `**settings`
        yield from (f"{name}({each.name})" for each in fields(GROUPS[group]))


def surface(project):
    """Lines of text, by kind."""
    steady, run = project.steady, project.run()
    found = {"python": set(signatures()), "flags": set(), "json": set()}
    for command in (*COMMANDS, *(f"cost {case}" for case in COSTS)):
        options = re.findall(
            r"^  (-.*?)(?:  |$)", steady(*command.split(), "--help", "all").ok().out, re.M
        )
        flags = re.findall(r"(?<!\S)--\w+(?![\w.+])", " ".join(options))
        if command not in ("validate", "test", "prepare"):  # which share fit's parser
            found["flags"] |= {command, *(f"{command} {flag}" for flag in flags)}
    printed = yaml.safe_load(steady("fit", "--print_config").ok().out)
    groups = {k: v if isinstance(v, dict) else {"": v} for k, v in printed.items()}
    found["settings"] = {f"{k}.{name}".rstrip(".") for k, group in groups.items() for name in group}

    statuses = {
        "signal": project.interrupt(5, "--data.test_fraction=0.1"),
        "finished": project.resume(),
    }
    with during_step(2, lambda module: module.network.head.weight.data.fill_(float("nan"))):
        statuses["diverged"] = project.fit()
    statuses["mistake"] = project.fit("--model.n_heads=3")
    statuses["out of time"] = project.fit("--trainer.max_time=00:00:00:00")
    statuses["strict review"] = steady("review", "--config", project.config, "--strict")
    found["statuses"] = {f"{name}: {result.status}" for name, result in statuses.items()}
    found["scalars"] = set(curves(run))
    found["files"] = {
        re.sub(r"=[\d.]*\d|(?<=tfevents).*", "", path.name) for path in run.rglob("*")
    }

    commands = {
        **dict.fromkeys(("prepare", "review", "bench"), ("--config", project.config)),
        **dict.fromkeys(("validate", "test"), ("--ckpt_path", run)),
        "evaluate": (run, "--text", project.text),
        "report": (run,),
        "compare": (run, project.run(1)),
        **{f"cost {case}": f"{flags} {RATES}".split() for case, flags in COSTS.items()},
    }
    with mock.patch("steadygpt.addons.review.device_bench.SIZES", (8,)):
        printed = {
            name: steady(*name.split(), *more, "--json").json() for name, more in commands.items()
        }
    printed |= {name: json.loads((run / name).read_text()) for name in ("run.json", "timing.json")}
    for name, value in printed.items():
        keys = (key for key in keys_of(value) if not key.startswith(("config.", "settings.")))
        found["json"] |= {f"{name}: {key}" for key in keys}
    return found


@pytest.mark.slow
@pytest.mark.needs_addon(*EVERY_ADDON)
def test_every_name_in_the_released_manual_is_still_there(project):
    released = json.loads(Path(ROOT, "tests/fixtures/released_names.json").read_text())
    today = surface(project)
    lost = {kind: sorted(set(lines) - today[kind]) for kind, lines in released.items()}
    assert lost == {kind: [] for kind in today}
