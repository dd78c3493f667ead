"""What differs between runs: settings, hardware, versions, and hashes of data, weights and code.

A *fact* is any such value, under the key by which `compare` shows it. A difference is a *cause*
unless another difference explains it, as another seed explains other initial weights.
"""

from dataclasses import dataclass
from typing import Any

from steadygpt.addons.reports.history import History
from steadygpt.runs.settings import declared
from steadygpt.support.declaring import Decides

_NETWORK_SETTINGS = declared(Decides.NETWORK)
_SPLIT_SETTINGS = declared(Decides.SPLIT)
_TOKENIZER_SETTINGS = declared(Decides.TOKENIZER)
_BATCH_SETTINGS = declared(Decides.BATCHES)
_SETTINGS_WITHOUT_EFFECT = (*declared(Decides.NOTHING), "plan.")

# The entries of `run.json` that are compared, besides its settings, hashes and versions.
_RECORDED_FACTS = (
    "device",
    "device_name",
    "precision",
    "processes",
    "threads",
    "seed",
    "git_commit",
    "earlier_cores",
    "changed_settings",
)

# The key under which each hash is shown, and its name in `run.json`.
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
_SHOWN_HASH_LENGTH = 12

# The most likely cause first. A name that ends in a dot stands for the rest of its group.
_LIKELIEST_FIRST = (
    # The machine and the seed
    *("device", "device_name", "precision", "processes", "trainer.strategy", "threads", "seed"),
    # The network
    *_NETWORK_SETTINGS,
    *("network_code", "core_code", "earlier_cores", "initial_weights"),
    # The data, from the text to the batches
    *("data.text", *_SPLIT_SETTINGS, "data.parts"),
    *(*_TOKENIZER_SETTINGS, "data.vocabulary", "data.tokens"),
    *(*_BATCH_SETTINGS, "data.", "batch_order"),
    # The recipe
    *("model.", "averaging.", "recovery.", "trainer.", "early_stopping.", "changed_settings"),
    # The software
    *("versions.", "git_commit"),
)

# A hash differs whenever one of these does. It is a cause of its own only if none of them does.
_TEXT_AND_SPLIT = ("data.text", *_SPLIT_SETTINGS)
_FOLLOWS_FROM = {
    "network_code": ("model.network", "model.class_path"),
    "core_code": ("versions.steadygpt",),
    "initial_weights": (
        "seed",
        *_NETWORK_SETTINGS,
        "network_code",
        "data.vocabulary",
        "data.context_length",
    ),
    "data.parts": _TEXT_AND_SPLIT,
    "data.vocabulary": (*_TEXT_AND_SPLIT, *_TOKENIZER_SETTINGS, "model.init_from"),
    "data.tokens": (*_TEXT_AND_SPLIT, "data.parts", "data.vocabulary"),
    "batch_order": ("seed", "processes", "data.tokens", *_BATCH_SETTINGS),
}

# These settings only name a thing, so they count only if that thing's hash differs too.
_HASH_OF_NAMED_THING = {"data.tokenizer": "data.vocabulary", "model.init_from": "initial_weights"}


@dataclass(frozen=True)
class Difference:
    """A fact whose value in run A is not that in run B."""

    key: str
    a: Any
    b: Any
    follows_from: str | None = None  # the key of another difference that explains this one


def differences(run_a: History, run_b: History) -> list[Difference]:
    """List the settings, hardware, versions and hashes that differ between two runs.

    The likeliest causes come first, and the differences that merely follow from another come last.
    A setting that only one run has is left out: the runs then used different versions of
    steadygpt, and that difference is listed.
    """
    facts_a = _facts(run_a)
    facts_b = _facts(run_b)
    unequal = [key for key in facts_a if key in facts_b and facts_a[key] != facts_b[key]]
    keys = [key for key in unequal if not _is_only_renamed(key, unequal)]
    keys.sort(key=_likelihood_rank)

    # Show the training texts' names before their hash, which alone would tell the user nothing.
    facts_a["data.text"] = f"{_source_names(run_a)} ({facts_a['data.text']})"
    facts_b["data.text"] = f"{_source_names(run_b)} ({facts_b['data.text']})"

    causes = []
    consequences = []
    for key in keys:
        # For example, other initial weights are only a consequence if the seed differs too.
        possible_causes = _FOLLOWS_FROM.get(key, ())
        # `keys` is sorted, so the first of these is the likeliest explanation.
        explaining_keys = [other for other in keys if other in possible_causes]
        if explaining_keys:
            consequences.append(Difference(key, facts_a[key], facts_b[key], explaining_keys[0]))
        else:
            causes.append(Difference(key, facts_a[key], facts_b[key]))
    return causes + consequences


def distinguishing_facts(runs: list[History]) -> dict[str, list[Any]]:
    """Return each setting, version or hash that differs from the first run's, with all its values.

    These are the columns of a report's ranking. One that merely follows from another is left out.
    """
    keys = []
    for run in runs[1:]:
        for difference in differences(runs[0], run):
            if not difference.follows_from and difference.key not in keys:
                keys.append(difference.key)

    facts_by_run = [_facts(run) for run in runs]
    values_by_key = {}
    for key in sorted(keys, key=_likelihood_rank):
        values_by_key[key] = [facts.get(key) for facts in facts_by_run]
    return values_by_key


def _facts(run: History) -> dict[str, Any]:
    """Gather all that a run's result may depend on, by the keys that `compare` shows."""
    record = run.record
    facts = {}
    for key, value in run.settings.items():
        if not key.startswith(_SETTINGS_WITHOUT_EFFECT):
            facts[key] = value
    for key in _RECORDED_FACTS:
        facts[key] = record.get(key)
    for key, recorded_name in _HASHES.items():
        digest = record["hashes"].get(recorded_name) or ""
        facts[key] = digest[:_SHOWN_HASH_LENGTH]
    for package, version in record["versions"].items():
        facts[f"versions.{package}"] = version
    return facts


def _is_only_renamed(key: str, unequal_keys: list[str]) -> bool:
    """Tell whether a differing setting is just another name for the same tokenizer or model.

    That is so if the hash of the named thing is not among `unequal_keys`. Such a setting cannot be
    why the runs differ.
    """
    return key in _HASH_OF_NAMED_THING and _HASH_OF_NAMED_THING[key] not in unequal_keys


def _likelihood_rank(key: str) -> int:
    """Return a sort key that puts the likeliest cause of a difference between two runs first.

    That is the key's index in `_LIKELIEST_FIRST`, or else its group's. Unlisted keys come last.
    """
    group = key.partition(".")[0] + "."  # "model." for "model.peak_lr"
    for name in (key, group):
        if name in _LIKELIEST_FIRST:
            return _LIKELIEST_FIRST.index(name)
    return len(_LIKELIEST_FIRST)


def _source_names(run: History) -> str:
    """List the names of a run's training texts. A user's own data module records no names."""
    return ", ".join(source["name"] for source in run.sources) or "your own data"
