"""`unstall.batches`, `unstall.tag` and `unstall.step`."""

import copy
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.models import Model, Rows, batches, train
from torch.utils.data import DataLoader, IterableDataset

import unstall


def sentences(count):
    for _ in range(count):
        time.sleep(0.01)
        yield {"input_ids": np.ones((2, 5), np.int64), "attention_mask": np.eye(2, 5, dtype=np.int64)}


def tags_of(loader):
    """By tag, the counts in the order that the batches were delivered."""
    return {name: count.tolist() for name, count in loader.tag_counts(loader.delivered.batch).items()}


def test_any_iterable_is_a_loader(recorded):
    with recorded() as run:
        for _ in range(2):
            assert len(list(unstall.batches(sentences(4)))) == 4
    (loader,) = run.rank.loaders
    assert (loader.name, loader.settings.is_dataloader) == ("sentences", False)
    assert loader.epochs.batches.tolist() == [4, 4]
    assert loader.epochs.ran_out.all()
    assert loader.created_at[0].function == "test_any_iterable_is_a_loader"
    made = loader.fetched
    assert {*zip(made.samples, made.nbytes, made.tokens, made.positions, strict=True)} == {(2, 160, 2, 10)}
    assert (loader.delivered.batch >= 0).all()
    assert run.summary.steps == run.summary.pulls == 8
    assert run.summary.lines["input"][0].where.source == "time.sleep(0.01)"


@pytest.mark.parametrize("recording", [False, True])
def test_it_stands_in_for_the_iterable(recorded, recording):
    class Restarts:
        def __iter__(self):
            self.left = 2
            return self

        def __next__(self):
            if not self.left:
                raise StopIteration
            self.left -= 1
            return self.left

    def check():
        wrapped = unstall.batches([1, 2, 3])
        assert len(wrapped) == 3
        assert wrapped.index(2) == 1
        for twin in (wrapped, wrapped, copy.deepcopy(wrapped), pickle.loads(pickle.dumps(wrapped))):
            assert list(twin) == [1, 2, 3]
        stream = unstall.batches(iter(range(4)))
        assert not hasattr(stream, "__len__")
        assert (next(stream), list(stream), list(stream)) == (0, [1, 2, 3], [])
        restarts = unstall.batches(Restarts())
        assert list(restarts) == list(restarts) == [1, 0]
        with pytest.raises(ZeroDivisionError):
            list(unstall.batches(1 / n for n in (1, 0)))

    if recording:
        with recorded():
            check()
    else:
        check()


def test_a_dataloader_is_left_to_its_own_probe(recorded):
    with recorded() as run:
        train(unstall.batches(batches(4, num_workers=1)))
    (loader,) = run.rank.loaders
    assert (loader.name, loader.is_inner, len(loader.workers)) == ("Rows", False, 1)


def test_around_a_dataloader(recorded):
    def pack(loader):
        rows = iter(loader)
        for pair in zip(rows, rows, strict=False):
            yield torch.cat(pair)

    with recorded() as run:
        train(unstall.batches(pack(batches(6, num_workers=1)), name="packer"))
    found = {loader.name: (loader.is_inner, len(loader.delivered)) for loader in run.rank.loaders}
    assert found == {"packer": (False, 3), "Rows": (True, 6)}
    assert run.summary.steps == run.summary.pulls == 3


class Shards(IterableDataset):
    def __iter__(self):
        for number in unstall.batches(self.read(), name="shards"):
            yield torch.full((4,), float(number))

    def read(self):
        for number in range(6):
            unstall.tag(number=number)
            yield number


@pytest.mark.parametrize("workers", [0, 1])
def test_inside_a_dataloader(recorded, workers):
    with recorded() as run:
        train(DataLoader(Shards(), batch_size=2, num_workers=workers))
    (outer,) = [loader for loader in run.rank.loaders if not loader.is_inner]
    assert outer.fetched.samples.tolist() == [2, 2, 2]
    assert tags_of(outer) == {"number": [1, 5, 9]}


class Tagged(Rows):
    def __getitem__(self, index):
        unstall.tag("odd" if index % 2 else "even", size=index)
        if index == 5:
            unstall.tag("rare")
        return super().__getitem__(index)


@pytest.mark.parametrize("workers", [0, 2])
def test_tags_go_with_their_batch(recorded, workers):
    with recorded() as run:
        for batch in DataLoader(Tagged(9), batch_size=3, num_workers=workers):
            unstall.tag(first=batch[0, 0])
    assert tags_of(run.rank.loaders[0]) == {
        "even": [2, 1, 2],
        "odd": [1, 2, 1],
        "size": [3, 12, 21],
        "rare": [0, 1, 0],
        "first": [0, 3, 6],
    }


class Threaded(Rows):
    def __getitem__(self, index):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(unstall.tag, size=index).result()
        return index


def test_a_workers_helper_threads_tag_its_batch(recorded):
    with recorded() as run:
        list(DataLoader(Threaded(4), batch_size=2, num_workers=1))
    assert tags_of(run.rank.loaders[0]) == {"size": [1, 5]}


@pytest.mark.parametrize("mark_first", [False, True])
def test_marked_steps_replace_those_found(recorded, mark_first):
    model = Model(forward_s=0.005)
    with recorded() as run:
        for _ in range(3):
            if mark_first:
                unstall.step()
            for _ in range(4):
                model(torch.ones(4)).sum().backward()
            if not mark_first:
                unstall.step()
    steps = run.rank.steps
    assert (run.summary.train_steps, run.summary.eval_steps) == (3, 0)
    assert (steps.end - steps.start >= 0.02).all()


def test_with_no_model_a_marked_step_is_the_work(recorded):
    with recorded() as run:
        for _ in unstall.batches(sentences(4)):
            time.sleep(0.02)
            unstall.step()
    assert run.summary.steps == 4
    assert run.summary.ledger["forward"] >= 0.08
    assert run.summary.lost["other"] == 0


def test_marks_alone_make_a_loop(recorded):
    with recorded() as run:
        for _ in range(5):
            time.sleep(0.002)
            unstall.step()
    assert run.summary.steps == 5
