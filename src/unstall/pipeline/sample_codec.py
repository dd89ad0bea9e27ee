"""A sample as bytes: one tag byte for each value, then its content. Reading unpickles nothing and runs no user code.

This is part of the cache's format, which docs/contributing.md sets out. Records of every version stay readable.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import struct
import sys
from collections.abc import Callable, Mapping
from numbers import Rational
from typing import Any

import numpy as np
import torch

from unstall.errors import UnstallError

_COUNT = struct.Struct("<Q")
_INT = struct.Struct("<q")
_FLOAT = struct.Struct("<d")
_SHORT = struct.Struct("<H")
_TENSOR, _LIST, _TUPLE = b"xlt"
_INTEGER_OF_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SUPPORTED = (
    "Samples may hold arrays, CPU tensors, Pillow images, numbers, str, bytes and None, "
    "in lists, tuples, dicts, named tuples and dataclasses."
)


class UncacheableSample(UnstallError):
    """The sample differs between two reads, or holds something that the cache cannot store."""


class UnknownClass(Exception):
    """The record names a class whose module is not imported, or that has changed since."""


class LossyImage(Exception):
    """The image carries more than a record can, such as further frames. It is decoded each time."""


def encode(sample: object) -> memoryview:
    parts: list[Any] = []
    _write(sample, parts, "sample")
    return memoryview(b"".join(parts))


def decode(buffer: memoryview, start: int = 0) -> Any:
    """The result shares no memory with `buffer`, so changing it in place is safe."""
    return _READERS[buffer[start]](buffer, start + 1)[0]


def decode_at(buffer: Any, start: int) -> tuple[Any, int]:
    """The value at `start`, and where the next one starts."""
    return _READERS[buffer[start]](buffer, start + 1)


def _write(value: Any, parts: list[Any], path: str) -> None:
    kind = type(value)
    if value is None or kind is bool:
        parts.append(b"N" if value is None else b"T" if value else b"F")
    elif kind is int:
        parts += [b"i", _INT.pack(value)] if _fits_64_bits(value) else [b"I", *_sized(hex(value).encode())]
    elif kind is float:
        parts += [b"f", _FLOAT.pack(value)]
    elif kind is str:
        parts += [b"s", *_sized(value.encode("utf-8", "surrogatepass"))]
    elif kind is bytes:
        parts += [b"b", *_sized(value)]
    elif kind in (np.ndarray, np.memmap) or isinstance(value, np.generic):
        parts += [b"g" if isinstance(value, np.generic) else b"a", *_array_parts(np.asarray(value), "", path)]
    elif kind is torch.Tensor:
        parts += [b"x", *_tensor_parts(value, path)]
    elif kind is list and (numbers := _as_numbers(value)) is not None:
        parts += [b"n", *_array_parts(numbers, "", path)]
    elif kind in (list, tuple):
        parts += [b"l" if kind is list else b"t", _COUNT.pack(len(value))]
        for position, item in enumerate(value):
            _write(item, parts, f"{path}[{position}]")
    elif isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ())):
        parts.append(b"p")
        try:
            _write(_image_parts(value), parts, path)
        except UncacheableSample as refusal:
            raise LossyImage from refusal
    elif (fields := _field_names(kind)) is not None:
        parts += [b"c", *_sized(_class_name(kind, path).encode()), b"d"]
        _write_pairs([(name, getattr(value, name)) for name in fields], parts, path)
    elif isinstance(value, Mapping):
        parts.append(b"d")
        _write_pairs(list(value.items()), parts, path)
    else:
        raise _refusal(path, f"is a {kind.__module__}.{kind.__qualname__}")


def _write_pairs(pairs: list[tuple[Any, Any]], parts: list[Any], path: str) -> None:
    parts.append(_COUNT.pack(len(pairs)))
    for key, item in pairs:
        _write(key, parts, f"a key of {path}")
        _write(item, parts, f"{path}[{key!r}]")


def _sized(content: bytes) -> list[bytes]:
    return [_COUNT.pack(len(content)), content]


def _fits_64_bits(number: int) -> bool:
    return -(1 << 63) <= number < 1 << 63


def _as_numbers(items: list[Any]) -> np.ndarray[Any, Any] | None:
    """Token ids come as long lists, which are slow to read one by one."""
    kinds = set(map(type, items))
    if kinds == {int} and _fits_64_bits(min(items)) and _fits_64_bits(max(items)):
        return np.array(items, "<i8")
    return np.array(items, "<f8") if kinds == {float} else None


def _array_parts(array: np.ndarray[Any, Any], torch_dtype: str, path: str) -> list[Any]:
    if array.dtype.kind not in "biufcSUMm":
        raise _refusal(path, f"is an array of {array.dtype}")
    layout = f"{array.dtype.str};{','.join(map(str, array.shape))};{torch_dtype}".encode()
    return [_SHORT.pack(len(layout)), layout, np.ascontiguousarray(array).reshape(-1).view(np.uint8).data]


def _tensor_parts(tensor: torch.Tensor, path: str) -> list[Any]:
    if tensor.device.type != "cpu" or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise _refusal(path, "is not a dense CPU tensor")
    tensor = tensor.detach().resolve_conj().resolve_neg()
    try:
        return _array_parts(tensor.numpy(), "", path)
    except TypeError:  # numpy has no bfloat16 or float8.
        bits = tensor.view(_INTEGER_OF_WIDTH[tensor.element_size()])
        return _array_parts(bits.numpy(), str(tensor.dtype).removeprefix("torch."), path)


def _image_parts(image: Any) -> tuple[Any, ...]:
    """A plain image has the five parts that version 1 knew."""
    if getattr(image, "is_animated", False):
        raise LossyImage
    pixels = image.tobytes()
    palette = image.palette and (bytes(image.getpalette(image.palette.mode)), image.palette.mode)
    parts = image.mode, image.size, pixels, palette, image.info.get("transparency")
    info = {key: _plain(value) for key, value in image.info.items()}
    exif = image.getexif() if image._exif is not None or hasattr(image, "tag_v2") else None
    carried = {
        "info": info if set(info) - {"transparency"} else None,
        "format": image.format,
        "filename": os.fspath(getattr(image, "filename", "") or ""),
        "exif": exif and exif.tobytes(),  # It may have been edited, and a TIFF's is not in `info`.
    }
    return (*parts, carried) if any(carried.values()) else parts


def _plain(value: Any) -> Any:
    """Pillow has its own kinds of text and fraction."""
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    if isinstance(value, str):
        return "".join(value)
    return float(value) if isinstance(value, Rational) and not isinstance(value, int) else value


def _make_image(parts: tuple[Any, ...]) -> Any:
    from PIL import Image

    mode, size, pixels, palette, transparency, *more = parts
    image = Image.frombytes(mode, size, pixels)
    if palette is not None:
        image.putpalette(*palette)
    if transparency is not None:
        image.info["transparency"] = transparency
    for carried in more:
        image.info.update(carried["info"] or {})
        image.format = carried["format"]
        if carried["filename"]:
            image.filename = carried["filename"]  # type: ignore[attr-defined]
        if carried["exif"]:
            exif = image.getexif()
            exif.clear()
            exif.load(carried["exif"])
    return image


def _field_names(kind: Any) -> list[str] | None:
    if not isinstance(kind, type):
        return None
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return list(kind._fields) if issubclass(kind, tuple) and hasattr(kind, "_fields") else None


def _class_name(kind: type, path: str) -> str:
    module = "__main__" if kind.__module__ == "__mp_main__" else kind.__module__
    name = f"{module}:{kind.__qualname__}"
    if _find_class(name) is not kind:
        raise _refusal(path, f"is a {kind.__qualname__}, which is not defined at the top level of a module")
    return name


def _find_class(name: str) -> Any:
    module, _, qualified = name.partition(":")
    found = sys.modules.get(module)
    for part in qualified.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def _refusal(path: str, problem: str) -> UncacheableSample:
    return UncacheableSample(f"DecodeCache cannot store {path}: it {problem}. {_SUPPORTED}")


def _read_bytes(buffer: Any, at: int) -> tuple[bytes, int]:
    end = at + 8 + _COUNT.unpack_from(buffer, at)[0]
    return buffer[at + 8 : end].tobytes(), end


def _read_text(buffer: Any, at: int) -> tuple[str, int]:
    end = at + 8 + _COUNT.unpack_from(buffer, at)[0]
    return str(buffer[at + 8 : end], "utf-8", "surrogatepass"), end


@functools.lru_cache(maxsize=4096)
def _parse_layout(layout: bytes) -> tuple[tuple[int, ...], np.dtype[Any], int, torch.dtype | None]:
    name, lengths, torch_name = layout.decode().split(";")
    shape, dtype = tuple(map(int, filter(None, lengths.split(",")))), np.dtype(name)
    if dtype.hasobject:
        raise UnstallError("The cache holds an array of Python objects, which DecodeCache never writes.")
    return shape, dtype, math.prod(shape) * dtype.itemsize, vars(torch)[torch_name] if torch_name else None


def _read_array(buffer: Any, at: int) -> tuple[Any, int]:
    """Or tensor. This is most of a read, and a bytearray is a cheaper copy than numpy's own."""
    start = at + 2 + buffer[at] + (buffer[at + 1] << 8)
    shape, dtype, nbytes, torch_dtype = _parse_layout(buffer[at + 2 : start].tobytes())
    end = start + nbytes
    array = np.ndarray(shape, dtype, bytearray(buffer[start:end]))
    if buffer[at - 1] != _TENSOR:
        return array, end
    return torch.from_numpy(array) if torch_dtype is None else torch.from_numpy(array).view(torch_dtype), end


def _read_items(buffer: Any, at: int) -> tuple[Any, int]:
    """A list or a tuple; of a dict, a list of keys and values by turns."""
    tag, count, items = buffer[at - 1], _COUNT.unpack_from(buffer, at)[0], []
    at += 8
    for _ in range(count if tag in (_LIST, _TUPLE) else 2 * count):
        item, at = _READERS[buffer[at]](buffer, at + 1)
        items.append(item)
    return tuple(items) if tag == _TUPLE else items, at


def _read_dict(buffer: Any, at: int) -> tuple[dict[Any, Any], int]:
    items, at = _read_items(buffer, at)
    return dict(zip(items[::2], items[1::2], strict=True)), at


def _read_instance(buffer: Any, at: int) -> tuple[Any, int]:
    name, at = _read_text(buffer, at)
    fields, at = decode_at(buffer, at)
    kind = _find_class(name)
    if _field_names(kind) != list(fields):
        raise UnknownClass(name)
    if issubclass(kind, tuple):
        return tuple.__new__(kind, fields.values()), at
    instance = object.__new__(kind)
    for field, value in fields.items():
        object.__setattr__(instance, field, value)
    return instance, at


_Reader = Callable[[Any, int], tuple[Any, int]]


def _converted(read: _Reader, convert: Callable[[Any], Any]) -> _Reader:
    def read_and_convert(buffer: Any, at: int) -> tuple[Any, int]:
        value, at = read(buffer, at)
        return convert(value), at

    return read_and_convert


_READERS: dict[int, _Reader] = {
    ord("N"): lambda _, at: (None, at),
    ord("T"): lambda _, at: (True, at),
    ord("F"): lambda _, at: (False, at),
    ord("i"): lambda buffer, at: (_INT.unpack_from(buffer, at)[0], at + 8),
    ord("I"): _converted(_read_text, lambda digits: int(digits, 16)),
    ord("f"): lambda buffer, at: (_FLOAT.unpack_from(buffer, at)[0], at + 8),
    ord("s"): _read_text,
    ord("b"): _read_bytes,
    ord("a"): _read_array,
    ord("g"): _converted(_read_array, lambda array: array[()]),
    ord("x"): _read_array,
    ord("n"): _converted(_read_array, np.ndarray.tolist),
    ord("l"): _read_items,
    ord("t"): _read_items,
    ord("d"): _read_dict,
    ord("p"): _converted(decode_at, _make_image),
    ord("c"): _read_instance,
}
