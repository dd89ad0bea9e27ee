"""Puts the hooks in place."""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from unstall.capture import switch
from unstall.capture.hooking import dynamo
from unstall.capture.hooks.data import fetch, handoff, loader, ray, stateful, webdataset
from unstall.capture.hooks.process import children, collector, crash, monitor
from unstall.capture.hooks.profiling import device, layers, memory, trace
from unstall.capture.hooks.training import (
    anomalies,
    backward,
    checkpoint,
    collectives,
    compiler,
    forward,
    optimizer,
    parallelism,
    switches,
)
from unstall.capture.manual import Manual
from unstall.capture.options import Options
from unstall.capture.recorder import Recorder
from unstall.store.folders import CLOSED
from unstall.variables import with_variables

HOOKS = (
    *(children, crash, loader, fetch, handoff),
    trace,  # before `layers`, which skips the steps that are traced
    *(backward, layers, switches),  # in this order, since each wraps what the one before has made
    *(optimizer, collectives, parallelism, checkpoint, collector, compiler, anomalies),
    *(device, memory, monitor),
    *(stateful, webdataset, ray),
)


def install(options: Options) -> Recorder:
    """Hook torch now, or as soon as it is imported."""
    recorder = Recorder(options)
    lifecycle = recorder.guard("lifecycle")
    close = lifecycle.guarded(recorder.close)
    atexit.register(close)
    lifecycle.on_removal(lambda: atexit.unregister(close))
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_weakly(recorder.after_fork_in_child))
    children.pause_around_forks(recorder, lifecycle)
    lifecycle.guarded(children.sample_from_the_start)(recorder)
    lifecycle.replace(switch, "manual", Manual(recorder))
    recorder.when_imported("torch", lifecycle, functools.partial(_install_hooks, recorder))
    return recorder


def install_from_environment() -> Recorder | None:
    if switch.manual is not None:
        return switch.manual.recorder
    options = Options.from_variables(os.environ)
    if options is None:
        return None
    recorder = install(options)
    if options.launcher is not None:  # which alone knows when the job began
        guard = recorder.guard("startup")
        guard.guarded(recorder.startup.begin)(guard)
    return recorder


@contextlib.contextmanager
def recording(options: Options) -> Iterator[None]:
    """Records this process, and the workers that it starts, for the length of the block."""
    with with_variables(options.variables(os.environ)):
        recorder = install(options)
        try:
            yield
        except BaseException as error:
            recorder.guard("crash").guarded(crash.note_crash)(recorder, error)
            raise
        finally:
            recorder.remove()
            with contextlib.suppress(OSError):
                open(os.path.join(options.folder, CLOSED), "w").close()


def _install_hooks(recorder: Recorder, torch: Any) -> None:
    more = map(recorder.guard("lifecycle").guarded(importlib.import_module), recorder.options.more_hooks)
    modules = [*HOOKS, *filter(None, more), forward]  # the last takes in what others put around modules
    guards = {module: recorder.guard(module.__name__.rpartition(".")[2]) for module in modules}

    def expect_tracing(is_expected: bool = True) -> None:
        for guard in guards.values():
            guard.is_wary = is_expected or not guard.on

    expect_tracing(False)
    dynamo.when_first_used(recorder.imports, recorder.guard("dynamo"), expect_tracing)
    recorder.guard("dynamo").guarded(dynamo.hide_our_code)(torch)
    for module, guard in guards.items():
        guard.is_tracing = torch.compiler.is_dynamo_compiling
        guard.guarded(module.install)(recorder, guard, torch)


def _weakly(method: Callable[[], None]) -> Callable[[], None]:
    """Fork handlers cannot be unregistered."""
    reference = weakref.WeakMethod(method)

    def call() -> None:
        if (alive := reference()) is not None:
            alive()

    return call
