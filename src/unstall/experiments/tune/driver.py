"""Checks the request, and has the search run on the target's loader."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from unstall.analysis.job import analyse
from unstall.capture.options import Options
from unstall.diagnosis.caveats import untimed_reason
from unstall.errors import UnstallError
from unstall.experiments.harness.step import Step
from unstall.experiments.harness.takeover import Rules
from unstall.experiments.harness.target import Target, Task, parse_target, run_task
from unstall.experiments.launcher.job import temporary_run
from unstall.experiments.trials.change import Change
from unstall.experiments.trials.runs import Runner
from unstall.experiments.trials.search import Search
from unstall.experiments.tune.results import Request, Trial, Tuning, as_code, conclude
from unstall.results.wording import say
from unstall.settings import Setting
from unstall.simulation.model import Replay
from unstall.sources.recorded.run import open_run

_LAUNCHERS = frozenset({"torchrun", "accelerate", "deepspeed", "composer", "srun", "mpirun", "mpiexec"})
_ONE_RANK_ONLY = "tune measures one process: for several ranks, use `unstall try`."
_JOINS_OTHER_RANKS = "The script joins a job of several ranks, which tune cannot measure: use `unstall try`."


def tuning_target(words: Sequence[str]) -> Target:
    is_launcher = os.path.basename(words[0]) in _LAUNCHERS or "torch.distributed.run" in words[:3]
    if is_launcher or os.environ.get("WORLD_SIZE", "1") not in ("", "1"):
        raise UnstallError(_ONE_RANK_ONLY)
    if not os.path.exists(words[0]) and shutil.which(words[0]):
        raise UnstallError(f"{words[0]} is a program: give tune the script itself, as in `unstall tune train.py`.")
    return parse_target(words)


def step_of_run(folder: Path) -> Step:
    """All that the training loop did for one batch, outside its loaders."""
    job = analyse(open_run(folder))
    if job.ranks[0].world_size > 1:
        raise UnstallError(f"{folder} has several ranks, and {_ONE_RANK_ONLY}")
    if not job.is_timed:
        raise UnstallError(f"{say(untimed_reason(job))} Give the step's length with --step-ms.")
    rank = job.lead
    batches = sum(len(loader.delivered) for loader in rank.loaders if not loader.is_inner)
    seconds = rank.loop_s - sum(loader.lost_s for loader in rank.loaders)
    on_cpu, _, threads = Replay(rank).host
    return Step(seconds / max(1, batches or len(rank.steps)) * 1000, on_cpu, round(threads))


def tune(target: Target, request: Request, on_progress: Callable[[int, int], None], pick: str | None = None) -> Tuning:
    if request.step is None and (target.script is None or pick is not None):
        what = "A factory has no step to time" if target.script is None else "With --loader no step is run"
        raise UnstallError(f"{what}: give the step's length with --step-ms or --from.")
    rules = Rules(pick, times_steps=request.step is None, if_distributed=_JOINS_OTHER_RANKS)
    with temporary_run() as folder:
        task = Task("unstall.experiments.tune.task:search", {"request": asdict(request), "folder": str(folder)}, rules)
        options = Options(str(folder))
        found = run_task(target, task, lambda counts: on_progress(*counts), options=options, records_itself=True)
    return conclude(found["loader"], found["step_ms"], [Trial(**each) for each in found["trials"]], found["notes"])


def on_real_steps(tuning: Tuning, runner: Runner) -> Tuning:
    """Has the winner measured on the job itself, which overrules the simulated step."""
    now = tuning.trials[0].settings
    settings = [Setting(name, value, tuning.loader) for name, value in tuning.best.items() if now.get(name) != value]
    change = Change(tuple(settings))
    try:
        search = Search(runner, [change])
    except UnstallError as error:
        return replace(tuning, notes=[*tuning.notes, f"Real steps could not be timed. {error}"])
    search.try_each([change])
    (real,) = search.trials
    notes = [*filter(None, [real.problem, real.data_reason]), *search.notes, *tuning.notes]
    if real.speedup is None or not real.is_kept:
        return replace(tuning, keep=True, speedup=1.0, best=now, code=as_code(now), notes=notes, real=real)
    return replace(tuning, speedup=real.speedup, notes=notes, real=real)
