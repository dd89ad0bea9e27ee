import pytest

from unstall.capture.state import journal
from unstall.capture.state.journal import NO_FORWARD_SEEN, Journal
from unstall.store.format import BEGINS, MARK_SHIFT, MARKS
from unstall.store.tables import STEPS
from unstall.store.writer import Stream
from unstall.timeline.codes import Activity

ORIGIN = 1000


@pytest.fixture
def stream():
    return Stream(1, is_written=True)


def mark(own, activity, start, end):
    own.marks += ORIGIN + start, BEGINS | activity, ORIGIN + end, Activity.OTHER


def test_a_drain_takes_what_was_not_yet_packed_and_takes_it_once(stream):
    own = Journal(stream, ORIGIN)
    mark(own, Activity.FORWARD, 5, 9)
    own.steps += 7, False, 8, True
    payloads = stream.drain()
    assert memoryview(payloads[MARKS]).cast("Q").tolist() == [
        5 << MARK_SHIFT | BEGINS | Activity.FORWARD,
        9 << MARK_SHIFT,
    ]
    assert list(STEPS.unpack_all(payloads[STEPS.kind])) == [(7, False), (8, True)]
    assert stream.drain() == {}


def test_plain_code_before_a_backward_pass_is_the_loss_unless_no_model_was_seen(stream):
    own = Journal(stream, ORIGIN)
    mark(own, Activity.FORWARD, 0, 10)
    own.pack()  # totals carry over
    mark(own, Activity.BACKWARD, 13, 33)
    own.marks += ORIGIN + 133, NO_FORWARD_SEEN
    mark(own, Activity.BACKWARD, 133, 153)
    mark(own, Activity.BACKWARD, 157, 177)
    spent = own.spent()
    assert (spent[Activity.FORWARD], spent[Activity.LOSS], spent[Activity.BACKWARD]) == (110, 7, 60)
    assert len(stream.marks) == 8


def test_a_signal_handler_that_asks_for_totals_while_they_are_packed_repeats_no_mark(stream, monkeypatch):
    own = Journal(stream, ORIGIN)
    mark(own, Activity.FORWARD, 0, 10)
    monkeypatch.setattr(journal, "zip", lambda *lists, **_: own.spent() and zip(*lists, strict=True), raising=False)
    assert own.spent()[Activity.FORWARD] == 10
    assert len(stream.marks) == 2
