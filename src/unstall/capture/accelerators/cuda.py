"""What is particular to CUDA, and to ROCm, which torch also calls `cuda`.

It goes through `torch.cuda`: torch 2.4 has no `torch.accelerator`, and timing a `torch.Event` selects the thread's
current GPU afterwards, which makes a context there.
"""

from __future__ import annotations

import ctypes
import dataclasses
import uuid
from typing import Any

from unstall.capture.accelerators.backend import Backend
from unstall.timeline import facts

_CAPTURE_MODE_THREAD_LOCAL = 1


class CudaBackend(Backend):
    def _is_torchs_accelerator(self) -> bool:
        return True

    def describe(self, index: int, number: int) -> facts.DeviceInfo:
        """torch 2.4 gives no UUID, by which NVML's readings are matched with the job's GPU."""
        info = super().describe(index, number)
        if info.uuid is not None or (driver := self._driver()) is None:
            return info
        device, raw = ctypes.c_int(), ctypes.create_string_buffer(16)
        failed = driver.cuDeviceGet(ctypes.byref(device), index) or driver.cuDeviceGetUuid_v2(raw, device)
        return info if failed else dataclasses.replace(info, uuid=str(uuid.UUID(bytes=raw.raw)))

    def new_event(self) -> Any:
        return self.module.Event(enable_timing=True)

    def current_index(self) -> int:
        return int(self.module.current_device())

    def current_stream(self, index: int) -> Any:
        return self.module.current_stream(index)

    def current_stream_id(self, index: int) -> int:
        """Making a Stream takes as long as launching a kernel."""
        return int(self.torch._C._cuda_getCurrentStream(index)[0])

    def prepare_thread(self, index: int) -> None:
        """A new thread begins on GPU 0. And its queries would break a capture by a library that we do not hook."""
        self.module.set_device(index)
        if (driver := self._driver()) is not None:
            driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_CAPTURE_MODE_THREAD_LOCAL)))

    def _driver(self) -> Any:
        """NVIDIA's, which torch has loaded already."""
        try:
            return ctypes.CDLL("libcuda.so.1") if self.torch.version.cuda else None
        except OSError:
            return None


def backend_of(torch: Any, name: str) -> Backend:
    return (CudaBackend if name == "cuda" else Backend)(torch, name)
