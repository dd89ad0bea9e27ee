"""Starts a command in the sandbox."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from unstall.errors import UnstallError
from unstall.sandbox import watchdog
from unstall.sandbox.layout import BOOT_FOLDER, Layout


@contextlib.contextmanager
def start(
    command: Sequence[str],
    env: Mapping[str, str] | None = None,
    *,
    writable: Sequence[str | Path] = (),
    temporary: Sequence[str | Path] = (),
    use_mounts: bool = True,
    use_landlock: bool = True,
    **popen: Any,
) -> Iterator[subprocess.Popen[bytes]]:
    """Yields the command's process. When the block ends, or we die, all that it started and wrote is gone.

    It really writes only in the existing folders `writable` and `temporary`. The latter are the caller's to remove, and
    are removed here only if the caller is killed. The command has a session of its own, so Ctrl-C reaches only us.
    """
    try:
        scratch = os.path.realpath(tempfile.mkdtemp(prefix="unstall-"))
    except OSError as error:
        raise UnstallError(f"Cannot make a scratch folder ({error.strerror}): set TMPDIR to a writable one.") from None
    doomed = [os.path.realpath(folder) for folder in temporary]
    layout = Layout(scratch, [*map(os.path.realpath, writable), *doomed], time.time(), use_mounts, use_landlock)
    env = os.environ if env is None else env
    with watchdog.watching(scratch, doomed) as name_leader:
        os.mkdir(layout.upper)
        Path(layout.journal).touch()
        child = subprocess.Popen(
            [sys.executable, "-I", "-S", os.path.join(BOOT_FOLDER, "sitecustomize.py"), *command],
            env={**env, **layout.variables(env)},
            start_new_session=True,
            **popen,
        )
        try:
            name_leader(child.pid)
            yield child
        finally:
            watchdog.end_processes(scratch, child.pid)
            child.wait()
