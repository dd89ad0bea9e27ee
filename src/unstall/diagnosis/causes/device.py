"""The device idles because of how the host drives it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from unstall.analysis.devices.syncs import BlockingCalls, blocking_calls
from unstall.analysis.loop.host_time import by_category, named
from unstall.analysis.rank import Rank
from unstall.diagnosis import thresholds
from unstall.diagnosis.attribution import Attribution, Fix, Gain
from unstall.diagnosis.context import RankContext
from unstall.diagnosis.frameworks.syncs import fix_for_sync
from unstall.diagnosis.frameworks.training import framework_in
from unstall.diagnosis.remainder import Portion
from unstall.diagnosis.settings import obstacle_to
from unstall.messages import Message, message
from unstall.settings import Setting
from unstall.simulation.launches import Edit, LaunchReplay
from unstall.timeline.arrays import is_among, sum_by
from unstall.timeline.codes import MODEL_CATEGORIES, Category
from unstall.timeline.device import Copies, Syncs
from unstall.timeline.intervals import contains, overlap, union
from unstall.timeline.stacks import Line
from unstall.timeline.table import Floats, Intervals
from unstall.timeline.traced import CallKind, KernelKind

_OTHER_SITES_NAMED = 3
_Account = tuple[Message, list[Message], Fix]  # a title, the evidence and the fix


def syncs_and_transfers(context: RankContext) -> Iterator[Attribution]:
    """Together, since both empty the device's queue and so expose the same waits."""
    rank = context.rank
    if rank.device == "cpu":
        return
    if context.launches:
        yield from _replayed(context, context.launches)
        return
    syncs, copies = blocking_calls(rank, context.remainder.seconds)
    kinds: list[tuple[str, Any, BlockingCalls[Any]]] = [
        ("host_sync", _host_sync, syncs),
        ("transfer", _transfer, copies),
    ]
    for cause, describe, calls in kinds:
        if len(calls.rows) or len(calls.hidden):
            spans = context.remainder.in_spans(calls.spans.span, calls.spans.during + calls.spans.after)
            title, evidence, fix = describe(rank, calls, context.at_most(spans.total))
            yield Attribution(cause, title, spans.total, Portion(spans), calls.profile(rank), evidence, fix)


def _replayed(context: RankContext, replay: LaunchReplay) -> Iterator[Attribution]:
    """In a trace, each answers for what removing it saves in the replay, once the loader's waits are gone."""
    rank = context.rank
    assert rank.timeline.traced is not None
    syncs, copies = blocking_calls(rank, context.short_gaps())
    kinds: list[tuple[str, Any, BlockingCalls[Any], tuple[Edit, Edit]]] = []
    if len(syncs.rows):
        kinds.append(("host_sync", _host_sync, syncs, _without_syncs(rank, replay, syncs.rows)))
    if len(copies.rows):
        kinds.append(("transfer", _transfer, copies, _without_blocking(replay, copies.rows)))
    if not kinds:
        return

    free_loading = Edit([(union(rank.timeline.traced.next_calls), 1)])
    removals, earlier_s = [most for *_, (_, most) in kinds], replay.saving(free_loading)
    alone = np.array([replay.saving(free_loading + each) - earlier_s for each in removals]).clip(min=0)
    # Either kind empties the queue, so removing both may save more than the sum of removing each.
    together = max(0.0, replay.saving(sum(removals, free_loading)) - earlier_s)
    weight = alone + [calls.idle.sum() + 1e-12 for _, _, calls, _ in kinds]
    extra = together - alone.sum()
    shares = alone + extra * weight / weight.sum() if extra >= 0 else alone * together / alone.sum()
    for (cause, describe, calls, edits), lost in zip(kinds, shares.tolist(), strict=True):
        least, most = sorted(map(replay.saving, edits))
        title, evidence, fix = describe(rank, calls, context.between((least + most) / 2, least, most))
        if context.is_worth_saying(lost - most) and context.is_worth_saying(earlier_s):
            evidence.append(message("trace.after_loading"))
        if context.is_worth_saying(extra):
            both = context.at_most(replay.saving(sum(removals, Edit())))
            evidence.append(message("trace.both_block", speedup=both.speedup))
        spans = context.remainder.up_to(_nearest_gaps(context, calls, lost))
        yield Attribution(cause, title, lost, Portion(spans), calls.profile(rank), evidence, fix)


def _without_syncs(rank: Rank, replay: LaunchReplay, syncs: Syncs) -> tuple[Edit, Edit]:
    """A launch takes the place of each operator that reads a value back. Its copy goes, or at least is pinned."""
    assert rank.timeline.traced is not None and replay.device.kernels is not None
    calls, waits = rank.timeline.traced.calls, union(syncs)
    reads = calls[(calls.kind == int(CallKind.OPERATOR)) & (calls.computes == int(KernelKind.copy))]
    reads = reads[np.isin(reads.thread, rank.timeline.traced.training_threads)]
    removed = union(waits, reads[overlap(reads, waits) > 0])
    least, most = (union(Intervals(removed.start + launch_s, removed.end)) for launch_s in thresholds.LAUNCH_S)
    is_read = replay.device.kernels.is_transfer & contains(waits, replay.device.work.launched)
    pinned, gone = (np.where(is_read, left, 1) for left in (thresholds.LEFT_WHEN_PINNED, 0))
    return Edit([(least, 1)], waits, pinned), Edit([(most, 1)], waits, gone)


def _without_blocking(replay: LaunchReplay, copies: Copies) -> tuple[Edit, Edit]:
    """Pinned and non-blocking. Copies that are so already can only be overlapped, which may hide all or none."""
    assert replay.device.kernels is not None
    calls, work, is_copy = union(copies), replay.device.work, replay.device.kernels.is_transfer
    if (copies.pinned & copies.non_blocking).all():
        return Edit(), Edit(device=np.where(is_copy & contains(calls, work.launched), 0.0, 1.0))
    is_pageable = is_copy & contains(union(copies[~copies.pinned]), work.launched)
    return Edit(unblocked=calls), Edit([(calls, 1)], calls, np.where(is_pageable, thresholds.LEFT_WHEN_PINNED, 1))


def _nearest_gaps(context: RankContext, calls: BlockingCalls[Any], seconds: float) -> Floats:
    """That much idle time, for each span: first in the calls, then just after them, then between any launches."""
    spans, left = context.rank.spans, context.short_gaps()
    during, after = (sum_by(calls.spans.span, part, len(spans)) for part in (calls.spans.during, calls.spans.after))
    taken = np.zeros(len(spans))
    for part in (during, after, left * is_among(spans.category, (*MODEL_CATEGORIES, Category.other))):
        if (total := (there := np.minimum(part, left - taken)).sum()) > 0:
            taken += there * np.clip((seconds - taken.sum()) / total, 0, 1)
    return taken


def _host_sync(rank: Rank, syncs: BlockingCalls[Syncs], gain: Gain) -> _Account:
    count, seconds, sites = len(syncs.rows), float(syncs.rows.seconds.sum()), syncs.sites(rank)
    evidence = []
    if count:
        evidence.append(
            message("host_sync.count", syncs=count, a_step=count / max(1, len(rank.steps)), seconds=seconds)
        )
    if len(syncs.hidden):
        hidden = message("host_sync.hidden", seconds=float(syncs.hidden.seconds.sum()))
        evidence.insert(0 if sites[0].count is None else len(evidence), hidden)
    evidence += _what_follows(rank, syncs)
    often = len(rank.steps) / 2
    if others := [site.where for site in sites[1:] if site.where and (site.count is None or site.count >= often)]:
        places = [_place(line) for line in others[:_OTHER_SITES_NAMED]]
        evidence.append(message("host_sync.other_lines", places=places))
    stack = next((hot.stack for hot in syncs.profile(rank).hottest()), [])
    return message("host_sync.title"), evidence, fix_for_sync(stack, sites[0].count is None, gain)


def _place(line: Line) -> str:
    return f"{os.path.basename(line.file)}:{line.line}" if line.line else line.function


def _transfer(rank: Rank, copies: BlockingCalls[Copies], gain: Gain) -> _Account:
    rows = copies.rows
    weight = copies.idle if copies.idle.any() else rows.seconds
    is_pageable, is_blocking = (
        bool(weight[~flag].sum() > weight.sum() / 2) for flag in (rows.pinned, rows.non_blocking)
    )
    count = message(
        "transfer.count",
        copies=len(rows),
        a_step=rows.nbytes.sum() / max(1, len(rank.steps)),
        pinned=rows.pinned.mean(),
        non_blocking=rows.non_blocking.mean(),
    )
    unpinned = [each for each in rank.loaders if each.settings.is_dataloader and not each.settings.pin_memory]
    can_pin = any(obstacle_to(rank, loader, pin_memory=True) is None for loader in unpinned)
    changes = [message("transfer.pin_in_loader" if can_pin else "transfer.pin_by_hand")] * is_pageable
    frameworks = framework_in(line for hot in copies.profile(rank).hottest()[:1] for line in hot.stack)
    changes += [message("transfer.do_not_block")] * is_blocking
    fix = Fix(
        message("transfer.change", changes=changes) if changes else message("transfer.overlap"),
        gain,
        [message("transfer.no_swap")] * is_pageable,
        settings=[Setting("pin_memory", True)] * (is_pageable and can_pin)
        + [Setting("non_blocking", True)] * is_blocking,
        frameworks=frameworks,
    )
    return message("transfer.title"), [count, *_what_follows(rank, copies)], fix


def _what_follows(rank: Rank, calls: BlockingCalls[Any]) -> Iterator[Message]:
    spans = calls.spans
    after = named(by_category(rank.spans.category[spans.span], spans.after))
    smallest = thresholds.NAMED_WAIT_SHARE * (spans.after.sum() + spans.during.sum())
    waits = [
        message("device.wait", category=category, seconds=seconds)
        for category, seconds in sorted(after.items(), key=lambda wait: -wait[1])
        if seconds > smallest
    ]
    if waits:
        yield message("device.then_waits", waits=waits)
