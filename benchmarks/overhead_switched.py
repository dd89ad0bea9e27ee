"""A job with a decoding worker, which turns its own recording on and off. overhead.py starts it under `unstall run`.

python benchmarks/overhead_switched.py WORKLOAD STEPS ROUNDS

Two processes that run the same model differ by a few percent, which hides an effect of one. While recording is off
the hooks pass calls on, our threads and timer stand still, the launcher is stopped, and an unrecorded worker decodes.
What fell due while a process was stopped is done in the untimed step that follows; `background` counts that work.
"""

import json
import random
import sys
import time

import psutil
import torch
from overhead_job import build, cpu_s, train

from unstall.capture import switch

ARMS = {"no tool": False, "control": False, "unstall": True}
SETTLE_S = 0.005


def turn(is_on, our_processes):
    recorder = switch.manual.recorder
    session = recorder.session
    for probe in recorder.probes.values():
        probe.on = is_on
    session.sampler.set_timer(is_on)
    session.resume() if is_on else session.pause()
    for process in our_processes:
        process.resume() if is_on else process.suspend()


def main(workload, steps, rounds):
    torch.set_num_threads(1)
    this, (model, loader) = psutil.Process(), build(workload)
    loops = {True: train(model, loader)}
    next(loops[True])
    ours = [this.parent(), *this.children()]
    try:
        turn(False, ours)
        loops[False] = train(model, build(workload)[1])
        next(loops[False])
        (unrecorded,) = set(this.children()) - set(ours)
        order, blocks = random.Random(0), {arm: [] for arm in ARMS}
        for _ in range(rounds):
            for arm, is_on in order.sample(list(ARMS.items()), len(ARMS)):
                # Every block wakes its worker anew, since the system may first put that on the trainer's core.
                turn(False, ours)
                unrecorded.suspend()
                time.sleep(SETTLE_S)
                turn(True, ours) if is_on else unrecorded.resume()
                next(loops[is_on])  # its worker catches up
                cpu, start = cpu_s([*ours, unrecorded]), time.perf_counter()
                for _ in range(steps):
                    next(loops[is_on])
                wall, cpu = time.perf_counter() - start, cpu_s([*ours, unrecorded]) - cpu
                blocks[arm].append({"wall": wall / steps, "cpu": cpu / steps})
    finally:
        turn(True, [this.parent(), *this.children()])
    print(json.dumps(blocks))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
