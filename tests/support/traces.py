"""Builds torch.profiler traces by hand. Times are milliseconds, and become microseconds in the file."""

import gzip
import itertools
import json

PID, BACKWARD_THREAD, ORIGIN_US = 400, 401, 5_000_000_000
NCCL = "ncclDevKernel_AllReduce_Sum_f32_RING_LL"
LAUNCH_MS = 0.01
_CATEGORIES_OF_2021 = {
    "cpu_op": "Operator",
    "user_annotation": "Operator",
    "cuda_runtime": "Runtime",
    "kernel": "Kernel",
    "gpu_memcpy": "Memcpy",
}


class Trace:
    def __init__(self, pid=PID, device=0, **header):
        self.pid, self.device, self.header = pid, device, header
        self.events, self._correlations, self._steps = [], itertools.count(100), itertools.count()

    def add(self, category, name, start, end, pid=None, tid=None, **args):
        where = {"pid": self.pid if pid is None else pid, "tid": self.pid if tid is None else tid}
        when = {"ts": round(ORIGIN_US + start * 1000, 3), "dur": round((end - start) * 1000, 3)}
        self.events.append({"ph": "X", "cat": category, "name": name, **where, **when, "args": args})

    def step(self, start, end):
        self.mark(f"ProfilerStep#{next(self._steps)}", start, end)

    def mark(self, name, start, end):
        self.add("user_annotation", name, start, end)

    def operator(self, name, start, end, tid=None):
        self.add("cpu_op", name, start, end, tid=tid)

    def call(self, name, start, end, tid=None):
        self.add("cuda_runtime", name, start, end, tid=tid, correlation=(correlation := next(self._correlations)))
        return correlation

    def work(self, name, start, end, correlation, stream=7, category="kernel", **args):
        on = {"device": self.device, "stream": stream, "correlation": correlation}
        self.add(category, name, start, end, self.device, stream, **on, **args)

    def kernel(self, name, queued, start, end, stream=7, tid=None):
        self.work(name, start, end, self.call("cudaLaunchKernel", queued - LAUNCH_MS, queued, tid), stream)

    def training_step(self, at, loader="_SingleProcessDataLoaderIter"):
        """100 ms. The device idles for 40 in the loader, 2 in forward, 3 in backward, 4 in the update and 10 after."""
        self.step(at, at + 100)
        self.mark(f"enumerate(DataLoader)#{loader}.__next__", at, at + 40)
        self.operator("aten::stack", at + 30, at + 35)
        self.operator("aten::linear", at + 40, at + 60)
        self.operator("aten::addmm", at + 41, at + 59)
        self.kernel("ampere_sgemm_128x64_nn", at + 42, at + 42, at + 60)
        self.operator("autograd::engine::evaluate_function: AddmmBackward0", at + 60, at + 80, BACKWARD_THREAD)
        self.kernel("cutlass_80_tensorop_s1688gemm", at + 63, at + 63, at + 80, tid=BACKWARD_THREAD)
        self.mark("Optimizer.step#SGD.step", at + 80, at + 90)
        self.operator("aten::add_", at + 81, at + 89)
        self.kernel("vectorized_elementwise_kernel", at + 84, at + 84, at + 90)

    def as_in_2021(self):
        for event in self.events:
            event["cat"] = _CATEGORIES_OF_2021[event["cat"]]
            event["ts"] += 1_620_000_000_000_000
            if "stream" in event["args"]:
                event["tid"] = f"stream {event['tid']}"
        return self

    def text(self, indent=None):
        return json.dumps({"schemaVersion": 1, **self.header, "traceEvents": self.events}, indent=indent)

    def save(self, path):
        text = self.text().encode()
        path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)
        return path


def training(steps=3, **options):
    trace = Trace(**options)
    for step in range(steps):
        trace.training_step(100 * step)
    return trace
