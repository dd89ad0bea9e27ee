"""A seeded run, and a resumed one, are the same with Prefetch as without."""

import itertools
import random
import threading
import time

import numpy as np
import pytest
import torch
from support.cli import wait_until
from torch.utils.data import DataLoader

from unstall.pipeline import Prefetch

pytestmark = pytest.mark.filterwarnings("ignore:Loading draws", "ignore:The loop used torch")

DRAWS = {
    "nothing": lambda: 0.0,
    "python": random.random,
    "numpy": np.random.randn,
    "torch": lambda: torch.rand(1).item(),
    "dropout": lambda: torch.nn.functional.dropout(torch.arange(8.0)).sum().item(),
}


class Augmented:
    def __init__(self, draw="nothing", every=1):
        self.draw, self.every, self.reads, self.scale = DRAWS[draw], every, 0, 1

    def __len__(self):
        return 16

    def __getitem__(self, index):
        self.reads += 1
        return self.scale * index + (self.draw() if index % self.every == 0 else 0.0)


class Rows:
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(list(self.rows))


def train(loader, model=DRAWS["nothing"], between=DRAWS["nothing"], step_s=0, steps=None):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    seen = []
    for _ in range(3):
        for batch in itertools.islice(loader, steps):
            time.sleep(step_s)
            seen.append((batch.tolist(), model()))
        seen.append(between())
    getattr(loader, "close", bool)()
    return seen, random.random(), np.random.rand(), torch.rand(1).item()


def assert_as_plain(make_loader, across_epochs, **loop):
    plain = train(make_loader(), **loop)
    for step_s in (0, 0.002):
        assert train(Prefetch(make_loader(), across_epochs=across_epochs), step_s=step_s, **loop) == plain


@pytest.mark.parametrize("across_epochs", [False, True])
@pytest.mark.parametrize(
    ("data", "every", "model"),
    [
        *[(name, every, name) for name in ("python", "numpy", "torch") for every in (1, 11)],
        ("nothing", 1, "dropout"),
        ("torch", 1, "nothing"),
        ("dropout", 5, "python"),
    ],
)
def test_draws_come_in_the_order_of_a_plain_loop(data, every, model, across_epochs):
    assert_as_plain(lambda: DataLoader(Augmented(data, every), 2, shuffle=True), across_epochs, model=DRAWS[model])


@pytest.mark.parametrize("loop", [{"between": DRAWS["torch"]}, {"steps": 5}])
def test_validation_between_epochs_and_break_change_nothing(loop):
    assert_as_plain(lambda: DataLoader(Augmented("torch"), 2, shuffle=True), True, **loop)


def test_workers_get_the_seeds_of_a_plain_loop():
    assert_as_plain(lambda: DataLoader(Augmented("torch"), 2, shuffle=True, num_workers=1), True)


def test_a_loop_that_draws_now_and_then_repeats_whatever_the_timing():
    def run(step_s):
        steps = itertools.count(1)
        loader = Prefetch(DataLoader(Augmented("torch"), shuffle=True), across_epochs=True)
        return train(loader, model=lambda: next(steps) % 7 or DRAWS["torch"](), step_s=step_s)

    assert run(0) == run(0.002)


def test_shuffling_and_torch_augmentation_are_still_fetched_ahead():
    data = Augmented("torch")
    with Prefetch(DataLoader(data, 2, shuffle=True), across_epochs=True) as batches:
        list(batches)
        wait_until(lambda: data.reads == 20)


def test_a_change_to_the_dataset_between_epochs_reaches_the_next():
    data = Augmented()
    with Prefetch(DataLoader(data, 2), across_epochs=True) as batches:
        list(batches)
        data.scale = 2
        with pytest.warns(UserWarning, match="changed `scale`"):
            assert torch.cat(list(batches)).tolist() == list(range(0, 32, 2))


def test_a_shuffle_in_place_between_epochs_reaches_the_next():
    rows = list(range(40))
    with Prefetch(Rows(rows), across_epochs=True) as batches:
        list(batches)
        rows.reverse()
        with pytest.warns(UserWarning, match="changed `rows`"):
            assert list(batches) == list(range(39, -1, -1))


def test_a_set_epoch_that_leaves_no_sign_is_waited_for():
    class Reseeded(Rows):
        def set_epoch(self, epoch):
            pass

    with pytest.warns(UserWarning, match="on_epoch"):
        batches = Prefetch(Reseeded([1, 2]), across_epochs=True)
    threads = set(threading.enumerate())
    assert list(batches) == [1, 2]
    assert set(threading.enumerate()) <= threads


def test_a_draw_under_a_lock_that_the_loop_needs_does_not_hang():
    lock = threading.Lock()

    def sample():
        for _ in range(3):
            with lock:
                drawn = random.random()
            yield drawn

    with pytest.warns(UserWarning, match="need a lock"), Prefetch(sample()) as batches:
        next(iter(batches))
        wait_until(lock.locked)
        with lock:
            pass
        assert len(list(batches)) == 2


class Resumable:
    def __init__(self):
        self.position = {"next": 0}

    def state_dict(self):
        return self.position

    def load_state_dict(self, state):
        self.position = state

    def __iter__(self):
        while self.position["next"] < 10:
            self.position["next"] += 1
            yield self.position["next"] - 1
        self.position["next"] = 0


@pytest.mark.parametrize("across_epochs", [False, True])
def test_the_state_is_that_of_what_the_loop_received(across_epochs):
    with Prefetch(Resumable(), 4, across_epochs) as batches:
        for _ in range(2):
            assert [batches.state_dict()["next"] for _ in batches] == list(range(1, 11))
            assert batches.state_dict() == {"next": 0}
        batches.load_state_dict({"next": 7})
        assert list(batches) == [7, 8, 9]
    assert not hasattr(Prefetch([]), "state_dict")


@pytest.mark.parametrize("make", [Resumable, lambda: iter(range(10))])
def test_break_loses_nothing_from_a_stream_that_keeps_its_position(make):
    with Prefetch(make(), 4) as batches:
        assert [*itertools.islice(batches, 3), *batches] == list(range(10))
