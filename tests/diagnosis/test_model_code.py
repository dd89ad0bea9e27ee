"""Time around and inside the model, on recordings built by hand."""

import pytest
from support.recordings import Rank, report_of

from unstall.store import notes, tables
from unstall.timeline import facts
from unstall.timeline.codes import Activity, Stage, ThreadState

STEPS = 20
ON_CPU, BLOCKED = ThreadState.ON_CPU, ThreadState.BLOCKED
MODEL = (10, 1, ON_CPU, Stage.TENSORS)


def training(before=(), forward=(MODEL,), between=(), after=(), has_optimizer=True, rank=None):
    """Each part is a list of what `Rank.spend` takes."""
    rank = rank or Rank()

    def spend(parts):
        for part in parts:
            rank.spend(*part)

    for _ in range(STEPS):
        spend(before)
        rank.begin_step()
        with rank.inside(Activity.FORWARD):
            spend(forward)
        spend(between)
        rank.do(Activity.BACKWARD, 10)
        if has_optimizer:
            rank.do(Activity.UPDATE, 1)
        spend(after)
    rank.begin_step()
    rank.do(Activity.FORWARD, 0.01)
    rank.do(Activity.BACKWARD, 0.01)
    return rank


def found(report):
    """Each finding's cause, line and milliseconds a step."""
    return [(each.cause, each.where.line, round(each.lost_s * 1000 / STEPS)) for each in report.findings]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "kind", [(BLOCKED, Stage.PYTHON), (ON_CPU, Stage.PYTHON), (ON_CPU, Stage.LIBRARY)], ids=["wait", "plain", "library"]
)
def test_code_between_forward_and_backward_is_the_loops_but_the_loss_is_not(kind, order):
    report = report_of(training(between=[(20, 5, ON_CPU, Stage.TENSORS), (10, 6, *kind)][::order]))
    assert found(report) == [("loop_code", 6, 10)]
    assert (report.ledger["forward"], report.ledger["other"]) == pytest.approx((0.6, 0.2), abs=1e-3)
    assert sum(report.ledger.values()) == pytest.approx(report.loop_s)


def test_tensor_work_with_gradients_off_is_not_the_loss():
    assert found(report_of(training(between=[(10, 6, ON_CPU, Stage.TENSORS_WITHOUT_GRAD)]))) == [("loop_code", 6, 10)]


def test_samples_that_have_no_kind_leave_the_marks_as_they_are():
    report = report_of(training(forward=[(10, 1)], between=[(10, 6)]))
    assert report.waiting_share == 0


@pytest.mark.parametrize(
    ("kind", "is_lost"),
    [
        ((BLOCKED, Stage.PYTHON), True),
        ((ON_CPU, Stage.LIBRARY), True),
        ((ON_CPU, Stage.PYTHON), False),
        ((BLOCKED, Stage.TENSORS), False),
    ],
)
def test_inside_forward_only_waits_and_other_libraries_are_lost(kind, is_lost):
    report = report_of(training(forward=[MODEL, (15, 7, *kind)]))
    assert found(report) == [("step_code", 7, 15)] * is_lost
    assert report.lost["forward"] == pytest.approx(0.3 * is_lost)


@pytest.mark.parametrize(("queued_ms", "lost_ms"), [(40, 0), (5, 10)])
def test_queued_work_covers_a_wait_inside_forward(queued_ms, lost_ms):
    rank = Rank()
    rank.writer.note(facts.DeviceInfo("xpu"))
    for _ in range(STEPS):
        rank.do(Activity.BACKWARD, 1)
        rank.add(tables.DEVICE_PROGRESS, queued=rank.now, done=rank.now + queued_ms)
        rank.begin_step()
        with rank.inside(Activity.FORWARD):
            rank.spend(15, 7, BLOCKED, Stage.PYTHON)
    assert report_of(rank).lost["forward"] == pytest.approx(lost_ms * STEPS / 1000, abs=1e-3)


def test_an_update_by_hand_is_the_optimizers():
    after = [(20, 8, ON_CPU, Stage.TENSORS_WITHOUT_GRAD), (10, 9, BLOCKED, Stage.PYTHON)]
    report = report_of(training(after=after, has_optimizer=False))
    assert found(report) == [("loop_code", 9, 10)]
    assert report.ledger["optimizer"] == pytest.approx(0.4)


def test_the_line_that_calls_the_model_is_not_loop_code():
    report = report_of(training(after=[(10, 9, ON_CPU, Stage.PYTHON), (15, 1, ON_CPU, Stage.HOOK)]))
    assert found(report) == [("loop_code", 9, 10)]


def test_a_module_that_prepares_the_batch_is_the_loops():
    rank = Rank()
    rank.loader()
    epoch = rank.iterate()
    for _ in range(STEPS):
        rank.next_batch(epoch)
        with rank.inside(Activity.LOSS):
            rank.spend(10, 4, ON_CPU, Stage.TENSORS)
        rank.step(10)
    assert found(report_of(rank)) == [("loop_code", 4, 10)]


@pytest.mark.parametrize(
    ("stack", "advice"),
    [
        ((("/site-packages/gymnasium/core.py", "step"), ("train.py", "main")), "more environments"),
        ((("train.py", "get_batch"), ("train.py", "main")), "workers"),
    ],
)
def test_what_every_step_needs_is_not_to_be_done_less_often(stack, advice):
    (finding,) = report_of(training(between=[(10, stack, ON_CPU, Stage.LIBRARY)])).findings
    assert advice in finding.fix
    assert "so many steps" not in finding.fix


def test_a_line_that_hands_over_to_a_framework_names_what_is_inside():
    folder = "/site-packages/lightning/pytorch/"
    fit = ((folder + "trainer/trainer.py", "fit"), ("train.py", "<module>"))
    callback = ((folder + "callbacks/stats.py", "on_train_batch_end"), (folder + "call.py", "_call_callback_hooks"))
    after = [
        (15, (("/site-packages/psutil.py", "read"), *callback, *fit), ON_CPU, Stage.LIBRARY),
        (5, ((folder + "loops/epoch.py", "advance"), *fit), ON_CPU, Stage.PYTHON),
    ]
    (finding,) = report_of(training(after=after)).findings
    assert "on_train_batch_end() in callbacks/stats.py 75%, advance() in loops/epoch.py 25%." in finding.evidence[-1]


def with_shapes(first_ms):
    """Five shapes in turn, of which the larger are slower every time."""
    rank = Rank()
    for number in range(STEPS):
        rank.begin_step()
        rank.add(tables.SHAPES, time=rank.now, shape=number % 5)
        with rank.inside(Activity.FORWARD):
            rank.spend(10 + 20 * (number % 5), 1, ON_CPU, Stage.TENSORS)
            rank.spend(first_ms * (number < 5), 2, ON_CPU, Stage.TENSORS)
        rank.do(Activity.BACKWARD, 10)
    return report_of(rank)


def test_a_new_shape_is_held_against_its_own_later_steps():
    assert found(with_shapes(first_ms=200)) == [("shape_warmup", 2, 40)]
    assert found(with_shapes(first_ms=0)) == []


def test_anomaly_detection_is_charged_to_the_line_that_turned_it_on():
    rank = Rank()
    rank.writer.note(notes.AnomalyDetection(rank.stack(3)))
    traceback = (("/site-packages/torch/fx/traceback.py", "format_stack"), ("train.py", "forward"))
    report = report_of(training(forward=[MODEL, (15, traceback, ON_CPU, Stage.TENSORS)], rank=rank))
    assert (found(report), report.waiting_share) == ([("debug_mode", 3, 15)], 0)


@pytest.mark.parametrize(("value", "cause"), [("1", "debug_mode"), ("0", "loop_code")])
def test_blocking_launches_answer_for_the_code_that_a_queue_would_hide(value, cause):
    rank = Rank()
    rank.writer.note(facts.DeviceInfo("cuda"))
    rank.writer.note(facts.Environment(None, {"CUDA_LAUNCH_BLOCKING": value}, 1))
    for _ in range(STEPS):
        rank.step(20)
        rank.add(tables.DEVICE_PROGRESS, queued=rank.now, done=rank.now)
        rank.spend(10, 9, ON_CPU, Stage.PYTHON)
    assert [each.cause for each in report_of(rank).findings] == [cause]
