"""A row for each step and for each batch. The names are the exported columns; what is unknown is masked."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from unstall.analysis.arrays import take
from unstall.analysis.job import Job
from unstall.analysis.job_clock import JobClock
from unstall.analysis.ledger import Bucket
from unstall.analysis.loaders import Loader
from unstall.analysis.slices import lost_in_slices
from unstall.analysis.step_range import StepRange
from unstall.analysis.tag_counts import tag_counts
from unstall.analysis.trainer import Trainer
from unstall.store.columns import Array, Columns
from unstall.timeline.codes import UNKNOWN

Table = dict[str, Array]


def step_tables(job: Job, chosen: StepRange) -> Iterator[Table]:
    """One for each rank."""
    clock = JobClock(job)
    for trainer in job.trainers:
        rows, timeline = chosen.rows(trainer), trainer.timeline
        steps, zero = trainer.steps[rows.start : rows.stop], clock.zero(trainer.log)
        edges = np.append(steps.start, steps.end[-1] if len(steps) else trainer.end)
        ledger = lost_in_slices(timeline.replace(lost=timeline.end - timeline.start), edges)
        yield {
            "rank": np.full(len(steps), trainer.rank),
            "step": np.arange(rows.start, rows.start + len(steps)) + 1,
            "is_evaluation": steps.is_eval,
            "start_s": steps.start - zero,
            "duration_s": steps.end - steps.start,
            "lost_s": _lost(trainer, steps),
            **{f"{bucket.name}_s": ledger[:, bucket] for bucket in Bucket},
        }


def batch_tables(job: Job, chosen: StepRange) -> Iterator[Table]:
    """One for each loader of each rank, all with the same columns."""
    clock = JobClock(job)
    names = sorted({name for _, _, counts in _tagged_loaders(job) for name in counts})
    for trainer, loader, counts in _tagged_loaders(job):
        pulls = pulls_for(loader, trainer, chosen)
        none = np.zeros(len(loader.batches))
        tagged = {f"tag_{name}": _known(take(counts.get(name, none), pulls.batch, np.nan)) for name in names}
        yield {**_batch_table(trainer, loader, pulls, clock.zero(trainer.log)), **tagged}


def _tagged_loaders(job: Job) -> Iterator[tuple[Trainer, Loader, dict[str, Array]]]:
    for trainer in job.one_at_a_time():
        for loader in trainer.loaders:
            yield trainer, loader, tag_counts(trainer.logs, loader.epochs, loader.batches)


def pulls_for(loader: Loader, trainer: Trainer, chosen: StepRange) -> Columns:
    """The batches that these steps used, and those that were pulled meanwhile and used by none."""
    pulls, rows, (start, end) = loader.delivered, chosen.rows(trainer), chosen.window(trainer)
    is_used = (pulls.step >= rows.start) & (pulls.step < rows.stop)
    return pulls[is_used | ((pulls.step < 0) & (pulls.end > start) & (pulls.start < end))]


def _batch_table(trainer: Trainer, loader: Loader, pulls: Columns, zero: float) -> Table:
    made = loader.batches

    def seconds(column: Array) -> Array:
        return _known(take(column, pulls.batch, np.nan))

    def count(column: Array) -> Array:
        return _known(take(column, pulls.batch, UNKNOWN))

    return {
        "rank": np.full(len(pulls), trainer.rank),
        "loader": np.full(len(pulls), loader.name, dtype=object),
        "epoch": pulls.epoch + 1,
        "batch": pulls.place + 1,
        "step": _known(np.where(pulls.step < 0, UNKNOWN, pulls.step + 1)),
        "worker": _known(pulls.worker),
        "asked_s": pulls.start - zero,
        "wait_s": pulls.end - pulls.start,
        "lost_s": _lost(trainer, pulls),
        "begun_s": seconds(made.start - zero),
        "fetch_s": seconds(made.end - made.start),
        "collate_s": seconds(made.collate),
        "on_cpu_s": seconds(made.cpu),
        "blocked_s": seconds(made.blocked),
        "waiting_for_core_s": seconds(made.run_queue),
        "slowest_sample_s": seconds(made.slowest),
        "slowest_sample_index": count(
            np.where(loader.settings.iterable | np.isnan(made.slowest), UNKNOWN, made.slowest_index)
        ),
        "samples": count(made.samples),
        "tokens": count(made.tokens),
        "bytes": count(made.nbytes),
    }


def _lost(trainer: Trainer, rows: Columns) -> Array:
    return np.ma.MaskedArray(rows.lost, np.full(len(rows), not trainer.is_timed))


def _known(values: Array) -> Array:
    return np.ma.MaskedArray(values, np.isnan(values) if values.dtype.kind == "f" else values < 0)
