"""A whole job: an overview of every rank, and any rank in full on request."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from unstall.analysis.earlier import aligned
from unstall.analysis.parallel import run_all
from unstall.analysis.rank import Rank, RankOverview, rank_of
from unstall.analysis.ranks.intervals import SyncIntervals, intervals_of
from unstall.errors import UnstallError
from unstall.timeline.facts import Launch, Placement
from unstall.timeline.model import Source, Timeline
from unstall.timeline.process import Process

T = TypeVar("T")
RANKS_IN_DETAIL = 16
# A larger source is read in parallel, and its ranks are read again whenever their detail is needed.
LARGEST_HELD_BYTES = 64 << 20


class NothingRecorded(UnstallError):
    pass


@dataclass(frozen=True, eq=False)
class Job:
    source: Source
    processes: list[Process]
    damage: list[str]
    ranks: list[RankOverview]  # in order
    others: list[RankOverview]  # further loops: earlier attempts, other scripts of the command, helper processes
    _places: Mapping[RankOverview, tuple[int, int]]  # its part of the source, and its timeline in that
    trains_apart: bool = False  # its ranks are processes with no rank of their own, as under Hogwild

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def loop_s(self) -> float:
        return sum(rank.loop_s for rank in self.ranks) / len(self.ranks)

    @property
    def launch(self) -> Launch | None:
        return next((process.launch for process in self.processes if process.launch), None)

    @functools.cached_property
    def is_timed(self) -> bool:
        """If not, when the device was idle is unknown, and so is all that follows from lost time."""
        return all(rank.is_timed for rank in self.ranks)

    @property
    def is_traced(self) -> bool:
        """Whether it is read from profiler traces, and not from a recording."""
        return self.detailed[0].timeline.traced is not None

    @functools.cached_property
    def intervals(self) -> SyncIntervals:
        return intervals_of(self.ranks)

    @functools.cached_property
    def detailed(self) -> list[Rank]:
        """The ranks that most keep the others waiting. A report gives their lines, loaders, devices and hosts."""
        worst = sorted(self.ranks, key=lambda rank: rank.lost_s - 2 * rank.own_lost_s)[:RANKS_IN_DETAIL]
        worst = worst[: self.source.most_in_detail]
        return sorted(self.each(worst), key=lambda rank: rank.number)

    @functools.cached_property
    def lead(self) -> Rank:
        """The first rank with the most steps."""
        return self.in_full(max(self.ranks, key=lambda rank: rank.earlier.steps + rank.step_count))

    def row_of(self, rank: RankOverview) -> int:
        """Its place in `ranks`."""
        return self._rows[rank.number]

    @functools.cached_property
    def _rows(self) -> dict[int, int]:
        return {rank.number: row for row, rank in enumerate(self.ranks)}

    def in_full(self, rank: RankOverview) -> Rank:
        return next(self.each([rank]))

    def each(self, ranks: Sequence[RankOverview] | None = None) -> Iterator[Rank]:
        """In full, one at a time, since those of a large job do not all fit in memory."""
        held = {rank.number: rank for rank in vars(self).get("detailed", ())}
        read = functools.lru_cache(maxsize=1)(lambda number: self.source.parts[number]())
        for rank in self.ranks if ranks is None else ranks:
            if isinstance(found := held.get(rank.number, rank), Rank):
                yield found
                continue
            number, place = self._places[rank]
            if fresh := set(read(number).damage) - set(self.damage):
                raise UnstallError(f"{min(fresh)} The run must stay in place while it is being read.")
            again = rank_of(read(number).timelines[place]())
            if again is None or again.start != rank.start:
                raise UnstallError(f"The oldest records of {self.name} were compacted while it was read: try again.")
            yield again

    def map(self, function: Callable[[Rank], T], ranks: Sequence[RankOverview] | None = None) -> list[T]:
        """Its result for each rank. Those that must be read again are taken in parallel, so it should be small."""
        ranks = self.ranks if ranks is None else ranks
        held = {rank.number: rank for rank in (*ranks, *vars(self).get("detailed", ())) if isinstance(rank, Rank)}
        by_part = defaultdict(list)
        for rank in ranks:
            if rank.number not in held:
                by_part[self._places[rank][0]].append(rank)

        def of_part(own: list[RankOverview]) -> dict[int, T]:
            return {rank.number: function(rank) for rank in self.each(own)}

        parts = run_all([functools.partial(of_part, own) for own in by_part.values()])
        done = {number: result for part in parts for number, result in part.items()}
        return [done[rank.number] if rank.number in done else function(held[rank.number]) for rank in ranks]


def analyse(source: Source) -> Job:
    job = _job_of(source)
    if job.others and not job.is_traced and len(processes := _training_side_by_side(job)) > 1:
        return replace(_job_of(_as_ranks(source, processes)), trains_apart=True)
    return _job_of(later) if (later := aligned(source, job.ranks)) else job


def _training_side_by_side(job: Job) -> list[tuple[str, int]]:
    """The host and pid of each process with no rank that trains mostly while the chosen one does."""
    chosen = job.ranks[0]
    return sorted(
        (each.process.host, each.process.pid)
        for each in (chosen, *job.others)
        if each.placement == Placement(0, 1, chosen.placement.attempt) == chosen.placement
        and each.process.host == chosen.process.host
        and _trains(each)
        and min(each.end, chosen.end) - max(each.start, chosen.start) > each.loop_s / 2
    )


def _as_ranks(source: Source, processes: list[tuple[str, int]]) -> Source:
    def numbered(timeline: Timeline) -> Timeline:
        if (own := (timeline.process.host, timeline.process.pid)) not in processes:
            return timeline
        placement = replace(timeline.placement, rank=processes.index(own), world_size=len(processes))
        return replace(timeline, placement=placement)

    return source.with_each(numbered)


def _job_of(source: Source) -> Job:
    is_large = source.size > LARGEST_HELD_BYTES
    tasks = [functools.partial(_read_part, source, number, is_large) for number in range(len(source.parts))]
    parts = run_all(tasks) if is_large else [task() for task in tasks]
    processes = [process for part in parts for process in part.processes]
    damage = [message for part in parts for message in part.damage]
    places = {rank: (number, place) for number, part in enumerate(parts) for place, rank in part.ranks.items()}
    found = sorted(places, key=_importance, reverse=True)
    if not found:
        raise NothingRecorded(damage[0] if damage else _why_nothing(source.name, processes))
    by_number: dict[int, RankOverview] = {}
    for rank in found:
        if (rank.world_size, rank.placement.attempt) == (found[0].world_size, found[0].placement.attempt):
            by_number.setdefault(rank.number, rank)
    others = [rank for rank in found if by_number.get(rank.number) is not rank]
    return Job(source, processes, damage, [by_number[number] for number in sorted(by_number)], others, places)


@dataclass(frozen=True)
class _ReadPart:
    processes: Sequence[Process]
    damage: Sequence[str]
    ranks: dict[int, RankOverview]  # by their timelines' places


def _read_part(source: Source, number: int, is_large: bool) -> _ReadPart:
    part = source.parts[number]()
    is_held = not is_large or (len(source.parts) == 1 and len(part.timelines) <= 2 * RANKS_IN_DETAIL)
    read = _ReadPart(part.processes, part.damage, {})
    timelines: Iterable[Timeline] = (build() for build in part.timelines)
    if is_held:
        timelines = list(timelines)
        del part  # the records that they were built from are a third of the memory
    for place, timeline in enumerate(timelines):
        if (rank := rank_of(timeline)) is not None:
            read.ranks[place] = rank if is_held else rank.overview()
    return read


def _importance(rank: RankOverview) -> tuple[bool, bool, float]:
    return _trains(rank), rank.has_model, rank.whole.seconds


def _trains(rank: RankOverview) -> bool:
    return rank.has_model and rank.whole.eval_steps < rank.whole.steps


def _why_nothing(name: str, processes: list[Process]) -> str:
    launchers = [process for process in processes if process.launch]
    exits = [process.exit.code for process in launchers if process.exit]
    if launchers and not exits:
        return f"{name} holds no step or batch yet: try again once the job has begun to train."
    if any(exits):
        return "The command ended before it trained or loaded any data: fix what stopped it, and record it again."
    return (
        "Nothing trained and nothing loaded data: record code that calls a PyTorch model or iterates a DataLoader, "
        "in a Python started without -I, -E or -S."
    )
