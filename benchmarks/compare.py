"""False alarms and catches of `unstall compare`, on a job whose step mostly sleeps.

python benchmarks/compare.py
"""

import tempfile
from pathlib import Path

from accuracy import recorded, warm_up
from scenarios.kit import Samples, Scenario, train

from unstall import compare

TRIES = 20
STEP_MS, STEPS = 20, 60
SLOWDOWN, GATE = 0.15, 0.05


def run(folder, slowdown=0.0):
    def job(options):
        train(options.loader(Samples(4 * STEPS), num_workers=1), STEP_MS * (1 + slowdown))

    return recorded(Scenario(job, (), (), False), folder).path


def main():
    warm_up()
    alarms = catches = 0
    with tempfile.TemporaryDirectory() as name:
        for number in range(TRIES):
            base, same, slow = (run(Path(name, f"{number}-{kind}"), SLOWDOWN * (kind == 2)) for kind in range(3))
            alarms += compare(base, same).verdict in ("faster", "slower")
            catches += compare(base, slow).is_slower_than(GATE)
    print(f"two runs of one job: {alarms} of {TRIES} called different (target: at most 1)")
    print(f"a step {SLOWDOWN:.0%} longer: {catches} of {TRIES} fail a {GATE:.0%} gate")


if __name__ == "__main__":
    main()
