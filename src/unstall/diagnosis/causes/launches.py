"""What only a profiler trace shows: the gaps between kernels, and what the kernels' names tell."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from unstall.analysis.devices.calls import idle_profile, idlest_names, launch_profile, launched_in
from unstall.analysis.devices.kernels import SHORT_KERNEL_S
from unstall.analysis.loop.host_time import by_category, spans_in
from unstall.analysis.rank import Rank
from unstall.diagnosis import thresholds
from unstall.diagnosis.attribution import Attribution, Fix
from unstall.diagnosis.context import RankContext
from unstall.diagnosis.remainder import Portion
from unstall.messages import Message, message
from unstall.simulation.launches import Edit
from unstall.timeline.arrays import is_among
from unstall.timeline.codes import MODEL_CATEGORIES, Activity, Category
from unstall.timeline.traced import CallKind, KernelKind


def launch_bound(context: RankContext) -> Iterator[Attribution]:
    if (replay := context.launches) is None:
        return
    rank, work = context.rank, replay.device.work
    spans = context.remainder.up_to(context.short_gaps() * is_among(rank.spans.category, MODEL_CATEGORIES))
    kernels = work[(work.end > rank.start) & (work.launched < rank.end)]
    if not context.is_worth_saying(spans.total) or len(kernels) < thresholds.FEWEST_LAUNCHES:
        return
    by_phase = by_category(rank.spans.category[spans.span], spans.lost)
    phases = [each for each in MODEL_CATEGORIES if by_phase[each] >= thresholds.NAMED_WAIT_SHARE * spans.total]
    phases.sort(key=lambda each: -by_phase[each])
    evidence = [
        message(
            "launch_bound.kernels",
            a_step=len(kernels) / max(1, len(rank.steps)),
            seconds=float(np.median(kernels.seconds)),
            short=float(np.mean(kernels.seconds < SHORT_KERNEL_S)),
        ),
        message(
            "launch_bound.phases",
            phases=[message("device.wait", category=each.name, seconds=float(by_phase[each])) for each in phases],
        ),
        *named_calls(rank, *phases),
        message("launch_bound.overstated"),
    ]
    in_optimizer = phases[0] == Category.optimizer
    saved = replay.saving(Edit([(rank.spans[spans_in(rank.spans, *MODEL_CATEGORIES)], 1)]))
    fix = Fix(
        message("launch_bound.optimizer_fix" if in_optimizer else "launch_bound.fix"),
        context.at_most(float(np.clip(saved, 0, spans.total))),
        [] if in_optimizer else [message("launch_bound.effects")],
    )
    title = message("launch_bound.title", phase=phases[0].name)
    yield Attribution("launch_bound", title, spans.total, Portion(spans), idle_profile(rank, *phases), evidence, fix)


def unfused_optimizer(context: RankContext) -> Iterator[Attribution]:
    if (replay := context.launches) is None or (kernels := replay.device.kernels) is None:
        return
    rank = context.rank
    in_update = launched_in(rank, replay.device, Activity.UPDATE)
    is_single = in_update & (kernels.computes == int(KernelKind.elementwise)) & ~kernels.is_multi_tensor
    an_update = int(is_single.sum()) / max(1, rank.updates)
    if an_update < thresholds.FEWEST_SINGLE_KERNELS or is_single.sum() < thresholds.SINGLE_SHARE * in_update.sum():
        return
    is_update = rank.spans.activity == Activity.UPDATE
    spans = context.remainder.up_to(context.short_gaps() * is_update)
    fused = Edit([(rank.spans[is_update], 1)], device=np.where(is_single, thresholds.LEFT_AFTER_FUSING, 1))
    saved = max(replay.saving(fused), spans.total)
    yield Attribution(
        "unfused_optimizer",
        message("unfused_optimizer.title"),
        max(spans.total, replay.saving(Edit(device=fused.device))),
        Portion(spans),
        launch_profile(rank, replay.device, is_single),
        [message("unfused_optimizer.count", kernels=an_update), message("launch_bound.overstated")],
        Fix(message("unfused_optimizer.fix"), context.at_most(saved), [message("unfused_optimizer.effects")]),
    )


def full_fp32(context: RankContext) -> Iterator[Attribution]:
    if (replay := context.launches) is None or (kernels := replay.device.kernels) is None:
        return
    rank, device = context.rank, replay.device
    # NVIDIA's tensor cores came with 7, and take TF32 from 8. AMD's matrix cores take float32 as it is.
    if (device.compute_capability or 0) < 7 or not device.work.seconds[is_slow := kernels.is_full_fp32].any():
        return
    savings = [replay.saving(Edit(device=np.where(is_slow, 1 / times, 1))) for times in thresholds.TENSOR_CORE_SPEEDUPS]
    seconds = device.work.seconds[is_slow]
    advice = message("full_fp32.tf32" if (device.compute_capability or 0) >= 8 else "full_fp32.autocast")
    yield Attribution(
        "full_fp32",
        message("full_fp32.title"),
        savings[0],
        Portion(),
        launch_profile(rank, device, is_slow),
        [message("full_fp32.share", share=float(seconds.sum() / device.work.seconds.sum()))],
        Fix(advice, context.between(*savings), [message("full_fp32.numerics")]),
        changes_numerics=True,
    )


def named_calls(rank: Rank, *categories: int) -> Iterator[Message]:
    names = idlest_names(rank, *categories)
    if operators := names.get(CallKind.OPERATOR):
        yield message("trace.operators", names=operators)
    if modules := names.get(CallKind.MODULE):
        yield message("trace.modules", names=[name.removeprefix("nn.Module: ") for name in modules])
