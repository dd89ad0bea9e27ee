import subprocess
import sys

import pytest
from integrations.running import SCRIPTS, finding, is_at, record


def test_counts_workers_and_the_boundary():
    run = record("with_stateful.py", "fresh")
    assert run.report.updates == run.report.steps == run.report.pulls == run.own.updates == 36
    [loader] = run.report.loaders
    assert (loader.name, loader.samples, [each.batches for each in loader.workers]) == ("Reviews", 144, [18, 18])
    assert is_at(loader.created_at, "with_stateful.py", "# the loader")
    assert finding(run.report, "worker_startup").settings == ["persistent_workers=True"]


def test_settings_are_applied_with_a_word_about_saved_states():
    run = record("with_stateful.py", "fresh", settings=["persistent_workers=True", "num_workers=3"])
    assert [epoch.new_workers for epoch in run.report.loaders[0].epochs] == [3, 0, 0]
    assert "will load only with num_workers=3" in run.said


def test_giving_up_the_order_is_declined():
    assert "cannot resume where it stopped" in record("with_stateful.py", "fresh", settings=["in_order=False"]).said


@pytest.mark.parametrize("case", ["resume", "peek-then-resume"])
def test_a_resumed_loader_keeps_the_workers_that_its_state_needs(case):
    subprocess.run([sys.executable, SCRIPTS / "with_stateful.py", "save"], check=True)
    run = record("with_stateful.py", case, settings=["num_workers=3"])
    assert "was saved with num_workers=2" in run.said
    assert run.report.updates == run.report.pulls == run.own.updates == 36 - 5
