"""One cache on disk: a header, an index with an entry for each sample, then records in the order they came.

A record is written before its entry, and the entry's checksum covers the sample's number and the record. So whatever
is cut short, by a kill, a full disk or a power cut, reads as absent. The file is never mapped, since a full disk or
a cut would then be a SIGBUS. docs/contributing.md sets out the format.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import shutil
import struct
import sys
import weakref
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

if sys.platform != "win32":
    import fcntl

VERSION = 2
SUFFIX = ".unstall-cache"

_MAGIC = b"UNSTALLC"
_HEADER = struct.Struct("<8sIIQ32s8s")  # magic, version, flags, samples, digest, revision
_FLAGS_AT = 12
_CONDEMNED = 1
_ENTRY = struct.Struct("<QQI4x")  # offset (0 if absent), length, checksum
_INDEX_CHUNK = _ENTRY.size << 20
_LOCK_NAME = ".unstall-lock"
_ZEROS = bytes(1 << 20)
# Checkpoints and logs share the disk.
_LEAVE_FREE_BYTES = 10**9
_LEAVE_FREE_SHARE = 0.1


class NoRoom(OSError):
    """The size limit is reached, or the disk is nearly full."""


class LimitReached(NoRoom):
    pass


@dataclass(frozen=True)
class Identity:
    version: int
    samples: int
    digest: bytes
    """Names the file. Datasets that differ in this keep their caches side by side."""
    revision: bytes = bytes(8)
    """Of the code and the files. A cache of another revision is replaced."""

    def path(self, folder: Path) -> Path:
        return folder / f"v{self.version}-{self.digest[:16].hex()}{SUFFIX}"


class CacheFile:
    """Safe to use from many threads and processes, forked or not."""

    def __init__(self, folder: Path, identity: Identity, max_bytes: int | None) -> None:
        self.path = identity.path(folder)
        self._header = _HEADER.pack(_MAGIC, identity.version, 0, identity.samples, identity.digest, identity.revision)
        self._records_at = _HEADER.size + identity.samples * _ENTRY.size
        self._max_bytes = max_bytes
        self._descriptor = self._open()
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._inode = os.fstat(self._descriptor).st_ino
        self._size = 0
        # Shared with forked workers. Each record's quick sum, once it has passed the slower checksum; then a flag.
        self._shared = memoryview(mmap.mmap(-1, 8 * (identity.samples + 1))).cast("Q")

    def find(self, index: int) -> memoryview | None:
        if self._shared[-1]:
            return None
        try:
            entry = os.pread(self._descriptor, _ENTRY.size, _HEADER.size + index * _ENTRY.size)
            offset, length, checksum = _ENTRY.unpack(entry)
            if offset + length > self._size:
                self._size = self.size()
            if not offset or offset + length > self._size:
                return None
            record = memoryview(os.pread(self._descriptor, length, offset))
        except (OSError, struct.error):
            return None
        quick_sum = _quick_sum(entry, record)
        if quick_sum != self._shared[index]:
            if _checksum(index, record) != checksum:
                return None
            self._shared[index] = quick_sum
        return record

    def add(self, index: int, record: memoryview, replace: bool = False) -> None:
        checksum = _checksum(index, record)
        entry_at = _HEADER.size + index * _ENTRY.size
        with _locked(self.path.parent), self._reopened() as (descriptor, offset):
            if offset < self._records_at:
                raise OSError("its file was cut short")
            if not replace and self.find(index) is not None:
                return
            self._make_room(len(record), own_bytes=offset)
            try:
                _write_all(descriptor, record, offset)
            except OSError:
                os.ftruncate(descriptor, offset)
                raise
            _write_all(descriptor, _ENTRY.pack(offset, len(record), checksum), entry_at)

    def condemn(self) -> None:
        """Nothing more is found in it, and whoever opens it next starts it afresh."""
        self._shared[-1] = True
        with contextlib.suppress(OSError):
            _write_all(self._descriptor, struct.pack("<I", _CONDEMNED), _FLAGS_AT)

    def is_sound(self) -> bool:
        """False once any process has condemned it."""
        with contextlib.suppress(OSError):
            if os.pread(self._descriptor, _HEADER.size, 0) != self._header:
                self._shared[-1] = True
        return not self._shared[-1]

    def stored(self) -> np.ndarray[Any, Any]:
        """The numbers of the samples that have an entry."""
        parts, end = [], self._records_at
        for at in range(_HEADER.size, end, _INDEX_CHUNK):
            size = min(_INDEX_CHUNK, end - at)
            parts.append(np.frombuffer(os.pread(self._descriptor, size, at).ljust(size, b"\0"), "<u8")[::3] > 0)
        return np.flatnonzero(np.concatenate(parts or [np.empty(0, bool)]))

    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    @contextlib.contextmanager
    def _reopened(self) -> Iterator[tuple[int, int]]:
        """A descriptor and the size. NFS shows other hosts' records on opening, and sends ours on closing."""
        descriptor = os.open(self.path, os.O_RDWR)
        try:
            status = os.fstat(descriptor)
            if status.st_ino != self._inode:
                raise OSError("its file was replaced")
            yield descriptor, status.st_size
        finally:
            os.close(descriptor)

    def _open(self) -> int:
        if self.path.exists() and not os.access(self.path, os.W_OK):
            descriptor = self._open_if_sound(os.O_RDONLY)
        else:
            with _locked(self.path.parent):
                descriptor = self._open_if_sound(os.O_RDWR)
                if descriptor is None:
                    self._create()
                    descriptor = self._open_if_sound(os.O_RDWR)
        if descriptor is None:
            raise OSError(f"{self.path} is damaged and cannot be replaced")
        return descriptor

    def _open_if_sound(self, mode: int) -> int | None:
        try:
            descriptor = os.open(self.path, mode)
        except FileNotFoundError:
            return None
        if os.pread(descriptor, _HEADER.size, 0) != self._header or os.fstat(descriptor).st_size < self._records_at:
            os.close(descriptor)
            return None
        fcntl.flock(descriptor, fcntl.LOCK_SH)  # Says "in use" to `_remove_if_idle`.
        return descriptor

    def _create(self) -> None:
        """The header goes last, so a file that was cut short is never taken for a cache."""
        self.path.unlink(missing_ok=True)
        self._make_room(self._records_at, own_bytes=0)
        try:
            with open(self.path, "xb") as file:
                for start in range(0, self._records_at, len(_ZEROS)):
                    file.write(_ZEROS[: self._records_at - start])
                file.seek(0)
                file.write(self._header)
        except OSError:
            self.path.unlink(missing_ok=True)
            raise

    def _make_room(self, needed: int, own_bytes: int) -> None:
        """Under a size limit, caches of other keys that nobody has open go, oldest first."""
        if self._max_bytes is not None:
            others = {path: path.stat() for path in self.path.parent.glob(f"*{SUFFIX}") if path != self.path}
            excess = own_bytes + needed + sum(stat.st_size for stat in others.values()) - self._max_bytes
            for path in sorted(others, key=lambda other: others[other].st_mtime):
                if excess > 0 and _remove_if_idle(path):
                    excess -= others[path].st_size
            if excess > 0:
                raise LimitReached("max_bytes is reached")
        disk = shutil.disk_usage(self.path.parent)
        if disk.free - needed < min(_LEAVE_FREE_BYTES, _LEAVE_FREE_SHARE * disk.total):
            raise NoRoom("the disk is nearly full")


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Opened anew each time, since threads and forks that share a descriptor would share its lock."""
    descriptor = os.open(os.path.join(folder, _LOCK_NAME), os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing is not enough if another thread has forked meanwhile.
    finally:
        os.close(descriptor)


def _remove_if_idle(path: Path) -> bool:
    try:
        with open(path, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()
    except OSError:
        return False
    return True


def _checksum(index: int, record: memoryview) -> int:
    return zlib.crc32(record, zlib.crc32(struct.pack("<QQ", index, len(record))))


def _quick_sum(entry: bytes, record: memoryview) -> int:
    """Ten times as fast as the checksum, and never 0."""
    words = len(record) >> 3
    total = int(np.add.reduce(np.frombuffer(record, np.uint64, words)))
    return (total + zlib.crc32(record[words << 3 :], zlib.crc32(entry))) % (2**64 - 1) + 1


def _write_all(descriptor: int, content: bytes | memoryview, offset: int) -> None:
    view, done = memoryview(content), 0
    while done < len(view):
        done += os.pwrite(descriptor, view[done:], offset + done)
