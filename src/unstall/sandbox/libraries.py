"""Libraries that open files in native code, out of reach of `file_calls`. They are given the real path instead."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
from collections.abc import Callable
from typing import Any

from .file_calls import Call, FileCalls
from .hooks import Around, argument, hook_on_import, with_argument
from .layout import Layout
from .view import Policy

# numpy.memmap, sqlite and LMDB open a file for writing by default, which would copy a whole dataset.
LARGE_BYTES = 1 << 30

Real = Callable[[Any], Any]


class Libraries:
    def __init__(self, calls: FileCalls, layout: Layout) -> None:
        self._calls, self._view, self._layout = calls, calls.view, layout

    def install(self) -> None:
        read, write, update = (functools.partial(_path, real) for real in (self._read, self._write, self._update))
        hook_on_import(
            {
                "torch:_C.PyTorchFileWriter.__init__": write(1),
                "torch:_C.PyTorchFileReader.__init__": read(1),
                "torch:_C.ScriptModule.save": write(1, "filename"),
                "torch:_C.ScriptModule._save_for_mobile": write(1, "filename"),
                "torch:_C.ScriptFunction.save": write(1, "filename"),
                "torch:_C.import_ir_module": read(1),
                "torch:_C._autograd._ProfilerResult.save": write(1),
                "torch:UntypedStorage.from_file": self._from_file,
                "torch:from_file": self._from_file,
                "safetensors._safetensors_rust:serialize_file": write(1, "filename"),
                "safetensors._safetensors_rust:safe_open": read(0, "filename"),
                "numpy:memmap.__new__": self._memmap,
                "_sqlite3:connect": self._sqlite,
                "lmdb:open": self._lmdb,
                "h5py:File.__init__": self._by_mode(1, "name"),
                "pyarrow.lib:OSFile": self._by_mode(0, "path"),
                "pyarrow.lib:memory_map": self._by_mode(0, "path"),
                "pyarrow.csv:write_csv": write(1, "output_file"),
                "pyarrow.csv:read_csv": read(0, "input_file"),
                "pyarrow.feather:write_feather": write(1, "dest"),
                "pyarrow.feather:read_table": read(0, "source"),
                "pyarrow.parquet.core:ParquetWriter.__init__": write(1, "where"),
                "pyarrow.parquet.core:ParquetFile.__init__": read(1, "source"),
                "pyarrow.parquet.core:read_table": read(0, "source"),
                "soundfile:SoundFile.__init__": self._by_mode(1, "file"),
                "tokenizers:Tokenizer.save": write(1, "path"),
                "tokenizers:Tokenizer.from_file": read(0, "path"),
                "cv2:imwrite": write(0, "filename"),
                "cv2:imread": read(0, "filename"),
                "socket:socket.bind": update(1),
                "socket:socket.connect": read(1),
                "subprocess:Popen.__init__": self._popen,
            }
        )

    def _read(self, path: Any) -> Any:
        return path if self._calls.to_read(path) is path else self._view.real_for_native_code(self._calls.find(path))

    def _write(self, path: Any) -> Any:
        return self._update(path, contents=False)

    def _update(self, path: Any, contents: bool = True) -> Any:
        entry = self._calls.find(path)
        if entry.policy is not Policy.REDIRECTED and not self._view.has_changes():
            return path
        return self._view.copy_up(entry, contents)

    def _is_large(self, path: Any) -> bool:
        """And was there before: what the script made itself needs no copy."""
        with contextlib.suppress(OSError):
            status = os.stat(path)
            return status.st_size > LARGE_BYTES and status.st_mtime < self._layout.started
        return False

    def _by_mode(self, at: int, name: str) -> Around:
        def around(call: Call, /, *args: Any, **kwargs: Any) -> Any:
            mode = argument(args, kwargs, at + 1, "mode") or "r"
            real = self._read if mode in ("r", "rb") else self._write if mode in ("w", "wb") else self._update
            return _path(real, at, name)(call, *args, **kwargs)

        return around

    def _from_file(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        real = self._update if argument(args, kwargs, 1, "shared") else self._read
        return _path(real, 0, "filename")(call, *args, **kwargs)

    def _memmap(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        path, mode = argument(args, kwargs, 1, "filename"), argument(args, kwargs, 3, "mode", "r+")
        if mode in ("r+", "readwrite") and _is_path(path) and self._is_large(path):
            args, kwargs = with_argument(args, kwargs, 3, "mode", "c")
            try:
                return call(*args, **kwargs)
            except OSError as error:
                if error.errno != errno.ENOMEM:  # The kernel may refuse a private map that is larger than memory.
                    raise
            args, kwargs = with_argument(args, kwargs, 3, "mode", "r")
        return call(*args, **kwargs)

    def _sqlite(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        from urllib.parse import quote, unquote, urlsplit

        path, query = os.fsdecode(argument(args, kwargs, 0, "database")), ""
        if path.startswith("file:"):
            path, query = unquote(urlsplit(path).path), urlsplit(path).query
        if path in ("", ":memory:") or "mode=memory" in query:
            return call(*args, **kwargs)
        if self._is_large(path):
            # Even a reader writes to the files beside a database, unless it is immutable, which skips its log.
            real, query = self._read(path), f"mode=ro&immutable={int(not os.path.exists(f'{path}-wal'))}"
        else:
            real = self._update(path)
            for suffix in ("-wal", "-journal"):
                if os.path.exists(path + suffix):
                    self._update(path + suffix)
        args, kwargs = with_argument(args, kwargs, 0, "database", f"file:{quote(os.fsencode(real))}?{query}")
        args, kwargs = with_argument(args, kwargs, 7, "uri", True)
        return call(*args, **kwargs)

    def _lmdb(self, call: Call, path: Any, *args: Any, **kwargs: Any) -> Any:
        data = os.path.join(os.fsdecode(path), "data.mdb") if os.path.isdir(path) else path
        if kwargs.get("readonly") or self._is_large(data):
            folder = os.path.dirname(self._read(data)) if data is not path else self._read(data)
            return call(folder, *args, **kwargs | {"readonly": True, "lock": False})
        self._update(data)
        return call(self._update(path), *args, **kwargs)

    def _popen(self, call: Call, /, *args: Any, **kwargs: Any) -> None:
        """A Python that is started with variables of its own is protected too."""
        env = os.environ if kwargs.get("env") is None else kwargs["env"]
        if len(args) <= 11 and all(isinstance(name, str) for name in env):
            kwargs["env"] = {**env, **self._layout.variables(env)}
        _path(self._read, 10, "cwd")(call, *args, **kwargs)


def _path(real: Real, at: int, name: str = "") -> Around:
    """For a function whose path is the argument at this position, or of this name."""

    def around(call: Call, /, *args: Any, **kwargs: Any) -> Any:
        path = argument(args, kwargs, at, name)
        if _is_path(path):
            args, kwargs = with_argument(args, kwargs, at, name, real(path))
        return call(*args, **kwargs)

    return around


def _is_path(value: Any) -> bool:
    """Not an open file, a URL, or a socket's abstract address."""
    if not isinstance(value, str | bytes | os.PathLike):
        return False
    text = os.fsdecode(value)
    return bool(text) and "\0" not in text and "://" not in text
