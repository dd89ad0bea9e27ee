"""What recording costs, beside TraceML, torch.profiler and py-spy, each started as its users start it.

python benchmarks/overhead.py [step|modules|rows|decoding|waiting|background|start|disk|memory|workers]...
python benchmarks/overhead.py gpu_step gpu_busy gpu_syncing gpu_launching

Those of the second line run on the test accelerator, or with TEST_DEVICE=cuda on a GPU.
Whole runs differ by more than most of these effects. So one job for each tool stays alive, the jobs take turns at
short blocks of steps, and each block is set against the same round's block with no tool.
The control has no tool either. The steps of 20 ms take their turns inside one job.
`disk`, `memory` and `workers` count and do not time, so they run side by side.
"""

import argparse
import collections
import compileall
import concurrent.futures
import contextlib
import functools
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

import psutil

JOB = str(Path(__file__).with_name("overhead_job.py"))
SWITCHED_JOB = str(Path(__file__).with_name("overhead_switched.py"))
UNSTALL = [sys.executable, "-m", "unstall"]
BARE, OURS, TRACEML = "no tool", "unstall", "TraceML"
TOOLS = ("control", OURS, TRACEML, "torch.profiler", "py-spy")
OURS_ALONE = TOOLS[:2]
# Steps in a block, and rounds.
BLOCKS = {"step": (100, 60), "modules": (50, 200), "rows": (8, 100), "decoding": (8, 160), "waiting": (8, 120)}
BLOCKS |= {"gpu_step": (100, 40), "gpu_busy": (16, 20), "gpu_syncing": (8, 30), "gpu_launching": (6, 80)}
IN_ONE_JOB = ("decoding", "waiting", "gpu_busy", "gpu_syncing", "gpu_launching")
MB = 1e6
Estimate = collections.namedtuple("Estimate", "median low high")
ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1"}  # TraceML's launcher would set it for its job alone
ENVIRONMENT["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


def command(tool, workload, folder):
    out = str(folder / "out")
    arguments = [workload, {TRACEML: "traceml", "torch.profiler": "torch"}.get(tool, "none"), str(folder)]
    return {
        OURS: [*UNSTALL, "run", "--out", out, JOB, *arguments],
        TRACEML: ["traceml", "run", JOB, "--logs-dir", out, "--args", *arguments],
        "py-spy": [
            "py-spy",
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
                env=ENVIRONMENT,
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

    def launcher_cpu_s(self):
        return sum(psutil.Process(self._process.pid).cpu_times()[:2])

    def report(self):
        return json.loads(subprocess.check_output([*UNSTALL, "report", "--json", self._folder / "out"]))

    def finish(self):
        """Returns the bytes that the tool wrote."""
        self._ask.close()
        self._process.wait()
        return sum(path.stat().st_size for path in (self._folder / "out").rglob("*") if path.is_file())


def in_turns(kinds, steps, rounds):
    """For each pair of a tool and a workload, what each of its blocks measured."""
    order, blocks = random.Random(0), [[] for _ in kinds]
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(Job(*kind)) for kind in kinds]
        for job in jobs:
            job.run(4 * steps)
        for _ in range(rounds):
            for number in order.sample(range(len(jobs)), len(jobs)):
                blocks[number].append(jobs[number].run(steps))
    return blocks


def in_turns_in_one_job(workload):
    # Left to itself, malloc gives memory back in some steps and not in others, which costs more than recording does.
    steady = {**ENVIRONMENT, "MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
    with tempfile.TemporaryDirectory() as folder:
        words = [*UNSTALL, "run", SWITCHED_JOB, workload, *map(str, BLOCKS[workload])]
        done = subprocess.run(words, cwd=folder, env=steady, capture_output=True, text=True)
    return sys.exit(f"The job failed:\n{done.stderr}") if done.returncode else json.loads(done.stdout)


def median_and_range(values):
    """With the range in which the median lies 19 times in 20."""
    ordered, reach = sorted(values), len(values) ** 0.5
    low = max(0, int(len(ordered) / 2 - reach))
    return Estimate(statistics.median(ordered), ordered[low], ordered[-1 - low])


def added_a_step(tools, workload):
    """Prints a table, and returns each tool's added seconds as a median and its range, and the bare step's seconds."""
    if workload in IN_ONE_JOB:
        blocks = in_turns_in_one_job(workload)
    else:
        kinds = [(tool, workload) for tool in (BARE, *tools)]
        blocks = dict(zip((BARE, *tools), in_turns(kinds, *BLOCKS[workload]), strict=True))
    bare, added = blocks.pop(BARE), {}
    step_s = statistics.median(block["wall"] for block in bare)
    print(f"\n{workload}: a step takes {step_s * 1e6:,.0f} us with no tool")
    for tool, own in blocks.items():
        wall, cpu = (
            [ours[key] - theirs[key] for ours, theirs in zip(own, bare, strict=True)] for key in ("wall", "cpu")
        )
        added[tool] = median_and_range(wall)
        spans = (
            "{:+8.1f} us ({:+.1f} to {:+.1f})".format(*(s * 1e6 for s in median_and_range(each)))
            for each in (wall, cpu)
        )
        # The mean is noisier, but also holds what happens in few blocks: flushes, and the start of an epoch.
        mean_us = statistics.mean(wall) * 1e6
        print(
            f"  {tool:15}{added[tool].median / step_s:+7.1%} {next(spans):38} mean {mean_us:+8.1f}   CPU {next(spans)}"
        )
    return added, step_s


def target(text, measured, is_met):
    print(f"  Target, {text}: {measured}, {'met' if is_met else 'MISSED'}", flush=True)
    return is_met


def against_traceml(costs, most, text):
    if TRACEML not in costs:
        return True
    share = costs[OURS] / costs[TRACEML]
    return target(f"at most {text} of TraceML's", f"{share:.2f}", share <= most)


def step(tools, workload="step"):
    added, _ = added_a_step(tools, workload)
    return against_traceml({tool: each.median for tool, each in added.items()}, 1 / 4, "a quarter")


def modules(_tools):
    """Both models in the same rounds, since sampling grows rarer with a job's age."""
    kinds = [(tool, workload) for workload in ("step", "modules") for tool in (BARE, OURS)]
    walls = [[block["wall"] * 1e6 for block in own] for own in in_turns(kinds, *BLOCKS["modules"])]
    few, many = ([ours - bare for bare, ours in zip(*pair, strict=True)] for pair in (walls[:2], walls[2:]))
    print()
    for count, bare, added in ((4, walls[0], few), (200, walls[2], many)):
        print(f"modules: with {count}, {statistics.median(added):+.1f} us on {statistics.median(bare):.0f} us")
    growth = median_and_range([more - less for less, more in zip(few, many, strict=True)])
    return target("no growth, beyond the range", "{:+.1f} us ({:+.1f} to {:+.1f})".format(*growth), growth.low <= 0)


def rows(_tools):
    a_sample = added_a_step(OURS_ALONE, "rows")[0][OURS].median / 1024 * 1e6
    return target("under 0.3 us a sample", f"{a_sample:.2f} us", a_sample < 0.3)


def slowdown(_tools, workload):
    added, step_s = added_a_step(OURS_ALONE, workload)
    share, low, high = (each / step_s for each in added[OURS])
    most = 0.002 if workload == "gpu_busy" else 0.01
    return target(f"under {most:.1%}, with the whole range", f"{share:+.2%} ({low:+.2%} to {high:+.2%})", high < most)


def background(_tools, steps=2700):
    """No target. Turning a recording on and off misses some of what runs on a timer, so this counts that by itself."""
    with Job(OURS, "waiting") as job:
        job.run(1)
        before = job.launcher_cpu_s()
        seconds = job.run(steps)["wall"] * steps
        launcher = (job.launcher_cpu_s() - before) / seconds
        job.finish()
        threads = job.report()["own_cost"]["background_cores"]
    print(f"\nbackground: in a job's first {seconds:.0f} s, as shares of one core")
    print(f"  the launcher with its monitor {launcher:.2%}, our threads in the rank and its worker {threads:.2%}")
    return True


def start(tools, rounds=3):
    took = {tool: [] for tool in (BARE, *tools) if tool in (BARE, OURS, TRACEML)}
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
    lines = [f"\ndisk: bytes a step, and memory added after {many:,} steps"]
    for tool in (tool for tool in tools if tool != "control"):
        rss, written = measure(tool, many)
        a_step[tool] = (written - measure(tool, few)[1]) / (many - few)
        lines.append(f"  {tool:15}{a_step[tool]:9,.0f} B {(rss - bare_rss) / MB:+9.1f} MB")
    print("\n".join(lines))
    return target("at most 300 B", f"{a_step[OURS]:.0f} B", a_step[OURS] <= 300)


def memory(_tools, steps=1_000_000, parts=10):
    with Job(BARE, "least") as bare, Job(OURS, "least") as ours:
        without = bare.run(steps // 100)["rss"]
        added = [(ours.run(steps // parts)["rss"] - without) / MB for _ in range(parts)]
    print(f"\nmemory: MB added after each {steps // parts:,} steps\n  {' '.join(f'{each:.1f}' for each in added)}")
    growth = max(added) - added[0]  # not the last, since the system may take idle pages back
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
        done = subprocess.run([*UNSTALL, "run", "--", sys.executable, "-c", source], cwd=folder, capture_output=True)
        began = time.perf_counter()
        report = json.loads(subprocess.check_output([*UNSTALL, "report", "--json"], cwd=folder))
        seconds, written = time.perf_counter() - began, sum(path.stat().st_size for path in Path(folder).rglob("*.rec"))
    print(f"\nworkers: {count:,} short-lived ones wrote {written / MB:.0f} MB, which is reported in {seconds:.1f} s")
    recorded = sum(worker["batches"] for worker in report["loaders"][0]["workers"])
    measured = f"exit code {done.returncode}, {recorded:,} batches recorded"
    return target("the job is unharmed", measured, (done.returncode, recorded) == (0, count))


PARTS = {part.__name__: part for part in (step, modules, rows, background, start, disk, memory, workers)}
PARTS |= {name: functools.partial(slowdown, workload=name) for name in IN_ONE_JOB}
PARTS["gpu_step"] = functools.partial(step, workload="gpu_step")
UNTIMED = ("disk", "memory", "workers")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--tools", default=",".join(TOOLS), help="by default: %(default)s")
    parser.add_argument("--count", type=int, help="of steps for `memory`, and of workers for `workers`")
    arguments = parser.parse_args()
    parts = dict(PARTS)
    if arguments.count:
        parts.update(memory=lambda _: memory(_, arguments.count), workers=lambda _: workers(_, arguments.count))
    tools = tuple(dict.fromkeys([*arguments.tools.split(","), OURS]))
    for name in {*arguments.parts} - {*PARTS} | {*tools} - {*TOOLS}:
        parser.error(f"{name} is no part ({', '.join(PARTS)}) and no tool ({', '.join(TOOLS)})")
    compileall.compile_dir(Path(__file__).parents[1] / "src", quiet=1)  # as pip does for what it installs
    names = arguments.parts or [name for name in PARTS if not name.startswith("gpu_")]
    are_met = [parts[name](tools) for name in names if name not in UNTIMED]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        are_met += pool.map(lambda name: parts[name](tools), [name for name in names if name in UNTIMED])
    return not all(are_met)


if __name__ == "__main__":
    sys.exit(main())
