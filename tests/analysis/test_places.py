from support.jobs import Loading
from support.recordings import report_of

from unstall.store import tables
from unstall.timeline import facts


def test_what_a_process_was_blocked_on_before_a_loaders_first_fetch_is_not_that_loaders():
    trainer = Loading([20] * 5, workers=0).build()
    trainer.writer.note(facts.Blocker("socket"))
    trainer.writer.note(facts.Blocker("disk"))
    trainer.add(tables.BLOCKED_ON, time=500, blocker=0)
    trainer.add(tables.BLOCKED_ON, time=1010, blocker=1)
    assert [(place.kind, place.share) for place in report_of(trainer).storage[0].places] == [("disk", 1)]
