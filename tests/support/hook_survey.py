"""A job that puts every hooked function through pickle, inspect and torch's compilers, and prints what came of each.

`python hook_survey.py recorded FOLDER` also lists the hooks. `python hook_survey.py bare HOOK...` takes that list.
"""

import collections
import copy
import functools
import importlib
import inspect
import io
import json
import pickle
import pkgutil
import sys
import warnings
from unittest import mock

from unstall.capture.hooking import patching
from unstall.capture.install import install
from unstall.capture.options import Options

hooks = {}


def listing(put):
    def put_and_list(owner, name, hook):
        place = f"{owner.__module__}:{owner.__qualname__}." if isinstance(owner, type) else f"{owner.__name__}:"
        if callable(getattr(owner, name)) and name != "_op":  # that of an operator, which has no name of its own
            hooks[place + name] = None
        return put(owner, name, hook)

    return put_and_list


if is_recorded := sys.argv[1] == "recorded":
    patching.wrap, patching.replace = listing(patching.wrap), listing(patching.replace)
    recorder = install(Options(sys.argv[2], layers=True, layers_every=1, trace=True, trace_wait=10**6))

import torch  # noqa: E402
from ray import cloudpickle  # noqa: E402
from torch import nn  # noqa: E402
from torch.cuda import synchronize as held_from_before  # noqa: E402

if is_recorded:  # as on a GPU, after the job's imports and before its first compile
    with mock.patch.multiple(torch.cuda, is_initialized=lambda: True, is_current_stream_capturing=lambda: False):
        recorder.hook_accelerator()

warnings.simplefilter("ignore")
torch.manual_seed(0)
MODEL = nn.Linear(2, 2)
MODEL(torch.ones(2)).sum().backward()
MOVE = torch.ones(2).to


class Image(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return super().__torch_function__(function, types, args, kwargs or {})


class Moving(torch.Tensor):
    def to(self, *args):
        return super().to(*args) + 1


class OwnOptimizer(torch.optim.SGD):
    def step(self, closure=None):
        return closure.label if closure else super().step()


OPTIMIZERS = [torch.optim.AdamW(MODEL.parameters(), 0.0), OwnOptimizer(MODEL.parameters(), 0.0)]


def saves(x: torch.Tensor):
    torch.save(x, "saved.pt")
    return x + 1


def calls_a_module(x: torch.Tensor):
    return MODEL(x)


def clips(x: torch.Tensor):
    nn.utils.clip_grad_value_(MODEL.parameters(), 100.0)
    return x + nn.utils.clip_grad_norm_(MODEL.parameters(), 100.0)


def updates(x: torch.Tensor):
    OPTIMIZERS[1].step()
    MODEL.zero_grad(False)
    return x + 1


def differentiates(x: torch.Tensor):
    y = x.detach().requires_grad_(True)
    (y * y).sum().backward()
    return y.grad


def synchronises(x: torch.Tensor):
    if x.dim() > 1:
        torch.accelerator.synchronize()
    return x + 1


def moves(x: torch.Tensor):
    return torch.zeros(2).copy_(x.to(torch.float64).cpu()) + 1


def moves_by_the_class(x: torch.Tensor):
    return torch.Tensor.to(x, torch.float64) + 1


def moves_by_a_bound_method(x: torch.Tensor):
    return x + MOVE(torch.float64)


def reads(x: torch.Tensor):
    return x * x.sum().item()


PROGRAMS = [saves, calls_a_module, clips, updates, differentiates, synchronises]
PROGRAMS += [moves, moves_by_the_class, moves_by_a_bound_method, reads]


class Calling(nn.Module):
    def __init__(self, program):
        super().__init__()
        self.program, self.model = program, MODEL

    def forward(self, x):
        return self.program(x)


def compiled(program, x, **options):
    """With the number of graphs, which shows a frame that was skipped or compiled again."""
    graphs = []
    torch._dynamo.reset()
    function = torch.compile(program, backend=lambda graph, _: graphs.append(graph) or graph, **options)
    return [function(x).tolist() for _ in range(2)], len(graphs)


COMPILERS = {
    "compile": compiled,
    "fullgraph": functools.partial(compiled, fullgraph=True),
    "script": lambda program, x: torch.jit.script(program)(x).tolist(),
    "trace": lambda program, x: [node.kind() for node in torch.jit.trace(program, x).graph.nodes()],
    "export": lambda program, x: torch.export.export(Calling(program), (x,), strict=False).graph_module.code,
    "strict export": lambda program, x: torch.export.export(Calling(program), (x,), strict=True).graph_module.code,
    "fx": lambda program, _: torch.fx.symbolic_trace(Calling(program)).code,
}


def pickled(module, value):
    """Whether it loads with nothing of unstall's."""
    data = module.dumps(value)
    needed = []

    class Loader(pickle.Unpickler):
        def find_class(self, module, name):
            needed.append(module)
            return super().find_class(module, name)

    return callable(Loader(io.BytesIO(data)).load()) and not any(name.startswith("unstall") for name in needed)


USES = {
    "pickle": functools.partial(pickled, pickle),
    "cloudpickle": functools.partial(pickled, cloudpickle),
    "dill": lambda value: pickled(importlib.import_module("dill"), value),  # where it is installed
    "deepcopy": lambda value: callable(copy.deepcopy(value)),
    "name": lambda value: value.__name__,
    "signature": lambda value: list(inspect.signature(value).parameters),
    "argspec": lambda value: inspect.getfullargspec(value).args,
    "TorchScript operator": lambda value: torch.jit._builtins._find_builtin(value),
    "in dynamo's graphs": lambda value: "InGraph" in str(torch._dynamo.trace_rules.lookup(value)),
}
outcomes, failures = collections.defaultdict(dict), collections.defaultdict(dict)


def attempt(subject, use, function, *args):
    try:
        outcomes[subject][use] = function(*args)
    except Exception as error:  # noqa: BLE001
        failures[subject][use] = f"{type(error).__name__}: {error}"[:300]


for program in PROGRAMS:
    for use, compiler in COMPILERS.items():
        attempt(program.__name__, use, compiler, program, torch.ones(2))
for kind in (Image, Moving):
    for use in ("compile", "fullgraph"):
        attempt(kind.__name__, use, COMPILERS[use], lambda x: x.to(torch.float64) * 2, torch.ones(2).as_subclass(kind))

attempt("own optimizer", "copy", lambda: cloudpickle.loads(cloudpickle.dumps(OPTIMIZERS[1].step))())
closure = functools.partial(int)
closure.label = "the job's"
attempt("closure", "attribute", OPTIMIZERS[1].step, closure)

values = {
    name: pkgutil.resolve_name(name) for name in (list(hooks) if is_recorded else sys.argv[2:]) if "_Fork" not in name
}
values["pickler"] = pkgutil.resolve_name("multiprocessing.queues:_ForkingPickler").loads
values.update({"held from before": held_from_before, "own optimizer": OwnOptimizer, "bound to": MOVE})
values.update({"bound step": OPTIMIZERS[0].step, "own bound step": OPTIMIZERS[1].step, "bound call": MODEL.__call__})
values.update({"torch's optimizer": torch.optim.AdamW, "scaler": torch.amp.GradScaler, "model": MODEL})
for name, value in values.items():
    for use, function in USES.items():
        attempt(name, use, function, value)

off = [name for name, guard in recorder.guards.items() if not guard.on] if is_recorded else []
print(json.dumps({"hooks": list(hooks), "outcomes": outcomes, "failures": failures, "off": off}))
