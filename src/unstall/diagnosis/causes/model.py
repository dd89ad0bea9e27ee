"""The model's own step takes longer than its tensor work needs."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from unstall.analysis.loop.own_code import own_code_in_forward
from unstall.analysis.rank import Rank
from unstall.analysis.stacks.lines import forward_code_profile
from unstall.analysis.stacks.profile import Profile
from unstall.diagnosis import thresholds
from unstall.diagnosis.attribution import Attribution, Fix, Gain
from unstall.diagnosis.context import RankContext
from unstall.diagnosis.remainder import Portion
from unstall.messages import message
from unstall.settings import Setting
from unstall.timeline.arrays import count_before, is_among, ratio, sum_by
from unstall.timeline.codes import MODEL_CATEGORIES, Category
from unstall.timeline.stacks import Stack
from unstall.timeline.table import Array, Floats

_BLOCKING_LAUNCHES = "CUDA_LAUNCH_BLOCKING"


def step_code(context: RankContext) -> Iterator[Attribution]:
    rank = context.rank
    portion, lost = Portion(categories=(Category.forward,)), context.remainder.total(Category.forward)
    if rank.timeline.has_queue_samples:  # forward then also loses time between its launches
        own = own_code_in_forward(rank.spans, rank.timeline)
        portion = Portion() if own is None else Portion(context.remainder.up_to(own))
        lost = portion.spans.total
    if lost <= 0:
        return
    profile = forward_code_profile(rank, lost)
    for hot in profile.hottest()[:1]:
        is_blocked = hot.blocked_s > hot.on_cpu_s
        yield Attribution(
            "step_code",
            message("step_code.title"),
            lost,
            portion,
            profile,
            [
                message("step_code.cost", seconds=lost / len(rank.steps)),
                message("loop_code.blocked" if is_blocked else "loop_code.on_cpu", share=hot.lost_s / lost),
            ],
            Fix(
                message("step_code.blocked_fix" if is_blocked else "step_code.on_cpu_fix"), context.at_most(hot.lost_s)
            ),
        )


def shape_warmup(context: RankContext) -> Iterator[Attribution]:
    """Each shape's first step is held against its own later ones, since a larger batch is slower every time."""
    rank, shapes = context.rank, context.rank.timeline.shapes
    shapes = shapes[(shapes.time >= rank.start) & (shapes.time <= rank.end)]
    if len(np.unique(shapes.shape)) <= thresholds.FEWEST_SHAPES or not len(rank.steps) or rank.earlier.seconds:
        return
    spans = rank.spans
    step_of_span = count_before(rank.steps.time, spans.start, or_at=True) - 1
    in_model = is_among(spans.category, (Category.forward, Category.backward))
    seconds = sum_by(step_of_span, (spans.seconds - spans.gil) * in_model, len(rank.steps))
    compiles = sum_by(step_of_span, spans.category == Category.compile, len(rank.steps)) > 0
    step, first_call = np.unique(count_before(rank.steps.time, shapes.time, or_at=True) - 1, return_index=True)
    shape = shapes.shape[first_call]
    is_new = np.zeros(len(step), dtype=bool)
    is_new[np.unique(shape, return_index=True)[1]] = True
    # Every job's first step is slow.
    is_usable = (step > 0) & ~compiles[step] & ~rank.steps.is_profiled[step]
    new, later = is_new & is_usable, ~is_new & is_usable
    usual = _medians(shape[later], seconds[step[later]], shape[new])
    excess, repeats = seconds[step[new]] - usual, ~np.isnan(usual)
    slower = int((excess[repeats] > thresholds.SLOWER_AT_FIRST * usual[repeats]).sum())
    if slower < thresholds.FEWEST_SHAPES or slower <= repeats.sum() / 2:
        return
    typical = float(np.median(excess[repeats]))
    unrepeated = np.minimum(typical, seconds[step[new]] - np.nanmin(usual))
    excess = np.where(repeats, excess, unrepeated).clip(min=0)
    share = ratio(sum_by(step[new], excess, len(rank.steps)), seconds)
    most = np.where(in_model & (step_of_span >= 0), share[step_of_span] * spans.seconds, 0)
    lost, slow = float(excess.sum()), np.flatnonzero(most)
    recent = int((step[new] >= 0.75 * len(rank.steps)).sum())
    yield Attribution(
        "shape_warmup",
        message("shape_warmup.title"),
        lost,
        Portion(context.remainder.up_to(most)),
        rank.stacks.spread(spans.start[slow], spans.end[slow], most[slow]),
        [
            message("shape_warmup.cost", shapes=len(excess), seconds=typical, usual=float(np.nanmedian(usual))),
            message("shape_warmup.goes_on", shapes=recent) if recent else message("shape_warmup.has_ended"),
        ],
        Fix(message("shape_warmup.fix"), context.at_most(lost), [message("shape_warmup.pads")]),
    )


def _medians(group: Array, values: Array, wanted: Array) -> Floats:
    """Of each wanted group's values, or NaN if it has none."""
    order = np.lexsort((values, group))
    first, last = (np.searchsorted(group[order], wanted, side) for side in ("left", "right"))
    return np.asarray(np.append(values[order], np.nan)[np.where(last > first, (first + last - 1) // 2, -1)])


def anomaly_detection(context: RankContext) -> Iterator[Attribution]:
    """Its tracebacks are sampled. Its checks for NaN run inside the autograd engine, so they only widen the range."""
    rank = context.rank
    if (turned_on_at := rank.timeline.anomaly_detection) is None:
        return
    samples = rank.sampled[rank.spans.category[rank.sampled.span] == Category.forward]
    tracing = [number for number in np.unique(samples.stack).tolist() if _takes_a_traceback(rank.stacks.stack(number))]
    if not tracing:
        return
    share = samples.weight[np.isin(samples.stack, tracing)].sum() / samples.weight.sum()
    lost = float(share * rank.host_time[Category.forward])
    at_line = Profile()
    at_line.add(turned_on_at, lost, 0)
    gain = Gain.from_savings(rank.loop_s, lost, 0.8 * lost, 1.1 * lost + rank.host_time[Category.backward] / 2)
    evidence = [message("debug_mode.tracebacks", seconds=lost / len(rank.steps))]
    fix = Fix(
        message("debug_mode.anomaly_fix"), gain, [message("debug_mode.no_checks")], [Setting("detect_anomaly", False)]
    )
    yield Attribution("debug_mode", message("debug_mode.anomaly_title"), lost, Portion(), at_line, evidence, fix)


def _takes_a_traceback(stack: Stack) -> bool:
    return any(line.function == "format_stack" and not line.is_users for line in stack)


def blocking_launches(context: RankContext) -> Iterator[Attribution]:
    """With no queue, the device idles whenever the host runs, even where its work would have covered that."""
    rank = context.rank
    if not _blocks_launches(rank):
        return
    categories, model = (Category.other, *MODEL_CATEGORIES), list(MODEL_CATEGORIES)
    lost = min(context.remainder.total(*categories), float((rank.host_time - rank.lost)[model].sum()))
    yield Attribution(
        "debug_mode",
        message("debug_mode.blocking_title"),
        lost,
        Portion(categories=categories),
        Profile(),
        [message("debug_mode.no_queue")],
        Fix(message("debug_mode.blocking_fix"), context.at_most(lost), variables={_BLOCKING_LAUNCHES: "0"}),
    )


def _blocks_launches(rank: Rank) -> bool:
    environment = rank.process.environment
    return rank.device == "cuda" and environment is not None and environment.variables.get(_BLOCKING_LAUNCHES) == "1"
