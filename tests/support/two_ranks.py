"""A data-parallel job with one fault, for two gloo ranks. As a script: two_ranks.py FAULT, with RANK etc. set."""

import datetime
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

STEPS, STEP_S, LATE_S = 25, 0.03, 0.04
OPERATORS = torch.library.Library("two_ranks", "DEF")
OPERATORS.define("work(float seconds) -> ()")
OPERATORS.impl("work", lambda seconds: time.sleep(seconds), "CompositeExplicitAutograd")


class Rows(Dataset):
    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return STEPS * 8

    def __getitem__(self, index):
        time.sleep(self.seconds)  # loader
        return torch.full((4,), float(index))


class Network(nn.Module):
    def __init__(self, batch_norm, backward_s):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4) if batch_norm else nn.ReLU(), nn.Linear(4, 1))
        self.backward_s = backward_s

    def forward(self, x):
        torch.ops.two_ranks.work(STEP_S)
        out = self.layers(x)
        out.register_hook(lambda _: time.sleep(self.backward_s))  # backward
        return out


def train(fault, batch_norm=False, sharded=False):
    """Rank 1 has the fault, except that it is rank 0 which logs. Returns the parameters."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rank = dist.get_rank()
    model = Network(batch_norm, LATE_S * (fault == "backward" and rank == 1))
    if accumulates := fault == "accumulation":
        model.layers.insert(2, nn.Sequential(nn.Linear(4, 2000), nn.Linear(2000, 2000), nn.Linear(2000, 4)))
    if sharded:
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
    else:
        model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=accumulates)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    rows = Rows((LATE_S + STEP_S) / 4 * (fault == "loader" and rank == 1))
    loader = DataLoader(rows, batch_size=4, sampler=DistributedSampler(rows), num_workers=1)
    dist.barrier()
    for number, batch in enumerate(loader):
        model(batch).sum().backward()
        if not accumulates or number % 5 == 4:
            optimizer.step()
        if fault == "logging" and rank == 0:
            time.sleep(LATE_S)  # logging
        if number % 5 == 0:
            dist.all_reduce(torch.ones(1))
    dist.barrier()
    return [] if sharded or accumulates else [parameter.tolist() for parameter in model.parameters()]


def wait_without_work(kind):
    """Rank 0 waits for rank 1's logging, in a collective that returns no `Work` or in a compiled one."""
    import torch.distributed._functional_collectives as functional

    def with_no_work(group, *arguments, original=dist.ProcessGroup.allreduce):
        original(group, *arguments).get_future().wait()

    reduce = torch.compile(lambda x: functional.all_reduce(x, "sum", dist.group.WORLD) + 1, backend="aot_eager")
    if kind == "rewritten":  # dynamo knows the public functions by identity
        reduce = torch.compile(lambda x: dist.all_reduce(x) or x + 1, backend="aot_eager", fullgraph=True)
    if kind == "no work":
        dist.ProcessGroup.allreduce, reduce = with_no_work, dist.all_reduce
    model = Network(False, 0)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    reduce(torch.ones(1))
    for batch in DataLoader(torch.ones(STEPS, 4)):
        model(batch).sum().backward()
        reduce(torch.ones(1))
        optimizer.step()
        time.sleep(LATE_S * dist.get_rank())  # late


def in_group(function, *arguments, **group):
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120), **group)
    result = function(*arguments)
    dist.barrier()
    dist.destroy_process_group()
    return result


if __name__ == "__main__":
    in_group(train, sys.argv[1])
