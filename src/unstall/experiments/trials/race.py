"""Runs the job and its variants in turns, until each is clearly faster or not, or the budget is spent."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from unstall.analysis.host.usage import cores_used
from unstall.diagnosis import thresholds
from unstall.experiments.trials.change import Change
from unstall.experiments.trials.interval import FEWEST_RUNS, MOST_RUNS, Speedup, speedup_of
from unstall.experiments.trials.refusals import why_unapplied
from unstall.experiments.trials.results import Outcome
from unstall.experiments.trials.runs import Run, Runner
from unstall.experiments.trials.window import Pace, Window, pace_of

_RUNS_FOR_CHECKS = 3  # the budget keeps room for these
_VAGUE = 1.35  # a gain whose interval is wider than this, from end to end, gets a few more runs


@dataclass(eq=False)
class Side:
    """The job with one change."""

    change: Change
    window: Window
    first: Run | None = None  # it has the diagnosis
    paces: list[Pace] = field(default_factory=list)
    problem: str | None = None
    wall_s: float = 0.0


def race(runner: Runner, before: Side, variants: Sequence[Side], seeks_the_best: bool = False) -> None:
    """The order is turned round each time, so that a machine that grows slower or faster favours no side.

    With `seeks_the_best`, a variant is dropped as soon as another is clearly faster.
    """
    rivals = variants if seeks_the_best else ()
    undecided = [each for each in variants if each.problem is None]
    for turn in range(MOST_RUNS):
        sides = [before, *undecided]
        needed_s = sum(each.wall_s for each in sides) + _RUNS_FOR_CHECKS * before.wall_s * (turn >= FEWEST_RUNS)
        if not undecided or before.problem or (turn and needed_s > runner.left_s):
            return
        for side in sides if turn % 2 else reversed(sides):
            if side is not before or (len(before.paces) <= turn and any(each.problem is None for each in undecided)):
                _time(runner, side, before.change)
        # Of all of them, since the further runs of `before` may have put an answer in doubt again.
        undecided = [each for each in variants if each.problem is None and not _is_decided(before, each, rivals)]


def times_of(before: Side, after: Side) -> tuple[str, list[float], list[float]]:
    """The unit of work, and its seconds in each run of each side."""
    unit = "sample" if all(pace.sample for pace in before.paces + after.paces) else "step"
    return unit, [getattr(pace, unit) for pace in before.paces], [getattr(pace, unit) for pace in after.paces]


def speedup(before: Side, after: Side) -> Speedup | None:
    if before.problem or after.problem or not (before.paces and after.paces):
        return None
    jobs = [side.first.job for side in (before, after) if side.first and side.first.job]
    busy = sum(min(1, cores_used(job.lead)) for job in jobs) / max(1, len(jobs))
    return speedup_of(*times_of(before, after)[1:], thresholds.NOISE_ASLEEP + thresholds.NOISE_IN_TURNS * busy**2)


def _is_decided(before: Side, after: Side, rivals: Sequence[Side]) -> bool:
    if len(after.paces) < FEWEST_RUNS or (own := speedup(before, after)) is None:
        return False
    is_beaten = any(other and other.low > own.high for other in (speedup(before, each) for each in rivals))
    is_vague = own.outcome == Outcome.FASTER and own.high / own.low > _VAGUE and len(after.paces) < MOST_RUNS / 2
    return is_beaten or not (own.outcome == Outcome.UNCLEAR or is_vague)


def _time(runner: Runner, side: Side, baseline: Change) -> None:
    run = runner.run(side.change, "timed", steps=side.window.steps, diagnoses=side.first is None)
    side.first, side.wall_s = side.first or run, run.wall_s
    if run.problem or run.job is None:
        side.problem = f"The job {run.problem}"
    elif side.change != baseline and (reason := why_unapplied(side.change, baseline, run.job)):
        side.problem = reason
    elif pace := pace_of(run.job, side.window):
        side.paces.append(pace)
    else:
        side.problem = "The job ended before its warm-up did."
