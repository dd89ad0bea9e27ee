"""The model computes on positions that are only padding."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator

import numpy as np

from unstall.analysis.loaders.loader import Loader
from unstall.analysis.rank import Rank
from unstall.analysis.stacks.profile import Profile
from unstall.diagnosis import thresholds
from unstall.diagnosis.attribution import Attribution, Fix, Gain
from unstall.diagnosis.context import RankContext
from unstall.diagnosis.gains import why_unreliable
from unstall.diagnosis.remainder import Portion
from unstall.messages import Message, message
from unstall.simulation.model import Replay
from unstall.timeline.codes import MODEL_CATEGORIES, Category
from unstall.timeline.loading import Batches
from unstall.timeline.table import Array

_GROUPS_BY_LENGTH = re.compile("length|bucket|sort|rebalance", re.IGNORECASE)
# The range of the saving, as shares of it. Some of a step's time is fixed, and attention's grows faster than its width.
_LIKELY_LEAST_MOST = (1, 0.7, 1.05)


def padding_waste(context: RankContext) -> Iterator[Attribution]:
    rank = context.rank
    for loader in rank.loaders if rank.has_model else ():
        if (
            loader.is_inner
            or not (loader.fetched.tokens < loader.fetched.positions).any()
            or not rank.trains_on(loader)
        ):
            continue
        calls = loader.delivered[(loader.delivered.batch >= 0) & (loader.delivered.step >= 0)]
        calls = calls[loader.batches.positions[calls.batch] > 0]
        batches = loader.batches[calls.batch]
        advice, effects, removed = _changes(rank, loader, batches)
        if not advice:
            continue
        busy = rank.steps.seconds - rank.steps.lost
        scaling = _share_that_scales(rank, batches.positions, busy[calls.step])
        lost = _saving(replay := Replay(rank), float(busy[np.unique(calls.step)].sum()) * scaling * removed)
        gain = Gain.from_savings(rank.loop_s, *(lost * share for share in _LIKELY_LEAST_MOST))
        positions, tokens = float(batches.positions.mean()), float(batches.tokens.mean())
        profile = Profile()
        profile.add(loader.created_at, lost, 0)
        yield Attribution(
            "padding_waste",
            message("padding_waste.title", share=1 - tokens / positions, name=loader.name),
            lost,
            Portion(),
            profile,
            [message("padding_waste.count", positions=positions, tokens=tokens), *_about_width(batches)],
            Fix(message("fix.all", parts=advice), None if why_unreliable(replay) else gain, effects),
            loader.name,
            loader.settings.id,
        )


def _changes(rank: Rank, loader: Loader, batches: Batches) -> tuple[list[Message], list[Message], float]:
    """What the job does not do yet, its side effects, and the share of the positions that it would remove."""
    positions, tokens, needed = (float(each.sum()) for each in (batches.positions, batches.tokens, _needed(batches)))
    advice, effects, left = [], [], positions
    if needed < (1 - thresholds.PADDING_SHARE) * positions and _has_one_width(batches):
        advice.append(message("padding_waste.pad_to_batch"))
        left = needed
    if tokens < (1 - thresholds.PADDING_SHARE) * needed:
        can_group = not loader.settings.iterable and not _GROUPS_BY_LENGTH.search(loader.settings.sampler or "")
        advice.append(message("padding_waste.group" if can_group else "padding_waste.pack"))
        effects.append(message("padding_waste.regroups"))
        if can_group and not advice[:-1] and _has_one_width(batches):  # or grouping would shorten nothing
            advice.append(message("padding_waste.pad_to_batch"))
        left = tokens
    if advice and rank.host_time[Category.compile] > 0:
        effects.append(message("padding_waste.recompiles"))
    return advice, effects, 1 - left / max(positions, 1)


def _needed(batches: Batches) -> Array:
    return np.where(batches.needed > 0, batches.needed, batches.positions)


def _has_one_width(batches: Batches) -> bool:
    return len(np.unique(batches.positions // batches.samples.clip(min=1))) == 1


def _about_width(batches: Batches) -> Iterator[Message]:
    if _has_one_width(batches) and (batches.needed > 0).any():
        width, longest = (float(each.sum() / batches.samples.sum()) for each in (batches.positions, _needed(batches)))
        yield message("padding_waste.width", width=width, longest=longest)


def _share_that_scales(rank: Rank, positions: Array, seconds: Array) -> float:
    """Of a step's work, with its positions. It is measured where batches differ; else it is all but the optimizer's."""
    halves = np.array_split(np.argsort(positions, kind="stable"), 2)
    if len(halves[1]) >= thresholds.FEWEST_STEPS:
        (few, many), (short, long) = ([np.median(each[half]) for half in halves] for each in (positions, seconds))
        if many >= thresholds.WIDER_BATCHES * few and long > 0:
            return float(np.clip((long - short) / (long + short) * (many + few) / (many - few), 0, 1))
    model_s = sum(rank.host_time[category] for category in MODEL_CATEGORIES)
    return float(1 - rank.host_time[Category.optimizer] / model_s) if model_s else 0.0


def _saving(replay: Replay, work_s: float) -> float:
    """Of the loop's time, with this much less work for the device. A slow loader or host would then hold it back."""
    busy = replay.rank.loop_s - replay.rank.lost_s
    faster = dataclasses.replace(replay.recorded, device_speed=1 / max(1 - work_s / max(busy, 1e-9), 0.01))
    return float(np.clip(replay.own_s - replay.seconds(faster), 0, work_s))
