"""The training job that overhead.py measures. It runs a block of steps each time that it is asked to.

python benchmarks/overhead_job.py WORKLOAD INSTRUMENTATION FOLDER
"""

import contextlib
import io
import json
import sys
import time
from pathlib import Path

import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

BATCHES_AN_EPOCH = 500
DECODING_CHANNELS = 32
DEVICE_STEP_S = 0.019
SMALL_LAYERS = 100  # the host queues a step of these in about 20 ms

OPERATORS = torch.library.Library("overhead", "DEF")
OPERATORS.define("work(float seconds) -> ()")
OPERATORS.impl("work", lambda seconds: time.sleep(seconds), "CompositeExplicitAutograd")


class Pictures(Dataset):
    def __init__(self):
        from PIL import Image

        self.jpeg = io.BytesIO()
        Image.effect_noise((256, 256), 40).convert("RGB").save(self.jpeg, "JPEG")

    def __len__(self):
        return 16 * BATCHES_AN_EPOCH

    def __getitem__(self, index):
        from PIL import Image

        picture = Image.open(io.BytesIO(self.jpeg.getvalue())).convert("L").resize((32, 32))
        return torch.frombuffer(bytearray(picture.tobytes()), dtype=torch.uint8).float() / 255, 0


class OnADevice(nn.Linear):
    """Most of its time passes with the host asleep, as a GPU's does. Unlike computing, that takes a steady time."""

    def forward(self, inputs):
        torch.ops.overhead.work(DEVICE_STEP_S)
        return super().forward(inputs)


def build(workload):
    if workload.startswith("gpu_"):
        return on_an_accelerator(workload)
    if workload == "waiting":
        return OnADevice(1024, 4), DataLoader(Pictures(), 8, num_workers=1, persistent_workers=True)
    if workload == "decoding":
        width = DECODING_CHANNELS
        layers = [nn.Unflatten(1, (1, 32, 32)), nn.Conv2d(1, width, 3), *(nn.Conv2d(width, width, 3) for _ in range(2))]
        layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 4)]
        return nn.Sequential(*layers), DataLoader(Pictures(), 16, num_workers=1, persistent_workers=True)
    if workload == "least":  # every hook of a step and little else, for when steps are counted and not timed
        return nn.Linear(1, 2, bias=False), DataLoader([(torch.ones(1), torch.tensor(0))] * BATCHES_AN_EPOCH, 1)
    batch = 1024 if workload == "rows" else 8
    rows = batch * BATCHES_AN_EPOCH
    # Modules that do nothing, so that what a tool adds to each is not lost in their own work.
    more = [nn.Identity() for _ in range(196 if workload == "modules" else 0)]
    model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), *more, nn.Linear(16, 4))
    return model, DataLoader(TensorDataset(torch.randn(rows, 16), torch.zeros(rows, dtype=torch.long)), batch)


def on_an_accelerator(workload):
    """The one that TEST_DEVICE names, or else the test accelerator."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from support.accelerator import DEVICE, Deep, prepare

    prepare()
    model, loader = build("step")
    if workload != "gpu_step":
        rest = Deep(SMALL_LAYERS) if workload == "gpu_launching" else Deep(2, long_ms=20)
        model = nn.Sequential(nn.Linear(16, 8), rest)
    model.runs_ahead = workload == "gpu_busy"
    return model.to(DEVICE), loader


def finish(model):
    """Waits for the device."""
    next(model.parameters()).flatten()[0].item()


def train(model, loader, instrumentation="none"):
    optimizer, criterion = torch.optim.SGD(model.parameters(), 1e-6), nn.CrossEntropyLoss()
    around, device = contextlib.nullcontext, next(model.parameters()).device
    is_on_gpu = device.type != "cpu"
    if instrumentation == "traceml":
        import traceml_ai

        traceml_ai.init(mode="auto")
        around = traceml_ai.trace_step
    while True:
        for inputs, labels in loader:
            with around(model):
                if is_on_gpu:
                    inputs, labels = inputs.to(device, non_blocking=True), labels.to(device, non_blocking=True)
                optimizer.zero_grad()
                loss = criterion(model(inputs), labels)
                loss.backward()
                optimizer.step()
            if is_on_gpu and not model.runs_ahead:
                loss.item()  # as most loops do, so no queue hides what a tool adds
            yield


def cpu_s(others):
    """Of all threads, here and in the other processes. Linux numbers a process's CPU clock by its id."""
    return time.process_time() + sum(time.clock_gettime(~other.pid << 3 | 2) for other in others)


def own_bytes(process):
    """Resident memory less the pages of files, which the system takes back when it likes."""
    memory = process.memory_info()
    return memory.rss - memory.shared


def main(workload, instrumentation, folder):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    loop, process, profiler = train(*build(workload), instrumentation), psutil.Process(), None
    with open(folder / "ask") as asked, open(folder / "answer", "w", buffering=1) as answer:
        for count in map(int, asked):
            workers = process.children()
            with torch.profiler.profile() if instrumentation == "torch" else contextlib.nullcontext() as profiler:
                next(loop)  # the caches are another job's
                cpu, start = cpu_s(workers), time.perf_counter()
                for _ in range(count):
                    next(loop)
                wall, cpu = time.perf_counter() - start, cpu_s(workers) - cpu
            print(json.dumps({"wall": wall / count, "cpu": cpu / count, "rss": own_bytes(process)}), file=answer)
    if profiler is not None:
        profiler.export_chrome_trace(str(folder / "out" / "trace.json"))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
