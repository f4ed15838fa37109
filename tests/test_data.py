"""Data sets, samplers, collation and the loader."""

import collections
import gc
import json
import threading
from collections import UserDict, deque
from types import MappingProxyType

import numpy as np
import pytest
import torch
from modes import replayed

import gradloom as gl
from gradloom.utils import data
from gradloom.utils.data import DataLoader

Pair = collections.namedtuple("Pair", "left right")


def plain(batch):
    """Either library's batch as comparable Python values."""
    if isinstance(batch, gl.Tensor | torch.Tensor):
        return str(batch.dtype).partition(".")[2], tuple(batch.shape), batch.tolist()
    if isinstance(batch, dict):
        return {key: plain(value) for key, value in batch.items()}
    return (type(batch), *map(plain, batch)) if isinstance(batch, list | tuple) else batch


def seeded(seed):
    return gl.Generator().manual_seed(seed)


class Noisy(data.Dataset):
    def __len__(self):
        return 23

    def __getitem__(self, index):
        return index, gl.rand(2)


class NoisyStream(data.IterableDataset):
    def __iter__(self):
        assert data.get_worker_info() is None
        return ((index, gl.rand(2)) for index in gl.randperm(23).tolist())


class OwnSampler(data.Sampler):
    def __iter__(self):
        return iter(gl.randperm(23).tolist())


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 4},
        {"batch_size": 4, "drop_last": True},
        {"batch_size": None},
        {"batch_size": 2, "sampler": [5, -1, 5]},
        {"batch_sampler": [[1], [0, 3, 2]]},
        {"batch_size": 3, "collate_fn": len},
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["tensors", "subset", "joined", "containers"])
def test_batches_match_pytorch(kind, options):
    results = []
    for library in (gl, torch):
        module, x = library.utils.data, library.arange(30.0).view(3, 10).t()
        tensors = module.TensorDataset(x, library.arange(10), x > 12)
        dataset = {
            "tensors": tensors,
            "subset": module.Subset(module.Subset(tensors, range(9, 0, -1)), [8, 0, 1, 2, 2, 5]),
            "joined": tensors + module.Subset(tensors, [3]),
            "containers": [
                {"a": Pair(np.full(2, n, "int32"), n / 2), "b": (str(n), n, n > 2, np.float32(n))}
                for n in range(7)
            ],
        }[kind]
        loader = module.DataLoader(dataset, **options)
        results.append([len(loader), *map(plain, loader)])
    assert results[0] == results[1]


def test_a_tensor_data_set_takes_one_launch_a_tensor_unless_a_subclass_changes_it():
    class Doubled(data.TensorDataset):
        def __getitem__(self, index):
            return self.tensors[0][index] * 2

    batches = iter(DataLoader(data.TensorDataset(gl.ones(64, 3), gl.ones(64)), 64))
    before = gl.counters("cpu").launches
    next(batches)
    assert gl.counters("cpu").launches - before == 2
    assert next(iter(DataLoader(Doubled(gl.arange(3)), 3))).tolist() == [0, 2, 4]
    with pytest.raises(IndexError, match="index 3 is out of range"):
        list(DataLoader(data.TensorDataset(gl.arange(3)), batch_sampler=[[0, 3]]))


LOADERS = {
    "shuffled": lambda **o: DataLoader(Noisy(), 4, shuffle=True, **o),
    "seeded": lambda **o: DataLoader(Noisy(), 4, shuffle=True, generator=seeded(1), **o),
    "seeded sampler": lambda **o: DataLoader(
        Noisy(), 4, sampler=data.RandomSampler(Noisy(), generator=seeded(2)), **o
    ),
    "own sampler": lambda **o: DataLoader(Noisy(), 4, sampler=OwnSampler(), **o),
    "stream": lambda **o: DataLoader(NoisyStream(), 4, **o),
}


@pytest.mark.parametrize("name", LOADERS)
def test_epochs_differ_but_do_not_depend_on_the_workers(name):
    runs = []
    for workers in (0, 1, 3):
        gl.manual_seed(5)
        loader = LOADERS[name](num_workers=workers, worker_init_fn=gl.manual_seed)
        # The draw beside each batch stands for dropout in the training step.
        runs.append(
            [[(*map(gl.Tensor.tolist, b), gl.rand(1).item()) for b in loader] for _ in "ab"]
        )
    assert runs[0] == runs[1] == runs[2]
    orders = [[index for batch in epoch for index in batch[0]] for epoch in runs[0]]
    assert orders[0] != orders[1]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(23))
    assert len({tuple(row) for epoch in runs[0] for batch in epoch for row in batch[1]}) == 46


@pytest.mark.parametrize("taken", [0, 2, 6, 7])
@pytest.mark.parametrize("name", LOADERS)
def test_resume_is_exact(name, taken):
    first = LOADERS[name](num_workers=2)
    list(first)
    batches = iter(first)
    for _ in range(taken):
        next(batches, None)
    saved, random_state = json.dumps(first.state_dict()), gl.get_rng_state()
    expected = [*batches, *first]

    second = LOADERS[name]()
    second.load_state_dict(json.loads(saved))
    assert second.state_dict() == json.loads(saved)
    gl.set_rng_state(random_state)
    got = [*second, *(second if taken < 7 else ())]
    assert plain(got) == plain(expected)


def test_the_state_of_another_loader_is_refused():
    with pytest.raises(ValueError, match="'batch_size': 5"):
        DataLoader(Noisy(), 5).load_state_dict(DataLoader(Noisy(), 4).state_dict())


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("error", "seen"), [(KeyError, KeyError), (StopIteration, RuntimeError)])
def test_an_error_arrives_in_its_batchs_turn(workers, error, seen):
    def collate(samples):
        if samples == [2]:
            raise error("broken")
        return samples

    batches = iter(DataLoader(range(5), num_workers=workers, collate_fn=collate))
    assert [next(batches), next(batches)] == [[0], [1]]
    with pytest.raises(seen):
        next(batches)
    assert list(batches) == [[3], [4]]


def test_threads_end_when_an_epoch_is_abandoned_or_times_out():
    before, release = set(threading.enumerate()), threading.Event()
    batches = iter(
        DataLoader(range(99), num_workers=2, collate_fn=lambda _: release.wait(), timeout=0.01)
    )
    with pytest.raises(TimeoutError, match="no batch"):
        next(batches)
    threads = set(threading.enumerate()) - before
    del batches
    gc.collect()
    release.set()
    for thread in threads:
        thread.join(30)
    assert threads and not any(thread.is_alive() for thread in threads)


def test_loading_inside_a_compiled_function_is_refused():
    batches = iter(DataLoader(range(5)))
    with pytest.raises(gl.CompileError, match="pass the batch"):
        replayed(lambda: next(batches))()


def test_samplers():
    drawn = list(data.RandomSampler(range(5), num_samples=12))
    assert sorted(drawn[:5]) == sorted(drawn[5:10]) == list(range(5)) and len(drawn) == 12
    assert len(set(data.RandomSampler(range(100), replacement=True))) < 90
    assert sorted(data.SubsetRandomSampler(gl.tensor([7, 3, 9]))) == [3, 7, 9]
    counts = np.bincount(list(data.WeightedRandomSampler(gl.tensor([1.0, 0, 3]), 4000)))
    np.testing.assert_allclose(counts, [1000, 0, 3000], rtol=0.1)
    assert sorted(data.WeightedRandomSampler([1, 0, 99], 2, replacement=False)) == [0, 2]


@pytest.mark.parametrize(("lengths", "sizes"), [([8, 3], [8, 3]), ([0.3, 0.3, 0.4], [4, 3, 4])])
def test_random_split(lengths, sizes):
    first, second = (
        [list(part) for part in data.random_split(range(11), lengths, seeded(3))] for _ in "ab"
    )
    joined = [index for part in first for index in part]
    assert first == second and list(map(len, first)) == sizes
    assert sorted(joined) == list(range(11)) != joined


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: DataLoader(range(3), 0), ValueError, "batch_size"),
        (lambda: DataLoader(range(3), num_workers=-1), ValueError, "num_workers"),
        (lambda: DataLoader(range(3), shuffle=True, sampler=[0]), ValueError, "both"),
        (lambda: DataLoader(range(3), 2, batch_sampler=[[0]]), ValueError, "batch_sampler"),
        (lambda: DataLoader(NoisyStream(), shuffle=True), ValueError, "order"),
        (lambda: DataLoader([], shuffle=True), ValueError, "empty"),
        (lambda: DataLoader(iter([1])), TypeError, "IterableDataset"),
        (lambda: data.TensorDataset(gl.ones(2), gl.ones(3)), ValueError, r"\[\[2\], \[3\]\]"),
        (lambda: data.TensorDataset(np.ones(2)), TypeError, "Tensor"),
        (lambda: data.ConcatDataset([range(2)])[-3], IndexError, "-3"),
        (lambda: data.random_split(range(5), [2, 2]), ValueError, "add up to 5"),
        (lambda: data.random_split(range(5), [1.5, -0.5]), ValueError, "add up to 5"),
        (lambda: data.WeightedRandomSampler([1, -1], 1), ValueError, "-1"),
        (lambda: data.WeightedRandomSampler([1, 0], 2, False), ValueError, "2 positive"),
        (lambda: data.default_collate([gl.ones(2), gl.ones(3)]), ValueError, r"\[2\] and \[3\]"),
        (lambda: data.default_collate([np.ones(2), np.ones(3)]), ValueError, "collate_fn"),
        (lambda: data.default_collate([[1], [1, 2]]), ValueError, "length"),
        (lambda: data.default_collate([{"a": 1}, {"b": 1}]), ValueError, "keys"),
        (lambda: data.default_collate([1, None]), TypeError, "int and NoneType"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def outline(value):
    """The same for equal batches of either library."""
    if hasattr(value, "is_leaf"):
        return str(value.dtype).partition(".")[2], value.tolist()
    if hasattr(value, "keys"):
        return type(value), {key: outline(value[key]) for key in value}
    is_sequence = isinstance(value, list | tuple | deque)
    return (type(value), [outline(each) for each in value]) if is_sequence else repr(value)


@pytest.mark.parametrize(
    "batch",
    [
        [UserDict(a=1), UserDict(a=2)],
        [MappingProxyType({"a": 1.0})] * 2,
        [{"a": 1}, {"a": 2, "b": 3}],
        [deque([1, "a"])] * 2,
        [range(2)] * 2,
        [1, 2.5],
        [2.5, 1],
        [np.float32(1), 1.0],
        [np.ones(1, "f4"), np.ones(1)],
        [np.ones(1, "f4"), np.ones(1, "i8")],
    ],
    ids=repr,
)
def test_containers_and_mixed_types_collate_as_in_pytorch(batch):
    before = repr(batch)
    for name in ("default_collate", "default_convert"):
        ours, theirs = getattr(data, name)(batch), getattr(torch.utils.data, name)(batch)
        assert outline(ours) == outline(theirs) and repr(batch) == before


def test_stacked_and_chained_data_sets():
    def batches(lib):
        class Stream(lib.IterableDataset[int]):
            def __iter__(self):
                return iter(range(3))

        named = lib.StackDataset(x=range(5), y=lib.Subset(range(9), range(4, 9)))
        sets = named, lib.StackDataset(range(3), "abc"), Stream() + Stream()
        return [list(lib.DataLoader(each, 2)) for each in sets], named[1], len(named)

    assert outline(batches(data)) == outline(batches(torch.utils.data))
    with pytest.raises(ValueError, match=r"one length, got \[1, 2\]"):
        data.StackDataset([1], [1, 2])


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("size", [0, 1, 6, 7])
def test_ranks_share_a_data_set_as_in_pytorch(size, drop_last):
    def shares(lib, shuffle, epoch=0):
        samplers = [
            lib.DistributedSampler(range(size), 3, rank, shuffle, 5, drop_last) for rank in range(3)
        ]
        for sampler in samplers:
            sampler.set_epoch(epoch)
        return [list(each) for each in samplers]

    assert shares(data, False) == shares(torch.utils.data, False)
    if size == 6:
        assert sorted(np.ravel(shares(data, True))) == list(range(6))
        assert shares(data, True) == shares(data, True) != shares(data, True, epoch=1)
