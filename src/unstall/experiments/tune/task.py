"""The task that runs in the target's process: record the loader as it is, then measure the shortlisted settings."""

from __future__ import annotations

import dataclasses
import functools
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from unstall.analysis.job import analyse
from unstall.capture.install import recording
from unstall.capture.loaders.overrides import change, why_impossible
from unstall.capture.options import Options
from unstall.diagnosis.settings import side_effects
from unstall.errors import UnstallError
from unstall.experiments.harness.loaders import length_of, seed_generators, seed_loader, stop_iterator
from unstall.experiments.harness.loop import SimulatedStep, run_epoch
from unstall.experiments.harness.setups import Settings
from unstall.experiments.harness.shortlist import Shortlist
from unstall.experiments.harness.step import Step
from unstall.experiments.harness.takeover import Taken
from unstall.experiments.tune.results import Request, Trial, as_code
from unstall.results.wording import say_each
from unstall.simulation.model import Replay
from unstall.simulation.scenario import Setup
from unstall.sources.recorded.run import open_run

MOST_TRIALS = 4
FEWEST_BATCHES = 10
_BATCHES_A_WORKER = 6


@dataclasses.dataclass(frozen=True)
class Timed:
    batches: int
    epoch_batches: int | None
    ms: float  # for one batch, with its share of the epoch's start and end


def search(taken: Taken, arguments: dict[str, Any], progress: Callable[[Any], None]) -> dict[str, Any]:
    request, folder, loader = Request(**arguments["request"]), arguments["folder"], taken.batches
    if not isinstance(loader, DataLoader):
        raise UnstallError(f"{taken.name} is not a DataLoader, so it has no settings to tune: try `unstall bench`.")
    step = Step(**given) if (given := arguments["request"]["step"]) else taken.step
    if step is None:
        raise UnstallError("No real step could be timed before the script ended: give it with --step-ms or --from.")
    torch.set_num_threads(step.threads)
    deadline, slice_s = time.monotonic() + request.budget_s, request.budget_s / (MOST_TRIALS + 1)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    timed = functools.partial(time_loader, loader, step=SimulatedStep(step), batches=request.batches, seconds=slice_s)

    progress([0, MOST_TRIALS])
    with recording(Options(folder)):
        now = timed({}, reopen=False)
    replay = Replay(analyse(open_run(Path(folder))).lead)
    if not replay.costs:
        raise UnstallError(f"The workers of the {taken.name} loader left no record, so there is nothing to tune by.")
    shortlist = Shortlist(replay, 0, functools.partial(batch_ms, replay, now.epoch_batches))
    candidates = shortlist.worth_measuring(request.keep_order, functools.partial(_is_possible, loader))
    if loader.persistent_workers and now.epoch_batches:
        now = timed({})  # the recording holds the workers' first start, which later epochs lack
    trials = [Trial(shortlist.now.settings, shortlist.now.predicted_ms, now.ms, now.batches, [])]
    notes = shortlist.notes
    for candidate in candidates:
        if time.monotonic() > deadline:
            notes.append(f"The time budget ended before {as_code(candidate.settings)} was timed.")
            continue
        progress([len(trials), len(candidates) + 1])
        result, effects = timed(candidate.settings), say_each(side_effects(replay.costs[0], candidate.setup))
        trials.append(Trial(candidate.settings, candidate.predicted_ms, result.ms, result.batches, effects))
    return {"loader": taken.name, "step_ms": step.ms, "trials": list(map(dataclasses.asdict, trials)), "notes": notes}


def batch_ms(replay: Replay, epoch_batches: int | None, setup: Setup) -> float:
    """Predicted from a part of one epoch, with each batch's share of a whole epoch's start."""
    costs, warm = replay.costs[0], dataclasses.replace(setup, start=0, keeps_workers=True)
    boundary = filling = costs.typical_s * bool(setup.workers)
    steady = replay.play(replay.recorded.with_setup(0, warm)).seconds
    if setup.workers and not setup.keeps_workers:
        boundary += replay.play(replay.recorded.with_setup(0, setup)).seconds - steady
    return 1000 * (
        (steady - filling) / len(costs.loader.delivered) + (boundary / epoch_batches if epoch_batches else 0)
    )


def time_loader(
    loader: Any, settings: Settings, step: SimulatedStep | None, batches: int, seconds: float, reopen: bool = True
) -> Timed:
    """Takes about `batches`, or for about `seconds`. Every trial gets the same samples."""
    change(loader, settings)
    workers = max(1, loader.num_workers)
    batches = max(batches, _BATCHES_A_WORKER * workers)
    seed_generators(0)
    seed_loader(loader, 0)
    start, arrivals = time.monotonic(), []
    iterator, length = iter(loader), length_of(loader)
    try:
        for _, arrived, _ in run_epoch(iterator, step):
            arrivals.append(arrived)
            count = len(arrivals)
            is_late = arrivals[-1] - arrivals[0] > seconds and count >= max(FEWEST_BATCHES, 2 * workers)
            # Workers deliver in turn, so their pace shows only once each has given as many batches.
            if (count >= batches or is_late) and count % workers == 0 and count != length:
                ending = None
                break
        else:
            length, ending = len(arrivals), time.monotonic()
        if not arrivals:
            raise UnstallError("The loader gave no batches.")
        opening = arrivals[0] - start
        if loader.persistent_workers and length and reopen:
            again = time.monotonic()
            next(iter(loader), None)
            opening = min(opening, time.monotonic() - again)
    finally:
        stop_iterator(loader, iterator)
    if ending is not None:
        return Timed(len(arrivals), length, (opening + ending - arrivals[0]) / len(arrivals) * 1000)
    steady = (arrivals[-1] - arrivals[workers - 1]) / (len(arrivals) - workers)
    return Timed(len(arrivals), length, (steady + (opening / length if length else 0)) * 1000)


def _is_possible(loader: Any, settings: Settings) -> bool:
    changed = {name: value for name, value in settings.items() if getattr(loader, name, True) is not value}
    return why_impossible(loader, loader.num_workers, changed) is None
