"""The command that runs the user's job, and the Python in it."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from unstall.errors import UnstallError


def script_python() -> str:
    """Our own Python if it has torch. Otherwise we were installed as a tool, and the user's is on PATH."""
    if importlib.util.find_spec("torch") is not None:
        return sys.executable
    found = shutil.which("python") or shutil.which("python3")
    if found is None:
        raise UnstallError(
            f"{sys.executable} has no torch, and there is no python on PATH. "
            "Activate the environment that you train in."
        )
    return found


def script_command(words: Sequence[str]) -> list[str]:
    """The command for `SCRIPT [ARGS]`."""
    script = Path(words[0])
    if script.is_file():
        if script.suffix != ".py" and _is_for_another_interpreter(script):
            raise UnstallError(f"{script} is not a Python script: to record any command, put it after `--`.")
        return [script_python(), *words]
    if (script / "__main__.py").is_file():
        return [script_python(), *words]
    if shutil.which(words[0]):
        raise UnstallError(
            f"{script} is a program, not a script: put it after `--`, as in `unstall run -- {script} ...`."
        )
    raise UnstallError(f"The script {script} does not exist: check its path.")


def as_typed(command: Sequence[str]) -> list[str]:
    """What to put after `unstall run` to run this command again, under the same Python."""
    program, *rest = command
    with contextlib.suppress(UnstallError):
        if rest and rest[0].endswith(".py") and program == script_python():
            return rest
    return ["--", *command]


def check_command(words: Sequence[str]) -> list[str]:
    if shutil.which(words[0]) is None:
        problem = "is not executable: put its interpreter before it" if os.path.isfile(words[0]) else None
        raise UnstallError(f"The command {words[0]} {problem or 'was not found: check its name and your PATH'}.")
    return list(words)


def _is_for_another_interpreter(script: Path) -> bool:
    with contextlib.suppress(OSError), script.open("rb") as file:
        first = file.readline(200)
        return script.suffix == ".sh" or first.startswith(b"\x7fELF") or (first[:2] == b"#!" and b"python" not in first)
    return False
