"""Tells one thread's listeners before it uses a random generator.

Comparing a generator's state before and after would blame a thread for another's draws, and comes too late to hold
a draw back. So each library has a hook that sees only this thread: a profile function for Python's generators, a
function mode for torch's, and the lock of numpy's global generator. numpy's other generators have no such hook.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import os
import random
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

PYTHON_GLOBAL: Any = random._inst  # type: ignore[attr-defined, unused-ignore]
NUMPY_GLOBAL: Any = np.random.mtrand._rand
ENTROPY = "entropy"
"""Stands for the generator when the system is asked for a seed."""
ACCELERATOR = "accelerator"

_METHODS = frozenset(
    {"random", "getrandbits", "seed", "getstate", "setstate", "manual_seed", "initial_seed", "get_state", "set_state"}
)
_SEED_CODE = random.Random.seed.__code__
_TORCH_DRAW = re.compile(
    r"^rand|dropout|(^|_)(normal|uniform)_?$|bernoulli|multinomial|^poisson$|^binomial|^(exponential|geometric|cauchy)_"
    r"|gumbel|rrelu|_standard_gamma|_sample_dirichlet|fractional_max_pool|_lowrank"
)
_TAKES_GENERATOR = frozenset(
    {"rand", "randn", "randint", "randperm", "random_", "uniform_", "normal", "normal_", "bernoulli", "multinomial"}
)


class Use(enum.Enum):
    DRAW = enum.auto()
    """Or any look at the generator's state."""
    REPLACEABLE_DRAW = enum.auto()
    """The listener may return a generator to draw from instead."""
    SEED = enum.auto()


Listener = Callable[[Any, Use], torch.Generator | None]


class _Thread(threading.local):
    listeners: tuple[Listener, ...] = ()
    unhook: Callable[[], None] | None = None
    pid = 0


_thread = _Thread()


@contextlib.contextmanager
def listen(listener: Listener) -> Iterator[None]:
    outer = _thread.listeners
    if not outer:
        _hook()
    _thread.listeners = (listener, *outer)
    try:
        yield
    finally:
        _thread.listeners = outer
        if not outer:
            _unhook()


@contextlib.contextmanager
def muted() -> Iterator[tuple[Listener, ...]]:
    listeners, _thread.listeners = _thread.listeners, ()
    try:
        yield listeners
    finally:
        _thread.listeners = listeners


@contextlib.contextmanager
def undone(generators: Sequence[torch.Generator]) -> Iterator[None]:
    """Puts back these generators, and the global ones of Python and numpy."""
    python, numpy, others = random.getstate(), np.random.get_state(legacy=False), [g.get_state() for g in generators]
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        for generator, state in zip(generators, others, strict=True):
            generator.set_state(state)


def _tell(generator: Any, use: Use = Use.DRAW) -> torch.Generator | None:
    replacement = None
    if _thread.pid != os.getpid():  # Python reseeds a forked child before `_unhook` runs there.
        return None
    with muted() as listeners:  # A listener may use generators itself.
        for listener in listeners:
            replacement = listener(generator, use) or replacement
    return replacement


def _hook() -> None:
    hook_numpy()
    mode, profiler = _TorchDraws(), sys.getprofile()

    def unhook() -> None:
        if hasattr(profiler, "enable"):  # cProfile's cannot be put back as a function.
            profiler.enable()  # type: ignore[union-attr]
        else:
            sys.setprofile(profiler)
        mode.__exit__(None, None, None)  # type: ignore[no-untyped-call]

    mode.__enter__()  # type: ignore[no-untyped-call]
    _thread.unhook, _thread.pid = unhook, os.getpid()
    sys.setprofile(_on_call)


def _unhook() -> None:
    unhook, _thread.unhook, _thread.listeners = _thread.unhook, None, ()
    if unhook is not None:
        unhook()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unhook)  # A worker has generators of its own.


def _on_call(frame: FrameType, event: str, function: Any) -> None:
    if event != "c_call":
        return
    name = function.__name__
    if name in _METHODS and isinstance(function.__self__, random.Random | torch.Generator):
        unseeded = name == "seed" and (frame.f_code is not _SEED_CODE or frame.f_locals["a"] is None)
        _tell(function.__self__, Use.SEED if name in ("seed", "manual_seed") else Use.DRAW)
        if unseeded:
            _tell(ENTROPY)
    elif name == "urandom" and frame.f_globals.get("__name__") != "uuid":  # Storage clients number their requests.
        _tell(ENTROPY)


@functools.lru_cache(maxsize=4096)
def _is_draw(name: str) -> bool:
    return bool(_TORCH_DRAW.search(name))


class _TorchDraws(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if _is_draw(name) and kwargs.get("training", True):
            devices = [part.device for part in (*args, *kwargs.values()) if isinstance(part, torch.Tensor)]
            on_cpu = all(device.type == "cpu" for device in (*devices, torch.device(kwargs.get("device") or "cpu")))
            generator = kwargs.get("generator") or (torch.default_generator if on_cpu else ACCELERATOR)
            use = Use.REPLACEABLE_DRAW if on_cpu and name in _TAKES_GENERATOR else Use.DRAW
            if (replacement := _tell(generator, use)) is not None:
                kwargs = {**kwargs, "generator": replacement}
        return func(*args, **kwargs)


class _TellingLock:
    def __init__(self, lock: Any) -> None:
        self._lock = lock

    def __enter__(self) -> None:
        if _thread.listeners:
            _tell(NUMPY_GLOBAL)
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


_hooked_bits: Any = None


def hook_numpy() -> None:
    """Wraps the lock that the global generator takes for each draw. Its numbers stay as they were."""
    global _hooked_bits
    bits = NUMPY_GLOBAL._bit_generator
    if bits is not _hooked_bits:
        _hooked_bits, state = bits, NUMPY_GLOBAL.get_state(legacy=False)
        stand_in: Any = SimpleNamespace(capsule=bits.capsule, lock=_TellingLock(bits.lock))
        np.random.set_bit_generator(stand_in)  # type: ignore[attr-defined, unused-ignore]
        NUMPY_GLOBAL._bit_generator = bits
        NUMPY_GLOBAL.set_state(state)
