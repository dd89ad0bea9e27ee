"""Reads the job's objects without running any of their code, and without changing them.

A lazy mapping loads what is looked up, a proxy loads on `isinstance`, a tensor subclass sees every attribute that is
read, and `Tensor.numpy()` forbids resizing the storage for good. So all here goes by an object's true type, through
the methods of the built-in class that it derives from.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

_generic_dict = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)(
    ("PyObject_GenericGetDict", ctypes.pythonapi)
)


def without_tensor_overrides() -> Any:
    """A context in which `__torch_function__`, of a subclass or of a mode, is not called."""
    native = getattr(sys.modules.get("torch"), "_C", None)
    return getattr(native, "DisableTorchFunction", contextlib.nullcontext)()


def leaves(
    value: Any, parts_of: Callable[[Any], Iterable[tuple[Any, Any]] | None], depth: int, path: tuple[Any, ...] = ()
) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each leaf of a nested value, in order, after the keys that lead to it.

    `parts_of` gives a container's keys and items, or None for a leaf. What is `depth` levels down is a leaf too.
    """
    parts = parts_of(value) if depth else None
    if parts is None:
        yield path, value
        return
    for key, part in parts:
        yield from leaves(part, parts_of, depth - 1, (*path, key))


def members(value: Any, limit: int) -> tuple[list[Any], int]:
    """The first items of a list, tuple or dict, or else an object's attributes; and how many there are in all."""
    kind = type(value)
    if issubclass(kind, list):
        return list.__getitem__(value, slice(limit)), list.__len__(value)
    if issubclass(kind, tuple):
        return list(tuple.__getitem__(value, slice(limit))), tuple.__len__(value)
    values = dict.values(value if issubclass(kind, dict) else instance_dict(value))
    return list(itertools.islice(values, limit)), len(values)


def instance_dict(value: Any) -> dict[str, Any]:
    """Of a dataclass, or of a UserDict such as a tokenizer's output. A proxy would answer `vars` for its target."""
    return _generic_dict(ctypes.py_object(value), None) if type(value).__dictoffset__ else {}


def is_array(value: Any) -> bool:
    return issubclass(type(value), _numpy_types()) if type(value).__module__ == "numpy" else False


@functools.cache
def _numpy_types() -> tuple[type, type]:
    return sys.modules["numpy"].ndarray, sys.modules["numpy"].generic


def is_dense(tensor: Any) -> bool:
    return _is_strided(tensor.layout) and not tensor.is_nested


@functools.cache
def _is_strided(layout: object) -> bool:
    return str(layout) == "torch.strided"


def host_array(value: Any, tensor: Any) -> Any:
    """An array, or a view of the bits of a plain tensor on the host; else None. Use it only while `value` is held."""
    if type(value) is tensor:
        return _view(value)
    return value if is_array(value) and not value.dtype.hasobject else None


def _view(value: Any) -> Any:
    numpy = sys.modules.get("numpy")
    if numpy is None or not value.is_cpu or not is_dense(value) or value.is_quantized:
        return None
    try:
        address, size = value.data_ptr(), value.element_size()
    except RuntimeError:  # inside vmap and its like, a tensor has no storage
        return None
    shape, strides = tuple(value.shape), value.stride()
    last = value.storage_offset() + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    if not address or (last + 1) * size > value.untyped_storage().nbytes():  # its storage was freed or shrunk
        return None
    interface = {
        "version": 3,
        "data": (address, True),
        "typestr": "=c16" if size == 16 else f"=u{size}",
        "shape": shape,
        "strides": tuple(stride * size for stride in strides),
    }
    return numpy.asarray(SimpleNamespace(__array_interface__=interface))
