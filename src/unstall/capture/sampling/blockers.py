"""What a blocked thread is waiting for, from the system call that it is in. Nothing here touches the file itself."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import re
import struct

from unstall.capture.sampling.threads import ThreadHandle
from unstall.timeline.facts import Blocker

_NUMBERS = {
    "x86_64": {
        "descriptor": (0, 1, 3, 5, 17, 19, 42, 44, 45, 47, 217, 295),
        "path": (2, 4, 6),
        "path_at": (257, 262, 332),
        "poll": (7, 271),
        "events": (232, 281),
        "select": (23, 270),
        "sleep": (35, 230),
        "process": (61, 247),
        "lock": (73, 202),
    },
    "aarch64": {
        "descriptor": (57, 61, 63, 64, 65, 67, 69, 80, 203, 206, 207, 212),
        "path_at": (56, 79, 291),
        "poll": (73,),
        "events": (22,),
        "select": (72,),
        "sleep": (101, 115),
        "process": (95, 260),
        "lock": (32, 98),
    },
}
_CALLS = {number: call for call, numbers in _NUMBERS.get(platform.machine(), {}).items() for number in numbers}
_READS = {"x86_64": (b"0", b"19"), "aarch64": (b"63", b"65")}.get(platform.machine(), ())
_NETWORK_TYPES = ("nfs", "cifs", "smb", "lustre", "gpfs", "ceph", "beegfs", "9p", "virtiofs", "weka", "panfs", "afs")
_PAGE_FAULT = -1
_MAX_PATH = 512
STORAGE_KINDS = frozenset({"disk", "network", "fuse", "socket"})


def blocker_of(thread: ThreadHandle) -> Blocker | None:
    words = thread.system_call()
    if len(words) < 3:
        return None
    if int(words[0]) == _PAGE_FAULT:
        return Blocker("mapped")
    call, first, second = _CALLS.get(int(words[0])), int(words[1], 16), int(words[2], 16)
    with contextlib.suppress(OSError, OverflowError, struct.error):  # the call may be over, and its arguments gone
        if call == "descriptor":
            return _at_descriptor(first)
        if call == "poll" and second:
            return _at_descriptor(struct.unpack("i", _peek(first, 4))[0])
        if call in ("path", "path_at"):
            path = os.fsdecode(_peek(first if call == "path" else second, _MAX_PATH).partition(b"\0")[0])
            return on_mount(os.path.abspath(path), _mounts()) if path else _at_descriptor(first)
        if call in ("events", "select", "poll"):
            return Blocker("socket" if call != "poll" and first else "sleep")
        return Blocker(call) if call else None
    return None


def is_in_read(thread: ThreadHandle) -> bool:
    return next(iter(thread.system_call()), None) in _READS


def on_mount(path: str, mounts: list[tuple[str, str]]) -> Blocker:
    """`mounts` holds each mount's folder and type, the deepest first."""
    folder, kind = next((each for each in mounts if (path + "/").startswith(each[0].rstrip("/") + "/")), ("", ""))
    is_fuse = kind.startswith("fuse") and kind != "fuseblk"
    return Blocker(
        "fuse" if is_fuse else "network" if kind.startswith(_NETWORK_TYPES) else "disk", f"{folder} ({kind})"
    )


def parse_mounts(mountinfo: str) -> list[tuple[str, str]]:
    mounts = {}
    for line in mountinfo.splitlines():
        folder = re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), line.split()[4])
        mounts[folder] = line.partition(" - ")[2].split()[0]
    return sorted(mounts.items(), key=lambda mount: -len(mount[0]))


@functools.cache
def _mounts() -> list[tuple[str, str]]:
    with open("/proc/self/mountinfo", errors="replace") as file:
        return parse_mounts(file.read())


def _at_descriptor(descriptor: int) -> Blocker | None:
    target = os.readlink(f"/proc/self/fd/{descriptor}")
    if target.startswith("/"):
        return on_mount(target, _mounts())
    kind = target.partition(":")[0]
    return Blocker(kind) if kind in ("socket", "pipe") else None


def _peek(address: int, length: int) -> bytes:
    """Through the kernel, so that a stale address is an error and not a crash."""
    with open("/proc/self/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), length, address)
