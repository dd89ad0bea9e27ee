"""Finds and checks the blocks of a file, a chunk at a time."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from unstall.errors import UnstallError
from unstall.store import format as fmt
from unstall.store import tables
from unstall.store.columns import Array

CHUNK_BYTES = 1 << 20
_FRAME = fmt.BLOCK_HEADER.size + fmt.CHECKSUM.size
_STREAM_AND_LENGTH = struct.Struct("<6sI")  # a block's header, with its kind and thread as one key
# The CRC-32 of any bytes that are followed by their own.
_SOUND = 0x2144DF1C


class Damage(Exception):
    pass


@dataclass(frozen=True, eq=False, slots=True)
class LeftOnDisk:
    """Payloads that were checked, and are read again whenever they are needed. Files are only ever appended to."""

    path: str
    offset: int
    spans: Array  # the start and the end of each payload, from `offset`
    size: int

    def __len__(self) -> int:
        return self.size

    def __bytes__(self) -> bytes:
        try:
            with open(self.path, "rb", buffering=0) as file:
                file.seek(self.offset)
                payloads = joined(file.read(int(self.spans[-1])), self.spans.tolist())
        except OSError as error:
            raise UnstallError(f"{self.path} can no longer be read ({error.strerror}): keep it in place.") from None
        if len(payloads) != self.size:
            raise UnstallError(f"{self.path} was cut short while it was being read: try again.")
        return payloads


Piece = bytes | LeftOnDisk  # whole rows of one table and thread


def joined(data: bytes, spans: list[int]) -> bytes:
    view, edges = memoryview(data), iter(spans)
    return b"".join([view[start:end] for start, end in zip(edges, edges, strict=True)])


def left_on_disk(path: str, offset: int, spans: list[int]) -> LeftOnDisk:
    return LeftOnDisk(path, offset, np.array(spans, dtype=np.uint32), sum(spans[1::2]) - sum(spans[::2]))


class Scan:
    """The whole and sound blocks at the start of `data`.

    `take(kind, payload)` is given those that hold no rows, and `admit(kind, thread)` the first that holds rows
    of each kind and thread. Either may raise Damage.
    """

    def __init__(self, data: bytes, take: Callable[[int, bytes], None], admit: Callable[[int, int], None]) -> None:
        self.spans: dict[tuple[int, int], list[int]] = {}  # by kind and thread, each payload's start and end
        self.damage: str | None = None
        # A long run has millions of blocks, so this loop does the least that it can for each.
        view, size, header, checksum = memoryview(data), len(data), fmt.BLOCK_HEADER.size, fmt.CHECKSUM.size
        unpack, crc32, most = _STREAM_AND_LENGTH.unpack_from, zlib.crc32, fmt.MAX_PAYLOAD
        streams: dict[bytes, tuple[int, list[int]]] = {}
        offset = 0
        try:
            while offset + header <= size:
                key, length = unpack(data, offset)
                if length > most:
                    raise Damage(f"a block claims {length} bytes, past the limit of {most}")
                if (end := offset + length + _FRAME) > size:
                    break
                if crc32(view[offset:end]) != _SOUND:
                    raise Damage("a checksum does not match")
                if key in streams:
                    row_size, spans = streams[key]
                else:
                    kind, thread, _ = fmt.BLOCK_HEADER.unpack_from(data, offset)
                    row_size, spans = _row_size(kind), []
                    if not row_size:
                        take(kind, data[offset + header : end - checksum])
                    elif length and not length % row_size:
                        admit(kind, thread)
                        self.spans[kind, thread], streams[key] = spans, (row_size, spans)
                if row_size and length % row_size:
                    raise Damage("a block does not hold whole rows")
                spans += offset + header, end - checksum
                offset = end
        except Damage as damage:
            self.damage = str(damage)
        self.length = offset


def _row_size(kind: int) -> int:
    """0 for a block that holds no rows, or whose table a later release added."""
    return fmt.MARK_SIZE if kind == fmt.MARKS else tables.TABLES[kind].row_size if kind in tables.TABLES else 0
