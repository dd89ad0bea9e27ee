"""The graph of one forward pass: leaf modules, and the operations between them as autograd recorded them.

Where autograd records nothing (frozen parts, reentrant checkpoints), a tensor is known by its identity, and one of
unknown origin is taken to come from the outputs that nothing has used yet.
"""

from __future__ import annotations

import math
import re
import weakref
from dataclasses import dataclass
from typing import Any

from unstall.capture.layers.step import OUTSIDE, ProfiledStep
from unstall.capture.layers.tensors import size_of
from unstall.timeline import facts

INPUT = 0
UNSEEN_OPERATIONS = "Operations"


@dataclass
class _Node:
    call: int
    operation: str | None  # None for a module
    activations: list[int]
    parameter_bytes: int
    inputs: list[int]


class Dataflow:
    def __init__(self, step: ProfiledStep) -> None:
        self._step = step
        self._nodes = [_Node(OUTSIDE, "Input", [], 0, [])]
        self._by_number: dict[int, int | None] = {}  # of an autograd node; None if it only reshapes parameters
        self._by_identity: dict[int, tuple[weakref.ref[Any], int, int]] = {}
        self._by_call: dict[int, int] = {}
        self._unused: list[int] = []  # nodes with no gradient that feed nothing yet
        self._last_without_gradient = INPUT
        self._counted: set[int] = set()  # parameters; a shared one goes to its first user
        self._unplaced_bytes = 0

    def sources(self, tensors: list[Any], is_root: bool = False) -> list[int]:
        """The nodes that made these tensors, with any operations that lead to them added."""
        found = [self._source(tensor, is_root) for tensor in tensors]
        return [node for node in found if node is not None]

    def add_module(self, call: int, module: Any, inputs: list[int], outputs: list[Any]) -> None:
        self._count(module.parameters())
        node = self._by_call[call] = self._add(call, None, [size_of(tensor) for tensor in outputs], inputs)
        for tensor in outputs:
            self._remember(tensor, node)
        if not any(tensor.grad_fn for tensor in outputs):
            self._made_without_gradient(node)

    def note(self, step: int) -> facts.Graph:
        columns = zip(*(vars(node).values() for node in self._nodes), strict=True)
        return facts.Graph(step, *map(list, columns))

    def _source(self, tensor: Any, is_root: bool) -> int | None:
        known = self._known(tensor)
        if known is not None:
            if tensor.grad_fn is not None:  # a reentrant checkpoint gives its result one afterwards
                self._by_number.setdefault(tensor.grad_fn._sequence_nr(), known)
            return known
        if tensor.grad_fn is not None and (node := self._operation(tensor.grad_fn)) is not None:
            return node
        if hasattr(tensor, "_is_param") or type(tensor).__name__ == "Parameter":
            self._count([tensor])
            return None
        if is_root and not self._unused:
            node = INPUT
            self._nodes[INPUT].activations.append(size_of(tensor))
        elif self._unused and tensor.is_floating_point():
            call = self._step.segments[-1]
            node = self._add(call, UNSEEN_OPERATIONS, [size_of(tensor)], list(self._unused))
            self._made_without_gradient(node)
        else:
            node = self._last_without_gradient if tensor.is_floating_point() else INPUT
        self._remember(tensor, node)
        return node

    def _operation(self, last: Any) -> int | None:
        """Without recursion: an unrolled loop makes a long chain."""
        pending = [last]
        while pending:
            function = pending[-1]
            number, call = function._sequence_nr(), self._step.segments[self._step.segment_of(function)]
            if number not in self._by_number and (number < self._step.first_node_number or call in self._by_call):
                self._by_number[number] = self._by_call.get(call, INPUT)
            if number in self._by_number:
                pending.pop()
                continue
            earlier = [each for each, _ in function.next_functions if each is not None]
            waiting = [each for each in earlier if each.next_functions and each._sequence_nr() not in self._by_number]
            if waiting:
                pending += waiting
            else:
                self._by_number[number] = self._add_operation(function, call, earlier)
        return self._by_number[last._sequence_nr()]

    def _add_operation(self, function: Any, call: int, earlier: list[Any]) -> int | None:
        name = re.sub(r"Backward\d*$", "", type(function).__name__)
        leaves = [each.variable for each in earlier if hasattr(each, "variable")]
        found = [self._by_number[each._sequence_nr()] for each in earlier if each.next_functions]
        inputs = [node for node in (*found, *map(self._known, leaves)) if node is not None]
        self._count(leaf for leaf in leaves if self._known(leaf) is None)
        if name == "CheckpointFunction":
            inputs = list(self._unused) or inputs
        if not inputs:
            return None
        sizes = [math.prod(output.shape) * output.dtype.itemsize for output in getattr(function, "_input_metadata", ())]
        return self._add(call, name, sizes or self._nodes[inputs[0]].activations[:1], inputs)

    def _add(self, call: int, operation: str | None, activations: list[int], inputs: list[int]) -> int:
        self._nodes.append(_Node(call, operation, activations, self._unplaced_bytes, sorted(set(inputs)) or [INPUT]))
        self._unplaced_bytes = 0
        self._unused = [node for node in self._unused if node not in inputs]
        return len(self._nodes) - 1

    def _made_without_gradient(self, node: int) -> None:
        self._unused.append(node)
        self._last_without_gradient = node

    def _count(self, parameters: Any) -> None:
        for parameter in parameters:
            if parameter.requires_grad and id(parameter) not in self._counted:
                self._counted.add(id(parameter))
                self._unplaced_bytes += size_of(parameter)

    def _remember(self, tensor: Any, node: int) -> None:
        if tensor.grad_fn is not None:
            self._by_number[tensor.grad_fn._sequence_nr()] = node
        else:
            self._by_identity[id(tensor)] = weakref.ref(tensor), _version(tensor), node

    def _known(self, tensor: Any) -> int | None:
        reference, version, node = self._by_identity.get(id(tensor), (None, 0, None))
        return node if reference is not None and reference() is tensor and version == _version(tensor) else None


def _version(tensor: Any) -> int:
    """It rises with each change in place."""
    return 0 if tensor.is_inference() else int(tensor._version)
