"""Everything that is known of one rank's loop, worked out from its timeline."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass

import numpy as np

from unstall.analysis.loaders.calls import batch_times, charged, loaders_within, outermost_calls, places_in_epoch
from unstall.analysis.loaders.loader import Loader, loader_of
from unstall.analysis.loaders.stats import LoaderStats, is_trained_on, stats_of
from unstall.analysis.loop.bounds import loop_bounds
from unstall.analysis.loop.host_time import by_category, host_time_of
from unstall.analysis.loop.idle import Spans, with_lost_time
from unstall.analysis.loop.own_code import SpanSamples, in_their_spans, with_own_code_apart
from unstall.analysis.loop.steps import Steps, steps_of
from unstall.analysis.loop.updates import UpdateTimes, update_times
from unstall.analysis.stacks.profile import SampledStacks
from unstall.timeline.codes import Activity, Category
from unstall.timeline.facts import Placement
from unstall.timeline.host import Monitor
from unstall.timeline.model import CPU, Data, Timeline, Totals
from unstall.timeline.process import Exit, Process
from unstall.timeline.table import Floats

_STEP_ENDS_KEPT = 1000


@dataclass(frozen=True, eq=False)
class RankOverview:
    """The little that is kept of every rank, so that a job of thousands fits in memory."""

    process: Process
    launcher: Process | None  # or whichever monitored its host
    placement: Placement
    device: str
    unknown: frozenset[Data]
    start: float
    end: float
    host_time: Floats  # seconds by category, as is `lost`
    lost: Floats
    has_model: bool
    step_count: int
    eval_steps: int
    eval_busy_s: float  # the time in those that is not lost
    updates: int
    steps_before: int  # of a job that is being followed, whose records were let go
    first_step_ends: Floats
    last_step: tuple[float, float] | None  # when it reached the model, and when it ended
    # If the run reached its cap on disk, the rest of the loop: what came before `start` or, in format 1, after `end`.
    earlier: Totals
    totals: Totals
    loader_stats: list[LoaderStats]
    update_times: UpdateTimes | None  # None in a job of one rank

    @property
    def number(self) -> int:
        return self.placement.rank

    @property
    def world_size(self) -> int:
        return self.placement.world_size

    @property
    def exit(self) -> Exit | None:
        """How the command that started it ended."""
        return self.launcher.exit if self.launcher else None

    @property
    def loop_s(self) -> float:
        return self.end - self.start

    @property
    def loop_began(self) -> float:
        """`start` is where its detail begins, which is later if the run reached its cap on disk."""
        return self.start - self.earlier.seconds

    @property
    def whole(self) -> Totals:
        """Of all of the loop, with the parts of which no detail is left."""
        batches = sum(loader.batches for loader in self.loader_stats)
        counts = self.step_count, self.eval_steps, self.updates, batches
        return self.earlier + Totals(self.loop_s, *counts, self.host_time, self.lost) + self.totals

    @property
    def lost_s(self) -> float:
        return float(self.lost.sum())

    @property
    def own_lost_s(self) -> float:
        """All but its waits for other ranks."""
        return self.lost_s - float(self.lost[Category.peers])

    @property
    def is_timed(self) -> bool:
        """If not, its lost time is zero here, and must be given as unknown."""
        return Data.DEVICE_TIME not in self.unknown

    @property
    def has_queue(self) -> bool:
        """Whether its work went to a device whose progress was followed."""
        return self.is_timed and self.device != CPU.name


@dataclass(frozen=True, eq=False)
class Rank(RankOverview):
    timeline: Timeline
    monitor: Monitor | None
    spans: Spans
    steps: Steps
    loaders: list[Loader]
    in_loaders_s: float  # in its calls to them
    stacks: SampledStacks

    def overview(self) -> RankOverview:
        return RankOverview(**{field.name: getattr(self, field.name) for field in dataclasses.fields(RankOverview)})

    @functools.cached_property
    def lost_to_gil(self) -> Floats:
        rows = np.flatnonzero(self.spans.gil > 0)
        return by_category(self.spans.category[rows], self.spans.gil[rows])

    @functools.cached_property
    def sampled(self) -> SpanSamples:
        """The training thread's samples in the loop."""
        return in_their_spans(self.spans, self.stacks.own)

    def trains_on(self, loader: Loader) -> bool:
        return is_trained_on(loader, self.steps)

    @functools.cached_property
    def data_parallel_group(self) -> int:
        """Ranks that hold different parts of one model must read the same batches, and have different numbers."""
        if self.timeline.data_parallel_group is not None:
            return self.timeline.data_parallel_group
        # With no wrapper to say so, ranks that exchange tensors in most forward passes have split the model by hand.
        activity = self.spans.activity
        exchanges = ((activity[:-1] == Activity.FORWARD) & (activity[1:] == Activity.COLLECTIVE)).sum()
        return self.number if exchanges > len(self.steps) / 2 else 0


def rank_of(timeline: Timeline) -> Rank | None:
    """None if the thread ran no loop."""
    if (loop := loop_bounds(timeline)) is None:
        return None
    sources = loaders_within(timeline, *loop)
    places = [places_in_epoch(source, timeline.known_from) for source in sources]
    outermost = outermost_calls(sources, places, timeline.thread)
    host_time = with_own_code_apart(host_time_of(timeline, loop, outermost[outermost.at_boundary]), timeline)
    spans = with_lost_time(host_time, timeline)
    calls = charged(outermost, spans)
    steps, has_model = steps_of(timeline, spans, batch_times(sources, calls))
    loaders = [
        loader_of(source, places[number], calls[calls.loader == number], steps.time, timeline.known_from)
        for number, source in enumerate(sources)
    ]
    earlier = timeline.earlier or Totals()
    began = loop[0] - earlier.seconds
    monitor = min(timeline.host.monitors, key=lambda each: abs(each.process.started - began), default=None)
    in_loop = timeline.spans[slice(*np.searchsorted(timeline.spans.start, loop))]
    return Rank(
        timeline.process,
        monitor.process if monitor else None,
        timeline.placement,
        timeline.device_info.name,
        timeline.unknown,
        *loop,
        host_time=by_category(spans.category, spans.seconds),
        lost=by_category(spans.category, spans.lost),
        has_model=has_model,
        step_count=len(steps),
        eval_steps=int(steps.is_eval.sum()),
        eval_busy_s=float((steps.seconds - steps.lost)[steps.is_eval].sum()),
        updates=int(np.count_nonzero(in_loop.begins & (in_loop.activity == Activity.UPDATE))),
        steps_before=timeline.steps_before,
        first_step_ends=steps.end[:_STEP_ENDS_KEPT].copy(),
        last_step=(float(steps.time.max()), float(steps.end.max())) if len(steps) else None,
        earlier=earlier,
        totals=timeline.totals or Totals(),
        loader_stats=[stats_of(loader, steps, timeline.processes) for loader in loaders],
        update_times=update_times(spans, steps, loaders) if timeline.placement.world_size > 1 else None,
        timeline=timeline,
        monitor=monitor,
        spans=spans,
        steps=steps,
        loaders=loaders,
        in_loaders_s=float(calls.seconds.sum()),
        stacks=SampledStacks(timeline, timeline.thread),
    )
