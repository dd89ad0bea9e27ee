"""Importing this gives torch an accelerator named "lag", which runs behind the host as a GPU does.

Values are computed at once on the CPU. Only time is asynchronous, and the true busy time is known. A process has one
accelerator for good, so only `tests/accelerator` imports it. The library is built at the first import.
"""

import ctypes
import hashlib
import os
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import torch


def _library():
    source, root = Path(__file__).with_suffix(".cpp"), Path(torch.__file__).parent
    key = hashlib.sha256(source.read_bytes() + f"{root}{torch.__version__}".encode()).hexdigest()[:16]
    built = Path(tempfile.gettempdir(), f"liblag-{os.getuid()}-{key}.so")
    if not built.exists():
        partial = built.with_suffix(f".{os.getpid()}")
        folders = (("I", "include"), ("L", "lib"))
        places = [f"-{flag}{base}/{name}" for base in (root, sys.prefix) for flag, name in folders]
        flags = ["-std=c++20", "-O0", "-w", "-shared", "-fPIC", *places, "-lc10", "-ltorch_cpu"]
        subprocess.run([os.environ.get("CXX", "g++"), source, "-o", partial, *flags], check=True)
        partial.replace(built)
    return ctypes.CDLL(str(built))


torch.utils.rename_privateuse1_backend("lag")
_c = _library()
_c.lag_get.restype = _c.lag_capture.restype = ctypes.c_int64
_COUNTERS = ("compute_ns", "syncs", "violations", "events", "is_used", "is_forked")
forget_contexts = _c.lag_forget_contexts


def launch(seconds, index=-1):
    """Queue one kernel of this length on the current stream."""
    _c.lag_launch(ctypes.c_int64(index), ctypes.c_int64(int(seconds * 1e9)))


def configure(kernel_s=0.0, spins=False, times_events=True):
    """What every operator costs on the device, and whether the host spins in a sync, as CUDA has it do."""
    _c.lag_set(*map(ctypes.c_int64, (int(kernel_s * 1e9), spins, times_events)))


def count(name):
    return _c.lag_get(_COUNTERS.index(name))


class Stream(torch.Stream):
    """Written in Python over torch's own, as CUDA's and XPU's are."""

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())


class Graph:
    """A replay takes as long as what was captured, but computes nothing."""

    def capture_begin(self):
        _c.lag_capture(ctypes.c_int64(True))

    def capture_end(self):
        self.seconds = _c.lag_capture(ctypes.c_int64(False)) / 1e9

    def replay(self):
        launch(self.seconds)


def _current_stream(device=None):
    own = torch.accelerator.current_stream(device)
    return Stream(stream_id=own.stream_id, device_index=own.device_index, device_type=own.device_type)


def _synchronize(device=None):
    torch.accelerator.synchronize(device)


_module = types.ModuleType("torch.lag")
vars(_module).update(
    is_available=lambda: True,
    device_count=lambda: 2,
    current_device=torch.accelerator.current_device_index,
    set_device=torch.accelerator.set_device_index,
    is_initialized=lambda: bool(count("is_used")) and not count("is_forked"),
    _is_in_bad_fork=lambda: bool(count("is_forked")),
    manual_seed_all=lambda _: None,
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    get_rng_state=lambda *_: torch.get_rng_state(),
    set_rng_state=lambda state, *_: torch.set_rng_state(state),
    device=lambda device: torch.accelerator.device_index(getattr(device, "index", device)),
    stream=lambda stream: stream,
    Event=torch.Event,
    Stream=Stream,
    Graph=Graph,
    current_stream=_current_stream,
    synchronize=_synchronize,
)
torch._register_device_module("lag", _module)
torch.utils.generate_methods_for_privateuse1_backend()
