"""torch.compile: time spent compiling, why it compiled again, and calls to compiled functions."""

from __future__ import annotations

import sys
from time import monotonic_ns
from types import FrameType
from typing import Any

from unstall.capture.hooking.dynamo import when_first_used
from unstall.capture.hooking.guard import Arguments, Function, Guard, Keywords
from unstall.capture.recorder import Recorder
from unstall.capture.state.steps import site_of
from unstall.capture.state.track import Track, leave
from unstall.store import notes
from unstall.timeline.codes import LOADING, Activity

MAX_GUARD_LENGTH = 300


def install(recorder: Recorder, guard: Guard, torch: Any) -> None:
    def hook_dynamo() -> None:
        _hook_compiles(recorder, guard, sys.modules["torch._dynamo"])
        _hook_compiled_calls(recorder, guard, torch)

    when_first_used(recorder.imports, guard, guard.guarded(hook_dynamo))


def _hook_compiles(recorder: Recorder, guard: Guard, dynamo: Any) -> None:
    lazy: dict[Track, tuple[Track, int]] = {}

    def before(_args: Arguments = (), _kwargs: object = None) -> tuple[Track, int] | None:
        track = recorder.working_track()
        if track is None or track.activity in LOADING or track.activity == Activity.COMPILE:
            return None
        return recorder.session.enter_with_caller(track, Activity.COMPILE)

    def note_guard(frame: Any, reasons: list[str] | None, _error: object) -> None:
        if reasons and (session := recorder.open_session) is not None:
            reason = reasons[0].strip().splitlines()[0][:MAX_GUARD_LENGTH]
            session.writer.note(notes.Recompile(monotonic_ns(), frame.f_code.co_name, reason))

    def lazy_compile_starts(_args: Arguments, _kwargs: Keywords) -> None:
        if (token := before()) is not None:
            lazy[token[0]] = token

    def lazy_compile_ends(_args: Arguments, _kwargs: Keywords) -> None:
        if (track := recorder.working_track()) is not None and track in lazy:
            leave(lazy.pop(track))

    frames = sys.modules["torch._dynamo.convert_frame"]
    guard.hook(frames, "_compile", before, leave)
    explain = "get_and_maybe_log_recompilation_reason"  # in the plural in later releases
    guard.hook(frames, explain if hasattr(frames, explain) else explain + "s", lambda args, _: args[1], note_guard)
    # Backward graphs compile on first use. The handler is hooked, since `torch._dynamo.reset` drops callbacks.
    handler = type(dynamo.callback_handler)
    guard.hook(handler, "run_start_callbacks", lazy_compile_starts)
    guard.hook(handler, "run_end_callbacks", lazy_compile_ends)


def _hook_compiled_calls(recorder: Recorder, guard: Guard, torch: Any) -> None:
    """A compiled function switches frame evaluation on as it starts, and off from the same frame as it ends."""
    running: dict[Track, tuple[FrameType, int]] = {}

    @guard.guarded
    def on_switch(callback: object, wrapper: FrameType) -> None:
        track = recorder.local.track
        if track is not None and track in running:
            if running[track][0] is wrapper:
                track.switch(running.pop(track)[1])
            return
        if not callback or (track is not None and track.activity != Activity.OTHER) or torch.compiler.is_compiling():
            return
        if wrapper.f_code.co_name == "__enter__" or wrapper.f_back is None:
            return
        track = track or recorder.track()
        evaluating = not torch.is_grad_enabled()
        if track.steps.model_called(site_of(wrapper.f_back), evaluating):
            recorder.begin_step(track, evaluating)
        running[track] = wrapper, track.enter(Activity.COMPILED)

    def watching(original: Function) -> Function:
        is_tracing = guard.is_tracing

        # Every `zero_grad` comes this way twice, with no callback, so the test for that comes before the guard.
        def switch_evaluation(callback: object, /, *args: Any, **kwargs: Any) -> Any:
            if (callback or running) and not is_tracing():
                on_switch(callback, sys._getframe(1))
            return original(callback, *args, **kwargs) if args or kwargs else original(callback)

        return switch_evaluation

    frames = sys.modules["torch._dynamo.eval_frame"]
    if hasattr(frames, "_maybe_set_eval_frame"):
        guard.wrap(frames, "_maybe_set_eval_frame", watching)
