"""Short real runs of the job, in the sandbox and within a budget."""

from __future__ import annotations

import contextlib
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import IO

from unstall.analysis.job import Job, NothingRecorded, analyse
from unstall.analysis.ranks.failure import find_failure
from unstall.capture.options import Options
from unstall.diagnosis.diagnose import Diagnosis, diagnose
from unstall.experiments.launcher.job import JobSpec, run_job, temporary_run
from unstall.experiments.trials import fingerprints
from unstall.experiments.trials.change import Change
from unstall.masking import mask_message
from unstall.results.hang import find_hang
from unstall.sources.recorded.run import open_run
from unstall.wording import duration

# With no budget given, it is this many times the first run, and no less than this long.
BUDGET_RUNS, SHORTEST_BUDGET_S = 20, 180.0
_LONGEST_FIRST_RUN_S = 3600.0
# A changed job counts as hung after this many times the longest run before it, and this long more.
_PATIENCE, _MORE_PATIENCE_S = 3, 20.0
_LOG_TAIL_BYTES = 4096
_SEEDING = "unstall.experiments.trials.seeding"
_FINGERPRINTING = "unstall.experiments.trials.fingerprinting"


@dataclass(frozen=True)
class Run:
    job: Job | None  # None if nothing trained
    wall_s: float
    problem: str | None
    diagnosis: Diagnosis | None = None
    prints: fingerprints.Fingerprints | None = None

    @property
    def ended_by_itself(self) -> bool:
        return self.job is not None and not any(rank.process.stopped for rank in self.job.ranks)


class Runner:
    def __init__(
        self, command: Sequence[str], budget_s: float | None, force: bool, on_progress: Callable[[str], None]
    ) -> None:
        self.command, self.budget_s, self.force = list(command), budget_s, force
        self._on_progress, self._began = on_progress, time.monotonic()
        self._count, self._longest_s = 0, 0.0

    @property
    def left_s(self) -> float:
        return (self.budget_s or SHORTEST_BUDGET_S) - (time.monotonic() - self._began)

    def run(
        self,
        change: Change,
        purpose: str,
        *,
        steps: int | None = None,
        seconds: float | None = None,
        diagnoses: bool = False,
        checks: bool = False,
    ) -> Run:
        """`checks` fingerprints the data, which slows the job."""
        self._count += 1
        left = f" (up to {max(self.left_s, self._longest_s):,.0f} s left)" if self.budget_s else ""
        self._on_progress(f"run {self._count}, {purpose}: {change}{left}")
        timeout_s, began = self._timeout_s(change, seconds or 0, checks), time.monotonic()
        with temporary_run() as folder, tempfile.TemporaryFile() as log:
            settings, hooks = list(map(str, change.settings)), [_SEEDING, *[_FINGERPRINTING] * checks]
            options = Options(str(folder), steps, seconds, settings, self.force, more_hooks=hooks)
            env = {"PYTHONHASHSEED": "0", **dict(change.variables)}
            spec = JobSpec([*self.command, *change.arguments], options, env, sandboxed=True, timeout_s=timeout_s)
            code = job = None
            with contextlib.suppress(TimeoutError):
                code = run_job(spec, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            with contextlib.suppress(NothingRecorded):
                job = analyse(open_run(folder))
            problem = _problem(job, code, timeout_s, log)
            diagnosis = diagnose(job) if job and job.detailed and diagnoses else None  # while its files are there
            prints = fingerprints.read(folder, job) if job and job.lead and checks else None
        wall_s = time.monotonic() - began
        self._longest_s = max(self._longest_s, wall_s * (problem is None))
        self.budget_s = self.budget_s or max(SHORTEST_BUDGET_S, BUDGET_RUNS * wall_s)
        return Run(job, wall_s, problem, diagnosis, prints)

    def _timeout_s(self, change: Change, seconds: float, checks: bool) -> float:
        if not self._longest_s:
            return _LONGEST_FIRST_RUN_S
        usual_s = _PATIENCE * (1 + checks) * self._longest_s + _MORE_PATIENCE_S + seconds
        compiles = any("compile" in word for word in change.words)
        return max(usual_s, self.left_s) if compiles else usual_s


def _problem(job: Job | None, code: int | None, timeout_s: float, log: IO[bytes]) -> str | None:
    """What went wrong, as the end of a sentence about the job."""
    if code is None:
        hang = job and find_hang(job)
        return f"hung. {hang.likely_cause}" if hang else f"had not finished after {duration(timeout_s)}, and was ended."
    if (failure := job and find_failure(job)) and failure.error:
        return f"crashed with {failure.error}{': ' * bool(failure.message)}{failure.message or ''}"
    if code < 0:
        return f"was ended by signal {-code}" + ", as when memory runs out" * (code == -9) + "."
    if code or job is None:
        ending = f"failed with status {code}" if code else "ended before it trained"
        return f"{ending}. Its last line was: {last}" if (last := _last_line(log)) else f"{ending}."
    return None


def _last_line(log: IO[bytes]) -> str:
    log.seek(max(0, log.seek(0, 2) - _LOG_TAIL_BYTES))
    lines = log.read().decode(errors="replace").strip().splitlines()
    return mask_message(lines[-1]) if lines else ""
