"""A fuzz target for traces: `make fuzz`. Whatever the bytes, they give a summary or an UnstallError."""

import contextlib
import json
import struct
import sys

import atheris

with atheris.instrument_imports(include=["unstall.sources"]):
    from unstall.analysis.job import analyse
    from unstall.analysis.summary import summarise
    from unstall.errors import UnstallError
    from unstall.sources.traces.events import read_trace
    from unstall.sources.traces.source import part_of
    from unstall.timeline.facts import Placement
    from unstall.timeline.model import Source

LABELS = [
    ("user_annotation", "ProfilerStep#1"),
    ("user_annotation", "Optimizer.step#SGD.step"),
    ("user_annotation", "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"),
    ("python_function", "nn.Module: Linear_0"),
    ("cpu_op", "aten::mm"),
    ("cpu_op", "autograd::engine::evaluate_function: MmBackward0"),
    ("cuda_runtime", "cudaLaunchKernel"),
    ("cuda_runtime", "cudaMemcpyAsync"),
    ("cuda_runtime", "cudaStreamSynchronize"),
    ("kernel", "sgemm"),
    ("kernel", "ncclKernel_AllReduce"),
    ("gpu_memcpy", "Memcpy DtoH (Device -> Pageable)"),
    ("gpu_memcpy", "Memcpy HtoD (Pinned -> Device)"),
]
BEGINNING = b'{"traceEvents": [{"ph": "X", "cat": "kernel", "ts": 1, "dur": 1, "name": "'


def as_events(data):
    """The fuzzer would rarely write valid JSON, so its input is also taken as the fields of events."""
    events = []
    for label, lane, start, duration in struct.iter_unpack("4B", data[: len(data) // 4 * 4]):
        category, name = LABELS[label % len(LABELS)]
        fields = {"pid": lane >> 7, "tid": lane >> 6 & 1, "ts": start, "dur": duration}
        events.append({"ph": "X", "cat": category, "name": name, **fields, "args": {"correlation": lane & 7}})
    return json.dumps(events).encode()


def read(data):
    for file in (data, BEGINNING + data, as_events(data)):
        with contextlib.suppress(UnstallError):
            part = part_of(read_trace("fuzzed", [file[:90], file[90:]]), Placement(0, 1))
            for device in summarise(analyse(Source("fuzzed", [lambda part=part: part]))).devices:
                assert device.idle_share is None or 0 <= device.idle_share <= 1 + 1e-9


if __name__ == "__main__":
    atheris.Setup(sys.argv, read)
    atheris.Fuzz()
