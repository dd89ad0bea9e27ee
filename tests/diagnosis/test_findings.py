import sys
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.jobs import INIT_LINE, READ_LINE, Loading, add_monitor
from support.recordings import Rank, at, job_of, report_of

from unstall.report.documents.run import run_document
from unstall.report.renderers.terminal import to_text
from unstall.results.report import make_report
from unstall.store import notes, tables
from unstall.timeline import facts
from unstall.timeline.codes import Activity


def causes(report):
    return [(found.cause, found.where and found.where.line) for found in report.findings]


@pytest.mark.parametrize(
    ("loading", "expected", "fix"),
    [
        (Loading([60] * 100), ("sample_io", READ_LINE), "num_workers=6"),
        (Loading([60] * 100, on_cpu=True), ("sample_cpu", READ_LINE), "num_workers=6"),
        (Loading([60] * 100, on_cpu=True, cores=2), ("sample_cpu", READ_LINE), "Make this line cheaper"),
        (Loading([9] * 100, workers=0), ("no_workers", READ_LINE), "num_workers=1"),
        (Loading([1] * 20, epochs=5, boot_ms=500), ("worker_startup", INIT_LINE), "persistent_workers=True"),
        (Loading(([1] * 39 + [200]) * 4), ("slow_outliers", READ_LINE), "prefetch_factor=16"),
        (Loading([20] * 99, workers=0, on_cpu=True, batch={"samples": 4096}), ("row_overhead", READ_LINE), "whole"),
    ],
)
def test_the_cause_its_line_and_its_fix(loading, expected, fix):
    report = report_of(loading.build())
    assert causes(report) == [expected]
    assert fix in report.findings[0].fix
    found = report.findings[0]
    assert found.is_upper_bound == (fix == "Make this line cheaper")
    assert found.low < found.speedup <= found.high


def test_a_wait_for_io_says_what_more_workers_give():
    (found,) = report_of(Loading([60] * 100).build()).findings
    assert f"The most that workers can give here is {found.speedup:.2f}x, with 6." in found.evidence


def test_two_faults_are_both_found_in_order():
    loading = Loading([1] * 20, epochs=5, boot_ms=300, after_step=lambda rank: rank.spend(20, line=7))
    report = report_of(loading.build())
    assert causes(report) == [("loop_code", 7), ("worker_startup", INIT_LINE)]
    assert [found.lost_s for found in report.findings] == pytest.approx([2, 1.2], rel=0.03)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.builds(
        Loading,
        batch_ms=st.lists(st.sampled_from([0.5, 3, 40, 300]), min_size=1, max_size=25),
        workers=st.integers(0, 3),
        prefetch=st.integers(1, 3),
        epochs=st.integers(1, 5),
        persistent=st.booleans(),
        boot_ms=st.sampled_from([0, 400]),
        on_cpu=st.booleans(),
        settings=st.fixed_dictionaries({"iterable": st.booleans(), "shards_itself": st.booleans()}),
    )
)
def test_no_more_is_attributed_than_was_lost(loading):
    report = report_of(loading.build())
    assert sum(found.lost_s for found in report.findings + report.minor) <= sum(report.lost.values()) + 1e-6


def test_the_threshold_divides_findings_from_minor_ones():
    job = job_of(Loading([1] * 200, after_step=lambda rank: rank.spend(0.6, line=7)).build())
    assert [len(each) for each in (make_report(job).findings, make_report(job).minor)] == [0, 1]
    assert causes(make_report(job, threshold=0.05)) == [("loop_code", 7)]


@pytest.mark.parametrize(("python", "shown"), [(sys.executable, ""), ("/other/python", "-- /other/python ")])
def test_a_fix_says_what_it_changes_and_how_to_try_it(python, shown):
    rank = Loading([1] * 20, epochs=5, boot_ms=500, settings={"is_inspected": True}).build()
    add_monitor(rank).writer.note(facts.Launch([python, "my train.py"], ["num_workers=2"]))
    text = to_text(run_document(report_of(rank), in_full=False))
    assert "later shuffles" in " ".join(text.split())
    assert f"unstall try --set num_workers=2 --set persistent_workers=True {shown}'my train.py'" in text


def test_an_unsharded_stream_is_never_offered_a_second_worker():
    (found, *_) = report_of(Loading([60] * 100, workers=0, settings={"iterable": True}).build()).findings
    assert "num_workers=2" not in found.fix
    assert found.settings in ([], ["num_workers=1"])


def test_a_quota_is_named():
    rank = Loading([60] * 50, on_cpu=True, batch={"cpu": 30, "run_queue": 30}).build()
    monitor = add_monitor(rank, quota=1.0)
    for time in (0, rank.now):
        monitor.add(tables.HOST, time=time, throttled=time, shm_free=1 << 30)
    found = report_of(rank).findings[0]
    assert found.cause == "cpu_contention"
    assert "quota of 1.00 cores" in found.evidence[1]


def test_growing_loop_code_says_so():
    loading = Loading([1] * 80, after_step=lambda rank: rank.spend((rank.now - 1000) / 50, line=7))
    assert "It grows" in report_of(loading.build()).findings[0].evidence[-1]


def test_only_compiles_after_a_failed_guard_are_recompiles():
    rank = Rank()
    for number in range(20):
        if number in (5, 9):
            rank.writer.note(notes.Recompile(at(rank.now + 1), "forward", "x size mismatch at index 0"))
        rank.begin_step()
        with rank.inside(Activity.COMPILED):
            rank.do(Activity.COMPILE, 1000 if number in (0, 5, 9, 15) else 0, line=9)
            rank.spend(10)
        rank.do(Activity.BACKWARD, 10)
    found, first = report_of(rank).findings
    assert (found.cause, found.where.line, found.lost_s) == ("recompile", 9, pytest.approx(2))
    assert (first.cause, first.where.line, first.lost_s) == ("warmup", 9, pytest.approx(2))
    assert "size mismatch" in found.evidence[1]


def test_ranks_lose_their_worst_time_and_not_its_sum():
    slow = Loading([60] * 100)
    report = report_of(*(replace(slow, rank=(rank, 2)).build(100 * (rank + 1)) for rank in range(2)))
    assert (report.findings[0].ranks, report.findings[0].lost_s) == ([0, 1], pytest.approx(2, rel=0.05))


def test_the_bound_for_a_line_of_the_loop_covers_the_lines_beside_it():
    def after_step(rank):
        for line, ms in ((7, 6), (8, 4), (40, 5)):
            rank.spend(ms, line=line)

    (finding,) = report_of(Loading([0] * 100, after_step=after_step).build()).findings
    assert (finding.where.line, finding.speedup) == (7, pytest.approx(25 / 15, rel=0.02))
