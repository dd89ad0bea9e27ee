"""Finds and checks the blocks of a file, a chunk at a time."""

from __future__ import annotations

import functools
import itertools
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from unstall.errors import UnstallError
from unstall.store import format as fmt
from unstall.store import tables
from unstall.store.columns import Array

CHUNK_BYTES = 1 << 20
_HEADER, _CHECKSUM = fmt.BLOCK_HEADER.size, fmt.CHECKSUM.size
_LENGTH = struct.Struct(f"<{_HEADER - 4}xI")
_KIND_AND_THREAD = np.dtype([("kind", "<u2"), ("thread", "<u4")])
# Bytes that are followed by their CRC-32, with these bits flipped, have a CRC-32 of 0, as no bytes at all do.
_TO_ZERO = np.uint32(0x6DD90A9D)


class Damage(Exception):
    pass


@dataclass(frozen=True, eq=False)
class Chunk:
    path: str
    offset: int
    length: int


@dataclass(frozen=True, eq=False, slots=True)
class LeftOnDisk:
    """Payloads that were checked, and are read again whenever they are needed. Files are only ever appended to."""

    chunk: Chunk
    spans: Array
    size: int

    def __len__(self) -> int:
        return self.size

    def __bytes__(self) -> bytes:
        return joined(_read(self.chunk), self.spans)


Piece = bytes | LeftOnDisk  # whole rows of one table and thread


@functools.lru_cache(maxsize=8)  # the tables of one process are asked for one after the other
def _read(chunk: Chunk) -> bytes:
    try:
        with open(chunk.path, "rb") as file:
            file.seek(chunk.offset)
            data = file.read(chunk.length)
    except OSError as error:
        raise UnstallError(f"{chunk.path} can no longer be read ({error.strerror}): keep it in place.") from None
    if len(data) < chunk.length:
        raise UnstallError(f"{chunk.path} was cut short while it was being read: try again.")
    return data


def joined(data: bytes | bytearray, spans: Array) -> bytes:
    """`spans` has the starts of the parts, and their ends."""
    view = memoryview(data)
    return b"".join([view[start:end] for start, end in zip(*spans.tolist(), strict=True)])


class Blocks:
    """The whole and sound blocks at the start of some bytes. A long run has millions, so numpy handles them.

    It overwrites their checksums.
    """

    def __init__(self, data: bytearray) -> None:
        self.data = data
        self.damage: str | None = None
        self._bounds = self._walk()
        headers = _at_every_byte(data, _KIND_AND_THREAD)[self._bounds[:-1]]
        self._kinds, self._lengths = headers["kind"], np.diff(self._bounds) - (_HEADER + _CHECKSUM)
        self._streams = self._kinds.astype(np.int64) << 32 | headers["thread"]
        self._row_sizes = _row_sizes()[self._kinds]
        self._check_sums()
        uneven = (self._lengths % np.maximum(self._row_sizes, 1)).nonzero()[0]
        if len(uneven):
            self.end_before(uneven[0], "a block does not hold whole rows")

    @property
    def length(self) -> int:
        return int(self._bounds[-1])

    def end_before(self, block: int, damage: str) -> None:
        if block < len(self._bounds) - 1:
            self._bounds, self.damage = self._bounds[: block + 1], damage

    def landmarks(self) -> Iterator[tuple[int, int, int, bytes | None]]:
        """Number, kind, thread and payload of each block without rows; with no payload, each table's first block."""
        count = len(self._bounds) - 1
        firsts = [int(blocks[0]) for blocks in self._by_stream()]
        for block in sorted(firsts + (self._row_sizes[:count] == 0).nonzero()[0].tolist()):
            start, end = self._bounds[block] + _HEADER, self._bounds[block + 1] - _CHECKSUM
            kind, thread = divmod(int(self._streams[block]), 1 << 32)
            yield block, kind, thread, None if self._row_sizes[block] else bytes(self.data[start:end])

    def rows(self) -> Iterator[tuple[int, int, Array]]:
        """Each kind and thread that has rows, with the spans of its payloads."""
        spans = np.array([self._bounds[:-1] + _HEADER, self._bounds[1:] - _CHECKSUM], dtype=np.uint32)
        for blocks in self._by_stream():
            kind, thread = divmod(int(self._streams[blocks[0]]), 1 << 32)
            yield kind, thread, spans[:, blocks]

    def _by_stream(self) -> list[Array]:
        blocks = (self._row_sizes * self._lengths)[: len(self._bounds) - 1].nonzero()[0]
        blocks = blocks[self._streams[blocks].argsort(kind="stable")]
        streams = self._streams[blocks]
        firsts = ((streams[1:] != streams[:-1]).nonzero()[0] + 1).tolist()
        return [blocks[a:b] for a, b in zip([0, *firsts], [*firsts, len(blocks)], strict=True) if b > a]

    def _walk(self) -> Array:
        data, length_at, frame = self.data, _LENGTH.unpack_from, _HEADER + _CHECKSUM
        bounds, offset, last = [0], 0, len(data) - _HEADER
        while offset <= last:
            (length,) = length_at(data, offset)
            if length > fmt.MAX_PAYLOAD:
                self.damage = f"a block claims {length} bytes, past the limit of {fmt.MAX_PAYLOAD}"
                break
            offset += length + frame
            bounds.append(offset)
        return np.array(bounds[:-1] if offset > len(data) else bounds)

    def _check_sums(self) -> None:
        """One pass checks them all, since each sound block then leaves the CRC where it began."""
        _at_every_byte(self.data, np.dtype("<u4"))[self._bounds[1:] - _CHECKSUM] ^= _TO_ZERO
        chained = memoryview(self.data)[: self.length]
        if zlib.crc32(chained):
            spans = enumerate(itertools.pairwise(self._bounds.tolist()))
            first = next(block for block, (start, end) in spans if zlib.crc32(chained[start:end]))
            self.end_before(first, "a checksum does not match")


def _at_every_byte(data: bytearray, dtype: np.dtype[Any]) -> Array:
    return np.ndarray(max(0, len(data) - dtype.itemsize + 1), dtype, data, strides=(1,))


@functools.cache
def _row_sizes() -> Array:
    """By kind; 0 for a block that holds no rows, or whose table a later release added."""
    sizes = np.zeros(1 << 16, dtype=np.int64)
    sizes[[fmt.MARKS, *tables.TABLES]] = [fmt.MARK_SIZE, *(table.row_size for table in tables.TABLES.values())]
    return sizes
