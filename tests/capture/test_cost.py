"""What is done to keep recording cheap, and the report's account of its cost."""

import collections
import gc
import itertools
import sys
import threading
import time
import weakref

import pytest
import torch
from support.models import Model, batches, sgd, train
from support.recordings import Rank, report_of
from torch.utils.data import DataLoader, Dataset

import unstall
from unstall.capture import recorder, switch
from unstall.capture.hooking import guard
from unstall.capture.hooks.profiling import memory
from unstall.capture.hooks.training import forward
from unstall.capture.loaders import calls, detail
from unstall.capture.loaders.detail import Detail
from unstall.capture.sampling import sampler
from unstall.capture.state import journal, track
from unstall.report.documents.run import run_document
from unstall.report.renderers.terminal import to_text
from unstall.store import writer
from unstall.store.tables import BATCHES, HOOK_TIMES, NEXT_CALLS, STEPS
from unstall.store.writer import Writer
from unstall.timeline.codes import Outcome

SLOW, TAGGED, SAMPLES = 100, 50, 251


class Rows(Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        if index == TAGGED:
            unstall.tag("rare")
        if index == SLOW:
            time.sleep(0.2)
        return torch.ones(2)


@pytest.fixture(autouse=True)
def as_on_an_idle_machine(monkeypatch):
    monkeypatch.setattr(detail, "QUICK_NS", 10**9)
    for module in (detail, calls):
        monkeypatch.setattr(module, "SLOW_CALL_NS", 150_000_000)
    monkeypatch.setattr(recorder, "CHECKED_STEPS", 1)
    monkeypatch.setattr(recorder, "CHECK_EVERY_NS", 10**12)


def stepping(loader):
    model = torch.nn.Linear(1, 1)
    for batch in loader:
        yield batch
        model(torch.ones(1)).sum().backward()


def test_quick_batches_that_were_not_taken_apart_are_all_accounted_for(recorded):
    model = torch.nn.Linear(2, 2)
    with recorded() as run:
        for batch in DataLoader(Rows(), 2):
            model(batch).sum().backward()
    measured, (loader,) = run.log.rows(BATCHES).seq.tolist(), run.rank.loaders
    assert TAGGED // 2 not in measured
    assert SLOW // 2 not in measured
    assert measured[-70:] == list(range(56, 126))  # all, after the slow one
    assert (loader.delivered.batch >= 0).all()
    assert run.summary.loaders[0].samples == SAMPLES
    assert loader.fetched.blocked[loader.fetched.seq == SLOW // 2] >= 0.19
    assert [tag.name for tag in run.summary.loaders[0].tags] == ["rare"]
    assert 0 < run.summary.own_cost.step_us < run.summary.loop_s * 1e6


def a_varied_loop():
    model, teacher, loss = Model(), Model().eval(), torch.nn.MSELoss()
    optimizer = sgd(model)
    for _ in range(2):
        for number, x in enumerate(batches(100)):
            optimizer.zero_grad()
            loss(model(x), teacher(x) if number % 7 == 0 else x).backward()
            if number % 5 == 0:
                optimizer.step(lambda x=x: loss(model(x), x).backward())
            elif number % 5 > 1:
                optimizer.step()
            if number % 11 == 0:
                x.requires_grad_().sum().backward()
        with torch.no_grad():
            for x in batches(30):
                loss(model(x), x)


def test_steps_leave_the_same_record_whether_or_not_they_are_checked(recorded, monkeypatch):
    def record_of(check_every_ns):
        monkeypatch.setattr(recorder, "CHECK_EVERY_NS", check_every_ns)
        with recorded() as run:
            a_varied_loop()
            totals = unstall.snapshot()
        log, report, host_time = run.log, run.summary, run.summary.ledger
        assert (report.train_steps, report.eval_steps, report.pulls, report.updates) == (200, 60, 260, 160)
        measured = totals.loader_s, totals.backward_s, totals.optimizer_s
        reported = host_time["input"] + host_time["epoch_boundary"], host_time["backward"], host_time["optimizer"]
        assert measured == pytest.approx(reported, abs=host_time["gc"] + 2e-3)
        marks, nexts = log.marks(threading.get_native_id()), log.rows(NEXT_CALLS)
        columns = marks.activity, marks.begins, nexts.seq, nexts.outcome, log.rows(STEPS).evaluating
        return [column.tolist() for column in columns]

    monkeypatch.setattr(memory, "INTERVAL_NS", 10**12)
    assert record_of(10**12) == record_of(0)


def test_what_is_asked_for_each_step_is_done_on_quick_ones_too(recorded):
    with recorded(memory=True) as run:
        train(batches(150))
    assert run.summary.devices[0].memory.steps_measured == 150


def test_a_sampler_that_is_slow_once_among_quick_batches_is_timed(recorded):
    def indices():
        for index in range(40):
            time.sleep(0.2) if index == 30 else None
            yield [index]

    with recorded() as run:
        list(stepping(DataLoader(range(40), batch_sampler=indices())))
    assert 29 not in run.log.rows(BATCHES).seq
    assert run.log.rows(NEXT_CALLS).sampler[30] >= 0.19
    assert run.summary.lines["input"][0].where.function == "indices"


def test_a_fetcher_may_be_called_by_keyword(recorded):
    with recorded():
        next(iterator := iter(DataLoader(range(4), 2)))
        assert iterator._dataset_fetcher.fetch(possibly_batched_index=[2, 3]).tolist() == [2, 3]


def test_an_error_in_a_quick_batch_reaches_the_script_and_keeps_nothing_alive(recorded):
    with recorded() as run:
        iterator, seen = iter(DataLoader({n: n for n in range(41) if n != 30}, 1)), []
        with pytest.raises(KeyError):
            seen += map(int, stepping(iterator))
        seen += map(int, stepping(iterator))
        gc.disable()
        left = weakref.ref(iterator)
        del iterator
        gc.enable()
        assert left() is None
    assert (seen, run.summary.pulls) == ([n for n in range(40) if n != 30], 39)
    assert run.log.rows(NEXT_CALLS).outcome[[30, 40]].tolist() == [Outcome.ERROR, Outcome.END]


@pytest.mark.parametrize("marks", [20, 21], ids=["before", "after"])
@pytest.mark.parametrize("module", [guard, forward, calls], ids=lambda module: module.__name__)
def test_a_failure_in_making_a_mark_is_kept_from_the_job(tmp_path, monkeypatch, capfd, module, marks):
    def weights():
        torch.manual_seed(0)
        train(batches(60), model := Model())
        return [parameter.tolist() for parameter in model.parameters()]

    class Marks(list):
        def extend(self, mark):
            if sys._getframe(1).f_code.co_filename == module.__file__ and next(made_so_far) == marks:
                raise MemoryError
            super().extend(mark)

    def with_failing_marks(*arguments):
        made = journal.Journal(*arguments)
        made.marks = Marks()
        return made

    made_so_far, without = itertools.count(), weights()
    monkeypatch.setattr(track, "Journal", with_failing_marks)
    with unstall.record(tmp_path / "run") as run:
        assert weights() == without
    assert capfd.readouterr().err.count("hook failed") == 1
    assert any("hook failed" in note for note in run.report().notes)


@pytest.mark.parametrize(
    ("batch_ms", "samples", "has_stock_collate", "skips"),
    [(0.1, 8, False, True), (5, 1024, True, True), (5, 1024, False, False), (5, 8, True, False)],
)
def test_which_batches_are_quick(monkeypatch, batch_ms, samples, has_stock_collate, skips):
    monkeypatch.undo()
    watch = Detail()
    watch.measured(detail.MEASURED_FIRST, int(batch_ms * 1e6), samples, has_stock_collate)
    assert bool(watch.may_skip) == skips


@pytest.mark.parametrize(("wall_ms", "cpu_ms", "goes_on"), [(6, 6, True), (7, 5, False), (15, 15, False)])
def test_large_batches_are_skipped_only_while_they_are_on_cpu_and_no_longer(monkeypatch, wall_ms, cpu_ms, goes_on):
    monkeypatch.undo()
    watch = Detail()
    watch.measured(20, 5_000_000, 1024, has_stock_collate=True)
    watch.call_ended(21, wall_ms * 10**6, cpu_ms * 10**6)
    assert bool(watch.may_skip) == goes_on


def test_marks_stay_within_their_buffer_while_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "CHECK_EVERY_NS", 1_000_000)  # the buffer is looked at only this often
    monkeypatch.setattr(journal, "LONGEST", 100)
    monkeypatch.setattr(writer, "BUFFER_MARKS", 500)
    monkeypatch.setattr(Writer, "flush", lambda *_, **__: None)
    with unstall.record(tmp_path / "run"):
        train(batches(150))
        own = switch.manual.recorder.track()
    unpacked = len(own.journal.marks) // 2
    assert (len(own.stream.marks), unpacked < 500) == (500, True)
    assert 500 + unpacked + own.stream.dropped == 150 * 10 + 4


def test_looks_grow_rarer_with_age_but_each_doubling_of_it_gets_hundreds():
    age, looks = 0.0, collections.Counter()
    while age < 4096:
        age += sampler.mean_pause_s(age)
        looks[int(age).bit_length()] += 1
    assert looks[0] >= 99  # the first second
    assert min(looks[bits] for bits in range(3, 13)) > 250
    assert looks[12] <= 2048 * 10 + 1


def test_the_report_states_its_own_cost():
    rank = Rank()
    for took in (0.1, 0.2, 9):
        rank.step(10)
        rank.add(HOOK_TIMES, time=rank.now, took=took)
    report = report_of(rank)
    assert (report.own_cost.step_us, report.own_cost.loop_share) == pytest.approx((200, 0.02))
    assert "200 µs a step, 2.0% of the loop" in to_text(run_document(report))
