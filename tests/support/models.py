"""Small real models and datasets whose costs are sleeps, so that noise cannot hide them."""

import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

OPERATORS = torch.library.Library("support", "DEF")
OPERATORS.define("work(float seconds) -> ()")
OPERATORS.impl("work", lambda seconds: time.sleep(seconds), "CompositeExplicitAutograd")


def work(seconds):
    """Stands for a model's kernels. It is a torch operator, since a bare sleep in forward is lost time."""
    if seconds:
        torch.ops.support.work(seconds)


class SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, seconds):
        ctx.seconds = seconds
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        time.sleep(ctx.seconds)
        return gradient, None


class Model(nn.Module):
    def __init__(self, forward_s=0.0, backward_s=0.0):
        super().__init__()
        self.forward_s, self.backward_s = forward_s, backward_s
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))

    def forward(self, x):
        work(self.forward_s)
        return SlowBackward.apply(self.layers(x), self.backward_s)


class Rows(Dataset):
    def __init__(self, length, seconds=0.0, slow=None):
        self.length, self.seconds, self.slow = length, seconds, slow or {}

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.slow.get(index, self.seconds))  # reads a row
        return torch.full((4,), float(index))


class Stream(IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        worker = get_worker_info()
        for index in range(worker.id, self.length, worker.num_workers) if worker else range(self.length):
            yield torch.full((4,), float(index))


def batches(count, **options):
    return DataLoader(Rows(count * 2), batch_size=2, **options)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=1e-6)


def train(loader, model=None, epochs=1):
    model = model or Model()
    optimizer = sgd(model)
    for _ in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
