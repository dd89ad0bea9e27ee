"""The device idles because of how the host drives it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from unstall.analysis.devices.syncs import BlockingCalls, blocking_calls
from unstall.analysis.loop.host_time import by_category
from unstall.diagnosis.effects import obstacle_to
from unstall.diagnosis.finding import Claim, Fix
from unstall.diagnosis.inquiry import Inquiry, Taken
from unstall.timeline.codes import Category
from unstall.timeline.device import Copies, Syncs
from unstall.wording import counted, duration, figure, percent, size

OTHER_SITES_NAMED = 3
_WAITS = {"input": "the loader", "epoch_boundary": "epoch starts", "other": "loop code", "gc": "garbage collection"}


def syncs_and_transfers(inquiry: Inquiry) -> Iterator[Claim]:
    """Together, since both empty the device's queue and so expose the same waits."""
    if inquiry.rank.device == "cpu":
        return
    syncs, copies = blocking_calls(inquiry.rank, inquiry.unclaimed)
    if len(syncs.rows):
        yield _host_sync(inquiry, syncs, inquiry.claim_in(syncs.spans.span, syncs.spans.during + syncs.spans.after))
    if len(copies.rows):
        yield _transfer(inquiry, copies, inquiry.claim_in(copies.spans.span, copies.spans.during + copies.spans.after))


def _host_sync(inquiry: Inquiry, syncs: BlockingCalls[Syncs], claimed: Taken) -> Claim:
    rank, rows, lost = inquiry.rank, syncs.rows, float(claimed.lost.sum())
    evidence = [
        f"{counted(len(rows), 'sync')}, {figure(len(rows) / max(1, len(rank.steps)))} a step. The host spends "
        f"{duration((rows.end - rows.start).sum())} in them, but only the idle time that follows can be won back.",
        *_what_follows(inquiry, syncs),
    ]
    others = [site.where for site in syncs.sites(rank)[1:] if site.where and site.count >= len(rank.steps) / 2]
    if others:
        places = ", ".join(f"{os.path.basename(line.file)}:{line.line}" for line in others[:OTHER_SITES_NAMED])
        evidence.append(f"Other lines sync in most steps too, and would take this one's place: {places}.")
    fix = Fix(
        "Keep the value on the device (total += loss.detach()), and read it only every so many steps.",
        inquiry.gain_from_removing(lost),
        side_effects=["What is logged or checked then lags by those steps."],
    )
    return Claim(
        "host_sync", "The device runs dry after the host waits for it", lost, syncs.profile(rank), evidence, fix
    )


def _transfer(inquiry: Inquiry, copies: BlockingCalls[Copies], claimed: Taken) -> Claim:
    rank, rows, lost = inquiry.rank, copies.rows, float(claimed.lost.sum())
    weight = copies.idle if copies.idle.any() else rows.end - rows.start
    is_pageable, is_blocking = (weight[~flag].sum() > weight.sum() / 2 for flag in (rows.pinned, rows.non_blocking))
    evidence = [
        f"{counted(len(rows), 'copy', 'copies')}, {size(rows.nbytes.sum() / max(1, len(rank.steps)))} a step: "
        f"{percent(rows.pinned.mean())} from pinned memory, {percent(rows.non_blocking.mean())} non-blocking.",
        *_what_follows(inquiry, copies),
    ]
    changes = []
    unpinned = [each for each in rank.loaders if each.settings.is_dataloader and not each.settings.pin_memory]
    can_pin = any(obstacle_to(rank, loader, pin_memory=True) is None for loader in unpinned)
    if is_pageable:
        changes.append("pin_memory=True" if can_pin else "Copy from pinned memory (tensor.pin_memory())")
    if is_blocking:
        changes.append(".to(device, non_blocking=True)")
    further = (
        "copy the next batch on a second stream, or send fewer and smaller tensors (uint8, converted on the device)"
    )
    # On the model's own stream even the best copy holds up the kernels behind it, so only part of it is won back.
    during, after = float(copies.spans.during.sum()), float(copies.spans.after.sum())
    fix = Fix(
        f"{', and '.join(changes)}; to hide the rest, {further}." if changes else f"{further.capitalize()}.",
        inquiry.gain_from_removing(lost, 0.8 * after / (during + after) if after else 0),
        settings=["pin_memory=True"] if is_pageable and can_pin and not is_blocking else [],
        side_effects=["Pinned memory cannot be swapped out."] if is_pageable else [],
    )
    return Claim("transfer", "The device waits for copies from the host", lost, copies.profile(rank), evidence, fix)


def _what_follows(inquiry: Inquiry, found: BlockingCalls[Any]) -> Iterator[str]:
    spans = found.spans
    after = by_category(inquiry.rank.spans.category[spans.span], spans.after)
    waits = sorted(zip(Category.__members__, after.tolist(), strict=True), key=lambda wait: -wait[1])
    total = spans.after.sum() + spans.during.sum()
    named = [f"{_WAITS[name]} ({duration(seconds)})" for name, seconds in waits if seconds > 0.1 * total]
    if named:
        yield f"With its queue emptied, the device waits for {' and '.join(named)}, which queued work would hide."


CAUSES = (syncs_and_transfers,)
