"""The sequences in a language model's batch: padded, packed, or not yet either."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from unstall.capture.hooking.inspection import leaves
from unstall.experiments.harness.batches import parts_of
from unstall.timeline.table import Array

_BOUNDS = ("cu_seqlens", "cu_seq_lens", "cu_seq_lens_q", "cu_seqlens_q")
_LENGTHS = ("seq_lens", "seq_lengths", "seqlens")
_SEGMENTS = ("segment_ids", "sequence_ids", "document_ids")
_MAX_DEPTH = 3
_MAX_PARTS = 8


def sequences_in(batch: Any) -> tuple[list[int], int | None] | None:
    """Each sequence's length, and the positions that are padding, if the batch tells. None if it has no `input_ids`."""
    holders = (_fields_with_ids(leaf) for _, leaf in leaves(batch, _parts_to_search, _MAX_DEPTH))
    found = [_measure(fields) for fields in holders if fields is not None]
    paddings = [padding for _, padding in found if padding is not None]
    lengths = [length for each, _ in found for length in each]
    return (lengths, sum(paddings) if len(paddings) == len(found) else None) if found else None


def _fields_with_ids(value: Any) -> Mapping[str, Any] | None:
    fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", None)
    return fields if isinstance(fields, Mapping) and fields.get("input_ids") is not None else None


def _parts_to_search(value: Any) -> list[tuple[Any, Any]] | None:
    """A long container is searched only if it holds mappings, as a list of samples does."""
    parts = parts_of(value) if _fields_with_ids(value) is None else None
    if parts and len(parts) > _MAX_PARTS and not any(isinstance(part, Mapping) for _, part in parts[:_MAX_PARTS]):
        return None
    return parts


def _measure(batch: Mapping[str, Any]) -> tuple[list[int], int | None]:
    ids = batch["input_ids"]
    widths = _widths(ids)
    lengths = _lengths(batch, sum(widths))
    if lengths is None:
        is_ragged = isinstance(ids, list | tuple) or getattr(ids, "is_nested", False)
        return widths, 0 if is_ragged else None
    lengths = lengths[lengths > 0]
    return lengths.tolist(), max(0, sum(widths) - int(lengths.sum()))


def _widths(ids: Any) -> list[int]:
    if getattr(ids, "is_nested", False):
        ids = ids.unbind()
    if isinstance(ids, list | tuple):
        return [width for row in ids for width in _widths(row)] if ids and np.ndim(ids[0]) else [len(ids)]
    shape = tuple(getattr(ids, "shape", ()))
    return [shape[-1]] * int(np.prod(shape[:-1])) if shape else []


def _lengths(batch: Mapping[str, Any], positions: int) -> Array | None:
    def first(names: tuple[str, ...], size: int | None = None) -> Array | None:
        found = (_as_array(batch[name]) for name in names if batch.get(name) is not None)
        return next((array for array in found if array is not None and size in (None, array.size)), None)

    if (bounds := first(_BOUNDS)) is not None:
        return np.diff(bounds).ravel()
    if (lengths := first(_LENGTHS)) is not None:
        return lengths.ravel()
    mask, places = first(("attention_mask",), positions), first(("position_ids",), positions)
    segments = first(_SEGMENTS, positions)
    if mask is not None and segments is None and places is None and mask.max(initial=0) <= 1:
        return np.ravel(np.count_nonzero(mask, axis=-1))
    marks = [each for each in (mask, places, segments) if each is not None]
    if not marks:
        return None
    shape = -1, marks[0].shape[-1]
    mask, places, segments = (None if each is None else each.reshape(shape) for each in (mask, places, segments))
    starts = np.zeros(marks[0].reshape(shape).shape, dtype=bool)
    starts[:, 0] = True
    for numbering in (mask, segments):  # A mask may number its sequences 1, 2, 3.
        if numbering is not None:
            starts[:, 1:] |= numbering[:, 1:] != numbering[:, :-1]
    if places is not None:
        starts[:, 1:] |= places[:, 1:] <= places[:, :-1]
    # With no mask, the zeros that end a row are taken for padding.
    is_token = mask != 0 if mask is not None else _before_final_zeros(marks[0].reshape(shape))
    return np.bincount(np.cumsum(starts)[is_token.ravel()])


def _before_final_zeros(rows: Array) -> Array:
    is_used: Array = np.logical_or.accumulate(rows[:, ::-1] != 0, axis=1)[:, ::-1]
    return is_used | ~is_used[:, :1]


def _as_array(value: Any) -> Array | None:
    if isinstance(value, torch.Tensor):
        return None if value.is_nested else (value.long() if value.is_floating_point() else value).numpy(force=True)
    try:
        array = np.asarray(value)
    except ValueError:  # Rows of different lengths.
        return None
    return array if array.ndim and array.dtype.kind in "biuf" else None
