"""Records this process with no launcher, for `unstall.record` and for UNSTALL=1. It loads neither numpy nor torch."""

from __future__ import annotations

import atexit
import contextlib
import os
import shlex
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from unstall.capture.hooking.guard import say
from unstall.capture.hooks.process.monitor import monitoring
from unstall.capture.install import install, install_from_environment, recording
from unstall.capture.options import RUN_VARIABLE, Options
from unstall.masking import mask_message
from unstall.store import folders
from unstall.store.format import SUFFIX

SWITCH, LAYERS_SWITCH, MEMORY_SWITCH = "UNSTALL", "UNSTALL_LAYERS", "UNSTALL_MEMORY"


def is_set(switch: str) -> bool:
    return os.environ.get(switch, "").lower() in ("1", "true", "yes", "on")


@contextlib.contextmanager
def monitored_recording(options: Options) -> Iterator[None]:
    with monitoring(options, os.getpid()), recording(options):
        yield


def start_from_environment() -> None:
    """Called by `import unstall`, which must not fail because of it."""
    if os.environ.get(RUN_VARIABLE):
        with contextlib.suppress(Exception):  # the bootstrap tries too, as torch is imported, and says what failed
            install_from_environment()
    elif is_set(SWITCH) and not _is_our_own_program():
        try:
            _record_until_exit()
        except folders.Unwritable as error:
            say(f"{SWITCH} is set, but nothing is recorded. {error.cause}.")
        except Exception as error:  # noqa: BLE001
            say(f"{SWITCH} is set, but nothing is recorded ({type(error).__name__}: {mask_message(str(error))})")


def _record_until_exit() -> None:
    job = _job_of_ranks()
    folder = (folders.claim(None) if job is None else folders.join(job)).absolute()
    stack, pid = contextlib.ExitStack(), os.getpid()
    options = Options(str(folder), layers=is_set(LAYERS_SWITCH), memory=is_set(MEMORY_SWITCH))
    is_first = job is None or os.environ.get("LOCAL_RANK", "0") == "0"
    if is_first:
        stack.enter_context(monitoring(options, os.getpid()))
    os.environ.update(options.variables(os.environ))
    recorder = install(options)

    def finish() -> None:
        if os.getpid() != pid:
            return
        recorder.close()
        stack.close()
        if job is None and len(list(folder.glob(f"*{SUFFIX}"))) <= 1 and not recorder.session.is_open:
            shutil.rmtree(folder, ignore_errors=True)  # or it would pass for the latest run
        elif is_first:
            say(f"recorded; see why it waited with: unstall report {shlex.quote(str(folder))}")

    atexit.register(finish)


def _job_of_ranks() -> str | None:
    """A name that all the ranks started by one torchrun agent arrive at."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    try:
        started = Path(f"/proc/{os.getppid()}/stat").read_text().rpartition(") ")[2].split()[19]
    except (OSError, IndexError):
        return None
    return f"torchrun-{os.getppid()}-{started}"


def _is_our_own_program() -> bool:
    """The switch may be exported in the shell where `unstall report` is then run."""
    words = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    return bool(words) and os.path.basename(words[-1]).removeprefix("-m").partition(".")[0] == "unstall"
