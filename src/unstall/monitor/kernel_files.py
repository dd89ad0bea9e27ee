"""Files under /proc and /sys. One that is absent reads as empty."""

from __future__ import annotations

from pathlib import Path


def read_text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def read_counters(path: Path) -> dict[str, int]:
    """From lines such as `anon 4096` and `MemAvailable: 16 kB`, in the file's own unit."""
    rows = (line.split() for line in read_text(path).splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}
