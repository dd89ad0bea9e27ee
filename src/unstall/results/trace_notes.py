"""What a reader must know about a profiler trace: what is missing from it, and why."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from unstall.analysis.job import Job
from unstall.messages import Message, message
from unstall.timeline.model import Data

# These speak of unstall's own recording.
_NOT_FOR_TRACES = frozenset(
    f"note.{name}" for name in ("untimed", "missing_ranks", "other_loops", "no_monitor", "no_loader", "not_main_thread")
)


def with_trace_notes(job: Job, notes: Iterable[Message]) -> list[Message]:
    if not job.is_traced:
        return list(notes)
    return [*_about_the_trace(job), *(note for note in notes if note.key not in _NOT_FOR_TRACES)]


def _about_the_trace(job: Job) -> Iterator[Message]:
    if not job.is_timed:
        yield message("note.trace_untimed")
    if len(job.ranks) < (world_size := job.ranks[0].world_size):
        yield message("note.trace_missing_ranks", here=len(job.ranks), world_size=world_size)
    if job.others:
        yield message("note.other_traces", traces=len(job.others))
    rank = job.detailed[0]
    if rank.timeline.traced and not rank.timeline.traced.has_step_marks:
        yield message("note.steps_by_update" if rank.updates else "note.one_step")
    if Data.LOADER_CALLS in rank.unknown:
        yield message("note.no_operators")
    devices = [device for rank in job.detailed for device in rank.timeline.devices]
    if seconds := max((float(device.unrecorded.seconds.sum()) for device in devices), default=0):
        yield message("note.unrecorded_device", seconds=seconds)
