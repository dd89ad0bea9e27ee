"""Tries changes on a job, and keeps those that pay and leave its data alone."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence

from unstall.errors import UnstallError
from unstall.experiments.trials import sameness
from unstall.experiments.trials.change import Change
from unstall.experiments.trials.fingerprints import Fingerprints
from unstall.experiments.trials.race import Side, race, speedup, times_of
from unstall.experiments.trials.refusals import about_unapplied, obstacles_in
from unstall.experiments.trials.results import Data, Outcome, Trial
from unstall.experiments.trials.runs import Run, Runner
from unstall.experiments.trials.suggestions import MOST_AT_ONCE, suggestions
from unstall.experiments.trials.window import FEWEST_STEPS, LONGEST_WHOLE_S, Window, training_steps, window_of
from unstall.obstacles import Kind
from unstall.wording import duration

DIAGNOSED_S = 20.0  # of the loop, where the changes are still to be found
MOST_ROUNDS = 4
SAME_LOSS = 1e-4  # as a share of it
_FEWEST_STEPS_TO_TIME = 4
_SHORTEST_LOOK_S, _LONGER_BY = 2.0, 4
_AS_GOOD = 0.99  # each further setting must add this much
_NOTICEABLE_WARMUP_S = 1.0
_SHOWS_IN_LATER_EPOCHS = (Kind.CHANGED_IN_EPOCHS, Kind.WORKER_SEED, Kind.OWN_STATE)
_ROUNDS_OTHERWISE = "A fused optimizer rounds differently, so the last bits of an update may differ."


class Search:
    def __init__(self, runner: Runner, changes: Sequence[Change]) -> None:
        """It runs the job as it is, for long enough to show what these changes are about."""
        self._runner = runner
        self.trials: list[Trial] = []
        self.notes: list[str] = []
        self.original = self._explore(Change(), LONGEST_WHOLE_S if changes else DIAGNOSED_S, changes)
        if self.original.problem:
            raise UnstallError(f"With no change, t{self.original.problem[1:]}")
        self.kept = self.original
        self.together: Trial | None = None  # all that is kept, against the job as it is
        self._prints: dict[tuple[Change, Window, int], Run] = {}

    def try_each(self, changes: Sequence[Change]) -> None:
        """Each is checked, and the best is kept."""
        self._round(changes, checks_all=True)

    def find(self, suggested: list[Change] | None = None) -> None:
        """Round by round, since a fix can lay the next cause bare. `suggested` stands in for the first round's."""
        tried: set[Change] = set()
        waiting = suggested or []
        for _ in range(MOST_ROUNDS):
            first = self.kept.first
            assert first is not None and first.job is not None and first.diagnosis is not None
            is_given = suggested is not None and self.kept is self.original
            fresh = [] if is_given else suggestions(first.job, first.diagnosis)
            by_result = {self.kept.change.then(each): each for each in [*waiting, *fresh]}
            changes = [each for result, each in by_result.items() if result not in {*tried, self.kept.change}]
            if not changes:
                break
            if self.trials and self._runner.left_s < 6 * self.kept.wall_s:
                self.notes.append(f"The budget ended before {changes[0]} was tried.")
                break
            tried |= {self.kept.change.then(each) for each in changes[:MOST_AT_ONCE]}
            before = self.kept
            self._round(changes[:MOST_AT_ONCE], checks_all=False)
            waiting = changes[MOST_AT_ONCE:] if self.kept is before else []
        if self.together is not None and self.together.on_top_of:
            self._measure_together()

    def _round(self, changes: Sequence[Change], checks_all: bool) -> None:
        before = Side(self.kept.change, self.kept.window, self.kept.first)
        sides = [self._side_for(before, change) for change in changes]
        race(self._runner, before, sides, seeks_the_best=not checks_all)
        trials = {side: self._timed(change, before, side) for change, side in zip(changes, sides, strict=True)}
        for side in sorted(sides, key=lambda side: -(trials[side].speedup or 0) * _AS_GOOD ** len(side.change.words)):
            is_wanted = trials[side].outcome == Outcome.FASTER and self.kept.change == before.change
            if is_wanted or (checks_all and trials[side].speedup):
                trials[side], is_safe = self._checked(trials[side], before, side)
                if is_wanted and is_safe:
                    self.kept = side
                    self.together = trials[side] = dataclasses.replace(trials[side], is_kept=True)
        self.trials += trials.values()

    def _measure_together(self) -> None:
        before, after = (Side(side.change, side.window, side.first) for side in (self.original, self.kept))
        race(self._runner, before, [after])
        trial, is_safe = self._checked(self._timed(after.change, before, after), before, after)
        is_kept = is_safe and trial.outcome == Outcome.FASTER
        if not is_kept:
            self.notes.append("The changes were not clearly faster together, so none is kept.")
            self.trials = [dataclasses.replace(each, is_kept=False) for each in self.trials]
        self.trials.append(dataclasses.replace(trial, is_kept=is_kept))
        self.kept, self.together = (after, self.trials[-1]) if is_kept else (self.original, None)

    def _side_for(self, before: Side, change: Change) -> Side:
        change = before.change.then(change)
        if not change.arguments:
            return Side(change, before.window)
        return self._explore(change, LONGEST_WHOLE_S, [change], needs_period=before.window.period is not None)

    def _explore(self, change: Change, seconds: float, about: Sequence[Change], needs_period: bool = False) -> Side:
        """A first run, which warms the caches and shows which steps to time."""
        runner, needs_period = self._runner, needs_period or any(each.is_about_boundaries for each in about)
        seconds = min(seconds, max(_SHORTEST_LOOK_S, runner.budget_s / 8)) if runner.budget_s else seconds
        named = [setting for each in about for setting in each.settings if setting.loader]
        while True:
            run = runner.run(change, "first look", seconds=seconds, diagnoses=True)
            side = Side(change, Window(0, 0), run, wall_s=run.wall_s)
            steps = training_steps(run.job) if run.job else 0
            if run.job is None or (run.problem and (change or steps < FEWEST_STEPS)):
                return dataclasses.replace(side, problem=f"The job {run.problem}")
            names = [loader.name for loader in run.job.lead.loader_stats]
            side.window = window_of(run.job, run.ended_by_itself) if steps >= _FEWEST_STEPS_TO_TIME else side.window
            has_seen_all = all(any(map(each.is_for, names)) for each in named) and (
                side.window.period or not needs_period
            )
            seconds *= _LONGER_BY
            # A longer look must leave room for the runs that are then as long.
            if run.ended_by_itself or (side.window.steps and (has_seen_all or 7 * seconds > runner.left_s)):
                break
        if run.problem:
            self.notes.append(f"After {steps:,} steps the job {run.problem}")
        if steps < _FEWEST_STEPS_TO_TIME:
            side.problem = f"The job took only {steps} training steps, which are too few to time."
        elif needs_period and not side.window.period and not side.window.is_whole:
            self.notes.append(
                f"With {change}, no epoch ended and no evaluation began in {duration(run.job.loop_s)}, "
                "so what happens there was not timed. A larger --budget looks further."
            )
        return side

    def _timed(self, change: Change, before: Side, after: Side) -> Trial:
        words, on_top_of = change.words, before.change.words
        if (found := speedup(before, after)) is None:
            return Trial(words, on_top_of, Outcome.NOT_MEASURED, problem=after.problem or before.problem)
        unit, old, new = times_of(before, after)
        return Trial(
            words,
            on_top_of,
            found.outcome,
            found.likely,
            found.low,
            found.high,
            unit=unit,
            before_ms=[1000 * each for each in old],
            after_ms=[1000 * each for each in new],
            steps=after.paces[0].steps,
            notes=list(_notes_on(before, after)),
        )

    def _checked(self, trial: Trial, before: Side, after: Side) -> tuple[Trial, bool]:
        """With its verdict on the data, and whether it may be kept."""
        old, new = self._fingerprints(before), self._fingerprints(after)
        verdict = sameness.compare(old, new, functools.partial(self._fingerprints, before, 1))
        data, reason = verdict.data, verdict.reason or None
        assert before.first is not None and before.first.job is not None
        forced = list(obstacles_in(before.first.job, after.change)) if self._runner.force else []
        suspected = next((each for each in forced if each.kind != Kind.ORDER), None)
        if suspected and data in (Data.REDRAWN, Data.UNKNOWN) and verdict.why != sameness.Why.UNSEEN:
            data, reason = Data.DIFFERENT, f"The samples differ, and {suspected.reason}."
        elif suspected and suspected.kind in _SHOWS_IN_LATER_EPOCHS and not before.window.period:
            data, reason = (
                max(data, Data.UNKNOWN, key=list(Data).index),
                f"No second epoch was reached, and {suspected.reason}.",
            )
        moved = sameness.loss_difference(old, new) if data == Data.SAME else None
        matches = None if moved is None else moved <= SAME_LOSS
        trial = dataclasses.replace(trial, data=data, data_reason=reason, losses_match=matches, loss_difference=moved)
        return trial, data != Data.DIFFERENT and not (forced and data == Data.UNKNOWN)

    def _fingerprints(self, side: Side, repeat: int = 0) -> Fingerprints:
        """A short job runs to its end, where it may predict with a loader of its own."""
        if (key := (side.change, side.window, repeat)) not in self._prints:
            steps = None if side.window.is_whole else side.window.steps
            self._prints[key] = self._runner.run(side.change, "checking the data", steps=steps, checks=True)
        return self._prints[key].prints or []


def _notes_on(before: Side, after: Side) -> Iterator[str]:
    if after.first and after.first.job:
        yield from about_unapplied(after.change, after.first.job)
        if not after.first.job.is_timed:
            yield "The times are the host's, since this device's own progress cannot be followed."
    if any(each.name == "fused" and each not in before.change.settings for each in after.change.settings):
        yield _ROUNDS_OTHERWISE
    longer_s = min(each.warmup_s for each in after.paces) - max(each.warmup_s for each in before.paces)
    if longer_s >= _NOTICEABLE_WARMUP_S and before.window == after.window:
        yield f"Its first steps take {duration(longer_s)} longer, which is paid once and left out here."
