"""What a cause returns: the lost time that it answers for, the evidence, and the fix."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from unstall.analysis.stacks.profile import Profile
from unstall.diagnosis.remainder import Portion
from unstall.messages import Message
from unstall.obstacles import Obstacle
from unstall.settings import Setting


@dataclass(frozen=True)
class Gain:
    """Loop time now over loop time after a change."""

    speedup: float
    low: float
    high: float
    is_upper_bound: bool = False

    @staticmethod
    def from_savings(loop_s: float, likely_s: float, least_s: float, most_s: float) -> Gain:
        speedup, low, high = (loop_s / max(loop_s - saved, loop_s * 1e-3) for saved in (likely_s, least_s, most_s))
        return Gain(speedup, low, high)

    @staticmethod
    def at_most(loop_s: float, saved_s: float) -> Gain:
        """For a fix that cannot be replayed: it saves no more than this, and how much of it is unknown."""
        return dataclasses.replace(Gain.from_savings(loop_s, saved_s, 0, saved_s), is_upper_bound=True)

    def savings(self, loop_s: float) -> list[float]:
        """The likely seconds, the least and the most."""
        return [loop_s * (1 - 1 / each) for each in (self.speedup, self.low, self.high)]


@dataclass(frozen=True)
class Fix:
    """`advice` is for people. `settings` and `variables` together apply it with no edit, if it has any."""

    advice: Message
    gain: Gain | None = None
    side_effects: Sequence[Message] = ()  # on what is trained on, or on memory
    settings: Sequence[Setting] = ()
    variables: Mapping[str, str] = field(default_factory=dict)  # of the environment
    obstacle: Obstacle | None = None  # why the setting that would help is not advised
    frameworks: Sequence[str] = ()  # whose names for things the advice should use


@dataclass(frozen=True)
class Attribution:
    cause: str
    title: Message
    lost_s: float
    portion: Portion  # where that time is; the runner drops it, so that what leaves a rank's process is small
    profile: Profile  # the lines to blame
    evidence: Sequence[Message]
    fix: Fix
    loader: str | None = None
    loader_id: int | None = None  # two loaders may have one name
    ranks: Sequence[int] = ()  # at fault; only a cause of the whole job gives them itself
    is_paid_once: bool = False  # a longer run loses no more to it
    is_shared: bool = False  # ranks cause it together, and the one that shows it best speaks for all
    changes_numerics: bool = False  # its fix is then the user's own choice, so it is never more than minor

    def advising(self, advice: Message, *evidence: Message, **changes: Any) -> Attribution:
        """With other advice, more evidence, and these changes to its fix."""
        fix = dataclasses.replace(self.fix, advice=advice, **changes)
        return dataclasses.replace(self, evidence=[*self.evidence, *evidence], fix=fix)
