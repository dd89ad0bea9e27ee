import random

import numpy as np
import pytest
from support.recordings import Rank, job_of


@pytest.mark.parametrize("days_since_boot", [0, 0.37, 3.1, 41.7, 400.3])
def test_no_step_is_shorter_than_its_planted_work(monkeypatch, days_since_boot):
    """A step's row and its forward pass's mark have the same instant, and must not be rounded apart."""
    monkeypatch.setattr("support.recordings.ORIGIN", round(days_since_boot * 86400e9) + 123_456_789)
    draw, rank = random.Random(0), Rank()
    planted = [draw.uniform(5, 15) for _ in range(500)]
    for ms in planted:
        rank.step(ms)
        rank.spend(1)
    steps = job_of(rank).lead.steps
    assert (steps.end - steps.start)[1:] * 1000 == pytest.approx(np.array(planted[1:]) + 1, abs=1e-3)
