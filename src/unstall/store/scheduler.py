"""Which task of which scheduler's job this process is."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

# The job's id, the task's number, the number of tasks, and how often the job was requeued.
_VARIABLES = (
    ("PMIX_NAMESPACE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", ""),
    ("SLURM_JOB_ID", "SLURM_PROCID", "SLURM_NTASKS", "SLURM_RESTART_COUNT"),
    ("PBS_JOBID", "PMI_RANK", "PMI_SIZE", ""),
    ("LSB_JOBID", "PMI_RANK", "PMI_SIZE", ""),
)


@dataclass(frozen=True)
class Task:
    job: str
    number: str | None
    requeues: str
    has_peers: bool

    @property
    def seat(self) -> str | None:
        return None if self.number is None else f"{self.number}.{self.requeues}"


def task_in(environment: Mapping[str, str]) -> Task | None:
    for names in _VARIABLES:
        job, number, count, requeues = (re.sub(r"[^\w.-]", "_", environment.get(name, ""))[:80] for name in names)
        if job and (number or names[0] != "PMIX_NAMESPACE"):  # srun sets that one too
            return Task(job, number or None, requeues or "0", bool(number) and count not in ("", "1"))
    return None
