"""The shortcut through next(), for the pulls whose batches `Detail` skips. See shortcuts.py."""

from __future__ import annotations

from inspect import CO_VARARGS, CO_VARKEYWORDS
from time import monotonic_ns, thread_time_ns
from typing import Any

from unstall.capture.hooking.guard import Function, Guard
from unstall.capture.loaders.calls import Epoch, LoaderCall, write_pull
from unstall.capture.loaders.detail import SLOW_CALL_NS
from unstall.capture.recorder import Recorder
from unstall.capture.shortcuts import OTHER
from unstall.capture.state.track import Track
from unstall.store.format import BEGINS
from unstall.timeline.codes import UNKNOWN, Activity, Outcome, Stage

# The CPU clock takes a system call. It is read before a pull only if the last reading is older than this, and after
# one only if that was slow. So a slow pull may be charged with this much time off the CPU that came before it.
STALE_NS = 2_000_000
PULL, BATCH, NO_STAGE, SAMPLER, FETCH = Activity.NEXT, Outcome.BATCH, Stage.NONE, Stage.SAMPLER, Stage.FETCH
_VARIADIC = CO_VARARGS | CO_VARKEYWORDS
_PULL_BEGINS = BEGINS | PULL


class QuickPull(LoaderCall):
    """One serves all the quick pulls of an epoch. `cpu` is the thread's clock, as it was STALE_NS before `stale_at`."""

    __slots__ = ("stale_at",)

    def __init__(self, track: Track, epoch: Epoch) -> None:
        self.track, self.epoch, self.outer, self.worker = track, epoch, OTHER, UNKNOWN
        self.sampler = self.receive = self.cpu = self.stale_at = 0

    def end_with_cpu_clock(self, start: int, error: BaseException | None) -> None:
        track, self.start = self.track, start
        track.switch(OTHER)
        off_cpu = max(0, track.since - (self.stale_at - STALE_NS) - (thread_time_ns() - self.cpu))
        write_pull(self, track.since, max(0, track.since - self.start - off_cpu), error)


def install(recorder: Recorder, guard: Guard, iterators: Any, epochs: dict[int, Epoch]) -> None:
    """Call it with `__next__` and `_next_index` of `iterators` hooked. `epochs` are by their iterators' ids."""
    is_tracing, local = guard.is_tracing, recorder.local

    def pulling(measured: Any) -> Function:
        original = measured.__wrapped__

        def pull(iterator: Any) -> Any:
            if is_tracing() or (track := local.track) is None or track.activity:
                return measured(iterator)
            try:
                epoch: Any = epochs.get(id(iterator))
                if epoch is not None and epoch.detail.may_skip and (start := monotonic_ns()) < track.quick_until:
                    if (call := epoch.quick_pull) is None or call.track is not track:
                        call = epoch.quick_pull = QuickPull(track, epoch)
                    if start > call.stale_at:
                        call.stale_at, call.cpu = start + STALE_NS, thread_time_ns()
                    track.mark((start, _PULL_BEGINS))
                    track.activity, track.loader_call = PULL, call
            except Exception as error:  # noqa: BLE001
                guard.fail(error)
            if not track.activity:
                return measured(iterator)
            raised = None
            try:
                return original(iterator)
            except BaseException as error:
                raised = error
                raise
            finally:
                try:
                    track.loader_call, track.stage, end = None, NO_STAGE, monotonic_ns()
                    if raised is not None or (took := end - start) > SLOW_CALL_NS:
                        call.end_with_cpu_clock(start, raised)
                    else:  # `Track.switch` and `write_pull`, for their usual case
                        track.activity = OTHER
                        track.mark((end, OTHER))
                        seq, cpu = epoch.delivered[UNKNOWN], took * epoch.detail.cpu_share
                        epoch.delivered[UNKNOWN], track.latest_batch = seq + 1, (epoch.id, UNKNOWN, seq)
                        track.steps.pulled(epoch)
                        row = epoch.id, start, end, BATCH, False, UNKNOWN, seq, cpu, call.sampler, 0
                        track.journal.pulls.extend(row)
                except Exception as error:  # noqa: BLE001
                    guard.fail(error)
                raised = None  # or its traceback and this frame would keep each other, and the iterator, alive

        return pull

    def drawing(timed: Any) -> Function:
        original = timed.__wrapped__

        def draw(iterator: Any) -> Any:
            if is_tracing() or (track := local.track) is None or type(call := track.loader_call) is not QuickPull:
                return timed(iterator)
            track.stage, start = SAMPLER, monotonic_ns()
            try:
                return original(iterator)
            finally:
                track.stage, call.sampler = NO_STAGE, monotonic_ns() - start

        return draw if _takes(original, 1) else timed

    guard.wrap(iterators, "__next__", pulling)
    guard.wrap(iterators, "_next_index", drawing)


def skip_fetches(recorder: Recorder, guard: Guard, fetchers: Any) -> None:
    """Call it with `fetch` of `fetchers` hooked."""
    is_tracing, local = guard.is_tracing, recorder.local

    def fetching(measured: Any) -> Function:
        original = measured.__wrapped__

        def fetch(fetcher: Any, possibly_batched_index: Any) -> Any:
            indices = possibly_batched_index  # torch's name, by which a subclass may pass it
            if not is_tracing() and (track := local.track) is not None and (call := track.loader_call) is not None:
                detail = call.epoch.detail
                if detail.may_skip and type(indices) is list and len(indices) == detail.samples:
                    detail.may_skip -= 1
                    track.stage = FETCH
                    return original(fetcher, indices)
            return measured(fetcher, indices)

        return fetch if _takes(original, 2) else measured

    guard.wrap(fetchers, "fetch", fetching)


def _takes(function: Function, arguments: int) -> bool:
    """Python calls a function much faster if neither side has `*args`, but another torch may pass more."""
    code = getattr(function, "__code__", None)
    return (
        code is not None
        and (code.co_argcount, code.co_kwonlyargcount) == (arguments, 0)
        and not code.co_flags & _VARIADIC
    )
