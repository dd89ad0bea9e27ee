"""Evaluation takes much of the job, or the other ranks wait for one that evaluates."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from unstall.analysis.job import Job
from unstall.analysis.loop.evaluation import Evaluations, evaluations_of
from unstall.analysis.rank import Rank
from unstall.analysis.stacks.profile import Profile
from unstall.diagnosis import thresholds
from unstall.diagnosis.attribution import Attribution, Fix, Gain
from unstall.diagnosis.remainder import Portion
from unstall.messages import Message, message
from unstall.timeline.stacks import packages_of

# The least that a fix saves, as a share of the likely: evaluations differ, and the first is often the slowest.
_LEAST_SAVED = 0.85


def evaluation(job: Job) -> Iterator[Attribution]:
    """It answers only for the model's work in evaluation. The waits in it have causes of their own."""
    by_rank = np.array([rank.eval_busy_s for rank in job.ranks])
    if not by_rank.any():
        return
    rank = job.in_full(job.ranks[int(by_rank.argmax())])
    takes_part = by_rank >= thresholds.AT_FAULT_SHARE * by_rank.max()
    is_alone = not takes_part.all() and any(each.placement.in_group for each in job.ranks)
    if not (found := evaluations_of(rank, of_any_kind=is_alone)):
        return
    ranks = [each.number for each, flag in zip(job.ranks, takes_part, strict=True) if flag]
    packages = packages_of(line for stack in np.unique(found.stack).tolist() for line in rank.stacks.stack(stack))
    if is_alone:
        title, share = message("evaluation.alone_title", ranks=ranks), float(1 - by_rank.mean() / by_rank.max())
        advice, effect = _on_all_ranks(packages), message("evaluation.may_pad")
    elif len(found) > 1:
        times = _times_rarer(rank, found)
        title, share = message("evaluation.title", share=_wall_s(rank, found) / rank.loop_s), 1 - 1 / times
        advice, effect = _less_often(packages, times), message("evaluation.fewer_points")
    else:
        return
    count = message(
        "evaluation.count",
        evaluations=len(found),
        steps=float(found.steps.mean()),
        seconds=_wall_s(rank, found) / len(found),
        training=rank.step_count - rank.eval_steps,
    )
    lost, saved = share * float(found.busy.sum()), share * _wall_s(rank, found)
    fix = Fix(advice, Gain.from_savings(rank.loop_s, saved, _LEAST_SAVED * lost, saved), [effect])
    yield Attribution("evaluation", title, lost, Portion(), _lines(rank, found), [count], fix, ranks=ranks)


def _wall_s(rank: Rank, found: Evaluations) -> float:
    """With the waits between its steps, but not those before its first, which may be the end of a training epoch."""
    firsts = rank.steps[np.searchsorted(rank.steps.end, found.start, side="right").clip(max=len(rank.steps) - 1)]
    return max(float(found.seconds.sum() - firsts.lost.sum()), float(found.busy.sum()))


def _times_rarer(rank: Rank, found: Evaluations) -> int:
    """Half as often or, where that would be a finding, as rarely as brings it under the size of one."""
    share, target = float(found.busy.sum()) / rank.loop_s, thresholds.FINDING_SHARE
    if share < 2 * target:
        return 2
    needed = math.ceil(share / max(1 - share, 1e-9) * (1 - target) / target)
    return min(needed, len(found), thresholds.MOST_TIMES_RARER)


def _less_often(packages: set[str], times: int) -> Message:
    if packages & {"lightning", "pytorch_lightning"}:
        return message("lightning.evaluate_less", times=times)
    if "transformers" in packages:
        return message("transformers.evaluate_less", times=times)
    return message("evaluation.less_often", times=times)


def _on_all_ranks(packages: set[str]) -> Message:
    return message("accelerate.evaluate_on_all" if "accelerate" in packages else "evaluation.on_all_ranks")


def _lines(rank: Rank, found: Evaluations) -> Profile:
    at_calls = rank.stacks.at_calls(found.stack, found.busy)
    return at_calls if at_calls.total else rank.stacks.spread(found.start, found.end, found.busy)
