"""Decides from their fingerprints whether two runs trained on the same data, and had the same losses."""

from __future__ import annotations

import enum
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from unstall.experiments.trials.fingerprints import Content, Epoch, Fingerprints, Loader, Process, Sample
from unstall.experiments.trials.results import Data

T = TypeVar("T")
# Of a sample's norm. Workers run one thread, which adds floats up in another order.
_ROUNDING = 1e-5


class Why(enum.Enum):
    """From the most harmless on. Each has the verdict that it gives, and its sentence."""

    ALIKE = Data.SAME, ""
    ORDER = Data.REORDERED, "{subject} gives the same samples in another order."
    DRAWS = Data.REDRAWN, "{subject} gives the same samples, with other random draws."
    UNSEEDED = Data.REDRAWN, "{subject} gives the same samples, with draws that no seed repeats."
    UNSEEN = Data.UNKNOWN, "No samples could be fingerprinted on both sides."
    NO_KEYS = Data.UNKNOWN, "{subject} draws other samples, and they have no index by which to match them."
    FOLLOWS_THE_MODEL = Data.UNKNOWN, "The model's input differs once its losses do, so it may depend on the model."
    LENGTH = Data.DIFFERENT, "{subject} gives another number of samples in an epoch."
    REPEATS = Data.DIFFERENT, "{subject} repeats samples or their random draws."
    MISSING = Data.DIFFERENT, "{subject} leaves samples out."
    FROZEN = Data.DIFFERENT, "{subject} gives every epoch in one order."
    POSITION = Data.DIFFERENT, "{subject} is not trained on, and its order changes, on which results may rely."
    CHANGED = Data.DIFFERENT, "{subject} gives changed samples."

    def __init__(self, data: Data, sentence: str) -> None:
        self.data, self.sentence = data, sentence


@dataclass(frozen=True)
class Verdict:
    why: Why
    subject: str = ""

    @property
    def data(self) -> Data:
        return self.why.data

    @property
    def reason(self) -> str:
        return self.why.sentence.format(subject=self.subject)


def compare(before: Fingerprints, after: Fingerprints, again: Callable[[], Fingerprints]) -> Verdict:
    """`again` gives another run like `before`. It tells a change from randomness that our seeds do not reach."""
    verdicts = _verdicts(before, after)
    if any(each.why == Why.CHANGED for each in verdicts):
        unsteady = {each.subject for each in _verdicts(before, again()) if each.why == Why.CHANGED}
        keyed = {_subject(each) for process in before for each in process.loaders.values() if _has_keys(each)}
        verdicts = [
            Verdict(Why.UNSEEDED if each.subject in keyed else Why.NO_KEYS, each.subject)
            if each.why == Why.CHANGED and each.subject in unsteady
            else each
            for each in verdicts
        ]
    return max(verdicts, key=lambda each: list(Why).index(each.why), default=Verdict(Why.UNSEEN))


def loss_difference(before: Fingerprints, after: Fingerprints) -> float | None:
    """The mean difference in the steps that both took, as a share of the mean loss. None if they took other batches."""
    steps = [pair for old, new in _zip(before, after) for pair in _zip(old.steps, new.steps)]
    pairs = [pair for old, new in steps for pair in _zip(old.losses, new.losses)]
    if not pairs or any(len(old.rows) != len(new.rows) for old, new in steps):
        return None
    pairs = [(old, new) for old, new in pairs if math.isfinite(old)]
    difference = sum(abs(new - old) if math.isfinite(new) else math.inf for old, new in pairs)
    return difference / (sum(abs(old) for old, _ in pairs) or 1)


def _verdicts(before: Fingerprints, after: Fingerprints) -> list[Verdict]:
    if len(before) != len(after):
        return []
    return [verdict for pair in _zip(before, after) for verdict in _of_process(*pair)]


def _of_process(before: Process, after: Process) -> Iterator[Verdict]:
    pairs = list(_paired(before.loaders.values(), after.loaders.values()))
    verdicts = [(old, new, _of_loader(old, new)) for old, new in pairs]
    yield from (Verdict(why, _subject(old)) for old, _, why in verdicts)
    trained = [(old, new, why) for old, new, why in verdicts if old.is_trained_on]
    # What the loop does to a batch shows only if both sides were handed the same batches.
    if all(why == Why.ALIKE and _batch_size(old) == _batch_size(new) for old, new, why in trained):
        why = _of_inputs(before, after)
        if trained and why in (Why.UNSEEN, Why.FOLLOWS_THE_MODEL):
            return
        yield Verdict(Why.DRAWS if trained and why == Why.NO_KEYS else why, "The training loop")


def _paired(before: Iterable[Loader], after: Iterable[Loader]) -> Iterator[tuple[Loader, Loader]]:
    left = [each for each in after if _samples(each)]
    for old in filter(_samples, before):
        if new := next(
            (each for each in left if (each.name, each.is_trained_on) == (old.name, old.is_trained_on)), None
        ):
            left = [each for each in left if each is not new]
            yield old, new


def _of_loader(before: Loader, after: Loader) -> Why:
    epochs = _zip(list(before.epochs.values()), list(after.epochs.values()))
    # With another batch size, drop_last drops another remainder.
    sizes = _batch_size(before), _batch_size(after)
    slack = max(sizes) - 1 if sizes[0] != sizes[1] or (not _has_keys(before) and _ends_vary(epochs)) else 0
    if before.lengths != after.lengths or any(_differ_in_length(old, new, slack) for old, new in epochs):
        return Why.LENGTH
    pairs = [
        tuple(zip(*_zip(old.samples, new.samples), strict=True)) for old, new in epochs if old.samples and new.samples
    ]
    are_whole = [
        old.ran_out and new.ran_out and len(old.samples) == len(new.samples)
        for old, new in epochs
        if old.samples and new.samples
    ]
    if _adds_repeats(pairs):
        return Why.REPEATS
    of_epoch = _of_keyed if _has_keys(before) and _has_keys(after) else _of_stream
    whys = [of_epoch(old, new, is_whole) for (old, new), is_whole in zip(pairs, are_whole, strict=True)]
    why = max(whys, key=list(Why).index, default=Why.UNSEEN)
    if why != Why.CHANGED and _is_frozen([new for _, new in pairs]) and not _is_frozen([old for old, _ in pairs]):
        return Why.FROZEN
    # A sampler's new order is the job's own doing. The order in which workers deliver is not.
    is_by_workers = before.in_order != after.in_order or not _has_keys(before)
    return (
        Why.POSITION
        if is_by_workers and Why.ORDER in whys and why.data != Data.DIFFERENT and not before.is_trained_on
        else why
    )


def _differ_in_length(before: Epoch, after: Epoch, slack: int) -> bool:
    extra = len(after.samples) - len(before.samples)
    return (before.ran_out and extra > slack) or (after.ran_out and -extra > slack)


def _ends_vary(epochs: Sequence[tuple[Epoch, Epoch]]) -> bool:
    """Each worker of a stream drops its own remainder."""
    return all(len(set(epoch.batch_sizes)) <= 1 for pair in epochs for epoch in pair)


def _adds_repeats(epochs: Sequence[Sequence[Sequence[Sample]]]) -> bool:
    """Within an epoch, of samples; over all of them, of random draws."""

    def in_epochs(side: int) -> int:
        return sum(_repeats(each.content if each.key is None else each.key for each in pair[side]) for pair in epochs)

    def of_draws(side: int) -> int:
        return _repeats(each.content for pair in epochs for each in pair[side] if each.draws)

    # Sampling with replacement, or a flip with two outcomes, repeats by chance about as often on both sides.
    return any(
        count(1) > 1.5 * count(0) + 3 * math.sqrt(count(0) + chance)
        for count, chance in ((in_epochs, 0), (of_draws, 1))
    )


def _repeats(values: Iterable[object]) -> int:
    return sum(count - 1 for count in Counter(values).values())


def _is_frozen(epochs: Sequence[Sequence[Sample]]) -> bool:
    orders = [[each.content if each.key is None else each.key for each in epoch] for epoch in epochs]
    pairs = [pair for first, second in itertools.pairwise(orders) for pair in _zip(first, second)]
    return len(pairs) > 3 and all(old == new for old, new in pairs)


def _of_keyed(before: Sequence[Sample], after: Sequence[Sample], is_whole: bool) -> Why:
    old, new = ({each.key: each for each in side} for side in (before, after))
    changed = [
        (old[key], new[key]) for key in old.keys() & new.keys() if not _are_alike(old[key].content, new[key].content)
    ]
    if any(first.draws == second.draws for first, second in changed):
        return Why.CHANGED
    if old.keys() != new.keys() and _is_in_order(before) and (is_whole or _is_in_order(after)):
        return Why.MISSING
    if changed or (old.keys() != new.keys() and any(each.draws for each in after)):
        return Why.DRAWS
    return Why.ALIKE if [each.key for each in before] == [each.key for each in after] else Why.ORDER


def _of_stream(before: Sequence[Sample], after: Sequence[Sample], is_whole: bool) -> Why:
    changed = [(old, new) for old, new in zip(before, after, strict=True) if not _are_alike(old.content, new.content)]
    if not changed:
        return Why.ALIKE
    old, new = (sorted(each.content for each in side) for side in (before, after))
    if all(map(_are_alike, old, new)):
        return Why.ORDER
    if not is_whole and _share_a_sample(old, new):  # workers have merged their shares in another way
        return Why.NO_KEYS
    if changed[0][0].draws == changed[0][1].draws:
        return Why.CHANGED
    checksums = [each.checksum for each in old]
    are_told_apart = len(set(checksums)) > 1 and checksums == [each.checksum for each in new]
    return Why.DRAWS if is_whole and are_told_apart else Why.NO_KEYS


def _share_a_sample(before: Sequence[Content], after: Sequence[Content]) -> bool:
    merged = sorted([*((each, 0) for each in before), *((each, 1) for each in after)])
    return any(
        one != other and _are_alike(first, second) for (first, one), (second, other) in itertools.pairwise(merged)
    )


def _of_inputs(before: Process, after: Process) -> Why:
    """Row by row, so that another batch size can give the same data."""
    old, new = ([(row, at) for at, step in enumerate(side.steps) for row in step.rows] for side in (before, after))
    if not (rows := _zip(old, new)):
        return Why.UNSEEN
    first = next(((old_at, new_at) for (one, old_at), (other, new_at) in rows if not _are_alike(one, other)), None)
    if first is None:
        return Why.ALIKE
    if all(map(_are_alike, *(sorted(row for row, _ in side[: len(rows)]) for side in (old, new)))):
        return Why.ORDER
    if before.steps[first[0]].draws != after.steps[first[1]].draws:
        return Why.NO_KEYS
    earlier = _zip(before.steps[: first[0]], after.steps[: first[1]])
    has_learnt_otherwise = first[0] == first[1] and any(one.losses != other.losses for one, other in earlier)
    return Why.FOLLOWS_THE_MODEL if has_learnt_otherwise else Why.CHANGED


def _are_alike(one: Content, other: Content) -> bool:
    return one.checksum == other.checksum and abs(one.projection - other.projection) <= _ROUNDING * one.norm


def _is_in_order(samples: Sequence[Sample]) -> bool:
    return all((first.key or 0) <= (second.key or 0) for first, second in itertools.pairwise(samples))


def _samples(loader: Loader) -> list[Sample]:
    return [sample for epoch in loader.epochs.values() for sample in epoch.samples]


def _has_keys(loader: Loader) -> bool:
    return all(sample.key is not None for sample in _samples(loader))


def _batch_size(loader: Loader) -> int:
    return max(size for epoch in loader.epochs.values() for size in epoch.batch_sizes)


def _subject(loader: Loader) -> str:
    return f"The {loader.name} loader"


def _zip(one: Sequence[T], other: Sequence[T]) -> list[tuple[T, T]]:
    """As far as both go."""
    return list(zip(one, other, strict=False))
