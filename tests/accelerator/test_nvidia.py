"""What only an NVIDIA GPU can confirm."""

import gzip
import json

import pytest
import torch
from support.accelerator import Deep
from support.networks import LanguageModel, ResNet18, fit

from unstall.capture.accelerators.cuda import CudaBackend


def test_nvml_finds_the_gpu_and_agrees(recorded):
    with recorded() as run:
        fit(Deep(1, long_ms=100), torch.ones(8, device="cuda"), 60)
        torch.cuda.synchronize()
    gpu = run.summary.devices[0].gpu
    assert gpu.memory_bytes.max >= torch.cuda.memory_reserved()
    assert gpu.uuid.startswith("MIG") or gpu.utilization.median > 0.8
    assert not [note for note in run.summary.notes if "NVML" in note]


def test_the_driver_gives_the_uuid_that_torch_does(monkeypatch):
    expected = CudaBackend(torch, "cuda").describe(0, 0).uuid
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: None)
    assert CudaBackend(torch, "cuda").describe(0, 0).uuid == expected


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


def test_a_trace_has_kernels(recorded):
    with recorded(trace=True) as run:
        fit(ResNet18().cuda(), torch.rand(8, 3, 64, 64, device="cuda"), 12)
    trace = run.summary.trace
    with gzip.open(run.path / trace.files[0]) as file:
        assert any(event.get("cat") == "kernel" for event in json.load(file)["traceEvents"])
    assert trace.kernels[0].device_ms > 0
