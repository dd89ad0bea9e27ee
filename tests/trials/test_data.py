"""The verdict on the data, from real loaders that run in a fork."""

import itertools
import random
import time

import numpy as np
import pytest
import torch
from support.forked import Forked
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler, get_worker_info

from unstall.analysis.job import analyse
from unstall.experiments.harness.fingerprint import summed_up
from unstall.experiments.trials import fingerprints, sameness
from unstall.experiments.trials.results import Data
from unstall.sources.recorded.run import open_run

HOOKS = ["unstall.experiments.trials.seeding", "unstall.experiments.trials.fingerprinting"]
SAMPLES = 24


class Plain:
    epoch = 0

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return torch.full((4,), float(index)) + self.noise(index)

    def noise(self, index):
        return 0

    def set_epoch(self, epoch):
        self.epoch = epoch


class Augmented(Plain):
    def noise(self, index):
        return torch.rand(4) + random.random() + np.random.rand()


class ByEpoch(Plain):
    def noise(self, index):
        return self.epoch / 10


class OwnGenerator(Plain):
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def noise(self, index):
        return self.generator.random()


class Unseeded(Plain):
    def noise(self, index):
        return np.random.default_rng().random()


class SetUpInWorkers(Plain):
    scale = 0

    def noise(self, index):
        return self.scale


class Uneven(Plain):
    def noise(self, index):
        time.sleep(0.8 * (index == 0))
        return 0


class Sharded(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        return (torch.full((4,), float(n)) for n in range(SAMPLES)[info and info.id :: info and info.num_workers])


class Unsharded(IterableDataset):
    def __iter__(self):
        return (torch.full((4,), float(n)) for n in range(SAMPLES))


class KeepsItsPlace(IterableDataset):
    def __init__(self):
        self.numbers = itertools.count()

    def __iter__(self):
        return (torch.full((4,), float(n)) for n in itertools.islice(self.numbers, SAMPLES))


def set_up(_worker):
    get_worker_info().dataset.scale = 0.5


def seed_alike(_worker):
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)


def training(dataset, then=lambda batch: batch, predicts=None, **options):
    def job(_recorder):
        model, data = torch.nn.Linear(4, 1), dataset()
        loader = DataLoader(data, **{"batch_size": 4, **options})
        for epoch in range(2):
            getattr(data, "set_epoch", bool)(epoch)
            for batch in loader:
                model(then(batch)).square().mean().backward()
        with torch.no_grad():
            for batch in DataLoader(Uneven(), 4, num_workers=2, **predicts) if predicts else ():
                model(batch)

    return job


def with_no_loader(rows=4, scale=1, draws_first=0):
    def job(_recorder):
        model, table = torch.nn.Linear(4, 1), torch.arange(4000.0).reshape(-1, 4)
        torch.rand(draws_first)
        for _ in range(6):
            model(scale * table[torch.randint(len(table), (rows,))]).mean().backward()

    return job


@pytest.fixture
def prints_of(tmp_path):
    folders = (tmp_path / str(number) for number in itertools.count())

    def run(job, **options):
        forked = Forked(next(folders), job, more_hooks=HOOKS, **options)
        assert forked.finish()[0] == 0
        return fingerprints.read(forked.folder, analyse(open_run(forked.folder)))

    return run


TWO, KEPT = {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}
WEIGHTED = {"sampler": WeightedRandomSampler([1] * SAMPLES, SAMPLES)}
CASES = {
    "workers": (training(Plain), training(Plain, **TWO), "ALIKE"),
    "batch size": (training(Plain), training(Plain, batch_size=5), "ALIKE"),
    "another remainder": (training(Plain, drop_last=True), training(Plain, batch_size=5, drop_last=True), "ALIKE"),
    "persistent shuffle": (training(Plain, shuffle=True, **TWO), training(Plain, shuffle=True, **KEPT), "ORDER"),
    "with replacement": (training(Plain, **WEIGHTED, **TWO), training(Plain, **WEIGHTED, **KEPT), "ORDER"),
    "any order": (training(Uneven, **TWO), training(Uneven, in_order=False, **TWO), "ORDER"),
    "sharded stream": (training(Sharded), training(Sharded, **TWO), "ORDER"),
    "augmentation": (training(Augmented), training(Augmented, **TWO), "DRAWS"),
    "unseeded": (training(Unseeded), training(Unseeded, **TWO), "UNSEEDED"),
    "set_epoch": (training(ByEpoch, **TWO), training(ByEpoch, **KEPT), "CHANGED"),
    "own generator": (training(OwnGenerator), training(OwnGenerator, **TWO), "CHANGED"),
    "one seed": (training(Augmented), training(Augmented, worker_init_fn=seed_alike, **TWO), "REPEATS"),
    "unsharded": (training(Unsharded), training(Unsharded, **TWO), "LENGTH"),
    "stream's place": (training(KeepsItsPlace), training(KeepsItsPlace, num_workers=1), "CHANGED"),
    "worker_init_fn": (training(SetUpInWorkers, worker_init_fn=set_up, **TWO), training(SetUpInWorkers), "CHANGED"),
    "subset": (training(Plain), training(Plain, sampler=range(12)), "LENGTH"),
    "no shuffle": (training(Plain, shuffle=True), training(Plain), "FROZEN"),
    "predictions": (
        training(Plain, predicts={"in_order": True}),
        training(Plain, predicts={"in_order": False}),
        "POSITION",
    ),
    "in the loop": (training(Plain), training(Plain, then=lambda batch: batch / 2), "CHANGED"),
    "no loader": (with_no_loader(), with_no_loader(), "ALIKE"),
    "no loader, larger batch": (with_no_loader(), with_no_loader(rows=8), "ALIKE"),
    "no loader, scaled": (with_no_loader(), with_no_loader(scale=2), "CHANGED"),
    "no loader, other draws": (with_no_loader(), with_no_loader(draws_first=3), "NO_KEYS"),
}


@pytest.mark.parametrize(("before", "after", "why"), CASES.values(), ids=CASES)
def test_the_verdict(prints_of, before, after, why):
    verdict = sameness.compare(prints_of(before), prints_of(after), lambda: prints_of(before))
    assert verdict.why.name == why


def test_with_the_same_data_the_losses_match_until_the_numerics_change(prints_of):
    before = prints_of(training(Augmented))
    assert sameness.loss_difference(before, prints_of(training(Augmented))) == 0
    after = prints_of(training(Augmented), settings=["autocast=True"])
    assert sameness.compare(before, after, list).data == Data.SAME
    assert 1e-4 < sameness.loss_difference(before, after) < 0.1


def test_nothing_seen_is_unknown():
    assert sameness.compare([], [], list).data == Data.UNKNOWN


def test_padding_is_not_part_of_a_sample_and_one_token_is():
    def sample(tokens, padding):
        return summed_up({"input_ids": tokens + [1] * padding, "attention_mask": [1] * len(tokens) + [0] * padding})

    assert sample([50_000, 7], 0) == sample([50_000, 7], 5) != sample([50_000, 8], 5)
