"""Following a run that is being written, on a clock that only moves when told to."""

import contextlib
import io
import os
import pty
import subprocess
import threading

import pytest
from exports.sample_runs import HOSTILE, command, long_run, with_everything
from rich.cells import cell_len
from support.cli import TIMEOUT_S, UNSTALL, wait_until
from support.jobs import Loading
from support.recordings import Process, Rank, at, save

from unstall.analysis.job import analyse
from unstall.analysis.recent import steps_so_far
from unstall.api.metrics import Meter
from unstall.report.documents.watch import status_line, watch_document
from unstall.report.live import show_lines, views
from unstall.report.renderers.terminal import to_text
from unstall.results.report import make_report
from unstall.sources.recorded.live import LiveRun
from unstall.sources.recorded.run import open_run, source_of
from unstall.store import follow, notes, tables
from unstall.store.follow import Follower
from unstall.timeline import facts
from unstall.timeline.codes import Activity


class Running:
    """A job with one long epoch, which writes only when told to."""

    def __init__(self, folder):
        self.folder, self.rank, self.now = folder, Rank(), 0.0
        self.rank.writer.path = str(folder / "host-100-0.rec")
        self.rank.loader()
        self.epoch = self.rank.iterate()

    def train(self, steps, wait_ms=0.01, logging_ms=0):
        for _ in range(steps):
            self.rank.next_batch(self.epoch, wait_ms)
            self.rank.step(10)
            self.rank.spend(logging_ms, line=40)
        self.rank.writer.flush()

    def sleep(self, seconds):
        self.now += seconds

    def watched(self, window_s=2, every_s=1):
        return views(LiveRun(self.folder, window_s), every_s, lambda: self.now, self.sleep)


@pytest.fixture
def job(tmp_path):
    return Running(tmp_path)


def text_of(view, height=24):
    return to_text(watch_document(view, height), width=80)


def test_each_byte_is_read_once_wherever_a_write_is_cut(tmp_path, monkeypatch):
    whole = save(tmp_path / "whole", Loading([5] * 30, workers=0).build())
    data, growing = (whole / "host-100-0.rec").read_bytes(), tmp_path / "host-100-0.rec"
    monkeypatch.setattr(follow, "CHUNK_BYTES", 64)
    follower = Follower(tmp_path, window_s=1000)
    for end in [*range(40), *range(40, len(data), 211), len(data)]:
        growing.write_bytes(bytes(follower.bytes_read) + data[follower.bytes_read : end])  # what was read is gone
        recording = follower.poll()
        assert follower.bytes_read == end
    followed, read = make_report(analyse(source_of(recording))), make_report(analyse(open_run(whole)))
    assert {**vars(followed), "run": ""} == {**vars(read), "run": ""}


def test_the_view_is_of_the_window_and_the_step_count_of_the_whole_run(job):
    watched = job.watched()
    job.train(300, wait_ms=30)
    before = next(watched).report
    job.train(300, logging_ms=10)
    view = next(watched)
    assert (before.waiting_share, before.lost["input"] / before.loop_s) == pytest.approx((0.75, 0.75), abs=0.01)
    assert (view.report.steps_per_s, view.report.loop_s) == pytest.approx((50, 2), rel=0.02)
    assert view.report.lost["epoch_boundary"] == 0
    assert [(each.cause, each.where.line) for each in view.report.findings] == [("loop_code", 40)]
    assert "Step 600: 50" in text_of(view)
    assert "train.py:40" in text_of(view)


def test_memory_stays_flat_however_long_the_run(tmp_path):
    run = save(tmp_path / "run", long_run(100_000, slow_step=5), Loading([1] * 4, epochs=20).build(200))
    recording = Follower(run, window_s=5).poll()
    assert sorted(log.process.pid for log in recording.logs) == [100, 101, 102, 200]
    assert max(len(log.rows(table)) for log in recording.logs for table in tables.TABLES.values()) < 500
    assert steps_so_far(analyse(source_of(recording)).lead) == 100_000


def test_plain_lines_from_before_the_first_step_to_the_end(job):
    script = iter(
        [
            lambda: job.train(100, logging_ms=10),
            lambda: job.train(100, logging_ms=10),
            lambda: job.train(300),
            lambda: job.rank.writer.flush(last=True),
        ]
    )
    out = io.StringIO()
    show_lines(views(LiveRun(job.folder, 2), 1, lambda: 0, lambda _: next(script)()), out)
    lines = [line.partition(" ")[2] for line in out.getvalue().splitlines()]
    assert [line.split(";")[0][:10] for line in lines[1:]] == [
        *("step 100", "Finding: C", "step 200", "step 500", "No finding", "step 500"),
    ]
    assert "no step yet" in lines[0]
    assert lines[3].endswith("waiting 50% (loop code 50%); running")
    assert lines[-1].endswith("waiting <1%; ended")


def test_a_hang_and_a_kill_are_told_apart(job):
    watched = job.watched(every_s=30)
    job.train(50)
    with job.rank.inside(Activity.NEXT):
        job.rank.add(tables.USAGE, time=job.rank.now + 45_000)
        job.rank.writer.flush()
    assert status_line(next(watched)).endswith("No step for 45.0 s; running")
    assert "nothing written for 30.0 s" in status_line(next(watched))


def test_it_goes_on_until_the_launcher_has_ended(job):
    launcher = Process(1)
    launcher.writer.path = str(job.folder / "host-1-0.rec")
    launcher.writer.note(facts.Launch(["sh", "two-trainings.sh"]))
    launcher.writer.flush()
    job.train(10)
    job.rank.writer.flush(last=True)
    watched = job.watched()
    assert not next(watched).has_ended
    launcher.writer.note(notes.Exit(0, at(5000)))
    launcher.writer.flush()
    assert [view.has_ended for view in watched] == [True]


def test_a_window_that_holds_no_step_says_so(job):
    job.train(10)
    job.rank.do(Activity.CHECKPOINT, 5000)
    job.rank.writer.flush(last=True)
    assert [status_line(each) for each in job.watched()] == [
        f"{job.folder}: no step in the last 2.00 s (see --window); ended"
    ]


def test_damage_is_named_and_what_came_before_it_is_shown(job):
    job.train(10)
    with open(job.rank.writer.path, "ab") as file:
        file.write(b"\xff" * 100)
    line = status_line(next(job.watched()))
    assert line.startswith("step 10;")
    assert "host-100-0.rec is damaged" in line


def test_many_ranks_and_workers_fit_80_columns_and_the_telling_ones_are_kept(tmp_path):
    ranks = [
        Loading([90 if rank == 21 else 5] * 40, workers=3, rank=(rank, 32)).build(100 + 9 * rank) for rank in range(32)
    ]
    lines = text_of(next(views(LiveRun(save(tmp_path / "run", *ranks), 60), 1)), height=30).splitlines()
    assert len(lines) <= 30
    assert max(map(cell_len, lines)) <= 80
    assert any(line.split()[:3] == ["21", "host", "40"] for line in lines)
    assert sum(line.startswith("  rank 21 Rows ") for line in lines) == 3


def test_on_a_terminal_it_redraws_and_users_text_cannot_steer_it(tmp_path):
    run, (ours, theirs) = save(tmp_path / "run", with_everything(HOSTILE)), pty.openpty()
    env, shown = {**os.environ, "TERM": "xterm", "COLUMNS": "80", "LINES": "40"}, b""
    with subprocess.Popen([*UNSTALL, "watch", run], stdout=theirs, env=env) as watch:
        os.close(theirs)
        with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while chunk := terminal.read(4096):
                shown += chunk
        assert watch.wait(TIMEOUT_S) == 0
    assert b"\x1b[?25h" in shown  # the cursor is back
    assert b"\\x1b[2J[red]" in shown
    assert b"\x1b[2J" not in shown


def test_the_command_prints_plain_text_off_a_terminal_and_refuses_bad_input(tmp_path, monkeypatch, capsys):
    run = save(tmp_path / "run", with_everything())
    for words, expected in (([], "step 85; "), (["--once"], "Rows 1 ")):
        code, out, _ = command(monkeypatch, capsys, "watch", run, *words)
        assert (code, expected in out, "\x1b" in out) == (0, True, False)
    for words, said in (([tmp_path], "is not a run"), ([run, "--every", "0"], "--every takes a time")):
        code, _, err = command(monkeypatch, capsys, "watch", *words)
        assert (code, said in err) == (2, True)


def test_metrics_are_of_one_rank_and_are_reused_between_refreshes(job, monkeypatch):
    monkeypatch.setattr("unstall.api.metrics.PATIENCE_S", TIMEOUT_S)
    (job.folder / "host-300-0.rec").write_bytes(long_run(1000, slow_step=1, slow_ms=9000).data())
    meter = Meter(job.folder / "host-100-0.rec", lambda: job.now)
    assert meter.read() == {}
    job.train(100, wait_ms=10)
    assert meter.read() == {}
    job.sleep(1)
    metrics = meter.read()
    expected = {"waiting_share": 0.5, "steps_per_s": 50, "samples_per_s": 400, "step_ms/p50": 20, "lost_share/gc": 0}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=0.01)
    assert "tokens_per_s" not in metrics


def test_a_stuck_disk_holds_up_neither_the_caller_of_metrics_nor_a_second_thread(job, monkeypatch):
    disk_answers, readers, poll = threading.Event(), [], Follower.poll

    def stuck(follower):
        readers.append(threading.current_thread())
        disk_answers.wait(TIMEOUT_S)
        return poll(follower)

    monkeypatch.setattr(Follower, "poll", stuck)
    monkeypatch.setattr("unstall.api.metrics.PATIENCE_S", 0)
    job.train(100)
    meter = Meter(job.folder / "host-100-0.rec", lambda: job.now)
    assert meter.read() == {}
    wait_until(lambda: readers)
    job.sleep(60)
    assert meter.read() == {}
    disk_answers.set()
    (reader,) = readers
    reader.join()
    assert meter._latest["steps_per_s"] == pytest.approx(100, rel=0.01)
