"""Runs a task on a TARGET's loader, in a sandboxed process of the user's Python.

`target_child` is the other end. It answers with one JSON object a line: any number of `progress`, then one `result`
or `error`.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from unstall.errors import UnstallError
from unstall.experiments.launcher.command import script_python
from unstall.sandbox import launch as sandbox

_FACTORY = re.compile(r"(?P<module>[\w.]+|.+\.py):[^\W\d][\w.]*")
# The working folder is off the path while we load, so that a user's `json.py` cannot stand in for the real one.
_START = "import sys; sys.path[:] = filter(None, sys.path); import unstall.experiments.harness.child as c; c.main()"
_POLL_S = 0.2
_TIME_TO_LEAVE_S = 15


class TargetDied(UnstallError):
    """Its process ended with neither a result nor an error."""


@dataclass(frozen=True)
class Target:
    """A script with its `arguments`, or a factory with its `keywords`."""

    script: str | None = None
    arguments: tuple[str, ...] = ()
    factory: str | None = None
    keywords: Mapping[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.script or self.factory or ""


def parse_target(words: Sequence[str]) -> Target:
    """`SCRIPT [ARGS]`, `module:factory` or `path/to/file.py:factory`."""
    if not words:
        raise UnstallError("Name a script, or a function that returns the batches as module:factory.")
    first, *rest = words
    if os.path.isfile(first):
        return Target(script=first, arguments=tuple(rest))
    factory = _FACTORY.fullmatch(first)
    if factory is None:
        problem = "is a folder" if os.path.isdir(first) else "does not exist"
        raise UnstallError(f"{first} {problem}. TARGET is a script with its arguments, or module:factory.")
    if factory["module"].endswith(".py") and not os.path.isfile(factory["module"]):
        raise UnstallError(f"{factory['module']} does not exist.")
    if rest:
        raise UnstallError(f"{first} takes no arguments, but {rest[0]} follows it. Our options come before TARGET.")
    return Target(factory=first)


def run_task(
    target: Target,
    task: str,
    options: Mapping[str, Any],
    on_progress: Callable[[Any], None] | None = None,
    *,
    pick: str | None = None,
    env: Mapping[str, str] | None = None,
    prepare: str | None = None,
    on_start: Callable[[int], None] | None = None,
    temporary: Sequence[str] = (),
) -> Any:
    """Returns `task(taken, options, send_progress)`, where `task` is `module:function` and `taken` a `takeover.Taken`.

    Options, progress and the result travel as JSON. The task's module can count on torch and numpy only. `pick` is
    what the user gave as `--loader`, and `env` replaces our environment. All that the target prints goes to stderr.
    `prepare(options, takeover)`, named as `task` is, runs before the target. `on_start` gets the child's process id.
    Writes are thrown away, except in the `temporary` folders, which the caller removes.
    """
    if pick is not None and target.script is None:
        raise UnstallError("--loader picks among a script's loaders; a factory returns only one.")
    written: dict[str, Any] = asdict(target) | {"arguments": []}  # Credentials stay off the disk.
    request = {"target": written, "task": task, "options": dict(options), "pick": pick, "prepare": prepare}
    with _unwind_on_termination(), tempfile.TemporaryDirectory(prefix="unstall-target-") as folder:
        request_file = Path(folder, "request.json")
        request_file.write_text(json.dumps(request))
        env = _with_package(Path(folder), os.environ if env is None else env)
        with _child(request_file, target.arguments, env, [folder, *temporary]) as (child, pipe):
            if on_start is not None:
                on_start(child.pid)
            for message in _messages(child, pipe):
                if "progress" in message:
                    if on_progress is not None:
                        on_progress(message["progress"])
                    continue
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(_TIME_TO_LEAVE_S)
                if "error" in message:
                    raise UnstallError(message["error"])
                return message["result"]
        raise TargetDied(f"{target.name} {_ending(child.returncode)} before the measurement was done.")


def _with_package(folder: Path, env: Mapping[str, str]) -> dict[str, str]:
    """Lets the child and its workers import this package, and none of the others that are installed beside it."""
    (folder / "unstall").symlink_to(Path(__file__).resolve().parents[2], target_is_directory=True)
    return {**env, "PYTHONPATH": os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(folder)]))}


@contextlib.contextmanager
def _child(
    request_file: Path, arguments: Sequence[str], env: Mapping[str, str], temporary: Sequence[str]
) -> Iterator[tuple[subprocess.Popen[bytes], int]]:
    reading, writing = os.pipe()
    # The sandbox lays its overlays over the folders that the script's arguments name.
    command = [script_python(), "-c", _START, str(request_file), str(writing), *arguments]
    with (
        open(reading, "rb"),
        open(writing, "wb"),
        sandbox.start(command, env, temporary=temporary, stdout=2, pass_fds=[writing]) as child,
    ):
        yield child, reading


def _messages(child: subprocess.Popen[bytes], pipe: int) -> Iterator[dict[str, Any]]:
    """Until the child is gone. Its workers inherit the pipe, so the pipe's end would not tell."""
    pending = bytearray()
    while True:
        gone = child.poll() is not None
        if select.select([pipe], [], [], 0 if gone else _POLL_S)[0]:
            chunk = os.read(pipe, 1 << 16)
            pending += chunk
            if b"\n" in chunk:
                *lines, pending = pending.split(b"\n")
                yield from map(json.loads, lines)
        elif gone:
            return


@contextlib.contextmanager
def _unwind_on_termination() -> Iterator[None]:
    """Turns the signals that would end us at once into an exit that cleans up first."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    fatal = [n for n in (signal.SIGTERM, signal.SIGHUP) if on_main_thread and signal.getsignal(n) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def _ending(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = ", perhaps for lack of memory," if -status == signal.SIGKILL else ""
    return f"was ended by signal {-status} ({signal.strsignal(-status)}){hint}"
