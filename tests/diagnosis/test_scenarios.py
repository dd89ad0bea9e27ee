"""Real jobs, each with a planted fault or none."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest
from scenarios import SCENARIOS
from scenarios.kit import Options
from scenarios.running import forked, mistakes, record, warm_up

import unstall

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0


@pytest.fixture(scope="module")
def fresh_python():
    """The jobs are forked from this. Earlier tests leave a large heap, compiled code and thread pools in our own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), warm_up) as pool:
        yield pool


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_findings_are_the_planted_faults_and_no_others(name, fresh_python, tmp_path):
    scenario = SCENARIOS[name]
    if "cpu_contention" in scenario.causes and CORES < 2:
        pytest.skip("It needs Linux and two cores.")
    fresh_python.submit(forked, record, scenario, tmp_path / "run", Options()).result()
    report = unstall.load(tmp_path / "run").report()
    assert mistakes(scenario, report) == [], str(report)
