import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.recordings import Rank, at, report_of

from unstall.store import notes, tables
from unstall.timeline import facts
from unstall.timeline.codes import Activity, Outcome


def milliseconds(categories):
    return {name: round(seconds * 1000) for name, seconds in categories.items() if seconds > 0.0005}


def test_each_instant_is_in_one_category():
    rank = Rank()
    rank.loader()
    epoch = rank.iterate(ms=7)
    for _ in range(3):
        rank.next_batch(epoch, 5)
        rank.step(10)
        rank.spend(2)
        rank.do(Activity.CHECKPOINT, 30)
    rank.next_batch(epoch, 1, outcome=Outcome.END)
    rank.do(Activity.CHECKPOINT, 500)  # shutdown
    report = report_of(rank)
    waits = {"epoch_boundary": 13, "input": 10, "other": 6, "checkpoint": 90}
    assert milliseconds(report.ledger) == {**waits, "forward": 12, "backward": 15, "optimizer": 3}
    assert milliseconds(report.lost) == waits
    assert (report.loop_s, report.waiting_share) == pytest.approx((0.149, 119 / 149))
    assert (report.steps, report.updates, report.pulls) == (3, 3, 3)
    assert report.samples_per_s == pytest.approx(24 / 0.149)


def test_the_innermost_span_wins_and_collections_nest_anywhere():
    rank = Rank()
    rank.loader()
    with rank.in_next(rank.iterate()):
        rank.spend(3)
        rank.collect(20)
    rank.begin_step()
    with rank.inside(Activity.FORWARD):
        rank.do(Activity.COMPILE, 100)
        rank.collect(5)
        rank.spend(4)
    assert milliseconds(report_of(rank).ledger) == {"epoch_boundary": 3, "gc": 25, "compile": 100, "forward": 4}


def test_a_functional_loss_is_forward_but_logging_after_the_update_is_not():
    rank = Rank()
    for _ in range(2):
        rank.begin_step()
        rank.do(Activity.FORWARD, 4)
        rank.spend(3)
        rank.do(Activity.GRADIENTS, 1)
        rank.do(Activity.BACKWARD, 5)
        rank.spend(6)
        rank.do(Activity.UPDATE, 1)
        rank.spend(20)
    assert milliseconds(report_of(rank).ledger) == {"forward": 14, "backward": 10, "optimizer": 4, "other": 32}


def test_with_no_module_the_time_before_backward_is_forward():
    rank = Rank()
    rank.loader()
    epoch = rank.iterate()
    for _ in range(2):
        rank.next_batch(epoch)
        rank.spend(8)
        rank.begin_step()
        rank.do(Activity.BACKWARD, 2)
        rank.spend(5)
    assert milliseconds(report_of(rank).ledger) == {"forward": 16, "backward": 4, "other": 5}


def test_with_no_model_each_batch_is_a_step():
    rank = Rank()
    rank.loader()
    epoch = rank.iterate()
    for _ in range(4):
        rank.next_batch(epoch, 5)
    report = report_of(rank)
    assert report.steps == 4
    assert any("No model" in note for note in report.notes)


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_batch_peeked_at_while_setting_up_is_start_up(dry_run):
    rank = Rank()
    rank.loader()
    rank.next_batch(rank.iterate(ms=50), 50)
    if dry_run:
        rank.begin_step()
        rank.do(Activity.FORWARD, 40)
    rank.spend(3000)
    epoch = rank.iterate()
    for _ in range(5):
        rank.next_batch(epoch)
        rank.step(10)
    report = report_of(rank)
    assert (report.loop_s, report.steps, report.pulls) == (pytest.approx(0.05, abs=1e-3), 5, 5)


def test_loaders_that_start_together_are_not_peeks():
    rank = Rank()
    rank.loader("A", 0)
    rank.loader("B", 1)
    first = rank.iterate(0, ms=100)
    rank.next_batch(first)
    second = rank.iterate(1, ms=100)
    for _ in range(2):
        rank.next_batch(second)
        rank.step(10)
        rank.next_batch(first)
    assert report_of(rank).loop_s == pytest.approx(0.22, abs=1e-3)


@pytest.mark.parametrize(("queued_ms", "lost_ms"), [(20, 0), (2, 3), (0, 5)])
def test_a_wait_is_lost_only_where_no_queued_work_covers_it(queued_ms, lost_ms):
    rank = Rank()
    rank.writer.note(facts.DeviceInfo("xpu"))
    rank.loader()
    epoch = rank.iterate()
    rank.next_batch(epoch)
    for _ in range(10):
        rank.step(1)
        rank.add(tables.DEVICE_PROGRESS, queued=rank.now, done=rank.now + queued_ms)
        rank.next_batch(epoch, 5)
    report = report_of(rank)
    assert report.ledger["input"] == pytest.approx(0.05)
    assert report.lost["input"] == pytest.approx(lost_ms / 100, abs=1e-6)


def test_time_whose_records_were_dropped_is_not_called_lost():
    rank = Rank()
    rank.step(10)
    rank.writer.note(notes.Gap(at(500), at(rank.now + 4999), 9000))
    rank.spend(5000)
    rank.step(10)
    report = report_of(rank)
    assert (report.waiting_share, report.complete) == (0, False)
    assert any("9,000 records" in note for note in report.notes)


def test_a_job_killed_in_a_wait_has_that_wait_in_its_host_time():
    rank = Rank()
    rank.ended = False
    rank.step(10)
    rank.inside(Activity.NEXT).gen.send(None)
    rank.add(tables.USAGE, time=rank.now + 2000)
    report = report_of(rank)
    assert (report.lost["input"], report.complete) == (pytest.approx(2), False)


ACTIVITIES = st.sampled_from([None, "gc", *range(Activity.FORWARD, Activity.COLLECTIVE + 1)])
SPANS = st.recursive(st.just([]), lambda inner: st.lists(st.tuples(ACTIVITIES, st.floats(0, 50), inner), max_size=4))


@settings(derandomize=True, deadline=None)
@given(SPANS)
def test_the_categories_always_add_up_to_the_loop(spans):
    rank = Rank()

    def play(spans):
        for activity, ms, inner in spans:
            if activity == "gc":
                rank.collect(ms)
            elif activity is None:
                rank.spend(ms)
            else:
                with rank.inside(activity):
                    rank.spend(ms)
                    play(inner)

    rank.step()
    play(spans)
    rank.step()
    report = report_of(rank)
    assert sum(report.ledger.values()) == pytest.approx(report.loop_s) == pytest.approx((rank.now - 1000) / 1000)
    assert all(0 <= report.lost[name] <= seconds + 1e-9 for name, seconds in report.ledger.items())
