"""The loop's own code keeps the device waiting."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from unstall.analysis.arrays import is_among, ratio, sum_by
from unstall.analysis.ledger import Bucket
from unstall.analysis.lines import checkpoint_profile, segment_profile
from unstall.analysis.stacks import Line, Profile
from unstall.analysis.trainer import Trainer
from unstall.diagnosis.finding import Claim, Fix
from unstall.diagnosis.inquiry import Inquiry
from unstall.store.columns import Array, Columns
from unstall.wording import counted, duration, percent

STEPS_FOR_A_TREND = 20
GROWTH_WORTH_SAYING = 1.5
RARER = 10
_SAVING_FUNCTION = re.compile(r"save_(checkpoint|ckpt|model|pretrained|state)|(dump|write)_checkpoint")
_SAVING_CALL = re.compile(r"\b(pickle|cloudpickle|dill|joblib)\.dump\(|\b(np|numpy)\.save(z|z_compressed)?\(")


def checkpoint(inquiry: Inquiry) -> Iterator[Claim]:
    trainer = inquiry.trainer
    in_savers = inquiry.claim_bucket(Bucket.checkpoint)
    around = inquiry.claim(_seconds_saving(inquiry))
    saving = Columns.join([in_savers, around])
    if not len(saving):
        return
    lost, saves = float(saving.lost.sum()), len(np.unique(np.searchsorted(trainer.steps.time, saving.start)))
    yield Claim(
        "checkpoint",
        "Saving checkpoints blocks the loop",
        lost,
        Profile([checkpoint_profile(trainer, in_savers), trainer.stacks.spread(around.start, around.end, around.lost)]),
        [f"{counted(saves, 'save')} in {counted(len(trainer.steps), 'step')}, {duration(lost / saves)} each."],
        Fix(
            f"Save {RARER} times less often, or in the background with torch.distributed.checkpoint.async_save.",
            inquiry.gain_from_removing(lost, 1 - 2 / RARER),
            side_effects=["A crash then loses more work; a background save holds a copy of the state in memory."],
        ),
    )


def _seconds_saving(inquiry: Inquiry) -> Array:
    """For each segment of loop code. Frameworks do much around torch.save, and some scripts save without it."""
    trainer, seconds = inquiry.trainer, np.zeros(len(inquiry.unclaimed))
    timeline, samples = trainer.timeline, trainer.sampled
    saving = [number for number in np.unique(samples.stack).tolist() if any(map(_saves, trainer.stacks.stack(number)))]
    if saving:
        segments, segment = np.unique(samples.segment, return_inverse=True)
        weights = (samples.weight * np.isin(samples.stack, saving), samples.weight)
        share = ratio(*(sum_by(segment, weight, len(segments)) for weight in weights))
        seconds[segments] = inquiry.unclaimed[segments] * share * (timeline.bucket[segments] == Bucket.other)
    return seconds


def _saves(line: Line) -> bool:
    return bool(_SAVING_FUNCTION.search(line.function) or _SAVING_CALL.search(line.source))


def loop_code(inquiry: Inquiry) -> Iterator[Claim]:
    trainer = inquiry.trainer
    if not trainer.has_model:  # then this code is the work itself
        return
    # Half of all segments are loop code, so they are summed where they stand, and not taken out by `claim_bucket`.
    is_code = is_among(trainer.timeline.bucket, (Bucket.other,))
    quarters, samples = _by_quarter(inquiry, is_code), trainer.sampled.where(is_code[trainer.sampled.segment])
    lost = sum(seconds for seconds, _ in quarters)
    profile = segment_profile(trainer, samples, inquiry.unclaimed[samples.segment], lost)
    inquiry.unclaimed *= ~is_code
    hottest = profile.hottest()
    evidence = [f"{duration(lost / len(trainer.steps))} a step is spent outside the loader and the model."]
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
        [*evidence, *_trend(trainer, quarters)],
        Fix(fix, inquiry.gain_from_removing(removable)),
    )


def _by_quarter(inquiry: Inquiry, is_code: Array) -> list[tuple[float, int]]:
    """The unclaimed seconds of these segments in each quarter of the steps, and how many steps that is."""
    timeline, ends = inquiry.trainer.timeline, inquiry.trainer.steps.end
    steps = [len(part) for part in np.array_split(ends, 4)]
    firsts = np.maximum.accumulate(np.searchsorted(timeline.start, ends[np.cumsum(steps)[:-1] - 1], side="right"))
    parts = zip(np.split(inquiry.unclaimed, firsts), np.split(is_code, firsts), steps, strict=True)
    return [(float(np.einsum("i,i", seconds, chosen)), count) for seconds, chosen, count in parts]


def _trend(trainer: Trainer, by_quarter: list[tuple[float, int]]) -> Iterator[str]:
    if len(trainer.steps) < STEPS_FOR_A_TREND:
        return
    quarters = [seconds / steps for seconds, steps in by_quarter]
    if quarters == sorted(quarters) and quarters[-1] > GROWTH_WORTH_SAYING * quarters[0]:
        yield (
            f"It grows, from {duration(quarters[0])} a step in the first quarter of the run to "
            f"{duration(quarters[-1])} in the last: look for a list or a history that is walked whole each time."
        )


CAUSES = (checkpoint, loop_code)
