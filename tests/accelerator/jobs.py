"""Short jobs on an accelerator, each with one fault or none. `benchmarks/device_accuracy.py` runs them too."""

import inspect
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from support.accelerator import DEVICE, Deep, backend, launch, prepare
from torch.utils.data import DataLoader

STEPS = 40
JOBS = {}


@dataclass
class Job:
    build: Callable  # returns the step, which takes a batch
    cause: str | None
    fix_names: str
    wait_ms: float  # for each batch

    @property
    def planted_line(self):
        lines, first = inspect.getsourcelines(self.build)
        return next((number for number, line in enumerate(lines, first) if line.endswith("# planted\n")), None)

    def warmed_up(self):
        """Returns the loop."""
        prepare()
        step, row = self.build(), torch.ones(1, 8, device=DEVICE)
        for _ in range(2):
            step(row)
        backend.synchronize()

        def collate(_):
            time.sleep(self.wait_ms / 1000)
            return row

        def loop():
            for batch in DataLoader(range(STEPS), collate_fn=collate):
                step(batch)
            backend.synchronize()

        return loop

    def mistakes(self, report):
        first = next(iter(report.findings), None)
        if (first and first.cause) != self.cause:
            return [f"found {first and first.cause}, planted {self.cause}"]
        wrong = [f"the fix does not name {self.fix_names}"] if first and self.fix_names not in first.fix else []
        if self.planted_line and first.where.line != self.planted_line:
            wrong.append(f"named line {first.where.line}, planted at {self.planted_line}")
        return wrong


def job(cause=None, fix_names="", wait_ms=0.0):
    def register(build):
        JOBS[build.__name__] = Job(build, cause, fix_names, wait_ms)

    return register


def training(model, loss=lambda output: output.sum(), after=lambda loss: None):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6, foreach=True)

    def step(batch):
        value = loss(model(batch))
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
        after(value.detach())

    return step


@job(wait_ms=8)
def a_wait_that_queued_work_covers():
    return training(Deep(2, long_ms=25))


@job()
def a_launch_queue_that_is_always_full():
    model = Deep(2)
    model.register_forward_hook(lambda *_: [launch(100e-6) for _ in range(300)] and None)
    return training(model)


@job()
def a_metric_that_keeps_the_device_busy():
    values = torch.ones(8, device=DEVICE)
    return training(Deep(1, long_ms=15), after=lambda _: (launch(0.025), values[values > 0]))


@job()
def work_on_a_stream_that_is_not_joined():
    model = Deep(1)
    model.side = backend.Stream(DEVICE)

    def beside(_):
        with model.side:
            launch(0.025)
        time.sleep(0.02)

    return training(model, after=beside)


@job("launch_bound", "torch.compile")
def many_small_kernels():
    prepare(kernel_s=3e-6)
    return training(Deep(120))


@job("launch_bound", "torch.compile")
def a_device_that_is_half_fed():
    prepare(kernel_s=12e-6)
    return training(Deep(120))


@job("launch_bound", "fused=True")
def an_optimizer_that_goes_tensor_by_tensor():
    model, more = Deep(1), [torch.ones(8, device=DEVICE, requires_grad=True) for _ in range(120)]
    optimizer = torch.optim.AdamW([*model.parameters(), *more], lr=1e-6, foreach=False)
    for each in more:
        each.grad = torch.ones_like(each)

    def step(batch):
        model(batch).sum().backward()
        optimizer.step()  # planted

    return step


@job("step_code")
def a_lookup_in_forward():
    def look_up(*_):
        time.sleep(0.02)  # planted

    model = Deep(1, long_ms=5)
    model.register_forward_pre_hook(look_up)
    return training(model)


@job("host_sync", "detach", wait_ms=10)
def reading_the_loss():
    def log(loss):
        loss.item()  # planted

    return training(Deep(2, long_ms=20), after=log)


@job("host_sync", "torch.where", wait_ms=10)
def branching_on_the_loss():
    def check(loss):
        if loss.isnan():  # planted
            raise ValueError

    return training(Deep(2, long_ms=20), after=check)


@job("host_sync", "torch.where", wait_ms=10)
def a_mask_in_the_loss():
    prepare(spins=True)

    def loss(output):
        return output[output < 100].sum()  # planted

    return training(Deep(2, long_ms=20), loss)


@job("host_sync", "unique", wait_ms=10)
def unique_in_forward():
    def count(_module, _inputs, output):
        torch.unique(output.detach())  # planted

    model = Deep(2, long_ms=20)
    model.register_forward_hook(count)
    return training(model)


@job("host_sync", "once", wait_ms=10)
def a_tensor_from_a_list():
    def loss(output):
        return (output * torch.tensor([1.0, 2.0] * 4, device=DEVICE)).sum()  # planted

    return training(Deep(2, long_ms=20), loss)


@job("host_sync", "fused=True", wait_ms=10)
def a_loss_scaler():
    model, scaler = Deep(2, long_ms=20), torch.amp.GradScaler(DEVICE, 2.0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)

    def step(batch):
        optimizer.zero_grad()
        scaler.scale(model(batch).sum()).backward()
        scaler.step(optimizer)  # planted
        scaler.update()

    return step


@job("transfer", "non_blocking=True", wait_ms=10)
def a_small_pageable_copy():
    step, labels = training(Deep(2, long_ms=20)), torch.ones(8)

    def copy_and_step(batch):
        step(batch)
        labels.to(DEVICE)  # planted

    return copy_and_step


@job("transfer", "second stream")
def a_large_copy_that_does_not_block():
    step, video = training(Deep(2, long_ms=10)), torch.ones(25_000_000).pin_memory()

    def copy_and_step(batch):
        torch.empty_like(video, device=DEVICE).copy_(video, non_blocking=True)  # planted
        step(batch)

    return copy_and_step
