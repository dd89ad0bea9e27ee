"""What the data is, from two plain passes, and whether a mode delivers the same."""

from __future__ import annotations

import collections
import functools
import itertools
import time
from dataclasses import dataclass, field

from unstall import wording
from unstall.experiments.bench.results import Data
from unstall.experiments.bench.source import Source
from unstall.experiments.harness.batches import size_in_bytes
from unstall.experiments.harness.fingerprint import Fingerprint, differing_parts, digest, fingerprint

Verdict = tuple[bool | None, str | None]
"""Whether the data is the same, and a note if that is not simply so."""

# Two workers that each give every sample leave half of them distinct.
_DISTINCT_SHARE = 0.75


@dataclass
class _Pass:
    prints: list[Fingerprint] = field(default_factory=list)
    samples: int = 0
    nbytes: int = 0
    fetch_s: float = 0.0
    cut_short: bool = False


class Reference:
    def __init__(self, source: Source) -> None:
        first, second = _read(source), _read(source)
        self._source = source
        self._prints = second.prints
        self._random_parts = differing_parts(first.prints, second.prints)
        self._steady_length = len(first.prints) == len(second.prints)
        batches = len(first.prints)
        full_batches = source.full_batches if first.cut_short else batches
        self.data = Data(
            name=source.name,
            map_style=source.plan is not None,
            batches=batches,
            samples=first.samples,
            cut_short=first.cut_short,
            full_batches=full_batches,
            full_bytes=first.nbytes * full_batches // batches if full_batches and batches else None,
            repeatable=self._steady_length and not self._random_parts,
            first_pass_slowdown=first.fetch_s / second.fetch_s if second.fetch_s else None,
        )
        self.epoch_bytes = first.nbytes

    def compare(self, prints: list[Fingerprint]) -> Verdict:
        """Parts that differ between two plain passes are random, and cannot be held against a mode."""
        if self._steady_length and len(prints) != len(self._prints):
            return False, f"{wording.counted(len(prints), 'batch', 'batches')} in place of {len(self._prints):,}"
        if wrong := differing_parts(self._prints, prints) - self._random_parts:
            return False, f"{min(wrong)} differs from a plain pass"
        if self._random_parts:
            return None, f"{min(self._random_parts)} is random, so only the rest was compared"
        return True, None

    def compare_shards(self, workers: int) -> Verdict:
        """Workers split an iterable dataset as it sees fit, so batches differ, and only the samples can be compared."""
        expected, found = self._one_workers_samples, self._sample_digests(workers)
        duplicates = False, "workers repeat each other's samples: shard the dataset by get_worker_info()"
        if len(found) < _DISTINCT_SHARE * len(expected) and found.total() >= expected.total():
            return duplicates
        if expected.total() > self._sample_limit:
            return None, "only part of an epoch was read, so it was checked for repeated samples alone"
        if found.total() != expected.total():
            return duplicates if found.total() > expected.total() else (False, "workers lose samples")
        if found == expected:
            return True, None
        if self._sample_digests(1) != expected:
            return None, "samples are random, so only their number was compared"
        return False, "workers give other samples than one process does"

    @functools.cached_property
    def _one_workers_samples(self) -> collections.Counter[str]:
        return self._sample_digests(1)

    @property
    def _sample_limit(self) -> int:
        return self._source.limit * int(self._source.loader.batch_size or 1)

    def _sample_digests(self, workers: int) -> collections.Counter[str]:
        loader = self._source.rebuild(
            workers, batch_size=None, drop_last=False, collate_fn=digest, persistent_workers=False
        )
        return collections.Counter(itertools.islice(loader, self._sample_limit + 1))


def _read(source: Source) -> _Pass:
    seen = _Pass()
    if source.plan is not None:
        seen.cut_short = len(source.plan) == source.limit and source.full_batches != source.limit
    asked = time.perf_counter()
    for position, batch in enumerate(source.lazy(source.limit + 1)):
        if position == source.limit:
            seen.cut_short = True
            break
        if position:  # The first batch pays for imports and lazy set-up.
            seen.fetch_s += time.perf_counter() - asked
        seen.prints.append(fingerprint(batch))
        seen.samples += source.count_samples(position, batch)
        seen.nbytes += size_in_bytes(batch)
        asked = time.perf_counter()
    return seen
