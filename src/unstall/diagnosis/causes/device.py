"""The device idles because of how the host drives it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from unstall.analysis.devices.syncs import BlockingCalls, blocking_calls
from unstall.analysis.loop.host_time import by_category, named
from unstall.analysis.rank import Rank
from unstall.diagnosis import thresholds
from unstall.diagnosis.attribution import Attribution, Fix, Gain, Switch
from unstall.diagnosis.context import RankContext
from unstall.diagnosis.remainder import Portion
from unstall.diagnosis.settings import obstacle_to
from unstall.messages import Message, message
from unstall.settings import Setting
from unstall.timeline.device import Copies, Syncs

_OTHER_SITES_NAMED = 3
_Account = tuple[Message, list[Message], Fix]  # a title, the evidence and the fix


def syncs_and_transfers(context: RankContext) -> Iterator[Attribution]:
    """Together, since both empty the device's queue and so expose the same waits."""
    rank = context.rank
    if rank.device == "cpu":
        return
    syncs, copies = blocking_calls(rank, context.remainder.seconds)
    kinds: list[tuple[str, Any, BlockingCalls[Any]]] = [
        ("host_sync", _host_sync, syncs),
        ("transfer", _transfer, copies),
    ]
    for cause, describe, calls in kinds:
        if len(calls.rows):
            spans = context.remainder.in_spans(calls.spans.span, calls.spans.during + calls.spans.after)
            title, evidence, fix = describe(rank, calls, context.at_most(spans.total))
            yield Attribution(cause, title, spans.total, Portion(spans), calls.profile(rank), evidence, fix)


def _host_sync(rank: Rank, syncs: BlockingCalls[Syncs], gain: Gain) -> _Account:
    count, seconds = len(syncs.rows), float(syncs.rows.seconds.sum())
    evidence = [
        message("host_sync.count", syncs=count, a_step=count / max(1, len(rank.steps)), seconds=seconds),
        *_what_follows(rank, syncs),
    ]
    if others := [site.where for site in syncs.sites(rank)[1:] if site.where and site.count >= len(rank.steps) / 2]:
        places = [f"{os.path.basename(line.file)}:{line.line}" for line in others[:_OTHER_SITES_NAMED]]
        evidence.append(message("host_sync.other_lines", places=places))
    return message("host_sync.title"), evidence, Fix(message("host_sync.fix"), gain, [message("host_sync.lags")])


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
    changes += [message("transfer.do_not_block")] * is_blocking
    fix = Fix(
        message("transfer.change", changes=changes) if changes else message("transfer.overlap"),
        gain,
        [message("transfer.no_swap")] * is_pageable,
        settings=[Setting("pin_memory", True)] * (is_pageable and can_pin),
        switches=[Switch.NON_BLOCKING_COPIES] * is_blocking,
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
