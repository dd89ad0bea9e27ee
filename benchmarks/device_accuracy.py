"""The waiting share and the first finding of each job in tests/accelerator, against the device's true busy time.

python benchmarks/device_accuracy.py [NAME...] [--keep FOLDER]

It runs on the test accelerator, which knows its busy time. With TEST_DEVICE=cuda that time is the kernels' in a
profiler trace of the same job. The profiler slows the host, so it is set against the untraced loop. All jobs are
recorded before any is traced, since CUPTI can leave a process slower.
"""

import argparse
import gzip
import json
import sys
import tempfile
import time
from pathlib import Path

import torch

import unstall

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from accelerator.jobs import JOBS
from support import accelerator

TOLERANCE = 0.1


def record(job, folder):
    loop = job.warmed_up()
    with unstall.record(folder) as run:
        start = time.perf_counter()
        loop()
        seconds = time.perf_counter() - start
    return run.report(), seconds


def kernels_s(trace):
    """The time in which any kernel ran, worked out with none of unstall's code."""
    with gzip.open(trace) as file:
        events = [each for each in json.load(file)["traceEvents"] if each.get("cat") == "kernel"]
    busy = reached = 0
    for start, end in sorted((each["ts"], each["ts"] + each["dur"]) for each in events):
        busy, reached = busy + max(0, end - max(start, reached)), max(reached, end)
    return busy / 1e6


def true_busy_s(job, trace):
    loop = job.warmed_up()
    before = accelerator.IS_REAL or accelerator.lag.count("compute_ns")
    with torch.profiler.profile() as profile:
        loop()
    profile.export_chrome_trace(str(trace))
    return kernels_s(trace) if accelerator.IS_REAL else (accelerator.lag.count("compute_ns") - before) / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="where the recordings and traces stay")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    errors, right = [], 0
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        recorded = {name: record(JOBS[name], folder / name) for name in arguments.names or JOBS}
        for name, (report, seconds) in recorded.items():
            idle = 1 - true_busy_s(JOBS[name], folder / f"{name}.json.gz") / seconds
            errors.append(abs(report.waiting_share - idle))
            wrong = JOBS[name].mistakes(report) + ["too far off"] * (errors[-1] > TOLERANCE)
            right += not wrong
            print(f"{name:42} waiting {report.waiting_share:4.0%}, truly {idle:4.0%}  {'; '.join(wrong) or 'right'}")
    print(f"{right} of {len(errors)} right; the waiting share is at most {100 * max(errors):.1f} points off")
    return right < len(errors)


if __name__ == "__main__":
    sys.exit(main())
