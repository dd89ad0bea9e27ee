"""What a cause is given. It can change none of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from unstall.analysis.devices.calls import pauses
from unstall.analysis.loaders.loader import Loader
from unstall.analysis.loop.idle import lost_to_host
from unstall.analysis.rank import Rank
from unstall.analysis.stacks.lines import wait_profile
from unstall.analysis.stacks.profile import Profile
from unstall.diagnosis import thresholds
from unstall.diagnosis.attribution import Attribution, Fix, Gain
from unstall.diagnosis.gains import gain_of, replayed_gain
from unstall.diagnosis.remainder import Portion, Remainder, SpanLosses
from unstall.diagnosis.settings import changed_settings, edit_first, for_loader, obstacle_to, side_effects
from unstall.messages import Message, message
from unstall.obstacles import Obstacle
from unstall.simulation.costs import Costs
from unstall.simulation.launches import LaunchReplay
from unstall.simulation.model import Replay, spans_after_batches
from unstall.simulation.scenario import Scenario, Setup
from unstall.timeline.codes import LOADER_CATEGORIES, Category
from unstall.timeline.intervals import overlap
from unstall.timeline.stacks import where
from unstall.timeline.table import Array, Floats

_MOST_CORRECTION = 1.5


@dataclass(frozen=True, eq=False)
class RankContext:
    rank: Rank
    remainder: Remainder

    def is_worth_saying(self, seconds: float) -> bool:
        return seconds >= thresholds.SMALLEST_SHARE * self.rank.loop_s

    def at_most(self, saved_s: float) -> Gain:
        return Gain.at_most(self.rank.loop_s, saved_s)

    def between(self, likely_s: float, least_s: float, most_s: float) -> Gain:
        return replayed_gain(self.rank.loop_s, likely_s, least_s, most_s)

    @cached_property
    def launches(self) -> LaunchReplay | None:
        """None unless the rank is from a trace with a device."""
        return LaunchReplay(self.rank) if self.rank.timeline.traced and self.rank.timeline.devices else None

    def left_to_host(self) -> Floats:
        """For each span, the part of the remainder that the host can be blamed for."""
        return np.asarray((self.remainder.seconds - self._not_the_hosts).clip(min=0))

    def short_gaps(self) -> Floats:
        """The same, without pauses."""
        spans = self.rank.spans
        return np.asarray((spans.lost - self._not_the_hosts - self._paused).clip(0, self.left_to_host()))

    @cached_property
    def _not_the_hosts(self) -> Floats:
        return self.rank.spans.lost - lost_to_host(self.rank.spans, self.rank.timeline)

    @cached_property
    def _paused(self) -> Floats:
        return overlap(self.rank.spans, pauses(self.rank))


@dataclass(frozen=True, eq=False)
class LoaderContext(RankContext):
    """A loader's cause answers for what its fix would save in the replay, on top of the earlier causes' fixes."""

    replay: Replay
    number: int  # among the replay's loaders
    fixed: Scenario  # with the earlier causes' fixes
    left_s: float  # of this loader's lost time
    share_left: float = 1  # of the loaders' lost time, by the causes that came first and are not in the replay

    @property
    def costs(self) -> Costs:
        return self.replay.costs[self.number]

    @property
    def loader(self) -> Loader:
        return self.costs.loader

    @property
    def setup(self) -> Setup:
        return self.fixed.setups[self.number]

    @property
    def label(self) -> Message:
        """Its name, and which it is if several have that name."""
        loader, name, created_at = self.loader, self.loader.name, where(self.loader.created_at)
        alike = [each for each in self.rank.loaders if each.name == name and each.settings.id != loader.settings.id]
        if not alike:
            return message("loader.only", name=name)
        trains = self.rank.trains_on(loader)
        if all(self.rank.trains_on(each) != trains for each in alike):
            return message("loader.training" if trains else "loader.evaluation", name=name)
        if created_at:
            return message("loader.at_line", name=name, line=created_at.line)
        return message("loader.only", name=name)

    def then(self, **changes: Any) -> Scenario:
        """These changes after the earlier causes' fixes."""
        return self.fixed.with_setup(self.number, **changes)

    def alone(self, **changes: Any) -> Scenario:
        return self.replay.recorded.with_setup(self.number, **changes)

    def saving(self, scenario: Scenario) -> float:
        """Scaled to what the loader really lost, and never more than is left of that."""
        play = self.replay.play
        replayed = max(play(self.replay.recorded).lost[self.number], 1e-9)
        correction = float(np.clip(self.loader.lost_s / replayed, 1 / _MOST_CORRECTION, _MOST_CORRECTION))
        saved = (play(self.fixed).seconds - play(scenario).seconds) * correction * self.share_left
        return min(max(0.0, saved), self.left_s)

    def freeing(self, most_s: float) -> SpanLosses:
        """Up to this much of the loop code after each `next()`, which frees the last batch or iterator."""
        after = np.unique(spans_after_batches(self.rank, self.loader))
        return self.remainder.in_spans(after[self.rank.spans.category[after] == Category.other], most_s)

    def gain(self, scenario: Scenario, and_saving_s: float = 0) -> Gain | None:
        gain, loop_s = gain_of(self.replay, scenario), self.rank.loop_s
        return gain and Gain.from_savings(loop_s, *(saved + and_saving_s for saved in gain.savings(loop_s)))

    def bound(self, scenario: Scenario) -> Gain | None:
        """For a scenario in which the user's code costs nothing, which no edit will quite reach."""
        gain = self.gain(scenario)
        return gain and self.at_most(max(0.0, gain.savings(self.rank.loop_s)[0]))

    def obstacle_to(self, **values: int | bool) -> Obstacle | None:
        return obstacle_to(self.rank, self.loader, **values)

    def fix_by_settings(self, scenario: Scenario, otherwise: Message | None = None) -> Fix:
        """Where the settings would change the data, the fix is the edit that makes them safe."""
        setup = scenario.setups[self.number]
        settings = changed_settings(self.costs, setup)
        if obstacle := self.obstacle_to(**{each.name: each.value for each in settings}):
            return edit_first(obstacle)
        advice = message("fix.settings", settings=settings)
        return Fix(
            message("fix.either", first=advice, second=otherwise) if otherwise else advice,
            self.gain(scenario),
            side_effects(self.costs, setup),
            for_loader(self.rank, self.loader, settings),
        )

    def waits_in(self, *parts: str, next_calls: Array | bool = True, **options: Any) -> Profile:
        """The lines behind these parts of the waits in these `next()` calls."""
        loader = self.loader
        return Profile(
            wait_profile(self.rank, loader, part, loader.lost_in(part) * next_calls, **options) for part in parts
        )

    def attribute(
        self,
        cause: str,
        title: Message,
        scenario: Scenario,
        profile: Profile,
        evidence: Sequence[Message],
        fix: Fix,
        *,
        share: float = 1,
        freeing: SpanLosses | None = None,
    ) -> Attribution:
        """This share of what `scenario` saves, and any time spent freeing."""
        portion = Portion(freeing or SpanLosses.of(), LOADER_CATEGORIES, scenario)
        lost, loader = share * self.saving(scenario) + portion.spans.total, self.loader
        return Attribution(cause, title, lost, portion, profile, evidence, fix, loader.name, loader.settings.id)
