"""Every cause, in the order in which they answer for lost time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from unstall.analysis.job import Job
from unstall.diagnosis.attribution import Attribution
from unstall.diagnosis.causes import (
    boundaries,
    communication,
    contention,
    device,
    dispatch,
    evaluation,
    fetching,
    interpreter,
    launches,
    loop,
    model,
    padding,
    prefetching,
    ranks,
    resuming,
    starving,
    traced,
    unrecorded,
    warmup,
)
from unstall.diagnosis.context import LoaderContext, RankContext
from unstall.timeline.model import Data

Context = TypeVar("Context", RankContext, LoaderContext, Job)


@dataclass(frozen=True)
class Cause(Generic[Context]):
    find: Callable[[Context], Iterable[Attribution]]
    context: type[Context]  # it runs once for each rank, for each loader that can be replayed, or for the job
    needs: Set[Data] = frozenset()  # without these it is skipped, and its time is left to the causes after it
    beyond_waits: bool = False  # a loader's cause that also takes loop code, so it runs when no wait is left


_LOADING = {Data.LOADER_CALLS, Data.FETCHES}

CAUSES: tuple[Cause[Any], ...] = (
    Cause(interpreter.gil_contention, RankContext, {Data.STACKS}),
    Cause(traced.loader_waits, RankContext, {Data.LOADER_CALLS}),
    Cause(model.blocking_launches, RankContext),
    Cause(device.syncs_and_transfers, RankContext, {Data.SYNCS}),
    Cause(resuming.skipped_batches, RankContext, {Data.LOADER_CALLS, Data.MODEL_CALLS}),
    Cause(prefetching.behind_a_thread, RankContext, _LOADING),
    Cause(boundaries.iterator_per_step, LoaderContext, _LOADING),
    Cause(boundaries.epoch_tail, LoaderContext, _LOADING),
    Cause(boundaries.worker_startup, LoaderContext, _LOADING),
    Cause(boundaries.epoch_refill, LoaderContext, _LOADING),
    Cause(dispatch.sampler, LoaderContext, _LOADING),
    Cause(dispatch.idle_workers, LoaderContext, _LOADING),
    Cause(contention.cpu_contention, LoaderContext, _LOADING),
    Cause(dispatch.slow_outliers, LoaderContext, _LOADING),
    Cause(dispatch.handoff, LoaderContext, _LOADING, beyond_waits=True),
    Cause(fetching.row_overhead, LoaderContext, _LOADING),
    Cause(fetching.no_workers, LoaderContext, _LOADING),
    Cause(fetching.slow_fetches, LoaderContext, _LOADING),
    Cause(interpreter.gc, RankContext, {Data.COLLECTIONS}),
    Cause(interpreter.recompile, RankContext, {Data.COMPILES}),
    Cause(warmup.warmup, RankContext),
    Cause(unrecorded.unrecorded_workers, RankContext, {Data.LOADER_CALLS}),
    Cause(loop.checkpoint, RankContext),
    Cause(model.anomaly_detection, RankContext, {Data.STACKS}),
    Cause(model.shape_warmup, RankContext, {Data.MODEL_CALLS}),
    Cause(model.step_code, RankContext, {Data.STACKS}),
    Cause(launches.unfused_optimizer, RankContext),
    Cause(launches.launch_bound, RankContext),
    Cause(starving.launch_bound, RankContext, {Data.MODEL_CALLS}),
    Cause(launches.full_fp32, RankContext),
    Cause(traced.loop_code, RankContext, {Data.LOADER_CALLS}),
    # Calls that were not seen would pass for the loop's own code.
    Cause(loop.loop_code, RankContext, {Data.STACKS, Data.LOADER_CALLS, Data.MODEL_CALLS, Data.COLLECTIVES}),
    Cause(contention.too_many_threads, RankContext, {Data.MODEL_CALLS}),
    Cause(padding.padding_waste, RankContext, {*_LOADING, Data.MODEL_CALLS}),
    Cause(evaluation.evaluation, Job, {Data.MODEL_CALLS}),
    Cause(ranks.slow_rank, Job, {Data.MODEL_CALLS}),
    Cause(communication.communication, Job, {Data.COLLECTIVES}),
)
