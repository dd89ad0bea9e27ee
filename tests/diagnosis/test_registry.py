"""Causes share out the lost time: none is counted twice, and none is lost."""

import pickle
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.jobs import Loading
from support.recordings import job_of, report_of

from unstall.diagnosis.attribution import Attribution, Fix
from unstall.diagnosis.context import RankContext
from unstall.diagnosis.registry import CAUSES, Cause
from unstall.diagnosis.remainder import Portion
from unstall.diagnosis.runner import attribute
from unstall.messages import message
from unstall.results.findings import Finding
from unstall.results.wording import TEMPLATES
from unstall.settings import Setting
from unstall.timeline import facts
from unstall.timeline.codes import Activity, Category
from unstall.timeline.model import Data

SAVING = Loading([1] * 50, after_step=lambda rank: rank.do(Activity.CHECKPOINT, 20, line=7))
LOGGING = Loading([1] * 50, after_step=lambda rank: rank.spend(20, line=7))


def slow_saves(context):
    if saves := context.remainder.in_category(Category.checkpoint):
        lines = context.rank.stacks.spread(saves.start, saves.end, saves.lost)
        fix = Fix(message("slow_saves.fix"), context.at_most(saves.total))
        yield Attribution("slow_saves", message("slow_saves.title"), saves.total, Portion(saves), lines, [], fix)


def failed(hook, rank):
    rank.writer.note(facts.Problem(hook, "ValueError"))
    return rank


def test_a_new_cause_needs_a_function_and_its_wording(monkeypatch):
    monkeypatch.setitem(TEMPLATES, "slow_saves.title", "Saves are slow")
    monkeypatch.setitem(TEMPLATES, "slow_saves.fix", "Save less.")
    found = attribute(job_of(SAVING.build()), [Cause(slow_saves, RankContext), *CAUSES]).attributions
    finding = Finding.of(found[0])
    assert (finding.title, finding.fix, finding.where.line) == ("Saves are slow", "Save less.", 7)
    assert finding.lost_s == pytest.approx(1, rel=0.03)
    assert "checkpoint" not in [each.cause for each in found]


def test_a_cause_without_its_data_leaves_its_time_to_the_next():
    causes = [Cause(slow_saves, RankContext, {Data.COLLECTIONS}), *CAUSES]
    found = attribute(job_of(failed("collector", SAVING.build())), causes).attributions[0]
    assert (found.cause, found.lost_s) == ("checkpoint", pytest.approx(1, rel=0.03))


def test_a_cause_cannot_change_the_remainder():
    def greedy(context):
        context.remainder.seconds[:] = 0

    with pytest.raises(ValueError, match="read-only"):
        attribute(job_of(SAVING.build()), [Cause(greedy, RankContext)])


@pytest.mark.parametrize("hook", ["stacks", "loader", "backward", "collectives"])
def test_what_a_failed_hook_missed_is_not_called_loop_code(hook):
    report = report_of(failed(hook, LOGGING.build()))
    assert [found.cause for found in report.findings] == ["unexplained"]
    assert "the recording lacks" in report.findings[0].evidence[-1]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.builds(
        Loading,
        batch_ms=st.lists(st.sampled_from([0.5, 3, 40, 300]), min_size=1, max_size=25),
        workers=st.integers(0, 3),
        epochs=st.integers(1, 5),
        persistent=st.booleans(),
        boot_ms=st.sampled_from([0, 400]),
        on_cpu=st.booleans(),
        after_step=st.sampled_from([None, SAVING.after_step, LOGGING.after_step, lambda rank: rank.collect(5)]),
        settings=st.fixed_dictionaries({"iterable": st.booleans(), "shards_itself": st.booleans()}),
    )
)
def test_what_is_attributed_and_what_is_left_add_up_to_what_was_lost(loading):
    job = job_of(loading.build())
    found = attribute(job)
    assert found.unattributed[0].min() >= 0
    assert sum(each.lost_s for each in found.attributions) + found.unattributed[0].sum() == pytest.approx(
        job.lead.lost_s
    )


def test_what_a_rank_returns_does_not_grow_with_its_steps():
    short, long = (attribute(job_of(replace(SAVING, batch_ms=[1] * steps).build())) for steps in (50, 1000))
    assert len(pickle.dumps(long)) < 2 * len(pickle.dumps(short))


def test_a_fix_says_how_to_apply_it():
    assert attribute(job_of(Loading([60] * 100).build())).attributions[0].fix.settings == [Setting("num_workers", 6)]
    collecting = Loading([1] * 50, after_step=lambda rank: rank.collect(20))
    assert attribute(job_of(collecting.build())).attributions[0].fix.settings == [Setting("gc_freeze", True)]
