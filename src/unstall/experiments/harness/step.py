"""How long a training step takes: as the user says, or as timed on the script's own first steps."""

from __future__ import annotations

import sys
import time
from dataclasses import dataclass
from typing import Any

from unstall.errors import UnstallError

REAL_STEPS = 8
_LONGEST_MS = 60_000


@dataclass(frozen=True)
class Step:
    """What the training loop does with a batch, as far as it competes with workers."""

    ms: float
    cpu_share: float = 0.0
    threads: int = 1


def check_step_ms(step_ms: float) -> None:
    if not 0 < step_ms <= _LONGEST_MS:
        raise UnstallError(f"--step-ms must be above 0 and at most {_LONGEST_MS:,}, not {step_ms:g}.")


class RealSteps:
    """A step lasts from the arrival of one batch until the script asks for the next and the device has finished."""

    def __init__(self) -> None:
        self._steps: list[tuple[float, ...]] = []
        self._began: tuple[float, ...] | None = None

    @property
    def are_enough(self) -> bool:
        return len(self._steps) >= REAL_STEPS

    def begin(self) -> None:
        self._began = _clocks()

    def end(self) -> None:
        if self._began is not None:
            _synchronize(sys.modules["torch"])
            self._steps.append(tuple(now - then for now, then in zip(_clocks(), self._began, strict=True)))
            self._began = None

    def typical(self) -> Step | None:
        if not self._steps:
            return None
        # The first steps compile and allocate. A mean, since with accumulation several batches share one update.
        later = self._steps[len(self._steps) // 4 :]
        wall, thread, process = (sum(part) / len(part) for part in zip(*later, strict=True))
        return Step(wall * 1000, min(1.0, thread / wall), max(1, round(process / max(thread, 1e-9))))


def _clocks() -> tuple[float, float, float]:
    return time.perf_counter(), time.thread_time(), time.process_time()


def _synchronize(torch: Any) -> None:
    """Waits for the devices that the script uses, and initialises no other."""
    accelerator = getattr(torch, "accelerator", None)  # New in torch 2.6.
    kind = getattr(accelerator.current_accelerator(), "type", "cpu") if accelerator else "cuda"
    backend = getattr(torch, kind)
    if kind == "cpu" or not getattr(backend, "is_initialized", backend.is_available)():
        return
    # The model need not be on the current device.
    count = backend.device_count() if hasattr(backend, "memory_reserved") else 0
    in_use: list[int | None] = [index for index in range(count) if backend.memory_reserved(index)]
    for index in in_use or [None]:
        (accelerator or backend).synchronize(index)
