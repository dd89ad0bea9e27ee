"""`python -m unstall.compaction FOLDER HOST CAP`: makes room on a host that nears its cap on disk."""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path

_NICENESS = 10


def main(folder: Path, host: str, cap: int) -> None:
    with open(folder / f"{host}-lock", "a") as lock:
        if sys.platform != "win32":
            import fcntl

            os.nice(_NICENESS)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return
            except OSError:  # this file system has no locks; two at once would write the same summary
                pass
        # These come late, so that a process that finds the lock taken costs next to nothing.
        import psutil

        from unstall.analysis.earlier import measure
        from unstall.sources.recorded.compaction import compact

        with contextlib.suppress(FileNotFoundError):  # another has replaced the files
            compact(folder, host, cap, measure, lambda pid: pid > 0 and psutil.pid_exists(pid))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
