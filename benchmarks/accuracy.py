"""How right the diagnosis and the predictions are, on the jobs in tests/scenarios.

python benchmarks/accuracy.py [diagnose|verify|savings|predict] [NAME...] [--gpu] [--keep FOLDER]
"""

import argparse
import ast
import statistics
import sys
import tempfile
import time
from pathlib import Path

import unstall

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from scenarios import SCENARIOS
from scenarios.gpu import GPU_SCENARIOS
from scenarios.kit import Options
from scenarios.ranks import RANK_SCENARIOS
from scenarios.running import forked, mistakes, record, warm_up

RERUNS = 3


def recorded(scenario, folder, **options):
    forked(record, scenario, folder, Options(**options))
    return unstall.load(folder)


def seconds(scenario, setting=None, fixed=False):
    """With no profiler, from the first iter() or step on."""
    name, _, value = (setting or "").partition("=")
    scenario.prepare()
    start = time.perf_counter()
    scenario.run(Options(fixed, {name: ast.literal_eval(value)} if setting else {}))
    return time.perf_counter() - start


def diagnose(scenario, folder):
    report = recorded(scenario, folder / "run").report()
    wrong = mistakes(scenario, report)
    found = ", ".join(f"{found.cause} {found.lost_s:.2f} s" for found in report.findings)
    yield not wrong, "; ".join([f"{found or 'nothing'} in a loop of {report.loop_s:.2f} s", *wrong])


def verify(scenario, folder):
    if scenario.causes:
        before, after = (recorded(scenario, folder / str(fixed), fixed=fixed).report() for fixed in (False, True))
        attributed, left = (sum(f.lost_s for f in r.findings if f.cause in scenario.causes) for r in (before, after))
        saved = before.loop_s - after.loop_s
        is_right = 0.6 * saved <= attributed <= 1.6 * saved and left <= attributed / 2
        yield is_right, f"attributed {attributed:.2f} s, saved {saved:.2f} s, left {left:.2f} s"


def savings(scenario, folder):
    """The seconds that the first finding's fix is predicted to save, against reruns with that fix."""
    if len(scenario.causes) != 1:
        return
    report = recorded(scenario, folder / "run").report()
    found = next((each for each in report.findings if each.cause in scenario.causes and each.speedup), None)
    predicted = report.loop_s * (1 - 1 / found.speedup) if found else 0
    reruns = [[forked(seconds, scenario, None, fixed) for fixed in (False, True)] for _ in range(RERUNS)]
    saved = statistics.median(before - after for before, after in reruns)
    yield abs(predicted / saved - 1) <= 0.25, f"predicted {predicted:.2f} s, saved {saved:.2f} s"


def predict(scenario, folder, errors, in_range):
    if not scenario.whatif:
        return
    run = recorded(scenario, folder / "run")
    reruns = [[forked(seconds, scenario, setting) for setting in (None, *scenario.whatif)] for _ in range(RERUNS)]
    before, *afters = map(statistics.median, zip(*reruns, strict=True))
    for setting, after in zip(scenario.whatif, afters, strict=True):
        answer, real = run.whatif(setting), before / after
        predicted, low, high = answer.speedup or 0, answer.low or 0, answer.high or 0
        errors.append((abs(predicted / real - 1), not 0.9 < real < 1.1))
        in_range.append(low <= real <= high <= 1.5 * low)
        yield errors[-1][0] <= 0.15, f"{setting:24} {predicted:.2f}x ({low:.2f}-{high:.2f}), real {real:.2f}x"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["diagnose", "verify", "savings", "predict"])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--gpu", action="store_true", help="run the jobs that need one, and not the others")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="where the recordings stay")
    arguments = parser.parse_args()
    scenarios = GPU_SCENARIOS if arguments.gpu else SCENARIOS | RANK_SCENARIOS
    warm_up()
    errors, in_range, results = [], [], []
    checks = {"diagnose": diagnose, "verify": verify, "savings": savings}
    checks["predict"] = lambda *given: predict(*given, errors, in_range)
    for name in arguments.names or scenarios:
        with tempfile.TemporaryDirectory() as folder:
            for is_right, text in checks[arguments.mode](scenarios[name], (arguments.keep or Path(folder)) / name):
                results.append(is_right)
                print(f"{name:40} {'right' if is_right else 'WRONG'}  {text}", flush=True)
    print(f"{sum(results)} of {len(results)} right")
    if errors:
        median = statistics.median([error for error, matters in errors if matters] or [error for error, _ in errors])
        print(f"median error {median:.1%} on changes that matter; {sum(in_range)} of {len(in_range)} in range")


if __name__ == "__main__":
    main()
