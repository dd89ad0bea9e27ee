"""A model on the CPU, whose pool of threads shares the cores."""

import pytest
from support.jobs import Loading, add_monitor
from support.recordings import job_of, report_of

from unstall.diagnosis.whatif import Change
from unstall.results.prediction import predict
from unstall.settings import Setting
from unstall.store import tables
from unstall.timeline import facts


def with_threads(rank, threads, running=1.0, fetching=0.0):
    """Each is on a core for the share `running` of the time, and else waits for one. Only the first fetches."""
    rank.writer.note(facts.Environment(None, {}, threads))
    for time in (1000, rank.now):
        cpu = time * running
        others = cpu * (1 - fetching) * (threads - 1)
        rank.add(tables.USAGE, time=time, cpu=cpu + others, thread_cpu=cpu, run_queue=time - cpu)
    return rank


@pytest.mark.parametrize(("processes", "threads", "fitting"), [(2, 4, 2), (4, 4, 1), (1, 16, 4), (2, 2, None)])
def test_pools_that_outnumber_the_cores_are_given_the_size_that_fits(processes, threads, fitting):
    ranks = [Loading([0.01] * 100, workers=0, cores=4).build(100 * (number + 1)) for number in range(processes)]
    for rank in ranks:
        with_threads(rank, threads, running=min(1, 4 / (processes * threads)))
    add_monitor(ranks[0], cores=4)
    findings = report_of(*ranks).findings
    assert [found.cause for found in findings] == ["cpu_contention"] * bool(fitting)
    for found in findings:
        assert f"torch.set_num_threads({fitting})" in found.fix
        assert found.low == 1 < found.speedup < found.high


def test_steps_that_had_the_cores_to_themselves_show_how_much_is_spinning():
    rank = Loading([0.01] * 100, step_ms=200, workers=0, cores=2).build()
    for _ in range(3):
        rank.step(10)
    add_monitor(with_threads(rank, 8, running=0.25), cores=2)
    (found,) = report_of(rank).findings
    assert "took 10.0" in found.evidence[-1]
    assert found.speedup == pytest.approx(200 / (10 * 8 / 2 * 0.7), rel=0.1)


@pytest.mark.parametrize(("threads", "least", "most"), [(4, 1.0, 1.3), (3, 1.7, 1.9)])
def test_a_worker_gives_little_where_it_takes_a_core_from_the_model(threads, least, most):
    rank = Loading([8] * 100, workers=0, on_cpu=True, cores=4).build()
    add_monitor(with_threads(rank, threads, fetching=8 / 18), cores=4)
    assert least < predict(job_of(rank), Change([Setting("num_workers", 1)])).speedup * 1.1 < most
