"""Decodes each sample of a dataset once, and reads it from a memory-mapped file from then on."""

from __future__ import annotations

import contextlib
import hashlib
import json
import numbers
import operator
import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from unstall.errors import UnstallError
from unstall.pipeline.arguments import positive_count
from unstall.pipeline.cache_file import CacheFile, LimitReached, cache_path
from unstall.pipeline.sample_codec import UncacheableSample, UnknownClass, decode, encode

_ALWAYS_CHECKED = 16


@dataclass(frozen=True)
class CacheStats:
    samples: int
    """In the dataset."""
    cached: int
    """Stored so far, by any process."""
    disk_bytes: int


class DecodeCache(Dataset[Any]):
    """A map-style dataset that gives `dataset`'s samples, and keeps them in `folder` as they are first read.

    Workers, ranks and later runs that give the same `key` share the cache. Change the key whenever the data or its
    decoding changes. `transform` is applied to each sample after the cache: random augmentation goes there.
    `max_bytes` bounds the folder; samples that do not fit are decoded each time. To catch randomness, a process reads
    its first 16 new samples twice, and then one in `check_every`.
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
        self._identity = hashlib.sha256(json.dumps([type(dataset).__name__, self._samples, key]).encode()).digest()
        self._max_bytes = None if max_bytes is None else int(max_bytes)
        self._check_every = positive_count("check_every", check_every)
        self._open()

    @property
    def path(self) -> Path:
        """The cache's file. Deleting it is safe at any time."""
        return cache_path(self._folder, self._identity)

    def stats(self) -> CacheStats:
        if self._file is None:
            return CacheStats(self._samples, 0, 0)
        return CacheStats(self._samples, self._file.count(), self._file.size())

    def __len__(self) -> int:
        return self._samples

    def __getitem__(self, index: int) -> Any:
        if type(index) is not int or not 0 <= index < self._samples:
            index = self._position(index)
        found = self._file and self._file.find(index)
        try:
            sample = decode(*found) if found else self._decode_and_store(index)
        except UnknownClass:
            sample = self._decode_and_store(index)
        return sample if self.transform is None else self.transform(sample)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_file": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._folder = _make_folder(self._folder)  # This may be another machine.
        self._open()

    def _open(self) -> None:
        self._file: CacheFile | None = None
        self._storing = True
        self._new_samples = 0
        try:
            self._file = CacheFile(self._folder, self._identity, self._samples, self._max_bytes)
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

    def _decode_and_store(self, index: int) -> Any:
        record = encode(self.dataset[index])
        if self._file is not None and self._storing:
            if self._new_samples < _ALWAYS_CHECKED or self._new_samples % self._check_every == 0:
                self._check_repeatable(index, record, self._file)
            self._new_samples += 1
            try:
                self._file.add(index, record)
            except OSError as error:
                self._stop_storing(error)
        # Through the codec even now, so that a sample has the same types in the first epoch as in the rest.
        return decode(record)

    def _check_repeatable(self, index: int, record: memoryview, file: CacheFile) -> None:
        if encode(self.dataset[index]).obj == record.obj:  # Views compare byte by byte.
            return
        self._new_samples = 0
        with contextlib.suppress(OSError):
            file.condemn()  # What was stored unchecked is one frozen draw.
        raise UncacheableSample(
            f"Sample {index} of {type(self.dataset).__name__} differs between two reads, so a cache would repeat one "
            "draw in every epoch. Take the random augmentation out of the dataset and put it after the cache: "
            "DecodeCache(dataset, folder, key=..., transform=augment)."
        )

    def _stop_storing(self, error: OSError) -> None:
        self._storing = False
        if self._file is None or not isinstance(error, LimitReached):
            warnings.warn(
                f"DecodeCache cannot add to {self._folder}: {error.strerror or error}. "
                "Samples that it does not hold are decoded each time.",
                stacklevel=1,
            )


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
