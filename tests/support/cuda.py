"""A strict stand-in for CUDA: two GPUs, made of a clock, that object to whatever CUDA's documented rules forbid.

A CPU tensor with a `gpu` attribute stands for one on that GPU. `launch` queues a kernel.
"""

import contextlib
import sys
import time
import types

import numpy as np
import torch

COPY_BYTES_PER_S = 1e5


class Cuda:
    def __init__(self, patch):
        self.violations = []
        self.initialized = False
        self.contexts = set()
        self.current = 0
        self.capture = None
        self.events = 0
        self.allocated = [0, 0]
        self.peak = [0, 0]
        self.streams = [Stream(self, index) for index in range(2)]
        self.selected = list(self.streams)
        self._patch_module(patch)
        self._patch_tensors(patch)

    def require(self, condition, rule):
        if not condition:
            self.violations.append(rule)
            raise RuntimeError(rule)

    def call(self, index=None):
        """What any call into the runtime must respect."""
        self.require(self.initialized, "initialised CUDA")
        self.require(index is None or index in self.contexts, f"made a context on GPU {index}")

    def use(self, index):
        """The job puts something on a GPU."""
        self.initialized = True
        self.contexts.add(index)

    def allocate(self, index, nbytes):
        self.use(index)
        self.allocated[index] += nbytes
        self.peak[index] = max(self.peak[index], self.allocated[index])

    def place(self, module, index):
        for parameter in module.parameters():
            parameter.gpu = index
            self.allocate(index, parameter.nbytes)
        return module

    def launch(self, index, seconds):
        if self.capture is None:
            stream = self.selected[index]
            stream.busy_until = stream.reached() + seconds

    def wait(self, instant):
        self.require(self.capture is None, "synchronised during a capture")
        caller = sys._getframe(1)
        while caller.f_code.co_filename == __file__ or caller.f_code.co_name == "hooked":
            caller = caller.f_back
        self.require(not caller.f_globals["__name__"].startswith("unstall."), "the profiler synchronised")
        time.sleep(max(0, instant - time.monotonic()))

    @contextlib.contextmanager
    def side_stream(self, index):
        self.selected[index] = Stream(self, index)
        yield
        self.selected[index] = self.streams[index]

    def _patch_module(self, patch):
        cuda = self

        def checked(function):
            return lambda *args: cuda.call() or function(*args)

        def statistics(index):
            in_use = {"current": cuda.allocated[index], "peak": cuda.peak[index]}
            return {"allocated_bytes": {"all": in_use}, "reserved_bytes": {"all": {"current": 2 * cuda.peak[index]}}}

        def properties(index):
            return types.SimpleNamespace(name="Stand-in", uuid=f"0000-{index}", total_memory=10**9)

        replacements = {
            "is_initialized": lambda: cuda.initialized,
            "is_current_stream_capturing": checked(lambda: cuda.capture is cuda.selected[cuda.current]),
            "current_device": checked(lambda: cuda.current),
            "device_count": checked(lambda: 2),
            "current_stream": checked(lambda index: cuda.selected[index]),
            "default_stream": checked(lambda index: cuda.streams[index]),
            "get_device_properties": checked(properties),
            "memory_stats_as_nested_dict": checked(statistics),
            "synchronize": checked(lambda index=None: cuda.wait(cuda.streams[index or cuda.current].busy_until)),
            "reset_peak_memory_stats": lambda *_: cuda.require(False, "reset the job's peak counters"),
            "set_sync_debug_mode": lambda *_: cuda.require(False, "changed a process-wide mode"),
            "Stream": Stream,
            "Event": type("Event", (Event,), {"cuda": cuda}),
            "CUDAGraph": type("CUDAGraph", (Graph,), {"cuda": cuda}),
        }
        for name, replacement in replacements.items():
            assert hasattr(torch.cuda, name)
            patch.setattr(torch.cuda, name, replacement)
        patch.delattr(torch._C, "_cuda_getCurrentRawStream", raising=False)  # a build for CUDA has it

    def _patch_tensors(self, patch):
        cuda, base = self, torch._C.TensorBase

        def gpu_of(tensor):
            return vars(tensor).get("gpu")

        def to(tensor, *args, **kwargs):
            target, _, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
            if target is None or (target.type == "cuda") == tensor.is_cuda:
                return base.to(tensor, *args, **kwargs) if target is None or target.type == "cpu" else tensor
            moved, index = tensor.clone(), gpu_of(tensor)
            if target.type == "cuda":
                moved.gpu = index = cuda.current if target.index is None else target.index
                cuda.use(index)
            cuda.launch(index, tensor.nbytes / COPY_BYTES_PER_S)
            if not non_blocking:
                cuda.wait(cuda.selected[index].busy_until)
            return moved

        def read(name):
            def method(tensor):
                if tensor.is_cuda:
                    cuda.wait(cuda.selected[gpu_of(tensor)].busy_until)
                return getattr(base, name)(tensor)

            return method

        replacements = {
            "is_cuda": property(lambda tensor: gpu_of(tensor) is not None),
            "is_cpu": property(lambda tensor: gpu_of(tensor) is None),
            "get_device": gpu_of,
            "is_pinned": lambda tensor: vars(tensor).get("pinned", False),
            "to": to,
            "cuda": lambda tensor, index=0, non_blocking=False: to(tensor, f"cuda:{index}", non_blocking=non_blocking),
            **{name: read(name) for name in ("item", "tolist", "cpu", "__bool__", "__float__")},
        }
        for name, replacement in replacements.items():
            patch.setattr(torch.Tensor, name, replacement)


class Stream:
    def __init__(self, cuda, index):
        self.cuda, self.index, self.busy_until = cuda, index, 0.0
        self.cuda_stream = id(self)

    def reached(self):
        return max(self.busy_until, time.monotonic())

    def synchronize(self):
        self.cuda.wait(self.busy_until)


class Event:
    def __init__(self, enable_timing=False):
        self.timing, self.index, self.at = enable_timing, None, None
        self.cuda.events += 1

    def record(self, stream=None):
        stream = stream or self.cuda.selected[self.cuda.current]
        self.cuda.call(stream.index)
        self.cuda.require(self.cuda.capture is None, "recorded an event during a capture")
        self.cuda.require(self.index in (None, stream.index), "moved an event to another GPU")
        self.index, self.at = stream.index, stream.reached()

    def query(self):
        self.cuda.require(self.cuda.capture is None, "queried an event during a capture")
        return self.at is None or self.at <= time.monotonic()

    def elapsed_time(self, end):
        self.cuda.require(self.timing and end.timing, "timed events made without enable_timing")
        self.cuda.require(None not in (self.at, end.at), "timed an event that was never recorded")
        self.cuda.require(self.index == end.index, "timed events of two GPUs")
        self.cuda.require(self.query() and end.query(), "timed an event that is not complete")
        return float(np.float32((end.at - self.at) * 1000))

    def synchronize(self):
        self.cuda.wait(self.at)


class Graph:
    """It is captured on a stream of its own, as on another thread, which the current stream knows nothing of."""

    seconds = 0.0

    def capture_begin(self):
        self.cuda.capture = Stream(self.cuda, self.cuda.current)

    def capture_end(self):
        self.cuda.capture = None

    def replay(self):
        self.cuda.launch(self.cuda.current, self.seconds)
