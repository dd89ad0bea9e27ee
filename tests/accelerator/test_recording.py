"""What is recorded on any accelerator."""

import concurrent.futures
import gc
import multiprocessing
import pickle
import time

import pytest
import torch
from support.accelerator import DEVICE, Deep, backend, launch, new_graph
from support.models import batches
from torch._dynamo.utils import counters

import unstall
from unstall.capture.install import recording
from unstall.capture.options import Options

STEPS = 8


class Busy(Deep):
    """Its backward pass takes twice as long."""

    def forward(self, x):
        output = super().forward(x)
        if output.requires_grad:
            output.register_hook(lambda _: launch(2 * self.long_s))
        return output


def train(model, steps=STEPS, after=lambda loss: None):
    row = torch.ones(8, device=next(model.parameters()).device)
    for _ in batches(steps):
        loss = model(row).sum()
        loss.backward()
        after(loss)
    backend.synchronize(row.device)


@pytest.fixture(autouse=True)
def warm():
    train(Busy(1), 1)


def test_phases_have_the_devices_time(recorded):
    with recorded() as run:
        train(Busy(1, long_ms=20))
        totals = unstall.snapshot()
    (device,) = run.summary.devices
    assert (device.name, device.index, device.is_timed) == (DEVICE, 0, True)
    assert (device.phases["forward"], device.phases["backward"]) == pytest.approx((0.16, 0.32), rel=0.15)
    assert totals.backward_s == pytest.approx(0.32, rel=0.15)
    assert run.summary.ledger["backward"] < 0.16


def test_layers_have_the_devices_time(recorded):
    with recorded(layers=True, depth=1) as run:
        train(torch.nn.Sequential(Deep(1, long_ms=30), Deep(1, long_ms=10)))
    outer = {layer.name: layer.forward_ms for layer in run.summary.layers}
    assert (outer["0"], outer["1"]) == pytest.approx((30, 10), rel=0.2)


def test_a_job_on_the_cpu_is_not_taken_for_one_on_the_device(recorded):
    model = torch.nn.Linear(4, 1)
    with recorded() as run:
        for x in batches(3, pin_memory=True):
            model(x).sum().backward()
    assert run.summary.device == "cpu"


def test_a_job_with_no_module_is_found_by_its_loss(recorded):
    weight = torch.ones(8, device=DEVICE, requires_grad=True)
    with recorded() as run:
        for _ in batches(STEPS):
            launch(0.02)
            weight.sum().backward()
        backend.synchronize()
    assert (run.summary.device, run.summary.waiting_share < 0.3) == (DEVICE, True)


def test_work_that_a_loader_queues_counts_as_busy(recorded):
    def decode(rows):
        launch(0.03)
        time.sleep(0.025)
        return torch.ones(8, device=DEVICE)[: len(rows) * 4]

    model, row = Deep(1), torch.ones(8, device=DEVICE)
    with recorded() as run:
        for _ in batches(20, collate_fn=decode):
            model(row).sum().backward()
        backend.synchronize()
    assert run.summary.waiting_share < 0.3 < run.summary.ledger["input"] / run.summary.loop_s


def test_memory_is_read_at_three_moments_and_its_peak_is_left_alone(recorded):
    torch.empty(10**7, device=DEVICE)
    model, peak = Deep(1), torch.accelerator.max_memory_allocated()
    model.register_forward_hook(lambda _module, _inputs, output: (output * torch.ones(10**5, 8, device=DEVICE)).sin())
    with recorded() as run:
        train(model, 3)
    memory = run.summary.devices[0].memory
    assert memory.in_use["after_forward"].max_bytes > memory.in_use["before_step"].max_bytes + 10**6
    assert (memory.of, memory.peak_bytes) == ("device", peak)


def test_set_unblocks_copies_but_not_those_from_a_pinned_buffer_that_is_filled_again(tmp_path):
    model, buffer = Deep(1), torch.ones(8).pin_memory()
    with recording(Options(str(tmp_path), settings=["non_blocking=True"])):
        for _ in batches(STEPS):
            model(torch.ones(8).pin_memory().to(DEVICE)).sum().backward()
            buffer.fill_(2).to(DEVICE)
    (device,) = unstall.load(tmp_path).report().devices
    assert STEPS - 2 <= device.transfers.non_blocking < STEPS


def test_syncs_and_copies_are_counted_at_their_lines(recorded):
    model = Deep(1)
    with recorded() as run:
        for x in batches(4):
            x.to(f"{DEVICE}:0")
            getattr(x.pin_memory(), DEVICE)(non_blocking=True)
            x.to(torch.float64).sum().item()  # on the host
            loss = model(torch.ones(8, device=DEVICE)).sum()
            loss.backward()
            assert loss.item() == float(loss.detach()) or loss
            loss.to("cpu"), loss.to(device="cpu", non_blocking=True)
            backend.synchronize()
        totals = unstall.snapshot()
    (device,) = run.summary.devices
    copies = device.transfers
    assert (copies.count, copies.bytes, copies.pinned, copies.non_blocking) == (8, 8 * 32, 4, 4)
    assert {site.where.source[:6]: site.count for site in copies.sites} == {"x.to(f": 4, "getatt": 4}
    assert {site.where.source[:6]: site.count for site in device.syncs.sites} == {"assert": 8, "loss.t": 4, "backen": 4}
    assert (totals.bytes_to_device, totals.sync_points) == (8 * 32, 16)
    assert "4 pinned, 4 non-blocking" in str(run.summary)


def test_a_copy_on_another_stream_is_lost_only_if_the_model_waits_for_it(recorded):
    def transfer_share(waits):
        model, row, stream = Deep(1, long_ms=10), torch.ones(8, device=DEVICE), backend.Stream(DEVICE)
        with recorded() as run:
            for x in batches(STEPS):
                model(row).sum().backward()
                with stream:
                    x.to(DEVICE, non_blocking=True)
                    launch(0.03)  # stands for a long copy
                if waits:
                    backend.current_stream().wait_stream(stream)
            backend.synchronize()
        return run.summary.lost["transfer"] / run.summary.loop_s

    assert transfer_share(waits=False) < 0.2 < 0.4 < transfer_share(waits=True)


def test_a_graph_is_captured_undisturbed_and_its_replays_are_steps(tmp_path):
    model, row, graph, stream = Deep(1, 20), torch.ones(8, device=DEVICE), new_graph(), backend.Stream(DEVICE)
    with recording(Options(str(tmp_path), layers=True, trace=True, trace_wait=1, trace_warmup=1, trace_active=1)):
        train(model, 2)
        with stream, torch.no_grad():
            model(row)
            stream.synchronize()
            graph.capture_begin()
            for _ in range(3):
                model(row)
            time.sleep(0.05)  # for our thread to wake many times
            unstall.snapshot()
            graph.capture_end()
        for _ in batches(5):
            graph.replay()
        backend.synchronize()
    report = unstall.Run(tmp_path).report()
    assert (report.steps >= 7, bool(report.trace.files)) == (True, True)
    assert report.devices[0].phases["forward"] >= 0.25


@pytest.mark.skipif(backend.device_count() < 2, reason="It needs two devices.")
def test_each_device_of_a_split_model_is_followed(recorded):
    class Split(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = Deep(1, long_ms=5), Deep(1, long_ms=25).to(f"{DEVICE}:1")

        def forward(self, x):
            x = self.first(x).detach().to(f"{DEVICE}:1")
            with backend.device(1):
                return self.second(x)

    with recorded() as run:
        train(Split(), 20, after=lambda loss: loss.item())
    first, second = run.summary.devices
    assert (first.index, second.index, run.summary.findings) == (0, 1, [])
    assert first.idle_share > 0.6 > 0.3 > second.idle_share
    assert run.summary.waiting_share < 0.3


def test_a_backward_graph_that_compiles_on_autograds_thread_is_compile_time(recorded):
    from torch._dynamo.callback import CallbackTrigger, callback_handler

    def compile_lazily(_):
        with callback_handler.install_callbacks(CallbackTrigger.LAZY_BACKWARD, "0/0"):
            time.sleep(0.1)

    model = Deep(1)
    model[0].weight.register_hook(compile_lazily)
    with recorded() as run:
        train(model, 2)
    assert run.summary.ledger["compile"] >= 0.2 > 2 * run.summary.ledger["backward"]


def test_subclasses_pickle_and_compile_see_torchs_own_methods(recorded):
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    def function(x):
        return torch.Tensor.to(torch.zeros(2).copy_(x.sin()), DEVICE).cos()

    copy_ = torch.Tensor.copy_
    torch._dynamo.reset()
    counters.clear()
    with recorded():
        train(Deep(1), 1)
        assert "copy_" in vars(torch.Tensor)
        torch.ones(2).as_subclass(Watched).copy_(torch.ones(2))
        result = torch.compile(function, backend="eager", fullgraph=True)(torch.zeros(2))
        assert pickle.loads(pickle.dumps(torch.ones(2).to))(torch.int64).tolist() == [1, 1]
    assert (seen, result.tolist(), counters["stats"]["unique_graphs"]) == ([copy_], [1, 1], 1)


def test_a_forked_child_never_destroys_our_events(recorded):
    """Destroying one there aborts the process."""
    with recorded():
        train(Deep(1), 3)
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            assert pool.submit(gc.collect).result() >= 0
