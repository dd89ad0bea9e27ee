import itertools
import random

import pytest
from support.cli import as_json, assert_one_sentence, unstall
from support.jobs import Loading, add_monitor, with_cpu_steal
from support.recordings import job_of, save

from unstall.results.compare import compare
from unstall.store import tables


def job(step_ms=10, batches=100, batch_ms=1, **options):
    return job_of(Loading([batch_ms] * batches, step_ms, **options).build())


def test_a_fix_shows_in_throughput_buckets_findings_and_settings():
    result = compare([job(batch_ms=60)], [job(batch_ms=60, workers=8)])
    assert (result.verdict, result.speedup) == ("faster", pytest.approx(2.85, rel=0.02))
    assert result.buckets["input"].high_ms < 0
    assert result.buckets["forward"].low_ms < 0 < result.buckets["forward"].high_ms
    assert ([found.cause for found in result.findings_gone], result.findings_new) == (["sample_io"], [])
    assert [vars(each) for each in result.differences] == [{"name": "Rows: num_workers", "before": "2", "after": "8"}]


def test_runs_of_different_lengths_and_batch_sizes_compare_per_sample():
    assert compare([job()], [job(batches=400)]).verdict == "same"
    assert compare([job()], [job(step_ms=20, batch={"samples": 16})]).verdict == "same"


def test_a_batch_taken_just_before_the_loop_is_left_counts_for_nothing():
    def left_early(steps):
        rank = Loading([1] * steps, workers=0).build()
        epoch = rank.iterate(workers=0)
        rank.add(tables.BATCHES, in_process=True, generation=epoch, start=rank.now, end=rank.now, samples=8)
        rank.next_batch(epoch, 0.01)
        return job_of(rank)

    assert compare([left_early(10)], [left_early(200)]).speedup == pytest.approx(1, abs=0.02)


def test_one_hiccup_is_not_a_regression_but_a_steady_slowdown_is():
    def hiccup(rank):
        rank.spend(150 if 1500 < rank.now < 1511 else 0)

    assert compare([job()], [job(after_step=hiccup)]).verdict == "inconclusive"
    slower = compare([job()], [job(step_ms=11.5)])
    assert (slower.verdict, slower.is_slower_than(0.1), slower.is_slower_than(0.2)) == ("slower", True, False)


def test_removing_saves_that_fell_in_only_some_blocks_is_clearly_faster():
    steps = itertools.count(1)
    saving = job(batches=32, after_step=lambda rank: rank.spend(30 * (next(steps) % 5 == 0)))
    assert compare([saving], [job(batches=32)]).low > 1.2


def test_runs_that_scatter_widen_the_interval_and_more_of_them_narrow_it():
    def side(count, scatter, seed):
        draw = random.Random(seed)
        return [job(10 * (1 + draw.gauss(0, scatter)), batches=20) for _ in range(count)]

    def width(count, scatter):
        result = compare(side(count, scatter, 1), side(count, scatter, 2))
        return result.high / result.low

    assert width(3, 0.15) > width(12, 0.15) > width(3, 0)


def test_a_slowdown_that_the_machines_host_explains_is_no_regression():
    slow = Loading([1] * 100, 11.5)
    result = compare([job()], [job_of(with_cpu_steal(slow.build(), 0.15))])
    assert (result.verdict, result.after.disturbed_share) == ("inconclusive", pytest.approx(0.15))
    # It excuses only the side that it struck, and not what both sides met.
    assert (
        compare([job_of(with_cpu_steal(Loading([1] * 100).build(), 0.15))], [job_of(slow.build())]).verdict == "slower"
    )
    both = [[job_of(with_cpu_steal(each.build(), 0.06))] for each in (Loading([1] * 100), slow)]
    assert compare(*both).verdict == "slower"


@pytest.mark.parametrize(("busy_cores", "verdict"), [(2, "inconclusive"), (0, "slower")])
def test_waiting_for_a_core_is_excused_only_if_other_programs_had_it(busy_cores, verdict):
    rank = Loading([1] * 100, 11.5).build()
    monitor = add_monitor(rank, cores=2)
    for time in (1100, 2100):
        monitor.add(tables.HOST, time=time, busy=busy_cores * time)
        rank.add(tables.USAGE, time=time, run_queue=0.15 * time)
    assert compare([job()], [job_of(rank)]).verdict == verdict


def test_the_command_gates_and_takes_folders_of_runs(tmp_path):
    for name, step_ms in {"old/1": 10, "old/2": 10.1, "new": 12}.items():
        save(tmp_path / name, Loading([1] * 50, step_ms).build())
    assert len(as_json("compare", "old", "new", cwd=tmp_path)["before"]["runs"]) == 2
    failed = unstall("compare", "--fail-slower-than", 10, "old", "new", cwd=tmp_path)
    assert (failed.returncode, "19% slower" in failed.stderr, "Slower: 0.84x" in failed.stdout) == (1, True, True)
    assert unstall("compare", "--fail-slower-than", 10, "new", "old", cwd=tmp_path).returncode == 0
    assert_one_sentence(unstall("compare", "old", "nowhere", cwd=tmp_path), "nowhere does not exist")
