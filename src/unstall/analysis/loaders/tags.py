"""What each kind of content costs: a regression of the time that a batch took to make on its counts of the tags."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from unstall.analysis.loaders.transforms import is_transform
from unstall.analysis.statistics import Distribution, distribution, robust_std
from unstall.timeline.loading import Batches
from unstall.timeline.table import Array

MAX_TAGS_FITTED = 64
MAX_BATCHES_FITTED = 20_000
_SPARE_BATCHES = 4
_TOLERANCE = 1e-6
# A pause of the machine must not pass for a tag's cost, but a tag's own long tail must. So only the very worst
# residuals are capped.
_CAP_PERCENTILE = 97
_CAP_STDS = 4
_REFITS = 8
_STDS_FOR_95_PERCENT = 1.96
_WHOLE_COST = "includes what all kinds have in common"


@dataclass(frozen=True)
class TagCost:
    name: str
    batches: int  # that hold it
    count: float  # over all of them
    batch_ms: Distribution  # to make those batches
    own_ms: float | None = None  # added by each one of it, with the other tags held fixed
    error_ms: float | None = None  # half of the 95% interval
    share: float | None = None  # of the time that fetching batches takes
    note: str | None = None  # why `own_ms` is unknown, or what it is measured from


@dataclass(frozen=True)
class _Estimate:
    own_ms: float | None = None
    error_ms: float | None = None
    note: str | None = None


def tag_costs(counts: Mapping[str, Array], batches: Batches) -> list[TagCost]:
    """The costliest first. `counts` has each tag's count in each of `batches`."""
    counts = {name: count for name, count in counts.items() if count.any() and not is_transform(name)}
    if not counts:
        return []
    batch_ms = (batches.end - batches.start) * 1000
    # Waiting for a core is no fault of the content, and a first batch also pays for whatever starts lazily.
    work_ms = batch_ms - np.nan_to_num(batches.run_queue) * 1000
    rows = np.flatnonzero(batches.seq > 0)
    if len(rows) > MAX_BATCHES_FITTED:
        rows = np.random.default_rng(0).choice(rows, MAX_BATCHES_FITTED, replace=False)
    commonest = sorted(counts, key=lambda name: -np.count_nonzero(counts[name]))[:MAX_TAGS_FITTED]
    estimates = _estimate({name: counts[name][rows] for name in commonest}, batches.samples[rows], work_ms[rows])
    costs = []
    for name, count in counts.items():
        found = estimates.get(name, _Estimate(note=f"only the {MAX_TAGS_FITTED} commonest tags are fitted"))
        total = float(count.sum())
        share = None if found.own_ms is None else max(0.0, found.own_ms * total / float(batch_ms.sum()))
        present = batch_ms[count != 0]
        costs.append(
            TagCost(name, len(present), total, distribution(present), found.own_ms, found.error_ms, share, found.note)
        )
    return sorted(costs, key=lambda cost: (cost.share is None, -(cost.share or 0), -cost.batches))


def _estimate(counts: dict[str, Array], samples: Array, ms: Array) -> dict[str, _Estimate]:
    ones, samples = np.ones(len(ms)), samples.astype(float)
    if len(ms) < len(counts) + 2 + _SPARE_BATCHES:
        return dict.fromkeys(counts, _Estimate(note="too few batches"))
    unknown, columns = _set_apart(counts, (ones, samples))
    names, spare = _independent(columns)
    fitted = [columns[name] for name in names]
    # Where every sample has one tag of a family, the cost that all samples have cannot be told from theirs.
    bases: list[Array] = []
    for base in (samples, ones):
        if _expressed_in(fitted + bases, base) is None:
            bases.append(base)
        elif not bases:
            break
    notes = {name: _WHOLE_COST for base in (samples, ones) for name in _involved(names, fitted, base)}
    for name in spare:
        names = _drop_the_cheapest(names, name, columns, bases, ms, notes)
    costs, errors = _regress([columns[name] for name in names] + bases, ms)
    found = {name: _Estimate(float(costs[at]), float(errors[at]), notes.get(name)) for at, name in enumerate(names)}
    return {name: unknown.get(name) or found.get(name) or _Estimate(0.0, None, notes.get(name)) for name in counts}


def _set_apart(counts: dict[str, Array], bases: tuple[Array, ...]) -> tuple[dict[str, _Estimate], dict[str, Array]]:
    """The tags whose cost no data of this kind can tell, and the columns to fit. Twins keep one column for both."""
    unknown: dict[str, _Estimate] = {}
    columns: dict[str, Array] = {}
    for name, count in counts.items():
        twin = next((other for other, column in columns.items() if _is_multiple(count, column)), None)
        if not count.any():
            unknown[name] = _Estimate(note="only in first batches")
        elif any(_is_multiple(count, base) for base in bases):
            unknown[name] = _Estimate(note="the same in every batch")
        elif twin is not None:
            unknown[name] = _Estimate(note=f"always comes with {twin}")
            unknown.setdefault(twin, _Estimate(note=f"always comes with {name}"))
        else:
            columns[name] = count
    return unknown, columns


def _is_multiple(one: Array, other: Array) -> bool:
    return bool(other.any()) and (one @ other) ** 2 >= (1 - _TOLERANCE**2) * (one @ one) * (other @ other)


def _independent(columns: dict[str, Array]) -> tuple[list[str], list[str]]:
    """The names that add something to those before them, and the rest."""
    kept: list[str] = []
    for name, column in columns.items():
        if _expressed_in([columns[each] for each in kept], column) is None:
            kept.append(name)
    return kept, [name for name in columns if name not in kept]


def _expressed_in(columns: list[Array], wanted: Array) -> Array | None:
    """The weights with which `columns` add up to `wanted`, if there are any."""
    if not columns:
        return None if wanted.any() else np.zeros(0)
    matrix = np.column_stack(columns)
    weights: Array = np.linalg.lstsq(matrix.T @ matrix, matrix.T @ wanted, rcond=None)[0]
    return weights if np.linalg.norm(matrix @ weights - wanted) <= _TOLERANCE * np.linalg.norm(wanted) else None


def _involved(names: list[str], columns: list[Array], wanted: Array) -> list[str]:
    weights = _expressed_in(columns, wanted)
    return [] if weights is None else [names[at] for at in np.flatnonzero(np.abs(weights) > _TOLERANCE)]


def _drop_the_cheapest(
    names: list[str], spare: str, columns: dict[str, Array], bases: list[Array], ms: Array, notes: dict[str, str]
) -> list[str]:
    """Two families cover the same samples (source and codec, say), so one is measured from its cheapest member."""
    fitted = [columns[name] for name in names]
    weights, costs = _expressed_in(fitted, columns[spare]), _regress(fitted + bases, ms)[0]
    family = {spare: 0.0}
    if weights is not None:
        family |= {names[at]: costs[at] / -weights[at] for at in np.flatnonzero(weights < -_TOLERANCE)}
        notes.update({names[at]: _WHOLE_COST for at in np.flatnonzero(weights > _TOLERANCE)})
    cheapest = min(family, key=family.__getitem__)
    notes.update(dict.fromkeys(family, f"beyond {cheapest}") | {cheapest: "the cheapest of its family"})
    return [name for name in (*names, spare) if name != cheapest]


def _regress(columns: list[Array], ms: Array) -> tuple[Array, Array]:
    """Huber's estimate and its error, which allows for some kinds varying more than others."""
    matrix, weights = np.column_stack(columns), np.ones(len(ms))
    for _ in range(_REFITS):
        weighted = matrix * weights[:, None]
        inverse = np.linalg.pinv(weighted.T @ matrix)
        costs = inverse @ (weighted.T @ ms)
        residuals = ms - matrix @ costs
        sizes = np.abs(residuals)
        cap = max(np.percentile(sizes, _CAP_PERCENTILE, method="lower"), _CAP_STDS * robust_std(residuals), _TOLERANCE)
        weights = cap / np.maximum(sizes, cap)
    influence = weighted @ inverse
    # A batch that alone decides a cost has no residual, so each is taken to be at least the usual one.
    spread = np.maximum(sizes, robust_std(residuals)) ** 2 * len(ms) / (len(ms) - len(columns))
    return costs, _STDS_FOR_95_PERCENT * np.sqrt(spread @ influence**2)
