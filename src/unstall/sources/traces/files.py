"""Finds trace files and unpacks them, a piece at a time."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from unstall.errors import UnstallError

LARGEST_UNPACKED_BYTES = 16 * 10**9
PIECE_BYTES = 1 << 20
# From here on, the ratio so far tells what the whole file would unpack to.
_ENOUGH_TO_PROJECT_BYTES = 256 << 20
_USUAL_RATIO = 15
_GZIP_MAGIC, _GZIP_FORMAT = b"\x1f\x8b", zlib.MAX_WBITS | 16


class NotATrace(UnstallError):
    pass


def traces_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if path.name.endswith((".json", ".json.gz")) and path.is_file())


def likely_size(path: Path) -> int:
    """Unpacked. A gzip file states its size only modulo 4 GiB, and not at all if it is cut."""
    return path.stat().st_size * (_USUAL_RATIO if path.suffix == ".gz" else 1)


def pieces_of(path: Path) -> Iterator[bytes]:
    """A damaged gzip file just ends early, which the parser then reports."""
    with path.open("rb") as file:
        size, unpacked = os.fstat(file.fileno()).st_size, 0
        is_packed = file.peek(2).startswith(_GZIP_MAGIC)
        _check_size(path, size)
        for piece in _unpacked(file) if is_packed else iter(lambda: file.read(PIECE_BYTES), b""):
            unpacked += len(piece)
            if unpacked > _ENOUGH_TO_PROJECT_BYTES:
                _check_size(path, unpacked * size / file.tell() if size else unpacked)  # a pipe has no size
            yield piece


def _unpacked(file: BinaryIO) -> Iterator[bytes]:
    unpacker, packed = zlib.decompressobj(_GZIP_FORMAT), b""
    while True:
        packed = packed or file.read(PIECE_BYTES // _USUAL_RATIO)
        try:
            piece = unpacker.decompress(packed, PIECE_BYTES)
        except zlib.error:
            return
        if not piece and not packed:
            return
        yield piece
        packed = unpacker.unused_data if unpacker.eof else unpacker.unconsumed_tail
        if unpacker.eof:  # another member may follow
            unpacker = zlib.decompressobj(_GZIP_FORMAT)


def _check_size(path: Path, size: float) -> None:
    if size > LARGEST_UNPACKED_BYTES:
        raise UnstallError(
            f"{path} unpacks to more than {LARGEST_UNPACKED_BYTES / 1e9:g} GB, the limit for one trace: "
            "profile fewer steps, or without with_stack."
        )
