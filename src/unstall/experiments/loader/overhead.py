"""Times the recorder's own hooks, so that they can be taken out of a batch's time."""

from __future__ import annotations

import threading
from collections.abc import Callable
from time import monotonic
from typing import Any

from unstall.capture.hooking.guard import Guard


class _Overhead(threading.local):
    seconds = 0.0


overhead = _Overhead()


def metered(guard: Guard) -> Guard:
    """Covers the hooks that the guard makes from now on."""
    around = guard.around

    def around_with_meter(original: Any, before: Any, after: Any, rewrite: Any = None) -> Any:
        return around(original, _timed(before), _timed(after), rewrite)

    guard.around = around_with_meter  # type: ignore[method-assign]
    return guard


def _timed(hook: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        started = monotonic()
        result = hook(*args)
        overhead.seconds += monotonic() - started
        return result

    return call
