"""Who this process is."""

from __future__ import annotations

import os
import platform
import sys
import time

from unstall.store import notes


def this_process() -> notes.Process:
    torch = getattr(sys.modules.get("torch"), "__version__", None)
    version = platform.python_version()
    return notes.Process(platform.node(), os.getpid(), os.getppid(), time.time(), version, torch and str(torch))


def this_rank() -> notes.Rank | None:
    """Asked once training runs, since some launchers assign ranks long after the process starts."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return notes.Rank(distributed.get_rank(), distributed.get_world_size())
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return notes.Rank(int(rank), int(world_size)) if rank.isdigit() and world_size.isdigit() else None
