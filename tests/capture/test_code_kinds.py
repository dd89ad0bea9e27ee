"""Each function is stopped in a real frame, where `sample` stands for a C function that the timer interrupted."""

import inspect
import json
import math
import sys
import time
import zlib

import numpy as np
import pytest
import torch
from torch.nn import functional

from unstall.capture.sampling.kinds import CodeKinds
from unstall.timeline.codes import Stage

OPERATORS = torch.library.Library("kinds", "DEF")
OPERATORS.define("lookup() -> ()")
OPERATORS.impl("lookup", lambda: time.sleep(0), "CompositeExplicitAutograd")


def get_batch(x):
    return torch.stack([x, x])


def kind_after(name, function, is_blocked=False):
    """The kind of a sample that is taken as the C function of this name returns."""
    found = []

    def on_event(frame, event, callee):
        if event == "c_return" and callee.__name__ == name:
            found.append(CodeKinds().of(frame, is_blocked))

    sys.setprofile(on_event)
    try:
        function(torch.ones(2, 2), np.ones(2))
    finally:
        sys.setprofile(None)
    return found[0]


@pytest.mark.parametrize(
    ("name", "function", "kind"),
    [
        ("relu", lambda x, a: torch.relu(x), Stage.TENSORS),
        ("gelu", lambda x, a: functional.gelu(x if len(a) else -x, approximate="tanh"), Stage.TENSORS),
        ("softmax", lambda x, a: x.float().softmax(x.ndim - 1), Stage.TENSORS),
        ("sqrt", lambda x, a: x @ x / math.sqrt(2), Stage.TENSORS),  # the product is sampled only after that call
        ("zeros", lambda x, a: x * x + len(np.zeros(2)), Stage.PYTHON),
        ("sleep", lambda x, a: torch.ops.kinds.lookup(), Stage.TENSORS),
        ("from_numpy", lambda x, a: torch.from_numpy(a), Stage.PYTHON),
        ("sum", lambda x, a: sum(range(x.ndim)), Stage.PYTHON),
        ("isinstance", lambda x, a: inspect.isclass(x), Stage.PYTHON),
        ("stack", lambda x, a: get_batch(x), Stage.PYTHON),
        ("sort", lambda x, a: np.sort(a), Stage.LIBRARY),
        ("crc32", lambda x, a: zlib.crc32(a.data), Stage.LIBRARY),
        ("join", lambda x, a: json.dumps([1]), Stage.LIBRARY),
    ],
)
def test_on_cpu(name, function, kind):
    assert kind_after(name, function) == kind


@pytest.mark.parametrize(
    ("name", "function", "kind"),
    [
        ("sleep", lambda x, a: time.sleep(0 if x.ndim else x.size(0) / 2), Stage.PYTHON),
        ("sleep", lambda x, a: torch.ops.kinds.lookup(), Stage.TENSORS),
        ("topk", lambda x, a: x.topk(1), Stage.TENSORS),  # an operator waits for its own threads
    ],
)
def test_blocked(name, function, kind):
    assert kind_after(name, function, is_blocked=True) == kind


def test_no_code_of_a_global_runs():
    class Touchy:
        def __getattribute__(self, name):
            touched.append(name)
            return abs

    touched = []
    function = eval("lambda x, a: thing.size(1)", {"thing": Touchy(), "torch": torch})
    assert kind_after("abs", function) == Stage.TENSORS
    assert touched == ["size"]
