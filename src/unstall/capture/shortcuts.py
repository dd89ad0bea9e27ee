"""Short ways through the hooks that run at every step. They leave the same marks and rows as the full hooks.

Between torch's operators a Python instruction costs several times what it does in a tight loop, so these write out
`Track.switch` and make few calls. One is taken only from the loop's own code, and before `Track.quick_until`, which
`Session.begin_step` sets when nothing is observing, asked for or full. All else goes to the full hook.
Forward passes have theirs in probes/modules.py, and pulls in quick_pulls.py.
"""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic_ns
from typing import Any

from unstall.capture.guard import Arguments, Function, Keywords, Probe
from unstall.capture.recorder import Recorder
from unstall.capture.steps import StepCounter
from unstall.capture.track import Track
from unstall.store.format import BEGINS, MARK_SHIFT
from unstall.store.tables import Activity

OTHER = Activity.OTHER  # 0, so `not track.activity` tests for it


def with_shortcut(
    recorder: Recorder,
    probe: Probe,
    original: Function,
    full: Function,
    activity: int,
    admits: Callable[[Track, int, Arguments, Keywords], bool] | None = None,
    ended: Callable[[StepCounter], None] | None = None,
) -> Function:
    """`full` is the hooked `original`. `admits` is also given the instant at which the call would begin."""
    is_tracing, local, code = probe.is_tracing, recorder.local, BEGINS | activity

    def shortcut(*args: Any, **kwargs: Any) -> Any:
        if is_tracing() or (track := local.track) is None or track.activity:
            return full(*args, **kwargs)
        try:
            now = monotonic_ns()
            if now < track.quick_until and (admits is None or admits(track, now, args, kwargs)):
                track.marks.append((now - track.origin) << MARK_SHIFT | code)
                track.activity, track.since = activity, now
        except Exception as error:  # noqa: BLE001
            probe.fail(error)
        if not track.activity:
            return full(*args, **kwargs)
        try:
            return original(*args, **kwargs) if kwargs else original(*args)
        finally:
            try:
                now = monotonic_ns()
                track.spent[track.activity] += now - track.since
                track.activity, track.since = OTHER, now
                track.marks.append((now - track.origin) << MARK_SHIFT)
                if ended is not None:
                    ended(track.steps)
            except Exception as error:  # noqa: BLE001
                probe.fail(error)

    return shortcut
