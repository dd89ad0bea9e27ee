"""The loop's own code keeps the device waiting."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from unstall.analysis.stacks.lines import checkpoint_profile, span_profile
from unstall.analysis.stacks.profile import Profile
from unstall.diagnosis import thresholds
from unstall.diagnosis.attribution import Attribution, Fix
from unstall.diagnosis.context import RankContext
from unstall.diagnosis.remainder import Portion, SpanLosses
from unstall.messages import Message, message
from unstall.timeline.arrays import is_among, ratio, sum_by
from unstall.timeline.codes import Category
from unstall.timeline.stacks import Line
from unstall.timeline.table import Flags

_SAVING_FUNCTION = re.compile(r"save_(checkpoint|ckpt|model|pretrained|state)|(dump|write)_checkpoint")
_SAVING_CALL = re.compile(r"\b(pickle|cloudpickle|dill|joblib)\.dump\(|\b(np|numpy)\.save(z|z_compressed)?\(")


def checkpoint(context: RankContext) -> Iterator[Attribution]:
    rank = context.rank
    hooked, sampled = context.remainder.in_category(Category.checkpoint), _sampled_saving(context)
    if not (saving := SpanLosses.join([hooked, sampled])):
        return
    saves = len(np.unique(np.searchsorted(rank.steps.time, saving.start)))
    lines = [
        checkpoint_profile(rank, hooked, hooked.lost),
        rank.stacks.spread(sampled.start, sampled.end, sampled.lost),
    ]
    yield Attribution(
        "checkpoint",
        message("checkpoint.title"),
        saving.total,
        Portion(saving),
        Profile(lines),
        [message("checkpoint.count", saves=saves, steps=len(rank.steps), seconds=saving.total / saves)],
        Fix(message("checkpoint.fix"), context.at_most(saving.total), [message("checkpoint.risk")]),
    )


def _sampled_saving(context: RankContext) -> SpanLosses:
    """In loop code. Frameworks do much around torch.save, and some scripts save without it."""
    rank, samples = context.rank, context.rank.sampled
    saving = [number for number in np.unique(samples.stack).tolist() if any(map(_saves, rank.stacks.stack(number)))]
    if not saving:
        return SpanLosses.of()
    spans, place = np.unique(samples.span, return_inverse=True)
    weights = (samples.weight * np.isin(samples.stack, saving), samples.weight)
    share = ratio(*(sum_by(place, weight, len(spans)) for weight in weights))
    share *= rank.spans.category[spans] == Category.other
    return context.remainder.in_spans(spans, context.remainder.seconds[spans] * share)


def _saves(line: Line) -> bool:
    return bool(_SAVING_FUNCTION.search(line.function) or _SAVING_CALL.search(line.source))


def loop_code(context: RankContext) -> Iterator[Attribution]:
    rank, remainder = context.rank, context.remainder
    # With no model, this code is the work itself.
    if not rank.has_model or (lost := remainder.total(Category.other)) <= 0:
        return
    is_code = is_among(rank.spans.category, (Category.other,))
    samples = rank.sampled[is_code[rank.sampled.span]]
    profile = span_profile(rank, samples, remainder.seconds[samples.span], lost)
    evidence = [message("loop_code.cost", seconds=lost / len(rank.steps))]
    fix = Fix(message("loop_code.fix"), context.at_most(lost))
    for hot in profile.hottest()[:1]:
        is_blocked = hot.blocked_s > hot.on_cpu_s
        evidence.append(message("loop_code.blocked" if is_blocked else "loop_code.on_cpu", share=hot.lost_s / lost))
        fix = Fix(
            message("loop_code.blocked_fix" if is_blocked else "loop_code.on_cpu_fix"), context.at_most(hot.lost_s)
        )
    evidence += _trend(context, is_code)
    portion = Portion(categories=(Category.other,))
    yield Attribution("loop_code", message("loop_code.title"), lost, portion, profile, evidence, fix)


def _trend(context: RankContext, is_code: Flags) -> Iterator[Message]:
    spans, ends = context.rank.spans, context.rank.steps.end
    if len(ends) < thresholds.STEPS_FOR_A_TREND:
        return
    steps = [len(part) for part in np.array_split(ends, 4)]
    firsts = np.maximum.accumulate(np.searchsorted(spans.start, ends[np.cumsum(steps)[:-1] - 1], side="right"))
    parts = zip(np.split(context.remainder.seconds, firsts), np.split(is_code, firsts), steps, strict=True)
    quarters = [float(np.einsum("i,i", seconds, chosen)) / count for seconds, chosen, count in parts]
    if quarters == sorted(quarters) and quarters[-1] > thresholds.GROWTH_WORTH_SAYING * quarters[0]:
        yield message("loop_code.grows", first=quarters[0], last=quarters[-1])
