"""Finds and checks the blocks of a file."""

from __future__ import annotations

import zlib
from collections.abc import Iterator

from unstall.store import format as fmt


class Damage(Exception):
    pass


def blocks_in(data: memoryview) -> Iterator[tuple[int, int, memoryview, int]]:
    """The kind, thread, payload and end of each whole block. It raises Damage at one that is not sound."""
    header, checksum, size, start = fmt.BLOCK_HEADER, fmt.CHECKSUM.size, len(data), 0
    while (body := start + header.size) <= size:
        kind, thread, length = header.unpack_from(data, start)
        if length > fmt.MAX_PAYLOAD:
            raise Damage(f"a block claims {length} bytes, past the limit of {fmt.MAX_PAYLOAD}")
        if (end := body + length + checksum) > size:
            return
        if zlib.crc32(data[start:end]) != fmt.SOUND_BLOCK:
            raise Damage("a checksum does not match")
        yield kind, thread, data[body : end - checksum], end
        start = end
