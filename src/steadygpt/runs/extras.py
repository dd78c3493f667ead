"""What we add to Lightning's checkpoint. It is a type, and nothing needs it at run time."""

from typing import Any, TypedDict


class Extras(TypedDict, total=False):
    """What a checkpoint holds under `checkpoint.OUR_KEY`."""

    format_version: int

    # The model.
    architecture: dict[str, Any] | None  # the GPT's sizes and options. None if it was changed
    base_architecture: dict[str, Any] | None  # the same for a changed GPT. None for another network
    family: dict[str, Any]  # only for a model of another family; see model/family.py
    is_stock_family: bool  # whether that model is as the add-on builds it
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
