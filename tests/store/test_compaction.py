"""Past the cap on disk, the newest detail is kept, and the totals are those that the whole recording would give."""

import os
import random
import shutil
from pathlib import Path

import pytest
from support.recordings import Process, Rank, at

import unstall
from unstall.analysis.earlier import measure
from unstall.analysis.job import analyse
from unstall.analysis.recent import steps_so_far
from unstall.analysis.summary import summarise
from unstall.sources.recorded.compaction import compact, compact_oldest
from unstall.sources.recorded.live import LiveRun
from unstall.sources.recorded.run import open_run
from unstall.store import cap, notes, tables
from unstall.store import format as fmt
from unstall.timeline import facts
from unstall.timeline.codes import Activity, Outcome, ThreadState

TOTALS = ("steps", "eval_steps", "updates", "pulls", "loop_s", "ledger", "lost", "startup_s", "shutdown_s", "counts")


class Host:
    """A launcher and one rank. `whole` gets a copy of every file, and is never compacted."""

    def __init__(self, tmp_path, name="host", seed=0, has_device=False, placement=None):
        self.folder, self.whole, self.name = tmp_path / "run", tmp_path / "whole", name
        self.folder.mkdir(exist_ok=True)
        self.random, self.has_device, self.segment = random.Random(seed), has_device, 0
        self.processes = []
        self.rank, self.launcher = self.start(Rank(host=name)), self.start(Process(1, host=name))
        self.launcher.writer.note(facts.Launch(["train.py"]))
        self.launcher.writer.note(facts.Machine(2, None, None, 1, None, 1e-8, None))
        for note in filter(None, [placement, has_device and facts.DeviceInfo("xpu")]):
            self.rank.writer.note(note)
        self.rank.loader()
        self.epoch = self.rank.iterate()
        self.rank.do(Activity.COMPILE, 500, line=7)

    def start(self, process):
        process.writer.path = str(self.folder / process.writer.path)
        self.processes.append(process)
        return process

    def flush(self, last=False):
        for process in self.processes:
            process.writer.segment = self.segment
            process.writer.flush(last=last)
        shutil.copytree(self.folder, self.whole, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*-summary.*"))

    def next_segment(self):
        self.flush()
        self.segment += 1
        cap.write_state(str(self.folder), self.name, self.segment, cap.Room.PLENTY)

    def compact(self):
        while compact_oldest(self.folder, self.name, measure, lambda _: True):
            pass
        compact(self.folder, self.name, cap.DEFAULT_CAP, measure, lambda _: True)  # this only deletes

    def end(self):
        self.launcher.writer.note(notes.Exit(0, at(self.rank.now + 300)))
        self.flush(last=True)

    def train(self, steps, logging_ms=1, line=20):
        for _ in range(steps):
            self.rank.next_batch(self.epoch)
            self.rank.spend(logging_ms, line)
            self.rank.step(10)

    def train_at_random(self, steps):
        """A segment may end anywhere in a step."""
        rank, ms = self.rank, lambda: self.random.randint(1, 40)

        def happens(chance):
            if self.random.random() < 0.01:
                self.next_segment()
                self.compact()
            return self.random.random() < chance

        for _ in range(steps):
            rank.next_batch(self.epoch, ms())
            rank.begin_step(evaluates := happens(0.2))
            with rank.inside(Activity.FORWARD):
                rank.spend(ms(), 5 * happens(0.1), ThreadState.WAITING_FOR_GIL)
                if happens(0.1):
                    rank.collect(3)
                    rank.spend(1)
            rank.spend(ms())
            rank.do(Activity.LOSS, 1)
            if not evaluates:
                rank.do(Activity.BACKWARD, ms())
                happens(0)
                rank.do(Activity.UPDATE, 1)
            if self.has_device:
                rank.add(tables.DEVICE_PROGRESS, queued=rank.now, done=rank.now + ms())
            rank.spend(ms())
            if happens(0.1):
                rank.do(Activity.CHECKPOINT, 5)
            if happens(0.05):
                rank.next_batch(self.epoch, 2, outcome=Outcome.END)
                self.epoch = rank.iterate(ms=3)

    def run_past_the_cap(self, segments=5, steps=40, **options):
        for _ in range(segments):
            self.train(steps, **options)
            self.next_segment()
            self.compact()


def summary_of(folder):
    return summarise(analyse(open_run(folder)))


def assert_totals_are_exact(host):
    whole, kept = summary_of(host.whole), summary_of(host.folder)
    for name in (*TOTALS, "complete", "spans"):
        assert getattr(kept, name) == pytest.approx(getattr(whole, name), abs=1e-7), name
    assert sum(kept.ledger.values()) == pytest.approx(kept.loop_s)
    assert kept.detailed_s < whole.detailed_s == pytest.approx(whole.loop_s)


@pytest.mark.parametrize("has_device", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_no_total_changes_wherever_segments_end(tmp_path, seed, has_device):
    host = Host(tmp_path, seed=seed, has_device=has_device)
    host.train_at_random(200)
    host.end()
    assert_totals_are_exact(host)


def test_steps_that_are_only_marked_by_hand_are_all_counted(tmp_path):
    host = Host(tmp_path)
    for _ in range(5):
        for _ in range(150):
            host.rank.spend(10)
            host.rank.add(tables.MARKED_STEPS, time=host.rank.now)
        host.next_segment()
        host.compact()
    assert_totals_are_exact(host)


def test_findings_come_from_the_newest_part(tmp_path):
    host = Host(tmp_path)
    host.run_past_the_cap()
    host.run_past_the_cap(logging_ms=30, line=33)
    host.end()
    report = unstall.load(host.folder).report()
    assert (report.steps, report.findings[0].where.line, report.ledger["compile"]) == (400, 33, pytest.approx(0.5))
    assert any("--max-disk" in note for note in report.notes)


def test_ended_workers_leave_only_their_spans_and_counts(tmp_path):
    host = Host(tmp_path)
    for pid in range(200, 208):
        worker = host.start(Process(pid, host.rank.now))
        for note in (notes.Worker(), notes.Name(pid, "rows")):
            worker.writer.note(note)
        worker.add(tables.COUNTS, 0, name=pid, total=pid)
        worker.add(tables.SPAN_TOTALS, 0, name=pid, calls=3, total=250, own=125)
        host.processes.pop().writer.segment = host.segment
        worker.writer.flush(last=True)
        host.run_past_the_cap(segments=1)
    report = summary_of(host.folder)
    assert report.counts == {"rows": sum(range(200, 208))}
    assert [(span.in_workers, span.calls, span.total_s) for span in report.spans] == [(True, 24, pytest.approx(2))]
    assert len(analyse(open_run(host.folder)).processes) == 4  # with the latest worker, and one for all the others


def test_ranks_on_hosts_that_compact_apart_are_still_compared_step_by_step(tmp_path):
    hosts = [Host(tmp_path, f"host{n}", placement=facts.Placement(n, 2, in_group=True)) for n in range(2)]
    for step in range(400):
        for number, host in enumerate(hosts):
            is_late = step % 2 == number
            host.rank.next_batch(host.epoch, 21 if is_late else 1)
            host.rank.begin_step()
            host.rank.do(Activity.BACKWARD, 5)
            host.rank.do(Activity.COLLECTIVE, 1 if is_late else 21)
            host.rank.do(Activity.UPDATE, 1)
            if step % (50, 77)[number] == 49:
                host.next_segment()
                host.compact()
    for host in hosts:
        host.end()
    assert_totals_are_exact(hosts[0])
    job = analyse(open_run(hosts[0].folder))
    assert job.ranks[0].step_count == job.ranks[1].step_count < 100
    assert job.intervals.communication_s == pytest.approx(0.001 * job.lead.step_count, rel=1e-3)


def test_duplicate_data_is_still_found_in_an_epoch_whose_start_is_gone(tmp_path):
    for number in range(2):
        host = Host(tmp_path, f"host{number}", placement=facts.Placement(number, 2, in_group=True))
        for seq in range(300):
            fetch = {"start": host.rank.now, "end": host.rank.now, "fingerprint": (seq + 1) * (seq < 4)}
            host.rank.add(tables.BATCHES, in_process=True, generation=host.epoch, seq=seq, **fetch)
            host.train(1)
            if seq % 50 == 49:
                host.next_segment()
                host.compact()
    assert [each.cause for each in unstall.load(host.folder).report().hazards] == ["duplicate_data"]


def test_a_hang_that_outlasts_all_the_segments_and_a_crash_are_still_reported(tmp_path):
    host = Host(tmp_path)
    host.run_past_the_cap(segments=2)
    rank, since = host.rank, at(host.rank.now)
    with rank.inside(Activity.NEXT):
        rank.writer.note(notes.Standing(since + 10**11, since, True, Activity.NEXT, 0, rank.stack(9), "lock", []))
        rank.writer.note(notes.Crash("ValueError", rank.stack(11)))
        for _ in range(5):
            rank.spend(100_000)
            rank.add(tables.USAGE, time=rank.now)
            host.next_segment()
            host.compact()
    assert_totals_are_exact(host)
    kept, whole = (unstall.load(folder).report() for folder in (host.folder, host.whole))
    assert [each.cause for each in kept.hazards] == ["hang"]
    assert "train.py:9" in str(kept)
    assert kept.failure == whole.failure is not None


def test_a_compaction_can_be_killed_at_any_moment(tmp_path, monkeypatch):
    host = Host(tmp_path)
    host.run_past_the_cap()
    for _ in range(3):
        host.train(40)
        host.next_segment()

    def checked(function):
        def call(*arguments, **options):
            assert_totals_are_exact(host)
            calls.append(function)
            return function(*arguments, **options)

        return call

    calls = []
    for owner, name in ((os, "fsync"), (Path, "replace"), (Path, "unlink")):
        monkeypatch.setattr(owner, name, checked(getattr(owner, name)))
    host.compact()
    assert len(set(calls)) == 3
    assert_totals_are_exact(host)


def test_a_reader_whose_files_are_replaced_meanwhile_gets_the_same_totals(tmp_path):
    host = Host(tmp_path)
    for _ in range(5):
        host.train(40)
        host.next_segment()
    opened = open_run(host.folder)
    host.compact()
    job = analyse(opened)
    assert (job.lead.whole.steps, job.damage) == (200, [])


@pytest.mark.parametrize("polls_every", [1, 4])
@pytest.mark.parametrize("is_one_rank", [False, True])
def test_watching_stays_fresh_and_counts_every_step(tmp_path, polls_every, is_one_rank):
    host = Host(tmp_path)
    live = LiveRun(host.folder, 0.3, os.path.basename(host.rank.writer.path) if is_one_rank else None)
    for number in range(1, 5):
        host.run_past_the_cap(polls_every)
        lead = analyse(live.poll()).lead
        assert (steps_so_far(lead), lead.end) == (40 * polls_every * number, pytest.approx(at(host.rank.now) / 1e9))
        assert lead.whole.seconds < 0.35


def test_a_release_that_knows_no_segments_would_refuse_only_runs_that_have_them(tmp_path):
    def versions():
        return {fmt.FILE_HEADER.unpack_from(path.read_bytes())[1] for path in host.folder.glob("*.rec")}

    host = Host(tmp_path)
    host.run_past_the_cap(segments=1)
    assert versions() == {1}
    host.run_past_the_cap()
    assert versions() == {2}


@pytest.mark.parametrize("harm", [os.remove, lambda path: os.truncate(path, path.stat().st_size - 1)])
def test_a_summary_that_is_missing_or_cut_is_named(tmp_path, harm):
    host = Host(tmp_path)
    host.run_past_the_cap()
    harm(next(host.folder.glob("*-summary.*")))
    assert any("missing" in message for message in open_run(host.folder).parts[0]().damage)


def test_a_write_that_failed_until_its_segment_was_replaced_is_given_up(tmp_path):
    host = Host(tmp_path)
    host.run_past_the_cap()
    host.train(40)
    host.flush()
    next(host.folder.glob("host-100-*.5.rec")).unlink()
    host.train(1)
    with pytest.raises(FileNotFoundError):
        host.flush()
    host.segment += 1
    host.train(1)
    host.end()
    assert any("dropped" in note for note in unstall.load(host.folder).report().notes)


def test_a_full_host_holds_records_back_until_there_is_room(tmp_path, monkeypatch):
    monkeypatch.setattr(cap, "_LISTING_BUDGET", float("inf"))
    host = Host(tmp_path)
    disk = cap.DiskCap(host.rank.writer, 100_000, is_monitor=True)
    for name, is_written in (("elsewhere-other", True), ("host-other", False)):
        (host.folder / name).write_bytes(bytes(100_000))
        disk.enforce()
        before = host.rank.writer.size
        host.train(1)
        disk.flush()
        assert (host.rank.writer.size > before) == is_written
    (host.folder / "host-other").unlink()
    disk.enforce()
    disk.flush(last=True)
    disk.close()
    assert summary_of(host.folder).steps == 2
