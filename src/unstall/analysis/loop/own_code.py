"""How much of the time around and inside the model is not tensor work. Marks cannot tell that, but stack samples can.

Most spans have no sample, so each takes the share that was sampled in the spans of its role and of about its length.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass

import numpy as np

from unstall.analysis.loop.host_time import HostTime
from unstall.timeline.arrays import LENGTH_CLASSES, count_before, is_among, is_on, length_class, share_by, take
from unstall.timeline.codes import MODEL_CATEGORIES, Activity, Category, Stage, ThreadState
from unstall.timeline.model import MAIN, Timeline
from unstall.timeline.stacks import StackSamples
from unstall.timeline.table import Array, Codes, Flags, Floats, Integers

_MODEL_STAGES = (Stage.TENSORS, Stage.TENSORS_WITHOUT_GRAD, Stage.HOOK)
_NEGLIGIBLE_SHARE = 0.02


class _Role(enum.IntEnum):
    NONE = 0
    MODEL = 1  # inside a module or, in a job with none, all that leads to a backward pass
    GLUE = 2  # between two calls to modules
    LOSS = 3  # from the last of them to the backward pass
    UPDATE = 4  # after the backward pass, in a job with no optimizer
    LOOP = 5


@dataclass(frozen=True, eq=False)
class SpanSamples(StackSamples):
    span: Integers  # that the sample fell in


def with_own_code_apart(spans: HostTime, timeline: Timeline) -> HostTime:
    """Cuts a span that holds both tensor work and the loop's own code in two. The model's part is put first."""
    samples = _with_a_kind(spans, timeline)
    if not len(samples) or not len(timeline.steps):
        return spans
    category = spans.category.copy()
    category[_prepares_the_batch(spans)] = Category.other
    role = _roles(spans, category)
    share = _shares(spans, role, samples, _is_own(role[samples.span], samples))
    rows = np.flatnonzero((role > _Role.MODEL) | ((role == _Role.MODEL) & (spans.activity == Activity.OTHER)))
    rows = rows[~np.isnan(share[rows])]
    own = share[rows]
    of_model = np.where(role[rows] == _Role.UPDATE, Category.optimizer, Category.forward)
    category[rows] = np.where(own > 1 - _NEGLIGIBLE_SHARE, Category.other, of_model)
    cut = rows[(own >= _NEGLIGIBLE_SHARE) & (own <= 1 - _NEGLIGIBLE_SHARE)]
    edges = np.insert(np.append(spans.start, spans.end[-1]), cut + 1, spans.end[cut] - share[cut] * spans.seconds[cut])
    activity = np.insert(spans.activity, cut + 1, spans.activity[cut])
    return HostTime(edges[:-1], edges[1:], activity, np.insert(category, cut + 1, Category.other))


def own_code_in_forward(spans: HostTime, timeline: Timeline) -> Floats | None:
    """For each span, the seconds inside a module that were blocked, or in a library that is not tensor work."""
    samples = _with_a_kind(spans, timeline)
    is_model = is_in_module(spans)
    if not (is_own := stalls_the_model(samples) & is_model[samples.span]).any():
        return None
    return np.asarray(np.nan_to_num(_shares(spans, is_model.view(np.uint8), samples, is_own)) * spans.seconds)


def is_in_module(spans: HostTime) -> Flags:
    """In a model's forward. A module with no parameters is taken for that only in a job that has no other."""
    has_model = is_among(spans.activity, (Activity.FORWARD, Activity.COMPILED)).any()
    activity = Activity.FORWARD if has_model else Activity.LOSS
    return np.asarray((spans.activity == activity) & (spans.category == int(Category.forward)))


def stalls_the_model(samples: StackSamples) -> Flags:
    is_blocked = (samples.stage == Stage.PYTHON) & (samples.state == ThreadState.BLOCKED)
    return np.asarray(is_blocked | (samples.stage == Stage.LIBRARY))


def in_their_spans(spans: HostTime, samples: StackSamples) -> SpanSamples:
    """Where a span was cut in two, a sample belongs to the part that is of its kind, whatever its time."""
    samples = samples[(samples.time > spans.start[0]) & (samples.time <= spans.end[-1])]
    span = count_before(spans.start, samples.time) - 1
    is_own = is_among(samples.stage, (Stage.PYTHON, Stage.LIBRARY))
    is_tensor_work = is_among(samples.stage, (Stage.TENSORS, Stage.HOOK))

    def is_first_part(rows: Array) -> Flags:
        is_alike = take(spans.activity, rows, Activity.COUNT) == take(spans.activity, rows + 1, Activity.COUNT)
        first, second = (take(spans.category, each, Category.gc) for each in (rows, rows + 1))
        return np.asarray(is_alike & is_among(first, MODEL_CATEGORIES) & (second == Category.other))

    span = span + (is_own & is_first_part(span)) - (is_tensor_work & is_first_part(span - 1))
    return SpanSamples(**vars(samples), span=span)


def _with_a_kind(spans: HostTime, timeline: Timeline) -> SpanSamples:
    """A run of format 1 has none, and is read by its marks alone."""
    samples = timeline.samples
    is_told = (samples.stage >= Stage.TENSORS) & (samples.state <= ThreadState.BLOCKED)
    samples = samples[is_told & (samples.process == MAIN) & (samples.thread == timeline.thread)]
    samples = samples[(samples.time > spans.start[0]) & (samples.time <= spans.end[-1])]
    samples = samples.replace(
        weight=samples.weight * np.where(samples.state == ThreadState.ON_CPU, _slowed(timeline), 1)
    )
    return SpanSamples(**vars(samples), span=count_before(spans.start, samples.time) - 1)


def _slowed(timeline: Timeline) -> float:
    """Wall time for each second on CPU. Samples on CPU leave out the waits for a core, and would weigh too little."""
    cpu = timeline.cpu[(timeline.cpu.process == MAIN) & (timeline.cpu.thread == timeline.thread)]
    ran, waited = (float(np.nansum(np.diff(total))) for total in (cpu.thread_cpu, cpu.run_queue))
    return 1 + waited / ran if ran > 0 else 1.0


def _prepares_the_batch(spans: HostTime) -> Flags:
    """A module with no parameters that comes between a batch and the model."""
    activity = spans.activity
    forward, loading = is_among(activity, (Activity.FORWARD, Activity.COMPILED)), activity == Activity.NEXT
    ends_pass = loading | is_among(activity, (Activity.BACKWARD, Activity.UPDATE))
    is_before_model = is_on(loading, forward) & is_on(forward, ends_pass, backwards=True)
    return np.asarray(is_before_model & (activity == Activity.LOSS) & (spans.category == int(Category.forward)))


def _roles(spans: HostTime, category: Codes) -> Codes:
    activity, role = spans.activity, np.zeros(len(spans), np.uint8)
    forward, backward = is_among(activity, (Activity.FORWARD, Activity.COMPILED)), activity == Activity.BACKWARD
    is_code = (activity == Activity.OTHER) & (category == int(Category.other))
    # What follows a `next()` frees the last batch, which is the loader's cost wherever its samples fall.
    role[is_code & np.append(True, activity[:-1] != Activity.NEXT)] = _Role.LOOP
    if not (activity == Activity.UPDATE).any():
        role[is_code & is_on(backward, forward | (activity == Activity.NEXT))] = _Role.UPDATE
    is_unmarked = is_among(activity, (Activity.OTHER, Activity.LOSS)) & (category == int(Category.forward))
    if forward.any():
        role[is_unmarked] = _Role.GLUE
        role[is_unmarked & is_on(backward, forward, backwards=True)] = _Role.LOSS
    else:
        role[is_unmarked] = _Role.MODEL
    return role


def _is_own(role: Codes, samples: StackSamples) -> Flags:
    """Whether each sample, in a span of that role, is the loop's own code."""
    is_tensor_work = is_among(samples.stage, _MODEL_STAGES)
    is_own: Flags = np.select(
        [role == _Role.MODEL, role == _Role.LOSS, role == _Role.LOOP],
        [
            stalls_the_model(samples),
            ~is_tensor_work | (samples.stage == Stage.TENSORS_WITHOUT_GRAD),  # a metric, since a loss needs gradients
            samples.stage != Stage.HOOK,
        ],
        ~is_tensor_work,
    )
    return is_own


def _shares(spans: HostTime, role: Codes, samples: SpanSamples, is_chosen: Flags) -> Floats:
    """For each span, the share of the chosen samples among those of its group, or NaN if that has none."""
    group = role * np.uint8(LENGTH_CLASSES) + length_class(spans.seconds)
    return np.asarray(share_by(group[samples.span], is_chosen, samples.weight, 256)[group])
