"""A real recording of format version 1, which every release must open. Never make it anew."""

from pathlib import Path

import pytest

import unstall


def test_it_opens_and_says_what_it_said():
    report = unstall.load(Path(__file__).parent / "data" / "v1").report()
    assert (report.complete, report.steps, report.updates, report.pulls, report.exit_code) == (True, 20, 20, 20, 0)
    assert (report.loop_s, report.ledger["backward"]) == pytest.approx((1.244927, 0.015726), abs=1e-6)
    assert [(span.name, span.calls) for span in report.spans] == [("read", 80)]
    assert (report.loaders[0].samples, report.loaders[0].workers[0].batches) == (80, 20)
    assert (report.findings[0].cause, report.findings[0].where.source) == ("sample_io", "time.sleep(0.01)")
