"""Where a loader's data lives, how much is read, and whether the store is slow to answer or has no more to give."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np

from unstall.analysis.host.growth import growth
from unstall.analysis.loaders.loader import Loader
from unstall.analysis.rank import Rank
from unstall.timeline.arrays import count_before, ratio, stretches, take
from unstall.timeline.facts import Blocker
from unstall.timeline.host import ReadTotals
from unstall.timeline.loading import Batches
from unstall.timeline.process import Process
from unstall.timeline.table import Array

MAX_EPOCHS_LISTED = 100
MAX_PROCESSES_READ = 512
# A read with fewer concurrent readers than this share of the usual shows what concurrency costs.
_LESS_CONCURRENCY = 0.75
# And it shows a shared limit if it was this much faster, and faster than all but the odd usual read.
_FASTER = 0.75
_ODD_READS_PERCENT, _CLEARLY = 3, 0.9
_FEWEST_READS = 8
_SMALLEST_BLOCKED_SHARE = 0.25
_FILES, _STREAMS = {"disk", "network", "fuse"}, {"pipe", "process"}
_SMALLEST_STREAM_SHARE = 0.02


@dataclass(frozen=True)
class Place:
    kind: str  # as in facts.Blocker
    mount: str
    share: float  # of the time blocked


@dataclass(frozen=True)
class EpochReads:
    number: int
    read_bytes: float  # from files, through read()
    disk_bytes: float  # fetched from a local disk, and so not from the page cache


@dataclass(frozen=True)
class Storage:
    loader: str
    rank: int
    places: list[Place]
    read_bytes_per_s: float | None  # from files; None where they cannot be told from what else it read
    read_per_byte_delivered: float | None
    opens_per_sample: float | None
    epochs: list[EpochReads]
    limit: str  # "latency", "bandwidth" or "unknown"


@dataclass(frozen=True)
class Saturation:
    concurrency: Array  # for each fetch, the mean number of workers that were blocked while it was
    lanes: float | None  # how many readers the store serves at full speed: infinite if it kept up, None if unknown

    @property
    def limit(self) -> str:
        return "unknown" if self.lanes is None else "latency" if np.isinf(self.lanes) else "bandwidth"


def waits_for_storage(loader: Loader) -> bool:
    fetched = loader.fetched
    return bool(np.nansum(fetched.blocked) > _SMALLEST_BLOCKED_SHARE * (fetched.end - fetched.start).sum())


def storage_of(rank: Rank, loader: Loader) -> Storage:
    fetches, timeline = loader.fetched, rank.timeline
    fetched = {process: fetches[rows] for process, rows in _rows_by_process(fetches.process).items()}
    rows_of_reads, none = _rows_by_process(timeline.reads.process), np.zeros(0, dtype=int)
    reads = {process: timeline.reads[rows_of_reads.get(process, none)] for process in fetched}
    reads = {process: rows.sorted_by(rows.time) for process, rows in reads.items()}
    listed = np.flatnonzero(np.bincount(fetches.epoch))[:MAX_EPOCHS_LISTED]
    epochs = _reads_by_epoch(listed.tolist(), fetched, reads)
    covered = fetches[np.isin(fetches.epoch, listed) & np.isin(fetches.process, list(fetched))]
    is_known = len(covered) and all(len(rows) > 1 for rows in reads.values())
    total = sum(each.read_bytes for each in epochs)
    places, opens = _places(rank, fetched), _opens_per_sample(fetched, reads)
    is_known = is_known and _reads_only_files([timeline.processes[number] for number in fetched], places, opens)
    return Storage(
        loader.name,
        rank.number,
        places,
        total * len(fetches) / len(covered) / rank.loop_s if is_known else None,
        total / float(covered.nbytes.sum()) if is_known and covered.nbytes.sum() else None,
        opens,
        epochs if is_known else [],
        saturation_of(loader).limit,
    )


def _rows_by_process(process: Array) -> dict[int, Array]:
    """Of the first MAX_PROCESSES_READ."""
    order = np.argsort(process, kind="stable")
    firsts, lasts = (rows[:MAX_PROCESSES_READ].tolist() for rows in stretches(process[order]))
    return {int(process[order[first]]): order[first : last + 1] for first, last in zip(firsts, lasts, strict=True)}


def _reads_only_files(processes: list[Process], places: list[Place], opens: float | None) -> bool:
    """The kernel's count of bytes is taken for files' only with a sign of files, and none of anything else."""
    seen, kinds = [note for each in processes for note in each.reads_from], {place.kind for place in places}
    has_files = bool(opens or kinds & _FILES) or any(note.files for note in seen)
    has_streams = any(place.kind in _STREAMS and place.share >= _SMALLEST_STREAM_SHARE for place in places)
    return has_files and not has_streams and not any(note.streams for note in seen)


def _reads_by_epoch(epochs: list[int], fetched: dict[int, Batches], reads: dict[int, ReadTotals]) -> list[EpochReads]:
    """`fetched` and `reads` are by process."""
    totals = {epoch: [0.0, 0.0] for epoch in epochs}
    for process, fetches in fetched.items():
        rows = reads[process]
        for epoch in totals.keys() & set(fetches.epoch[stretches(fetches.epoch)[0]].tolist()):
            own = fetches.epoch == epoch
            start, end = float(fetches.start[own].min()), float(fetches.end[own].max())
            for place, nbytes in enumerate((rows.read, rows.disk_read)):
                totals[epoch][place] += max(0.0, growth(rows.time, nbytes, start, end) or 0)
    return [EpochReads(epoch + 1, *nbytes) for epoch, nbytes in totals.items()]


def share_on_locks(rank: Rank, loader: Loader) -> float | None:
    """Of the time that its fetches were blocked: on a lock or another thread. None if no sample tells."""
    fetches = loader.fetched
    places = _places(rank, {process: fetches[rows] for process, rows in _rows_by_process(fetches.process).items()})
    return sum(place.share for place in places if place.kind == "lock") if places else None


def _places(rank: Rank, fetched: dict[int, Batches]) -> list[Place]:
    counts: Counter[Blocker] = Counter()
    for process, own in fetched.items():
        rows = rank.timeline.blocked[rank.timeline.blocked.process == process]
        during = rows.time <= take(own.end, count_before(own.start, rows.time) - 1, -np.inf)
        counts.update(rank.timeline.blockers[number] for number in rows.blocker[during].tolist() if number)
    return [Place(blocker.kind, blocker.mount, count / counts.total()) for blocker, count in counts.most_common(3)]


def _opens_per_sample(fetched: dict[int, Batches], reads: dict[int, ReadTotals]) -> float | None:
    opens = samples = 0.0
    for process, rows in reads.items():
        rows, own = rows[rows.opens >= 0], fetched[process]
        if len(rows) > 1:
            opens += rows.opens[-1] - rows.opens[0]
            inside = np.minimum(own.end, rows.time[-1]) - np.maximum(own.start, rows.time[0])
            samples += float((own.samples * ratio(inside.clip(min=0), own.end - own.start)).sum())
    return float(opens / samples) if samples >= 1 else None


def saturation_of(loader: Loader) -> Saturation:
    """A saturated store answers faster whenever fewer workers ask: at an epoch's very first read, and at its end."""
    rows = loader.batches
    is_read = (rows.samples > 0) & (rows.blocked > (rows.end - rows.start) / 2)
    if is_read.sum() < _FEWEST_READS:
        return Saturation(np.ones(len(rows)), None)
    concurrency = _concurrency(rows)
    usual = float(np.median(concurrency[is_read]))
    if usual < 1.5:
        return Saturation(concurrency, None)
    order = np.lexsort((rows.start, rows.epoch))
    is_earliest = np.zeros(len(rows), dtype=bool)
    is_earliest[order[np.diff(rows.epoch[order], prepend=-1) > 0]] = True
    tests = (
        (ratio(rows.blocked, rows.samples.astype(float)), is_read & (concurrency <= _LESS_CONCURRENCY * usual)),
        (rows.first, is_read & is_earliest & ~np.isnan(rows.first)),
    )
    shares = []
    for seconds, is_alone in tests:
        concurrent = seconds[is_read & ~is_alone & (rows.seq > 0) & ~np.isnan(seconds)]
        if is_alone.any() and len(concurrent) >= _FEWEST_READS:
            alone = float(np.median(seconds[is_alone]))
            shares.append(
                alone / np.median(concurrent)
                if alone < _CLEARLY * np.percentile(concurrent, _ODD_READS_PERCENT)
                else 1.0
            )
    if not shares:
        return Saturation(concurrency, None)
    return Saturation(concurrency, max(1.0, usual * float(min(shares))) if min(shares) < _FASTER else np.inf)


def _concurrency(rows: Batches) -> Array:
    share = ratio(np.nan_to_num(rows.blocked), rows.end - rows.start)
    edges, changes = np.concatenate([rows.start, rows.end]), np.concatenate([share, -share])
    order = np.argsort(edges, kind="stable")
    so_far = np.append(0, np.cumsum(np.cumsum(changes[order])[:-1] * np.diff(edges[order])))
    before, after = (np.interp(times, edges[order], so_far) for times in (rows.start, rows.end))
    return np.asarray(ratio(after - before, rows.end - rows.start) - share + 1)
