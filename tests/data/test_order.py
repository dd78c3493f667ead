import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from steadygpt import TextDataModule
from steadygpt.data.tokens.windows import (
    WindowOrder,
    count_windows,
    shuffled,
)
from tests.helpers import STORY


@given(count=st.integers(1, 3000), seed=st.integers(0, 2**32 - 1))
def test_each_window_is_seen_once_an_epoch(count, seed):
    for epoch in shuffled(np.arange(3 * count), count, seed).reshape(3, count):
        assert sorted(epoch) == list(range(count))


def test_the_order_differs_by_epoch_and_by_seed_and_looks_random():
    first, second = shuffled(np.arange(2000), 1000, 0).reshape(2, 1000)
    for other in (second, shuffled(np.arange(1000), 1000, 1), np.arange(1000), np.roll(first, 1)):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.1


def test_a_trillion_windows_need_no_table():
    drawn = shuffled(np.arange(1000), 10**12, 0)
    assert len(set(drawn)) == 1000
    assert 0.45e12 < drawn.mean() < 0.55e12


@given(tokens=st.integers(0, 200), context=st.integers(1, 50), stride=st.integers(1, 60))
def test_windows_are_counted_as_the_reference_makes_them(tokens, context, stride):
    assert count_windows(tokens, context, stride) == len(range(0, tokens - context, stride))


@given(weights=st.lists(st.floats(0.1, 10), min_size=3, max_size=3), start=st.integers(0, 10**7))
def test_mixing_keeps_its_weights_and_resumes_exactly(weights, start):
    def order():
        return WindowOrder([101, 1001, 51], 10, 10, seed=3, weights=weights)

    starts = order().starts(start + np.arange(500))
    counts = np.histogram(starts, [0, 101, 1102, 1153])[0]
    assert counts == pytest.approx(500 * np.divide(weights, sum(weights)), abs=3)
    assert np.array_equal(order().starts(start + np.arange(137, 500)), starts[137:])


def test_in_a_mix_each_source_goes_through_all_its_windows_in_turn():
    starts = WindowOrder([101, 1001], 10, 10, seed=0, weights=[3, 1]).starts(np.arange(400))
    for epoch in starts[starts < 101].reshape(-1, 10):
        assert sorted(epoch) == list(range(0, 100, 10))
    assert sorted(starts[starts >= 101]) == list(range(101, 1101, 10))


def test_a_batch_is_the_text_at_its_starts_whatever_was_read_before():
    sizes = {"context_length": 8, "stride": 3, "shift_windows": False}
    data = TextDataModule(str(STORY), tokenizer="bytes", **sizes)
    tokens, loader = data.corpus.tokens("train"), data.train_dataloader()
    order, windows = WindowOrder([len(tokens)], 8, 3, seed=0), loader.dataset
    for position in (0, 4, 4096, 4100, 2, 10**6):
        inputs, targets = loader.collate_fn([windows[n] for n in loader.sampler.at(position, 4)])
        for row, start in enumerate(order.starts(position + np.arange(4))):
            assert inputs[row].tolist() == tokens[start : start + 8].tolist()
            assert targets[row].tolist() == tokens[start + 1 : start + 9].tolist()
    sent = pickle.dumps(windows)  # to a loader worker, which opens the file itself
    assert tokens.tobytes()[:64] not in sent
    assert pickle.loads(sent)[3][0].tolist() == windows[3][0].tolist()


@given(context=st.integers(1, 120), batch=st.integers(1, 9))
def test_validation_scores_every_token_after_the_first_once_and_in_order(story, context, batch):
    Path("a.txt").write_text(story[:970])
    data = TextDataModule("a.txt", tokenizer="bytes", context_length=context, batch_size=batch)
    corpus, batches = data.corpus, list(data.val_dataloader())
    inputs, targets = (np.concatenate([each[k].ravel() for each in batches]) for k in (0, 1))
    assert targets[targets >= 0].tolist() == corpus.tokens("val")[1:].tolist()
    assert inputs[targets >= 0].tolist() == corpus.tokens("val")[:-1].tolist()


def test_shifted_windows_keep_their_spacing_and_are_cut_anew_in_each_epoch():
    order = WindowOrder([1001], context_length=20, stride=20, seed=0, shift=True)
    epochs = np.sort(order.starts(np.arange(200)).reshape(4, 50))
    assert len(set(epochs[:, 0])) == 4 and epochs.max() + 20 < 1001
    assert (np.diff(epochs[:, :-1]) == 20).all()
