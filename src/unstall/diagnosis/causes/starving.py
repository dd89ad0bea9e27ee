"""Step after step the device runs dry, because the host queues the model's kernels too slowly."""

from __future__ import annotations

from collections.abc import Iterator

from unstall.analysis.devices.summary import phase_times
from unstall.analysis.stacks.lines import launching_profile
from unstall.analysis.stacks.profile import Profile
from unstall.diagnosis import thresholds
from unstall.diagnosis.attribution import Attribution, Fix, Gain
from unstall.diagnosis.context import RankContext
from unstall.diagnosis.remainder import Portion
from unstall.messages import message
from unstall.settings import Setting
from unstall.timeline.arrays import is_among
from unstall.timeline.codes import MODEL_CATEGORIES, Activity, Category


def launch_bound(context: RankContext) -> Iterator[Attribution]:
    """From samples of the queue. With all of its time gone, the loop goes at the device's own pace."""
    rank, remainder = context.rank, context.remainder
    if not rank.timeline.has_queue_samples or (lost := remainder.total(*MODEL_CATEGORIES)) <= 0:
        return
    by_phase, steps, work = remainder.by_category(), max(1, len(rank.steps)), phase_times(rank)
    phases = [each for each in MODEL_CATEGORIES if by_phase[each] >= thresholds.NAMED_WAIT_SHARE * lost]
    phases.sort(key=lambda each: -by_phase[each])
    # A backward pass is one line, and launches what the lines of forward made.
    in_model = lost - by_phase[Category.optimizer]
    scales = {Category.forward: in_model / max(by_phase[Category.forward], 1e-9), Category.optimizer: 1.0}
    if Category.forward not in phases:
        scales = {Category.backward: 1.0, Category.optimizer: 1.0}
    profile = Profile(launching_profile(rank, remainder.seconds, each).scaled(by) for each, by in scales.items())
    waits = [message("device.wait", category=each.name, seconds=float(by_phase[each])) for each in phases]
    evidence = [
        message(
            "launch_bound.step",
            host_s=float(rank.host_time[list(MODEL_CATEGORIES)].sum()) / steps,
            device_s=float(work.seconds[is_among(work.category, MODEL_CATEGORIES)].sum()) / steps,
        ),
        message("launch_bound.phases", phases=waits),
        *(message("launch_bound.line", share=hot.lost_s / lost) for hot in profile.hottest()[:1]),
    ]
    title = message("launch_bound.title", phase=phases[0].name)
    fix = _fix(context, float(in_model / lost), context.at_most(lost))
    yield Attribution("launch_bound", title, lost, Portion(categories=MODEL_CATEGORIES), profile, evidence, fix)


def _fix(context: RankContext, model_share: float, gain: Gain) -> Fix:
    """The model's, the optimizer's, or both with the larger first."""
    is_compiled = is_among(context.rank.timeline.spans.activity, (Activity.COMPILE, Activity.COMPILED)).any()
    model = message("launch_bound.graphs_fix") if is_compiled else message("launch_bound.fix")
    fixes = [
        (model_share, model, message("launch_bound.effects")),
        (1 - model_share, message("launch_bound.optimizer_fix"), message("fused.rounds")),
    ]
    fixes = sorted((each for each in fixes if each[0] >= thresholds.FIXED_PHASE_SHARE), key=lambda each: -each[0])
    fuses = 1 - model_share >= thresholds.FIXED_PHASE_SHARE
    advice = message("fix.all", parts=[advice for _, advice, _ in fixes])
    return Fix(advice, gain, [effects for *_, effects in fixes], [Setting("fused", True)] * fuses)
