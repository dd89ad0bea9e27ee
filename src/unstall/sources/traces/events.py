"""One file's events as columns."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from unstall.sources.traces import names
from unstall.sources.traces.files import NotATrace
from unstall.sources.traces.parser import Event, Parser
from unstall.timeline.stacks import Line
from unstall.timeline.table import Array, Floats, Integers, Intervals
from unstall.timeline.traced import CallKind
from unstall.wording import counted

# A time of zero is a fault of the profiler's, unless the trace's clock began there.
_CLOCK_BEGAN_WITHIN_US = 1e6
_LATEST_US = 1e17


@dataclass(frozen=True, eq=False)
class Events(Intervals):
    """Those that have a duration, in the order of the file. Instants are seconds since the first."""

    label: Array  # its row of `Trace.meanings`, `names` and `lines`
    lane: Array
    correlation: Integers  # ties device work to the call that launched it
    nbytes: Floats


@dataclass(frozen=True)
class Lane:
    """A thread of the host, or a stream of a device."""

    rank: int | str
    pid: int | str
    tid: int | str
    device: int | str
    stream: int | str


@dataclass(frozen=True, eq=False)
class Trace:
    events: Events
    lanes: list[Lane]
    meanings: names.Meanings
    lines: list[Line]
    names: list[str]
    header: dict[str, Any]
    began: float  # in Unix time
    is_cut: bool
    damage: list[str]

    def roles(self, events: Events) -> Array:
        return self.meanings.role[events.label]


def read_trace(name: str, pieces: Iterable[bytes]) -> Trace:
    parser, columns = Parser(name), _Columns(name)
    for batch in parser.batches(pieces):
        columns.add(batch)
    events, origin, untimed = columns.events()
    if not len(events):
        problem = (
            "is cut before its first event" if parser.is_cut else "has no operator, annotation or kernel of torch's"
        )
        raise NotATrace(f"{name} {problem}: name a trace that torch.profiler wrote while the job ran.")
    damage = [f"{name} is cut short, so this covers only what comes before the cut."] * parser.is_cut
    if unreadable := parser.unreadable + untimed:
        damage.append(f"{name} has {counted(unreadable, 'event')} that could not be read, which this leaves out.")
    labels, base = list(columns.labels), parser.header.get("baseTimeNanoseconds")
    return Trace(
        events,
        [Lane(*key) for key in columns.lanes],
        names.meanings_of(labels),
        [names.line_of(*label) for label in labels],
        [names.shown(name) for _, name in labels],
        parser.header,
        origin / 1e6 + (base / 1e9 if isinstance(base, int) and 0 < base < 1 << 63 else 0),
        parser.is_cut,
        damage,
    )


class _Columns:
    def __init__(self, file: str) -> None:
        self.labels: dict[tuple[int, str], int] = defaultdict(itertools.count().__next__)
        self.lanes: dict[tuple[int | str, ...], int] = defaultdict(itertools.count().__next__)
        self._file = file
        self._label = functools.lru_cache(maxsize=1 << 16)(self._label_of)
        self._parts: list[list[Array]] = [[] for _ in range(6)]

    def _label_of(self, category: str, name: str) -> int:
        if found := names.OTHER_DEVICE.match(category.lower()):
            raise NotATrace(
                f"{self._file} is a trace of another kind of device ({found[1]}): unstall reads those of CUDA, ROCm "
                "and the CPU. Profile with ProfilerActivity.CPU alone for the host's view."
            )
        role = names.CATEGORIES.get(category.lower())
        return -1 if role is None else self.labels[role, names.plain_name(role, name)]

    def add(self, batch: list[Event]) -> None:
        batch, label, lanes = [each for each in batch if each.ph == "X"], self._label, self.lanes
        # The oldest traces have no categories.
        labels = [label(each.cat or ("cpu_op" if each.pid == "CPU functions" else ""), each.name) for each in batch]
        if -1 in labels:
            batch = [each for each, label in zip(batch, labels, strict=True) if label >= 0]
            labels = [label for label in labels if label >= 0]
        arguments = [each.args for each in batch]
        columns: tuple[Array, ...] = (
            np.array([each.ts for each in batch], float),
            np.array([each.dur for each in batch], float),
            np.array(labels, np.int32),
            np.array([lanes[(a := e.args).rank, e.pid, e.tid, a.device, a.stream] for e in batch], np.int32),
            np.array([each.correlation if 0 < each.correlation < 1 << 63 else -1 for each in arguments], np.int64),
            np.array([each.bytes if 0 < each.bytes < 1 << 48 else 0 for each in arguments], float),
        )
        for parts, column in zip(self._parts, columns, strict=True):
            parts.append(column)

    def events(self) -> tuple[Events, float, int]:
        """With the time of the first in microseconds, and the number that had no usable time."""
        time, duration, *rest = (np.concatenate(self._parts.pop(0)) for _ in range(len(self._parts)))
        is_timed = (np.abs(time) < _LATEST_US) & (duration >= 0) & (duration < _LATEST_US)
        if np.any(time > 0) and time[time > 0].min() > _CLOCK_BEGAN_WITHIN_US:
            is_timed &= time > 0
        events = Events(time, duration, *rest)[is_timed]
        origin = float(events.start.min()) if len(events) else 0.0
        # In whole nanoseconds first, so that two events which end together still do.
        start = np.rint((events.start - origin) * 1000)
        end = start + np.rint(events.end * 1000)
        return events.replace(start=start / 1e9, end=end / 1e9), origin, len(time) - len(events)


def is_runtime(roles: Array) -> Array:
    return np.asarray((roles >= int(CallKind.LAUNCH)) & (roles <= int(CallKind.RUNTIME)))


def is_work(roles: Array) -> Array:
    return np.asarray(roles >= int(names.Role.KERNEL))
