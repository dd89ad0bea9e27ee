"""Ranks built by hand, each on a clock of its own."""

import pytest
from support.jobs import Loading
from support.recordings import Rank, job_of, report_of

from unstall.diagnosis.whatif import Change
from unstall.results.prediction import predict
from unstall.timeline import facts
from unstall.timeline.codes import Activity

STEPS = 40


def in_lockstep(count, compute=lambda index, step: 10, pause=lambda index, step: 0, hosts=1, pause_as="log"):
    ranks = [Rank(100 + index, host=f"host{index * hosts // count}") for index in range(count)]
    for index, rank in enumerate(ranks):
        rank.now += 7777 * index
        rank.writer.note(facts.Placement(index, count, in_group=True))
    for step in range(STEPS):
        own = [compute(index, step) + pause(index, step) * (step > 0) for index in range(count)]
        for index, rank in enumerate(ranks):
            if step and pause(index, step):
                (rank.collect if pause_as == "gc" else rank.spend)(pause(index, step), line=7)
            rank.begin_step()
            rank.do(Activity.FORWARD, 1)
            with rank.inside(Activity.BACKWARD):
                rank.spend(compute(index, step) - 1.5)
                rank.do(Activity.COLLECTIVE, max(own) - own[index] + 0.2)
            rank.do(Activity.UPDATE, 0.5)
    return ranks


def test_a_slow_host_is_named_and_its_gain_predicted():
    (found,) = report_of(*in_lockstep(8, compute=lambda rank, _: 20 if rank >= 6 else 10, hosts=4)).findings
    assert (found.cause, found.ranks, found.lost_s) == ("slow_rank", [6, 7], pytest.approx(0.4))
    assert found.low < 20.2 / 10.2 <= found.high + 1e-6
    assert "host3" in " ".join(found.evidence)


def test_lateness_that_rotates_blames_no_single_rank():
    (found,) = report_of(*in_lockstep(4, compute=lambda rank, step: 30 if step % 4 == rank else 10)).findings
    assert (found.cause, found.ranks, found.lost_s) == ("slow_rank", [0, 1, 2, 3], pytest.approx(STEPS * 0.015))
    assert "on average" in " ".join(found.evidence)


@pytest.mark.parametrize("count", [4, 20])
def test_collections_at_different_steps_add_up(count):
    (found,) = report_of(
        *in_lockstep(count, pause=lambda rank, step: 20 * (step % count == rank), pause_as="gc")
    ).findings
    assert (found.cause, found.lost_s) == ("gc", pytest.approx(39 * 0.02, rel=0.03))
    assert (found.ranks, "different steps" in " ".join(found.evidence)) == (list(range(count)), True)


def test_a_wait_that_a_slower_rank_hides_is_no_finding():
    ranks = in_lockstep(2, compute=lambda rank, _: 40 if rank else 10, pause=lambda rank, _: 0 if rank else 12)
    (found,) = report_of(*ranks).findings
    assert (found.cause, found.ranks, found.lost_s) == ("slow_rank", [1], pytest.approx(STEPS * 0.018, rel=0.03))


def test_the_gain_stops_at_the_next_slowest_rank():
    (found,) = report_of(
        *in_lockstep(2, compute=lambda rank, _: 20 if rank else 10, pause=lambda rank, _: 0 if rank else 30)
    ).findings
    assert (found.cause, found.ranks, found.speedup) == ("loop_code", [0], pytest.approx(2, rel=0.05))


def test_whatif_goes_at_the_pace_of_the_slowest_rank():
    job = job_of(*in_lockstep(2, compute=lambda rank, _: 40 if rank else 10, pause=lambda rank, _: 0 if rank else 20))
    assert predict(job, Change(device_speed=10)).speedup == pytest.approx(40 / 21, rel=0.05)


def test_what_differs_between_ranks_is_shown():
    ranks = in_lockstep(3)
    for rank, threads in zip(ranks, "114", strict=True):
        rank.writer.note(facts.Environment("torchrun", {"OMP_NUM_THREADS": threads}, 1))
    (difference,) = report_of(*ranks).rank_differences
    assert (difference.name, difference.ranks) == ("OMP_NUM_THREADS", {"1": [0, 1], "4": [2]})


def test_a_loader_that_only_one_rank_has_is_one_difference():
    ranks = [Loading([1] * 20, rank=(number, 2)).build(100 * (number + 1)) for number in range(2)]
    ranks[0].loader(number=1, num_workers=0)
    ranks[0].next_batch(ranks[0].iterate(loader=1))
    ranks[0].begin_step(evaluating=True)
    ranks[0].do(Activity.FORWARD, 1)
    (difference,) = report_of(*ranks).rank_differences
    assert (difference.name, difference.ranks) == ("loader Rows 2", {"read": [0], "not read": [1]})


def test_missing_and_killed_ranks_are_named():
    first, _, third, _ = in_lockstep(4)
    third.ended = False
    report = report_of(first, third)
    assert not report.complete
    assert "ranks 1, 3" in report.notes[1]
    assert "rank 2" in report.notes[0]
