"""Real jobs. Those whose fault depends on idle cores are run by benchmarks/accuracy.py alone."""

import gc

import pytest
from scenarios import SCENARIOS
from scenarios.kit import Options, stepper

import unstall


@pytest.fixture(autouse=True)
def like_a_fresh_script():
    """Earlier tests leave millions of objects behind, which every collection would walk."""
    stepper(0)()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("name", [name for name, scenario in SCENARIOS.items() if not scenario.needs_quiet_cores])
def test_the_first_findings_are_the_planted_faults(name, tmp_path):
    scenario = SCENARIOS[name]
    with unstall.record(tmp_path / "run") as run:
        scenario.run(Options())
    report = run.report()
    assert tuple(found.cause for found in report.findings[: len(scenario.causes) or None]) == scenario.causes, report
    if scenario.planted_line:
        assert report.findings[0].where.line == scenario.planted_line
