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
    objects = _objects_by_class()
    for module, name, method in _BUFFERS:
        for each in _instances(objects, module, name):
            with contextlib.suppress(Exception):  # it may be closed, and one file must not cost the others
                getattr(getattr(sys.modules[module], name), method)(each)
    if os.name == "posix":
        ctypes.CDLL(None).fflush(None)


def loader_iterators() -> list[Any]:
    """Those whose workers this process started."""
    iterators = _instances(_objects_by_class(), "torch.utils.data.dataloader", "_BaseDataLoaderIter")
    return [each for each in iterators if any(w._parent_pid == os.getpid() for w in getattr(each, "_workers", ()))]


def remove_semaphores() -> None:
    """Or multiprocessing's resource tracker would, with a warning."""
    for finalizer in list(getattr(sys.modules.get("multiprocessing.util"), "_finalizer_registry", {}).values()):
        if getattr(finalizer._callback, "__name__", None) in _REMOVERS:
            with contextlib.suppress(OSError):
                finalizer()


def _objects_by_class() -> dict[type, list[Any]]:
    gc.unfreeze()
    objects: dict[type, list[Any]] = {}
    for each in gc.get_objects():
        with contextlib.suppress(TypeError):  # a metaclass can make its classes unhashable
            objects.setdefault(type(each), []).append(each)
    return objects


def _instances(objects: dict[type, list[Any]], module: str, name: str) -> list[Any]:
    base = getattr(sys.modules.get(module), name, None)
    return [each for kind, own in objects.items() if base in kind.__mro__ for each in own]
