import time

import pytest
from accelerator.jobs import JOBS
from support import accelerator


@pytest.mark.parametrize("name", JOBS)
def test_the_first_finding_is_the_planted_fault_and_the_waiting_is_the_true_idle_time(recorded, name):
    job = JOBS[name]
    loop = job.warmed_up()
    with recorded() as run:
        busy, start = accelerator.IS_REAL or accelerator.lag.count("compute_ns"), time.perf_counter_ns()
        loop()
        seconds = time.perf_counter_ns() - start
    assert job.mistakes(run.summary) == [], str(run.summary)
    # `benchmarks/device_accuracy.py` holds the figure to ten points.
    if not accelerator.IS_REAL:
        idle = 1 - (accelerator.lag.count("compute_ns") - busy) / seconds
        assert run.summary.waiting_share == pytest.approx(idle, abs=0.25)
