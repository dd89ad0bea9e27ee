"""What the trace from `--trace` adds to a recording, which sees no single kernel."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from unstall.analysis.devices.time import device_steps, device_time
from unstall.analysis.job import Job, analyse
from unstall.analysis.loop.host_time import profiling_s
from unstall.diagnosis.attribution import Attribution, Gain
from unstall.diagnosis.runner import attribute
from unstall.errors import UnstallError
from unstall.messages import Message, message

_IN_GAPS, _IN_KERNELS = ("launch_bound", "unfused_optimizer"), ("full_fp32",)
_OF_KERNELS = ("launch_bound.kernels", "trace.operators", "trace.modules", "unfused_optimizer.count")


def with_own_trace(job: Job, found: list[Attribution]) -> tuple[list[Attribution], list[Message]]:
    """Also the notes to go with them. Where the recording measured the gaps itself, the trace only explains them."""
    traced, notes = _from_trace(job)
    if not job.lead.timeline.has_queue_samples:
        return [*found, *traced], notes
    told = [each for gaps in traced if gaps.cause in _IN_GAPS for each in gaps.evidence if each.key in _OF_KERNELS]
    found = [each.advising(each.fix.advice, *told) if each.cause == "launch_bound" else each for each in found]
    return [*found, *(each for each in traced if each.cause in _IN_KERNELS)], notes


def _from_trace(job: Job) -> tuple[list[Attribution], list[Message]]:
    if job.source.traces is None or not job.lead.has_queue:
        return [], []
    try:
        traced = analyse(job.source.traces())
    except UnstallError as error:
        return [], [message("own_trace.unread", reason=str(error))]
    rank, usual = traced.lead, job.lead.steps.usual
    usual = usual[~usual.is_eval]
    if not rank.timeline.devices or not len(rank.steps) or not len(usual):
        return [], []
    device = rank.timeline.devices[0]
    traced_s, usual_s = float(device_steps(rank, device).seconds.mean()), float(np.median(usual.end - usual.start))
    times = device_time(rank, device)
    gaps_s, queued_s = (
        each / len(rank.steps) for each in (sum((times.idle_by_host or {}).values()), times.idle_queued_s or 0)
    )
    # The profiler slows the host and not the device, so all that it adds to a step is in the host's gaps.
    real_s = float(np.clip(gaps_s - (traced_s - usual_s), 0, gaps_s))
    note = message(
        "own_trace.gaps", traced_s=traced_s, usual_s=usual_s, gaps_s=gaps_s, real_s=real_s, queued_s=queued_s
    )
    return list(_for_the_run(job, traced, real_s / gaps_s if gaps_s else 0)), [note]


def _for_the_run(job: Job, traced: Job, real_share: float) -> Iterator[Attribution]:
    times = (job.lead.step_count - job.lead.eval_steps) / len(traced.lead.steps)
    loop_s = job.loop_s - profiling_s(job.lead.spans)  # the gain is that of a run with no profiler
    for found in attribute(traced).attributions:
        if found.cause not in _IN_GAPS + _IN_KERNELS or (gain := found.fix.gain) is None:
            continue
        scale = times * (real_share if found.cause in _IN_GAPS else 1)
        savings = [scale * each for each in gain.savings(traced.loop_s)]
        gain = Gain.at_most(loop_s, savings[0]) if gain.is_upper_bound else Gain.from_savings(loop_s, *savings)
        evidence = [each for each in found.evidence if each.key != "launch_bound.overstated"]
        yield dataclasses.replace(
            found,
            lost_s=scale * found.lost_s,
            evidence=[*evidence, message("own_trace.scaled", steps=len(traced.lead.steps))],
            fix=dataclasses.replace(found.fix, gain=gain),
        )
