"""Collectives as NCCL has them: the host goes on at once, and only a stream waits."""

import pytest
import torch
import torch.distributed as dist
from support.accelerator import DEVICE, Deep, backend, launch
from support.models import batches

STEPS, WAIT_S = 10, 0.03


class WithNoWork(dist.ProcessGroup):
    """As NCCL from torch 2.8, where another rank is late."""

    def allreduce(self, _tensors, _options):
        launch(WAIT_S)


def in_the_loop(_model, loss):
    loss.backward()
    dist.all_reduce(loss.detach(), group=WithNoWork(0, 2))


def on_autograds_thread(_model, loss):
    loss.register_hook(lambda gradient: dist.all_reduce(gradient.clone(), group=WithNoWork(0, 2)))
    loss.backward()


def on_a_stream_of_its_own(model, loss):
    """As FSDP does, whose code is recognised by its module's name."""
    loss.backward()
    model.side.wait_stream(backend.current_stream())
    with model.side:
        dist.all_reduce(loss.detach(), group=WithNoWork(0, 2))
    names = {"__name__": "torch.distributed.fsdp", "backend": backend, "done": model.side.record_event()}
    exec("backend.current_stream().wait_event(done)", names)


@pytest.mark.parametrize("finish", [in_the_loop, on_autograds_thread, on_a_stream_of_its_own])
def test_a_streams_wait_for_a_collective_is_communication_and_not_compute(recorded, finish):
    model, row = Deep(1, long_ms=20), torch.ones(8, device=DEVICE)
    model.side = backend.Stream(DEVICE)
    finish(model, model(row).sum())
    backend.synchronize()
    with recorded() as run:
        for _ in batches(STEPS):
            finish(model, model(row).sum())
        backend.synchronize()
    (device,) = run.summary.devices
    assert device.exposed_communication_s == pytest.approx(STEPS * WAIT_S, rel=0.2)
    assert device.compute_s == pytest.approx(STEPS * 0.02, rel=0.2)
    assert [found.cause for found in run.summary.findings] == ["communication"]
