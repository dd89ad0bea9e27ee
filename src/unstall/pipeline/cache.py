"""Decodes each sample of a dataset once, and reads it from a file from then on."""

from __future__ import annotations

import hashlib
import json
import numbers
import operator
import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset

from unstall.errors import UnstallError
from unstall.pipeline import cache_v1, draws, source_files
from unstall.pipeline.arguments import positive_count
from unstall.pipeline.cache_file import VERSION, CacheFile, Identity, LimitReached
from unstall.pipeline.dataset_state import DatasetState
from unstall.pipeline.sample_codec import LossyImage, UncacheableSample, UnknownClass, decode, decode_at, encode

_NEW_ALWAYS_CHECKED = 16
_HITS_ALWAYS_CHECKED = 4
_MOST_V1_CHECKS = 64
_WITH_SOURCES = b"w"
_ADVICE = (
    "Take the random augmentation out of the dataset and put it after the cache: "
    "DecodeCache(dataset, folder, key=..., transform=augment)."
)


class RandomSampleWarning(UserWarning):
    """Decoding used a random generator, so the sample was not stored."""


@dataclass(frozen=True)
class _Decoded:
    sample: Any
    content: memoryview | None
    """None if no record can hold the sample."""
    sources: dict[str, bytes]
    is_random: bool


@dataclass(frozen=True)
class CacheStats:
    samples: int
    """In the dataset."""
    cached: int
    """Stored so far, by any process."""
    disk_bytes: int


class DecodeCache(Dataset[Any]):
    """A map-style dataset that gives `dataset`'s samples, and keeps them in `folder` as they are first read.

    Workers, ranks and later runs share the cache while `key` and the dataset's arguments, code and files are the same.
    `transform` is applied to each sample after the cache: random augmentation goes there. A sample that uses a random
    generator is never stored. `max_bytes` bounds the folder; samples that do not fit are decoded each time. A process
    checks its first reads against the dataset, and then one in `check_every`, less often as hits keep agreeing.
    """

    def __init__(
        self,
        dataset: Any,
        folder: str | os.PathLike[str],
        key: str,
        *,
        transform: Callable[[Any], Any] | None = None,
        max_bytes: float | None = None,
        check_every: int = 32,
    ) -> None:
        _check_arguments(dataset, key, max_bytes)
        self.dataset = dataset
        self.transform = transform
        self._folder = _make_folder(folder)
        self._samples = len(dataset)
        self._max_bytes = None if max_bytes is None else int(max_bytes)
        self._check_every = positive_count("check_every", check_every)
        self._state = DatasetState(dataset)
        files = source_files.find(self._state.texts, self._folder)
        self._state.texts.clear()
        self._own_identity = self._identity = _identity_of(self._state, files, self._samples, key)
        old = cache_v1.identity_of(type(dataset).__name__, self._samples, key)
        if old.path(self._folder).exists() and not self.path.exists():
            claimed = cache_v1.is_claimed_by(old.path(self._folder), self._own_identity)
            if claimed or (claimed is None and cache_v1.may_be_current(old.path(self._folder), files)):
                self._identity = old
        self._changed_before_copying: list[str] = []
        self._open()

    @property
    def path(self) -> Path:
        """The cache's file. Deleting it is safe at any time."""
        return self._identity.path(self._folder)

    def stats(self) -> CacheStats:
        if self._file is None:
            return CacheStats(self._samples, 0, 0)
        return CacheStats(self._samples, len(self._file.stored()), self._file.size())

    def __len__(self) -> int:
        return self._samples

    def __getitem__(self, index: int) -> Any:
        if type(index) is not int or not 0 <= index < self._samples:
            index = self._position(index)
        sample = self._read(index)
        return sample if self.transform is None else self.transform(sample)

    def __getstate__(self) -> dict[str, Any]:
        changes = self._changed_before_copying or self._state.changes()
        return {**vars(self), "_file": None, "_state": None, "_changed_before_copying": changes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._folder = _make_folder(self._folder)  # This may be another machine.
        self._state = DatasetState(self.dataset, watch_only=True)
        self._open()

    def _open(self) -> None:
        self._file: CacheFile | None = None
        self._storing = True
        self._unproven = self._identity != self._own_identity
        self._new_samples = self._hits = self._check_spacing = self._next_check = 0
        self._said: set[str] = set()
        try:
            self._file = CacheFile(self._folder, self._identity, self._max_bytes)
        except OSError as error:
            self._stop_storing(error)

    def _position(self, index: Any) -> int:
        try:
            position = operator.index(index)
        except TypeError:
            raise UnstallError(f"DecodeCache is indexed by whole numbers, not by {type(index).__name__}.") from None
        if not -self._samples <= position < self._samples:
            raise IndexError(f"index {position} is outside a dataset of {self._samples} samples")
        return position % self._samples

    def _read(self, index: int) -> Any:
        if changes := self._changed_before_copying or self._state.changes():
            self._warn_once(
                f"`{changes[0] or 'dataset'}` has changed since DecodeCache was made, and samples may depend on it, "
                f"so they are decoded each time. If it seeds augmentation: {_ADVICE}"
            )
            return _as_stored(self._decode(index))
        if self._unproven:
            self._prove_version_1()
        if self._file is None or (record := self._file.find(index)) is None:
            return self._decode_and_store(index)
        if (content := _current_content(record)) is None:
            return self._decode_and_store(index, replace=True)
        self._hits += 1
        if self._hits >= self._next_check:
            return self._check_hit(index, content, self._file)
        try:
            return decode(content)
        except UnknownClass:
            return self._decode_and_store(index, replace=True)

    def _decode(self, index: int) -> _Decoded:
        generators, watching = self._state.generator_states(), not self._state.changes()
        noticed = _Randomness()
        with source_files.record_opens() as opened, draws.listen(noticed):
            sample = self.dataset[index]
        if opened.written:
            source_files.note_outputs(opened.written, self._folder)
        if watching:  # What decoding changes is the dataset's own bookkeeping. An epoch may be set by another thread.
            self._state.forget({name for name in self._state.changes() if "epoch" not in name.lower()})
        is_random = noticed.found or generators != self._state.generator_states()
        is_random |= {"get_worker_info", "seed"} <= self._state.names_read  # That seed is new in each epoch.
        try:
            return _Decoded(sample, encode(sample), opened.read, is_random)
        except LossyImage:
            return _Decoded(sample, None, opened.read, is_random)

    def _decode_and_store(self, index: int, replace: bool = False) -> Any:
        decoded = self._decode(index)
        if decoded.is_random:
            self._report_randomness(index, decoded)
        elif self._file is not None and self._storing and decoded.content is not None and not self._state.changes():
            check = self._new_samples < _NEW_ALWAYS_CHECKED or self._new_samples % self._check_every == 0
            if check and not _agree(self._decode(index).content, decoded.content):
                self._refuse(index)
            self._new_samples += 1
            sources: list[Any] = [_WITH_SOURCES, encode(decoded.sources)] if decoded.sources else []
            try:
                self._file.add(index, memoryview(b"".join([*sources, decoded.content])), replace)
            except OSError as error:
                self._stop_storing(error)
        return _as_stored(decoded)

    def _check_hit(self, index: int, content: memoryview, file: CacheFile) -> Any:
        decoded = self._decode(index)
        if decoded.is_random or not _agree(decoded.content, content) or not file.is_sound():
            file.condemn()
            self._warn_once(
                f"{self.path} no longer agrees with {type(self.dataset).__name__}, so DecodeCache has dropped it. "
                "Samples are decoded each time, and the next run fills a new cache."
            )
            self._storing = False
        if self._hits >= _HITS_ALWAYS_CHECKED:  # A check costs a whole decode, so they thin out.
            self._check_spacing = min(2 * self._check_spacing or self._check_every, self._check_every**2)
        self._next_check = self._hits + self._check_spacing
        return _as_stored(decoded)

    def _prove_version_1(self) -> None:
        """Not done on construction, where reading the dataset would open its files before workers fork."""
        trusted = cache_v1.is_claimed_by(self.path, self._own_identity)
        if trusted is None and self._file is not None:
            stored = self._file.stored()
            count = min(len(stored), max(len(stored) // 8, 2), _MOST_V1_CHECKS)
            picked = stored[np.linspace(0, len(stored) - 1, count).astype(int)].tolist()
            records = [(index, record) for index in picked if (record := self._file.find(index)) is not None]
            pairs = ((self._decode(index), _current_content(record)) for index, record in records)
            if trusted := all(not fresh.is_random and _agree(fresh.content, old) for fresh, old in pairs):
                cache_v1.claim(self.path, self._own_identity)
        if not trusted:
            self._identity = self._own_identity
            self._open()
        self._unproven = False

    def _report_randomness(self, index: int, decoded: _Decoded) -> None:
        """If every read differs the cache is of no use, and that is better said at once than hidden in a warning."""
        message = (
            f"{type(self.dataset).__name__} uses a random generator while decoding, so DecodeCache does not store "
            f"those samples. {_ADVICE}"
        )
        if message not in self._said and self._new_samples < _NEW_ALWAYS_CHECKED:
            with draws.undone([torch.default_generator]):
                again = [self._decode(index).content for _ in range(2)]
            if len({bytes(content or b"") for content in (decoded.content, *again)}) == 3:
                self._refuse(index)
        self._warn_once(message, RandomSampleWarning)

    def _refuse(self, index: int) -> None:
        self._new_samples = 0
        if self._file is not None:
            self._file.condemn()  # What was stored unchecked may be one frozen draw.
        raise UncacheableSample(
            f"Sample {index} of {type(self.dataset).__name__} differs between two reads, so a cache would repeat one "
            f"draw in every epoch. {_ADVICE}"
        )

    def _warn_once(self, message: str, category: type[Warning] = UserWarning) -> None:
        if message not in self._said:
            self._said.add(message)
            warnings.warn(message, category, stacklevel=1)

    def _stop_storing(self, error: OSError) -> None:
        self._storing = False
        if self._file is None or not isinstance(error, LimitReached):
            warnings.warn(
                f"DecodeCache cannot add to {self._folder}: {error.strerror or error}. "
                "Samples that it does not hold are decoded each time.",
                stacklevel=1,
            )


class _Randomness:
    """Listens to one decode. A generator that it seeds itself draws the same each time, unless it is a global one."""

    def __init__(self) -> None:
        self.found = False
        self._harmless = [getattr(tempfile._name_sequence, "_rng", None)]  # type: ignore[attr-defined]

    def __call__(self, generator: Any, use: draws.Use) -> None:
        if use is draws.Use.SEED and generator not in (draws.PYTHON_GLOBAL, torch.default_generator):
            self._harmless.append(generator)
        elif generator not in self._harmless:
            self.found = True


def _identity_of(state: DatasetState, files: dict[str, bytes], samples: int, key: str) -> Identity:
    digest = hashlib.sha256(json.dumps([samples, key]).encode() + state.arguments.digest()).digest()
    revision = state.code.copy()
    for path, stamp in files.items():
        revision.update(os.fsencode(path) + stamp)
    return Identity(VERSION, samples, digest, revision.digest()[:8])


def _current_content(record: memoryview) -> memoryview | None:
    """The sample's part of a record, or None if a file that it was made from has changed."""
    if record[0] != _WITH_SOURCES[0]:
        return record
    sources, start = decode_at(record, 1)
    for path, stamp in sources.items():
        if source_files.stamp(path) != stamp:
            return None
    return record[start:]


def _agree(one: memoryview | None, other: memoryview | None) -> bool:
    return one is not None and other is not None and bytes(one) == bytes(other)  # Views compare byte by byte.


def _as_stored(decoded: _Decoded) -> Any:
    """Through the codec even now, so that a sample has the same types in the first epoch as in the rest."""
    return decoded.sample if decoded.content is None else decode(decoded.content)


def _check_arguments(dataset: Any, key: object, max_bytes: object) -> None:
    if sys.platform == "win32":
        raise UnstallError("DecodeCache needs POSIX file locks, which Windows lacks.")
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
        raise UnstallError(
            f"DecodeCache needs a map-style dataset, with __getitem__ and __len__; {type(dataset).__name__} is not one."
        )
    if not isinstance(key, str):
        raise UnstallError(f"key must be a str that names the data and its decoding, such as 'train-v1', not {key!r}.")
    if max_bytes is not None and not (isinstance(max_bytes, numbers.Real) and 1 <= float(max_bytes) < float("inf")):
        raise UnstallError(f"max_bytes must be a positive number of bytes or None, not {max_bytes!r}.")


def _make_folder(folder: str | os.PathLike[str]) -> Path:
    path = Path(folder).expanduser().absolute()
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UnstallError(f"DecodeCache cannot make the folder {path}: {error.strerror}.") from error
    return path
