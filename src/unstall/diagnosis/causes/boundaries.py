"""Waits where one iterator ends and the next begins."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from unstall.analysis.stacks.lines import starting_profile, teardown_profile
from unstall.analysis.stacks.profile import Profile
from unstall.diagnosis.effects import edit_first
from unstall.diagnosis.finding import Claim, Fix
from unstall.diagnosis.suspect import Suspect
from unstall.timeline.arrays import sum_by, take
from unstall.wording import counted, duration, figure

FEWEST_ITERATORS = 4
MOST_BATCHES_AN_ITERATOR = 2


def iterator_per_step(suspect: Suspect) -> Iterator[Claim]:
    loader = suspect.loader
    epochs = loader.epochs
    is_dropped = ~epochs.ran_out & (epochs.batches <= MOST_BATCHES_AN_ITERATOR)
    if is_dropped.sum() < max(FEWEST_ITERATORS, len(epochs) / 2):
        return
    # Freeing a shuffled order takes a good part of what making it did.
    freeing = suspect.take_freeing(float(loader.delivered.sampler.mean() + epochs.sampler.mean()) / 3)
    lost = suspect.take(suspect.then(one_iterator=True)) + freeing
    work = "starts and ends its workers" if suspect.costs.recorded.workers else "starts the sampler again"
    repeats = loader.settings.iterable or loader.settings.sampler == "SequentialSampler"
    yield suspect.claim(
        "iterator_per_step",
        f"A new iterator of the {suspect.label} is made for almost every batch",
        lost,
        suspect.rank.stacks.at_calls(epochs.stack, is_dropped * lost / is_dropped.sum()),
        [f"{counted(len(epochs), 'iterator')} gave {counted(len(loader.delivered), 'batch', 'batches')}; each {work}."],
        Fix(
            "batches = iter(loader) once, before the loop; next(batches) in it, and iter() again when it runs out.",
            suspect.gain(suspect.alone(one_iterator=True), freeing),
            side_effects=[
                "Each step now gets the dataset's first batch; afterwards it gets the next one."
                if repeats
                else "Samples no longer repeat within an epoch."
            ],
        ),
    )


def epoch_tail(suspect: Suspect) -> Iterator[Claim]:
    loader, costs = suspect.loader, suspect.costs
    tail, linger = float(costs.tail.mean()), costs.lifecycle.linger
    if not suspect.is_worth_saying((tail + linger) * len(loader.epochs)):
        return
    lost = suspect.take(suspect.then(tail=0))
    if tail >= linger:
        profile = suspect.waits_in("tail")
        evidence = f"After its last sample, the dataset's iterator takes {duration(tail)} to end."
        fix = "Do not wait here: tell helper threads to stop, and leave cleaning up to the background."
    else:
        seconds = loader.lost_in("teardown")
        by_epoch = sum_by(loader.next_calls.epoch, seconds, len(loader.epochs))
        by_epoch += sum_by(loader.teardowns.epoch, loader.teardowns.lost, len(loader.epochs))
        profile = teardown_profile(suspect.rank, loader, by_epoch)
        evidence = f"Workers take {duration(linger)} longer to exit than a process needs."
        fix = "Make the workers' threads daemons or stop them sooner"
        fix += (
            "." if suspect.obstacle_to(persistent_workers=True) else "; persistent_workers=True also avoids the exit."
        )
    yield suspect.claim(
        "epoch_tail",
        f"Each epoch of the {suspect.label} is slow to end",
        lost,
        profile,
        [evidence],
        Fix(fix, suspect.gain(suspect.alone(tail=0))),
    )


def worker_startup(suspect: Suspect) -> Iterator[Claim]:
    loader, costs, setup = suspect.loader, suspect.costs, suspect.setup
    restarts = int((loader.epochs.generation[1:] == 0).sum())
    if not setup.workers or setup.keeps_workers or setup.one_iterator or not restarts:
        return
    opens_once = _head_looks_like_set_up(suspect)
    lost = suspect.take(suspect.then(keeps_workers=True, head_is_kept=opens_once))
    life, kept = costs.lifecycle, suspect.alone(keeps_workers=True)
    first_use = costs.first_use_cpu + costs.first_use_blocked + costs.head_s * opens_once
    parts = {
        f"to launch ({loader.settings.start_method})": life.launch,
        "to get ready": life.boot_cpu + life.boot_blocked,
        "more for its first sample": first_use,
        "to exit": life.exit_cpu,
    }
    each = ", ".join(
        f"{duration(seconds)} {name}" for name, seconds in parts.items() if seconds > sum(parts.values()) / 20
    )
    evidence = [f"New workers were started {counted(restarts, 'time')} after the first; each takes {each}."]
    fix = suspect.fix_by_settings(kept)
    if opens_once and not fix.obstacle:
        evidence.append("No worker outlived an epoch, so this may be done for each epoch: persistence may not help.")
        hoped, feared = suspect.gain(suspect.alone(keeps_workers=True, head_is_kept=True)), fix.gain
        gain = hoped and feared and dataclasses.replace(hoped, low=feared.low)
        fix = dataclasses.replace(fix, text=f"{fix.text}, and keep what this line makes between epochs.", gain=gain)
    if costs.is_rebuilt and not fix.obstacle:
        evidence.append("The DataLoader itself is made anew each time, so persistent_workers alone cannot help.")
        fix = Fix(
            "Make the DataLoader once, before the epochs, with persistent_workers=True.", fix.gain, [], fix.side_effects
        )
    title = f"Workers of the {suspect.label} start again at every epoch"
    yield suspect.claim("worker_startup", title, lost, _startup_profile(suspect, first_use), evidence, fix)


def _head_looks_like_set_up(suspect: Suspect) -> bool:
    """A buffer fills on the line that later batches run too; set-up is on a line of its own."""
    costs, batches = suspect.costs, suspect.loader.batches
    is_large = suspect.is_worth_saying(costs.head_s * len(suspect.loader.epochs)) and costs.head_s > costs.typical_s
    if not suspect.loader.settings.iterable or not is_large:
        return False
    heads = Profile(
        [suspect.waits_in("starting"), suspect.waits_in("sampling", next_calls=suspect.loader.next_calls.at_boundary)]
    )
    later = batches[batches.seq > 0]
    lines = suspect.rank.stacks.spread(later.start, later.end, later.end - later.start, later.process).hottest()
    return all(hot.where not in [line.where for line in lines] for hot in heads.hottest()[:1])


def _startup_profile(suspect: Suspect, first_use: float) -> Profile:
    loader, rank, costs = suspect.loader, suspect.rank, suspect.costs
    next_calls, epochs = loader.next_calls, loader.epochs
    is_first = take(loader.batches.seq, next_calls.batch, -1) == 0
    parts = [
        suspect.waits_in("starting"),
        suspect.waits_in("sampling", next_calls=is_first).scaled(first_use / (first_use + costs.typical_s + 1e-9)),
    ]
    if loader.settings.start_method != "fork":  # iter() then waits for the worker to read its dataset
        parts.append(starting_profile(rank, loader, epochs.lost))
    launching = rank.stacks.at_calls(epochs.stack, epochs.lost)
    in_workers = Profile(parts)
    return in_workers if in_workers.total > launching.total / 2 else launching


def epoch_refill(suspect: Suspect) -> Iterator[Claim]:
    loader, costs = suspect.loader, suspect.costs
    if len(loader.epochs) < 2 or suspect.setup.one_iterator:
        return
    lost = suspect.take(suspect.then(across_epochs=True, head=float(suspect.setup.head_is_kept)))
    if not suspect.is_worth_saying(lost):
        return
    head = costs.head_s
    prefetch = "unstall.pipeline.Prefetch(loader, across_epochs=True)"
    obstacle = suspect.obstacle_to(across_epochs=True)
    if head > costs.typical_s and not suspect.setup.head_is_kept:
        evidence = [
            f"The first batch of an epoch takes {duration(head)} longer than the others, which take "
            f"{duration(costs.typical_s)}: something fills or opens before anything is given."
        ]
        if costs.recorded.workers and not costs.recorded.keeps_workers:
            evidence.append("No worker outlived an epoch, so this may be start-up; but persistence may not help.")
        text = "Yield while a shuffle buffer fills, or keep what is opened between epochs"
        text += "." if obstacle else f"; or wrap it: {prefetch}"
        fix = Fix(text, suspect.gain(suspect.alone(head=0)), side_effects=["Early batches are then less well mixed."])
    else:
        batches = figure(float(loader.epochs.batches.mean()))
        evidence = [
            f"Each epoch of {batches} batches begins with none ready, and one takes {duration(costs.typical_s)}."
        ]
        effect = "The next epoch's order is drawn before this one ends, so a seeded run gets other shuffles."
        gain = suspect.gain(suspect.alone(across_epochs=True))
        fix = Fix(f"{prefetch}, or a sampler that runs over several epochs.", gain, side_effects=[effect])
        fix = edit_first(obstacle) if obstacle else fix
    profile = suspect.waits_in("sampling", "collating", "starting", next_calls=loader.next_calls.at_boundary)
    if not costs.recorded.workers:
        profile = Profile(
            [profile, suspect.rank.stacks.spread(loader.epochs.start, loader.epochs.end, loader.epochs.lost)]
        )
    title = f"The {suspect.label} fills from empty at every epoch"
    yield suspect.claim("epoch_refill", title, lost, profile, evidence, fix)


CAUSES = (iterator_per_step, epoch_tail, worker_startup, epoch_refill)
