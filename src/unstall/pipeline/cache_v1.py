"""Caches of version 1, which say nothing of the arguments, code and files that made them.

The first dataset whose samples agree with one claims it, in a small file beside it. No other uses it after that.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
from pathlib import Path

from unstall.pipeline.cache_file import Identity
from unstall.pipeline.source_files import STAMP


def identity_of(class_name: str, samples: int, key: str) -> Identity:
    return Identity(1, samples, hashlib.sha256(json.dumps([class_name, samples, key]).encode()).digest())


def is_claimed_by(path: Path, claimant: Identity) -> bool | None:
    """None if nobody has claimed it."""
    try:
        return _claim_path(path).read_bytes() == claimant.digest + claimant.revision
    except OSError:
        return None


def claim(path: Path, claimant: Identity) -> None:
    with contextlib.suppress(OSError), open(_claim_path(path), "xb") as file:
        file.write(claimant.digest + claimant.revision)


def may_be_current(path: Path, files: dict[str, bytes]) -> bool:
    """Whether it is newer than the dataset's files. If every one has a later time of change, they were only copied."""
    try:
        status = path.stat()
    except OSError:
        return False
    times = [STAMP.unpack(found)[1:] for found in files.values()]
    replaced = sum(changed > status.st_ctime_ns for _, changed in times)
    return all(modified <= status.st_mtime_ns for modified, _ in times) and replaced in (0, len(times))


def _claim_path(path: Path) -> Path:
    return path.with_name(f".{path.stem}.claim")
