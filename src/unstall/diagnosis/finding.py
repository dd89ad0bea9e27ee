"""What the diagnosis reports. Field names are the keys of `report --json`."""

from __future__ import annotations

from dataclasses import dataclass, field

from unstall.analysis.stacks.profile import Profile
from unstall.obstacles import Obstacle


@dataclass(frozen=True)
class Gain:
    """Loop time now over loop time after a change."""

    speedup: float
    low: float
    high: float

    @staticmethod
    def from_saving(loop_s: float, likely_s: float, least_s: float, most_s: float) -> Gain:
        return Gain(*(loop_s / max(loop_s - saved, loop_s * 1e-3) for saved in (likely_s, least_s, most_s)))

    def and_saving(self, share: float) -> Gain:
        """With this share of the loop saved as well."""
        return Gain(*(1 / max(1 / each - share, 1e-3) for each in (self.speedup, self.low, self.high)))


@dataclass(frozen=True)
class Fix:
    text: str
    gain: Gain | None = None
    settings: list[str] = field(default_factory=list)  # for `--set`, where the fix needs no edit
    side_effects: list[str] = field(default_factory=list)  # on what is trained on, or on memory
    obstacle: Obstacle | None = None  # why the setting that would help is not advised


@dataclass(frozen=True)
class Claim:
    """One rank's lost time that a cause answers for. `profile` holds the lines to blame."""

    cause: str
    title: str
    lost_s: float
    profile: Profile
    evidence: list[str]
    fix: Fix
    loader: str | None = None
    loader_id: int | None = None  # two loaders may have one name
