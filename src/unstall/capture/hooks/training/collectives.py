"""Waiting for other ranks. Nothing here adds a collective or changes one."""

from __future__ import annotations

from typing import Any

from unstall.capture.hooking.dynamo import is_backward_compiled
from unstall.capture.hooking.guard import Arguments, Guard, Keywords
from unstall.capture.recorder import Recorder
from unstall.capture.state.track import Track
from unstall.timeline.codes import LOADING, Activity

# A loader that broadcasts its batches, or a save that gathers them, keeps that time.
_NOT_INSIDE = LOADING | {Activity.COMPILE, Activity.COLLECTIVE}


def install(recorder: Recorder, guard: Guard, torch: Any) -> None:
    if not torch.distributed.is_available():
        return

    def begin(track: Track | None, _args: Arguments, _kwargs: Keywords) -> int | None:
        return None if track is None or track.activity in _NOT_INSIDE else Activity.COLLECTIVE

    # Every collective called from Python ends in this method. Hooking it leaves the public functions, which
    # torch.compile knows by identity, as they are.
    c10d = torch._C._distributed_c10d
    for owner, name in (
        (c10d.Work, "wait"),
        (c10d.ProcessGroup, "monitored_barrier"),
        (c10d.Reducer, "_rebuild_buckets"),
    ):
        guard.mark(owner, name, begin)
    guard.mark(torch.nn.parallel.DistributedDataParallel, "_distributed_broadcast_coalesced", begin)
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
