"""What is wrong with a run although waiting does not show it."""

from __future__ import annotations

from unstall.analysis.job import Job
from unstall.diagnosis.hazards import data, memory, ranks
from unstall.diagnosis.hazards.hazard import FoundHazard

_FINDERS = (
    ranks.uneven_ranks,
    data.duplicate_data,
    data.replayed_data,
    data.streaming_mistakes,
    memory.memory_growth,
    memory.shm_pressure,
)


def find_hazards(job: Job) -> list[FoundHazard]:
    return [hazard for find in _FINDERS for hazard in find(job)]
