"""From sampled stacks to the lines that hold a stretch of lost time."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from unstall.analysis.arrays import chunks, is_among
from unstall.analysis.sample_weights import Rates, Weights
from unstall.store import notes
from unstall.store.columns import Array, Columns
from unstall.store.reader import ProcessLog, rows_of
from unstall.store.tables import SAMPLES
from unstall.timeline.codes import ThreadState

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
        rates, weights = Rates(intervals), Weights()
        for part in (samples[rows] for rows in chunks(len(samples))):
            if not rates.reach(part):
                continue
            is_wanted = is_among(part.state, states)
            part = part.where(is_wanted if stages is None else is_wanted & is_among(part.stage, stages))
            weights.add(part, rates.at(part) * part.weight)
        return self._profile(weights, float(intervals.seconds.sum()))

    def profile(self, samples: Columns, weight: Array, total: float) -> Profile:
        """`samples` has a process, stack and state; the result adds up to `total`."""
        weights = Weights()
        weights.add(samples, weight)
        return self._profile(weights, total)

    def _profile(self, weights: Weights, total: float) -> Profile:
        result, whole = Profile(), sum(weights.totals.values())
        for (process, number, is_blocked), weight in sorted(weights.totals.items()):
            share = weight * (total / whole)
            result.add(self.stack(number, process), 0 if is_blocked else share, share if is_blocked else 0)
        return result

    def at_calls(self, stacks: Array, seconds: Array, state: int = ThreadState.ON_CPU) -> Profile:
        """For stacks that the trainer's process took on the spot, not by sampling."""
        calls = Columns(process=np.full(len(stacks), TRAINER), stack=stacks, state=np.full(len(stacks), state))
        return self.profile(calls, np.where(stacks > 0, seconds, 0), float(seconds.sum()))
