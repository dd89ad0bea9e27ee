"""Python's own file calls, on the view. pathlib, shutil, tempfile, mmap and imports are all built on these."""

from __future__ import annotations

import builtins
import errno
import fcntl
import io
import os
import stat
import sys
from collections.abc import Callable, Iterator
from typing import Any

from .hooks import Around, Builtin
from .view import Entry, Policy, View, failure, real_os

Call = Callable[..., Any]

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_EXCLUSIVE = os.O_CREAT | os.O_EXCL
_LONGEST_PATH = 1024


class FileCalls:
    def __init__(self, view: View) -> None:
        self.view = view

    def install(self) -> None:
        arounds: dict[str, Around] = {
            **dict.fromkeys(("stat", "statvfs", "getxattr", "listxattr", "pathconf"), self._inspect),
            **dict.fromkeys(("lstat", "readlink"), self._inspect_link),
            **dict.fromkeys(("chmod", "chown", "utime", "truncate", "setxattr", "removexattr", "chflags"), self._alter),
            **dict.fromkeys(("lchmod", "lchown", "lchflags"), self._alter_link),
            **dict.fromkeys(("fchmod", "fchown"), self._alter_open_file),
            **dict.fromkeys(("mkdir", "mkfifo", "mknod"), self._make),
            **dict.fromkeys(("remove", "unlink", "rmdir"), self._remove),
            **dict.fromkeys(("rename", "replace"), self._rename),
            **dict.fromkeys(("getcwd", "getcwdb"), self._getcwd),
            **{
                name: getattr(self, f"_{name}") for name in ("access", "chdir", "link", "symlink", "listdir", "scandir")
            },
            "open": lambda _, *args, **kwargs: self._open_descriptor(*args, **kwargs),
        }
        originals = {getattr(os, name): around for name, around in arounds.items() if hasattr(os, name)}
        originals |= {builtins.open: self._open, io.open_code: self._inspect}
        hooks = {id(original): Builtin(original, around) for original, around in originals.items()}
        for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
            able.update([hooks[id(each)] for each in able if id(each) in hooks])
        # Modules that are loaded already hold the originals, as does a class of Python 3.10's pathlib.
        holders = [module for name, module in sys.modules.items() if not name.startswith("_unstall")]
        for holder in [*holders, getattr(sys.modules.get("pathlib"), "_NormalAccessor", None)]:
            for name, value in list(getattr(holder, "__dict__", {}).items()):
                if id(value) in hooks:
                    setattr(holder, name, hooks[id(value)])
        io.FileIO = _file_io(self._opener)  # type: ignore[misc, assignment]

    def to_read(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> Any:
        """The path itself, unless the file is elsewhere."""
        if isinstance(path, int) or not self.view.has_changes() or not os.fspath(path):
            return path
        absolute = self._absolute(path, dir_fd)
        entry = self.view.find_to_read(absolute, follow)
        real = self.view.real(entry)
        self.view.remember(entry)
        if real == absolute:
            return path
        return os.fsencode(real) if isinstance(os.fspath(path), bytes) else real

    def find(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> Entry:
        return self.view.find(self._absolute(path, dir_fd), follow)

    def _absolute(self, path: Any, dir_fd: int | None) -> str:
        if isinstance(path, int):
            return self.view.known_as(_path_of(path))
        text = os.fsdecode(path)
        if not text:
            raise failure(errno.ENOENT, text)
        if text[0] == "/":
            return text
        folder = real_os.getcwd() if dir_fd is None else _path_of(dir_fd)
        return f"{self.view.renamed.get(folder, folder)}/{text}"

    def _open(self, call: Call, file: Any, *args: Any, **kwargs: Any) -> Any:
        """Through an opener, the file keeps the name that the script gave. The script's own opener calls `os.open`."""
        if len(args) < 7 and kwargs.get("opener") is None:
            kwargs["opener"] = self._opener
        return call(file, *args, **kwargs)

    def _opener(self, path: Any, flags: int) -> int:
        return self._open_descriptor(path, flags, 0o666)

    def _open_descriptor(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        is_new = flags & _EXCLUSIVE == _EXCLUSIVE
        follow = not (is_new or flags & os.O_NOFOLLOW)
        if not flags & _WRITING:
            real = self.to_read(path, dir_fd, follow)
        elif is_new:
            real = self.view.create(self.find(path, dir_fd, follow))
        else:
            real = self.view.copy_up(self.find(path, dir_fd, follow), contents=not flags & os.O_TRUNC)
        return _naming(path, real_os.open, real, flags, mode, dir_fd=dir_fd)  # type: ignore[no-any-return]

    def _inspect(self, call: Call, path: Any = ".", *args: Any, **kwargs: Any) -> Any:
        real = self.to_read(path, kwargs.get("dir_fd"), kwargs.get("follow_symlinks", True))
        return _naming(path, call, real, *args, **kwargs)

    def _inspect_link(self, call: Call, path: Any, *, dir_fd: int | None = None) -> Any:
        return _naming(path, call, self.to_read(path, dir_fd, follow=False), dir_fd=dir_fd)

    def _access(self, call: Call, path: Any, mode: int, **kwargs: Any) -> bool:
        try:
            if mode & os.W_OK and self.find(path, kwargs.get("dir_fd")).policy is Policy.REDIRECTED:
                mode &= ~os.W_OK  # The mount may be read-only, yet a write will succeed.
            return bool(self._inspect(call, path, mode, **kwargs))
        except OSError:
            return False

    def _alter(self, call: Call, path: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(path, int) and not self._is_lower(path):
            return call(path, *args, **kwargs)
        entry = self.find(path, kwargs.get("dir_fd"), kwargs.get("follow_symlinks", True))
        return _naming(path, call, self.view.copy_up(entry), *args, **kwargs)

    def _alter_link(self, call: Call, path: Any, *args: Any, **kwargs: Any) -> Any:
        return _naming(path, call, self.view.copy_up(self.find(path, follow=False)), *args, **kwargs)

    def _alter_open_file(self, call: Call, fd: int, *args: Any, **kwargs: Any) -> Any:
        return self._alter(getattr(real_os, call.__name__.removeprefix("f")), fd, *args, **kwargs)

    def _is_lower(self, descriptor: int) -> bool:
        real = _path_of(descriptor)
        return real[0] == "/" and not real.startswith(self.view.upper) and real_os.fstat(descriptor).st_nlink > 0

    def _make(self, call: Call, path: Any, *args: Any, **kwargs: Any) -> None:
        _naming(path, call, self.view.create(self.find(path, kwargs.get("dir_fd"), follow=False)), *args, **kwargs)

    def _symlink(
        self, call: Call, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None
    ) -> None:
        entry = self.find(dst, dir_fd, follow=False)
        call(src, self.view.create(entry))
        if entry.policy is Policy.REDIRECTED or self.view.has_changes():
            self.view.record()

    def _link(self, call: Call, src: Any, dst: Any, *, follow_symlinks: bool = True, **folders: int | None) -> None:
        old = self.view.copy_up(self.find(src, folders.get("src_dir_fd"), follow_symlinks))
        new = self.view.create(self.find(dst, folders.get("dst_dir_fd"), follow=False))
        try:
            call(old, new, follow_symlinks=follow_symlinks)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            _copy(old, new)

    def _remove(self, call: Call, path: Any, *, dir_fd: int | None = None) -> None:
        entry = self.find(path, dir_fd, follow=False)
        if self.view.is_direct(entry):
            _naming(path, call, entry.path)
        else:
            self.view.remove(entry, is_folder=call.__name__ == "rmdir")

    def _rename(
        self, call: Call, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None
    ) -> None:
        old, new = self.find(src, src_dir_fd, follow=False), self.find(dst, dst_dir_fd, follow=False)
        if not self.view.is_direct(old) and not self.view.is_direct(new):
            return self.view.rename(old, new)
        if self.view.is_direct(old) and self.view.is_direct(new):
            try:
                return call(old.path, new.path)  # type: ignore[no-any-return]
            except OSError as error:
                # An overlay is a file system of its own, and an ordinary user's cannot rename a lower folder.
                if error.errno != errno.EXDEV:
                    raise
        return _move(old.path, new.path)

    def _getcwd(self, call: Call) -> Any:
        known = self.view.known_as(real_os.getcwd())
        return os.fsencode(known) if call.__name__ == "getcwdb" else known

    def _chdir(self, call: Call, path: Any) -> None:
        _naming(path, call, self.view.real_for_native_code(self.find(path)))

    def _changed_folder(self, path: Any) -> Entry | None:
        if not self.view.has_changes():
            return None
        absolute = self._absolute("." if path is None else path, None)
        entry = self.view.find_to_read(absolute)
        return None if self.view.is_untouched(entry) and _is_same(path, entry.path) else entry

    def _listdir(self, call: Call, path: Any = None) -> Any:
        entry = self._changed_folder(path)
        return call(path) if entry is None else self._names(path, entry)

    def _scandir(self, call: Call, path: Any = None) -> Any:
        entry = self._changed_folder(path)
        if entry is None:
            return call(path)
        given = "" if isinstance(path, int) else "." if path is None else os.fspath(path)
        return _Listing(_DirEntry(given, name, entry.path) for name in self._names(path, entry))

    def _names(self, path: Any, entry: Entry) -> list[Any]:
        names: list[str] = _naming(path, self.view.names, entry)
        is_bytes = path is not None and not isinstance(path, int) and isinstance(os.fspath(path), bytes)
        return [*map(os.fsencode, names)] if is_bytes else names


class _DirEntry:
    def __init__(self, given: Any, name: Any, folder: str) -> None:
        self.name, self.path = name, os.path.join(given, name)
        self._absolute = f"{folder}/{os.fsdecode(name)}"

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._absolute, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self._absolute).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self._absolute) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self._absolute) and (follow_symlinks or not self.is_symlink())

    def is_symlink(self) -> bool:
        return os.path.islink(self._absolute)

    def is_junction(self) -> bool:
        return False


class _Listing:
    def __init__(self, entries: Iterator[_DirEntry]) -> None:
        self._entries = entries

    def __iter__(self) -> _Listing:
        return self

    def __next__(self) -> _DirEntry:
        return next(self._entries)

    def close(self, *_: object) -> None:
        self._entries = iter(())

    __enter__, __exit__ = __iter__, close


def _file_io(default_opener: Call) -> type:
    original = io.FileIO

    class AnyFileIO(type):
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original) if cls is FileIO else super().__instancecheck__(instance)

    class FileIO(original, metaclass=AnyFileIO):  # type: ignore[misc, valid-type]
        def __init__(self, file: Any, mode: str = "r", closefd: bool = True, opener: Call | None = None) -> None:
            super().__init__(file, mode, closefd, opener or default_opener)

    return FileIO


def _naming(path: Any, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """An error names the path that the script gave, not the one in the scratch folder."""
    try:
        return call(*args, **kwargs)
    except OSError as error:
        error.filename = os.fspath(path) if isinstance(path, os.PathLike) else path
        raise


def _path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(_LONGEST_PATH)).rstrip(b"\0"))
    return str(real_os.readlink(f"/proc/self/fd/{descriptor}"))


def _is_same(path: Any, real: str) -> bool:
    """Whether the kernel would find the same folder, which it does not through a link that only we know."""
    try:
        return os.path.samestat(real_os.stat("." if path is None else path), real_os.stat(real or "/"))
    except OSError:
        return False


def _copy(old: str, new: str) -> None:
    import shutil

    shutil.copy2(old, new, follow_symlinks=False)


def _move(old: str, new: str) -> None:
    """A rename that the kernel cannot do in one step."""
    mode = os.lstat(old).st_mode
    if os.path.lexists(new):
        (os.rmdir if stat.S_ISDIR(mode) else os.unlink)(new)
    if stat.S_ISDIR(mode):
        if new.startswith(f"{old}/"):
            raise failure(errno.EINVAL, old)
        os.mkdir(new, stat.S_IMODE(mode) | stat.S_IRWXU)
        for name in os.listdir(old):
            os.rename(f"{old}/{name}", f"{new}/{name}")
        os.rmdir(old)
    else:
        _copy(old, new)
        os.unlink(old)
