"""The one place where a failure of ours is kept from the job."""

from __future__ import annotations

import contextlib
import os
import signal
import traceback
from collections.abc import Callable
from time import monotonic_ns
from typing import Any, ParamSpec, TypeVar

from unstall.capture.hooking import patching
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
# Changes the arguments of a method that has any.
Rewrite = Callable[[Arguments, Keywords], tuple[Arguments, Keywords]]
# `begin` gets the thread's track, if it has one, and returns the call's activity, or None to leave no mark.
Begin = Callable[[Track | None, Arguments, Keywords], int | None]
End = Callable[[Track], None]


def say(message: str) -> None:
    """Print past `sys.stderr`, which the job may have replaced, closed or locked."""
    with contextlib.suppress(OSError):
        os.write(2, f"unstall: {message}\n".encode(errors="backslashreplace"))


def _nothing(_token: object, _result: object, _error: object) -> None:
    pass


FIRST_STEP = 3  # earlier ones pay for what happens once
EVERY = 251  # a prime, so that it does not keep meeting one place in the loop's own cycles


class Meter:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.is_on = False
        self.took_ns = 0
        self.due = FIRST_STEP

    def step_begins(self, track: Track, count: int) -> None:
        if self.is_on:
            track.stream.add(HOOK_TIMES, monotonic_ns(), self.took_ns)
        self.is_on, self.took_ns = not self.is_on, 0
        self.due = count + (1 if self.is_on else min(count, EVERY))


class Guard:
    """A set of hooks that is turned off, with one message, the first time that any of them fails."""

    def __init__(self, name: str, report: Callable[[str, str], None], meter: Meter, local: PerThread) -> None:
        self.name = name
        self.on = True
        # Dynamo folds this to True while it traces, so it sees the original function and nothing of ours.
        self.is_tracing: Callable[[], bool] = bool
        self._report, self._meter, self._local = report, meter, local
        self._undo: list[Callable[[], object]] = []

    def fail(self, error: Exception) -> None:
        if _raised_by_signal_handler(error):
            raise error
        if self.on:
            self.on = False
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
        is_tracing, meter = self.is_tracing, self._meter

        def hooked(*args: Any, **kwargs: Any) -> Any:
            if is_tracing() or not self.on:
                return original(*args, **kwargs)
            began = meter.is_on and monotonic_ns()
            try:
                token = before(args, kwargs)
                if rewrite is not None and token is not None and (kwargs or len(args) > 1):
                    args, kwargs = rewrite(args, kwargs)
            except Exception as error:  # noqa: BLE001
                self.fail(error)
                token = None
            if began:
                meter.took_ns += monotonic_ns() - began
            if token is None:
                return original(*args, **kwargs)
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
            if began:
                meter.took_ns += monotonic_ns() - began
            return result

        return hooked

    def marking(self, original: Function, begin: Begin, end: End | None = None) -> Function:
        """Makes each call an activity of the calling thread."""
        is_tracing, meter, local = self.is_tracing, self._meter, self._local

        def hooked(*args: Any, **kwargs: Any) -> Any:
            if is_tracing() or not self.on:
                return original(*args, **kwargs)
            began, outer = meter.is_on and monotonic_ns(), None
            try:
                if (activity := begin(local.track, args, kwargs)) is not None:
                    track: Any = local.track
                    outer, start = track.switch(activity, BEGINS), track.since
            except Exception as error:  # noqa: BLE001
                self.fail(error)
            if outer is None:
                return original(*args, **kwargs)
            try:
                return original(*args, **kwargs)
            finally:
                try:
                    track.switch(outer)
                    if end is not None:
                        end(track)
                    if began:
                        meter.took_ns += monotonic_ns() - began - (track.since - start)
                except Exception as error:  # noqa: BLE001
                    self.fail(error)

        return hooked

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
        self.on = False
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
