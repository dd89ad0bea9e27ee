"""What a loader's cause is given. It claims what its fix would save, on top of the fixes that came before it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from unstall.analysis.stacks.lines import wait_profile
from unstall.analysis.stacks.profile import Profile
from unstall.diagnosis.effects import changed_settings, edit_first, obstacle_to, obstacle_to_setup, side_effects
from unstall.diagnosis.finding import Claim, Fix, Gain
from unstall.diagnosis.inquiry import Inquiry
from unstall.obstacles import Obstacle
from unstall.simulation.gain import gain_of
from unstall.simulation.model import Replay, spans_after_batches
from unstall.simulation.scenario import Scenario, Setup
from unstall.timeline.codes import LOADER_CATEGORIES, Category
from unstall.timeline.stacks import where
from unstall.timeline.table import Array

# A loader that loses less of the loop than this is not worth a replay.
SMALLEST_SHARE = 0.015
_MOST_CORRECTION = 1.5


@dataclass
class _Fixed:
    scenario: Scenario


class Suspect:
    def __init__(self, inquiry: Inquiry, replay: Replay, number: int, fixed: _Fixed, unclaimed_share: float) -> None:
        self.inquiry = inquiry
        self.replay, self.rank, self.number = replay, replay.rank, number
        self.costs = replay.costs[number]
        self.loader = self.costs.loader
        self.unclaimed_s = self.loader.lost_s * unclaimed_share
        self._fixed = fixed
        replayed = max(replay.play(replay.recorded).lost[number], 1e-9)
        self._correction = float(np.clip(self.loader.lost_s / replayed, 1 / _MOST_CORRECTION, _MOST_CORRECTION))

    @property
    def label(self) -> str:
        """`Photos loader`, and which of them if there are several."""
        loader, made_at = self.loader, where(self.loader.created_at)
        alike = [
            each for each in self.rank.loaders if each.name == loader.name and each.settings.id != loader.settings.id
        ]
        if not alike:
            return f"{loader.name} loader"
        trains = self.rank.trains_on(loader)
        if all(self.rank.trains_on(each) != trains for each in alike):
            return f"{loader.name} {'training' if trains else 'evaluation'} loader"
        return f"{loader.name} loader" + (f" made at line {made_at.line}" if made_at else "")

    @property
    def setup(self) -> Setup:
        """With the earlier causes' fixes."""
        return self._fixed.scenario.setups[self.number]

    def then(self, **changes: Any) -> Scenario:
        """These changes after the earlier causes' fixes."""
        return self._fixed.scenario.with_setup(self.number, **changes)

    def alone(self, **changes: Any) -> Scenario:
        return self.replay.recorded.with_setup(self.number, **changes)

    def saving(self, scenario: Scenario) -> float:
        saved = self.replay.play(self._fixed.scenario).seconds - self.replay.play(scenario).seconds
        return min(max(0.0, saved * self._correction), self.unclaimed_s)

    def take(self, scenario: Scenario) -> float:
        """Keep this scenario for the causes that follow, and return what it saves."""
        saved = self.saving(scenario)
        self._fixed.scenario = scenario
        self.unclaimed_s -= saved
        return saved

    def is_worth_saying(self, seconds: float) -> bool:
        return seconds >= SMALLEST_SHARE * self.rank.loop_s

    def take_freeing(self, most_s: float) -> float:
        """Claim up to this much of the loop code after each pull: there the last batch or iterator is freed."""
        spans = self.rank.spans
        after = spans_after_batches(self.rank, self.loader)
        seconds = np.zeros(len(spans))
        seconds[after[spans.category[after] == Category.other]] = most_s
        return float(self.inquiry.claim(seconds).lost.sum())

    def gain(self, scenario: Scenario, and_saving_s: float = 0) -> Gain | None:
        gain = gain_of(self.replay, scenario)
        return gain and gain.and_saving(and_saving_s / self.rank.loop_s)

    def obstacle_to(self, **values: int | bool) -> Obstacle | None:
        return obstacle_to(self.rank, self.loader, **values)

    def fix_by_settings(self, scenario: Scenario, more: str = "") -> Fix:
        """Where the settings would change the data, the fix is the edit that makes them safe."""
        setup = scenario.setups[self.number]
        if obstacle := obstacle_to_setup(self.rank, self.costs, setup):
            return edit_first(obstacle)
        settings = changed_settings(self.costs, setup)
        text = ", ".join(map(str, settings))
        if len(self.rank.loaders) > 1:
            settings = [dataclasses.replace(setting, loader=self.loader.name) for setting in settings]
        return Fix(text + more, self.gain(scenario), list(map(str, settings)), side_effects(self.costs, setup))

    def waits_in(self, *parts: str, next_calls: Array | bool = True, **options: Any) -> Profile:
        """The lines behind these parts of these pulls' waits."""
        loader = self.loader
        return Profile(
            wait_profile(self.rank, loader, part, loader.lost_in(part) * next_calls, **options) for part in parts
        )

    def claim(self, cause: str, title: str, lost: float, profile: Profile, evidence: list[str], fix: Fix) -> Claim:
        return Claim(cause, title, lost, profile, evidence, fix, self.loader.name, self.loader.settings.id)


def question_loaders(inquiry: Inquiry, causes: Sequence[Callable[[Suspect], Iterator[Claim]]]) -> Iterator[Claim]:
    rank = inquiry.rank
    total = sum(loader.lost_s for loader in rank.loaders)
    if total < SMALLEST_SHARE * rank.loop_s:
        return
    unclaimed = float(inquiry.claim_category(*LOADER_CATEGORIES).lost.sum())
    replay = Replay(rank)
    fixed = _Fixed(replay.recorded)
    suspects = [
        Suspect(inquiry, replay, number, fixed, min(1, unclaimed / total)) for number in range(len(replay.costs))
    ]
    # Loaders that are late together hide each other, and the saving shows with the last: let that be the worst.
    suspects.sort(key=lambda suspect: suspect.unclaimed_s)
    for cause in causes:
        for suspect in suspects:
            if suspect.is_worth_saying(suspect.unclaimed_s):
                yield from cause(suspect)
