"""What recording costs, beside TraceML, torch.profiler and py-spy, each started as its users start it.

python benchmarks/overhead.py [step|modules|rows|decoding|start|disk|memory|workers]... [--tools NAME,...]

Whole runs differ by more than most of these effects. So one job for each tool stays alive, the jobs take turns at
short blocks of steps, and each block is set against the same round's block with no tool.
The control has no tool either.
"""

import argparse
import compileall
import contextlib
import json
import os
import random
import select
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

JOB = str(Path(__file__).with_name("overhead_job.py"))
BIN = Path(sys.executable).parent
BARE, OURS, TRACEML = "no tool", "unstall", "TraceML"
TOOLS = ("control", OURS, TRACEML, "torch.profiler", "py-spy")
# Steps in a block, and rounds.
BLOCKS = {"step": (100, 60), "modules": (50, 60), "rows": (4, 40), "decoding": (8, 40)}
MB = 1e6


def command(tool, workload, folder):
    out = str(folder / "out")
    arguments = [workload, {TRACEML: "traceml", "torch.profiler": "torch"}.get(tool, "none"), str(folder)]
    return {
        OURS: [sys.executable, "-m", "unstall", "run", "--out", out, JOB, *arguments],
        TRACEML: [BIN / "traceml", "run", JOB, "--logs-dir", out, "--args", *arguments],
        "py-spy": [
            BIN / "py-spy",
            "record",
            "-s",
            "-f",
            "raw",
            "-o",
            f"{out}/stacks",
            "--",
            sys.executable,
            JOB,
            *arguments,
        ],
    }.get(tool, [sys.executable, JOB, *arguments])


class Job:
    def __init__(self, tool, workload):
        self.tool = tool
        self._scratch = tempfile.TemporaryDirectory()
        self._folder = folder = Path(self._scratch.name)
        (folder / "out").mkdir()
        for name in ("ask", "answer"):
            os.mkfifo(folder / name)
        self._ask = os.fdopen(os.open(folder / "ask", os.O_RDWR), "w", buffering=1)
        self._answer = None
        with open(folder / "log", "w") as log:
            self._process = subprocess.Popen(
                command(tool, workload, folder),
                cwd=folder,
                env={**os.environ, "OMP_NUM_THREADS": "1"},  # TraceML's launcher would set it for its job alone
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.finish()
        self._scratch.cleanup()

    def run(self, steps):
        print(steps, file=self._ask)
        self._answer = self._answer or os.open(self._folder / "answer", os.O_RDONLY | os.O_NONBLOCK)
        while not (select.select([self._answer], [], [], 1)[0] and (line := os.read(self._answer, 4096))):
            if self._process.poll() is not None:
                sys.exit(f"The job under {self.tool} failed:\n{(self._folder / 'log').read_text()}")
        return json.loads(line)

    def finish(self):
        """Returns the bytes that the tool wrote."""
        self._ask.close()
        self._process.wait()
        return sum(path.stat().st_size for path in (self._folder / "out").rglob("*") if path.is_file())


def in_turns(tools, workload):
    """For each tool, what each of its blocks measured."""
    steps, rounds = BLOCKS[workload]
    order, blocks = random.Random(0), {tool: [] for tool in (BARE, *tools)}
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(Job(tool, workload)) for tool in blocks]
        for job in jobs:
            job.run(4 * steps)
        for _ in range(rounds):
            for job in order.sample(jobs, len(jobs)):
                blocks[job.tool].append(job.run(steps))
    return blocks


def median_and_range(values):
    """With the range in which the median lies 19 times in 20."""
    ordered, reach = sorted(values), len(values) ** 0.5
    low = max(0, int(len(ordered) / 2 - reach))
    return statistics.median(ordered), ordered[low], ordered[-1 - low]


def added_a_step(tools, workload):
    """Prints a table, and returns each tool's added seconds, with the bare step's under BARE."""
    blocks = in_turns(tools, workload)
    bare = blocks.pop(BARE)
    added = {BARE: statistics.median(block["wall"] for block in bare)}
    print(f"\n{workload}: a step takes {added[BARE] * 1e6:,.0f} us with no tool")
    for tool, own in blocks.items():
        wall, cpu = (
            median_and_range([(ours[key] - theirs[key]) * 1e6 for ours, theirs in zip(own, bare, strict=True)])
            for key in ("wall", "cpu")
        )
        added[tool] = wall[0] / 1e6
        spans = ("{:+8.1f} us ({:+.1f} to {:+.1f})".format(*each) for each in (wall, cpu))
        print("  {:15}{:+7.1%} {:38} CPU {}".format(tool, added[tool] / added[BARE], *spans))
    return added


def target(text, measured, is_met):
    print(f"  Target, {text}: {measured}, {'met' if is_met else 'MISSED'}", flush=True)
    return is_met


def against_traceml(costs, most, text):
    if TRACEML not in costs:
        return True
    share = costs[OURS] / costs[TRACEML]
    return target(f"at most {text} of TraceML's", f"{share:.2f}", share <= most)


def step(tools):
    return against_traceml(added_a_step(tools, "step"), 1 / 4, "a quarter")


def modules(tools):
    few, many = added_a_step(["control", OURS], "step"), added_a_step(tools, "modules")
    growth, noise = many[OURS] - few[OURS], abs(many.get("control", 0)) + abs(few["control"])
    measured = f"{growth * 1e6:+.1f} us, where the controls are off by {noise * 1e6:.1f}"
    return target("no growth with modules", measured, growth <= noise)


def rows(tools):
    a_sample = added_a_step(tools, "rows")[OURS] / 1024 * 1e6
    return target("under 0.3 us a sample", f"{a_sample:.2f} us", a_sample < 0.3)


def decoding(tools):
    added = added_a_step(tools, "decoding")
    share, noise = added[OURS] / added[BARE], abs(added.get("control", 0)) / added[BARE]
    measured = f"{share:+.1%}, where the control is off by {noise:.1%}"
    return target("under 1%, with a control that can show it", measured, share < 0.01 and noise < 0.01)


def start(tools, rounds=3):
    took = {tool: [] for tool in (BARE, *tools)}
    for tool in list(took) * rounds:
        began = time.perf_counter()
        with Job(tool, "step") as job:
            job.run(20)
        took[tool].append(time.perf_counter() - began)
    bare = statistics.median(took.pop(BARE))
    print(f"\nstart: a job of 20 steps takes {bare:.2f} s with no tool; added, with the report")
    for tool, times in took.items():
        added = [each - bare for each in times]
        print(f"  {tool:15}{statistics.median(added):+6.2f} s ({min(added):+.2f} to {max(added):+.2f})")
    return against_traceml({tool: statistics.median(times) - bare for tool, times in took.items()}, 1 / 5, "a fifth")


def disk(tools, few=200, many=3200):
    """The difference of two runs, so that what is written once does not count."""

    def measure(tool, steps):
        with Job(tool, "step") as job:
            return job.run(steps)["rss"], job.finish()

    bare_rss, a_step = measure(BARE, many)[0], {}
    print(f"\ndisk: bytes a step, and memory added after {many:,} steps")
    for tool in (tool for tool in tools if tool != "control"):
        rss, written = measure(tool, many)
        a_step[tool] = (written - measure(tool, few)[1]) / (many - few)
        print(f"  {tool:15}{a_step[tool]:9,.0f} B {(rss - bare_rss) / MB:+9.1f} MB")
    return target("at most 300 B", f"{a_step[OURS]:.0f} B", a_step[OURS] <= 300)


def memory(_tools, steps=1_000_000, parts=10):
    with Job(BARE, "step") as bare, Job(OURS, "step") as ours:
        without = bare.run(steps // 100)["rss"]
        added = [(ours.run(steps // parts)["rss"] - without) / MB for _ in range(parts)]
    print(f"\nmemory: MB added after each {steps // parts:,} steps\n  {' '.join(f'{each:.1f}' for each in added)}")
    growth = added[-1] - added[0]
    return target("under 20 MB, and flat", f"{max(added):.1f} MB, grew {growth:+.1f}", max(added) < 20 and growth < 1)


def workers(_tools, count=10_000):
    """No speed target: the job must end well, hold no more descriptors than it began with, and be readable."""
    source = f"""import psutil, torch
loader, held = torch.utils.data.DataLoader(range(2), num_workers=2), []
for _ in range({count // 2}):
    assert len(list(loader)) == 2
    held.append(psutil.Process().num_fds())
assert min(held[-100:]) <= max(held[:100])"""
    with tempfile.TemporaryDirectory() as folder:
        unstall = [sys.executable, "-m", "unstall"]
        done = subprocess.run([*unstall, "run", "--", sys.executable, "-c", source], cwd=folder, capture_output=True)
        began = time.perf_counter()
        report = json.loads(subprocess.check_output([*unstall, "report", "--json"], cwd=folder))
        seconds, written = time.perf_counter() - began, sum(path.stat().st_size for path in Path(folder).rglob("*.rec"))
    print(f"\nworkers: {count:,} short-lived ones wrote {written / MB:.0f} MB, which is reported in {seconds:.1f} s")
    recorded = sum(worker["batches"] for worker in report["loaders"][0]["workers"])
    measured = f"exit code {done.returncode}, {recorded:,} batches recorded"
    return target("the job is unharmed", measured, (done.returncode, recorded) == (0, count))


PARTS = {part.__name__: part for part in (step, modules, rows, decoding, start, disk, memory, workers)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--tools", default=",".join(TOOLS), help="by default: %(default)s")
    parser.add_argument("--count", type=int, help="of steps for `memory`, and of workers for `workers`")
    arguments = parser.parse_args()
    parts = dict(PARTS)
    if arguments.count:
        parts.update(memory=lambda _: memory(_, arguments.count), workers=lambda _: workers(_, arguments.count))
    tools = list(dict.fromkeys([*arguments.tools.split(","), OURS]))
    for name in {*arguments.parts} - {*PARTS} | {*tools} - {*TOOLS}:
        parser.error(f"{name} is no part ({', '.join(PARTS)}) and no tool ({', '.join(TOOLS)})")
    compileall.compile_dir(Path(__file__).parents[1] / "src", quiet=1)  # as pip does for what it installs
    are_met = [parts[name](tools) for name in arguments.parts or PARTS]
    return not all(are_met)


if __name__ == "__main__":
    sys.exit(main())
