import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.recordings import Trainer, at, report_of

from unstall.store import notes, tables
from unstall.timeline import facts
from unstall.timeline.codes import Activity, Outcome


def milliseconds(buckets):
    return {name: round(seconds * 1000) for name, seconds in buckets.items() if seconds > 0.0005}


def test_each_instant_is_in_one_bucket():
    trainer = Trainer()
    trainer.loader()
    epoch = trainer.iterate(ms=7)
    for _ in range(3):
        trainer.pull(epoch, 5)
        trainer.step(10)
        trainer.spend(2)
        trainer.do(Activity.CHECKPOINT, 30)
    trainer.pull(epoch, 1, outcome=Outcome.END)
    trainer.do(Activity.CHECKPOINT, 500)  # shutdown
    report = report_of(trainer)
    waits = {"epoch_boundary": 13, "input": 10, "other": 6, "checkpoint": 90}
    assert milliseconds(report.ledger) == {**waits, "forward": 12, "backward": 15, "optimizer": 3}
    assert milliseconds(report.lost) == waits
    assert (report.loop_s, report.waiting_share) == pytest.approx((0.149, 119 / 149))
    assert (report.steps, report.updates, report.pulls) == (3, 3, 3)
    assert report.samples_per_s == pytest.approx(24 / 0.149)


def test_the_innermost_span_wins_and_collections_nest_anywhere():
    trainer = Trainer()
    trainer.loader()
    with trainer.pulling(trainer.iterate()):
        trainer.spend(3)
        trainer.collect(20)
    trainer.begin_step()
    with trainer.inside(Activity.FORWARD):
        trainer.do(Activity.COMPILE, 100)
        trainer.collect(5)
        trainer.spend(4)
    assert milliseconds(report_of(trainer).ledger) == {"epoch_boundary": 3, "gc": 25, "compile": 100, "forward": 4}


def test_a_functional_loss_is_forward_but_logging_after_the_update_is_not():
    trainer = Trainer()
    for _ in range(2):
        trainer.begin_step()
        trainer.do(Activity.FORWARD, 4)
        trainer.spend(3)
        trainer.do(Activity.GRADIENTS, 1)
        trainer.do(Activity.BACKWARD, 5)
        trainer.spend(6)
        trainer.do(Activity.UPDATE, 1)
        trainer.spend(20)
    assert milliseconds(report_of(trainer).ledger) == {"forward": 14, "backward": 10, "optimizer": 4, "other": 32}


def test_with_no_module_the_time_before_backward_is_forward():
    trainer = Trainer()
    trainer.loader()
    epoch = trainer.iterate()
    for _ in range(2):
        trainer.pull(epoch)
        trainer.spend(8)
        trainer.begin_step()
        trainer.do(Activity.BACKWARD, 2)
        trainer.spend(5)
    assert milliseconds(report_of(trainer).ledger) == {"forward": 16, "backward": 4, "other": 5}


def test_with_no_model_each_pull_is_a_step():
    trainer = Trainer()
    trainer.loader()
    epoch = trainer.iterate()
    for _ in range(4):
        trainer.pull(epoch, 5)
    report = report_of(trainer)
    assert report.steps == 4
    assert any("No model" in note for note in report.notes)


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_batch_peeked_at_while_setting_up_is_start_up(dry_run):
    trainer = Trainer()
    trainer.loader()
    trainer.pull(trainer.iterate(ms=50), 50)
    if dry_run:
        trainer.begin_step()
        trainer.do(Activity.FORWARD, 40)
    trainer.spend(3000)
    epoch = trainer.iterate()
    for _ in range(5):
        trainer.pull(epoch)
        trainer.step(10)
    report = report_of(trainer)
    assert (report.loop_s, report.steps, report.pulls) == (pytest.approx(0.05, abs=1e-3), 5, 5)


def test_loaders_that_start_together_are_not_peeks():
    trainer = Trainer()
    trainer.loader("A", 0)
    trainer.loader("B", 1)
    first = trainer.iterate(0, ms=100)
    trainer.pull(first)
    second = trainer.iterate(1, ms=100)
    for _ in range(2):
        trainer.pull(second)
        trainer.step(10)
        trainer.pull(first)
    assert report_of(trainer).loop_s == pytest.approx(0.22, abs=1e-3)


@pytest.mark.parametrize(("queued_ms", "lost_ms"), [(20, 0), (2, 3), (0, 5)])
def test_a_wait_is_lost_only_where_no_queued_work_covers_it(queued_ms, lost_ms):
    trainer = Trainer()
    trainer.writer.note(facts.DeviceInfo("simulated"))
    trainer.loader()
    epoch = trainer.iterate()
    trainer.pull(epoch)
    for _ in range(10):
        trainer.step(1)
        trainer.add(tables.DEVICE_PROGRESS, queued=trainer.now, done=trainer.now + queued_ms)
        trainer.pull(epoch, 5)
    report = report_of(trainer)
    assert report.ledger["input"] == pytest.approx(0.05)
    assert report.lost["input"] == pytest.approx(lost_ms / 100, abs=1e-6)


def test_time_whose_records_were_dropped_is_not_called_lost():
    trainer = Trainer()
    trainer.step(10)
    trainer.writer.note(notes.Gap(at(500), at(trainer.now + 4999), 9000))
    trainer.spend(5000)
    trainer.step(10)
    report = report_of(trainer)
    assert (report.waiting_share, report.complete) == (0, False)
    assert any("9,000 records" in note for note in report.notes)


def test_a_job_killed_in_a_wait_has_that_wait_in_its_ledger():
    trainer = Trainer()
    trainer.ended = False
    trainer.step(10)
    trainer.inside(Activity.NEXT).gen.send(None)
    trainer.add(tables.USAGE, time=trainer.now + 2000)
    report = report_of(trainer)
    assert (report.lost["input"], report.complete) == (pytest.approx(2), False)


ACTIVITIES = st.sampled_from([None, "gc", *range(Activity.FORWARD, Activity.COLLECTIVE + 1)])
SPANS = st.recursive(st.just([]), lambda inner: st.lists(st.tuples(ACTIVITIES, st.floats(0, 50), inner), max_size=4))


@settings(derandomize=True, deadline=None)
@given(SPANS)
def test_the_buckets_always_add_up_to_the_loop(spans):
    trainer = Trainer()

    def play(spans):
        for activity, ms, inner in spans:
            if activity == "gc":
                trainer.collect(ms)
            elif activity is None:
                trainer.spend(ms)
            else:
                with trainer.inside(activity):
                    trainer.spend(ms)
                    play(inner)

    trainer.step()
    play(spans)
    trainer.step()
    report = report_of(trainer)
    assert sum(report.ledger.values()) == pytest.approx(report.loop_s) == pytest.approx((trainer.now - 1000) / 1000)
    assert all(0 <= report.lost[name] <= seconds + 1e-9 for name, seconds in report.ledger.items())
