"""The figures of a whole run. Field names are the keys of `report --json`."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from unstall.analysis.counters import SpanSummary, summarise_counts, summarise_spans
from unstall.analysis.devices.operators import TraceSummary, summarise_traces
from unstall.analysis.devices.summary import DeviceSummary, summarise_devices
from unstall.analysis.host.overhead import OwnCost, own_cost
from unstall.analysis.host.usage import HostUse, ProcessUse, host_use, process_use
from unstall.analysis.job import Job
from unstall.analysis.layers.profile import LayerProfile, LayerSummary, profile_layers
from unstall.analysis.loaders.summary import LoaderSummary, summarise_loader
from unstall.analysis.loop.evaluation import evaluations_of
from unstall.analysis.loop.host_time import named
from unstall.analysis.rank import Rank, RankOverview
from unstall.analysis.ranks.failure import Failure, ended_programs, find_failure
from unstall.analysis.ranks.straggler import Straggler, straggler_of
from unstall.analysis.stacks.lines import category_profile
from unstall.analysis.stacks.outside import TimedLine, lines_between
from unstall.analysis.stacks.profile import HotLine, Profile
from unstall.analysis.statistics import Spread, spread_ms
from unstall.timeline.arrays import count_by
from unstall.timeline.codes import Category
from unstall.timeline.model import Totals

LINES_A_BUCKET = 5
PROCESSES_LISTED = 64


@dataclass(frozen=True)
class Summary:
    run: str
    command: list[str] | None
    overrides: list[str]
    exit_code: int | None
    failure: Failure | None
    ended_programs: list[str]  # that `--steps` or `--for` had to end
    complete: bool
    device: str
    ranks: int
    steps: int  # training and evaluation
    train_steps: int
    eval_steps: int
    updates: int
    epochs: int | None  # of the loader that is trained on
    update_ms: float | None  # without evaluation; with no optimizer, of a training step
    pulls: int
    startup_s: float | None
    startup: list[TimedLine]
    loop_s: float
    detailed_s: float  # less if the cap on disk was reached: of the rest there are only the totals
    shutdown_s: float | None
    shutdown: list[TimedLine]
    evaluation_s: float | None  # the model's work in it; the waits in it are in `lost`
    waiting_share: float | None  # None on a device that cannot be timed, as is all lost time
    steps_per_s: float  # the rates are of training, unless the job only evaluates
    samples_per_s: float | None  # over all ranks
    tokens_per_s: float | None
    ledger: dict[str, float]  # the mean over ranks, as is `lost`
    lost: dict[str, float] | None
    probed_steps: int  # slowed by `--layers` or `--trace`, and left out of the next two
    step_ms: Spread | None
    wait_ms: Spread | None  # time lost in a step
    lines: dict[str, list[HotLine]]
    loaders: list[LoaderSummary]
    hosts: list[HostUse]
    processes: list[ProcessUse]
    devices: list[DeviceSummary]
    straggler: Straggler | None
    layers: list[LayerSummary]  # the leaves of `layer_profile.tree`
    layer_profile: LayerProfile | None
    trace: TraceSummary | None
    spans: list[SpanSummary]
    counts: dict[str, float]
    own_cost: OwnCost

    @property
    def is_traced(self) -> bool:
        """Whether it is of profiler traces, and not of a recording."""
        return any(device.profile for device in self.devices)

    @property
    def lost_s(self) -> float | None:
        return None if self.waiting_share is None else self.waiting_share * self.loop_s


def summarise(job: Job) -> Summary:
    ranks, launch, lead, detailed = job.ranks, job.launch, job.lead, job.detailed
    wholes, whole = [rank.whole for rank in ranks], lead.whole
    lost = named(np.mean([each.lost for each in wholes], axis=0).clip(min=0))
    host_time = named(np.mean([each.host_time for each in wholes], axis=0).clip(min=0))
    loop_s = sum(each.seconds for each in wholes) / len(ranks)
    counted = sum(wholes, Totals()) if job.trains_apart else whole
    steps, eval_steps, evaluations = counted.steps, counted.eval_steps, evaluations_of(lead)
    launcher, ending, usual = lead.launcher, lead.exit, lead.steps.usual
    waits = np.concatenate([rank.steps.usual.lost for rank in detailed])
    traced_batches = len(lead.timeline.traced.next_calls) if lead.timeline.traced else 0
    profile = next(filter(None, map(profile_layers, detailed)), None)
    startup_s = lead.loop_began - launcher.started if launcher and launch else None
    shutdown_s = ending.time - lead.end - lead.totals.seconds if ending else None
    busy_s = [float(evaluations_of(rank).busy.sum()) for rank in detailed]
    return Summary(
        run=job.name,
        command=launch.command if launch else None,
        overrides=launch.settings if launch else [],
        exit_code=ending.code if ending else None,
        failure=find_failure(job),
        ended_programs=ended_programs(job),
        complete=_is_complete(job),
        device=lead.device,
        ranks=len(ranks),
        steps=steps,
        train_steps=steps - eval_steps,
        eval_steps=eval_steps,
        updates=counted.updates,
        epochs=_epochs(lead),
        update_ms=_update_ms(lead, float(evaluations.seconds.sum())),
        pulls=counted.batches + traced_batches,
        startup_s=startup_s,
        startup=lines_between(lead, lead.loop_began - (startup_s or 0), startup_s),
        loop_s=loop_s,
        detailed_s=job.loop_s,
        shutdown_s=shutdown_s,
        shutdown=lines_between(lead, lead.end + lead.totals.seconds, shutdown_s),
        evaluation_s=sum(busy_s) / len(busy_s) if job.is_timed and not _is_capped(lead) else None,
        waiting_share=sum(lost.values()) / loop_s if job.is_timed else None,
        steps_per_s=(steps - eval_steps or steps) / loop_s,
        samples_per_s=_rate(job, "samples"),
        tokens_per_s=_rate(job, "tokens"),
        ledger=host_time,
        lost=lost if job.is_timed else None,
        probed_steps=int(lead.steps.is_profiled.sum()),
        step_ms=spread_ms(usual.end - usual.start - usual.profiling),
        wait_ms=spread_ms(waits) if job.is_timed else None,
        lines={category.name: _hottest(job, category) for category in Category if lost[category.name] > 0},
        loaders=[
            summarise_loader(loader, rank.number, is_timed=job.is_timed) for rank in detailed for loader in rank.loaders
        ],
        hosts=[host_use(each) for each in {rank.process.host: rank for rank in detailed}.values()],
        processes=process_use(lead)[:PROCESSES_LISTED],
        devices=summarise_devices(job),
        straggler=straggler_of(job),
        layers=[layer for layer in profile.tree if layer.is_leaf] if profile else [],
        layer_profile=profile,
        trace=summarise_traces([rank.process for rank in ranks]),
        spans=summarise_spans(job.processes),
        counts=summarise_counts(job.processes),
        own_cost=own_cost(job, lead),
    )


def _is_complete(job: Job) -> bool:
    """Whether every rank's recording is there from its first record to its last."""
    return (
        len(job.ranks) == job.ranks[0].world_size
        and not job.damage
        and all(rank.process.ended and not rank.process.dropped_records for rank in job.ranks)
    )


def _is_capped(rank: RankOverview) -> bool:
    return bool(rank.earlier.seconds or rank.totals.seconds)


def _epochs(rank: Rank) -> int | None:
    """Those that fed training steps, of the loader that fed the most. Past the cap on disk only some are known."""
    found = []
    for loader in rank.loaders:
        used, count = loader.delivered[loader.delivered.step >= 0], len(loader.epochs)
        trained = count_by(used.epoch[~rank.steps.is_eval[used.step]], count)
        if (is_training := 2 * trained > count_by(used.epoch, count)).any():
            # Of two that are read side by side, the shorter one starts again more often.
            found.append((loader.settings.is_dataloader, int(trained[is_training].sum()), -int(is_training.sum())))
    return -max(found)[-1] if found and not _is_capped(rank) else None


def _update_ms(rank: Rank, evaluating_s: float) -> float | None:
    """Two optimizers in one step make one update."""
    trained = rank.step_count - rank.eval_steps
    return (rank.loop_s - evaluating_s) / min(rank.updates or trained, trained) * 1000 if trained else None


def _delivered_in_loop(rank: RankOverview, column: str) -> int | None:
    """Samples or tokens. A loader that feeds another is not counted, unless none feeds the loop directly."""
    loaders = [loader for loader in rank.loader_stats if not loader.is_inner]
    loaders = loaders or [loader for loader in rank.loader_stats if not loader.is_nested]
    loaders = [loader for loader in loaders if loader.is_trained_on] or loaders
    totals = [getattr(loader, column) for loader in loaders]
    return sum(filter(None, totals)) if any(total is not None for total in totals) else None


def _rate(job: Job, column: str) -> float | None:
    counts = [_delivered_in_loop(rank, column) for rank in job.ranks]
    return sum(filter(None, counts)) / job.loop_s if any(count is not None for count in counts) else None


def _hottest(job: Job, category: Category) -> list[HotLine]:
    """A mean over all ranks, of which those not in detail are taken to wait at the same lines."""
    in_detail, in_all = (sum(each.lost[category] for each in ranks) for ranks in (job.detailed, job.ranks))
    profile = Profile(category_profile(rank, category) for rank in job.detailed)
    return profile.scaled(float(in_all / in_detail if in_detail else 1) / len(job.ranks)).hottest()[:LINES_A_BUCKET]
