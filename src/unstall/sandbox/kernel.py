"""What Linux lets an ordinary user do to keep any program from writing: private mounts, and Landlock."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import stat
import struct
from collections.abc import Callable

from .layout import SHARED_MEMORY, SYSTEM_FOLDERS, Layout, is_within

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_RDONLY, _MS_REMOUNT, _MS_BIND, _MS_REC, _MS_SLAVE = 0x1, 0x20, 0x1000, 0x4000, 0x80000
_KEPT_MOUNT_FLAGS = {"nosuid": 0x2, "nodev": 0x4, "noexec": 0x8}
_PR_SET_NO_NEW_PRIVS = 38
_LANDLOCK_CREATE_RULESET, _LANDLOCK_ADD_RULE, _LANDLOCK_RESTRICT_SELF = 444, 445, 446
_LANDLOCK_ASK_VERSION = _LANDLOCK_PATH_BENEATH = 1
# By the version that brought them: writing, removing and making files; moving between folders; truncating.
_LANDLOCK_RIGHTS = {1: 0x1FF2, 2: 0x2000, 3: 0x4000}

_libc = ctypes.CDLL(None, use_errno=True)


def mount_overlays(layout: Layout, places: list[str], temp: str) -> Layout | None:
    """Lays overlays over `places` and `temp`, and makes other mounts read-only. None if mounts are not allowed."""
    mounts = _mounts()
    is_admin = _succeeds_in_a_fork(_enter_mount_namespace)
    if not mounts or not (is_admin or _succeeds_in_a_fork(_enter_user_namespace)):
        return None
    # The root of a rootless container may mount, but has an ordinary user's limits.
    is_root = is_admin and _table("/proc/self/uid_map", -1) in ([], [["0", "0", "4294967295"]])
    tops = {_top(place, mounts, is_root) for place in places if _can_overlay(place, mounts, is_root)}
    if _can_overlay(temp, mounts, any_owner=True):
        tops.add(_top(temp, mounts, is_root))
    tops = {top for top in tops if not any(is_within(top, folder) for folder in layout.writable)}
    (_enter_mount_namespace if is_admin else _enter_user_namespace)()

    # An overlay hides the servers behind its sockets, such as CUDA's MPS.
    sockets = [path for path in _sockets() if any(is_within(path, top) for top in tops)]
    kept = [layout.scratch, *layout.writable]
    originals = {}
    for path in {*tops, *kept, *sockets}:
        with contextlib.suppress(OSError):
            originals[path] = f"/proc/self/fd/{os.open(path, os.O_PATH)}"
    overlaid, here = [], os.getcwd()
    for number, top in enumerate(sorted(tops)):
        with contextlib.suppress(OSError):  # Not every file system can be a layer.
            _overlay(top, originals[top], f"{originals[layout.scratch]}/overlay{number}", is_root)
            overlaid.append(top)
    for path in sorted(kept):
        _mount(originals[path], path, _MS_BIND | _MS_REC)
    for path in sockets:
        with contextlib.suppress(OSError, KeyError):
            _mount(originals[path], path, _MS_BIND)
    for point, flags in mounts.items():
        if not any(is_within(point, folder) for folder in (*SYSTEM_FOLDERS, *kept, *overlaid)):
            with contextlib.suppress(OSError):  # What we cannot reach, the command cannot either.
                _mount("", point, _MS_REMOUNT | _MS_BIND | _MS_RDONLY | flags)
    os.chdir(here)  # We were still in the folder beneath the overlay.
    return layout._replace(overlaid=tuple(overlaid), in_user_namespace=not is_root)


def forbid_other_writes(layout: Layout) -> bool:
    """Has Landlock refuse every write that would not be thrown away or is not meant to stay. False if it is absent."""
    try:
        version = _syscall(_LANDLOCK_CREATE_RULESET, None, 0, _LANDLOCK_ASK_VERSION)
        rights = sum(bits for since, bits in _LANDLOCK_RIGHTS.items() if since <= version)
        ruleset = _syscall(_LANDLOCK_CREATE_RULESET, struct.pack("=Q", rights), 8, 0)
        for folder in filter(os.path.isdir, (*SYSTEM_FOLDERS, layout.scratch, *layout.writable, *layout.overlaid)):
            rule = struct.pack("=Qi", rights, os.open(folder, os.O_PATH))
            _syscall(_LANDLOCK_ADD_RULE, ruleset, _LANDLOCK_PATH_BENEATH, rule, 0)
        _check(_libc.prctl(*map(ctypes.c_ulong, (_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))))
        _syscall(_LANDLOCK_RESTRICT_SELF, ruleset, 0)
    except OSError:
        return False
    return True


def _can_overlay(folder: str, mounts: dict[str, int], any_owner: bool) -> bool:
    """An overlay would hide the mounts inside its folder, and in a user namespace it can copy only our own files."""
    is_system = any(is_within(folder, each) for each in SYSTEM_FOLDERS) and not folder.startswith(f"{SHARED_MEMORY}/")
    if is_system or not os.path.isdir(folder) or any(is_within(point, folder) and point != folder for point in mounts):
        return False
    status = os.stat(folder)
    return any_owner or (status.st_uid, status.st_gid) == (os.geteuid(), os.getegid())


def _top(folder: str, mounts: dict[str, int], any_owner: bool) -> str:
    while folder != "/" and _can_overlay(os.path.dirname(folder), mounts, any_owner):
        folder = os.path.dirname(folder)
    return folder


def _overlay(folder: str, lower: str, layers: str, is_root: bool) -> None:
    for name in ("upper", "work"):
        os.makedirs(f"{layers}/{name}")
    status = os.stat(lower)
    os.chmod(f"{layers}/upper", stat.S_IMODE(status.st_mode))
    # `volatile` spares each fsync, and the unmount, a flush of the whole disk.
    options = f"lowerdir={lower},upperdir={layers}/upper,workdir={layers}/work,volatile,index=off"
    _mount("overlay", folder, 0, "overlay", f"{options},{'redirect_dir=on' if is_root else 'userxattr'}")


def _enter_mount_namespace() -> None:
    _check(_libc.unshare(_CLONE_NEWNS))
    _mount("", "/", _MS_REC | _MS_SLAVE)


def _enter_user_namespace() -> None:
    user, group = os.geteuid(), os.getegid()
    _check(_libc.unshare(_CLONE_NEWUSER))
    for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)
    _enter_mount_namespace()


def _succeeds_in_a_fork(action: Callable[[], None]) -> bool:
    """A namespace cannot be left, and some systems let one be made but allow nothing in it."""
    pid = os.fork()
    if pid == 0:
        try:
            action()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


def _mounts() -> dict[str, int]:
    """Each mount point, with the flags that a remount has to repeat."""
    found = {}
    for fields in _table("/proc/self/mountinfo", -1):
        point = re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), fields[4])
        found[point] = sum(_KEPT_MOUNT_FLAGS.get(option, 0) for option in fields[5].split(","))
    return found


def _sockets() -> set[str]:
    paths = {fields[7] for fields in _table("/proc/net/unix", 7) if fields[7:] and fields[7].startswith("/")}
    found = set()
    for path in map(os.path.realpath, paths):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.stat(path).st_mode):
                found.add(path)
    return found


def _table(path: str, splits: int) -> list[list[str]]:
    try:
        with open(path, "rb") as file:
            return [[*map(os.fsdecode, line.rstrip(b"\n").split(None, splits))] for line in file]
    except OSError:
        return []


def _mount(source: str, target: str, flags: int, kind: str = "", options: str = "") -> None:
    _check(_libc.mount(*map(os.fsencode, (source, target, kind)), ctypes.c_ulong(flags), options.encode() or None))


def _syscall(*arguments: int | bytes | None) -> int:
    return _check(_libc.syscall(*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)))


def _check(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
