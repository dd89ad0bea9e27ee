"""Ranks that will not end an epoch together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from unstall.analysis.job import Job
from unstall.diagnosis.hazards.hazard import FoundHazard
from unstall.messages import message


def uneven_ranks(job: Job) -> Iterator[FoundHazard]:
    """A rank whose loader ran out in an epoch in which another rank got more batches."""
    if not any(rank.placement.in_group for rank in job.ranks):
        return
    by_loader = defaultdict(list)
    for rank in job.ranks:
        for place, loader in enumerate(rank.loader_stats):
            if loader.is_trained_on:
                by_loader[place, loader.name].append((rank.number, loader.epochs))
    for (_, name), ranks in by_loader.items():
        epochs = min(len(rows) for _, rows in ranks)
        batches, ran_out = (
            np.array([getattr(rows, column)[:epochs] for _, rows in ranks]) for column in ("batches", "ran_out")
        )
        is_short = ran_out & (batches < batches.max(axis=0))
        if is_short.any():
            epoch = int(is_short.any(axis=0).argmax())
            short = [rank for (rank, _), flag in zip(ranks, is_short[:, epoch], strict=True) if flag]
            fewest, most = batches[is_short[:, epoch], epoch].min(), batches[:, epoch].max()
            evidence = message("uneven_ranks.count", epoch=epoch + 1, ranks=short, fewest=fewest, most=most)
            title = message("uneven_ranks.title", name=name)
            yield FoundHazard("uneven_ranks", title, [evidence], message("uneven_ranks.fix"), name, short)
