"""Results as JSON. What is unknown is null."""

from __future__ import annotations

import dataclasses
import enum
import json
import math
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from unstall.experiments.bench.results import BenchResult, Mode

SCHEMA = 1


def to_dict(result: object) -> dict[str, Any]:
    return {"schema": SCHEMA, **_plain(result)}


def to_json(result: object) -> str:
    return json.dumps(to_dict(result), indent=2, allow_nan=False)


def bench_json(result: BenchResult) -> dict[str, Any]:
    """The top level is for the first step time; `sweep` has the same keys for each."""
    sweep = [
        {
            "step_ms": advice.step_ms,
            "modes": [_mode_json(result, mode, at) for mode in result.modes],
            "budget": asdict(advice.budget),
            "recommendation": {key: value for key, value in asdict(advice).items() if key not in ("budget", "step_ms")},
        }
        for at, advice in enumerate(result.advice)
    ]
    run = {"epochs": result.request.epochs, "warmup_batches": result.request.warmup, "cores": result.cores}
    return {"data": asdict(result.data), **run, **sweep[0], "sweep": sweep}


def _mode_json(result: BenchResult, mode: Mode, at: int) -> dict[str, Any]:
    timing = asdict(mode.timings[at]) if mode.timings else {}
    return {
        **{key: value for key, value in asdict(mode).items() if key != "timings"},
        **{key: timing.get(key) for key in ("utilization", "samples_per_s", "batches", "samples", "wall_s")},
        "idle_share": 1 - timing["utilization"] if timing else None,
        "slowdown": result.slowdown(mode, at),
        "fetch_ms": timing.get("fetch"),
        "step_ms": timing.get("step"),
        "keeps_up_from_ms": result.keeps_up_from_ms(mode),
    }


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, enum.Enum):
        return value.value
    if hasattr(value, "item"):  # a numpy scalar
        value = value.item()
    return None if isinstance(value, float) and not math.isfinite(value) else value
