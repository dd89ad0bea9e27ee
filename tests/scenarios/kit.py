import inspect
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from support.models import Model, sgd
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

ROW = torch.ones(4)
SCENARIOS = {}


@dataclass
class Options:
    fixed: bool = False
    changes: dict = field(default_factory=dict)

    def loader(self, dataset, **arguments):
        defaults = {} if "batch_sampler" in arguments else {"batch_size": 4}
        return DataLoader(dataset, **{**defaults, **arguments, **self.changes})


@dataclass
class Scenario:
    run: Callable
    causes: tuple  # all the findings, in order
    whatif: tuple
    fix_names: str  # what the advice must hold, where a cause has several fixes
    prepare: Callable  # in the job's process, before it is recorded or timed

    @property
    def planted_line(self):
        lines, first = inspect.getsourcelines(self.run)
        return next((number for number, line in enumerate(lines, first) if line.endswith("# planted\n")), None)


def _nothing():
    pass


def scenario(*causes, whatif=(), fix_names="", prepare=_nothing, among=SCENARIOS):
    def register(function):
        among[function.__name__] = Scenario(function, causes, whatif, fix_names, prepare)
        return function

    return register


class Samples(Dataset):
    def __init__(self, length, read=lambda index: ROW):
        self.length, self.read = length, read

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        sample = self.read(index)
        return ROW if sample is None else sample


class Stream(IterableDataset):
    """`read(worker, workers)` yields one worker's share."""

    def __init__(self, read):
        self.read = read

    def __iter__(self):
        worker = get_worker_info()
        return self.read(*((worker.id, worker.num_workers) if worker else (0, 1)))


def stepper(step_ms):
    model = Model(step_ms / 1000)
    optimizer = sgd(model)

    def step(_batch=None):
        optimizer.zero_grad()
        model(ROW).sum().backward()
        optimizer.step()

    return step


def train(batches, step_ms, epochs=1, after_step=lambda number: None):
    step = stepper(step_ms)
    for _ in range(epochs):
        for number, batch in enumerate(batches, 1):
            step(batch)
            after_step(number)


def counting(ms):
    """`sum(counting(5))` computes for about 5 ms on the caller's line, holding the GIL."""
    return range(round(ms * _COUNTS_A_MS))


def _counts_a_ms():
    start = time.thread_time()
    sum(range(500_000))
    return 500 / (time.thread_time() - start)


_COUNTS_A_MS = max(_counts_a_ms() for _ in range(3))
