"""Calls to leave in training code for good. While nothing records they do next to nothing."""

from __future__ import annotations

import sys
from contextlib import nullcontext
from functools import wraps

from unstall.capture import switch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Generator
    from typing import Any, TypeVar

    F = TypeVar("F", bound=Callable[..., Any])

_MAX_KEPT = 1024
_GENERATOR, _COROUTINE = 0x20, 0x80  # flags of a code object; `inspect` is slow to import


def is_tracing() -> bool:
    """Whether torch.compile is reading the caller. It must find nothing of ours to put in a graph, or to break one."""
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


class Span:
    """It holds only its name, so threads may share one."""

    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name

    def __enter__(self) -> None:
        if switch.manual is not None and not is_tracing():
            switch.manual.begin_span(self.name)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if switch.manual is not None and not is_tracing():
            switch.manual.end_span(self.name)

    def __call__(self, function: F) -> F:
        name = self.name

        def timed(*args: Any, **kwargs: Any) -> Any:
            if is_tracing() or switch.manual is None:
                return function(*args, **kwargs)
            with self:
                return function(*args, **kwargs)

        async def timed_coroutine(*args: Any, **kwargs: Any) -> Any:
            with span(name):
                return await function(*args, **kwargs)

        def timed_generator(*args: Any, **kwargs: Any) -> Any:
            return (yield from _timing_each_item(name, function(*args, **kwargs)))

        flags = getattr(getattr(function, "__code__", None), "co_flags", 0)
        wrapper: Any = timed_coroutine if flags & _COROUTINE else timed_generator if flags & _GENERATOR else timed
        # torch.compile counts recompiles by code object, so functions must not share one.
        wrapper.__code__ = wrapper.__code__.replace(co_name=f"span({name})")
        return wraps(function)(wrapper)  # type: ignore[return-value]


def _timing_each_item(name: str, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    """The time between items is the caller's."""
    resume: Callable[[Any], Any] = generator.send
    sent = None
    while True:
        try:
            with span(name):
                item = resume(sent)
        except StopIteration as stop:
            return stop.value
        try:
            resume, sent = generator.send, (yield item)
        except BaseException as error:  # noqa: BLE001 (it is the generator's to handle)
            resume, sent = generator.throw, error


_spans: dict[str, Span] = {}


def span(name: str) -> Span:
    """Time a stage of your own, as `with unstall.span("decode"):` or as a decorator. Spans nest."""
    # Written out, since a call costs a fifth of the budget. Unlike other contexts, this one survives a graph break.
    if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
        return nullcontext()  # type: ignore[return-value]
    return _spans.get(name) or _new_span(name)


def _new_span(name: str) -> Span:
    if not isinstance(name, str):
        raise TypeError(f'unstall.span takes a name, as in @unstall.span("decode"), not a {type(name).__name__}.')
    if len(_spans) >= _MAX_KEPT:
        _spans.clear()
    return _spans.setdefault(name, Span(name))


def count(name: str, n: float = 1) -> None:
    """Add `n` to a total of your own."""
    if not is_tracing() and switch.manual is not None:
        switch.manual.count(name, n)


def step() -> None:
    """Mark the end of a step. From the first call on, these marks replace the steps that unstall finds itself."""
    if not is_tracing() and switch.manual is not None:
        switch.manual.step()


def tag(*names: str, **counts: float) -> None:
    """Say what the batch being made holds: `tag("flac")`, or with counts, `tag(images=3)`.

    Calls for one batch add up. In the training loop, it tags the batch that was taken last.
    """
    if switch.manual is not None and not is_tracing():
        switch.manual.tag(names, counts)
