"""Replays one short recording under many settings, and keeps the few that are worth measuring."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from unstall.analysis.host.usage import process_use
from unstall.diagnosis.gains import most_workers
from unstall.diagnosis.settings import SETTING_OF, batch_bytes, why_not
from unstall.experiments.harness.setups import NOISE, Settings, cost_of
from unstall.obstacles import obstacles_to
from unstall.results.wording import say
from unstall.simulation.model import Replay
from unstall.simulation.scenario import Setup
from unstall.wording import size

WORKERS = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
PREFETCH = (2, 4, 8, 16)
# With fewer batches than this for each worker, a recording says little of the steady state.
_BATCHES_A_WORKER = 4
_USABLE_SHARE = 0.8
# Of the training process's memory, for a worker that was not seen.
_COPIED_SHARE = 0.25


@dataclass(frozen=True)
class Candidate:
    setup: Setup
    predicted_ms: float

    @property
    def settings(self) -> Settings:
        return settings_of(self.setup)


def settings_of(setup: Setup) -> Settings:
    return {name: getattr(setup, field) for field, name in SETTING_OF.items() if setup.workers or field == "workers"}


class Shortlist:
    """For one of the replay's loaders. `predict_ms` gives the time under a setup, of any fixed amount of work."""

    def __init__(self, replay: Replay, loader: int, predict_ms: Callable[[Setup], float]) -> None:
        self.notes: list[str] = []
        self._replay, self._costs, self._predict_ms = replay, replay.costs[loader], predict_ms
        self._worker_bytes = self._bytes_a_worker()
        self.now = self._predict(self._costs.recorded)

    def _predict(self, setup: Setup) -> Candidate:
        return Candidate(setup, self._predict_ms(setup))

    def worth_measuring(self, keep_order: bool, can_apply: Callable[[Settings], bool] = bool) -> list[Candidate]:
        """The most promising first."""
        setups = [setup for setup in self._setups(keep_order) if can_apply(settings_of(setup)) and self._fits(setup)]
        candidates = self._safe(sorted(map(self._predict, setups), key=lambda each: cost_of(each.settings)))
        if not candidates:
            return []
        fastest = min(each.predicted_ms for each in candidates)

        def cheapest(within: float, fewest_workers: int = 0) -> list[Candidate]:
            good = (each for each in candidates if each.predicted_ms <= fastest * (1 + within))
            return list(itertools.islice((each for each in good if each.setup.workers >= fewest_workers), 1))

        (likely,) = cheapest(NOISE / 2)
        # The replay may be wrong either way, so settings on each side of its choice are measured too.
        workers = likely.setup.workers
        chosen = [likely, *cheapest(3 * NOISE, workers + 1), *cheapest(NOISE, 2 * workers), *cheapest(3 * NOISE)]
        return [each for each in dict.fromkeys(chosen) if each.settings != self.now.settings]

    def _safe(self, candidates: list[Candidate]) -> list[Candidate]:
        """Those that leave the data as it is. A note names the edit that would allow a faster one."""
        loader, ranks = self._costs.loader.settings, self._replay.rank.world_size
        found = {each: obstacles_to(loader, each.settings, ranks=ranks) for each in candidates}
        safe = [each for each in candidates if not found[each]]
        fastest = min(each.predicted_ms for each in (self.now, *safe))
        for candidate in candidates:
            if candidate.predicted_ms < fastest * (1 - NOISE):
                obstacle = found[candidate][0]
                self.notes.append(f"{say(why_not(obstacle))} {obstacle.edit}.")
                break
        return safe

    def _setups(self, keep_order: bool) -> list[Setup]:
        now, batches = self._costs.recorded, len(self._costs.loader.delivered)
        most = min(most_workers(self._replay.recorded.cores), max(2, batches // _BATCHES_A_WORKER))
        orders = {now.in_order} if keep_order or self._costs.loader.settings.in_order is None else {True, False}
        can_persist = now.keeps_workers or not self._costs.is_rebuilt
        return [
            Setup(workers, prefetch, keeps, in_order)
            for workers in WORKERS
            if workers <= most
            for prefetch in (PREFETCH if workers else PREFETCH[:1])
            for keeps in ({now.keeps_workers, can_persist} if workers else {False})
            for in_order in (orders if workers > 1 else {True})
        ]

    def _fits(self, setup: Setup) -> bool:
        host, now = self._replay.processors.host, self._costs.recorded
        queued = (setup.workers * setup.prefetch - now.workers * now.prefetch) * batch_bytes(self._costs)
        needs = {
            "/dev/shm": (queued, host.shm_free_bytes),
            "memory": (queued + (setup.workers - now.workers) * self._worker_bytes, host.memory_free_bytes),
        }
        for name, (more, free) in needs.items():
            if free is not None and more > _USABLE_SHARE * free:
                note = (
                    f"Some settings were left out, since they would not fit in the {size(free)} of {name} that is free."
                )
                self.notes += [note] * (note not in self.notes)
                return False
        return True

    def _bytes_a_worker(self) -> float:
        uses = process_use(self._replay.rank)
        of_workers = [float(use.memory_bytes) for use in uses if use.role == "worker" and use.memory_bytes]
        return max(of_workers or [_COPIED_SHARE * (use.memory_bytes or 0) for use in uses] or [0])
