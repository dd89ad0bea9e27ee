"""Tells evaluation from other steps that do not train, such as acting in an environment."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from unstall.analysis.rank import Rank
from unstall.timeline.arrays import count_before, stretches, sums_between, take
from unstall.timeline.stacks import NO_STACK, Stack, packages_of
from unstall.timeline.table import Flags, Floats, Integers, Intervals

_EVALUATES = re.compile(r"(^|_)(eval(uat[a-z]+)?|val(id|idat[a-z]+)?)(_|$)|^test$")
_ACTS = re.compile(r"(^|_)(act|actions?|rollouts?|collect|play|explore|generate)(_|$)")
_STEPS_AN_ENVIRONMENT = re.compile(r"env\w*\.step\(")
_ENVIRONMENTS = {"gym", "gymnasium", "envpool", "dm_env", "pettingzoo"}


@dataclass(frozen=True, eq=False)
class Evaluations(Intervals):
    """Each is an unbroken series of steps, in a job that also trains."""

    steps: Integers
    busy: Floats  # the seconds that are not lost
    stack: Integers  # of its first call to the model


def evaluations_of(rank: Rank, *, of_any_kind: bool = False) -> Evaluations:
    """With `of_any_kind`, acting and generating count too."""
    steps = rank.steps
    # A trace does not show the mode or the caller of a step.
    if steps.is_eval.all() or not steps.is_eval.any() or rank.timeline.traced:
        return Evaluations.of()
    first, last = stretches(steps.is_eval)
    bounds, is_eval = np.append(first, len(steps)), steps.is_eval[first]
    busy = sums_between((steps.seconds - steps.lost - steps.profiling).clip(min=0), bounds)[is_eval]
    is_fed = 2 * sums_between(_fed_by_other_loaders(rank).astype(float), bounds)[is_eval] > np.diff(bounds)[is_eval]
    first, last, calls = first[is_eval], last[is_eval], rank.timeline.inference_calls
    call = count_before(calls.time, steps.end[last], or_at=True) - 1
    call[take(calls.time, call, -np.inf) < steps.start[first]] = -1
    found = Evaluations(steps.start[first], steps.end[last], last + 1 - first, busy, take(calls.stack, call, NO_STACK))
    if of_any_kind:
        return found
    numbers, place = np.unique(found.stack, return_inverse=True)
    by_name = np.array([_by_name(rank.stacks.stack(number)) for number in numbers.tolist()])[place]
    by_mode = (by_name == 0) & take(calls.in_eval_mode, call, False)
    if (by_mode & ~is_fed).any() and _steps_an_environment(rank, found[by_mode & ~is_fed]):
        by_mode[:] = False
    return found[is_fed | (by_name > 0) | by_mode]


def _fed_by_other_loaders(rank: Rank) -> Flags:
    """For each step, whether its batch came from a loader that is not trained on."""
    is_fed = np.zeros(len(rank.steps), dtype=bool)
    for loader, stats in zip(rank.loaders, rank.loader_stats, strict=True):
        if not stats.is_trained_on:
            is_fed[loader.delivered.step[loader.delivered.step >= 0]] = True
    return is_fed


def _by_name(stack: Stack) -> int:
    """1 if the innermost function with a telling name evaluates, -1 if it acts, and 0 if there is none."""
    for line in stack:
        if _EVALUATES.search(line.function):
            return 1
        if _ACTS.search(line.function):
            return -1
    return 0


def _steps_an_environment(rank: Rank, series: Intervals) -> bool:
    lines = {line for stack in rank.stacks.spread(series.start, series.end, series.seconds).seconds for line in stack}
    return bool(_ENVIRONMENTS & packages_of(lines)) or any(_STEPS_AN_ENVIRONMENT.search(line.source) for line in lines)
