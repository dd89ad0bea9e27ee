"""The files as a script in the sandbox sees them: the real ones (lower), under what it wrote itself (upper).

Removing or renaming a lower file only adds a line to a journal, which every process of the job replays.
"""

from __future__ import annotations

import contextlib
import enum
import errno
import json
import os
import stat
import threading
from types import SimpleNamespace
from typing import Any, NamedTuple

from .layout import SHARED_MEMORY, SYSTEM_FOLDERS, Layout

# The functions as they were before `file_calls` replaced them.
real_os: Any = SimpleNamespace(**vars(os))
_real_open = open

_MOST_LINKS = 40
_MOST_CACHED = 100_000
_COPY_BYTES = 1 << 20


class Policy(enum.Enum):
    """What becomes of a write."""

    REDIRECTED = enum.auto()  # by us
    OVERLAID = enum.auto()  # The kernel redirects it.
    WRITABLE = enum.auto()


class Node:
    """A path at or under which something was removed or renamed."""

    def __init__(self, lower: str | None) -> None:
        self.lower = lower
        self.children: dict[str, Node] = {}

    def child(self, name: str) -> Node:
        return self.children.setdefault(name, Node(None if self.lower is None else f"{self.lower}/{name}"))


class Entry(NamedTuple):
    """A path that may or may not exist. The root's is empty."""

    path: str  # as the script knows it, with no link in it
    lower: str | None  # elsewhere after a rename, and None after a removal
    node: Node | None
    policy: Policy


class View:
    def __init__(self, layout: Layout) -> None:
        self.upper, self._journal, self._scratch = layout.upper, layout.journal, layout.scratch
        self._policies = {
            **dict.fromkeys(SYSTEM_FOLDERS, Policy.WRITABLE),
            SHARED_MEMORY: Policy.REDIRECTED,
            **dict.fromkeys(layout.overlaid, Policy.OVERLAID),
            **dict.fromkeys([layout.scratch, *layout.writable], Policy.WRITABLE),
        }
        # An overlay in a user namespace cannot copy a file of another user or group.
        self._only_owner = (os.geteuid(), os.getegid()) if layout.in_user_namespace else None
        self._root = Entry("", "", Node(""), Policy.REDIRECTED)
        self._replayed = 0
        self._folders: dict[str, Entry] = {}
        self.renamed: dict[str, str] = {}  # from the lower path
        self._reset_lock()
        os.register_at_fork(after_in_child=self._reset_lock)

    def has_changes(self) -> bool:
        """Until it has, reads need no look-up."""
        if real_os.stat(self._journal).st_size > self._replayed:
            with self._lock, _real_open(self._journal, "rb") as file:
                file.seek(self._replayed)
                for line in file:
                    if line.endswith(b"\n"):
                        self._replay(*json.loads(line))
                        self._replayed += len(line)
                self._folders = {}
        return self._replayed > 0

    def find(self, path: str, follow: bool = True) -> Entry:
        """Looks an absolute path up from the root. Writes use this, as native code may have changed a link."""
        self.has_changes()
        names, trail, links = path.split("/")[::-1], [self._root], 0
        while names:
            name = names.pop()
            if name in ("", ".", ".."):
                del trail[max(1, len(trail) - (name == "..")) :]
                continue
            entry, link = self._child(trail[-1], name)
            if entry.path == "/proc":  # Its links are not paths.
                path = "/".join([entry.path, *reversed(names)])
                return Entry(path, path, None, Policy.WRITABLE)
            if entry.path == self.upper:  # A path that we gave out stands for the script's own.
                del trail[1:]
            elif link is not None and (follow or names):
                if (links := links + 1) > _MOST_LINKS:
                    raise failure(errno.ELOOP, path)
                del trail[1 if link.startswith("/") else len(trail) :]
                names += link.split("/")[::-1]
            else:
                trail.append(entry)
        return trail[-1]

    def find_to_read(self, path: str, follow: bool = True) -> Entry:
        """As `find` but with the folder cached, since a dataset opens many files. Call `has_changes` first."""
        folder, _, name = path.rpartition("/")
        folders = self._folders
        if folder not in folders:
            if len(folders) > _MOST_CACHED:
                folders.clear()
            folders[folder] = self.find(folder)
        entry, link = self._child(folders.get(folder) or self.find(folder), name)
        return self.find(path, follow) if name in ("", ".", "..") or (follow and link is not None) else entry

    def real(self, entry: Entry) -> str:
        """Where it is read from."""
        upper = self.upper + entry.path
        return upper if entry.lower is None or _exists(upper) else entry.lower or "/"

    def real_for_native_code(self, entry: Entry) -> str:
        """Of a folder that has both halves, native code is shown the lower one."""
        if entry.lower is not None and _is_folder(entry.lower or "/"):
            self.remember(entry)
            return entry.lower or "/"
        # A renamed file's lower path would count as removed, if it came back to Python.
        return self.copy_up(entry) if entry.lower != entry.path and self.status(entry) else self.real(entry)

    def remember(self, entry: Entry) -> None:
        """Call it for what the kernel may name later: an open file, or the working folder."""
        if entry.lower is not None and (entry.lower != entry.path or entry.lower in self.renamed):
            self.renamed[entry.lower] = entry.path

    def known_as(self, real: str) -> str:
        if real.startswith(f"{self.upper}/") or real == self.upper:
            return real[len(self.upper) :] or "/"
        return self.renamed.get(real, real)

    def status(self, entry: Entry) -> os.stat_result | None:
        return _status(self.real(entry))

    def is_untouched(self, entry: Entry) -> bool:
        return entry.node is None and entry.lower == entry.path and not _exists(self.upper + entry.path)

    def is_direct(self, entry: Entry) -> bool:
        """Whether the kernel alone can be left to change it."""
        return entry.policy is Policy.WRITABLE or (entry.policy is Policy.OVERLAID and self.is_untouched(entry))

    def names(self, entry: Entry) -> list[str]:
        real = self.real(entry)
        names = dict.fromkeys(real_os.listdir(real))
        if entry.lower is not None and real != entry.lower and _is_folder(entry.lower or "/"):
            names = dict.fromkeys(real_os.listdir(entry.lower or "/")) | names
        for name in list(entry.node.children if entry.node else ()):
            names[name] = None
            if self.status(self._child(entry, name)[0]) is None:
                del names[name]
        return list(names)

    def copy_up(self, entry: Entry, contents: bool = True) -> str:
        """Where it can be written or created."""
        if entry.policy is not Policy.REDIRECTED:
            return entry.path
        upper, status = self.upper + entry.path, self.status(entry)
        if _exists(upper):
            return upper
        self._make_parents(entry.path)
        with contextlib.suppress(FileExistsError):  # Another process was quicker.
            if status is None:
                pass
            elif stat.S_ISDIR(status.st_mode):
                self._mirror(upper, status)
            elif stat.S_ISLNK(status.st_mode):
                real_os.symlink(real_os.readlink(entry.lower), upper)
            elif stat.S_ISREG(status.st_mode):
                self._copy(str(entry.lower) if contents else os.devnull, upper, status)
            else:
                return str(entry.lower)  # A pipe or a device holds nothing to lose.
        return upper

    def create(self, entry: Entry) -> str:
        """Where something new can be made."""
        if self.status(entry) is not None:
            raise failure(errno.EEXIST, entry.path)
        return self.copy_up(entry)

    def remove(self, entry: Entry, is_folder: bool) -> None:
        self._check_removable(entry, is_folder)
        self._make_parents(entry.path)
        self._drop_upper(entry)
        self.record(entry.path)

    def rename(self, old: Entry, new: Entry) -> None:
        status = self.status(old)
        if status is None:
            raise failure(errno.ENOENT, old.path)
        if old.path == new.path:
            return
        if new.path.startswith(f"{old.path}/"):
            raise failure(errno.EINVAL, old.path)
        if self.status(new) is not None:
            self._check_removable(new, stat.S_ISDIR(status.st_mode))
        self._make_parents(new.path)
        if _exists(self.upper + old.path):
            real_os.replace(self.upper + old.path, self.upper + new.path)
        else:
            self._drop_upper(new)
        self.record(old.path, new.path)

    def record(self, *paths: str) -> None:
        """One path was removed, or the first became the second. With none, processes only drop their caches."""
        with _real_open(self._journal, "ab", buffering=0) as file:
            file.write(json.dumps(paths).encode() + b"\n")

    def _replay(self, old: str | None = None, new: str | None = None) -> None:
        if old is not None:
            moved = self._replace_node(old, Node(None))
            if new is not None:
                self._replace_node(new, moved)

    def _replace_node(self, path: str, node: Node) -> Node:
        _, *folders, name = path.split("/")
        parent = self._root.node
        assert parent is not None
        for folder in folders:
            parent = parent.child(folder)
        replaced, parent.children[name] = parent.child(name), node
        return replaced

    def _child(self, parent: Entry, name: str) -> tuple[Entry, str | None]:
        """With the target, if it is a link."""
        path, node = f"{parent.path}/{name}", parent.node and parent.node.children.get(name)
        lower = node.lower if node else None if parent.lower is None else f"{parent.lower}/{name}"
        entry = Entry(
            path, lower, node, self._policies.get(path, parent.policy if lower == path else Policy.REDIRECTED)
        )
        real = self.real(entry)
        status = _status(real)
        if status is None:
            return entry, None
        if entry.policy is Policy.OVERLAID and self._only_owner and path not in self._policies:
            in_overlay = status if real == path else _status(path)
            if in_overlay is None or (in_overlay.st_uid, in_overlay.st_gid) != self._only_owner:
                entry = entry._replace(policy=Policy.REDIRECTED)
        return entry, real_os.readlink(real) if stat.S_ISLNK(status.st_mode) else None

    def _make_parents(self, path: str) -> None:
        folder = path.rpartition("/")[0]
        if not _is_folder(self.upper + folder):
            status = self.status(self.find(folder))
            if status is None or not stat.S_ISDIR(status.st_mode):
                raise failure(errno.ENOENT if status is None else errno.ENOTDIR, path)
            self._make_parents(folder)
            self._mirror(self.upper + folder, status)
        elif not self._replayed:
            self.record()

    def _mirror(self, upper: str, status: os.stat_result) -> None:
        with contextlib.suppress(FileExistsError):
            real_os.mkdir(upper)
            real_os.chmod(upper, stat.S_IMODE(status.st_mode) | stat.S_IRWXU)

    def _copy(self, lower: str, upper: str, status: os.stat_result) -> None:
        partial = f"{self._scratch}/copy-{os.getpid()}-{threading.get_ident()}"
        try:
            with _real_open(partial, "wb") as copy, _real_open(lower, "rb") as original:
                while chunk := original.read(_COPY_BYTES):
                    copy.write(chunk)
            real_os.chmod(partial, stat.S_IMODE(status.st_mode))
            real_os.utime(partial, ns=(status.st_atime_ns, status.st_mtime_ns))
            real_os.link(partial, upper)
        finally:
            real_os.unlink(partial)

    def _check_removable(self, entry: Entry, as_folder: bool) -> None:
        status = self.status(entry)
        if status is None:
            raise failure(errno.ENOENT, entry.path)
        if stat.S_ISDIR(status.st_mode) != as_folder:
            raise failure(errno.ENOTDIR if as_folder else errno.EISDIR, entry.path)
        if as_folder and self.names(entry):
            raise failure(errno.ENOTEMPTY, entry.path)

    def _drop_upper(self, entry: Entry) -> None:
        upper = self.upper + entry.path
        with contextlib.suppress(FileNotFoundError):
            (real_os.rmdir if _is_folder(upper) else real_os.unlink)(upper)

    def _reset_lock(self) -> None:
        self._lock = threading.RLock()


def failure(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


def _exists(path: str) -> bool:
    return bool(real_os.access(path, os.F_OK, follow_symlinks=False))


def _status(path: str) -> os.stat_result | None:
    try:
        return real_os.lstat(path)  # type: ignore[no-any-return]
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None


def _is_folder(path: str) -> bool:
    status = _status(path)
    return status is not None and stat.S_ISDIR(status.st_mode)
