"""Small training jobs, each with one fault or none. The tests diagnose them; benchmarks/accuracy.py also fixes them."""

from scenarios import boundaries, healthy, job, loop, workers  # noqa: F401
from scenarios.kit import SCENARIOS

__all__ = ["SCENARIOS"]
