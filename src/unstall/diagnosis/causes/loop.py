"""The loop's own code keeps the device waiting."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

import numpy as np

from unstall.analysis.stacks.lines import checkpoint_profile, span_profile
from unstall.analysis.stacks.profile import HotLine, Profile
from unstall.diagnosis import thresholds
from unstall.diagnosis.attribution import Attribution, Fix
from unstall.diagnosis.context import RankContext
from unstall.diagnosis.remainder import Portion, SpanLosses
from unstall.messages import Message, message
from unstall.timeline.arrays import is_among, ratio, sum_by
from unstall.timeline.codes import Category
from unstall.timeline.stacks import Line, Stack, packages_of, where
from unstall.timeline.table import Flags

_SAVING_FUNCTION = re.compile(r"save_(checkpoint|ckpt|model|pretrained|state)|(dump|write)_checkpoint")
_SAVING_CALL = re.compile(r"\b(pickle|cloudpickle|dill|joblib)\.dump\(|\b(np|numpy)\.save(z|z_compressed)?\(")
_ENVIRONMENTS = {"gym", "gymnasium", "dm_control", "dm_env", "envpool", "pettingzoo", "ale_py", "mujoco"}
_METRICS = {"torchmetrics", "torcheval", "metrics"}
_LOGGERS = {"logging", "tensorboard", "tensorboardX", "wandb", "mlflow", "tqdm"}
_TRANSFORMS = {"transforms", "augmentation", "albumentations", "PIL"}
_STEPS_AN_ENVIRONMENT = re.compile(r"env\w*\.(step|reset)\(")
_UPDATES_PARAMETERS = re.compile(r"\.(add|sub|mul|lerp|copy|addcdiv)_\(|-=.*\.grad\b")
_MAKES_BATCHES = re.compile(r"(get|next|make|load|fetch|read|sample)_(batch|data)|augment|preprocess|collate")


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
        fix = Fix(_advice(hot, is_blocked), context.at_most(_seconds_with(hot, profile)))
    evidence += _trend(context, is_code)
    portion = Portion(categories=(Category.other,))
    yield Attribution("loop_code", message("loop_code.title"), lost, portion, profile, evidence, fix)


def _batch_function(stack: Sequence[Line]) -> str | None:
    """One that makes batches, if it is among the innermost of the user's."""
    users = [line.function for line in stack if line.is_users and not line.function.startswith("<")]
    return next(filter(_MAKES_BATCHES.search, users[:2]), None)


def _seconds_with(hot: HotLine, profile: Profile) -> float:
    """What moves together with this line: all of a function that makes batches, or else the lines next to it."""
    function = _batch_function(hot.stack)

    def goes_with(stack: Stack) -> bool:
        if function is not None:
            return _batch_function(stack) == function
        line, own = where(stack), hot.where
        is_beside = line is not None and (line.file, line.function) == (own.file, own.function)
        return line is not None and is_beside and abs(line.line - own.line) <= thresholds.LINES_OF_A_BLOCK

    return max(hot.lost_s, sum(sum(states) for stack, states in profile.seconds.items() if goes_with(stack)))


def _advice(hot: HotLine, is_blocked: bool) -> Message:
    """Only what reports on training can be done less often. The rest is needed at every step."""
    callers = hot.stack[: hot.stack.index(hot.where) + 1]  # those further out are the same for all of the loop
    packages, outer = packages_of(callers), hot.stack[len(callers) :][:1]
    code = " ".join([hot.where.source, *(line.source for line in outer if line.is_users)])
    if packages & _ENVIRONMENTS or _STEPS_AN_ENVIRONMENT.search(code):
        return message("loop_code.environment_fix")
    if packages & _METRICS:
        return message("loop_code.metric_fix")
    if packages & _LOGGERS:
        return message("loop_code.logging_fix")
    if _UPDATES_PARAMETERS.search(hot.where.source):
        return message("loop_code.update_fix")
    if packages & _TRANSFORMS or _batch_function(hot.stack):
        return message("loop_code.reading_fix" if is_blocked else "loop_code.preparing_fix")
    return message("loop_code.blocked_fix" if is_blocked else "loop_code.on_cpu_fix")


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
