"""What is particular to CUDA, and the clock that any device's events are put on."""

import ctypes
import types
from unittest import mock

import pytest
import torch

from unstall.capture.accelerators.cuda import backend_of
from unstall.capture.accelerators.device import Device, HostClock


@pytest.fixture
def oldest_torch(monkeypatch):
    """As 2.4, with no `torch.accelerator` and no UUID. Calls are checked against the real signatures."""
    cuda = mock.create_autospec(torch.cuda)
    cuda.get_device_properties.return_value = types.SimpleNamespace(name="A100", total_memory=5)
    cuda.current_stream.return_value.stream_id = 7
    internals = types.SimpleNamespace(_cuda_getCurrentStream=lambda index: (7, index, 1))
    monkeypatch.setattr(ctypes, "CDLL", lambda _: driver)
    driver = mock.Mock(**{"cuDeviceGet.return_value": 0})
    driver.cuDeviceGetUuid_v2.side_effect = lambda raw, _: setattr(raw, "raw", bytes(range(16))) or 0
    return types.SimpleNamespace(cuda=cuda, _C=internals, version=types.SimpleNamespace(cuda="12.1"), driver=driver)


def test_cuda_is_timed_with_no_torch_accelerator_and_gets_its_uuid_from_the_driver(oldest_torch):
    backend = backend_of(oldest_torch, "cuda")
    assert backend.can_time(1)
    assert backend.describe(1, 0).uuid == "00010203-0405-0607-0809-0a0b0c0d0e0f"
    assert Device(backend, 1, 0, bool).is_on_model_stream(0)
    oldest_torch.cuda.Event.assert_called_with(enable_timing=True)
    oldest_torch.cuda.device.assert_called_with(1)


def test_our_thread_selects_the_jobs_gpu_before_any_other_call(oldest_torch):
    oldest_torch.cuda.set_device.side_effect = lambda _: oldest_torch.driver.selected()
    backend_of(oldest_torch, "cuda").prepare_thread(3)
    assert [call[0] for call in oldest_torch.driver.mock_calls] == ["selected", "cuThreadExchangeStreamCaptureMode"]


@pytest.mark.parametrize("name", ["mps", "xla"])
def test_a_device_that_lacks_what_we_need_is_not_called(name):
    assert not backend_of(torch, name).can_time(0)


@pytest.mark.parametrize("drift", [-5e-5, 0, 5e-5])
def test_the_clock_follows_drift_with_no_sync(drift):
    """Each step has an event on an idle stream, and one 20 ms of work later; both are read long after."""
    clock, errors = HostClock(), []
    for step in range(20_000):
        idle = step * 50_000_000
        for queued, done in ((idle, idle + 5_000), (idle + 1_000_000, idle + 20_000_000)):
            errors.append(clock.place(done * (1 + drift) + 123e9, queued, idle + 50_000_000) - done)
    assert max(map(abs, errors)) < 20_000
