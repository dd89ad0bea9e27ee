"""Past the cap on disk, the totals are those that the whole recording would have given."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.recordings import ORIGIN, Process, Rank, job_of

from unstall.results.report import make_report
from unstall.store import format as fmt
from unstall.store import tables
from unstall.store.reader import parse
from unstall.timeline import facts
from unstall.timeline.codes import Activity, Outcome

MS = st.integers(1, 40)
STEP = st.fixed_dictionaries(
    {"pull": MS, "model": MS, "glue": MS, "logging": MS}
    | dict.fromkeys(["evaluates", "collects", "saves", "ends_epoch", "flushes"], st.booleans())
)


class Flushing(Rank):
    written = fmt.file_header(ORIGIN)

    def flush(self):
        self.written += self.writer.drain()

    def data(self):
        return self.written + self.writer.drain(last=True)


def trained(steps, has_device, thin_at=None):
    rank = Flushing()
    rank.loader()
    if has_device:
        rank.writer.note(facts.DeviceInfo("simulated"))
    epoch = rank.iterate()
    for number, step in enumerate(steps):
        rank.next_batch(epoch, step["pull"])
        rank.spend(1)
        rank.begin_step(step["evaluates"])
        with rank.inside(Activity.FORWARD):
            rank.spend(step["model"])
            if step["collects"]:
                rank.collect(3)
                rank.spend(1)
        rank.spend(step["glue"])
        rank.do(Activity.LOSS, 1)
        if not step["evaluates"]:
            rank.spend(step["glue"])
            rank.do(Activity.BACKWARD, step["model"])
            rank.do(Activity.UPDATE, 1)
        if has_device:
            backlog = step["model"] / 2 if number not in (0, len(steps) - 1) else 0
            rank.add(tables.DEVICE_PROGRESS, queued=rank.now, done=rank.now + backlog)
        if step["flushes"] or number == thin_at:
            rank.flush()
        if number == thin_at:
            rank.writer.start_thinning()
        rank.spend(step["logging"])
        if step["saves"]:
            rank.do(Activity.CHECKPOINT, 5)
        if step["ends_epoch"]:
            rank.next_batch(epoch, 2, outcome=Outcome.END)
            epoch = rank.iterate(ms=3)
    return make_report(job_of(rank))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(STEP, min_size=3, max_size=12), st.booleans())
def test_the_ledger_adds_up_to_the_loop_and_thinning_changes_no_total(steps, has_device):
    steps[0]["evaluates"] = False
    whole, thinned = trained(steps, has_device), trained(steps, has_device, thin_at=0)
    assert sum(whole.ledger.values()) == pytest.approx(whole.loop_s)
    assert all(0 <= whole.lost[name] <= seconds + 1e-9 for name, seconds in whole.ledger.items())
    for name in ("steps", "eval_steps", "updates", "pulls", "loop_s", "ledger", "lost", "waiting_share"):
        assert getattr(thinned, name) == pytest.approx(getattr(whole, name), abs=1e-8), name
    assert thinned.detailed_s < whole.detailed_s == whole.loop_s
    assert any("--max-disk" in note for note in thinned.notes)


def test_a_thinned_file_all_but_stops_growing_and_keeps_the_last_count():
    process = Process(1)
    data = process.writer.drain()
    process.writer.start_thinning()
    for flush in range(20_000):
        process.add(tables.USAGE, time=flush)
        process.add(tables.COUNTS, 0, time=flush, name=1, total=flush)
        data += process.writer.drain(last=flush == 19_999)
    assert len(data) < 17_000
    assert parse(fmt.file_header(0) + data, "file").rows(tables.COUNTS).total[-1] == 19_999


def test_a_worker_that_starts_past_the_cap_writes_only_the_users_totals():
    silent, counting = Process(1), Process(2)
    for worker in (silent, counting):
        worker.writer.start_thinning()
        worker.sample(0, 50, line=3)
    counting.add(tables.COUNTS, 0, name=1, total=5)
    assert silent.writer.drain(last=True) == b""
    log = parse(counting.data(), "file")
    assert (log.rows(tables.COUNTS).total.tolist(), len(log.rows(tables.SAMPLES))) == ([5], 0)
