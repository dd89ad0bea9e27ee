"""Where a loader's data lives, how much is read, and whether the store is slow to answer or has no more to give."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np

from unstall.analysis.arrays import count_before, order_by, ratio, stretches, take
from unstall.analysis.growth import growth
from unstall.analysis.loaders import Loader
from unstall.analysis.trainer import Trainer
from unstall.store.columns import Array, Columns
from unstall.store.reader import ProcessLog
from unstall.store.tables import BLOCKED_ON, READS
from unstall.timeline import facts

MAX_EPOCHS_LISTED = 100
MAX_PROCESSES_READ = 512
# A read with less company than this share of the usual says something about what company costs.
_LESS_COMPANY = 0.75
# And it shows a shared limit if it was this much faster, and faster than all but the odd usual read.
_FASTER = 0.75
_ODD_READS_PERCENT, _CLEARLY = 3, 0.9
_FEWEST_READS = 8
_SMALLEST_BLOCKED_SHARE = 0.25
_FILES, _STREAMS = {"disk", "network", "fuse"}, {"pipe", "process"}
_SMALLEST_STREAM_SHARE = 0.02
_FETCH_COLUMNS = ("process", "epoch", "start", "end", "samples", "nbytes")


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
class Crowding:
    company: Array  # for each fetch, the mean number of workers that were blocked while it was
    lanes: float | None  # how many readers the store serves at full speed: infinite if it kept up, None if unknown

    @property
    def limit(self) -> str:
        return "unknown" if self.lanes is None else "latency" if np.isinf(self.lanes) else "bandwidth"


def waits_for_storage(loader: Loader) -> bool:
    made = loader.made
    return bool(np.nansum(made.blocked) > _SMALLEST_BLOCKED_SHARE * (made.end - made.start).sum())


def storage_of(trainer: Trainer, loader: Loader) -> Storage:
    fetches = Columns(**{name: getattr(loader.made, name) for name in _FETCH_COLUMNS})
    in_order = fetches[order_by(fetches.process)]
    firsts, lasts = (rows[:MAX_PROCESSES_READ].tolist() for rows in stretches(in_order.process))
    made = {int(in_order.process[first]): in_order[first : last + 1] for first, last in zip(firsts, lasts, strict=True)}
    reads = {process: trainer.logs[process].rows(READS).sorted_by("time") for process in made}
    listed = np.flatnonzero(np.bincount(fetches.epoch))[:MAX_EPOCHS_LISTED]
    epochs = _reads_by_epoch(listed.tolist(), made, reads)
    covered = fetches.where(np.isin(fetches.epoch, listed) & np.isin(fetches.process, list(made)))
    is_known = len(covered) and all(len(rows) > 1 for rows in reads.values())
    total = sum(each.read_bytes for each in epochs)
    places, opens = _places(trainer, made), _opens_per_sample(made, reads)
    is_known = is_known and _reads_only_files([trainer.logs[process] for process in made], places, opens)
    return Storage(
        loader.name,
        trainer.rank,
        places,
        total * len(fetches) / len(covered) / trainer.loop_s if is_known else None,
        total / float(covered.nbytes.sum()) if is_known and covered.nbytes.sum() else None,
        opens,
        epochs if is_known else [],
        crowding_of(loader).limit,
    )


def _reads_only_files(logs: list[ProcessLog], places: list[Place], opens: float | None) -> bool:
    """The kernel's count of bytes is taken for files' only with a sign of files, and none of anything else."""
    seen, kinds = [note for log in logs for note in log.notes(facts.ReadsFrom)], {place.kind for place in places}
    has_files = bool(opens or kinds & _FILES) or any(note.files for note in seen)
    has_streams = any(place.kind in _STREAMS and place.share >= _SMALLEST_STREAM_SHARE for place in places)
    return has_files and not has_streams and not any(note.streams for note in seen)


def _reads_by_epoch(epochs: list[int], made: dict[int, Columns], reads: dict[int, Columns]) -> list[EpochReads]:
    """`made` and `reads` are by process."""
    totals = {epoch: [0.0, 0.0] for epoch in epochs}
    for process, fetches in made.items():
        rows = reads[process]
        for epoch in totals.keys() & set(fetches.epoch[stretches(fetches.epoch)[0]].tolist()):
            own = fetches.epoch == epoch
            start, end = float(fetches.start[own].min()), float(fetches.end[own].max())
            for place, nbytes in enumerate((rows.read, rows.disk_read)):
                totals[epoch][place] += max(0.0, growth(rows.time, nbytes, start, end) or 0)
    return [EpochReads(epoch + 1, *nbytes) for epoch, nbytes in totals.items()]


def _places(trainer: Trainer, made: dict[int, Columns]) -> list[Place]:
    counts: Counter[facts.Blocker] = Counter()
    for process, own in made.items():
        rows, blockers = trainer.logs[process].rows(BLOCKED_ON), trainer.logs[process].notes(facts.Blocker)
        during = rows.time <= take(own.end, count_before(own.start, rows.time) - 1, -np.inf)
        counts.update(blockers[number] for number in rows.blocker[during].tolist() if number < len(blockers))
    return [Place(blocker.kind, blocker.mount, count / counts.total()) for blocker, count in counts.most_common(3)]


def _opens_per_sample(made: dict[int, Columns], reads: dict[int, Columns]) -> float | None:
    opens = samples = 0.0
    for process, rows in reads.items():
        rows, own = rows[rows.opens >= 0], made[process]
        if len(rows) > 1:
            opens += rows.opens[-1] - rows.opens[0]
            inside = np.minimum(own.end, rows.time[-1]) - np.maximum(own.start, rows.time[0])
            samples += float((own.samples * ratio(inside.clip(min=0), own.end - own.start)).sum())
    return float(opens / samples) if samples >= 1 else None


def crowding_of(loader: Loader) -> Crowding:
    """A saturated store answers faster whenever fewer workers ask: at an epoch's very first read, and at its end."""
    rows = loader.batches
    is_read = (rows.samples > 0) & (rows.blocked > (rows.end - rows.start) / 2)
    if is_read.sum() < _FEWEST_READS:
        return Crowding(np.ones(len(rows)), None)
    company = _company(rows)
    usual = float(np.median(company[is_read]))
    if usual < 1.5:
        return Crowding(company, None)
    order = np.lexsort((rows.start, rows.epoch))
    is_earliest = np.zeros(len(rows), dtype=bool)
    is_earliest[order[np.diff(rows.epoch[order], prepend=-1) > 0]] = True
    tests = (
        (ratio(rows.blocked, rows.samples.astype(float)), is_read & (company <= _LESS_COMPANY * usual)),
        (rows.first, is_read & is_earliest & ~np.isnan(rows.first)),
    )
    shares = []
    for seconds, is_alone in tests:
        crowded = seconds[is_read & ~is_alone & (rows.seq > 0) & ~np.isnan(seconds)]
        if is_alone.any() and len(crowded) >= _FEWEST_READS:
            alone = float(np.median(seconds[is_alone]))
            shares.append(
                alone / np.median(crowded) if alone < _CLEARLY * np.percentile(crowded, _ODD_READS_PERCENT) else 1.0
            )
    if not shares:
        return Crowding(company, None)
    return Crowding(company, max(1.0, usual * float(min(shares))) if min(shares) < _FASTER else np.inf)


def _company(rows: Columns) -> Array:
    share = ratio(np.nan_to_num(rows.blocked), rows.end - rows.start)
    edges, changes = np.concatenate([rows.start, rows.end]), np.concatenate([share, -share])
    order = np.argsort(edges, kind="stable")
    so_far = np.append(0, np.cumsum(np.cumsum(changes[order])[:-1] * np.diff(edges[order])))
    before, after = (np.interp(times, edges[order], so_far) for times in (rows.start, rows.end))
    return np.asarray(ratio(after - before, rows.end - rows.start) - share + 1)
