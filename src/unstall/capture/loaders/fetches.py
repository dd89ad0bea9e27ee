"""The fetching of one batch, by a DataLoader's fetcher or by any other iterator."""

from __future__ import annotations

import math
import operator
import sys
from time import monotonic_ns, process_time_ns, thread_time_ns
from typing import Any

from unstall.capture.loaders import batches
from unstall.capture.loaders.detail import MEASURED_FIRST, Detail
from unstall.capture.loaders.sample_files import SLOW_NS, SLOW_TIMES
from unstall.capture.state.track import Track
from unstall.store.tables import BATCHES, PADDING, PROGRAMS, TAGS
from unstall.timeline.codes import UNKNOWN, Outcome, Stage

FINGERPRINTED_BATCHES = MEASURED_FIRST

if sys.platform == "win32":

    def _children_cpu_s() -> float:
        return 0.0

else:
    import resource

    def _children_cpu_s() -> float:
        """Of those that have ended and been waited for."""
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime


class Fetch:
    __slots__ = (
        *("track", "stage", "outer_tags", "stamps", "collate_start", "tail"),
        *("cpu", "process_cpu", "children_cpu_s", "run_queue"),
    )

    def __init__(self, track: Track) -> None:
        self.track = track
        self.stage, track.stage = track.stage, Stage.FETCH
        self.outer_tags, track.tags = track.tags, {}
        self.collate_start = self.tail = 0
        self.run_queue = track.thread.run_queue_ns()
        self.children_cpu_s = _children_cpu_s()
        self.process_cpu = process_time_ns()
        self.cpu = thread_time_ns()
        self.stamps = [monotonic_ns()]  # the start, then the end of each sample

    def sample_count(self, rows: int) -> int:
        return rows

    def index_at(self, position: int) -> int:
        return position

    def identity(self, batch: Any) -> Any:
        """What is equal for batches that hold the same samples."""
        return batch

    def found_slow_sample(self, key: tuple[bool, int, int], position: int, took_ns: float) -> None:
        """It took far longer than the others of its batch."""

    def offer_to(self, detail: Detail, seq: int, took_ns: int, samples: int) -> None:
        """It may stand for the batches that follow, if those can be told, before they are made, to be like it."""

    def end(self, batch: Any, error: BaseException | None, tensor: type) -> None:
        track, stamps, end = self.track, self.stamps, monotonic_ns()
        tags, track.tags, track.stage = track.tags, self.outer_tags, self.stage
        cpu = thread_time_ns() - self.cpu
        helper_cpu = max(0, process_time_ns() - self.process_cpu - cpu)
        run_queue = track.thread.run_queue_ns() - self.run_queue
        epoch = track.epoch
        if epoch is not None:
            key = True, epoch.id, epoch.delivered.get(UNKNOWN, 0)
        else:
            key = False, track.output.generation, track.output.add(batch)
        outcome = Outcome.BATCH if error is None else Outcome.END if isinstance(error, StopIteration) else Outcome.ERROR
        contents = batches.describe(batch, tensor)
        first, slowest, position = _first_and_slowest(stamps)
        is_fingerprinted = key[2] < FINGERPRINTED_BATCHES and error is None
        track.stream.add(
            BATCHES,
            *key,
            *(stamps[0], end, outcome),
            end - self.collate_start if self.collate_start else 0,
            *(cpu, helper_cpu, run_queue, first, self.tail, slowest, self.index_at(position)),
            self.sample_count(contents.rows) if error is None else 0,
            *(contents.tensors, contents.nbytes, contents.tokens, contents.positions),
            batches.fingerprint(self.identity(batch), tensor) if is_fingerprinted else 0,
        )
        if (programs := _children_cpu_s() - self.children_cpu_s) > 0:
            track.stream.add(PROGRAMS, *key, programs * 1e9)
        if contents.tokens < contents.positions:
            track.stream.add(PADDING, *key, contents.needed)
        if slowest > SLOW_NS and slowest * (len(stamps) - 2) >= SLOW_TIMES * (stamps[-1] - stamps[0] - slowest):
            self.found_slow_sample(key, position, slowest)
        if tags:
            self._write_tags(key, tags)
        elif epoch is not None and error is None and contents.tokens == UNKNOWN:
            self.offer_to(epoch.detail, key[2], end - stamps[0], self.sample_count(contents.rows))

    def _write_tags(self, key: tuple[bool, int, int], tags: dict[int, float]) -> None:
        outer = self.outer_tags
        for name, count in tags.copy().items():
            self.track.stream.add(TAGS, *key, name, count)
            if outer is not None:  # this batch is fetched as a part of that one
                outer[name] = outer.get(name, 0) + count


def _first_and_slowest(stamps: list[int]) -> tuple[float, float, int]:
    """The first sample's time, the slowest's, and its place in the batch. Unknown if a batch is read whole."""
    if len(stamps) < 2:
        return math.nan, math.nan, UNKNOWN
    durations = list(map(operator.sub, stamps[1:], stamps))
    slowest = max(durations)
    return durations[0], slowest, durations.index(slowest)
