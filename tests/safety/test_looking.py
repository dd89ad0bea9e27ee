"""Looking at a batch, or at a module's arguments, runs none of their code and leaves them as they were."""

import collections
import copy
import dataclasses
import pickle
from collections.abc import Mapping

import numpy as np
import pytest
import torch
from support.models import Rows
from torch.utils.data import DataLoader

import unstall
from unstall.capture.layers.tensors import tensors_in
from unstall.capture.loaders.batches import describe, fingerprint

ran = []


def telling(base, *names):
    """A subclass that notes each call of these methods."""

    def method(name):
        return lambda self, *args: ran.append(name) or getattr(base, name)(self, *args)

    return type("Telling", (base,), {name: method(name) for name in ("__getattribute__", *names)})


class Lazy(Mapping):
    def __getitem__(self, key):
        ran.append(key)
        return torch.ones(2, 3)

    def __iter__(self):
        return iter(["input_ids"])

    def __len__(self):
        ran.append("len")
        return 1


class Proxy:
    __class__ = property(lambda _: ran.append("class") or dict)
    __dict__ = property(lambda _: ran.append("dict") or {})

    def __getattr__(self, name):
        ran.append(name)
        raise KeyError(name)


class Watched(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        ran.append(function)
        return super().__torch_function__(function, types, args, kwargs)


@dataclasses.dataclass
class Holder:
    held: object


def tokens():
    return {"input_ids": torch.ones(2, 3), "attention_mask": torch.eye(2, 3)}


CONTAINER = "__len__", "__iter__", "__getitem__", "__contains__"
ODD = {
    "dict": lambda: telling(dict, *CONTAINER)(tokens()),
    "UserDict": lambda: telling(collections.UserDict, *CONTAINER)(tokens()),
    "list": lambda: telling(list, *CONTAINER)([torch.ones(2)]),
    "tuple": lambda: telling(tuple, *CONTAINER)([torch.ones(2)]),
    "str": lambda: telling(str, *CONTAINER, "__repr__")("text"),
    "int": lambda: telling(int, "__repr__", "__index__")(1),
    "object": lambda: telling(object)(),
    "lazy mapping": Lazy,
    "proxy": Proxy,
    "generator": lambda: (ran.append(number) for number in range(2)),
    "tensor subclass": lambda: torch.ones(2, 3).as_subclass(Watched),
}


@pytest.mark.parametrize("make", ODD.values(), ids=ODD)
def test_none_of_a_batchs_code_runs(make):
    value = make()
    for batch in (value, [value], {"input_ids": value, "attention_mask": value}, Holder(value)):
        ran.clear()
        describe(batch, torch.Tensor), fingerprint(batch, torch.Tensor), tensors_in(batch, torch.Tensor)
        assert ran == []


@pytest.mark.parametrize("kind", ["dict", "UserDict"])
def test_tokens_are_still_counted(kind):
    contents = describe(ODD[kind](), torch.Tensor)
    assert (contents.tokens, contents.positions, contents.rows, contents.nbytes) == (2, 6, 2, 48)


def test_tensors_stay_resizable_and_no_operator_runs():
    batch = tokens()
    with torch.profiler.profile() as profile:
        describe(batch, torch.Tensor), fingerprint(batch, torch.Tensor)
    assert not profile.events()
    for tensor in batch.values():
        assert tensor._version == 0
        tensor.resize_(100)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.bfloat16, torch.complex128])
def test_a_fingerprint_goes_by_the_values_wherever_they_lie(dtype):
    view = (torch.arange(24) % 5).reshape(4, 6).to(dtype)[1:, ::2].T
    same, other = (fingerprint(each.contiguous(), torch.Tensor) for each in (view, view.flip(0)))
    assert 0 != fingerprint(view, torch.Tensor) == same != other


def test_a_tensor_with_no_memory_to_read_has_no_fingerprint():
    freed = torch.ones(8)[4:]
    freed.untyped_storage().resize_(4)
    for tensor in (freed, torch.ones(2, device="meta"), torch.eye(2).to_sparse(), torch.ones(0)):
        assert fingerprint(tensor, torch.Tensor) == 0
    torch.vmap(lambda row: row + fingerprint(row, torch.Tensor))(torch.ones(2, 2))


@pytest.mark.parametrize("layers", [False, True])
def test_a_tensor_subclass_sees_the_same_calls(recorded, layers):
    def calls():
        model, data = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.ReLU()), [ODD["tensor subclass"]()] * 4
        ran.clear()
        for batch in DataLoader(data, batch_size=None):
            model(batch).sum().backward()
        return list(ran)

    without = calls()
    with recorded(layers=layers):
        assert calls() == without


def test_a_batch_samplers_own_indices_are_only_iterated(recorded):
    indices = [telling(list, "__len__", "__getitem__")([0, 1]), np.arange(2), iter([0, 1])]
    ran.clear()
    with recorded() as run:
        assert len(list(DataLoader(Rows(2), batch_sampler=indices))) == 3
    assert (ran, run.summary.pulls) == ([], 3)


def test_copies_of_a_recorded_iterator_go_on_from_its_place(recorded):
    with recorded():
        iterator = iter(unstall.batches([1, 2, 3]))
        next(iterator)
        copies = copy.copy(iterator), copy.deepcopy(iterator), pickle.loads(pickle.dumps(iterator))
        assert [list(each) for each in (*copies, iterator)] == [[2, 3]] * 4
