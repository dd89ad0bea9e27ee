"""The CPU and memory limits of this process's control group, version 1 or 2."""

from __future__ import annotations

import math
from pathlib import Path

from unstall.monitor.kernel_files import read_counters, read_text

_NO_LIMIT = 1 << 60


class ControlGroup:
    def __init__(self, root: Path = Path("/")) -> None:
        self._cpu = _folders(root, "cpu")
        self._memory = _folders(root, "memory")

    def quota(self) -> float | None:
        """In cores."""
        return min((quota for folder in self._cpu if (quota := _quota(folder))), default=None)

    def throttled_ns(self) -> float:
        limited = [folder for folder in self._cpu if _quota(folder)] or self._cpu[:1]
        totals = []
        for folder in limited:
            stat = read_counters(folder / "cpu.stat")
            totals.append(stat.get("throttled_time", stat.get("throttled_usec", math.nan) * 1000))
        return max(totals, default=math.nan)

    def memory_limit(self) -> int | None:
        return min((limit for folder in self._memory if (limit := _memory_limit(folder))), default=None)

    def memory_free(self) -> int | None:
        """What is left under the tightest limit. Page cache can be reclaimed, so it counts as free."""
        free = []
        for folder in self._memory:
            if limit := _memory_limit(folder):
                stat = read_counters(folder / "memory.stat")
                used = stat.get("anon", stat.get("total_rss", 0)) + stat.get("total_shmem", stat.get("shmem", 0))
                free.append(limit - used)
        return min(free, default=None)


def _folders(root: Path, controller: str) -> list[Path]:
    """The group's folder and its ancestors, which limit it too."""
    paths = {}
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        paths.update(dict.fromkeys(controllers.split(","), path))
    # A hybrid host lists version 2, under the empty name, while the controller is still in version 1.
    is_v1 = controller in paths
    for line in read_text(root / "proc/self/mountinfo").splitlines():
        fields, (kind, *_, options) = line.split(), line.partition(" - ")[2].split()
        if (kind == "cgroup" and controller in options.split(",")) if is_v1 else kind == "cgroup2":
            mount, group = root / fields[4].lstrip("/"), Path(paths.get(controller if is_v1 else "", "/"))
            inside = group.relative_to(fields[3]) if group.is_relative_to(fields[3]) else Path()
            return [mount / part for part in (inside, *inside.parents)]
    return []


def _quota(folder: Path) -> float | None:
    words = read_text(folder / "cpu.max").split()
    words = words or [read_text(folder / "cpu.cfs_quota_us").strip(), read_text(folder / "cpu.cfs_period_us").strip()]
    return int(words[0]) / int(words[1]) if len(words) == 2 and all(map(str.isdigit, words)) else None


def _memory_limit(folder: Path) -> int | None:
    text = (read_text(folder / "memory.max") or read_text(folder / "memory.limit_in_bytes")).strip()
    return int(text) if text.isdigit() and int(text) < _NO_LIMIT else None
