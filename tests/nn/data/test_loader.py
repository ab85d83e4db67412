import multiprocessing
import os
import random
import time
from collections import namedtuple

import numpy as np
import pytest

import tinygrad_ko as tk
from nn import data
from tinygrad_ko.torch import Generator

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*")

Point = namedtuple("Point", "x y")


class Draws(data.Dataset):
    def __init__(self):
        self.own = [np.random.default_rng(0), np.random.RandomState(0), random.Random(0)]

    def __len__(self):
        return 6

    def __getitem__(self, index):
        draws = [generator.random() for generator in (np.random, random, *self.own)]
        return index, np.array([tk.rand(1).item(), *draws])


class Count(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        return iter(range(9) if info is None else range(info.id, 9, info.num_workers))


def lists(loader):
    return [batch.tolist() for batch in loader]


@pytest.mark.parametrize("drop_last", [False, True])
def test_batches_are_pytorchs(drop_last):
    torch = pytest.importorskip("torch")
    examples = [
        {"a": (np.full((2, 3), i, "f4"), i, i / 2, i > 2), "name": str(i), "p": Point(i, [i, 1])}
        for i in range(7)
    ]
    ours = data.DataLoader(examples, 3, drop_last=drop_last)
    theirs = torch.utils.data.DataLoader(examples, 3, drop_last=drop_last)
    assert len(ours) == len(theirs)
    for mine, other in zip(ours, theirs, strict=True):
        (found, form), (expected, their_form) = tk.trees.flatten(mine), tk.trees.flatten(other)
        assert form == their_form
        for x, y in zip(found, expected, strict=True):
            np.testing.assert_array_equal(np.asarray(x), np.asarray(y), strict=True)


def test_shuffling_is_new_each_epoch_and_follows_the_seed():
    def epochs(seed, **options):
        tk.manual_seed(seed)
        loader = data.DataLoader(range(20), 8, shuffle=True, **options)
        return [sum(lists(loader), []) for _ in range(2)]

    first, second = epochs(0)
    assert sorted(first) == sorted(second) == list(range(20)) and first != second
    assert epochs(0) == [first, second] != epochs(1)
    for make in (np.random.default_rng, Generator().manual_seed):
        own = epochs(0, generator=make(5))
        assert own == epochs(1, generator=make(5)) and own[0] != own[1]


def test_a_tensor_dataset_gives_the_same_by_rows_and_at_once():
    x = np.arange(20.0).reshape(10, 2)
    part = data.Subset(data.Subset(data.TensorDataset(x, tk.arange(10)), range(1, 9)), [7, 0, 3])
    for collate in (None, lambda examples: data.default_collate(examples)):
        ((rows, labels),) = data.DataLoader(part, 3, collate_fn=collate)
        assert (rows.tolist(), labels.tolist()) == (x[[8, 1, 4]].tolist(), [8, 1, 4])


def test_integers_keep_floats_narrow_as_in_pytorch():
    arrays = np.ones(4, np.float32), np.arange(1, 5)
    for dataset in (data.TensorDataset(*arrays), list(zip(*arrays, strict=True))):
        sums, lengths = next(iter(data.DataLoader(dataset, 4)))
        assert (sums / lengths).dtype == np.float32


def test_splitting_and_joining():
    parts = data.random_split(range(10), [0.34, 0.33, 0.33])
    assert list(map(len, parts)) == [4, 3, 3]
    joined = parts[0] + parts[1] + parts[2]
    assert sorted(joined) == list(range(10)) and joined[-1] == parts[2][2]
    assert list(map(len, data.random_split(range(10), [7, 0, 3]))) == [7, 0, 3]
    assert lists(data.DataLoader(Count() + Count(), 10)) == [[*range(9), 0], [*range(1, 9)]]


def test_samplers():
    tk.manual_seed(0)
    weighted = list(data.WeightedRandomSampler(tk.Tensor([0, 1, 3]), 4000))
    assert np.bincount(weighted) / 4000 == pytest.approx([0, 0.25, 0.75], abs=0.03)
    assert sorted(data.WeightedRandomSampler([1, 0, 9], 2, replacement=False)) == [0, 2]
    assert np.bincount(list(data.RandomSampler(range(4), num_samples=8))).tolist() == [2] * 4
    assert len(list(data.RandomSampler(range(4), replacement=True, num_samples=5000))) == 5000
    assert sorted(data.SubsetRandomSampler([5, 3, 8])) == [3, 5, 8]
    assert lists(data.DataLoader(range(9), batch_sampler=[[4], [2, 0]])) == [[4], [2, 0]]
    assert list(data.DataLoader(range(9), None, sampler=[3, 0])) == [3, 0]


def test_workers_keep_the_order_and_draw_anew_but_repeatably():
    def epochs(**options):
        tk.manual_seed(0)
        loader = data.DataLoader(Draws(), 2, shuffle=True, **options)
        batches = [batch for _ in range(2) for batch in loader]
        return [np.concatenate(part).tolist() for part in zip(*batches, strict=True)]

    order, draws = epochs(num_workers=2, persistent_workers=True)
    assert len(np.unique(draws)) == 72
    assert epochs(num_workers=2) == [order, draws]
    tk.manual_seed(0)
    assert order[:6] == sum(lists(data.DataLoader(range(6), 2, shuffle=True)), [])
    assert not multiprocessing.active_children()


def test_spawned_workers_share_out_a_stream():
    loader = data.DataLoader(Count(), 2, num_workers=2, multiprocessing_context="spawn")
    assert lists(loader) == [[0, 2], [1, 3], [4, 6], [5, 7], [8]]


def exit_at_once(examples):
    os._exit(7)


def dawdle(examples):
    time.sleep(600)


def test_trouble_in_a_worker_reaches_the_loop_and_leaves_no_process():
    with pytest.raises(IndexError, match="(?s)out of range.*In worker 0"):
        list(data.DataLoader(range(3), sampler=[0, 5], num_workers=1))
    with pytest.raises(RuntimeError, match="Worker 0 .* status 7"):
        list(data.DataLoader(range(3), collate_fn=exit_at_once, num_workers=1))
    with pytest.raises(TimeoutError, match="no batch in 0.1 s"):
        list(data.DataLoader(range(3), collate_fn=dawdle, num_workers=1, timeout=0.1))
    assert next(iter(data.DataLoader(range(99), num_workers=1))).item() == 0
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: data.DataLoader(range(3), 0), "batch_size"),
        (lambda: data.DataLoader(range(3), shuffle=True, sampler=[0]), "Pass one"),
        (lambda: data.DataLoader(Count(), shuffle=True), "no indices"),
        (lambda: data.DataLoader(iter([])), "takes a Dataset"),
        (lambda: list(data.DataLoader(data.Dataset())), "must define __len__"),
        (lambda: list(data.DataLoader(range(3), generator=3)), "default_rng"),
        (lambda: data.default_collate([{"x": np.ones(2)}, {"x": np.ones(3)}]), r"\(3,\) at \['x'"),
        (lambda: data.default_collate([[1], [1, 2]]), "different items.*collate_fn"),
        (lambda: data.default_collate([None]), "NoneType"),
        (lambda: data.TensorDataset(np.ones(2), np.ones(3)), "equal length"),
        (lambda: data.Subset(range(2), np.array([True, False])), "not a mask"),
        (lambda: data.random_split(range(10), [5, 4]), "sum neither"),
    ],
)
def test_mistakes_are_named(use, message):
    with pytest.raises((TypeError, ValueError), match=message):
        use()
