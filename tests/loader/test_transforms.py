import functools
import pickle

import pytest
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset

from unstall.analysis.loaders.summary import summarise_loader
from unstall.experiments.loader import timed_transforms
from unstall.experiments.loader.timed_transforms import time_transforms_of


class Compose:
    def __init__(self, transforms):
        self.transforms = transforms

    def __call__(self, value):
        for transform in self.transforms:
            value = transform(value)
        return value


class Scale:
    factor = 2

    def __call__(self, value):
        return value * self.factor


class Rows:
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.transform(torch.tensor(index - 1.0))


def pipeline():
    return Compose((Scale(), Compose([torch.neg, functools.partial(torch.add, 1)]), nn.Sequential(nn.ReLU())))


@pytest.fixture
def timed(recorded, monkeypatch):
    """Each reading of the clock takes a second."""
    monkeypatch.setattr(timed_transforms, "perf_counter", iter(range(10**6)).__next__)

    def run(dataset):
        with recorded() as run:
            batches = torch.cat(list(DataLoader(dataset, batch_size=2))).tolist()
        return batches, summarise_loader(run.rank.loaders[0], 0)

    return run


def test_each_transform_is_timed_once_and_the_data_is_unchanged_even_after_pickling(timed):
    dataset = Subset(ConcatDataset([Rows(pipeline())]), range(4))
    for _ in range(2):
        time_transforms_of(dataset)
    batches, summary = timed(pickle.loads(pickle.dumps(dataset)))
    assert batches == [3, 1, 0, 0]
    assert [(cost.place, cost.name, cost.sample_ms, cost.batch_ms) for cost in summary.transforms] == [
        ([1], "Scale", 1000, 2000),
        ([2], "Compose", 5000, 10000),
        ([2, 1], "neg", 1000, 2000),
        ([2, 2], "add", 1000, 2000),
        ([3], "Sequential", 3000, 6000),
        ([3, 1], "ReLU", 1000, 2000),
    ]
    assert summary.tags == []


def test_a_pipeline_that_a_function_uses_is_found(timed):
    augment = Compose([Scale()])
    time_transforms_of(dataset := Rows(lambda value: augment(value)))
    assert [(cost.pipeline, cost.name) for cost in timed(dataset)[1].transforms] == [("augment", "Scale")]


def test_a_timed_transform_still_passes_for_itself():
    time_transforms_of(rows := Rows(Compose([scale := Scale()])))
    (member,) = rows.transform.transforms
    member.factor = 5
    assert member is not scale
    assert (isinstance(member, Scale), member.factor, scale.factor, float(rows[2])) == (True, 5, 5, 5)


def test_other_lists_are_left_alone():
    rows = Rows(None)
    rows.callbacks, rows.transforms, rows.augmentations = [print], ["flip"], [Scale]
    time_transforms_of(rows)
    assert (rows.callbacks[0], rows.transforms, rows.augmentations) == (print, ["flip"], [Scale])


def test_a_dictionary_may_change_while_it_is_searched():
    tasks = {"first": [], "second": []}
    parts = timed_transforms._parts("tasks", tasks)
    next(parts)
    tasks["third"] = []
    assert [name for name, _ in parts] == ["second"]
