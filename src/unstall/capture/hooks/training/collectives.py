"""Waiting for other ranks. Nothing here adds a collective or changes one."""

from __future__ import annotations

from typing import Any

from unstall.capture.hooking.dynamo import is_backward_compiled
from unstall.capture.hooking.guard import Arguments, Guard, Keywords
from unstall.capture.hooking.patching import picklable_by_value, stand_in
from unstall.capture.recorder import Recorder
from unstall.capture.state.track import Track, leave
from unstall.timeline.codes import LOADING, Activity

# A loader that broadcasts its batches, or a save that gathers them, keeps that time.
_NOT_INSIDE = LOADING | {Activity.COMPILE, Activity.COLLECTIVE}
# From torch 2.8, NCCL runs these on the caller's stream and returns no `Work` to wait for.
_FUNCTIONS = (
    *("all_reduce", "reduce", "broadcast", "gather", "scatter", "barrier", "send", "recv"),
    *("all_gather", "all_gather_single", "all_gather_into_tensor", "all_to_all", "all_to_all_single"),
    *("reduce_scatter", "reduce_scatter_single", "reduce_scatter_tensor"),
)


def install(recorder: Recorder, guard: Guard, torch: Any) -> None:
    if not torch.distributed.is_available():
        return

    def begin(_args: Arguments, _kwargs: Keywords) -> tuple[Track, int] | None:
        track = recorder.working_track()
        if track is None or track.activity in _NOT_INSIDE or not track.is_on_model_stream(Activity.COLLECTIVE):
            return None
        return track, track.enter(Activity.COLLECTIVE)

    c10d, functions = torch._C._distributed_c10d, torch.distributed.distributed_c10d
    for owner, name in (
        *((functions, name) for name in _FUNCTIONS if hasattr(functions, name)),
        (c10d.Work, "wait"),
        (c10d.ProcessGroup, "monitored_barrier"),
        (c10d.Reducer, "_rebuild_buckets"),
        (torch.nn.parallel.DistributedDataParallel, "_distributed_broadcast_coalesced"),
    ):
        guard.wrap(
            owner, name, lambda each: picklable_by_value(each, guard.around(each, begin, leave), guard.is_tracing)
        )
    # Functional collectives, which compiled code and DTensor use, all end in this operator.
    wait = torch.ops._c10d_functional.wait_tensor
    for operator in (wait, wait.default):
        guard.replace(operator, "_op", stand_in(operator._op, guard.around(operator._op, begin, leave)))
    _hook_reductions(recorder, guard, torch)


def _hook_reductions(recorder: Recorder, guard: Guard, torch: Any) -> None:
    """DDP waits in a callback at the end of backward. One that is queued first marks where the local part ends."""
    engine = torch.autograd.Variable._execution_engine
    will_reduce = is_hooked = False

    def on_prepare(_args: Arguments, _kwargs: Keywords) -> None:
        nonlocal will_reduce, is_hooked
        will_reduce = True
        if not is_hooked:  # only now, so that a job with no DDP pays nothing
            is_hooked = True
            guard.hook(torch.autograd, "_engine_run_backward", before, lambda handle, *_: handle.remove())

    def before(args: Arguments, _: Keywords) -> Any:
        nonlocal will_reduce
        track, root = recorder.local.track, getattr(args[0][0], "grad_fn", None) if will_reduce else None
        if track is None or root is None or is_backward_compiled():
            return None
        will_reduce = False

        def local_part_ends() -> None:  # perhaps on a thread of the engine's, which the loop waits for
            if track.activity == Activity.BACKWARD:
                track.enter(Activity.COLLECTIVE)

        return root.register_prehook(guard.guarded(lambda _: engine.queue_callback(guard.guarded(local_part_ends))))

    guard.hook(torch._C._distributed_c10d.Reducer, "prepare_for_backward", on_prepare)
