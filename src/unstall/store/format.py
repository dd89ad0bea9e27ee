"""The framing of a recording file. docs/contributing.md explains the choices."""

from __future__ import annotations

import struct
import zlib

MAGIC = b"UNSTALL\0"
VERSION = 2  # only later segments and summaries need it, so older releases read a run that has none
SUFFIX = ".rec"
DRAFT = ".draft"  # of a summary that is being written

FILE_HEADER = struct.Struct("<8sIq")  # magic, version, the instant that marks count from
BLOCK_HEADER = struct.Struct("<HII")  # kind, thread, payload length
CHECKSUM = struct.Struct("<I")  # CRC-32 of the block's header and payload, after them
SOUND_BLOCK = 0x2144DF1C  # the CRC-32 of any bytes together with their own CRC-32

# What a reader accepts.
MAX_PAYLOAD = 16 << 20
MAX_FILE = 16 << 30
MAX_THREADS = 100_000  # in one file
MAX_COUNT = 1 << 20  # of ranks, cores, workers or prefetched batches

# Block kinds. Tables take the numbers from 16 on.
END = 0
NOTES = 1
MARKS = 2
EMBEDDED = 3  # in a summary: a process's name, a zero byte, and the next bytes of its first segment

# A mark is one unsigned 64-bit integer: nanoseconds since the origin, BEGINS, the activity.
MARK_SIZE = 8
MARK_SHIFT = 8
BEGINS = 0x80


def file_header(origin: int, version: int = 1) -> bytes:
    return FILE_HEADER.pack(MAGIC, version, origin)


def block(kind: int, thread: int, payload: bytes) -> bytes:
    body = BLOCK_HEADER.pack(kind, thread, len(payload)) + payload
    return body + CHECKSUM.pack(zlib.crc32(body))
