"""Findings and hazards."""

from __future__ import annotations

from dataclasses import dataclass, field

from unstall.diagnosis.attribution import Attribution
from unstall.diagnosis.hazards.hazard import FoundHazard
from unstall.results.wording import say, say_each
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
    is_upper_bound: bool = False  # the speed-up is the most that the fix could give, and `low` is 1
    variables: dict[str, str] = field(default_factory=dict)  # of the environment, which go with `settings`

    @classmethod
    def of(cls, found: Attribution) -> Finding:
        hottest, fix, gain = found.profile.hottest(), found.fix, found.fix.gain
        return cls(
            cause=found.cause,
            title=say(found.title),
            lost_s=found.lost_s,
            where=hottest[0].where if hottest else None,
            stack=hottest[0].stack if hottest else [],
            loader=found.loader,
            ranks=list(found.ranks),
            evidence=say_each(found.evidence),
            fix=say(fix.advice, fix.frameworks),
            settings=list(map(str, fix.settings)),
            side_effects=say_each(fix.side_effects),
            speedup=gain.speedup if gain else None,
            low=gain.low if gain else None,
            high=gain.high if gain else None,
            is_upper_bound=gain is not None and gain.is_upper_bound,
            variables=dict(fix.variables),
        )


@dataclass(frozen=True)
class Hazard:
    cause: str
    title: str
    evidence: list[str]
    fix: str
    loader: str | None = None
    ranks: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, found: FoundHazard) -> Hazard:
        return cls(
            found.cause, say(found.title), say_each(found.evidence), say(found.fix), found.loader, list(found.ranks)
        )
