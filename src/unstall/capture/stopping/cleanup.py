"""What a process owes the world when it ends without unwinding: flushed files, and no workers or semaphores left."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import sys
from typing import Any

# Module, class and method, with what wraps a file before the file. Compressed files are readable only once closed.
# The method is that class's own, since an override is the job's code, and may publish half a file.
_BUFFERS = (
    ("logging.handlers", "MemoryHandler", "flush"),
    ("torch.utils.tensorboard.writer", "SummaryWriter", "flush"),
    ("tensorboardX.writer", "SummaryWriter", "flush"),
    ("h5py", "File", "flush"),
    ("io", "TextIOWrapper", "flush"),
    ("gzip", "GzipFile", "close"),
    ("bz2", "BZ2File", "close"),
    ("lzma", "LZMAFile", "close"),
    ("io", "BufferedWriter", "flush"),
    ("io", "BufferedRandom", "flush"),
)
# The finalizers of multiprocessing that remove a semaphore, a socket or its temporary folder.
_REMOVERS = ("_cleanup", "unlink", "_remove_temp_dir", "rmtree")


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    methods = {base: method for module, name, method in _BUFFERS for base in _loaded(module, name)}
    buffers = _instances(list(methods))
    for base, method in methods.items():
        for each in buffers:
            with contextlib.suppress(Exception):  # it may be closed, and one file must not cost the others
                if issubclass(type(each), base):
                    getattr(base, method)(each)
    if os.name == "posix":
        ctypes.CDLL(None).fflush(None)


def loader_iterators() -> list[Any]:
    """Those whose workers this process started."""
    iterators = _instances(_loaded("torch.utils.data.dataloader", "_BaseDataLoaderIter"))
    return [each for each in iterators if any(w._parent_pid == os.getpid() for w in getattr(each, "_workers", ()))]


def remove_semaphores() -> None:
    """Or multiprocessing's resource tracker would, with a warning."""
    for finalizer in list(getattr(sys.modules.get("multiprocessing.util"), "_finalizer_registry", {}).values()):
        if getattr(finalizer._callback, "__name__", None) in _REMOVERS:
            with contextlib.suppress(OSError):
                finalizer()


def _loaded(module: str, name: str) -> list[type]:
    return [kind] if isinstance(kind := getattr(sys.modules.get(module), name, None), type) else []


def _instances(kinds: list[type]) -> list[Any]:
    """Without isinstance, which asks each object for its `__class__`, and so can run the job's code."""
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    gc.unfreeze()
    wanted = set(map(id, kinds))
    return [each for each in gc.get_objects() if id(type(each)) in wanted] if wanted else []
