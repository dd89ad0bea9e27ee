"""Utilisation and memory of the host's NVIDIA GPUs, from NVML. A rank's own is picked out later, by its UUID."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from unstall.store import notes
from unstall.store.tables import GPUS
from unstall.store.writer import Writer
from unstall.timeline import facts
from unstall.timeline.codes import UNKNOWN


class Gpus:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._handles: list[Any] = []
        self._seen_until: dict[int, int] = {}  # by GPU, in the driver's own time
        try:
            import pynvml
        except ImportError:
            writer.note(notes.NoGpus("nvidia-ml-py is not installed"))
            return
        self._nvml = pynvml
        try:
            pynvml.nvmlInit()
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            writer.note(notes.NoGpus(str(error)))
            return
        for index in range(count):
            with contextlib.suppress(pynvml.NVMLError):  # a container may see GPUs that it may not open
                for handle in self._with_instances(pynvml.nvmlDeviceGetHandleByIndex(index)):
                    uuid, name = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
                    writer.note(facts.Gpu(len(self._handles), str(uuid), str(name)))
                    self._handles.append(handle)

    def sample(self) -> None:
        for number, handle in enumerate(self._handles):
            utilization = used = UNKNOWN
            with contextlib.suppress(self._nvml.NVMLError):  # not supported under MIG
                utilization = self._utilization(number, handle)
            with contextlib.suppress(self._nvml.NVMLError):
                used = self._nvml.nvmlDeviceGetMemoryInfo(handle).used
            self._writer.stream(0).add(GPUS, time.monotonic_ns(), number, utilization, used)

    def _utilization(self, number: int, handle: Any) -> int:
        """Over all the time since the last call, from the driver's own samples. With no new ones, its latest figure."""
        nvml, since = self._nvml, self._seen_until.get(number, 0)
        with contextlib.suppress(nvml.NVMLError):
            samples = nvml.nvmlDeviceGetSamples(handle, nvml.NVML_GPU_UTILIZATION_SAMPLES, since)[1]
            self._seen_until[number] = max((each.timeStamp for each in samples), default=since)
            if since and (new := [each.sampleValue.uiVal for each in samples if each.timeStamp > since]):
                return round(sum(new) / len(new))
        return int(nvml.nvmlDeviceGetUtilizationRates(handle).gpu)

    def _with_instances(self, handle: Any) -> Iterator[Any]:
        yield handle
        for index in range(self._nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
            try:
                instance = self._nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index)
            except self._nvml.NVMLError:  # no instance has this place
                continue
            yield instance
