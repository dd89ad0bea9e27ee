"""The one place where a failure of ours is kept from the job."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic_ns
from types import SimpleNamespace
from typing import Any, ParamSpec, TypeVar

from unstall.capture.hooking import patching
from unstall.capture.state.steps import StepCounter
from unstall.capture.state.track import PerThread, Track
from unstall.store.format import BEGINS
from unstall.store.tables import HOOK_TIMES

P = ParamSpec("P")
R = TypeVar("R")
Function = Callable[..., Any]
Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
# `before` returns a token, or None to leave this call alone; `after` gets the token, the result and the error.
Before = Callable[[Arguments, Keywords], Any]
After = Callable[[Any, Any, BaseException | None], None]
# Changes the arguments of a call. `marking` skips it for a method that is given none.
Rewrite = Callable[[Arguments, Keywords], tuple[Arguments, Keywords]]
# `begin` gets the thread's track, if it has one, and returns the call's activity, or None to leave no mark.
Begin = Callable[[Track | None, Arguments, Keywords], int | None]
# `end` gets the thread's steps, and the activity that it has gone back to.
End = Callable[[StepCounter, int], None]


def say(message: str) -> None:
    """Print past `sys.stderr`, which the job may have replaced, closed or locked."""
    with contextlib.suppress(OSError):
        os.write(2, f"unstall: {message}\n".encode(errors="backslashreplace"))


def _nothing(_token: object, _result: object, _error: object) -> None:
    pass


FIRST_METERED_STEP = 3  # earlier ones pay for what happens once
METER_EVERY = 251  # a prime, so that it does not keep meeting one place in the loop's own cycles


class _TimeInHooks(threading.local):
    ns = 0


class Meter:
    """Times our own hooks on one step now and again, so that the report can say what they cost."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.is_on = False
        self.due: float = FIRST_METERED_STEP
        self._spent = _TimeInHooks()

    def keep_on(self) -> None:
        """For a caller that takes the readings itself."""
        self.is_on, self.due = True, math.inf

    def add(self, began: int, jobs_ns: int = 0) -> None:
        """A hook has run since `began`, but for `jobs_ns` in the job's own call. `began` is 0 if the meter was off."""
        if began:
            self._spent.ns += monotonic_ns() - began - jobs_ns

    def take_ns(self) -> int:
        """This thread's time in hooks since it last asked."""
        spent, self._spent.ns = self._spent.ns, 0
        return spent

    def step_begins(self, track: Track, count: int) -> None:
        spent = self.take_ns()
        if self.is_on:
            track.stream.add(HOOK_TIMES, monotonic_ns(), spent)
        self.is_on = not self.is_on
        self.due = count + (1 if self.is_on else min(count, METER_EVERY))


@dataclass(slots=True)
class _Marker:
    """What a marking hook holds of ours. A pickle of the hook leaves it out, and so loads without unstall."""

    begin: Begin
    end: End | None
    rewrite: Rewrite | None
    meter: Meter
    local: PerThread

    def __reduce__(self) -> tuple[Any, ...]:
        return SimpleNamespace, ()


class Guard:
    """A set of hooks that is turned off, with one message, the first time that any of them fails."""

    def __init__(self, name: str, report: Callable[[str, str], None], meter: Meter, local: PerThread) -> None:
        self.name = name
        self.on = True
        # Dynamo folds `is_tracing()` to True while it traces, so it sees the original function and nothing of ours.
        self.is_tracing: Callable[[], bool] = bool
        self.is_wary = True  # until the guard is off or the job uses dynamo, a hook asks only this
        self._report, self._meter, self._local = report, meter, local
        self._undo: list[Callable[[], object]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        """A hook that was pickled by value is off."""
        return SimpleNamespace, (), {"on": False, "is_wary": True}

    def turn_off(self) -> None:
        self.is_wary, self.on = True, False

    def fail(self, error: Exception) -> None:
        if _raised_by_signal_handler(error):
            raise error
        if self.on:
            self.turn_off()
            self._report(self.name, f"{type(error).__name__}: {error}")

    def guarded(self, function: Callable[P, R]) -> Callable[P, R | None]:
        def call(*args: P.args, **kwargs: P.kwargs) -> R | None:
            if self.on:
                try:
                    return function(*args, **kwargs)
                except Exception as error:  # noqa: BLE001
                    self.fail(error)
            return None

        return call

    def around(self, original: Function, before: Before, after: After, rewrite: Rewrite | None = None) -> Function:
        """Calls `before` and `after` around each call."""
        is_tracing, meter = self.is_tracing, self._meter

        def hooked(*args: Any, **kwargs: Any) -> Any:
            if self.is_wary and (is_tracing() or not self.on):
                return original(*args, **kwargs)
            began = meter.is_on and monotonic_ns()
            try:
                token = before(args, kwargs)
                if rewrite is not None and token is not None:
                    args, kwargs = rewrite(args, kwargs)
            except Exception as error:  # noqa: BLE001
                self.fail(error)
                token = None
            meter.add(began)
            if token is None:
                return original(*args, **kwargs) if kwargs else original(*args)
            try:
                result = original(*args, **kwargs) if kwargs else original(*args)
            except BaseException as raised:
                try:
                    after(token, None, raised)
                except Exception as error:  # noqa: BLE001
                    self.fail(error)
                raise
            began = meter.is_on and monotonic_ns()
            try:
                after(token, result, None)
            except Exception as error:  # noqa: BLE001
                self.fail(error)
            meter.add(began)
            return result

        return hooked

    def marking(
        self, original: Function, begin: Begin, end: End | None = None, rewrite: Rewrite | None = None
    ) -> Function:
        """Makes each call an activity of the calling thread. The result can be pickled by value."""
        is_tracing, clock, length, begins = self.is_tracing, monotonic_ns, len, BEGINS  # it may use no global name
        ours = _Marker(begin, end, rewrite, self._meter, self._local)

        def hooked(*args: Any, **kwargs: Any) -> Any:
            if self.is_wary and (is_tracing() or not self.on):
                return original(*args, **kwargs)
            began = ours.meter.is_on and clock()
            try:
                track: Any = ours.local.track
                if (activity := ours.begin(track, args, kwargs)) is not None:
                    if ours.rewrite is not None and (kwargs or length(args) > 1):
                        args, kwargs = ours.rewrite(args, kwargs)
                    track = track or ours.local.track
                    track.mark((start := clock(), begins | activity))
                    outer, track.activity = track.activity, activity
            except Exception as error:  # noqa: BLE001
                activity = None
                self.fail(error)
            if activity is None:
                return original(*args, **kwargs)
            try:
                return original(*args, **kwargs) if kwargs else original(*args)
            finally:
                try:
                    track.activity = outer
                    track.mark((now := clock(), outer))
                    if ours.end is not None:
                        ours.end(track.steps, outer)
                    if now > track.next_check:
                        track.journal.pack_if_long()
                        ours.meter.add(began, now - start)
                except Exception as error:  # noqa: BLE001
                    self.fail(error)

        return patching.with_globals_of(original, hooked)

    def hook(
        self, owner: Any, name: str, before: Before, after: After = _nothing, rewrite: Rewrite | None = None
    ) -> None:
        self.wrap(owner, name, lambda original: self.around(original, before, after, rewrite))

    def mark(self, owner: Any, name: str, begin: Begin, end: End | None = None) -> None:
        self.wrap(owner, name, lambda original: self.marking(original, begin, end))

    def wrap(self, owner: Any, name: str, make: Callable[[Function], Function]) -> None:
        """The one way to hook a function. `make` takes the original, and returns what is called in its place."""
        self.on_removal(patching.wrap(owner, name, make))

    def replace(self, owner: Any, name: str, replacement: object) -> None:
        """For an attribute that is no function."""
        self.on_removal(patching.replace(owner, name, replacement))

    def on_removal(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def remove(self) -> None:
        self.turn_off()
        while self._undo:
            self._undo.pop()()


def _raised_by_signal_handler(error: Exception) -> bool:
    """A handler of the job's can run inside our code, and what it raises belongs to the job."""
    codes = set()
    for number in signal.valid_signals():
        handler: Any = signal.getsignal(number)
        handler = getattr(handler, "func", handler)
        if callable(handler) and not str(getattr(handler, "__module__", "")).startswith("unstall."):
            codes.add(getattr(handler, "__code__", None) or getattr(handler.__call__, "__code__", None))
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
