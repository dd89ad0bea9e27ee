"""From sampled stacks to the lines that hold a stretch of lost time."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from unstall.analysis.arrays import chunks, count_before, is_among, order_by, sums_by_key, take
from unstall.store import notes
from unstall.store.columns import Array, Columns, is_constant, is_sorted
from unstall.store.reader import ProcessLog, rows_of
from unstall.store.tables import SAMPLES, ThreadState

TRAINER = 0  # the process's number among a trainer's samples; its workers follow


@dataclass(frozen=True)
class Line:
    file: str
    line: int
    function: str = field(compare=False)  # a comprehension on a line is still that line
    source: str = field(default="", compare=False)
    is_users: bool = False


Stack = tuple[Line, ...]  # innermost first


def where(stack: Stack) -> Line | None:
    """The innermost line of the user's own code; with none, the library's."""
    return next((line for line in stack if line.is_users), stack[0] if stack else None)


@dataclass(frozen=True)
class HotLine:
    where: Line
    lost_s: float
    on_cpu_s: float
    blocked_s: float
    stack: list[Line]  # the heaviest through this line


class Profile:
    """Seconds by stack, on CPU and blocked."""

    def __init__(self, parts: Iterable[Profile] = ()) -> None:
        self.seconds: dict[Stack, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for part in parts:
            for stack, (on_cpu, blocked) in part.seconds.items():
                self.add(stack, on_cpu, blocked)

    def add(self, stack: Stack, on_cpu: float, blocked: float) -> None:
        self.seconds[stack][0] += on_cpu
        self.seconds[stack][1] += blocked

    @property
    def total(self) -> float:
        return sum(map(sum, self.seconds.values()))

    def scaled(self, factor: float) -> Profile:
        result = Profile()
        for stack, (on_cpu, blocked) in self.seconds.items():
            result.add(stack, on_cpu * factor, blocked * factor)
        return result

    def beyond(self, other: Profile) -> Profile:
        """What each line has here more than there."""
        theirs, result = {hot.where: hot.lost_s for hot in other.hottest()}, Profile()
        for hot in self.hottest():
            if (share := 1 - theirs.get(hot.where, 0) / max(hot.lost_s, 1e-12)) > 0:
                result.add(tuple(hot.stack), hot.on_cpu_s * share, hot.blocked_s * share)
        return result

    def hottest(self) -> list[HotLine]:
        by_line: dict[Line, list[Stack]] = defaultdict(list)
        for stack in self.seconds:
            if (line := where(stack)) is not None:
                by_line[line].append(stack)
        lines = []
        for line, stacks in by_line.items():
            on_cpu, blocked = (sum(self.seconds[stack][state] for stack in stacks) for state in (0, 1))
            heaviest = max(stacks, key=lambda stack: sum(self.seconds[stack]))
            lines.append(HotLine(where(heaviest) or line, on_cpu + blocked, on_cpu, blocked, list(heaviest)))
        return sorted(lines, key=lambda hot: -hot.lost_s)


class StackBook:
    """The samples of a trainer's thread and of its workers' fetching threads."""

    def __init__(self, logs: Sequence[ProcessLog], thread: int) -> None:
        self._logs, self._thread = logs, thread
        self._stacks: dict[int, dict[int, Stack]] = {}

    @functools.cached_property
    def samples(self) -> Columns:
        """By process, the trainer's first."""
        return rows_of(self._logs, SAMPLES, self._thread)

    @property
    def own(self) -> Columns:
        return self.samples[: np.searchsorted(self.samples.process, np.int32(TRAINER), side="right")]

    @functools.cached_property
    def of_other_threads(self) -> Columns:
        samples = self._logs[TRAINER].rows(SAMPLES)
        return samples[samples.thread != self._thread]

    def stack(self, number: int, process: int = TRAINER) -> Stack:
        if process not in self._stacks:
            log = self._logs[process]
            lines = {f.id: Line(f.file, f.line, f.function, f.source, f.is_users) for f in log.notes(notes.Frame)}
            self._stacks[process] = {
                stack.id: tuple(lines[frame] for frame in stack.frames if frame in lines)
                for stack in log.notes(notes.Stack)
            }
        return self._stacks[process].get(number, ())

    def spread(
        self,
        start: Array,
        end: Array,
        seconds: Array,
        process: Array | int = TRAINER,
        stages: tuple[int, ...] | None = None,
        states: tuple[int, ...] = (ThreadState.ON_CPU, ThreadState.BLOCKED),
    ) -> Profile:
        """Share out each interval's `seconds` over the samples taken in it. Intervals with none follow the rest."""
        is_trainers = isinstance(process, int) and process == TRAINER
        intervals = Columns(start=start, end=end, seconds=seconds, process=np.broadcast_to(process, start.shape))
        intervals = intervals.where((seconds > 0) & (end > start) & (intervals.process >= 0))
        if not len(intervals) or not len(samples := self.own if is_trainers else self.samples):
            return Profile()
        rates, weights = _Rates(intervals), _Weights()
        for part in (samples[rows] for rows in chunks(len(samples))):
            if not rates.reach(part):
                continue
            is_wanted = is_among(part.state, states)
            part = part.where(is_wanted if stages is None else is_wanted & is_among(part.stage, stages))
            weights.add(part, rates.at(part) * part.weight)
        return self._profile(weights, float(intervals.seconds.sum()))

    def profile(self, samples: Columns, weight: Array, total: float) -> Profile:
        """`samples` has a process, stack and state; the result adds up to `total`."""
        weights = _Weights()
        weights.add(samples, weight)
        return self._profile(weights, total)

    def _profile(self, weights: _Weights, total: float) -> Profile:
        result, whole = Profile(), sum(weights.totals.values())
        for (process, number, is_blocked), weight in sorted(weights.totals.items()):
            share = weight * (total / whole)
            result.add(self.stack(number, process), 0 if is_blocked else share, share if is_blocked else 0)
        return result

    def at_calls(self, stacks: Array, seconds: Array, state: int = ThreadState.ON_CPU) -> Profile:
        """For stacks that the trainer's process took on the spot, not by sampling."""
        calls = Columns(process=np.full(len(stacks), TRAINER), stack=stacks, state=np.full(len(stacks), state))
        return self.profile(calls, np.where(stacks > 0, seconds, 0), float(seconds.sum()))


class _Weights:
    """Totals by process, stack and whether it was blocked."""

    def __init__(self) -> None:
        self.totals: dict[tuple[int, int, int], float] = defaultdict(float)

    def add(self, samples: Columns, weight: Array) -> None:
        kept = np.flatnonzero(weight > 0)
        if not len(kept):
            return
        process, stack = samples.process[kept].astype(np.int64), samples.stack[kept]
        first, stacks = int(process.min()), int(stack.max()) + 1
        keys, sums = sums_by_key(
            ((process - first) * stacks + stack) * 2 + (samples.state[kept] == ThreadState.BLOCKED), weight[kept]
        )
        for key, each in zip(keys.tolist(), sums.tolist(), strict=True):
            self.totals[first + key // 2 // stacks, key // 2 % stacks, key % 2] += each


class _Rates:
    """The seconds that the intervals charge for each second, at any instant of any process."""

    def __init__(self, intervals: Columns) -> None:
        # Lay the processes end to end on one axis, so that one search serves them all.
        self._first, self._last = float(intervals.start.min()) - 1, float(intervals.end.max()) + 1
        if not is_constant(intervals.process):
            intervals = intervals[order_by(intervals.process)]
        rate = intervals.seconds / (intervals.end - intervals.start)
        start, end = (self._on_axis(times, intervals.process) for times in (intervals.start, intervals.end))
        self._start, self._end, self._rate = start, end, rate
        self._are_apart = bool((start[1:] >= end[:-1]).all())
        if not self._are_apart:
            self._edges = [_running_total(edges, rate) for edges in (start, end)]

    def reach(self, samples: Columns) -> bool:
        """False if it is quickly seen that no interval holds any of these, which are in order of process."""
        times = np.array([samples.time.min(), samples.time.max()]).clip(self._first, self._last)
        low, high = self._on_axis(times, samples.process[[0, -1]])
        return not self._are_apart or bool(np.searchsorted(self._end, low) < np.searchsorted(self._start, high))

    def at(self, samples: Columns) -> Array:
        at = self._on_axis(samples.time.clip(self._first, self._last), samples.process)
        if self._are_apart:
            interval = count_before(self._start, at) - 1
            return np.where(at <= take(self._end, interval, -np.inf), self._rate[interval], 0)
        (opened, opened_rate), (closed, closed_rate) = (
            (count := count_before(edges, at), so_far[count]) for edges, so_far in self._edges
        )
        return np.where(opened > closed, opened_rate - closed_rate, 0)

    def _on_axis(self, times: Array, process: Array) -> Array:
        return times if not process.any() else times + process * (self._last - self._first)


def _running_total(edges: Array, rate: Array) -> tuple[Array, Array]:
    order = slice(None) if is_sorted(edges) else np.argsort(edges, kind="stable")
    return edges[order], np.append(0, np.cumsum(rate[order]))
