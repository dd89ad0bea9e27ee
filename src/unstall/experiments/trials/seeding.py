"""Runs in the job: seeds its global generators, so that both sides draw alike. A seed of the job's own comes later."""

from __future__ import annotations

import os
import random
from typing import Any

from unstall.capture.hooking.guard import Guard
from unstall.capture.recorder import Recorder
from unstall.capture.state.identity import rank_in


def install(recorder: Recorder, guard: Guard, torch: Any) -> None:
    seed = place.rank if (place := rank_in(os.environ)) else 0
    torch.manual_seed(seed)
    random.seed(seed)
    recorder.when_imported("numpy.random", guard, lambda module: module.seed(seed))
