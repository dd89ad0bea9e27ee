"""The first code in the sandbox's process: it asks the kernel for protection, and then becomes the command."""

from __future__ import annotations

import os
import signal
import sys
from typing import NoReturn

from . import kernel, trackers
from .layout import Layout
from .view import View

# Python fills these caches and native code reads them, so outside an overlay they have to be real folders.
_COMPILER_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR")


def enter(command: list[str]) -> NoReturn:
    layout = Layout.from_environment()
    temp, home = os.path.dirname(layout.scratch), os.path.realpath(os.path.expanduser("~"))
    is_confined = False
    if sys.platform == "linux":
        named = [word.rpartition("=")[2] for word in command[1:]]
        places = [os.getcwd(), home, *filter(None, map(_folder_of, named))]
        if layout.use_mounts and (mounted := kernel.mount_overlays(layout, places, temp)):
            layout, is_confined = mounted, True
        is_confined |= layout.use_landlock and kernel.forbid_other_writes(layout)
    if not is_confined and os.isatty(2):
        print(
            "This system cannot confine a process, so your files are safe from Python's writes, "
            "but not from other programs that the script starts.",
            file=sys.stderr,
            flush=True,
        )
    if not layout.overlays(temp):
        _move_temp(layout, temp)
    if not (layout.overlays(temp) and layout.overlays(home)):
        os.environ.update({name: f"{layout.scratch}/{name.lower()}" for name in _COMPILER_CACHES})
        os.environ["HF_HUB_DISABLE_XET"] = "1"  # The Hub then downloads with Python's file calls.
    os.environ.update(layout.variables(os.environ) | trackers.variables(layout))
    for name in ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"):  # They name what only the real server has.
        os.environ.pop(name, None)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"The command {command[0]} could not be started ({error.strerror}).", file=sys.stderr)
        sys.exit(127)


def _folder_of(word: str) -> str | None:
    """The nearest existing folder, if the word looks like a path."""
    if "/" not in word and not os.path.exists(word):
        return None
    path = os.path.realpath(word)
    while not os.path.isdir(path):
        path = os.path.dirname(path)
    return path


def _move_temp(layout: Layout, temp: str) -> None:
    """Gives native code a folder for its sockets and temporary files, in which Python still finds the old ones.

    It is reached through a link, because a socket's path must be short.
    """
    view = View(layout)
    os.environ["TMPDIR"] = link = f"{layout.scratch}/tmp"
    os.symlink(view.copy_up(view.find(temp)), link)
