"""A job with a decoding worker, which turns its own recording on and off. overhead.py starts it under `unstall run`.

python benchmarks/overhead_switched.py WORKLOAD STEPS ROUNDS

Two processes that train the same model differ by a few percent, and so does one with two workers that decode the
same pictures. That hides an effect of one percent, so every block has the same process and the same worker. While
recording is off, their hooks pass calls on, our threads and timers stand still, and the launcher is stopped.
What fell due in the launcher meanwhile is done in the untimed steps that follow; `background` counts that work.
"""

import json
import multiprocessing
import random
import sys
import time

import psutil
import torch
from overhead_job import build, cpu_s, finish, train

from unstall.capture import switch

ARMS = {"no tool": False, "control": False, "unstall": True}
UNTIMED_STEPS = 2  # in which the worker follows


def turn(is_on):
    recorder = switch.manual.recorder
    for guard in recorder.guards.values():
        guard.on, guard.is_wary = is_on, not is_on
    recorder.session.sampler.set_timer(is_on)
    recorder.resume() if is_on else recorder.pause()


class Following:
    """A collate function that turns its worker's recording on and off."""

    def __init__(self, wanted):
        self.wanted, self.is_on = wanted, True

    def __call__(self, samples):
        if self.wanted.value != self.is_on:
            self.is_on = not self.is_on
            turn(self.is_on)
        return torch.utils.data.default_collate(samples)


def main(workload, steps, rounds):
    torch.set_num_threads(1)
    this, (model, loader) = psutil.Process(), build(workload)
    wanted = multiprocessing.RawValue("b", True)
    if loader.num_workers:
        loader.collate_fn = Following(wanted)
    loop = train(model, loader)
    next(loop)
    launcher, others = this.parent(), [this.parent(), *this.children()]
    order, blocks = random.Random(0), {arm: [] for arm in ARMS}
    try:
        for _ in range(rounds):
            for arm, is_on in order.sample(list(ARMS.items()), len(ARMS)):
                wanted.value = is_on
                turn(is_on)
                launcher.resume() if is_on else launcher.suspend()
                for _ in range(UNTIMED_STEPS):
                    next(loop)
                finish(model)
                cpu, start = cpu_s(others), time.perf_counter()
                for _ in range(steps):
                    next(loop)
                finish(model)
                wall, cpu = time.perf_counter() - start, cpu_s(others) - cpu
                blocks[arm].append({"wall": wall / steps, "cpu": cpu / steps})
    finally:
        launcher.resume()
    print(json.dumps(blocks))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
