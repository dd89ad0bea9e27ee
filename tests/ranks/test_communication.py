"""Ranks built by hand, which arrive together and still wait in their collectives."""

import pytest
from support.recordings import Rank, report_of

from unstall.store import notes
from unstall.timeline import facts
from unstall.timeline.codes import Activity

STEPS, BACKWARD_LINE, METRIC_LINE = 40, 8, 9
DDP = facts.DdpSettings("gloo", 12_000_000, finds_unused=False, has_hook=False)


def ranks_of(ddp=DDP, *, steps_an_update=1, no_sync=False, forward_ms=0, reduce_ms=10, metric_ms=0, hosts=1):
    ranks = [Rank(100 + index, host=f"host{index % hosts}") for index in range(2)]
    for index, rank in enumerate(ranks):
        for fact in filter(None, (facts.Placement(index, 2, in_group=True), ddp)):
            rank.writer.note(fact)
        for step in range(1, STEPS + 1):
            updates = step % steps_an_update == 0
            rank.begin_step()
            with rank.inside(Activity.FORWARD):
                rank.spend(4)
                rank.do(Activity.COLLECTIVE, forward_ms)
            with rank.inside(Activity.BACKWARD):
                rank.spend(6)
                if updates or not no_sync:
                    rank.do(Activity.COLLECTIVE, reduce_ms, BACKWARD_LINE)
            rank.spend(0.01)
            rank.do(Activity.COLLECTIVE, metric_ms, METRIC_LINE)
            if updates:
                rank.do(Activity.UPDATE, 0.1)
    return ranks


def finding(*ranks):
    (found,) = report_of(*ranks).findings
    assert found.cause == "communication"
    return found


@pytest.mark.parametrize("ddp", [DDP, None])
def test_accumulating_with_no_no_sync_is_told_what_that_saves(ddp):
    found = finding(*ranks_of(ddp, steps_an_update=4))
    fixed = report_of(*ranks_of(ddp, steps_an_update=4, no_sync=True))
    assert (found.where.line, found.ranks, found.lost_s) == (BACKWARD_LINE, [0, 1], pytest.approx(0.4))
    assert "model.no_sync()" in found.fix
    assert "in 4 steps for each update" in " ".join(found.evidence)
    assert (found.speedup, found.is_upper_bound) == (pytest.approx(0.8 / fixed.loop_s, rel=0.01), False)


@pytest.mark.parametrize(
    ("ddp", "job", "advice"),
    [
        (DDP, {}, "bf16_compress_hook"),
        (DDP, {"steps_an_update": 4, "no_sync": True}, "Reduce less often"),
        (DDP, {"reduce_ms": 1, "forward_ms": 10}, "broadcast_buffers=False"),
        (DDP, {"reduce_ms": 1, "metric_ms": 10}, "Call this collective less often"),
        (None, {"steps_an_update": 4, "forward_ms": 5}, "split the model over fewer ranks"),
    ],
)
def test_other_advice_follows_the_phase_that_waits_and_is_only_a_bound(ddp, job, advice):
    found = finding(*ranks_of(ddp, **job))
    assert advice in found.fix
    assert "model.no_sync()" not in found.fix
    assert found.is_upper_bound


def test_finding_unused_parameters_is_named_with_its_danger_under_no_sync():
    found = finding(*ranks_of(facts.DdpSettings("nccl", 1, finds_unused=True, has_hook=False), steps_an_update=2))
    assert "find_unused_parameters=False" in found.fix
    assert "can skip the gradient" in found.side_effects[0]


@pytest.mark.parametrize("hosts", [1, 2])
def test_the_network_is_named_only_between_hosts(hosts):
    assert ("network" in " ".join(finding(*ranks_of(hosts=hosts)).evidence)) == (hosts > 1)


def test_one_rank_alone_cannot_tell_communication_from_a_late_rank():
    assert "slower one" in " ".join(finding(ranks_of()[0]).evidence)


def test_the_fix_is_in_the_frameworks_terms():
    ranks = ranks_of(steps_an_update=4)
    for rank in ranks:
        rank.writer.note(notes.Frame(900, "/site-packages/accelerate/accelerator.py", 1, "backward", False))
        rank.writer.note(notes.Stack(rank.stack(BACKWARD_LINE), [900]))
    assert "accelerator.accumulate(model)" in finding(*ranks).fix
