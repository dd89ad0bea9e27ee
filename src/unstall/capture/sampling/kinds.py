"""Tells tensor work from other code, in a sample of the training thread.

torch's operators have no Python frame, so the stack alone cannot tell `x.matmul(w)` from `time.sleep(1)`. The
instruction can. Where it cannot either, the answer is the one that does not call the model's own work lost.
"""

from __future__ import annotations

import enum
import os
import re
import sys
from collections.abc import Iterator, Mapping
from itertools import islice
from types import BuiltinFunctionType, FrameType, FunctionType, ModuleType
from typing import Any

from unstall.capture.hooking.patching import REDIRECT_NAME
from unstall.capture.sampling.instructions import Bytecode, Names, is_at_start
from unstall.capture.state.stacks import MAX_DEPTH, MAX_REMEMBERED, is_ours, is_users
from unstall.timeline.codes import Stage

# Whatever runs beneath these is an operator's, or compiled code's, way of doing its work.
_OPERATORS = (
    *("torch._ops.", "torch._library.", "torch.autograd.function.", "torch.overrides.", "torch._inductor."),
    *("torch._functorch._aot_autograd.", "torch.distributed.tensor.", "torch.utils._python_dispatch."),
)
_NOT_TENSOR_WORK = ("torch.utils.tensorboard.", "torch.utils.data.", "torch.serialization.", "torch.hub.")
# These work on tensors without importing torch.
_TENSOR_PACKAGES = ("torch.", "einops.", "opt_einsum.", "triton.")
# Tensor work that makes batches or metrics, and is no part of a loss.
_DATA_PACKAGES = ("torchmetrics.", "torcheval.", "ignite.metrics.", "torchvision.transforms.", "kornia.augmentation.")
_DATA_CALLS = frozenset(
    {"from_numpy", "as_tensor", "tensor", "Tensor", "randint", "randperm", "pin_memory", "numpy", "tolist", "item"}
    | {"argmax", "argsort", "topk", "bincount", "unique"}
)
_DATA_FUNCTIONS = re.compile(r"_?((get|next|make|load|fetch|read|sample)_batch|(compute_)?(accuracy|metrics?))")
# What any Python code is made of.
_GLUE_PACKAGES = ("abc.", "collections.", "contextlib.", "dataclasses.", "enum.", "functools.", "inspect.", "typing.")
# Their functions are as quick as Python's own operators.
_PLAIN_PACKAGES = ("builtins", "math", "operator", "_operator", "itertools", "time", "__main__", "__mp_main__")


class _Origin(enum.Enum):
    """Of a frame's code."""

    HOOK = enum.auto()
    OPERATOR = enum.auto()
    TORCH = enum.auto()
    DATA = enum.auto()
    MIXED = enum.auto()  # the user's, or a library's that uses torch: its instruction decides
    GLUE = enum.auto()
    FOREIGN = enum.auto()


class CodeKinds:
    """Gives one of the stages that `Stage` has for code outside loaders."""

    def __init__(self) -> None:
        self._origins: dict[tuple[str, str], _Origin] = {}
        self._bytecodes: dict[int, Bytecode] = {}  # by the id of a code object, which each keeps alive
        self._kinds: dict[tuple[int, int, bool], int] = {}

    def of(self, frame: FrameType, is_blocked: bool) -> int:
        if self._origin(frame) is _Origin.HOOK:
            return Stage.HOOK
        if frame.f_back is not None and is_at_start(frame.f_code, frame.f_lasti):
            frame = frame.f_back  # nothing has run here yet, so the time was the caller's
        frames = list(islice(_outwards(frame), MAX_DEPTH))
        origins = list(map(self._origin, frames))
        if _Origin.OPERATOR in origins:
            return Stage.TENSORS
        kind = self._innermost(frames, origins, is_blocked)
        return Stage.PYTHON if kind == Stage.TENSORS and not is_blocked and _Origin.DATA in origins else kind

    def _innermost(self, frames: list[FrameType], origins: list[_Origin], is_blocked: bool) -> int:
        """Another library's frames are judged by the code that called them."""
        in_library = None
        for frame, origin in zip(frames, origins, strict=True):
            if origin is _Origin.FOREIGN:  # a configuration object's attributes are read all through a model
                in_library = Stage.PYTHON if frame.f_code.co_name.startswith("__getattr") else Stage.LIBRARY
            elif origin is _Origin.GLUE:
                in_library = in_library or Stage.PYTHON
            elif origin in (_Origin.TORCH, _Origin.HOOK):
                return Stage.TENSORS
            else:
                return in_library or self._at_instruction(frame, is_blocked)
        return Stage.LIBRARY

    def _origin(self, frame: FrameType) -> _Origin:
        code = frame.f_code
        if (origin := self._origins.get(key := (code.co_filename, code.co_name))) is None:
            if len(self._origins) >= MAX_REMEMBERED:
                self._origins.clear()
            origin = self._origins[key] = _origin_of(*key, frame.f_globals)
        return origin

    def _at_instruction(self, frame: FrameType, is_blocked: bool) -> int:
        code, offset = frame.f_code, frame.f_lasti
        if (kind := self._kinds.get(key := (id(code), offset, is_blocked))) is None:
            if len(self._kinds) >= MAX_REMEMBERED:
                self._kinds.clear()
                self._bytecodes.clear()
            bytecode = self._bytecodes.get(id(code)) or self._bytecodes.setdefault(id(code), Bytecode(code))
            kind = self._kinds[key] = _kind_at(bytecode, offset, frame.f_globals, is_blocked)
        return kind


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _origin_of(file: str, function: str, names: Mapping[str, Any]) -> _Origin:
    if is_ours(file) or function == REDIRECT_NAME:
        return _Origin.HOOK
    module = f"{name}." if type(name := names.get("__name__")) is str else ""
    for prefixes, origin in (
        (_OPERATORS, _Origin.OPERATOR),
        (_NOT_TENSOR_WORK, _Origin.FOREIGN),
        (_TENSOR_PACKAGES, _Origin.TORCH),
        (_DATA_PACKAGES, _Origin.DATA),
        (_GLUE_PACKAGES, _Origin.GLUE),
    ):
        if module.startswith(prefixes):
            return origin
    if not is_users(file) and all(_package_of(value) != "torch" for value in list(names.values())):
        return _Origin.FOREIGN
    return _Origin.DATA if _DATA_FUNCTIONS.fullmatch(function) else _Origin.MIXED


def _kind_at(bytecode: Bytecode, offset: int, names: Mapping[str, Any], is_blocked: bool) -> int:
    site = bytecode.site(offset)
    root = names.get(site.root or "")
    package = _package_of(root)
    may_hold_tensors = package != "numpy" and not issubclass(type(root), ModuleType)
    is_method = may_hold_tensors and site.callee != site.root and site.callee in _tensor_attributes()
    is_library = not is_method and package is not None and _is_foreign(package)
    if is_blocked:  # the instruction is exact, and an operator waits for its own threads
        is_operator = not (site.is_call or site.is_iteration)
        return Stage.TENSORS if is_operator or package == "torch" or is_method else Stage.PYTHON
    has_tensors = _has_tensors(site.around, names)
    makes_batches = site.callee in (None, "astype") and "from_numpy" in site.around.attributes  # it works out indices
    if site.follows_arithmetic and has_tensors and not makes_batches:
        return Stage.TENSORS
    if package == "torch" or (is_method and has_tensors):
        return Stage.PYTHON if site.callee in _DATA_CALLS else Stage.TENSORS
    return Stage.LIBRARY if is_library and not site.follows_arithmetic else Stage.PYTHON


def _has_tensors(used: Names, names: Mapping[str, Any]) -> bool:
    """Arrays have many of a tensor's methods, so code that names numpy and not torch is taken to work on arrays."""
    packages = {_package_of(names[name]) for name in used.globals if name in names}
    if "torch" in packages or "backward" in used.attributes:
        return True
    if "numpy" in packages:
        return False
    return used.multiplies_matrices or not used.attributes.isdisjoint(_tensor_attributes())


def _tensor_attributes() -> set[str]:
    tensor = getattr(sys.modules.get("torch"), "Tensor", object)
    return {name for base in tensor.__mro__ for name in vars(base)}


def _is_foreign(package: str) -> bool:
    if package in _PLAIN_PACKAGES or package.startswith("torch") or f"{package}." in _TENSOR_PACKAGES:
        return False
    module = sys.modules.get(package)
    file = _attributes_of(module).get("__file__") if issubclass(type(module), ModuleType) else None
    return not (type(file) is str and is_users(os.path.abspath(file)))


def _package_of(value: Any) -> str | None:
    kind = type(value)
    if issubclass(kind, ModuleType):
        module = _attributes_of(value).get("__name__")
    elif kind is FunctionType or kind is BuiltinFunctionType:
        module = value.__module__
    else:
        try:
            module = vars(type)["__module__"].__get__(value if issubclass(kind, type) else kind)
        except AttributeError:
            return None
    return module.partition(".")[0] if type(module) is str else None


def _attributes_of(module: Any) -> dict[str, Any]:
    """Past any `__getattribute__` of its own, by which a lazy module would load."""
    attributes: dict[str, Any] = vars(ModuleType)["__dict__"].__get__(module)
    return attributes
