import multiprocessing
import pickle
import threading

import pytest
import torch
from support.cli import wait_until
from torch.utils.data import DataLoader, DistributedSampler

from unstall import UnstallError
from unstall.pipeline import Prefetch


def prefetch_threads():
    return [thread for thread in threading.enumerate() if thread.name == "unstall-prefetch"]


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    assert not prefetch_threads()


class Counting:
    def __init__(self, length):
        self.length, self.made, self.epochs = length, 0, 0

    def __iter__(self):
        self.epochs += 1
        for number in range(self.length):
            self.made += 1
            yield self.epochs, number


@pytest.mark.parametrize("across_epochs", [False, True])
@pytest.mark.parametrize("length", [0, 1, 50])
def test_each_epoch_comes_whole_and_in_order(across_epochs, length):
    with Prefetch(Counting(length), 3, across_epochs) as batches:
        for epoch in (1, 2, 3):
            assert list(batches) == [(epoch, number) for number in range(length)]


def test_it_fetches_exactly_depth_ahead():
    source = Counting(30)
    with Prefetch(source, depth=3) as batches:
        for received, _ in enumerate(batches, 1):
            due = min(received + 3, 30)
            wait_until(lambda due=due: source.made >= due)
            assert source.made == due


def test_the_next_epoch_is_begun_early_only_when_asked():
    plain, early = Counting(5), Counting(5)
    list(Prefetch(plain))
    with Prefetch(early, across_epochs=True) as batches:
        list(batches)
        wait_until(lambda: early.made == 7)
    assert (plain.epochs, early.epochs) == (1, 2)


def test_an_error_comes_after_the_items_before_it_with_its_traceback():
    def failing():
        yield 1
        raise KeyError("planted")

    seen = []
    with pytest.raises(KeyError, match="planted") as caught:
        seen.extend(Prefetch(failing(), depth=8))
    assert seen == [1]
    assert caught.traceback[-1].name == "failing"


@pytest.mark.parametrize("across_epochs", [False, True])
def test_break_ends_the_thread_and_the_workers_and_the_next_epoch_starts_afresh(across_epochs):
    before = set(multiprocessing.active_children())
    batches = Prefetch(DataLoader(range(100), num_workers=1), across_epochs=across_epochs)
    for _ in range(2):
        for batch in batches:
            assert batch.tolist() == [0]
            break
        assert not prefetch_threads()
        assert set(multiprocessing.active_children()) <= before


def test_dropping_it_between_epochs_ends_the_thread():
    batches = Prefetch(range(9), across_epochs=True)
    list(batches)
    assert prefetch_threads()
    del batches
    assert not prefetch_threads()


def test_an_epoch_that_a_later_one_ended_says_so():
    with Prefetch(range(9)) as batches:
        first, second = iter(batches), iter(batches)
        assert next(second) == 0
        with pytest.raises(UnstallError, match="later iter"):
            next(first)


def shuffled():
    sampler = DistributedSampler(range(32), num_replicas=1, rank=0)
    return DataLoader(range(32), batch_size=8, sampler=sampler)


def order(batches):
    return torch.cat(list(batches)).tolist()


def expected_order(epoch):
    loader = shuffled()
    loader.sampler.set_epoch(epoch)
    return order(loader)


def test_on_epoch_reshuffles_an_epoch_that_is_begun_early():
    loader = shuffled()
    with Prefetch(loader, across_epochs=True, on_epoch=loader.sampler.set_epoch) as batches:
        assert [order(batches) for _ in range(3)] == [expected_order(epoch) for epoch in range(3)]


def test_a_late_set_epoch_costs_the_head_start_and_not_the_shuffle():
    loader = shuffled()
    with Prefetch(loader, across_epochs=True) as batches:
        order(batches)
        loader.sampler.set_epoch(1)
        with pytest.warns(UserWarning, match="on_epoch"):
            assert order(batches) == expected_order(1)


def test_it_stands_in_for_the_loader():
    batches = Prefetch(shuffled())
    batches.sampler.set_epoch(2)
    assert (len(batches), batches.batch_size, len(batches.dataset)) == (4, 8, 32)
    assert order(pickle.loads(pickle.dumps(batches))) == expected_order(2)


def test_the_thread_keeps_the_callers_grad_mode():
    with torch.no_grad():
        assert list(Prefetch(torch.is_grad_enabled() for _ in range(1))) == [False]


@pytest.mark.parametrize(("arguments", "message"), [((3,), "not int"), (([], 0), "depth"), (([], 1.5), "depth")])
def test_bad_arguments_are_explained(arguments, message):
    with pytest.raises(UnstallError, match=message):
        Prefetch(*arguments)
