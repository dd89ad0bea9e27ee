"""Memory and cores, from /proc and /sys, since the target's Python may have no psutil. None where they are absent."""

from __future__ import annotations

import ctypes
import gc
import os
import sys
from pathlib import Path

from unstall.monitor.cgroup import ControlGroup
from unstall.monitor.kernel_files import read_counters, read_text


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def available_memory() -> int | None:
    """The least that the machine or any control group above us will still give."""
    machine, in_group = read_counters(Path("/proc/meminfo")).get("MemAvailable"), ControlGroup().memory_free()
    if machine is None:
        return None
    return machine * 1024 if in_group is None else min(machine * 1024, in_group)


def memory_in_use() -> int | None:
    """Of this process and all below it, with shared pages counted once. Pages of files can be dropped, so are not."""
    rollups = [read_counters(Path(f"/proc/{pid}/smaps_rollup")) for pid in _family()]
    if "Pss_Anon" not in rollups[0]:
        return None
    return 1024 * sum(rollup.get("Pss_Anon", 0) + rollup.get("Pss_Shmem", 0) for rollup in rollups)


def release_memory() -> None:
    """Or one mode would reuse what the allocator kept from the one before, and seem to need nothing."""
    gc.collect()
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
    if trim is not None:
        trim(0)


def _family() -> list[int]:
    children: dict[int, list[int]] = {}
    for name in os.listdir("/proc") if os.path.isdir("/proc") else ():
        after_name = read_text(Path("/proc", name, "stat")).rpartition(")")[2].split() if name.isdigit() else None
        if after_name:
            children.setdefault(int(after_name[1]), []).append(int(name))
    family = [os.getpid()]
    for pid in family:
        family.extend(children.get(pid, ()))
    return family
