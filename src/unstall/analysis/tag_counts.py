"""Joins what `unstall.tag` recorded to a loader's batches."""

from __future__ import annotations

import numpy as np

from unstall.analysis.arrays import sum_by
from unstall.analysis.joins import find_rows
from unstall.analysis.stacks import TRAINER
from unstall.store.columns import Array, Columns
from unstall.store.reader import ProcessLog, rows_of
from unstall.store.tables import NEXT_TAGS, TAGS


def tag_counts(logs: list[ProcessLog], epochs: Columns, batches: Columns) -> dict[str, Array]:
    """For each tag, its count in each of a loader's `batches`: 0 where it is absent. `logs` are the trainer's."""
    made, pulled = rows_of(logs, TAGS), rows_of(logs[: TRAINER + 1], NEXT_TAGS)
    if not len(made) and not len(pulled):
        return {}
    of_made = find_rows(*((rows.process, rows.in_process, rows.generation, rows.seq) for rows in (batches, made)))
    of_pulled = find_rows(
        (epochs.id[batches.epoch], batches.worker, batches.seq), (pulled.epoch, pulled.worker, pulled.seq)
    )
    tags = Columns.join(
        Columns(process=rows.process, name=rows.name, count=rows.count, batch=batch)[batch >= 0]
        for rows, batch in ((made, of_made), (pulled, of_pulled))
    )
    # Each process numbers the names in its own way.
    pairs, pair = np.unique(np.column_stack([tags.process, tags.name]), axis=0, return_inverse=True)
    names = {process: logs[process].names() for process in set(pairs[:, 0].tolist())}
    texts, text = np.unique([names[process].get(name, "") for process, name in pairs.tolist()], return_inverse=True)
    text = text[pair.ravel()]
    return {
        name: sum_by(tags.batch[text == number], tags.count[text == number], len(batches))
        for number, name in enumerate(texts.tolist())
    }
