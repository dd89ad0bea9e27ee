"""The process that `target.run_task` starts: it gets the target's loader, runs the task on it and leaves."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import json
import multiprocessing.util
import os
import pkgutil
import signal
import sys
import threading
import time
import traceback
import types
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from unstall.capture import switch
from unstall.errors import UnstallError
from unstall.experiments.harness.loaders import loader_name
from unstall.experiments.harness.takeover import Rules, Taken, Takeover
from unstall.masking import mask_traceback

_FEEDER_EXIT_S = 0.5
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STARTED_IN = os.getcwd()  # The script may move.


class _Child:
    def __init__(self, task: dict[str, Any], pipe: int) -> None:
        os.set_inheritable(pipe, False)
        self._task = task
        self._pipe = os.fdopen(pipe, "w")
        self._pid = os.getpid()
        self.takeover = Takeover(Rules(**task["rules"]), on_taken=self.run_task, on_failure=self.fail)

    def run_task(self, taken: Taken) -> NoReturn:
        _drop_signal_handlers()
        with self.reporting("The measurement failed"):
            function = pkgutil.resolve_name(self._task["function"])
            result = function(taken, self._task["arguments"], lambda news: self._send(progress=news))
            self._send(result=result)
        self._leave(failed=result.get("error") is not None)

    def fail(self, message: str) -> NoReturn:
        self._send(error=message)
        self._leave(failed=True)

    @contextlib.contextmanager
    def reporting(self, what_failed: str) -> Iterator[None]:
        """Lets no error out, as the frames above may be the script's, with its `except` and `finally` clauses."""
        try:
            yield
        except BaseException as error:
            if os.getpid() != self._pid:
                raise
            if isinstance(error, UnstallError):
                self.fail(str(error))
            print_traceback(error)
            self.fail(f"{what_failed}: {type(error).__name__}: {mask_traceback(str(error))}")

    def _send(self, **message: Any) -> None:
        try:
            print(json.dumps(message), file=self._pipe, flush=True)
        except BrokenPipeError:
            self._leave(failed=True)

    def _leave(self, failed: bool) -> NoReturn:
        try:
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
            self.takeover.stop_workers()
            if switch.manual is not None:
                switch.manual.recorder.close()
            # These release their queues' semaphores as they end, and one cut off half way would be reported as a leak.
            for thread in threading.enumerate():
                if thread.name == "QueueFeederThread":
                    thread.join(_FEEDER_EXIT_S)
            # Removes multiprocessing's semaphores and sockets, which an exit without handlers would leave behind.
            multiprocessing.util._run_finalizers()  # type: ignore[attr-defined]
        finally:
            os._exit(int(failed))


def main() -> NoReturn:
    request, arguments = json.loads(Path(sys.argv[1]).read_text()), sys.argv[3:]
    target, task = request["target"], request["task"]
    child = _Child(task, pipe=int(sys.argv[2]))
    if importlib.util.find_spec("torch") is None:
        child.fail(f"{sys.executable} has no torch. Activate the environment that you train in.")
    if importlib.util.find_spec("numpy") is None:
        child.fail(f"{sys.executable} has no numpy, which this measurement needs: install it there.")
    child.takeover.install()
    if task["prepare"] is not None:
        pkgutil.resolve_name(task["prepare"])(task["arguments"])
    if target["factory"] is not None:
        with child.reporting(f"{target['factory']} failed"):
            child.run_task(_call_factory(target["factory"], target["keywords"], child.takeover))
    with child.reporting(f"{target['script']} failed before its loader gave a batch"):
        status = _run_script(target["script"], arguments)
    child.takeover.script_ended(f"{target['script']} {'ended' if not status else f'exited ({status})'}")


def _run_script(path: str, arguments: list[str]) -> object:
    """Runs it as `python path` would, and returns what it gave to `sys.exit`."""
    script = types.ModuleType("__main__")
    script.__file__ = os.path.abspath(path)
    sys.modules["__main__"] = sys.modules["__mp_main__"] = script
    sys.argv = [path, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    try:
        exec(compile(Path(path).read_bytes(), script.__file__, "exec", dont_inherit=True), vars(script))
    except SystemExit as ending:
        return ending.code
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread():
            thread.join()
    return None


def _call_factory(name: str, keywords: dict[str, Any], takeover: Takeover) -> Taken:
    takeover.stand_by()
    sys.argv = [name]
    factory = functools.partial(find_function(name, "TARGET"), **keywords)
    started = time.perf_counter()
    batches = factory()
    construction_s = time.perf_counter() - started
    if isinstance(batches, str | bytes) or not (isinstance(batches, Iterable) or hasattr(batches, "__getitem__")):
        raise UnstallError(f"{name} returned {type(batches).__name__}, which is not an iterable of batches.")
    return Taken(batches, loader_name(batches), construction_s, takeover.loaders, factory)


def find_function(name: str, option: str) -> Callable[..., Any]:
    """`module:function`, `file.py:function`, or a bare name in the target's own file."""
    module, _, attributes = name.rpartition(":")
    script = getattr(sys.modules["__main__"], "__file__", None)
    module = module or script or sys.argv[0].rpartition(":")[0]
    # Importing the script would run it again.
    is_script = script is not None and (module == Path(script).stem or Path(_STARTED_IN, module) == Path(script))
    found: Any = sys.modules["__main__"] if is_script else _import(module)
    for attribute in attributes.split("."):
        if not hasattr(found, attribute):
            raise UnstallError(f"{module} has no {attributes}" + (" above its training loop." if is_script else "."))
        found = getattr(found, attribute)
    if not callable(found):
        raise UnstallError(f"{name} is a {type(found).__name__}, and {option} must name a function.")
    return found  # type: ignore[no-any-return]


def _import(module: str) -> types.ModuleType:
    sys.path.insert(0, _STARTED_IN)
    if module.endswith(".py"):
        sys.path.insert(0, os.path.dirname(os.path.join(_STARTED_IN, module)))
        module = Path(module).stem
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise UnstallError(f"There is no module {module} in {_STARTED_IN} or on Python's path.") from None


def error_in_a_line(error: Exception) -> str:
    if isinstance(error, UnstallError):
        return str(error)
    lines = mask_traceback(str(error)).strip().splitlines() or [""]
    # An error from a worker or from Ray holds a whole traceback, which ends with the cause.
    if any("Traceback" in line or "ray::" in line for line in lines):
        return lines[-1]
    return f"{type(error).__name__}: {lines[0]}"


def _drop_signal_handlers() -> None:
    """A script's handlers save checkpoints and requeue jobs. SIGCHLD is torch's, which notices a dead worker."""
    signal.setitimer(signal.ITIMER_REAL, 0)
    if threading.current_thread() is not threading.main_thread():
        return
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)


def print_traceback(error: BaseException) -> None:
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename.startswith(_OUR_FOLDER):
        frames = frames.tb_next
    sys.stderr.write(mask_traceback("".join(traceback.format_exception(type(error), error, frames))))
