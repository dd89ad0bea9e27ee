"""Everything known about one training thread."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

from unstall.analysis.arrays import count_before, sum_by
from unstall.analysis.ledger import Bucket, time_by_bucket
from unstall.analysis.loaders import Loader
from unstall.analysis.stacks import StackBook
from unstall.analysis.tallies import Tally, is_trained_on
from unstall.analysis.thinned import Thinned, thinned_after
from unstall.store import notes
from unstall.store.columns import Array, Columns
from unstall.store.reader import ProcessLog
from unstall.timeline import facts
from unstall.timeline.codes import Activity


@dataclass(frozen=True, eq=False)
class Trainer:
    log: ProcessLog
    thread: int
    start: float
    end: float
    timeline: Columns  # start, end, activity, bucket, lost, gil, backlog
    steps: Columns  # time, start, end, is_eval, has_backward, lost, is_probed, profiling
    in_loaders_s: float  # in its calls to them
    updates: int
    has_model: bool
    tallies: list[Tally]  # one for each loader
    get_loaders: Callable[[], list[Loader]]
    stacks: StackBook
    logs: list[ProcessLog]  # its own, then its workers'

    @property
    def loop_s(self) -> float:
        return self.end - self.start

    @functools.cached_property
    def loaders(self) -> list[Loader]:
        """In a large job they are read again and kept, so what concerns every rank goes by `tallies`."""
        return self.get_loaders()

    @functools.cached_property
    def thinned(self) -> Thinned:
        """What came after `end`, if the run reached its cap on disk."""
        return thinned_after(self.log, self.thread, self.end, self.has_model)

    @functools.cached_property
    def ledger(self) -> Array:
        """Seconds by bucket, as is `lost`."""
        return time_by_bucket(self.timeline)

    @functools.cached_property
    def lost(self) -> Array:
        return sum_by(self.timeline.bucket, self.timeline.lost, len(Bucket))

    @functools.cached_property
    def lost_to_gil(self) -> Array:
        return sum_by(self.timeline.bucket, self.timeline.gil, len(Bucket))

    @property
    def lost_s(self) -> float:
        return float(self.lost.sum())

    @property
    def own_lost_s(self) -> float:
        """All but its waits for other ranks."""
        return self.lost_s - float(self.lost[Bucket.peers])

    @functools.cached_property
    def sampled(self) -> Columns:
        """The training thread's samples in the loop, each with the `segment` of the timeline that it fell in."""
        samples = self.stacks.own
        samples = samples.where((samples.time > self.start) & (samples.time <= self.end))
        return samples.replace(segment=count_before(self.timeline.start, samples.time) - 1)

    def trains_on(self, loader: Loader) -> bool:
        return is_trained_on(loader, self.steps)

    @property
    def attempt(self) -> int:
        note = self.log.last(facts.Placement)
        return note.attempt if note else 0

    @property
    def is_in_group(self) -> bool:
        return any(note.in_group for note in self.log.notes(facts.Placement))

    @property
    def rank(self) -> int:
        note = self.log.last(facts.Placement)
        return note.rank if note else 0

    @property
    def world_size(self) -> int:
        note = self.log.last(facts.Placement)
        return note.world_size if note else 1

    @functools.cached_property
    def data_parallel_group(self) -> int:
        """Ranks that hold different parts of one model must read the same batches, and have different numbers."""
        if note := self.log.last(notes.DataParallelGroup):
            return note.number
        # With no wrapper to say so, ranks that exchange tensors in most forward passes have split the model by hand.
        activity = self.timeline.activity
        exchanges = ((activity[:-1] == Activity.FORWARD) & (activity[1:] == Activity.COLLECTIVE)).sum()
        return self.rank if exchanges > len(self.steps) / 2 else 0

    @property
    def device(self) -> str:
        note = self.log.last(facts.DeviceInfo)
        return note.name if note else "cpu"

    @property
    def is_timed(self) -> bool:
        """If not, its timeline holds no lost time, which must be given as unknown and never as zero."""
        note = self.log.last(facts.DeviceInfo)
        return note is None or note.is_timed

    @property
    def has_queue(self) -> bool:
        """Whether its work went to a device whose progress was followed."""
        return self.is_timed and self.device != "cpu"
