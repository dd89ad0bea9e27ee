"""Runs the causes in order, and keeps what they leave."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from unstall.analysis.job import Job
from unstall.analysis.loop.host_time import spans_in
from unstall.analysis.rank import Rank
from unstall.diagnosis.attribution import Attribution
from unstall.diagnosis.context import LoaderContext, RankContext
from unstall.diagnosis.frameworks import for_frameworks
from unstall.diagnosis.merging import RankAttribution, merged, ranks_to_diagnose, with_hosts
from unstall.diagnosis.registry import CAUSES, Cause
from unstall.diagnosis.remainder import Portion, Remainder
from unstall.simulation.model import Replay
from unstall.timeline.codes import LOADER_CATEGORIES
from unstall.timeline.table import Floats


@dataclass(frozen=True)
class Attributed:
    attributions: list[Attribution]  # to the whole job, the costliest first
    unattributed: dict[int, Floats]  # for each rank that was diagnosed, the lost seconds that are left by category


def attribute(job: Job, causes: Sequence[Cause[Any]] = CAUSES) -> Attributed:
    if not job.is_timed:
        return Attributed([], {})
    diagnosed = ranks_to_diagnose(job)
    results = job.map(lambda rank: _RankRunner(job, rank).run(causes), diagnosed)
    found = merged(job, [each for own, _ in results for each in own], diagnosed)
    unknown = {data for rank in job.ranks for data in rank.unknown}
    for cause in causes:
        if cause.context is Job and unknown.isdisjoint(cause.needs):
            found += cause.find(job)
    return Attributed(
        sorted((with_hosts(job, each) for each in found), key=lambda each: -each.lost_s),
        {rank.number: left for rank, (_, left) in zip(diagnosed, results, strict=True)},
    )


class _RankRunner:
    def __init__(self, job: Job, rank: Rank) -> None:
        self._job, self._rank = job, rank
        self._seconds = rank.spans.lost.copy()
        read_only = self._seconds.view()
        read_only.flags.writeable = False
        self._context = RankContext(rank, Remainder(rank.spans, read_only))
        self._loaders: list[LoaderContext] | None = None

    def run(self, causes: Sequence[Cause[Any]]) -> tuple[list[RankAttribution], Floats]:
        found: list[RankAttribution] = []
        for cause in causes:
            if self._rank.unknown.isdisjoint(cause.needs):
                for context in self._contexts(cause):
                    for attribution in cause.find(context):
                        found += self._settle(attribution, context)
        return found, self._context.remainder.by_category()

    def _contexts(self, cause: Cause[Any]) -> Iterator[RankContext]:
        if cause.context is RankContext:
            yield self._context
        elif cause.context is LoaderContext:
            if self._loaders is None:
                self._loaders = self._replay_loaders()
            yield from (each for each in self._loaders if cause.beyond_waits or each.is_worth_saying(each.left_s))

    def _replay_loaders(self) -> list[LoaderContext]:
        rank, remainder = self._rank, self._context.remainder
        total = sum(loader.lost_s for loader in rank.loaders)
        if not self._context.is_worth_saying(total):
            return []
        replay, share = Replay(rank), min(1, remainder.total(*LOADER_CATEGORIES) / total)
        contexts = [
            LoaderContext(rank, remainder, replay, number, replay.recorded, costs.loader.lost_s * share, share)
            for number, costs in enumerate(replay.costs)
        ]
        # Loaders that are late together hide each other, and the saving shows with the last: let that be the worst.
        return sorted(contexts, key=lambda context: context.left_s)

    def _settle(self, attribution: Attribution, context: RankContext) -> Iterator[RankAttribution]:
        job, portion = self._job, attribution.portion
        spread_s = attribution.lost_s - portion.spans.total
        if isinstance(context, LoaderContext) and self._loaders and portion.scenario:
            # In place, so that the loaders that this cause has yet to see have this fix too.
            self._loaders[:] = (
                dataclasses.replace(
                    each, fixed=portion.scenario, left_s=each.left_s - spread_s * (each.number == context.number)
                )
                for each in self._loaders
            )
        if attribution.lost_s <= 0:
            return
        row, decisive_share = job.row_of(self._rank), 1.0
        if len(job.ranks) == 1:
            self._subtract(portion, spread_s)
        else:
            taken = job.intervals.of_spans(self._rank, self._seconds)
            self._subtract(portion, spread_s)
            taken = taken - job.intervals.of_spans(self._rank, self._seconds)
            if not portion.spans and not portion.categories:  # needless work, which is spread as all work is
                taken = job.intervals.busy[row]
            decisive_share = float(taken[job.intervals.last == row].sum() / max(taken.sum(), 1e-12))
        small = dataclasses.replace(attribution, portion=Portion())
        yield RankAttribution(row, for_frameworks(small, self._rank), decisive_share)

    def _subtract(self, portion: Portion, spread_s: float) -> None:
        """In place, since a long run has millions of spans."""
        seconds, spans = self._seconds, portion.spans
        seconds[spans.span] = (seconds[spans.span] - spans.lost).clip(min=0)
        if portion.categories and (there := self._context.remainder.total(*portion.categories)) > 0:
            seconds[spans_in(self._rank.spans, *portion.categories)] *= max(0.0, 1 - spread_s / there)
