"""The launcher's side of `--steps` and `--for`: once every rank has stopped, it ends the job from the outside in."""

from __future__ import annotations

import contextlib
import os
import subprocess
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import psutil

from unstall.capture.hooking.guard import say
from unstall.capture.options import STOP_SIGNAL, Options
from unstall.capture.stopping.work import TASK_QUIET_S, Patience, Pending, bytes_moved
from unstall.store import folders, stops

POLL_S = 0.02
RELAY_S = 0.3  # for a driver to pass on the ranks' last output
FLUSH_S = 1.0
FAILURE_S = 10.0  # for torchrun or its like to report that a rank has failed
LAST_INPUT_S = 3.0  # for a program whose pipe from the job has just closed
TERMINATE_S = 5.0
_CLEANERS = ("torch_shm_manager", "multiprocessing.resource_tracker")
_SHELLS = frozenset({"sh", "bash", "dash", "zsh", "ksh", "fish"})


class Stopper:
    def __init__(self, job: subprocess.Popen[bytes], options: Options) -> None:
        self.ended: list[str] = []
        self._job, self._options = job, options
        self._ranks: list[stops.Rank] = []  # on every host
        self._stragglers = stops.Stragglers(TASK_QUIET_S)
        self._patience: Patience | None = None
        self._failed_at: float | None = None

    def is_due(self) -> bool:
        if not os.path.exists(os.path.join(self._options.folder, folders.STOP)):
            return False
        self._ranks = stops.read_ranks(self._options.folder)
        if not self._own(stops.FINISHING, stops.STOPPED):
            self._patience = self._failed_at = None
            return False
        self._patience = self._patience or Patience()
        if self._stragglers.are_awaited(self._ranks):
            return False
        if self._lost_ranks():
            self._failed_at = self._failed_at or time.monotonic()
        return self._failed_at is None or time.monotonic() > self._failed_at + FAILURE_S

    def end_job(self, is_interrupted: Callable[[], bool]) -> int:
        """Returns the job's exit code."""
        code = next(filter(None, (_unreported_code(each.pid) for each in self._lost_ranks())), 0)
        members = _with_descendants(_processes([self._job.pid]))
        pids = self._own_pids(stops.STOPPED)
        stopped = [each for each in members if each.pid in pids]
        late = [each for each in members if each.pid in self._own_pids(stops.RUNNING, stops.FINISHING)]
        outer = [each for each in _parents_of(stopped + late, members) if each not in stopped + late]
        own = self._own(stops.STOPPED)
        idle = [each for each in members if any(each.pid in rank.idle for rank in own)]
        self.ended += [*map(_name, outer + late), *(name for rank in own for name in rank.ended)]
        time.sleep(RELAY_S if outer else 0)
        for process in outer + late:
            if _ask_to_halt(process):
                _wait_for([process], FLUSH_S)  # one that is in os.system() handles the signal only once that returns
        _signal(stopped + late, psutil.Process.kill)
        for process in idle:
            _ask_to_halt(process)
        _wait_for(stopped + late + outer + idle, TASK_QUIET_S)
        self._let_finish(members, {pid for rank in own for pid in rank.tasks}, is_interrupted)
        self._job.wait()
        self.ended = list(dict.fromkeys(self.ended))
        return code

    def release(self) -> None:
        """Kill the ranks that wait for us, which a job that ended by itself may have left."""
        if self._patience is not None:
            self._ranks = stops.read_ranks(self._options.folder)
            waiting = (each.pid for each in self._own(stops.STOPPED) if each.awaits_launcher)
            _signal(_processes(waiting), psutil.Process.kill)

    def _own(self, *states: str) -> list[stops.Rank]:
        launcher = self._options.launcher
        return [each for each in self._ranks if each.launcher == launcher and each.state in states and each.is_alive]

    def _own_pids(self, *states: str) -> set[int]:
        host = (self._options.launcher or "").rpartition(":")[0]
        return {each.pid for each in self._own(*states) if each.host == host}

    def _lost_ranks(self) -> list[stops.Rank]:
        """Ranks that ended short of the limit, beside those that reached it."""
        since = min((each.create_time() for each in _processes(self._own_pids(stops.STOPPED))), default=0)
        ranks = (each for each in self._ranks if each.has_other_ranks and each.launcher == self._options.launcher)
        return [each for each in ranks if each.state != stops.STOPPED and each.written_at > since and not each.is_alive]

    def _let_finish(self, members: list[psutil.Process], tasks: set[int], is_interrupted: Callable[[], bool]) -> None:
        patience, started, has_said = self._patience or Patience(), time.monotonic(), False
        cleaners = list(filter(_is_cleaner, members))
        while members := [each for each in _with_descendants(members) if each not in cleaners]:
            pending = [Pending(_name(p), p.pid in tasks, bytes_moved(p.pid, p.pid in tasks)) for p in members]
            has_had_time = time.monotonic() > started + LAST_INPUT_S
            if is_interrupted() or (not patience.lasts(pending) and has_had_time):
                self.ended += [each.name for each in pending]
                _signal(members, psutil.Process.terminate)
                _wait_for(members, TERMINATE_S)
                _signal(members, psutil.Process.kill)
                break
            if has_had_time and not has_said:
                say(f"waiting for these to finish (Ctrl-C ends them): {', '.join(each.name for each in pending)}")
                has_said = True
            self.release()  # a rank that started late
            time.sleep(5 * POLL_S)
        _wait_for(cleaners, TERMINATE_S)


def _parents_of(ranks: list[psutil.Process], members: list[psutil.Process]) -> list[psutil.Process]:
    """What would go on if the ranks exited, the outermost first."""
    parents = set()
    for rank in ranks:
        with contextlib.suppress(psutil.Error):
            parents.update(rank.parents())
    if not ranks:  # they are out of reach, behind srun or its like, which must stay to pass on their output
        parents = {each for each in members if _program(each) in _SHELLS or _program(each).startswith("python")}
    return sorted((each for each in members if each in parents), key=members.index)


def _ask_to_halt(process: psutil.Process) -> bool:
    """A Python that loaded our sitecustomize flushes its files and exits. Anything else is killed."""
    with contextlib.suppress(OSError, psutil.Error, IndexError):
        caught = int(Path(f"/proc/{process.pid}/status").read_text().partition("SigCgt:")[2].split()[0], 16)
        if STOP_SIGNAL and caught >> (STOP_SIGNAL - 1) & 1 and _program(process).startswith("python"):
            process.send_signal(STOP_SIGNAL)
            return True
    _signal([process], psutil.Process.kill)
    return False


def _is_cleaner(process: psutil.Process) -> bool:
    """These remove the job's shared memory once it has gone, and then exit."""
    with contextlib.suppress(psutil.Error):
        return any(cleaner in word for word in process.cmdline() for cleaner in _CLEANERS)
    return False


def _unreported_code(pid: int) -> int:
    """The exit code of a process whose parent has not asked for it yet."""
    with contextlib.suppress(OSError, ValueError, IndexError):
        return os.waitstatus_to_exitcode(int(Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[49]))
    return 0


def _name(process: psutil.Process) -> str:
    """The program and its script or module. Other arguments may hold secrets."""
    with contextlib.suppress(psutil.Error, IndexError):
        words = process.cmdline()
        scripts = [word for word in words[1:3] if words[1] == "-m" or word.endswith((".py", ".sh"))]
        return " ".join([process.name(), *(os.path.basename(word) for word in scripts if " " not in word)])
    return f"process {process.pid}"


def _program(process: psutil.Process) -> str:
    with contextlib.suppress(psutil.Error):
        return os.path.basename(process.exe()).lower()
    return ""


def _processes(pids: Iterable[int]) -> list[psutil.Process]:
    found = []
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            found.append(psutil.Process(pid))
    return found


def _with_descendants(processes: list[psutil.Process]) -> list[psutil.Process]:
    """Those that are alive, each before its children."""
    found: dict[psutil.Process, None] = {}
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if process not in found:
                found.update(dict.fromkeys([process, *process.children(recursive=True)]))
    return list(filter(_is_alive, found))


def _signal(processes: Iterable[psutil.Process], send: Callable[[psutil.Process], None]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            send(process)


def _wait_for(processes: list[psutil.Process], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while any(map(_is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(POLL_S)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
