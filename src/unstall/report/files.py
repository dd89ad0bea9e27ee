"""Writes a file whole or not at all."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from unstall.errors import UnstallError
from unstall.store.format import SUFFIX


def check_writable(path: Path) -> None:
    """So that a long measurement does not end in a file that cannot be written."""
    if path.is_dir():
        raise UnstallError(f"{path} is a folder: name a file.")
    if path.suffix == SUFFIX:
        raise UnstallError(f"{path} is named like a recording, which must not be overwritten: choose another name.")
    if not path.parent.is_dir():
        raise UnstallError(f"Cannot write {path}: there is no folder {path.parent}.")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UnstallError(f"Cannot write {path}: permission denied.")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """What was at `path` stays until the new file is complete."""
    check_writable(path)
    try:
        if path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
            with open(path, "wb") as file:
                yield file
            return
        target = path.resolve()
        draft = target.with_name(f".unstall-{os.getpid()}-{os.urandom(4).hex()}.part")
        try:
            with open(draft, "xb") as file:
                yield file
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UnstallError(f"Cannot write {path}: {error.strerror or error}.") from None


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())
