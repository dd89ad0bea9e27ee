"""Workers are ready to run, but something that can be removed keeps them off the cores."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from unstall.diagnosis.finding import Claim, Fix, Gain
from unstall.diagnosis.suspect import Suspect
from unstall.simulation.scenario import Scenario
from unstall.wording import counted, duration, figure, percent

SMALLEST_QUEUED_SHARE = 0.15
# An allocation is seldom the user's to change, so it is named only when workers queue this much.
QUEUED_SHARE_FOR_AN_ALLOCATION = 0.35
SMALLEST_THROTTLED_SHARE = 0.05
SMALLEST_FOREIGN_CORES = 0.35


def cpu_contention(suspect: Suspect) -> Iterator[Claim]:
    queued = suspect.loader.queued_share
    if queued < SMALLEST_QUEUED_SHARE:
        return
    fixed, alone = (_without_limits(suspect, start, queued) for start in (suspect.then(), suspect.alone()))
    if not fixed:
        return
    savings = np.diff([0, *(suspect.saving(scenario) for scenario, _, _ in fixed)])
    lost = suspect.take(fixed[-1][0])
    limits = [fixed[place] for place in np.argsort(-savings) if savings[place] >= savings.max() / 4]
    gain = suspect.gain(alone[-1][0])
    if gain and alone[-1][0].setups[suspect.number].single_threaded:  # the pool may have been doing real work
        gain = Gain(gain.speedup, min(1.0, gain.low), gain.high)
    yield suspect.claim(
        "cpu_contention",
        f"The {suspect.label} waits for a core",
        lost,
        suspect.waits_in("sampling", "collating"),
        [
            f"While making batches it was runnable but not running {percent(queued)} of the time.",
            *(why for _, why, _ in limits),
        ],
        Fix(" ".join(fix for _, _, fix in limits), gain),
    )


def _without_limits(suspect: Suspect, scenario: Scenario, queued: float) -> list[tuple[Scenario, str, str]]:
    """The scenario as each limit in turn is lifted, with what the limit is and how to lift it."""
    processors, loop_s = suspect.replay.processors, suspect.rank.loop_s
    host, cores, given = processors.host, processors.cores, processors.given
    lifted = []

    def lift(changed: Scenario, why: str, fix: str) -> None:
        nonlocal scenario
        scenario = changed
        lifted.append((changed, why, fix))

    allowed = min(given, host.quota_cores or given)
    if cores.for_workers < allowed:
        lift(
            scenario.with_cores(count=allowed, for_workers=allowed),
            f"Its affinity confines it to {cores.for_workers:g} of the job's {given} cores.",
            "Remove the os.sched_setaffinity call or the library setting (OMP_PROC_BIND, KMP_AFFINITY) that pins it.",
        )
    if allowed < given and (host.throttled_s or 0) >= SMALLEST_THROTTLED_SHARE * loop_s:
        lift(
            scenario.with_cores(count=given, for_workers=given),
            f"The control group's quota of {figure(allowed)} cores throttled the job for {duration(host.throttled_s)}.",
            "Raise the container's CPU limit.",
        )
    if host.foreign_cores >= SMALLEST_FOREIGN_CORES:
        lift(
            scenario.with_cores(neighbours=processors.other_ranks),
            f"Other processes used {figure(host.foreign_cores)} of the job's {counted(given, 'core')}.",
            "Stop those processes, or move them to other cores.",
        )
    if suspect.costs.share_without_pool < 1:
        lift(
            scenario.with_setup(suspect.number, single_threaded=True),
            f"Each worker runs a pool of threads, and together they are more than the {counted(given, 'core')}.",
            "One thread a worker: OMP_NUM_THREADS=1, OPENBLAS_NUM_THREADS=1, cv2.setNumThreads(0).",
        )
    machine = host.machine_cores or given
    if not lifted and given < machine and queued >= QUEUED_SHARE_FOR_AN_ALLOCATION:
        more = min(machine, max(given, suspect.setup.workers) + 1)
        lift(
            scenario.with_cores(count=more, for_workers=more),
            f"The job was started on {given} of the machine's {machine} cores.",
            f"Give it {more} (taskset, --cpus-per-task, or the launcher's binding).",
        )
    return lifted
