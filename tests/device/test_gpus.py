"""NVML's figures, from the library's own wrappers down to the report."""

import pynvml
import pytest
from support.recordings import Process, Rank, report_of

from unstall.monitor import gpus
from unstall.store import tables
from unstall.store.reader import parse
from unstall.timeline import facts
from unstall.timeline.codes import UNKNOWN


def test_each_gpu_and_instance_is_sampled_and_what_is_unsupported_is_unknown(monkeypatch):
    def refusing(answers, code):
        def call(*key):
            if key not in answers:
                raise pynvml.NVMLError(code)
            return answers[key]

        return call

    def samples_since(handle, _kind, since):
        if handle != "GPU-a":
            raise pynvml.NVMLError(unsupported)
        return 1, [pynvml.c_nvmlSample_t(since + n, pynvml.c_nvmlValue_t(uiVal=10 * n)) for n in (1, 2, 3)]

    unsupported = pynvml.NVML_ERROR_NOT_SUPPORTED
    for name, function in {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: 3,
        "nvmlDeviceGetHandleByIndex": refusing({(1,): "GPU-a", (2,): "GPU-b"}, pynvml.NVML_ERROR_NO_PERMISSION),
        "nvmlDeviceGetMaxMigDeviceCount": lambda handle: 2 * (handle == "GPU-b"),
        "nvmlDeviceGetMigDeviceHandleByIndex": refusing({("GPU-b", 1): "MIG-c"}, pynvml.NVML_ERROR_NOT_FOUND),
        "nvmlDeviceGetUUID": str,
        "nvmlDeviceGetName": lambda _: "H100",
        "nvmlDeviceGetUtilizationRates": refusing({("GPU-a",): pynvml.c_nvmlUtilization_t(gpu=80)}, unsupported),
        "nvmlDeviceGetSamples": samples_since,
        "nvmlDeviceGetMemoryInfo": lambda _: pynvml.c_nvmlMemory_t(used=5),
    }.items():
        monkeypatch.setattr(pynvml, name, function)
    monitor = Process(1)
    sampled = gpus.Gpus(monitor.writer)
    sampled.sample(), sampled.sample()
    log = parse(monitor.data(), "monitor")
    assert [gpu.uuid for gpu in log.notes(facts.Gpu)] == ["GPU-a", "GPU-b", "MIG-c"]
    assert log.rows(tables.GPUS).utilization.tolist() == [80, UNKNOWN, UNKNOWN, 20, UNKNOWN, UNKNOWN]
    assert log.rows(tables.GPUS).memory.tolist() == [5] * 6


@pytest.mark.parametrize("uuid", ["b", "c"])
def test_a_rank_gets_the_gpu_with_its_uuid_not_its_index(uuid):
    rank, monitor = Rank(), Process(1)
    rank.others.append(monitor)
    rank.writer.note(facts.DeviceInfo("cuda", 0, "H100", uuid, 100))
    monitor.writer.note(facts.Machine(2, None, None, 1, None, 1e-8, None))
    for number, name in enumerate(["GPU-a", "GPU-b"]):
        monitor.writer.note(facts.Gpu(number, name, "H100"))
        monitor.add(tables.GPUS, time=0, gpu=number, utilization=0)  # before the loop
    for step in range(100):
        monitor.add(tables.GPUS, time=rank.now + 1, gpu=0, utilization=100)
        monitor.add(tables.GPUS, time=rank.now + 1, gpu=1, utilization=step + 1, memory=UNKNOWN)
        rank.step()
    report = report_of(rank)
    gpu = report.devices[0].gpu
    if uuid == "b":
        expected = {"mean": 0.505, "median": 0.5, "min": 0.01, "max": 1, "p95": 0.95, "p99": 0.99}
        assert vars(gpu.utilization) == pytest.approx(expected, abs=0.011)
        assert gpu.memory_bytes is None
    else:
        assert gpu is None
        assert any("no GPU with the job's UUID" in note for note in report.notes)
