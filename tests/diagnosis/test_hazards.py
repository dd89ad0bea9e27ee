import pytest
from support.jobs import Loading, add_monitor
from support.recordings import report_of

from unstall.store import tables

STREAM = {"iterable": True}


def hazards(*ranks):
    return [hazard.cause for hazard in report_of(*ranks).hazards]


@pytest.mark.parametrize(
    ("fingerprint", "expected"),
    [
        (lambda worker, seq: seq + 1, ["duplicate_data"]),
        (lambda worker, seq: 100 * worker + seq + 1, []),
        (lambda worker, seq: 7, []),  # constant batches say nothing
    ],
)
def test_workers_that_repeat_each_other(fingerprint, expected):
    assert hazards(Loading([1] * 20, settings=STREAM, fingerprint=fingerprint).build()) == expected


@pytest.mark.parametrize(("offset", "expected"), [(0, ["duplicate_data"]), (1000, [])])
def test_ranks_that_draw_the_same_indices(offset, expected):
    def rank(number):
        loading = Loading([1] * 20, rank=(number, 2), fingerprint=lambda w, seq: 100 * w + seq + 1 + number * offset)
        return loading.build(100 * (number + 1))

    assert hazards(rank(0), rank(1)) == expected


@pytest.mark.parametrize(
    ("megabytes", "is_growing"),
    [
        (lambda second: 500 + 10 * second, True),
        (lambda second: 500 + 900 * (second > 50), False),
        (lambda second: 500 + 2 * second + 400 * (second % 3), False),
        (lambda _: 500, False),
    ],
)
def test_memory_that_grows_steadily(megabytes, is_growing):
    rank = Loading([1] * 100, step_ms=1000).build()
    monitor = add_monitor(rank)
    for second in range(101):
        monitor.add(tables.PROCESSES, time=second * 1000, pid=101, private=int(megabytes(second) * 1e6), anonymous=-1)
        monitor.add(tables.HOST, time=second * 1000, memory_free=36 * 10**9, shm_free=1 << 30)
    found = report_of(rank).hazards
    assert len(found) == is_growing
    for hazard in found:
        assert hazard.evidence == [
            "The worker (process 101) grows steadily by 600 MB a minute.",
            "At that rate memory runs out in 60.0 min.",
        ]


@pytest.mark.parametrize(("free", "nbytes", "expected"), [(2e6, 128, True), (60e6, 16e6, True), (60e6, 1e6, False)])
def test_shared_memory_near_its_limit(free, nbytes, expected):
    rank = Loading([1] * 20, batch={"nbytes": int(nbytes)}).build()
    add_monitor(rank, shm_size=64_000_000).add(tables.HOST, time=1100, shm_free=int(free))
    assert hazards(rank) == ["shm_pressure"] * expected


@pytest.mark.parametrize(("megabytes", "expected"), [(100, ["memory_growth"]), (20_000, [])])
def test_growth_is_judged_by_the_size_of_the_process(megabytes, expected):
    rank = Loading([1] * 100, step_ms=1000).build()
    monitor = add_monitor(rank)
    for second in range(101):
        monitor.add(
            tables.PROCESSES, time=second * 1000, pid=101, private=(megabytes + 2 * second) * 10**6, anonymous=-1
        )
    assert hazards(rank) == expected
