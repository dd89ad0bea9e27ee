"""The figures of a whole run. Field names are the keys of `report --json`."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from unstall.analysis.caveats import caveats, is_complete
from unstall.analysis.counters import SpanSummary, summarise_counts, summarise_spans
from unstall.analysis.devices import DeviceSummary, summarise_device
from unstall.analysis.failure import Failure, ended_programs, find_failure
from unstall.analysis.job import Job
from unstall.analysis.layers import LayerProfile, LayerSummary, profile_layers
from unstall.analysis.ledger import Bucket
from unstall.analysis.lines import bucket_profile
from unstall.analysis.loader_summary import LoaderSummary, summarise_loader
from unstall.analysis.loop import usual_steps
from unstall.analysis.machine import HostUse, ProcessUse, host_use, process_use
from unstall.analysis.own_cost import OwnCost, own_cost
from unstall.analysis.stacks import HotLine, Profile
from unstall.analysis.statistics import Spread, spread_ms
from unstall.analysis.traces import TraceSummary, summarise_traces
from unstall.analysis.trainer import Trainer
from unstall.store.columns import Array
from unstall.store.reader import NANOSECOND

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
    pulls: int
    startup_s: float | None
    loop_s: float
    detailed_s: float  # its first part, if the cap on disk was reached: of the rest there are only the totals
    shutdown_s: float | None
    waiting_share: float | None  # None on a device that cannot be timed, as is all lost time
    steps_per_s: float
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
    layers: list[LayerSummary]  # the leaves of `layer_profile.tree`
    layer_profile: LayerProfile | None
    trace: TraceSummary | None
    spans: list[SpanSummary]
    counts: dict[str, float]
    own_cost: OwnCost
    notes: list[str]

    @property
    def lost_s(self) -> float | None:
        return None if self.waiting_share is None else self.waiting_share * self.loop_s


def summarise(job: Job) -> Summary:
    trainers, launch = job.trainers, job.launch
    lead = max(trainers, key=lambda trainer: len(trainer.steps))
    detailed = job.ranks_in_detail
    lost = _mean_by_bucket([trainer.lost + trainer.thinned.lost for trainer in trainers])
    ledger = _mean_by_bucket([trainer.ledger + trainer.thinned.ledger for trainer in trainers])
    loop_s = job.loop_s + sum(trainer.thinned.seconds for trainer in trainers) / len(trainers)
    steps = len(lead.steps) + lead.thinned.steps
    launcher = job.monitor_of(lead)
    ending = job.exit_of(lead)
    eval_steps = int(lead.steps.is_eval.sum()) + lead.thinned.eval_steps
    usual = usual_steps(lead.steps)
    waits = np.concatenate([usual_steps(trainer.steps).lost for trainer in detailed])
    profile = next(filter(None, map(profile_layers, trainers)), None)
    return Summary(
        run=str(job.recording.folder),
        command=launch.command if launch else None,
        overrides=launch.settings if launch else [],
        exit_code=ending.code if ending else None,
        failure=find_failure(job),
        ended_programs=ended_programs(job),
        complete=is_complete(job),
        device=lead.device,
        ranks=len(trainers),
        steps=steps,
        train_steps=steps - eval_steps,
        eval_steps=eval_steps,
        updates=lead.updates + lead.thinned.updates,
        pulls=sum(loader.pulls for loader in lead.tallies) + lead.thinned.pulls,
        startup_s=lead.start - launcher.origin if launcher and launch else None,
        loop_s=loop_s,
        detailed_s=job.loop_s,
        shutdown_s=ending.time * NANOSECOND - lead.end - lead.thinned.seconds if ending else None,
        waiting_share=sum(lost.values()) / loop_s if job.is_timed else None,
        steps_per_s=steps / loop_s,
        samples_per_s=_rate(job, "samples"),
        tokens_per_s=_rate(job, "tokens"),
        ledger=ledger,
        lost=lost if job.is_timed else None,
        probed_steps=int(lead.steps.is_probed.sum()),
        step_ms=spread_ms(usual.end - usual.start - usual.profiling),
        wait_ms=spread_ms(waits) if job.is_timed else None,
        lines={bucket.name: _hottest(job, bucket) for bucket in Bucket if lost[bucket.name] > 0},
        loaders=[
            summarise_loader(loader, trainer.rank, trainer.logs, is_timed=job.is_timed)
            for trainer in detailed
            for loader in trainer.loaders
        ],
        hosts=[host_use(job, each) for each in {trainer.log.process.host: trainer for trainer in detailed}.values()],
        processes=process_use(job, lead)[:PROCESSES_LISTED],
        devices=[summarise_device(job, trainer) for trainer in detailed],
        layers=[layer for layer in profile.tree if layer.is_leaf] if profile else [],
        layer_profile=profile,
        trace=summarise_traces([trainer.log for trainer in trainers]),
        spans=summarise_spans(job.recording),
        counts=summarise_counts(job.recording),
        own_cost=own_cost(job, lead),
        notes=caveats(job),
    )


def _delivered_in_loop(trainer: Trainer, column: str) -> int | None:
    """Samples or tokens. A loader that feeds another is not counted, unless none feeds the trainer directly."""
    loaders = [loader for loader in trainer.tallies if not loader.is_inner]
    loaders = loaders or [loader for loader in trainer.tallies if not loader.is_nested]
    totals = [getattr(loader, column) for loader in loaders]
    return sum(filter(None, totals)) if any(total is not None for total in totals) else None


def _rate(job: Job, column: str) -> float | None:
    counts = [_delivered_in_loop(trainer, column) for trainer in job.trainers]
    return sum(filter(None, counts)) / job.loop_s if any(count is not None for count in counts) else None


def _mean_by_bucket(of_each_rank: list[Array]) -> dict[str, float]:
    return dict(zip(Bucket.__members__, np.mean(of_each_rank, axis=0).tolist(), strict=True))


def _hottest(job: Job, bucket: Bucket) -> list[HotLine]:
    """A mean over all ranks, of which those not in detail are taken to wait at the same lines."""
    in_detail, in_all = (sum(each.lost[bucket] for each in ranks) for ranks in (job.ranks_in_detail, job.trainers))
    profile = Profile(bucket_profile(trainer, bucket) for trainer in job.ranks_in_detail)
    return profile.scaled(float(in_all / in_detail if in_detail else 1) / len(job.trainers)).hottest()[:LINES_A_BUCKET]
