"""Recordings built by hand, on a clock that only moves when told to. Times are given in milliseconds."""

import contextlib
import itertools
import math
from pathlib import Path

from unstall.analysis.job import analyse
from unstall.results.report import make_report
from unstall.sources.recorded.run import source_of
from unstall.store import format as fmt
from unstall.store import notes, tables
from unstall.store.reader import Recording, parse
from unstall.store.writer import Writer
from unstall.timeline import facts
from unstall.timeline.codes import UNKNOWN, Activity, Outcome, Stage, ThreadState

ORIGIN = 10**12
THREAD = 1
SAMPLE_EVERY_MS = 5


def ns(ms):
    return round(ms * 1e6)


def at(ms):
    return ORIGIN + ns(ms)


class Process:
    def __init__(self, pid, started_ms=0, host="host"):
        self.pid, self.host = pid, host
        self.writer = Writer("", notes.Process(host, pid, 1, 0.0), at(started_ms))
        self.stream = self.writer.stream(THREAD)
        self.ended = True
        self._ids = itertools.count(1)
        self._stacks = {}

    def add(self, table, thread=THREAD, **values):
        """Instants and durations in milliseconds; the columns that are left out are zero."""
        assert set(values) <= set(table.columns)
        convert = {tables.INSTANT: at, tables.DURATION: lambda ms: ms * 1e6, tables.TOTAL: lambda ms: ms * 1e6}
        row = [convert.get(code, lambda value: value)(values.get(name, 0)) for name, code in table.columns.items()]
        self.writer.stream(thread).add(table, *row)

    def stack(self, line):
        """A stack through `line` of the user's train.py, ending in a library. Or that of some `(file, function)`s."""
        if line not in self._stacks and isinstance(line, tuple):
            frames, self._stacks[line] = [next(self._ids) for _ in line], next(self._ids)
            for number, (file, function) in zip(frames, line, strict=True):
                self.writer.note(notes.Frame(number, file, 1, function, "site-packages" not in file))
            self.writer.note(notes.Stack(self._stacks[line], frames))
        if line not in self._stacks:
            library, users, self._stacks[line] = (next(self._ids) for _ in range(3))
            self.writer.note(notes.Frame(library, "/site-packages/library.py", 1, "work", False))
            self.writer.note(notes.Frame(users, "train.py", line, "main", True, f"line_{line}()"))
            self.writer.note(notes.Stack(self._stacks[line], [library, users]))
        return self._stacks[line]

    def sample(self, start, end, line, state=ThreadState.BLOCKED, stage=Stage.NONE, thread=THREAD):
        count = math.ceil((end - start) / SAMPLE_EVERY_MS) if line else 0
        for number in range(count):
            weight = (end - start) / count
            time = start + (number + 0.999) * weight
            self.add(tables.SAMPLES, thread, time=time, weight=weight, stack=self.stack(line), state=state, stage=stage)

    def data(self):
        return fmt.file_header(self.writer.origin) + self.writer.drain(last=self.ended)


class Rank(Process):
    def __init__(self, pid=100, **options):
        super().__init__(pid, **options)
        self.now = 1000.0
        self.activity = Activity.OTHER
        self.others = []
        self._epochs = itertools.count()
        self._seq = {}

    def spend(self, ms, line=None, state=ThreadState.BLOCKED, stage=Stage.NONE):
        self.sample(self.now, self.now + ms, line, state, stage)
        self.now += ms

    @contextlib.contextmanager
    def inside(self, activity):
        outer, self.activity = self.activity, activity
        self.stream.marks.append(ns(self.now) << fmt.MARK_SHIFT | fmt.BEGINS | activity)
        yield
        self.activity = outer
        self.stream.marks.append(ns(self.now) << fmt.MARK_SHIFT | outer)

    def do(self, activity, ms, line=None):
        with self.inside(activity):
            if line:
                self.add(tables.CALLS, time=self.now, activity=activity, stack=self.stack(line))
            self.spend(ms, line)

    def begin_step(self, evaluating=False):
        self.add(tables.STEPS, time=self.now, evaluating=evaluating)

    def step(self, ms=10):
        self.begin_step()
        self.do(Activity.FORWARD, ms * 0.4)
        self.do(Activity.BACKWARD, ms * 0.5)
        self.do(Activity.UPDATE, ms * 0.1)

    def collect(self, ms, line=None, forced=False):
        stack = self.stack(line) if line else 0
        self.add(tables.COLLECTIONS, 0, start=self.now, end=self.now + ms, generation=2, forced=forced, stack=stack)
        self.now += ms

    def iterate(self, loader=0, ms=0.01, **row):
        epoch, start = next(self._epochs), self.now
        self.do(Activity.ITER, ms)
        self.add(tables.EPOCHS, id=epoch, loader=loader, start=start, end=self.now, **row)
        return epoch

    @contextlib.contextmanager
    def in_next(self, epoch, worker=UNKNOWN, outcome=Outcome.BATCH, **row):
        """Yields the row, so that it can be completed."""
        start = self.now
        row.update(worker=worker, outcome=outcome)
        with self.inside(Activity.NEXT):
            yield row
        seq = self._seq[epoch, row["worker"]] = self._seq.get((epoch, row["worker"]), -1) + 1
        self.add(tables.NEXT_CALLS, epoch=epoch, start=start, end=self.now, seq=seq, **row)

    def next_batch(self, epoch, ms=0.01, line=None, **row):
        with self.in_next(epoch, **row):
            self.spend(ms, line, stage=Stage.FETCH)

    def loader(self, name="Rows", number=0, **settings):
        self.writer.note(facts.LoaderSettings(number, name, stack=self.stack(1), batch_size=8, **settings))


def recording(*ranks):
    processes = [process for rank in ranks for process in (rank, *rank.others)]
    return Recording(Path("run"), [parse(process.data(), str(process.pid)) for process in processes])


def save(folder, *ranks):
    folder.mkdir(parents=True)
    for process in (process for rank in ranks for process in (rank, *rank.others)):
        (folder / f"{process.host}-{process.pid}-0{fmt.SUFFIX}").write_bytes(process.data())
    return folder


def job_of(*ranks):
    return analyse(source_of(recording(*ranks)))


def report_of(*ranks):
    return make_report(job_of(*ranks))
