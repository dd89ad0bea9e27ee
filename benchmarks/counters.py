"""What the stage counters cost, against an empty `with nullcontext():` in the same run.

python benchmarks/counters.py
"""

import contextlib
import itertools
import subprocess
import sys
import tempfile
import timeit

import unstall

TARGET = 1.5
CALLS, ROUNDS = 20_000, 25
BASELINE = "with nullcontext(): pass"
STATEMENTS = {
    "span": "with span('decode'): pass",
    "span, as a decorator": "decorated()",
    "count": "count('rows', 3)",
    "step": "step()",
    "tag": "tag('flac', seconds=3)",
    "batches, to wrap": "batches(rows)",
    "batches, for a batch": "next(stream)",
}


def costs(calls):
    """Nanoseconds a call: the best of many rounds, which take turns so that noise falls on all alike."""

    def plain():
        pass

    names = {name: getattr(unstall, name) for name in ("span", "count", "step", "tag", "batches")}
    names.update(nullcontext=contextlib.nullcontext, rows=[1], plain=plain, decorated=unstall.span("decode")(plain))
    names["stream"] = unstall.batches(itertools.repeat(1))
    timers = {name: timeit.Timer(code, globals=names) for name, code in STATEMENTS.items()}
    timers.update(baseline=timeit.Timer(BASELINE, globals=names), plain=timeit.Timer("plain()", globals=names))
    rounds = [{name: timer.timeit(calls) for name, timer in timers.items()} for _ in range(ROUNDS)]
    best = {name: min(each[name] for each in rounds) / calls * 1e9 for name in timers}
    best["span, as a decorator"] -= best["plain"]
    return best


def main():
    check = "import sys, unstall; print(sorted({'torch', 'numpy'} & set(sys.modules)))"
    loaded = subprocess.run([sys.executable, "-c", check], capture_output=True, text=True, check=True).stdout.strip()
    alone = costs(CALLS)
    import torch._dynamo  # noqa: F401 (from then on, the calls must ask whether they are being compiled)

    beside = costs(CALLS)
    with tempfile.TemporaryDirectory() as folder, unstall.record(folder):
        recording = costs(CALLS // 100)

    print(f"import unstall loads: {loaded}; a nullcontext takes {alone['baseline']:.0f} ns\n")
    print(f"{'':22}{'off':>8}{'off, with dynamo':>18}{'recording':>12}")
    ratios = []
    for name in STATEMENTS:
        ratios += [each[name] / each["baseline"] for each in (alone, beside)]
        print(f"{name:22}{ratios[-2]:7.2f}x{ratios[-1]:17.2f}x{recording[name] / 1000:9.1f} us")
    is_met = max(ratios) <= TARGET and loaded == "[]"
    print(f"\nTarget, at most {TARGET}x when off: {'met' if is_met else 'MISSED'}")
    return not is_met


if __name__ == "__main__":
    sys.exit(main())
