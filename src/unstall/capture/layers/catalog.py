"""Knows a module again from step to step, by its place in its model. It keeps no module alive, and nothing on one."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from unstall.capture.layers.tensors import shape_of, size_of
from unstall.capture.options import Options
from unstall.store.writer import Writer
from unstall.timeline import facts

MAX_LAYERS = 50_000
MAX_DESCRIPTION_LENGTH = 200
MAX_SHAPES = 8
_COMPILED_CLASSES = frozenset({"OptimizedModule", "ScriptModule"})


@dataclass(eq=False)
class Layer:
    id: int
    root: int
    path: str  # as in `named_modules()`
    type: str
    classes: frozenset[str]
    is_compiled: bool
    parameter_bytes: int = 0
    has_modules: bool = False
    is_parametrized_leaf: bool = False  # its only modules compute its weights, as with weight_norm
    is_noted: bool = False


class Catalog:
    def __init__(self, writer: Writer, options: Options) -> None:
        self.unmatched_leaves = set(options.leaves)
        self._writer = writer
        self._depth, self._leaves = options.depth, frozenset(options.leaves)
        self._roots: dict[Hashable, int] = {}
        self._layers: dict[tuple[int, str], Layer] = {}
        self._paths: dict[int, str] = {}  # of the modules of the root that is running, by their ids

    @property
    def is_full(self) -> bool:
        return len(self._layers) >= MAX_LAYERS

    def layer(self, module: Any, parent: Layer | None) -> Layer:
        if parent is None:
            self._paths = {id(each): path for path, each in module.named_modules()}
            # A loss may be made afresh for every step.
            identity = id(module) if next(module.parameters(), None) is not None else None
            key = self._roots.setdefault((type(module).__qualname__, identity), len(self._roots)), ""
        else:  # one that is made on the spot has no name
            key = parent.root, self._paths.get(id(module)) or f"{parent.path}.{type(module).__name__}".lstrip(".")
        return self._layers.get(key) or self._add(key, module)

    def compiled_function(self) -> Layer:
        key = self._roots.setdefault(None, len(self._roots)), ""
        if key not in self._layers:
            self._layers[key] = Layer(len(self._layers), *key, "CompiledFunction", frozenset(), is_compiled=True)
        return self._layers[key]

    def is_one_layer(self, layer: Layer, depth: int) -> bool:
        is_deep = self._depth is not None and depth >= self._depth
        return layer.is_compiled or layer.is_parametrized_leaf or is_deep or not self._leaves.isdisjoint(layer.classes)

    def note(self, layer: Layer, module: Any, outputs: list[Any]) -> None:
        layer.is_noted = True
        settings = "" if module is None or layer.is_compiled else module.extra_repr()[:MAX_DESCRIPTION_LENGTH]
        shapes = [shape_of(tensor) for tensor in outputs[:MAX_SHAPES]]
        self._writer.note(
            facts.Layer(
                layer.id, layer.root, layer.path, layer.type, settings, layer.parameter_bytes, shapes, layer.is_compiled
            )
        )

    def _add(self, key: tuple[int, str], module: Any) -> Layer:
        classes = frozenset(kind.__name__ for kind in type(module).__mro__)
        is_compiled = bool(classes & _COMPILED_CLASSES) or module._compiled_call_impl is not None
        inner = module._modules.get("_orig_mod") if "OptimizedModule" in classes else module
        is_scripted = not classes.isdisjoint({"RecursiveScriptModule", "TopLevelTracedModule"})
        name = module.original_name if is_scripted else type(inner).__name__
        self.unmatched_leaves -= classes
        parameter_bytes = sum(map(size_of, module.parameters()))
        layer = Layer(len(self._layers), *key, name, classes, is_compiled, parameter_bytes)
        layer.is_parametrized_leaf = list(module._modules.keys()) == ["parametrizations"]
        layer.has_modules = len(module._modules) > 0 and not layer.is_parametrized_leaf
        return self._layers.setdefault(key, layer)
