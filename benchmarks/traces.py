"""The time and memory of a report on a profiler trace, as a whole process.

python benchmarks/traces.py [--hta PYTHON] [--only hta|size|ranks] [--gigabytes N] [TRACE]

`hta` runs beside HolisticTraceAnalysis, on TRACE or on a generated one; PYTHON is of an environment that has it.
`size` reads a large generated trace and a tenth of it. `ranks` reads folders of 4 and of 16 ranks.
"""

import argparse
import gzip
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ABOUT = 1.25
REPEATS = 3
OPERATORS_A_PHASE = 300
HTA = """
import os, sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_files={0: os.path.basename(sys.argv[1])}, trace_dir=os.path.dirname(sys.argv[1]))
analysis.get_temporal_breakdown(visualize=False)
analysis.get_idle_time_breakdown(visualize=False)
"""
EVENT = """  {
    "ph": "X", "cat": "%s", "name": "%s", "pid": %d, "tid": %d,
    "ts": %.3f, "dur": %.3f,
    "args": {
      "External id": %d, %s
    }
  },
"""
FLOW = """  {
    "ph": "s", "id": %d, "pid": 9000, "tid": %d, "ts": %.3f,
    "cat": "ac2g", "name": "ac2g"
  },
"""
SHAPES = '"Record function id": 0, "Input type": ["float", "float"], "Input Dims": [[64, 512], [512, 512]], "Ev Idx": 1'
KERNEL = '"device": 0, "context": 1, "stream": 7, "correlation": %d, "grid": [128, 1, 1], "block": [256, 1, 1]'
STEP_US = 2 * OPERATORS_A_PHASE * 50 + 3000


def step_text(step):
    """As torch writes it: a wait for the loader, then small operators that each launch a kernel."""
    began = 4e12 + step * STEP_US
    marks = (
        (f"ProfilerStep#{step}", 0, STEP_US),
        ("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", 0, 2000),
        ("Optimizer.step#SGD.step", STEP_US - 900, 800),
    )
    for name, start, took in marks:
        yield EVENT % ("user_annotation", name, 9000, 9000, began + start, took, step, '"Ev Idx": 0')
    for number in range(2 * OPERATORS_A_PHASE):
        at, link, is_forward = began + 2000 + 50 * number, step * 1000 + number + 1, number < OPERATORS_A_PHASE
        outer, thread = ("aten::linear", 9000) if is_forward else ("autograd::engine::evaluate_function: Mm", 9001)
        yield EVENT % ("cpu_op", outer, 9000, thread, at, 45, link, SHAPES)
        yield EVENT % ("cpu_op", "aten::mm", 9000, thread, at + 5, 35, link, SHAPES)
        yield EVENT % ("cuda_runtime", "cudaLaunchKernel", 9000, thread, at + 20, 8, link, f'"correlation": {link}')
        yield EVENT % ("kernel", f"ampere_sgemm_{number % 50}_nn", 0, 7, at + 30, 25, link, KERNEL % link)
        yield FLOW % (link, thread, at + 20)


def generate(path, size):
    with gzip.open(path, "wt", compresslevel=1) as file:
        written = file.write('{\n  "schemaVersion": 1,\n  "traceEvents": [\n')
        for step in range(sys.maxsize):
            written += file.write("".join(step_text(step)))
            if written > size:
                break
        file.write('  {"name": "Record Window End", "ph": "i", "s": "g", "pid": "", "tid": "", "ts": 4e12}\n  ]\n}')
    return path


def measure(name, command, scratch, repeats=1):
    """The best time, and the peak memory of the largest process. Both tools get bytecode, as installed ones have."""
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(scratch / "bytecode")}
    results = []
    for _ in range(repeats):
        began = time.perf_counter()
        with tempfile.TemporaryFile() as errors:
            process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors, env=environment)
            _, process.returncode, usage = os.wait4(process.pid, 0)
            results.append((time.perf_counter() - began, usage.ru_maxrss * 1024))
            errors.seek(0)
            assert not process.returncode, errors.read().decode()
    seconds, memory = min(results)
    print(f"  {name:28} {seconds:6.2f} s {memory / 1e6:6.0f} MB", flush=True)
    return seconds, memory


def report(path):
    return [sys.executable, "-m", "unstall", "report", "--json", str(path)]


def beside_hta(options, scratch):
    trace = options.trace.absolute() if options.trace else generate(scratch / "hta.json.gz", 60e6)
    ours = measure("unstall", report(trace), scratch, 1 + REPEATS)
    theirs = measure("HolisticTraceAnalysis", [options.hta, "-c", HTA, str(trace)], scratch, 1 + REPEATS)
    return {"4 times as fast": 4 * ours[0] <= theirs[0], "half the memory": 2 * ours[1] <= theirs[1]}


def by_size(options, scratch):
    tenth, whole = (
        measure(f"{size:g} GB", report(generate(scratch / "large.json.gz", size * 1e9)), scratch, repeats)
        for size, repeats in ((options.gigabytes / 10, 2), (options.gigabytes, 1))
    )
    return {"under 1.5 GB": whole[1] < 1.5e9, "linear from a tenth": whole[0] <= ABOUT * 10 * tenth[0]}


def by_ranks(options, scratch):
    trace, results = generate(scratch / "rank.json.gz", options.gigabytes * 1e8), []
    for count in (4, 16):
        (folder := scratch / f"ranks{count}").mkdir()
        for rank in range(count):
            os.link(trace, folder / f"rank{rank}.json.gz")
        results.append(measure(f"{count} ranks of {options.gigabytes / 10:g} GB", report(folder), scratch))
    return {"no more memory for more ranks": results[1][1] <= ABOUT * results[0][1]}


def main():
    parts = {"hta": beside_hta, "size": by_size, "ranks": by_ranks}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("trace", nargs="?", type=Path)
    parser.add_argument("--hta")
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--gigabytes", type=float, default=2)
    options, are_met = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        for name in [options.only] if options.only else parts:
            if name == "hta" and not options.hta:
                print("hta: skipped, as --hta names no Python")
                continue
            print(name)
            for text, is_met in parts[name](options, Path(scratch)).items():
                print(f"  Target, {text}: {'met' if is_met else 'MISSED'}")
                are_met.append(is_met)
    return not all(are_met)


if __name__ == "__main__":
    sys.exit(main())
