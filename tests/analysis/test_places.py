from support.jobs import Loading
from support.recordings import report_of

from unstall.store import tables
from unstall.timeline import facts


def test_what_a_process_was_blocked_on_before_a_loaders_first_fetch_is_not_that_loaders():
    rank = Loading([20] * 5, workers=0).build()
    rank.writer.note(facts.Blocker("socket"))
    rank.writer.note(facts.Blocker("disk"))
    rank.add(tables.BLOCKED_ON, time=500, blocker=0)
    rank.add(tables.BLOCKED_ON, time=1010, blocker=1)
    assert [(place.kind, place.share) for place in report_of(rank).storage[0].places] == [("disk", 1)]
