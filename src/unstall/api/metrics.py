"""`unstall.metrics`: how this process's training is doing now, for logging beside the loss."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable
from pathlib import Path

from unstall.analysis.job import analyse
from unstall.analysis.summary import summarise
from unstall.capture import switch
from unstall.capture.state.identity import this_rank
from unstall.errors import UnstallError
from unstall.report.metrics import KEYS, PREFIX, flat_metrics
from unstall.sources.recorded.live import LiveRun

WINDOW_S = 30
SHORTEST_REUSE_S = 1.0
# A result is reused for this many times what it took, so calling at every step costs half a percent at most.
REUSE = 200
# A refresh that takes longer goes on without its caller.
PATIENCE_S = 0.5


def metrics(prefix: str = PREFIX) -> dict[str, float]:
    """This rank's last half minute as flat numbers, as in `wandb.log(unstall.metrics())`.

    It is empty while nothing records, until the first steps have been written, and while the disk does not answer.
    In a process group it always has every key, with NaN for what is unknown, so that ranks can reduce it together.
    """
    if switch.manual is None:
        return {}
    latest = _meter(switch.manual.recorder.session.writer.path).read()
    if (rank := this_rank()) is not None and rank.in_group and rank.world_size > 1:
        latest = {name: latest.get(name, math.nan) for name in KEYS}
    return {prefix + name: value for name, value in latest.items()}


class Meter:
    """Reads back one rank's own file, so that its figures are the report's."""

    def __init__(self, file: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self._run = LiveRun(file.parent, WINDOW_S, only=file.name)
        self._clock, self._due = clock, clock()
        self._latest: dict[str, float] = {}
        self._is_refreshing = threading.Lock()

    def read(self) -> dict[str, float]:
        """The files are read on another thread, so a stuck disk holds the caller up only once, and briefly."""
        if (began := self._clock()) >= self._due and self._is_refreshing.acquire(blocking=False):
            self._latest = {}
            refresh = threading.Thread(target=self._refresh, name="unstall-metrics", daemon=True)
            refresh.start()
            refresh.join(PATIENCE_S)
            self._due = began + max(SHORTEST_REUSE_S, REUSE * (self._clock() - began))
        return self._latest

    def _refresh(self) -> None:
        try:
            with contextlib.suppress(UnstallError):  # no step is written yet, or the folder is gone
                self._latest = flat_metrics(summarise(analyse(self._run.poll())), prefix="")
        finally:
            self._is_refreshing.release()


@functools.lru_cache(maxsize=1)
def _meter(file: str) -> Meter:
    return Meter(Path(file))
