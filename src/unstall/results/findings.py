"""Findings and hazards."""

from __future__ import annotations

from dataclasses import dataclass, field

from unstall.timeline.stacks import Line


@dataclass(frozen=True)
class Finding:
    cause: str
    title: str
    lost_s: float
    where: Line | None
    stack: list[Line]  # innermost first
    loader: str | None
    ranks: list[int]
    evidence: list[str]
    fix: str
    settings: list[str]
    side_effects: list[str]
    speedup: float | None
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Hazard:
    cause: str
    title: str
    evidence: list[str]
    fix: str
    loader: str | None = None
    ranks: list[int] = field(default_factory=list)
