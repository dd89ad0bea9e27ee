import pytest
from support.recordings import Rank, job_of, report_of

from unstall.timeline.codes import Activity, Outcome, ThreadState


def steps_of_batches(script):
    """`p` is a `next()` call, `e` the end of the epoch and `s` a step."""
    rank = Rank()
    rank.loader()
    epoch = rank.iterate()
    for letter in script:
        if letter == "s":
            rank.step()
        else:
            rank.next_batch(epoch, outcome=Outcome.END if letter == "e" else Outcome.BATCH)
    return job_of(rank).lead.loaders[0].delivered.step.tolist()


@pytest.mark.parametrize(
    ("script", "steps"),
    [
        ("pspspse", [0, 1, 2]),
        ("ppspses", [0, 1, 2]),  # one ahead
        ("pppssspppssse", [0, 1, 2, 3, 4, 5]),  # a whole accumulation at once
        ("ppsppsppse", [0, 0, 1, 1, 2, 2]),  # two batches a step
        ("pspsp", [0, 1, -1]),
    ],
)
def test_each_batch_is_linked_to_the_step_that_used_it(script, steps):
    assert steps_of_batches(script) == steps


def test_lines_share_a_categorys_lost_time_with_cpu_and_blocked_apart():
    rank = Rank()
    for _ in range(11):
        rank.step()
        rank.spend(30, line=7)
        rank.spend(10, line=8, state=ThreadState.ON_CPU)
        rank.do(Activity.CHECKPOINT, 20, line=9)
    lines = report_of(rank).lines
    assert [(hot.where.line, round(hot.on_cpu_s, 3), round(hot.blocked_s, 3)) for hot in lines["other"]] == [
        (7, 0, 0.3),
        (8, 0.1, 0),
    ]
    assert [(hot.where.line, hot.where.source) for hot in lines["checkpoint"]] == [(9, "line_9()")]
    assert lines["other"][0].stack[0].file.endswith("library.py")
