"""The decode budget, and the mode to adopt: the least change that keeps up."""

from __future__ import annotations

import math
from collections.abc import Sequence

from unstall.experiments.bench.results import KEEPS_UP, Advice, Budget, Data, Mode, Timing, split_mode

_EFFORT = ("lazy", "prefetch", "workers", "cached_later", "eager", "ray")
_AS_FAST = 0.95

_CODE = {
    "lazy": "DataLoader(dataset, ..., num_workers=0)",
    "prefetch": "unstall.pipeline.Prefetch(DataLoader(dataset, ...), depth={})",
    "workers": "DataLoader(dataset, ..., num_workers={}, persistent_workers=True)",
    "cached_later": 'dataset = unstall.pipeline.DecodeCache(dataset, "cache", key="v1")',
    "eager": "dataset = [dataset[index] for index in range(len(dataset))]",
    "ray": "unstall.pipeline.RayLoader(DataLoader(dataset, ...))",
}
_CODE_WITHOUT_INDICES = {
    "lazy": None,
    "prefetch": "unstall.pipeline.Prefetch(batches, depth={})",
    "eager": "batches = list(batches)",
}


def advise(data: Data, modes: Sequence[Mode], step_ms: Sequence[float]) -> list[Advice]:
    usable = sorted((mode for mode in modes if _adoptable(mode, data)), key=_effort)
    lazy = next((mode.timings for mode in modes if mode.name == "lazy" and mode.timings), None)
    return [_advise_at(step, at, data, usable, lazy[at] if lazy else None) for at, step in enumerate(step_ms)]


def _advise_at(step_ms: float, at: int, data: Data, usable: list[Mode], lazy: Timing | None) -> Advice:
    budget = _budget(step_ms, lazy)
    if not usable:
        return Advice(step_ms, budget, None, False, None, None, None)
    best = max(mode.timings[at].utilization for mode in usable)
    enough = KEEPS_UP if best >= KEEPS_UP else _AS_FAST * best
    chosen = next(mode for mode in usable if mode.timings[at].utilization >= enough)
    timing = chosen.timings[at]
    kind, number = split_mode(chosen.name)
    code = (_CODE if data.map_style else _CODE | _CODE_WITHOUT_INDICES)[kind]
    speedup = timing.samples_per_s / lazy.samples_per_s if lazy else None
    return Advice(
        step_ms, budget, chosen.name, best >= KEEPS_UP, timing.utilization, speedup, code and code.format(number)
    )


def _budget(step_ms: float, lazy: Timing | None) -> Budget:
    if lazy is None or not lazy.samples:
        return Budget(step_ms, None, None, None, None)
    per_batch = lazy.samples / lazy.batches
    decode_ms = lazy.fetch.mean
    return Budget(step_ms, decode_ms, step_ms / per_batch, decode_ms / per_batch, math.ceil(decode_ms / step_ms))


def _adoptable(mode: Mode, data: Data) -> bool:
    if mode.name == "eager" and not (data.repeatable and data.full_bytes):
        return False  # It would freeze the augmentation, or the data may have no end.
    return bool(mode.timings) and mode.same_data is not False and mode.name != "cached_first"


def _effort(mode: Mode) -> tuple[int, int]:
    kind, number = split_mode(mode.name)
    return _EFFORT.index(kind), number
