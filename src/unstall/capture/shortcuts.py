"""Short ways through the hooks that run at every step. They leave the same marks and rows as the full hooks.

Between torch's operators a Python instruction costs several times what it does in a tight loop, so these make their
marks themselves, and few calls. One is taken only from the loop's own code, and before `Track.quick_until`, which
`Session.begin_step` sets when no guard has to follow each step. All else goes to the full hook.
Forward passes have theirs in probes/modules.py, and pulls in quick_pulls.py.
"""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic_ns
from typing import Any

from unstall.capture.hooking.guard import Arguments, Function, Guard, Keywords
from unstall.capture.hooking.patching import stand_in, with_globals_of
from unstall.capture.recorder import Recorder
from unstall.capture.state.steps import StepCounter
from unstall.capture.state.track import Track
from unstall.store.format import BEGINS
from unstall.timeline.codes import Activity

OTHER = Activity.OTHER  # 0, so `not track.activity` tests for it


def with_shortcut(
    recorder: Recorder,
    guard: Guard,
    original: Function,
    full: Function,
    activity: int,
    admits: Callable[[Track, Arguments, Keywords], bool] | None = None,
    ended: Callable[[StepCounter], None] | None = None,
) -> Function:
    """`full` is the hooked `original`. The result can be pickled by value."""
    is_tracing, local, clock, other = guard.is_tracing, recorder.local, monotonic_ns, OTHER
    code, full, fail = BEGINS | activity, stand_in(original, full), stand_in(original, guard.fail)
    admits, ended = admits and stand_in(original, admits), ended and stand_in(original, ended)

    def shortcut(*args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return original(*args, **kwargs)
        if (track := local.track) is None or track.activity:
            return full(*args, **kwargs)
        try:
            now = clock()
            if now < track.quick_until and (admits is None or admits(track, args, kwargs)):
                track.mark((now, code))  # first: if a signal handler raises in it, no activity is left open
                track.activity = activity
        except Exception as error:  # noqa: BLE001
            fail(error)
        if not track.activity:
            return full(*args, **kwargs)
        try:
            return original(*args, **kwargs) if kwargs else original(*args)
        finally:
            try:
                track.activity = other
                track.mark((clock(), other))
                if ended is not None:
                    ended(track.steps)
            except Exception as error:  # noqa: BLE001
                fail(error)

    return with_globals_of(original, shortcut)
