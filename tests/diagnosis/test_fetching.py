"""Work that is done for a fetch outside its own thread, and work that only looks like that."""

import pytest
from support.jobs import READ_LINE, Loading, add_monitor
from support.recordings import report_of

from unstall.store import tables
from unstall.timeline import facts


@pytest.mark.parametrize(
    ("workers", "program_ms", "cause"), [(2, 58, "sample_cpu"), (8, 15, "sample_cpu"), (2, 2, "sample_io")]
)
def test_a_program_that_computes_is_not_slow_storage(workers, program_ms, cause):
    loading = Loading([60] * 100, step_ms=2, workers=workers, cores=2, beside={tables.PROGRAMS: {"cpu": program_ms}})
    rank = loading.build()
    add_monitor(rank, cores=2)
    (found,) = report_of(rank).findings
    assert (found.cause, found.where.line) == (cause, READ_LINE)
    assert ("num_workers" in found.fix) == (cause == "sample_io")


@pytest.mark.parametrize(("blocker", "on_cpu"), [("sleep", "(0% on CPU)"), ("lock", "(100% on CPU)")])
def test_busy_threads_work_for_a_fetch_only_if_it_waits_for_them(blocker, on_cpu):
    rank = Loading([30] * 50, workers=0, batch={"helper_cpu": 30}).build()
    rank.writer.note(facts.Blocker(blocker))
    for time in range(1000, int(rank.now), 15):
        rank.add(tables.BLOCKED_ON, time=time)
    assert on_cpu in report_of(rank).findings[0].evidence[0]
