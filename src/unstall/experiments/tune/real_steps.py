"""Lets a script train for a few steps before its loader is taken over, to learn how long a step is."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

from unstall.capture.hooking.imports import ImportWatcher
from unstall.errors import UnstallError
from unstall.experiments.harness.takeover import Takeover
from unstall.experiments.tune.results import Step

REAL_STEPS = 8
_GIVE_THE_STEP = "give it with --step-ms or --from."
_MULTI_RANK = (
    "The script joins a job of several ranks, which tune cannot measure: "
    "record it with `unstall run`, and ask `unstall whatif`."
)


class RealSteps:
    """A step is the time from one pull's end to the next one's start."""

    def __init__(self) -> None:
        self._steps: list[tuple[float, ...]] = []
        self._began: tuple[float, ...] | None = None
        self._torch: Any = None

    def watch(self, takeover: Takeover, imports: ImportWatcher) -> None:
        takeover.let_pull = self._pull
        imports.when_imported("torch", lambda torch: setattr(self, "_torch", torch))

    def _pull(self, pull: Callable[[], Any]) -> tuple[Any] | None:
        if self._began is not None:
            if self._torch.cuda.is_initialized():
                self._torch.cuda.synchronize()
            self._steps.append(tuple(now - then for now, then in zip(_clocks(), self._began, strict=True)))
        if len(self._steps) >= REAL_STEPS:
            return None
        self._began = None
        batch = pull()
        self._began = _clocks()
        return (batch,)

    def step(self) -> Step:
        if not self._steps:
            raise UnstallError(f"No real step could be timed before the script ended: {_GIVE_THE_STEP}")
        # The first steps compile and allocate; and with accumulation, several pulls share one step's time.
        later = self._steps[len(self._steps) // 4 :]
        wall, thread, process = (statistics.fmean(part) for part in zip(*later, strict=True))
        return Step(wall * 1000, min(1.0, thread / wall), max(1, round(process / max(thread, 1e-9))))


real_steps = RealSteps()


def prepare(options: dict[str, Any], takeover: Takeover) -> None:
    imports = ImportWatcher()
    imports.when_imported("torch", lambda torch: _decline_ranks(torch.distributed, takeover))
    if options["step"] is None:
        real_steps.watch(takeover, imports)


def _clocks() -> tuple[float, float, float]:
    return time.perf_counter(), time.thread_time(), time.process_time()


def _decline_ranks(distributed: Any, takeover: Takeover) -> None:
    if distributed.is_available():
        takeover.refuse(distributed, "init_process_group", _MULTI_RANK)
