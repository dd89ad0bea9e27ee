"""What kind of thing a value is, and a token that differs once the value has changed."""

from __future__ import annotations

import io
import itertools
import mmap
import random
import re
import sys
import zlib
from types import FunctionType
from typing import Any

from unstall.capture.datasets.reach import CONTAINERS, MOST_ITEMS, SCALARS, class_names, items_of, packages_of

# Of a longer container or array, this many items are compared, evenly spaced.
MOST_COMPARED = 16_384
_WHOLE_BYTES = 4 << 20  # an array up to this size is compared whole
DEVICE = re.compile(r"(cuda|xpu|mps|xla|hpu|npu|privateuseone)(:\d*)?")
_GENERATORS = {"Generator", "RandomState", "BitGenerator"}


def is_own_generator(value: Any) -> bool:
    """Torch seeds the global generators of Python, numpy and its own anew in each worker, and no others."""
    kind = type(value)
    if issubclass(kind, random.Random):
        return value is not random.random.__self__ and not issubclass(kind, random.SystemRandom)  # type: ignore[attr-defined]
    if _GENERATORS.isdisjoint(class_names(kind)) or packages_of(kind).isdisjoint(("numpy", "torch")):
        return False
    numpys = getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None)
    return value is not numpys and value is not sys.modules["torch"].default_generator


def has_position(value: Any) -> bool:
    """An iterator, or a file that is open for reading, whose offset forked workers would share."""
    kind = type(value)
    if issubclass(kind, io.IOBase):
        is_file = kind in (io.BufferedReader, io.BufferedRandom, io.TextIOWrapper, io.FileIO)
        return not value.closed and value.readable() if is_file else kind.__name__ == "GzipFile"
    is_builtin = kind.__module__ in ("builtins", "itertools", "_csv", "torch.utils.data.dataloader")
    return (is_builtin and hasattr(kind, "__next__")) or kind.__name__ in ("ZipFile", "TarFile")


def is_tensor(value: Any) -> bool:
    return issubclass(type(value), sys.modules["torch"].Tensor)


def is_shared(value: Any) -> bool:
    """Whether workers see the same memory, and not a copy."""
    if is_tensor(value):
        return value.layout is sys.modules["torch"].strided and bool(value.is_shared())
    return "multiprocessing" in packages_of(type(value)) or "_CData" in class_names(type(value))


def is_on_device(value: Any) -> bool:
    device = value.device if is_tensor(value) else value
    return type(device) is sys.modules["torch"].device and device.type != "cpu"


def token_of(value: Any) -> Any:
    kind = type(value)
    if kind in SCALARS:
        return repr(value) if kind is float else value if kind is not bytes else hash(value)
    if kind is FunctionType:
        return id(value.__code__)
    if issubclass(kind, CONTAINERS):
        items = items_of(value)
        if len(items) <= MOST_ITEMS:  # its items have tokens of their own
            return len(items)
        stride = 1 + len(items) // MOST_COMPARED
        spaced = items[::stride] if type(items) in (list, tuple) else itertools.islice(items, MOST_COMPARED)
        return len(items), hash(tuple(map(id, spaced)))
    if is_tensor(value):
        return id(value), None if value.is_inference() or is_shared(value) else value._version
    packages = packages_of(kind)
    if "numpy" in packages and not {"ndarray", "generic"}.isdisjoint(class_names(kind)):
        return _array_token(value)
    if kind is range or not packages.isdisjoint(("pathlib", "enum")):
        return hash(value)
    return (id(value), *map(_column_token, _columns(value))) if "pandas" in packages else kind.__name__


def _columns(table: Any) -> list[Any]:
    """Through private names, since the public ones make objects that pandas keeps track of."""
    names = class_names(type(table))
    if "DataFrame" in names and hasattr(type(table), "_get_column_array"):
        return [table._get_column_array(at) for at in range(min(table.shape[1], MOST_ITEMS))]
    return [table._values] if "Series" in names else []


def _column_token(column: Any) -> Any:
    array = getattr(column, "_ndarray", column)
    return _array_token(array) if "ndarray" in class_names(type(array)) else id(getattr(array, "_pa_array", None))


def _array_token(array: Any) -> Any:
    owner = array
    while getattr(owner, "base", None) is not None:
        owner = owner.base
    if isinstance(owner, mmap.mmap | memoryview):  # reading it could wait for the disk, and workers share it anyway
        return id(owner), array.shape
    compared = array if array.nbytes <= _WHOLE_BYTES else array.flat[:: 1 + array.size // MOST_COMPARED]
    return array.shape, zlib.crc32(compared.tobytes())
