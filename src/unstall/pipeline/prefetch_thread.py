"""The thread behind Prefetch, and the rules that keep its random draws in the order of a plain loop.

Each call into the iterable is a fetch, and fetches are numbered. A fetch that is about to use a generator which the
loop may use too waits for its turn: the moment when the loop asks for it. One kind need not wait. While the loop
leaves torch's generators alone, a fetch draws from copies, and the originals are moved on when the loop receives it.
The loop decides which fetches may do so as it receives earlier ones, so timing has no say.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import copy
import dis
import enum
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from unstall.errors import UnstallError
from unstall.pipeline import draws, loader_parts

# A fetch cannot be interrupted, and one that never returns must not hang the loop that left it.
_PATIENCE_S = 60.0
_LOCK_POLL_S = 1.0
_WAITS_BEFORE_WARNING = 16

_States = dict[torch.Generator, torch.Tensor]


@dataclass(frozen=True)
class Plan:
    iterable: Iterable[Any]
    depth: int
    across_epochs: bool
    on_epoch: Callable[[int], object] | None


class Mark(enum.Enum):
    BEGIN = enum.auto()
    END = enum.auto()


@dataclass
class Fetch:
    number: int
    value: Any = Mark.END
    error: BaseException | None = None
    state: Any = None
    """The iterable's `state_dict()` just after this fetch, or the error that it raised."""
    position: Any = None
    """The same, of `loader_parts.position_keeper`."""
    copied_from: _States = field(default_factory=dict)
    copies: dict[torch.Generator, torch.Generator] = field(default_factory=dict)
    had_turn: bool = False


@dataclass(frozen=True)
class _Permit:
    """Lets the thread fetch one more item."""

    received: int = 0
    states: _States | None = None
    """Of torch's generators once the loop had received that many fetches; None if they may not be copied."""


class Producer:
    """The thread and its queue. It does not refer to Prefetch, so that dropping that can stop it."""

    def __init__(self, plan: Plan, first_epoch: int) -> None:
        self.last = Fetch(-1)
        """The latest that the loop has received."""
        self._plan = plan
        self._changed = threading.Condition()
        self._queue: collections.deque[Fetch] = collections.deque()
        self._permits = collections.deque([_Permit()] * plan.depth)
        self._current = Fetch(-1)
        self._asked_for = -1
        self._loops_epoch = first_epoch
        self._loops_thread = threading.get_ident()
        self._resting_until: Callable[[], object] = lambda: True
        self._stopped = False
        self._generators = loader_parts.torch_generators(plan.iterable)
        self._states_left = self._states()
        self._last_draw = _Permit(-1)
        self._loop_draws = self._out_of_order = self._lock_shared = False
        self._waits = 0
        self._cleanup = contextlib.ExitStack()
        self._settings: dict[Any, Any] = {}
        self._pid = os.getpid()
        draws.hook_numpy()
        self._thread = threading.Thread(
            target=self._run, args=(first_epoch, _thread_settings()), name="unstall-prefetch", daemon=True
        )
        # Registered last, so run first: a daemon thread that is inside torch when Python exits aborts the process.
        atexit.register(self.stop)
        self._thread.start()

    def is_running(self) -> bool:
        return not self._stopped and os.getpid() == self._pid

    def is_ahead(self) -> bool:
        return self._current.number > self.last.number

    def begin_epoch(self, number: int) -> None:
        with self._changed:
            self._loops_epoch = number
            self._changed.notify_all()

    def spoiled_by(self) -> str | None:
        """What the loop has done, if anything, that the epoch which was begun early should have seen."""
        if self._plan.on_epoch is None:
            now = loader_parts.settings(self._plan.iterable)
            if changed := [key for key, value in self._settings.items() if now.get(key) != value]:
                return (
                    f"The loop changed `{changed[0][1]}` after Prefetch had begun the next epoch. "
                    "To keep the head start, make the change in on_epoch, as in on_epoch=sampler.set_epoch."
                )
        if self._loop_draws or not _same(self._states_left):
            with self._changed:
                self._changed.wait_for(lambda: not self._resting_until() or self._stopped)
                copied = [fetch.copied_from for fetch in (*self._queue, self._current) if fetch.copies]
                if copied and not _same(copied[0]):
                    return (
                        "The loop used torch's generator after Prefetch had shuffled the next epoch with it. "
                        "To keep the head start, give the DataLoader its own: generator=torch.Generator()."
                    )
        return None

    def take(self) -> Fetch:
        drew = not _same(self._states_left)
        # Once the order of a plain loop is lost, there is no reason to keep waiting for it.
        self._loop_draws = drew or (self._loop_draws and not self._out_of_order)
        with self._changed:
            self._asked_for, self._loops_thread = self.last.number + 1, threading.get_ident()
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._queue or self._stopped)
            if self._stopped:
                raise UnstallError("This epoch of Prefetch was ended by close() or by a later iter().")
            fetch = self.last = self._queue.popleft()
            drew = drew or fetch.had_turn or bool(fetch.copies) or self._lock_shared
            self._apply_draws(fetch)
            if drew:
                self._states_left = self._states()
            if not isinstance(fetch.value, Mark):
                seen_a_step = fetch.number >= 2
                may_copy = seen_a_step and not self._loop_draws
                self._permits.append(_Permit(fetch.number, self._states_left if may_copy else None))
                self._changed.notify_all()
        self._warn_of_waits(fetch)
        return fetch

    def stop(self) -> None:
        """Fetches that are permitted still happen, so that timing does not decide where the iterable is left."""
        if os.getpid() != self._pid:  # A forked worker has a copy of this object, but not the thread.
            return
        with self._changed:
            self._stopped = True
            self._queue.clear()
            self._changed.notify_all()
        atexit.unregister(self.stop)
        if self._thread is not threading.current_thread():
            self._thread.join(_PATIENCE_S)
            if self._thread.is_alive():
                self._permits.clear()
                warnings.warn("Prefetch is still inside a fetch; its thread ends when that returns.", stacklevel=1)

    def _states(self) -> _States:
        return {generator: generator.get_state() for generator in self._generators}

    def _apply_draws(self, fetch: Fetch) -> None:
        if _same(fetch.copied_from):
            for generator, used in fetch.copies.items():
                generator.set_state(used.get_state())
        else:
            self._out_of_order = True
        fetch.copies, fetch.copied_from = {}, {}

    def _warn_of_waits(self, fetch: Fetch) -> None:
        self._waits = self._waits + 1 if fetch.had_turn else 0
        if self._waits == _WAITS_BEFORE_WARNING + self._plan.depth:
            warnings.warn(
                "Loading draws from a global random generator, so Prefetch holds it back to keep seeded runs the same, "
                "and gains little. Give the dataset a generator of its own, or the DataLoader workers.",
                stacklevel=4,
            )

    def _run(self, epoch: int, settings: Callable[[], None]) -> None:
        try:
            with self._cleanup, draws.listen(self._before_draw):
                while self._fetch_epoch(epoch, settings) and self._plan.across_epochs:
                    epoch += 1
        finally:
            with self._changed:
                self._resting_until = lambda: False
                self._changed.notify_all()

    def _fetch_epoch(self, epoch: int, settings: Callable[[], None]) -> bool:
        iterator: Iterator[Any]
        before = loader_parts.settings(self._plan.iterable)

        def begin() -> Mark:
            nonlocal iterator
            settings()
            if self._plan.on_epoch is not None:
                self._plan.on_epoch(epoch)
            iterator = iter(self._plan.iterable)
            return Mark.BEGIN

        def advance() -> Any:
            value = next(iterator, Mark.END)
            if value is Mark.END:  # What changed during the epoch is the iterable's own counting.
                after = loader_parts.settings(self._plan.iterable).items()
                self._settings = {key: now for key, now in after if before.get(key) == now or key[1] == "epoch"}
            return value

        # Never more than one epoch ahead, or an empty iterable would spin.
        action = begin
        while self._rest_until(lambda: self._permits and epoch <= self._loops_epoch + 1):
            fetch = self._fetch(action)
            if fetch.value is Mark.END:
                return fetch.error is None
            action = advance
        return False

    def _fetch(self, action: Callable[[], Any]) -> Fetch:
        fetch = self._current = Fetch(self._current.number + 1)
        try:
            fetch.value = action()
            fetch.state = _copy_state(self._plan.iterable)
            keeper = loader_parts.position_keeper(self._plan.iterable)
            fetch.position = fetch.state if keeper is self._plan.iterable else _copy_state(keeper)
        except BaseException as error:  # noqa: BLE001 - the loop raises it
            fetch.value, fetch.error = Mark.END, error
        with self._changed, draws.muted():
            if fetch.had_turn:
                self._last_draw = _Permit(fetch.number, self._states())
            elif fetch.copies:
                drawn = {generator: used.get_state() for generator, used in fetch.copies.items()}
                self._last_draw = _Permit(fetch.number, self._states_ahead() | drawn)
            if self._permits and not isinstance(fetch.value, Mark):
                self._permits.popleft()
            if not self._stopped:
                self._queue.append(fetch)
                self._changed.notify_all()
        return fetch

    def _states_ahead(self) -> _States:
        """Where torch's generators will be at this fetch's turn. Empty if they may not be copied."""
        if not self._permits or self._permits[0].states is None:
            return {}
        return max(self._permits[0], self._last_draw, key=lambda known: known.received).states or {}

    def _before_draw(self, generator: Any, use: draws.Use) -> torch.Generator | None:
        fetch = self._current
        shared = (draws.PYTHON_GLOBAL, draws.NUMPY_GLOBAL, draws.ACCELERATOR, *self._generators)
        if fetch.had_turn or self._lock_shared or generator not in shared:
            return None
        if use is draws.Use.REPLACEABLE_DRAW and generator in (states := self._states_ahead()):
            if generator not in fetch.copies:
                fetch.copied_from[generator] = states[generator]
                fetch.copies[generator] = torch.Generator().set_state(states[generator])
            return fetch.copies[generator]
        self._wait_for_turn(fetch)
        self._apply_draws(fetch)
        fetch.had_turn = True
        return None

    def _wait_for_turn(self, fetch: Fetch) -> None:
        blocked_at = None
        while not self._rest_until(lambda: self._asked_for >= fetch.number, _LOCK_POLL_S):
            if self._stopped:
                # The turn will never come, and the loop is waiting in `stop`. The fetch ends, and leaves no trace.
                self._cleanup.enter_context(draws.undone(self._generators))
                self._permits.clear()
                return
            # The fetch may hold a lock that the loop needs, as around a replay buffer.
            earlier, blocked_at = blocked_at, _lock_awaited_by(self._loops_thread)
            if blocked_at is not None and blocked_at == earlier:
                self._lock_shared = True
                warnings.warn(
                    "The loop seems to need a lock that loading holds while it draws random numbers, so Prefetch "
                    "cannot keep the draws in order. Give the dataset a generator of its own.",
                    stacklevel=1,
                )
                return

    def _rest_until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        with self._changed:
            if not condition():
                self._resting_until = condition
                self._changed.notify_all()
                self._changed.wait_for(lambda: condition() or self._stopped, timeout)
                self._resting_until = lambda: True
            return bool(condition())


def _same(states: _States) -> bool:
    return all(torch.equal(generator.get_state(), state) for generator, state in states.items())


def _copy_state(iterable: Any) -> Any:
    try:
        return copy.deepcopy(iterable.state_dict()) if hasattr(iterable, "state_dict") else None
    except Exception as error:  # noqa: BLE001 - raised only to a loop that asks for the state
        return error


def _lock_awaited_by(thread: int) -> object:
    """The thread's frame and instruction, if that is likely to be taking a lock."""
    frame = sys._current_frames().get(thread)
    if frame is None:
        return None
    entering = dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("SETUP_WITH", "BEFORE_WITH")
    return (frame, frame.f_lasti) if entering or {"acquire", "__enter__"} & {*frame.f_code.co_names} else None


def _thread_settings() -> Callable[[], None]:
    """torch keeps these for each thread. A new thread would pin and copy every rank's batches on GPU 0."""
    grad_enabled = torch.is_grad_enabled()
    modules = (getattr(torch, name, None) for name in ("cuda", "xpu", torch._C._get_privateuse1_backend_name()))
    backend: Any = next((each for each in modules if getattr(each, "is_initialized", bool)()), None)
    device = backend.current_device() if backend else 0

    def apply() -> None:
        torch.set_grad_enabled(grad_enabled)
        if device:  # selecting GPU 0 would make a context there, though the model may be on another
            backend.set_device(device)

    return apply
