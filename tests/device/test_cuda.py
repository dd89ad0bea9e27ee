"""The CUDA path, against the strict stand-in. Its fixture fails a test in which any rule was broken."""

import gc
import os
import time

import pytest
import torch
from support.models import Model, batches, sgd, train
from torch._dynamo.utils import counters

import unstall
from unstall.capture.accelerators.cuda import HostClock
from unstall.store.tables import DEVICE_PROGRESS

GPU = 1  # not the current device, on which nothing may be done


class OnGpu(Model):
    def __init__(self, cuda, seconds=0.0, index=GPU):
        super().__init__()
        self.gpus, self.seconds, self.index = cuda, seconds, index
        cuda.place(self, index)

    def forward(self, x):
        self.gpus.launch(self.index, self.seconds)
        self.gpus.allocate(self.index, 1000)
        y = self.layers(x)
        if y.requires_grad:
            y.register_hook(self.backward)
        return y

    def backward(self, _):
        self.gpus.launch(self.index, 2 * self.seconds)
        self.gpus.allocate(self.index, -1000)


def on_gpu(tensor):
    tensor.gpu = GPU
    return tensor


def test_nothing_is_touched_until_cuda_is_in_use(cuda, recorded):
    before = dict(vars(torch.Tensor))
    with recorded() as run:
        train(batches(3))
        assert dict(vars(torch.Tensor)) == before
    assert (run.summary.device, cuda.initialized, cuda.events) == ("cpu", False, 0)
    assert run.summary.devices[0].syncs is None


def test_cuda_that_only_pins_memory_is_not_the_device(cuda, recorded):
    cuda.initialized = True
    with recorded() as run:
        train(batches(3))
    assert (run.summary.device, cuda.events) == ("cpu", 0)


def test_phases_are_timed_on_the_jobs_gpu(cuda, recorded):
    model = OnGpu(cuda, 0.03)
    with recorded() as run:
        train(batches(5), model)
        torch.cuda.synchronize(GPU)
        totals = unstall.snapshot()
    (device,) = run.summary.devices
    assert (device.name, device.index, device.uuid) == ("cuda", GPU, "0000-1")
    assert 0.15 <= device.phases["forward"] + 1e-3 < device.phases["backward"] < 0.4
    assert totals.backward_s == pytest.approx(device.phases["backward"], rel=0.01)
    assert run.summary.ledger["backward"] < 0.15
    assert "NVML" in run.summary.notes[0]


def test_events_are_reused_and_none_is_left_out_whether_or_not_each_step_is_measured(cuda, recorded):
    def events_read(**options):
        with recorded(**options) as run:
            train(batches(300), OnGpu(cuda))
        return len(run.log.rows(DEVICE_PROGRESS))

    expected = events_read(memory=True)
    assert events_read() == expected > 300 * 5
    assert 0 < cuda.events < expected / 10


def test_memory_is_read_at_three_moments(cuda, recorded):
    model = OnGpu(cuda)
    weights = cuda.allocated[GPU]
    with recorded() as run:
        train(batches(3), model)
        totals = unstall.snapshot()
    memory = run.summary.devices[0].memory
    in_use = {moment: level.max_bytes - weights for moment, level in memory.in_use.items()}
    assert in_use == {"before_step": 0, "after_forward": 1000, "after_backward": 0}
    assert (memory.of, memory.peak_bytes, memory.capacity_bytes) == ("device", weights + 1000, 10**9)
    assert totals.in_use_after_forward_bytes == weights + 1000
    assert totals.reserved_after_backward_bytes == memory.reserved["after_backward"].max_bytes == 2 * (weights + 1000)


def test_syncs_and_copies_are_counted_at_their_lines(cuda, recorded):
    model = OnGpu(cuda)
    with recorded() as run:
        for x in batches(4):
            x.to(f"cuda:{GPU}")
            x.pinned = True
            x.cuda(GPU, non_blocking=True)
            x.to(torch.float64).sum().item()  # on the host
            loss = on_gpu(model(x).sum())
            loss.backward()
            assert loss.item() == float(loss.detach()) or loss
            loss.to("cpu"), loss.to(device="cpu", non_blocking=True)
            torch.cuda.synchronize(GPU)
        totals = unstall.snapshot()
    (device,) = run.summary.devices
    copies = device.transfers
    assert (copies.count, copies.bytes, copies.pinned, copies.non_blocking) == (8, 8 * 32, 4, 4)
    assert {site.where.source[:6]: site.count for site in copies.sites} == {"x.to(f": 4, "x.cuda": 4}
    assert {site.where.source[:6]: site.count for site in device.syncs.sites} == {"assert": 4, "loss.t": 4, "torch.": 4}
    assert (totals.bytes_to_device, totals.sync_points) == (8 * 32, 12)
    assert totals.copy_s >= 8 * 32 / 1e5 * 0.5
    assert "4 pinned, 4 non-blocking" in str(run.summary)


@pytest.mark.parametrize("reads_the_loss", [False, True])
def test_a_wait_is_lost_only_once_the_queue_is_empty(cuda, recorded, reads_the_loss):
    model = OnGpu(cuda, 0.025)
    with recorded() as run:
        for x in batches(8, collate_fn=lambda rows: time.sleep(0.02) or torch.stack(rows)):
            loss = on_gpu(model(x).sum())
            loss.backward()
            if reads_the_loss:
                loss.item()
        torch.cuda.synchronize(GPU)
    report = run.summary
    assert report.lost["input"] >= 0.13 if reads_the_loss else report.devices[0].hidden["input"] >= 0.12
    assert [finding.cause for finding in report.findings] == ["host_sync"] * reads_the_loss


def test_a_copy_on_another_stream_leaves_the_models_queue_alone(cuda, recorded):
    model = OnGpu(cuda, 0.02)
    with recorded() as run:
        for x in batches(4):
            model(x).sum().backward()
            with cuda.side_stream(GPU):
                x.to(f"cuda:{GPU}", non_blocking=True)
            time.sleep(0.02)
        torch.cuda.synchronize(GPU)
    assert run.summary.devices[0].transfers.count == 4
    assert run.summary.lost["other"] < 0.03


def test_nothing_is_done_during_a_capture_and_replays_are_steps(cuda, recorded):
    model, graph, x = OnGpu(cuda, 0.001, index=0), torch.cuda.CUDAGraph(), torch.ones(4)
    graph.seconds = 0.02
    with recorded() as run:
        train(batches(2), model)
        graph.capture_begin()
        model(x.cuda(0, non_blocking=True)).sum().backward()
        sgd(model).step()
        unstall.snapshot()
        graph.capture_end()
        for _ in batches(5):
            graph.replay()
        torch.cuda.synchronize()
    assert run.summary.train_steps == 7
    assert run.summary.devices[0].transfers.count == 0
    assert run.summary.devices[0].phases["forward"] >= 0.1


def test_a_cuda_error_in_our_own_call_does_not_stop_training(cuda, tmp_path, monkeypatch):
    model = OnGpu(cuda)
    monkeypatch.setattr(torch.cuda.Event, "elapsed_time", lambda *_: 1 / 0)
    with unstall.record(tmp_path) as run:
        train(batches(4), model)
    report = run.report()
    assert report.steps == 4
    assert any("device" in note and "unknown" in note for note in report.notes)


def test_torch_function_and_compile_see_torchs_own_methods(cuda, recorded):
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    def function(x):
        y = torch.zeros(2).copy_(x.sin())
        return torch.Tensor.copy_(y, y + y.nonzero().numel()) if y.shape[0] > 5 else y.cos()

    copy_ = torch.Tensor.copy_
    torch._dynamo.reset()
    counters.clear()
    with recorded():
        train(batches(1), OnGpu(cuda))
        assert "copy_" in vars(torch.Tensor)
        torch.ones(2).as_subclass(Watched).copy_(torch.ones(2))
        result = torch.compile(function, backend="eager", fullgraph=True)(torch.zeros(2))
    assert seen == [copy_]
    assert result.tolist() == [1, 1]
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize("drift", [-5e-5, 0, 5e-5])
def test_the_clock_follows_drift_with_no_sync(drift):
    """Each step has an event on an idle stream, and one 20 ms of work later; both are read long after."""
    clock, errors = HostClock(), []
    for step in range(20_000):
        idle = step * 50_000_000
        for queued, done in ((idle, idle + 5_000), (idle + 1_000_000, idle + 20_000_000)):
            errors.append(clock.place(done * (1 + drift) + 123e9, queued, idle + 50_000_000) - done)
    assert max(map(abs, errors)) < 20_000


def test_a_forked_child_never_destroys_our_events(cuda, recorded):
    """Destroying one there aborts the process."""
    parent = os.getpid()
    torch.cuda.Event.__del__ = lambda _: os.getpid() == parent or os._exit(134)
    with recorded():
        train(batches(3), OnGpu(cuda))
        assert cuda.events
        if (child := os.fork()) == 0:
            gc.collect()
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
