"""What only a real GPU can confirm. Kernels of a known length come from `torch.cuda._sleep`."""

import gzip
import json
import time

import pytest
import torch
from support.networks import LanguageModel, ResNet18, fit
from torch import nn

import unstall

pytestmark = pytest.mark.gpu
STEPS = 40


@pytest.fixture(scope="module", autouse=True)
def busy():
    """`busy(ms)` queues a kernel that takes about so long."""
    if not torch.cuda.is_available():
        pytest.fail("These checks need an NVIDIA GPU, and a torch built for CUDA.", pytrace=False)
    cycles = 200_000_000
    for _ in range(3):  # the clock rises under load
        start = time.perf_counter()
        torch.cuda._sleep(cycles)
        torch.cuda.synchronize()
    per_ms = cycles / (time.perf_counter() - start) / 1000
    return lambda ms: torch.cuda._sleep(int(ms * per_ms))


class Busy(nn.Linear):
    def __init__(self, busy, ms):
        super().__init__(8, 8, device="cuda")
        self.busy, self.ms = busy, ms
        self(torch.ones(8, device="cuda")).sum().backward()  # loads the kernels

    def forward(self, x):
        self.busy(self.ms)
        y = super().forward(x)
        y.register_hook(lambda _: self.busy(self.ms))
        return y


def loading(ms=0):
    x = torch.ones(8, device="cuda")

    def rows():
        for _ in range(STEPS):
            time.sleep(ms / 1000)
            yield x

    return unstall.batches(rows())


@pytest.mark.parametrize("reads_the_loss", [False, True])
def test_hidden_and_exposed_waits(recorded, busy, reads_the_loss):
    model, loader = Busy(busy, 10), loading(5)
    with recorded() as run:
        for x in loader:
            loss = model(x).sum()
            loss.backward()
            if reads_the_loss:
                loss.item()
        torch.cuda.synchronize()
    report, (device,) = run.summary, run.summary.devices
    assert (device.phases["forward"], device.phases["backward"]) == pytest.approx((0.4, 0.4), rel=0.15)
    assert [finding.cause for finding in report.findings] == ["host_sync"] * reads_the_loss
    assert report.lost["input"] == pytest.approx(0.2 * reads_the_loss, abs=0.04)


def test_recording_never_synchronises_or_resets_peaks(recorded, busy):
    model, loader = Busy(busy, 5), loading()
    torch.empty(10**8, device="cuda")
    peak = torch.cuda.max_memory_allocated()
    with recorded(memory=True, layers=True) as run:
        for x, _ in zip(loader, range(8), strict=False):
            busy(100)
            model(x).sum().backward()
            unstall.snapshot()
        assert not torch.cuda.current_stream().query()
        torch.cuda.synchronize()
    assert run.summary.ledger["forward"] + run.summary.ledger["backward"] < 0.2
    assert torch.cuda.max_memory_allocated() == run.summary.devices[0].memory.peak_bytes == peak


def test_copies_and_syncs(recorded, busy):
    model, rows = Busy(busy, 0), torch.ones(2**24)
    pinned = rows.pin_memory()
    with recorded() as run:
        for x in loading():
            rows.to("cuda")
            pinned.cuda(non_blocking=True)
            loss = model(x).sum()
            loss.backward()
            float(loss.detach()), bool(loss), loss.cpu(), x.tolist()
    device = run.summary.devices[0]
    copies = device.transfers
    assert (copies.count, copies.pinned, copies.non_blocking) == (2 * STEPS, STEPS, STEPS)
    assert (copies.bytes, device.syncs.count) == (2 * STEPS * rows.nbytes, 4 * STEPS)
    assert run.summary.findings[0].cause == "transfer"


def test_nvml_finds_the_gpu(recorded, busy):
    model, loader = Busy(busy, 50), loading()
    with recorded() as run:
        for x in loader:
            model(x).sum().backward()
        torch.cuda.synchronize()
    gpu = run.summary.devices[0].gpu
    assert gpu.memory_bytes.max >= torch.cuda.memory_reserved()
    assert gpu.uuid.startswith("MIG") or gpu.utilization.median > 0.8


def test_a_graph_is_captured_and_replayed(recorded):
    model, x, graph = nn.Linear(8, 8, device="cuda"), torch.ones(4, 8, device="cuda"), torch.cuda.CUDAGraph()
    with recorded(layers=True) as run, torch.no_grad():
        for _ in range(3):
            expected = model(x)
        with torch.cuda.graph(graph):
            for _ in range(3):
                result = model(x)
        for _ in loading():
            graph.replay()
    assert torch.equal(result, expected)
    assert run.summary.steps >= STEPS


def test_compiling_is_unchanged(recorded):
    model = nn.Linear(8, 8, device="cuda")
    function = torch.compile(lambda x: model(x.to("cuda")).float().sum(), backend="aot_eager", fullgraph=True)
    with recorded() as run:
        for _ in loading():
            function(torch.ones(8)).backward()
    assert (run.summary.device, run.summary.steps) == ("cuda", STEPS)


@pytest.mark.parametrize("network", ["resnet", "transformer"])
def test_layers_account_for_the_step(recorded, network):
    if network == "resnet":
        model, x = ResNet18(), torch.rand(128, 3, 224, 224)
    else:
        model, x = LanguageModel(1024, 4, 8000), torch.randint(8000, (32, 128))
    model, x = model.cuda(), x.cuda()
    with recorded(layers=True) as run:
        fit(model, x, 12)
        torch.cuda.synchronize()
    profile = run.summary.layer_profile
    assert min(profile.forward.accounted, profile.backward.accounted) >= 0.9


def test_a_planted_layer(recorded, busy):
    model = nn.Sequential(Busy(busy, 20), Busy(busy, 5), Busy(busy, 20))
    with recorded(layers=True) as run:
        fit(model, torch.ones(8, device="cuda"), 11)
        torch.cuda.synchronize()
    assert run.summary.layers[1].forward_ms == pytest.approx(5, rel=0.1)


def test_a_trace_has_kernels(recorded):
    with recorded(trace=True) as run:
        fit(ResNet18().cuda(), torch.rand(8, 3, 64, 64, device="cuda"), 12)
    trace = run.summary.trace
    with gzip.open(run.path / trace.files[0]) as file:
        assert any(event.get("cat") == "kernel" for event in json.load(file)["traceEvents"])
    assert trace.kernels[0].device_ms > 0
