"""Jobs of two processes that keep both cores busy. `benchmarks/accuracy.py` runs these, but the tests do not."""

import contextlib
import multiprocessing
import os
import tempfile

import torch
from support.models import Model, sgd
from support.two_ranks import in_group
from torch import nn

from scenarios.kit import ROW, scenario

RANK_SCENARIOS = {}


def side_by_side(function):
    processes = [multiprocessing.get_context("fork").Process(target=function, args=(rank,)) for rank in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()


@scenario("communication", fix_names="no_sync", among=RANK_SCENARIOS)
def reducing_at_every_step_of_an_update(options):
    def train():
        model = nn.parallel.DistributedDataParallel(
            nn.Sequential(Model(0.02), nn.Linear(4, 2000), nn.Linear(2000, 2000))
        )
        optimizer = sgd(model)
        for number in range(1, 81):
            updates = number % 8 == 0
            with model.no_sync() if options.fixed and not updates else contextlib.nullcontext():
                model(ROW).sum().backward()
            if updates:
                optimizer.step()

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        side_by_side(lambda rank: in_group(train, init_method=f"file://{folder}/group", rank=rank, world_size=2))


@scenario("cpu_contention", fix_names="set_num_threads", among=RANK_SCENARIOS)
def hogwild_with_a_thread_for_every_core(options):
    model = nn.Sequential(nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 1024)).share_memory()

    def train(_rank):
        torch.set_num_threads(1 if options.fixed else len(os.sched_getaffinity(0)))
        optimizer, batch = sgd(model), torch.ones(256, 1024)
        for _ in range(40):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()

    side_by_side(train)
