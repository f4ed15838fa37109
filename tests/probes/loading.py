import inspect
import multiprocessing
import os
import random
import signal
import time
import warnings

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, get_worker_info
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from probes import raised, report

warnings.filterwarnings("ignore", "This DataLoader will create")


class Calling(Dataset[int]):
    def __init__(self, function, size=6):
        self.function, self.size = function, size

    def __getitem__(self, index):
        return self.function(index)

    def __len__(self):
        return self.size


class Uneven(IterableDataset):
    def __init__(self, *lengths):
        self.lengths, self.epochs = lengths, 0

    def __iter__(self):
        self.epochs += 1
        worker = info.id if (info := get_worker_info()) else 0
        return iter([100 * self.epochs + 10 * worker + n for n in range(self.lengths[worker])])

    def __len__(self):
        return sum(self.lengths)


def listed(loader):
    return [x.tolist() if torch.is_tensor(x) else x for x in loader]


def children():
    return len(multiprocessing.active_children())


def probe_attributes():
    loaders = DataLoader([1, 2]), DataLoader(Uneven(5), 2, num_workers=2, drop_last=True)
    facts = [
        {k: type(v).__name__ if hasattr(v, "__dict__") else v for k, v in vars(each).items()}
        for each in loaders
    ]
    parameters = inspect.signature(DataLoader).parameters.values()
    refused = [{"prefetch_factor": 2}, {"persistent_workers": True}, {"num_workers": -1}]
    errors = [raised(DataLoader, [1], **options) for options in refused]
    errors += [raised(setattr, loaders[0], "batch_size", 3)]
    return [
        facts,
        [(each.name, repr(each.default), each.kind) for each in parameters],
        [len(each) for each in loaders],
        hasattr(loaders[0], "state_dict"),
        [type(error).__name__ for error in errors],
    ]


def probe_streams_interleave():
    choose, found = random.Random(0), []
    for workers in (0, 1, 2, 3, 3, 3):
        stream = Uneven(*(choose.randrange(9) for _ in range(3)))
        size = choose.choice([None, 1, 2, 3])
        ahead = {"prefetch_factor": choose.randint(1, 3)} if workers else {}
        drop_last = bool(size) and choose.random() < 0.5
        found.append(
            listed(DataLoader(stream, size, num_workers=workers, drop_last=drop_last, **ahead))
        )
    return found


def probe_persistent_workers_keep_their_copies():
    loader = DataLoader(Uneven(7, 2), 2, num_workers=2, persistent_workers=True)
    found = [next(iter(loader)).tolist(), listed(loader), listed(loader), children()]
    fresh = DataLoader(Uneven(1, 1), num_workers=2)
    del loader
    return [*found, listed(fresh), listed(fresh), children()]


def probe_workers_have_their_own_seeds():
    def sample(index):
        info = get_worker_info()
        draws = random.random(), np.random.rand(), torch.rand(()).item()
        facts = [info.id, info.num_workers, info.dataset.mark, info.seed == torch.initial_seed()]
        return [*facts, torch.get_num_threads()], draws

    def epochs(seed):
        loader = DataLoader(
            Calling(sample),
            None,
            num_workers=2,
            worker_init_fn=lambda number: setattr(get_worker_info().dataset, "mark", number),
            generator=torch.Generator().manual_seed(seed),
        )
        return [*loader, *loader]

    first = epochs(1)
    distinct = len({number for _, draws in first for number in draws})
    return [facts for facts, _ in first], distinct, first == epochs(1), get_worker_info()


def probe_no_workers_draw_from_the_programs_generator():
    torch.manual_seed(3)
    batches = iter(DataLoader(Calling(lambda _: torch.rand(()))))
    torch.manual_seed(4)
    drawn = next(batches).item()
    torch.manual_seed(4)
    return drawn == torch.rand(()).item()


def probe_shuffling_follows_the_generator():
    def order(seed, workers):
        generator = torch.Generator().manual_seed(seed)
        return listed(DataLoader(range(20), 5, True, num_workers=workers, generator=generator))

    return order(1, 0) == order(1, 2), order(1, 0) == order(2, 0)


def probe_values_cross_unchanged():
    # Under the stand-in, this is still pending when the workers start.
    table = torch.arange(12.0).reshape(3, 4) * 2

    def sample(index):
        views = table.T, table[:0], table[index, 1], table.bfloat16(), table > 4
        return {
            "views": views,
            "large": torch.full((300_000 * index,), index),
            "text": "é" * 99_999,
        }

    found = [
        [[(str(x.dtype), x.tolist()) for x in y["views"]], y["large"].sum().item(), len(y["text"])]
        for y in list(DataLoader(Calling(sample, 3), None, num_workers=1))
    ]
    rows = DataLoader(TensorDataset(torch.arange(70_000)), 30_000, num_workers=2)
    return found, [x.sum().item() for (x,) in rows]


def probe_errors_come_in_their_turn():
    def sample(index):
        return {}["absent"] if index == 1 else index

    def fail(_):
        raise ValueError("no start")

    batches = iter(DataLoader(Calling(sample, 3), None, num_workers=2))
    first, error, last = next(batches), raised(next, batches), next(batches)
    lines = str(error).splitlines()
    early = raised(list, DataLoader([1], num_workers=1, worker_init_fn=fail))
    kinds = type(error).__name__, type(early).__name__
    return first, last, kinds, lines[:2], "in sample" in str(error), "no start" in str(early)


def probe_order_can_be_given_up():
    release = multiprocessing.Event()
    slow_start = Calling(lambda index: (index or release.wait(60), index)[1], 4)
    batches = iter(DataLoader(slow_start, None, num_workers=2, in_order=False))
    first = next(batches)
    release.set()
    return first, sorted([first, *batches])


def probe_break_ends_the_workers():
    before = children()
    for _ in DataLoader(range(99), num_workers=2):
        during = children()
        break
    return during - before, children() - before


def probe_collators_by_type():
    paths = {**default_collate_fn_map, type(None): lambda batch, collate_fn_map: len(batch)}
    return listed(collate([(1, None), (2, None)], collate_fn_map=paths))


def own_spawned_workers():
    rows = TensorDataset(torch.arange(4) * 2)
    return [
        x.tolist() for (x,) in DataLoader(rows, 2, num_workers=1, multiprocessing_context="spawn")
    ]


def own_failures():
    killed = Calling(lambda _: os.kill(os.getpid(), signal.SIGKILL))
    loaders = [
        DataLoader(killed, num_workers=2),
        DataLoader(Calling(lambda _: time.sleep(600)), num_workers=1, timeout=0.05),
        DataLoader(Calling(lambda _: lambda: 0), None, num_workers=1),
    ]
    return [str(raised(list, loader)) for loader in loaders], children()


def own_device_is_open_in_the_parent():
    total = torch.ones(2, device="cuda") * 2
    for batch in DataLoader(Calling(lambda index: torch.ones(2) * index), None, num_workers=2):
        total += batch.to("cuda")
    return total.tolist()


def hang():
    def sample(_):
        os.write(1, b"%d\n" % os.getpid())
        time.sleep(600)

    list(DataLoader(Calling(sample), num_workers=2))


if __name__ == "__main__":
    report(globals())
