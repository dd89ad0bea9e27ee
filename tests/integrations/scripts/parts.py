"""What the scripts share."""

import json
import time
from pathlib import Path

import torch

# It stands for a model's kernels. A bare sleep in forward would be lost time.
OPERATORS = torch.library.Library("parts", "DEF")
OPERATORS.define("work(float seconds) -> ()")
OPERATORS.impl("work", lambda seconds: time.sleep(seconds), "CompositeExplicitAutograd")


class Reviews(torch.utils.data.Dataset):
    def __init__(self, count, read_s=0.0):
        self.count, self.read_s = count, read_s

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(self.read_s)  # the slow line
        return {"x": torch.full((4,), index / self.count)}


class Tweets(Reviews):
    pass


class HeldOut(Reviews):
    pass


class Feed(torch.utils.data.IterableDataset):
    """Of unknown length, and the same in every worker."""

    def __init__(self, count, read_s=0.0):
        self.samples = Reviews(count, read_s)

    def __iter__(self):
        return map(self.samples.__getitem__, range(len(self.samples)))


class Model(torch.nn.Linear):
    def __init__(self, step_s=0.0):
        super().__init__(4, 1)
        self.step_s = step_s

    def forward(self, x):
        torch.ops.parts.work(self.step_s)
        return {"loss": super().forward(x).square().mean()}


def train(batches, epochs=1, model=None):
    """Gives the counts of updates and samples."""
    model = model or Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    updates = samples = 0
    for _ in range(epochs):
        for batch in batches:
            optimizer.zero_grad()
            model(batch["x"].float())["loss"].backward()
            optimizer.step()
            updates, samples = updates + 1, samples + len(batch["x"])
    return {"updates": updates, "samples": samples}


def tell(folder=".", **counts):
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        Path(folder, "own.json").write_text(json.dumps(counts))


def train_as_a_rank(folder=".", **group):
    """Rank 1's loader is slow."""
    torch.distributed.init_process_group("gloo", **group)
    dataset = Reviews(96, read_s=0.02 * torch.distributed.get_rank())
    loader = torch.utils.data.DataLoader(dataset, 4, sampler=torch.utils.data.DistributedSampler(dataset))
    tell(folder, **train(loader, model=torch.nn.parallel.DistributedDataParallel(Model(0.02))))
    torch.distributed.destroy_process_group()
