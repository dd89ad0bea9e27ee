"""All lost time, by bucket and stack."""

from __future__ import annotations

from collections import defaultdict

from unstall.analysis.ledger import Bucket
from unstall.analysis.lines import bucket_profile
from unstall.analysis.stacks import Stack
from unstall.analysis.trainer import Trainer

_SMALLEST_S = 1e-9


def lost_stacks(trainers: list[Trainer]) -> dict[str, dict[Stack, float]]:
    """Seconds, as a mean over these ranks. Time in which no sample was taken has the empty stack."""
    found: dict[str, dict[Stack, float]] = defaultdict(lambda: defaultdict(float))
    for trainer in trainers:
        for bucket, lost in zip(Bucket, trainer.lost.tolist(), strict=True):
            if lost > 0:
                profile = bucket_profile(trainer, bucket)
                seconds = [(stack, sum(states)) for stack, states in profile.seconds.items()]
                for stack, each in [*seconds, ((), lost - profile.total)]:
                    if each > _SMALLEST_S:
                        found[bucket.name][stack] += each / len(trainers)
    return found
