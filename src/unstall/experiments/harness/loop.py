"""A training loop whose model is simulated."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from unstall.experiments.harness.step import Step

_CALIBRATION_S = 0.001
_CALIBRATIONS = 15
_MATRIX_SIDE = 128

Examine = Callable[[int, Any], object]
"""Gets a batch's position in the epoch, and the batch."""


@dataclass(frozen=True)
class Clock:
    now: Callable[[], float] = time.monotonic  # The recorder's clock.
    sleep: Callable[[float], None] = time.sleep

    def oversleep_s(self) -> float:
        """The system wakes a sleeper late, which is no fault of the loader."""
        late = []
        for _ in range(_CALIBRATIONS):
            started = self.now()
            self.sleep(_CALIBRATION_S)
            late.append(self.now() - started - _CALIBRATION_S)
        # The lower quartile, since a busy machine would otherwise shorten every step.
        return sorted(late)[_CALIBRATIONS // 4]


SYSTEM_CLOCK = Clock()


class SimulatedStep(torch.nn.Module):
    """Computes for the step's share of CPU time, and then sleeps with the GIL free, as when a GPU is at work.

    It is a module with a parameter, so that the recorder takes it for the model.
    """

    def __init__(self, step: Step, clock: Clock = SYSTEM_CLOCK) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(0, device="cpu"))
        self._matrix = torch.ones(_MATRIX_SIDE, _MATRIX_SIDE, device="cpu")
        self._clock = clock
        self._cpu_s = step.ms / 1000 * step.cpu_share
        self._sleep_s = step.ms / 1000 - self._cpu_s - clock.oversleep_s()

    def forward(self, began: float, examine: Examine, position: int, batch: object) -> None:
        """Examining the batch takes the place of as much sleep."""
        examine(position, batch)
        sleep_s = self._sleep_s - (self._clock.now() - began)
        if self._cpu_s:
            until = time.thread_time() + self._cpu_s
            while time.thread_time() < until:
                torch.mm(self._matrix, self._matrix)
        self._clock.sleep(max(0.0, sleep_s))


def run_epoch(
    batches: Iterable[Any],
    step: SimulatedStep | None,
    examine: Examine = lambda _position, _batch: None,
    clock: Clock = SYSTEM_CLOCK,
) -> Iterator[tuple[float, float, float]]:
    """For each batch, yields when it was asked for, when it arrived, and when its step was done."""
    asked = clock.now()
    for position, batch in enumerate(batches):
        arrived = clock.now()
        if step is None:
            examine(position, batch)
        else:
            step(arrived, examine, position, batch)
        yield asked, arrived, clock.now()
        asked = clock.now()
