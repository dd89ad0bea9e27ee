"""A fuzz target for the reader: `make fuzz`. Whatever the bytes, it gives rows, damage or an UnstallError."""

import contextlib
import sys

import atheris

with atheris.instrument_imports(include=["unstall"]):
    from unstall.errors import UnstallError
    from unstall.store import format as fmt
    from unstall.store import notes, tables
    from unstall.store.reader import parse

NOTE_NAMES = [tag.encode() for tag in notes.KINDS]


def framed(data):
    """The fuzzer could never guess a checksum, so its input is also cut into blocks that have the right ones."""
    blocks = [fmt.file_header(0)]
    for piece in filter(None, data.split(b"\xff\xff")):
        kind, payload = piece[0], piece[1:]
        if kind >= 128:
            kind, payload = fmt.NOTES, b'["%s",{"%s}]' % (NOTE_NAMES[kind % len(NOTE_NAMES)], payload)
        blocks.append(fmt.block(kind, len(piece) % 3, payload))
    return b"".join(blocks)


def read(data):
    for file in (data, fmt.file_header(0) + data, framed(data)):
        with contextlib.suppress(UnstallError):
            log = parse(file, "fuzzed")
            assert log.damage is None or "fuzzed" in log.damage
            for table in tables.TABLES.values():
                if log.threads(table.kind):
                    assert 0 < len(log.rows(table)) * table.row_size <= len(file)
            assert sum(len(log.marks(thread)) for thread in log.threads(fmt.MARKS)) * 8 <= len(file)


if __name__ == "__main__":
    atheris.Setup(sys.argv, read)
    atheris.Fuzz()
