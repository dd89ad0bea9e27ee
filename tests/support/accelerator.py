"""The device that TEST_DEVICE names: "lag", the test accelerator, or "cuda"."""

import functools
import os
import time

import torch

DEVICE = os.environ.get("TEST_DEVICE", "lag")
IS_REAL = DEVICE != "lag"
if not IS_REAL:
    from support import lag

backend = getattr(torch, DEVICE)


@functools.cache
def _cycles_a_second():
    cycles = 200_000_000
    for _ in range(3):  # the clock rises under load
        start = time.perf_counter()
        torch.cuda._sleep(cycles)
        torch.cuda.synchronize()
    return cycles / (time.perf_counter() - start)


def prepare(kernel_s=0.0, spins=False):
    """On a real device, kernels take what they take, and the host spins in every sync."""
    _cycles_a_second() if IS_REAL else lag.configure(kernel_s, spins)


def launch(seconds):
    """Queue one kernel of about this length on the current stream."""
    torch.cuda._sleep(int(seconds * _cycles_a_second())) if IS_REAL else lag.launch(seconds)


def new_graph():
    return torch.cuda.CUDAGraph() if IS_REAL else lag.Graph()


class Deep(torch.nn.Sequential):
    """One long kernel, then many short ones."""

    def __init__(self, layers, long_ms=0.0):
        super().__init__(*(torch.nn.Linear(8, 8, device=DEVICE) for _ in range(layers)))
        self.long_s = long_ms / 1000

    def forward(self, x):
        launch(self.long_s)
        return super().forward(x)
