"""Which Python runs the user's script."""

from __future__ import annotations

import importlib.util
import shutil
import sys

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
