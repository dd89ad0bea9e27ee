"""The changes that are worth a trial, from a diagnosis and a replay of the loaders."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from unstall.analysis.job import Job
from unstall.diagnosis import thresholds
from unstall.diagnosis.diagnose import Diagnosis
from unstall.diagnosis.gains import why_unreliable
from unstall.diagnosis.settings import changed_settings, for_loader
from unstall.experiments.harness.shortlist import Shortlist
from unstall.experiments.trials.change import Change
from unstall.simulation.model import Replay
from unstall.simulation.scenario import Setup

MOST_AT_ONCE = 4
SMALLEST_PROMISE = 1.05  # a smaller gain takes more runs to prove than it is worth
_SETUPS_OF_A_LOADER = 2


def suggestions(job: Job, diagnosis: Diagnosis) -> list[Change]:
    """The most promising first."""
    fixes = [each.fix for each in (*diagnosis.findings, *diagnosis.minor) if not each.changes_numerics]
    gains = {
        Change(tuple(fix.settings), tuple(fix.variables.items())): fix.gain.speedup if fix.gain else SMALLEST_PROMISE
        for fix in fixes
    }
    gains |= {
        change: gain
        for change, gain in _replayed(job)
        if all(set(change.settings) != set(each.settings) for each in gains)
    }
    promising = [change for change, gain in gains.items() if change and gain >= SMALLEST_PROMISE]
    return sorted(promising, key=lambda change: -gains[change])


def _replayed(job: Job) -> Iterator[tuple[Change, float]]:
    """A finding names the one setting for its cause. The best may be several together."""
    if job.is_traced or not job.is_timed:
        return
    replay = max(map(Replay, job.detailed), key=lambda each: each.own_s)
    if why_unreliable(replay):
        return
    for number, costs in enumerate(replay.costs):
        loader, rank = costs.loader, replay.rank
        if loader.settings.is_dataloader and loader.lost_s >= thresholds.MINOR_SHARE * rank.loop_s:
            shortlist = Shortlist(replay, number, functools.partial(_loop_ms, replay, number))
            for each in shortlist.worth_measuring(keep_order=not rank.trains_on(loader))[:_SETUPS_OF_A_LOADER]:
                settings = for_loader(rank, loader, changed_settings(costs, each.setup))
                yield Change(tuple(settings)), shortlist.now.predicted_ms / each.predicted_ms


def _loop_ms(replay: Replay, loader: int, setup: Setup) -> float:
    return replay.play(replay.recorded.with_setup(loader, setup)).seconds * 1000
