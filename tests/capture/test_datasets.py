"""What is found in a dataset before and between its epochs, and which settings that rules out."""

import functools
import itertools
import multiprocessing
import os
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import ChainDataset, ConcatDataset, DataLoader, Dataset, IterableDataset, Subset, TensorDataset
from torch.utils.data import get_worker_info as worker_info

from unstall.capture.datasets.facts import Inspector
from unstall.obstacles import Kind, obstacles_to
from unstall.timeline import facts

MODULE_GENERATOR = np.random.default_rng(0)
SIZES = {"side": 1}


class Rows(Dataset):
    def __init__(self, read=float, **attributes):
        vars(self).update(read=read, **attributes)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.read(index)


class Crops(Rows):
    def __getitem__(self, index):
        return self.rng.random()


class SeededBySample(Rows):
    def __getitem__(self, index):
        self.rng.seed(index)
        return self.rng.random()


class LazyGenerator(Rows):
    def __getitem__(self, index):
        if self.rng is None:
            self.rng = random.Random(0)
        return self.rng.random()


class LazyByWorker(Rows):
    def __getitem__(self, index):
        if self.rng is None:
            self.rng = random.Random(torch.initial_seed())
        return self.rng.random()


class Caching(Rows):
    def __getitem__(self, index):
        if self.handle is None:
            self.handle = iter([])
        if index not in self.cache:
            self.cache[index] = np.append([], index)
        return self.cache[index], self.handle is None


class Counting(Rows):
    def __getitem__(self, index):
        self.count += 1
        return index


class Reporting(Rows):
    def __getitem__(self, index):
        self.visited.append(index)
        return index


class Epochal(Rows):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return self.epoch


class SharedEpoch(Rows):
    def set_epoch(self, epoch):
        self.epoch.value = epoch

    def __getitem__(self, index):
        return self.epoch.value


class Noise(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator()

    def forward(self, index):
        return torch.rand(1, generator=self.generator)


class Stream(IterableDataset):
    def __init__(self, read=None, **attributes):
        vars(self).update(read=read, **attributes)

    def __iter__(self):
        return iter(self.read(torch.utils.data.get_worker_info()))


class Resuming(Stream):
    def __iter__(self):
        for position in range(self.position, self.position + 4):
            self.position = position + 1
            yield position


class Restarting(Stream):
    def __iter__(self):
        self.position = 0
        return self

    def __next__(self):
        self.position += 1
        return self.position


class Continuing(Stream):
    def __iter__(self):
        return itertools.islice(self.source, 4)


class Ranged(Stream):
    def __iter__(self):
        return iter(range(self.start, self.end))


def reseed(_):
    info = worker_info()
    info.dataset.rng = random.Random(info.seed)


def reseed_alike_each_epoch(worker):
    worker_info().dataset.rng = random.Random(worker)


def take_a_range(worker):
    info = torch.utils.data.get_worker_info()
    each = 8 // info.num_workers
    info.dataset.start, info.dataset.end = worker * each, (worker + 1) * each


def strided(info):
    number, count = (info.id, info.num_workers) if info else (0, 1)
    return (item for item in range(8) if item % count == number)


def seeded_only(info):
    seed = (3 * info.num_workers + info.id) % 2**32
    return random.Random(seed).sample(range(8), 8)


def shuffled_apart(info):
    items = list(range(8))
    random.shuffle(items)
    return items[info.id :: info.num_workers]


def shuffled_alike(info):
    items = list(range(8))
    random.Random(0).shuffle(items)
    return items[info.id :: info.num_workers]


def by_the_workers_seed(info):
    return [random.Random(info.seed).random() for _ in range(8 // info.num_workers + info.id)]


def kinds(inspector, loader, **values):
    is_stream = isinstance(loader.dataset, IterableDataset)
    note = facts.LoaderSettings(0, "Rows", iterable=is_stream, num_workers=loader.num_workers, **inspector.facts)
    return [obstacle.kind for obstacle in obstacles_to(note, values)]


def at_first_sight(loader, **values):
    inspector = Inspector()
    inspector.epoch_begins(loader, must_look=True)
    return kinds(inspector, loader, **values)


def case(name, dataset, *expected, **arguments):
    return pytest.param(DataLoader(dataset, **arguments), list(expected), id=name)


@pytest.mark.parametrize(
    ("loader", "expected"),
    [
        case("stock", Subset(ConcatDataset([TensorDataset(torch.ones(4))]), [0, 1])),
        case("global generators", Rows(lambda _: random.random() + np.random.rand() + torch.rand(1))),
        case("a generator that fetching does not use", Rows(rng=random.Random(0))),
        case("a cache and a lazy handle", Caching(handle=None, cache={})),
        case("seeded for each sample", SeededBySample(rng=random.Random())),
        case("seeded at a worker's first sample", LazyByWorker(rng=None)),
        case("seeded in worker_init_fn", Crops(rng=random.Random(0)), worker_init_fn=reseed),
        case("by number", Crops(rng=random.Random(0)), Kind.OWN_GENERATOR, worker_init_fn=reseed_alike_each_epoch),
        case("in a subset", Subset(Crops(rng=np.random.RandomState(0)), [0]), Kind.OWN_GENERATOR),
        case("in a transform", Rows(torch.nn.Sequential(Noise())), Kind.OWN_GENERATOR),
        case("in a module", Rows(lambda _: MODULE_GENERATOR.random()), Kind.OWN_GENERATOR),
        case("made lazily", LazyGenerator(rng=None), Kind.OWN_GENERATOR),
        case("in collation", Rows(), Kind.OWN_GENERATOR, collate_fn=functools.partial(random.Random(0).sample, k=1)),
        case("a counter", Counting(count=0), Kind.OWN_STATE),
        case("a list for the main process", Reporting(visited=[]), Kind.OWN_STATE),
        case("the GPU by name", Rows(lambda index: torch.ones(1).to("cuda:0")), Kind.DEVICE),
        case("the GPU in collation", Rows(), Kind.DEVICE, collate_fn=lambda rows: torch.tensor(rows).cuda()),
        case("data on a device", TensorDataset(torch.ones(4, device="meta")), Kind.DEVICE),
        case("sharded", Stream(strided)),
        case("sharded after one shuffle", Stream(shuffled_alike)),
        case("sharded in worker_init_fn", Ranged(start=0, end=8), worker_init_fn=take_a_range),
        case("only seeded by worker", Stream(seeded_only), Kind.UNSHARDED),
        case("shares of different orders", Stream(shuffled_apart), Kind.UNSHARDED),
        case("half sharded", ChainDataset([Stream(strided), Stream(seeded_only)]), Kind.UNSHARDED),
    ],
)
def test_two_workers(loader, expected):
    assert at_first_sight(loader, num_workers=2) == expected


@pytest.mark.parametrize(
    ("loader", "expected"),
    [
        case("starts again", Restarting(position=0)),
        case("keeps a number", Resuming(position=0), Kind.OWN_STATE),
        case("keeps an iterator", Continuing(source=itertools.count()), Kind.OWN_STATE),
    ],
)
def test_a_first_worker_for_a_stream(loader, expected):
    assert at_first_sight(loader, num_workers=1) == expected


@pytest.mark.parametrize(
    ("loader", "expected"),
    [
        case("plain", Rows(), num_workers=1),
        case("set_epoch", Subset(Epochal(epoch=0), [0]), Kind.CHANGED_IN_EPOCHS, num_workers=1),
        case("in shared memory", SharedEpoch(epoch=multiprocessing.Value("i")), num_workers=1),
        case("by the worker's seed", Stream(by_the_workers_seed), Kind.WORKER_SEED, num_workers=1),
    ],
)
def test_workers_that_persist(loader, expected):
    assert at_first_sight(loader, persistent_workers=True) == expected


@pytest.mark.parametrize(
    "change",
    [
        lambda loader: loader.dataset.indices.reverse(),
        lambda loader: loader.dataset.dataset.datasets[0].tensors[0].add_(1),
        lambda loader: loader.dataset.dataset.datasets[1].read.args[0].fill(2),
        lambda loader: setattr(loader.dataset.dataset.datasets[1], "read", lambda index: index),
        lambda loader: setattr(loader, "collate_fn", lambda rows: rows),
        lambda loader: SIZES.update(side=SIZES["side"] + 1),
    ],
)
@pytest.mark.parametrize("is_in_the_epoch", [False, True])
def test_a_change_is_seen_wherever_it_is_made(change, is_in_the_epoch):
    parts = [TensorDataset(torch.ones(100)), Rows(functools.partial(np.take, np.ones(4)))]
    loader = DataLoader(Subset(ConcatDataset(parts), list(range(100))), collate_fn=lambda rows: SIZES["side"])
    inspector, wanted = Inspector(), {"num_workers": 1, "persistent_workers": True}
    inspector.epoch_begins(loader, must_look=True)
    list(loader)
    inspector.epoch_begins(loader, must_look=True)
    assert kinds(inspector, loader, **wanted) == []
    change(loader)
    if is_in_the_epoch:
        inspector.epoch_goes_on(SimpleNamespace(_dataset=loader.dataset, _collate_fn=loader.collate_fn), is_over=True)
    inspector.epoch_begins(loader, must_look=True)
    assert kinds(inspector, loader, **wanted) == [Kind.CHANGED_IN_STEPS] * is_in_the_epoch + [Kind.CHANGED_IN_EPOCHS]


def test_a_cache_that_fills_is_no_change():
    loader, inspector = DataLoader(Caching(handle=None, cache={})), Inspector()
    inspector.epoch_begins(loader, must_look=True)
    list(loader)
    inspector.epoch_begins(loader, must_look=True)
    assert kinds(inspector, loader, num_workers=2, persistent_workers=True) == []


def test_a_change_that_the_loop_will_make_is_known_at_its_first_epoch():
    loader = DataLoader(Rows())
    for epoch in range(1):
        found = at_first_sight(loader, num_workers=2, persistent_workers=True)
        if epoch == 90:
            loader.dataset.read = int
    assert found == [Kind.CHANGED_IN_EPOCHS]


def test_a_change_at_each_step_is_known_behind_a_generator():
    def forever(loader):
        while True:
            yield at_first_sight(loader, num_workers=1)

    loader = DataLoader(Epochal(epoch=0))
    batches = forever(loader)
    for step in range(1):
        found = next(batches)
        loader.dataset.set_epoch(step)
    assert found == [Kind.CHANGED_IN_STEPS]


def test_what_loading_writes_and_the_loop_reads_is_state():
    class Remembering(Rows):
        def __getitem__(self, index):
            self.latest = index
            return self.latest

    loader = DataLoader(Remembering(latest=0))
    assert at_first_sight(loader, num_workers=1) == []
    for _ in range(1):
        assert (at_first_sight(loader, num_workers=1), loader.dataset.latest) == ([Kind.OWN_STATE], 0)


def test_a_name_that_the_dataset_shares_with_something_else_is_no_change():
    class Table(Rows):
        def __getitem__(self, index):
            return self.data[index], self.MODULE_GENERATOR

    loader, model = DataLoader(Table(data=[1], MODULE_GENERATOR=0)), torch.nn.Linear(1, 1)
    for _ in range(1):
        found = at_first_sight(loader, num_workers=2, persistent_workers=True)
        for parameter in model.parameters():
            parameter.data.mul_(0.5)
    assert found == []


def test_a_model_counts_only_where_loading_calls_it():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.head = torch.nn.Linear(1, 1)

        def forward(self, rows):
            return self.head(rows)

        def collate(self, rows):
            return rows

    assert at_first_sight(DataLoader(Rows(), collate_fn=Model().collate), num_workers=2) == []
    assert at_first_sight(DataLoader(Rows(Model())), num_workers=2) == [Kind.CHANGED_IN_STEPS]


def test_none_of_the_jobs_code_is_run():
    class Wary(Rows):
        calls = []  # noqa: RUF012

        def __getattribute__(self, name):
            Wary.calls.append(name)
            return super().__getattribute__(name)

    loader = DataLoader(Rows(Wary()))
    Wary.calls.clear()
    assert (at_first_sight(loader, num_workers=2), Wary.calls) == ([], [])


def found_after(read, change):
    """What is found over an epoch with no change, and then over one with it."""
    loader, inspector, found = DataLoader(Rows(read)), Inspector(), []
    for act in (bool, bool, change):
        act()
        inspector.epoch_begins(loader, must_look=True)
        list(loader)
        found.append(kinds(inspector, loader, num_workers=1, persistent_workers=True))
    return found[1:]


def test_one_changed_label_of_many_is_found():
    labels = np.zeros(200_000)
    assert found_after(lambda index: labels[index], lambda: labels.put(5, 1)) == [[], [Kind.CHANGED_IN_EPOCHS]]


@pytest.mark.parametrize("column", [0, 1])
def test_a_change_inside_a_data_frame_is_found(column):
    table = pytest.importorskip("pandas").DataFrame({"label": range(4), "path": list("abcd")})

    def relabel():
        table.iloc[3, column] = table.iloc[0, column]

    assert found_after(lambda index: table.iloc[index].label, relabel) == [[], [Kind.CHANGED_IN_EPOCHS]]


def test_a_changed_environment_variable_is_found(monkeypatch):
    found = found_after(lambda _: int(os.getenv("CROP_SIDE", "1")), lambda: monkeypatch.setenv("CROP_SIDE", "2"))
    assert found == [[], [Kind.CHANGED_IN_EPOCHS]]
