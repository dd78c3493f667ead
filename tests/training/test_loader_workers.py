"""The workers of a training loader end with its pass, by public means alone."""

import ast
import multiprocessing
import os
import signal

import pytest
from torch.utils.data import DataLoader, Dataset

from steadygpt.training.resume.loaders import read
from tests.helpers import ROOT, posix_only

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Pids(Dataset):
    """Each item is the id of the process that read it."""

    def __init__(self, damaged=None):
        self.damaged = damaged

    def __len__(self):
        return 20

    def __getitem__(self, index):
        if index == self.damaged:
            raise ValueError("This item is damaged.")
        return os.getpid()


class KeepsItsIterator(DataLoader):
    """As a loader with a `state_dict` does."""

    def __iter__(self):
        self.batches = super().__iter__()
        return self.batches


def begin_a_pass(loader):
    """Return the batches after the first, and the workers."""
    others = set(multiprocessing.active_children())
    batches = read(loader)
    next(batches)
    return batches, set(multiprocessing.active_children()) - others


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("whole", [False, True])
def test_workers_are_asked_to_stop_when_the_pass_ends(persistent, whole):
    batches, workers = begin_a_pass(
        DataLoader(Pids(), num_workers=2, persistent_workers=persistent)
    )
    if whole:
        assert len(list(batches)) == 19
    batches.close()
    assert [worker.exitcode for worker in workers] == [0, 0]


def test_persistent_workers_start_anew():
    loader = DataLoader(Pids(), num_workers=1, persistent_workers=True)
    first, second = ({int(pid) for pid in read(loader)} for _ in range(2))
    assert len(first) == len(second) == 1 and first != second


def test_an_error_in_the_dataset_is_raised_and_the_workers_stop():
    batches, workers = begin_a_pass(DataLoader(Pids(damaged=5), num_workers=2))
    with pytest.raises(ValueError, match="This item is damaged"):
        list(batches)
    assert [worker.exitcode for worker in workers] == [0, 0]


def test_workers_end_although_the_loader_keeps_its_iterator():
    batches, workers = begin_a_pass(KeepsItsIterator(Pids(), num_workers=2))
    batches.close()
    assert [worker.is_alive() for worker in workers] == [False, False]


@posix_only
def test_workers_outlive_a_signal():
    batches, workers = begin_a_pass(DataLoader(Pids(), num_workers=2))
    for worker in workers:
        os.kill(worker.pid, signal.SIGINT)
        os.kill(worker.pid, signal.SIGTERM)
    assert len(list(batches)) == 19


@posix_only
@pytest.mark.slow
def test_a_killed_worker_is_an_error_and_the_others_end():
    batches, workers = begin_a_pass(DataLoader(Pids(), num_workers=2))
    victim = next(iter(workers))
    with pytest.raises(RuntimeError, match="DataLoader worker"):
        victim.kill()
        victim.join()
        list(batches)
    batches.close()
    assert [worker.is_alive() for worker in workers] == [False, False]


@pytest.mark.slow
def test_a_loader_keeps_its_own_way_of_starting_workers():
    loader = DataLoader(range(4), num_workers=1, multiprocessing_context="spawn")
    batches, (worker,) = begin_a_pass(loader)
    assert [int(batch) for batch in batches] == [1, 2, 3]
    assert isinstance(worker, multiprocessing.get_context("spawn").Process)
    assert loader.multiprocessing_context.get_start_method() == "spawn"


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def foreign_names(source):
    """Yield what a file imports, its strings, and the attributes that it takes of other objects."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            yield node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
        elif isinstance(node, ast.alias):
            yield from node.name.split(".")
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module or "").split(".")


def test_the_source_uses_no_private_name_of_the_dataloader():
    loader = DataLoader(range(4), num_workers=1)
    private = {*dir(loader), *dir(iter(loader)), "_utils", "_MultiProcessingDataLoaderIter"}
    private = set(filter(is_private, private))
    assert "_workers" in private
    for file in (ROOT / "src").rglob("*.py"):
        source = file.read_text("utf-8")
        if "torch.utils.data" in source:
            assert not private.intersection(foreign_names(source)), file
