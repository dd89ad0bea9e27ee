"""From sampled stacks to the lines that hold a stretch of lost time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from unstall.analysis.arrays import is_among, ratio
from unstall.store import notes
from unstall.store.columns import Array, Columns
from unstall.store.reader import ProcessLog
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
        self._logs = logs
        self._stacks: dict[int, dict[int, Stack]] = {}
        parts = [log.rows(SAMPLES) for log in logs]
        self.of_other_threads = parts[TRAINER][parts[TRAINER].thread != thread]
        parts[TRAINER] = parts[TRAINER][parts[TRAINER].thread == thread]
        self.samples = Columns.join(part.replace(process=np.full(len(part), n)) for n, part in enumerate(parts))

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
        process = np.broadcast_to(process, start.shape)
        charged = (seconds > 0) & (end > start) & (process >= 0)
        if not charged.any():
            return Profile()
        is_wanted = is_among(self.samples.state, states)
        if stages is not None:
            is_wanted &= is_among(self.samples.stage, stages)
        samples = self.samples[is_wanted]
        if not len(samples):
            return Profile()
        start, end, process = start[charged], end[charged], process[charged]
        # Lay the processes end to end on one axis, so that one search serves them all.
        origin = min(start.min(), samples.time.min())
        span = max(end.max(), samples.time.max()) - origin + 1
        at = samples.time - origin + samples.process * span
        rate = ratio(seconds[charged], end - start)
        opened, opened_rate = _passed(start - origin + process * span, rate, at)
        closed, closed_rate = _passed(end - origin + process * span, rate, at)
        weight = np.where(opened > closed, opened_rate - closed_rate, 0) * samples.weight
        return self.profile(samples, weight, float(seconds[charged].sum()))

    def profile(self, samples: Columns, weight: Array, total: float) -> Profile:
        """`samples` has a process, stack and state; the result adds up to `total`."""
        result, kept = Profile(), weight > 0
        if kept.any():
            is_blocked = samples.state[kept] == ThreadState.BLOCKED
            # One integer a sample, since finding unique rows is many times slower.
            packed = (
                (samples.process[kept].astype(np.int64) << 33)
                | (samples.stack[kept].astype(np.int64) << 1)
                | is_blocked
            )
            keys, group = np.unique(packed, return_inverse=True)
            shares = np.bincount(group, weight[kept]) * (total / weight[kept].sum())
            for key, share in zip(keys.tolist(), shares.tolist(), strict=True):
                stack, blocked = self.stack(key >> 1 & 0xFFFFFFFF, key >> 33), key & 1
                result.add(stack, 0 if blocked else share, share if blocked else 0)
        return result

    def at_calls(self, stacks: Array, seconds: Array, state: int = ThreadState.ON_CPU) -> Profile:
        """For stacks that the trainer's process took on the spot, not by sampling."""
        calls = Columns(process=np.full(len(stacks), TRAINER), stack=stacks, state=np.full(len(stacks), state))
        return self.profile(calls, np.where(stacks > 0, seconds, 0), float(seconds.sum()))


def _passed(edges: Array, rate: Array, at: Array) -> tuple[Array, Array]:
    order = np.argsort(edges)
    count = np.searchsorted(edges[order], at)
    return count, np.append(0, np.cumsum(rate[order]))[count]
