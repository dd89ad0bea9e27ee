"""The loop's own code keeps the device waiting."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from unstall.analysis.rank import Rank
from unstall.analysis.stacks.lines import checkpoint_profile, span_profile
from unstall.analysis.stacks.profile import Profile
from unstall.diagnosis.finding import Claim, Fix
from unstall.diagnosis.inquiry import Inquiry, Taken
from unstall.timeline.arrays import is_among, ratio, sum_by
from unstall.timeline.codes import Category
from unstall.timeline.stacks import Line
from unstall.timeline.table import Array
from unstall.wording import counted, duration, percent

STEPS_FOR_A_TREND = 20
GROWTH_WORTH_SAYING = 1.5
RARER = 10
_SAVING_FUNCTION = re.compile(r"save_(checkpoint|ckpt|model|pretrained|state)|(dump|write)_checkpoint")
_SAVING_CALL = re.compile(r"\b(pickle|cloudpickle|dill|joblib)\.dump\(|\b(np|numpy)\.save(z|z_compressed)?\(")


def checkpoint(inquiry: Inquiry) -> Iterator[Claim]:
    rank = inquiry.rank
    in_savers = inquiry.claim_category(Category.checkpoint)
    around = inquiry.claim(_seconds_saving(inquiry))
    saving = Taken.join([in_savers, around])
    if not len(saving):
        return
    lost, saves = float(saving.lost.sum()), len(np.unique(np.searchsorted(rank.steps.time, saving.start)))
    yield Claim(
        "checkpoint",
        "Saving checkpoints blocks the loop",
        lost,
        Profile(
            [
                checkpoint_profile(rank, in_savers, in_savers.lost),
                rank.stacks.spread(around.start, around.end, around.lost),
            ]
        ),
        [f"{counted(saves, 'save')} in {counted(len(rank.steps), 'step')}, {duration(lost / saves)} each."],
        Fix(
            f"Save {RARER} times less often, or in the background with torch.distributed.checkpoint.async_save.",
            inquiry.gain_from_removing(lost, 1 - 2 / RARER),
            side_effects=["A crash then loses more work; a background save holds a copy of the state in memory."],
        ),
    )


def _seconds_saving(inquiry: Inquiry) -> Array:
    """For each segment of loop code. Frameworks do much around torch.save, and some scripts save without it."""
    rank, seconds = inquiry.rank, np.zeros(len(inquiry.unclaimed))
    spans, samples = rank.spans, rank.sampled
    saving = [number for number in np.unique(samples.stack).tolist() if any(map(_saves, rank.stacks.stack(number)))]
    if saving:
        sampled, span = np.unique(samples.span, return_inverse=True)
        weights = (samples.weight * np.isin(samples.stack, saving), samples.weight)
        share = ratio(*(sum_by(span, weight, len(sampled)) for weight in weights))
        seconds[sampled] = inquiry.unclaimed[sampled] * share * (spans.category[sampled] == Category.other)
    return seconds


def _saves(line: Line) -> bool:
    return bool(_SAVING_FUNCTION.search(line.function) or _SAVING_CALL.search(line.source))


def loop_code(inquiry: Inquiry) -> Iterator[Claim]:
    rank = inquiry.rank
    if not rank.has_model:  # then this code is the work itself
        return
    # Half of all segments are loop code, so they are summed where they stand, and not taken out by `claim_bucket`.
    is_code = is_among(rank.spans.category, (Category.other,))
    quarters, samples = _by_quarter(inquiry, is_code), rank.sampled[is_code[rank.sampled.span]]
    lost = sum(seconds for seconds, _ in quarters)
    profile = span_profile(rank, samples, inquiry.unclaimed[samples.span], lost)
    inquiry.unclaimed *= ~is_code
    hottest = profile.hottest()
    evidence = [f"{duration(lost / len(rank.steps))} a step is spent outside the loader and the model."]
    removable = hottest[0].lost_s if hottest else lost
    fix = "Do it every so many steps, or move it to a worker."
    if hottest:
        is_blocked = hottest[0].blocked_s > hottest[0].on_cpu_s
        state = "blocked, not computing" if is_blocked else "on CPU"
        evidence.append(f"This line holds {percent(removable / lost)} of that, mostly {state}.")
        fix = (
            "Do it every so many steps, or hand it to a background thread (unstall.pipeline.Prefetch, if it loads)."
            if is_blocked
            else "Do it every so many steps or make it cheaper; if it makes batches, move it to a DataLoader's workers."
        )
    yield Claim(
        "loop_code",
        "Code in the loop runs while the model waits",
        lost,
        profile,
        [*evidence, *_trend(rank, quarters)],
        Fix(fix, inquiry.gain_from_removing(removable)),
    )


def _by_quarter(inquiry: Inquiry, is_code: Array) -> list[tuple[float, int]]:
    """The unclaimed seconds of these segments in each quarter of the steps, and how many steps that is."""
    spans, ends = inquiry.rank.spans, inquiry.rank.steps.end
    steps = [len(part) for part in np.array_split(ends, 4)]
    firsts = np.maximum.accumulate(np.searchsorted(spans.start, ends[np.cumsum(steps)[:-1] - 1], side="right"))
    parts = zip(np.split(inquiry.unclaimed, firsts), np.split(is_code, firsts), steps, strict=True)
    return [(float(np.einsum("i,i", seconds, chosen)), count) for seconds, chosen, count in parts]


def _trend(rank: Rank, by_quarter: list[tuple[float, int]]) -> Iterator[str]:
    if len(rank.steps) < STEPS_FOR_A_TREND:
        return
    quarters = [seconds / steps for seconds, steps in by_quarter]
    if quarters == sorted(quarters) and quarters[-1] > GROWTH_WORTH_SAYING * quarters[0]:
        yield (
            f"It grows, from {duration(quarters[0])} a step in the first quarter of the run to "
            f"{duration(quarters[-1])} in the last: look for a list or a history that is walked whole each time."
        )


CAUSES = (checkpoint, loop_code)
