"""From sampled stacks to the lines that hold a stretch of time."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from unstall.timeline.arrays import count_before, is_among
from unstall.timeline.codes import ThreadState
from unstall.timeline.model import MAIN, Timeline
from unstall.timeline.stacks import NO_STACK, Line, Stack, StackSamples, where
from unstall.timeline.table import Array, Floats, is_sorted

RUNNING_OR_BLOCKED = (ThreadState.ON_CPU, ThreadState.BLOCKED)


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
        self.seconds: dict[Stack, tuple[float, float]] = {}
        for part in parts:
            for stack, (on_cpu, blocked) in part.seconds.items():
                self.add(stack, on_cpu, blocked)

    def add(self, stack: Stack, on_cpu: float, blocked: float) -> None:
        before = self.seconds.get(stack, (0.0, 0.0))
        self.seconds[stack] = before[0] + on_cpu, before[1] + blocked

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


class SampledStacks:
    """The samples of one thread of the training process, and of its workers' fetching threads."""

    def __init__(self, timeline: Timeline, thread: int) -> None:
        self._timeline, self._thread = timeline, thread

    @functools.cached_property
    def samples(self) -> StackSamples:
        """By process, the training process's first."""
        samples = self._timeline.samples
        return samples[(samples.process != MAIN) | (samples.thread == self._thread)]

    @functools.cached_property
    def own(self) -> StackSamples:
        return self.samples[: np.searchsorted(self.samples.process, MAIN, side="right")]

    @property
    def of_other_threads(self) -> StackSamples:
        samples = self._timeline.samples
        return samples[(samples.process == MAIN) & (samples.thread != self._thread)]

    def stack(self, number: int) -> Stack:
        return self._timeline.stacks[number]

    def spread(
        self,
        start: Array,
        end: Array,
        seconds: Array,
        process: Array | None = None,
        stages: tuple[int, ...] | None = None,
        states: tuple[int, ...] = RUNNING_OR_BLOCKED,
    ) -> Profile:
        """Shares out each interval's `seconds` over the samples taken in it. Intervals with none follow the rest.

        With no `process`, the intervals are the thread's own.
        """
        process = np.full(len(start), MAIN) if process is None else process
        rows = np.flatnonzero((seconds > 0) & (end > start) & (process >= 0))
        if not len(rows):
            return Profile()
        samples, (at, first, length) = self._in_order
        is_wanted = is_among(samples.state, states) & (stages is None or is_among(samples.stage, stages))
        if not is_wanted.any():
            return Profile()
        start, end, seconds, offset = start[rows], end[rows], seconds[rows], process[rows] * length
        firsts, lasts = (
            count_before(at, each.clip(first, first + length - 1) + offset, or_at=True) for each in (start, end)
        )
        rates = _covering(firsts, lasts, seconds / (end - start), len(at))
        is_wanted &= _covering(firsts, lasts, None, len(at)) > 0  # rounding leaves a little between the intervals
        return self.profile(samples, rates * samples.weight * is_wanted, float(seconds.sum()))

    @functools.cached_property
    def _in_order(self) -> tuple[StackSamples, tuple[Floats, float, float]]:
        """The samples on one axis, on which the processes are laid end to end so that one search serves them all."""
        samples = self.samples
        first, last = (float(samples.time.min()) - 1, float(samples.time.max())) if len(samples) else (0.0, 0.0)
        length = last - first + 2
        at = samples.time + samples.process * length
        return samples.sorted_by(at), (at if is_sorted(at) else np.sort(at), first, length)

    def profile(self, samples: StackSamples, weight: Array, total: float) -> Profile:
        """The result adds up to `total`."""
        cell = 2 * samples.stack + (samples.state == ThreadState.BLOCKED)
        sums = np.bincount(cell, np.fmax(weight, 0), 2 * len(self._timeline.stacks)).reshape(-1, 2)
        result, whole = Profile(), sums.sum()
        for number in np.flatnonzero(sums.any(axis=1)).tolist():
            result.add(self.stack(number), *(sums[number] * (total / whole)).tolist())
        return result

    def at_calls(self, stacks: Array, seconds: Array, state: int = ThreadState.ON_CPU) -> Profile:
        """For stacks that were taken on the spot, not by sampling."""
        calls = StackSamples.of(stack=stacks, state=np.full(len(stacks), state))
        return self.profile(calls, np.where(stacks != NO_STACK, seconds, 0), float(seconds.sum()))


def _covering(firsts: Array, lasts: Array, values: Array | None, count: int) -> Array:
    """For each of `count` rows, the sum of the `values` of the ranges that hold it; with None, their number."""
    changes = np.bincount(firsts, values, count + 1)
    changes -= np.bincount(lasts, values, count + 1)
    return np.cumsum(changes, out=changes)[:-1]
