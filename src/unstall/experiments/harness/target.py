"""Runs a task on a TARGET's loader, in a sandboxed process of the user's Python.

`child.py` is the other end. It answers with one JSON object a line: any number of `progress`, then one `result`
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
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from unstall.capture.options import Options
from unstall.errors import UnstallError
from unstall.experiments.harness.takeover import Rules
from unstall.experiments.launcher.command import script_python
from unstall.experiments.launcher.job import JobSpec, start_job, temporary_folder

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


@dataclass(frozen=True)
class Task:
    """`function(taken, arguments, send_progress)` gets a `takeover.Taken`, and returns a dict.

    Functions are named as `module:function`, and their modules can count on torch and numpy only. Arguments, progress
    and the result travel as JSON. A result with an `error` is a partial one, and its run is noted as failed.
    """

    function: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    rules: Rules = field(default_factory=Rules)
    prepare: str | None = None
    """Gets the arguments before the target runs."""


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
    task: Task,
    on_progress: Callable[[Any], None] | None = None,
    *,
    options: Options | None = None,
    records_itself: bool = False,
    env: Mapping[str, str] | None = None,
    temporary: Sequence[str] = (),
) -> Any:
    """Returns the task's result. The keywords are those of a `JobSpec`. All that the target prints goes to stderr."""
    if task.rules.pick is not None and target.script is None:
        raise UnstallError("--loader picks among a script's loaders; a factory returns only one.")
    reading, writing = os.pipe()
    with open(reading, "rb"), open(writing, "wb"), temporary_folder() as folder:
        request = Path(folder, "request.json")
        # The script's arguments go on the command line: credentials stay off the disk, and the sandbox sees the paths.
        request.write_text(json.dumps({"target": asdict(target) | {"arguments": []}, "task": asdict(task)}))
        job = JobSpec(
            [script_python(), "-c", _START, str(request), str(writing), *target.arguments],
            options,
            _with_package(folder, env or {}),
            sandboxed=True,
            temporary=[folder, *temporary],
            records_itself=records_itself,
            shown_as=["python", target.script, *target.arguments] if target.script else [],
        )
        with start_job(job, stdout=2, pass_fds=[writing]) as running:
            answer = _await_answer(running.process, reading, on_progress)
    if answer is None:
        raise TargetDied(f"{target.name} {_ending(running.process.returncode)} before the measurement was done.")
    if "error" in answer:
        raise UnstallError(answer["error"])
    return answer["result"]


def _with_package(folder: str, env: Mapping[str, str]) -> dict[str, str]:
    """Lets the child and its workers import this package, and none of the others that are installed beside it."""
    Path(folder, "unstall").symlink_to(Path(__file__).resolve().parents[2], target_is_directory=True)
    inherited = env.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
    return {**env, "PYTHONPATH": os.pathsep.join(filter(None, [inherited, folder]))}


def _await_answer(
    child: subprocess.Popen[bytes], pipe: int, on_progress: Callable[[Any], None] | None
) -> dict[str, Any] | None:
    for message in _messages(child, pipe):
        if "progress" not in message:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_TIME_TO_LEAVE_S)
            return message
        if on_progress is not None:
            on_progress(message["progress"])
    return None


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


def _ending(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = ", perhaps for lack of memory," if -status == signal.SIGKILL else ""
    return f"was ended by signal {-status} ({signal.strsignal(-status)}){hint}"
